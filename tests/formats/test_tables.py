"""Labels from tables: text, `.npy` and compound datasets."""

import h5py
import numpy as np
import pytest

from dali_cosmo import DataError, Samples, SpecError

CLEAN = [[0.25, 7], [0.5, 8], [0.75, 9]]


def labels_from(folder, name, content=None, **label):
    """Give the labels of three samples from the table `name`, first writing any `content` to it."""
    np.save(folder / "maps.npy", np.ones((3, 2, 2)))
    if isinstance(content, str):
        content = content.encode()
    if content is not None:
        (folder / name).write_bytes(content)
    label = {"file": folder / name, **label}
    spec = {"files": folder / "maps.npy", "fields": {"x": {"axes": "nxy"}}, "labels": {"y": label}}
    return [sample["y"].tolist() for sample in Samples(spec)]


@pytest.mark.parametrize(
    "name, content, label",
    [
        ("a.txt", "0.25 7\n0.5 8\n0.75 9", {}),
        (
            "a.DAT",
            "\ufeff# Omega n\r\n\r\n  2.5e-1\t7 # first\r\n#\r\n.5  8\r\n\r\n+0.75 9.\r\n\r\n",
            {},
        ),
        ("a.txt", "Om n\n0.25 7\n0.5 8\n0.75 9", {}),
        ("a.txt", "Suite of 2024\n\nOM N\n--- ---\n.25 7\n.5 8\n.75 9", {"columns": ["om", "n"]}),
        ("a.txt", "My runs\nOm n\n0,25 7\n0,5 8\n0,75 9", {}),
        ("a.txt", "2.5D-1, 7\n5d-1, 8\n0.75, 9", {}),
        (
            "a.txt",
            "Run name\tOm\tn\nRun 1\t.25\t7\nRun 2\t.5\t8\nRun 3\t.75\t9",
            {"columns": [1, 2]},
        ),
        ("a.tsv", "Om\tn\n0.25\t7\n0.5\t8\n0.75\t9", {"columns": ["Om", "n"]}),
        ("a.csv", "Om\tn\n0,25\t7\n0,5\t8\n0,75\t9", {}),
        ("a.csv", "sep=;\nOm;n\n0,25;7\n0,5;8\n0,750;9\n;", {}),
        ("a.csv", "0.25,7\n0.5,8\n0.75,9", {}),
        ("a.csv", "Runs,\n,\nOm,n\n[1],[Mpc]\n0.25,7\n0.5,8\n0.75,9", {"columns": ["OM", "N"]}),
        ("a.csv", "Runs,,\n,,\nid,Om,n\n,-,m\nA,0.25,7\nB,0.5,8\nC,0.75,9", {"columns": [1, 2]}),
        ("a.csv", ",Om,n\n,0.25,7\n,0.5,8\n,0.75,9", {}),
        ("a.csv", 'Om,n,note\n.25,7,"two\nlines"\n.5,8,\n.75,9,x', {"columns": [0, 1]}),
        ("a.csv", "Om,n,snaps\n.25,7,1;2\n.5,8,1;3\n.75,9,2;3", {"columns": [0, 1]}),
        ("a.csv", "Om,n,note\n.25,7,ok\n.5,8,a; b\n.75,9,c; d", {"columns": ["Om", "n"]}),
        ("a.txt", ".25 7 a|b\n.5 8 a|c\n.75 9 b|c", {"columns": [0, 1]}),
        ("a.txt", "# name seed Om n\nfid usual .25 7\n1 11 .5 8\n2 12 .75 9", {"columns": [2, 3]}),
        (
            "a.txt",
            "id\tOm\tn\nrun 1\t.25\t7\t# rerun\nrun 2\t.5\t8\nrun 3\t.75\t9",
            {"columns": [1, 2]},
        ),
        ("a.txt", ".25 7\n.5\t8\n.75\t9", {}),
        ("a.csv", "Parameters, run two\nOm,n\n.25,7\n.5,8\n.75,9", {"columns": ["Om", "n"]}),
        ("a.csv", "Om n\n.25 7\n.5 8\n.75 9", {}),
        ("a.txt", "0.25 7\r0.5 8\r0.75 9\r", {}),
        ("a.txt", "# run\n#Name n Om\nLH_0 7 .25\nLH_1 8 .5\nLH_2 9 .75", {"columns": ["Om", "n"]}),
        ("a.txt", "LH_0 7 .25\nLH_1 8 .5\nLH_2 9 .75", {"columns": [2, 1]}),
        ("a.txt", "0.25 0.5 0.75\n7 8 9", {"axes": "cn"}),
        ("a.csv", "Om,n\n0.25,7\n0.5,8\n0.75,9\n", {}),
        ("a.csv", '\ufeff"Om", n ,\r\n"0.25", 7,\r\n0.5,8,\r\n\r\n0.75,9,\r\n,,\r\n', {}),
        ("a.csv", "id,Om,n\nA,.25,7\n#B,9,9\n# rerun\nB,.5,8\nC,.75,9", {"columns": [1, 2]}),
        ("a.csv", "Om,n\n,\n.25,7\n,\n.5,8\n.75,9", {}),
        ("a.csv", "Om;n\n0,25;7\n;\n;\n0,5;8\n0,75;9", {}),
        ("a.tsv", "Om\tn\n.25\t7\n\t\n.5\t8\n.75\t9", {}),
        ("a.txt", 'Om\tn\tnote\n.25\t7\t"two\nlines"\n.5\t8\ta\n.75\t9\tb', {"columns": [0, 1]}),
        ("a.csv", "Om,,n\n.25,,7\n.5,,8\n.75,,9", {"columns": ["Om", "n"]}),
        ("a.txt", "#TODO! check\n0.25\t\t7\n0.5\t\t8 #OK?\n0.75\t\t9", {}),
        ("a.csv", "# Om,n\n0.25,7\n0.5,8\n0.75,9\n", {"columns": ["Om", "n"]}),
        ("a.csv", ',Om,note,n\n0,.25,"a, #b",7\n1,.5,,8\n2,.75,c,9', {"columns": ["Om", "n"]}),
    ],
)
def test_a_table_as_people_save_it(tmp_path, name, content, label):
    assert labels_from(tmp_path, name, content, **label) == CLEAN


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", "0.25\n0.5 8\n0.75 9", "line 2, .* has another number of columns than line 1"),
        ("a.txt", "N/A N/A\n1 7\n2 8\n3 9", "line 1: 'N/A' is not a number"),
        ("a.csv", "Om,n\nfailed,failed\n1,7\n2,8\n3,9", "line 2: 'failed' is not a number"),
        ("a.csv", "Om,n\n,7\n2,8\n3,9", "line 2: '' is not a number"),
        ("a.csv", "Om\n0,25\n0,5\n0,75", "line 2, '0,25', may hold decimal commas"),
        ("a.csv", "Om,n\n0,25,7\n0,5,8\n0,75,9", "line 2, .* may hold decimal commas"),
        ("a.csv", "0,1\n0.25,7\n0.5,8\n0.75,9", "line 1, '0,1', could be a header or a row"),
        ("a.csv", 'Om,n\n0.5,"1,900"\n0.5,8\n0.5,9', "line 2: in '1,900', the ',' could group"),
        ("a.csv", "Om;n\n0,5;1.900\n0,5;8\n0,5;9", "line 2: in '1.900', the '.' could group"),
        (
            "a.txt",
            "# a\n0.25 7\n\n0.5\n0.75 9",
            "line 4, '0.5', has another number of columns than line 2",
        ),
        ("a.txt", "1 7\n#N/A 8\n2 9\n3 9", "line 2: '#N/A' is not a number"),
        ("a.txt", "1\n\n2\n3", "line 2 is empty, and may be a missing value"),
        ("a.txt", "1 2\n3 4\n5 6".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.txt", "1\t\t7\n2\t8\t\n\t3\t9", "line 3: '' is not a number"),
        ("a.csv", "a,,b\n1,,7\n2,,8\n3,,9", "line 1, .* gives column 1 no name"),
        ("a.csv", "A,cdm\nB,wdm\nC,fdm\nD,wdm", "holds only words, so line 1"),
        ("a.csv", "a;b\n950;3\n2.500;4\n12.000;5", "line 3: in '2.500', the '.' could group"),
        ("a.txt", "```\n1 7\n2 8\n3 9\n```", "line 1: ``` belongs to Markdown"),
        ("a.txt", "a\tb\n0,5\t7\n0,5\t8\n0,5\t1\xa0200", r"line 4: '1.xa0200' is not a number"),
        ("a.txt", "# nothing\n", "has no rows"),
        ("a.csv", "1,7\n2,8\n3,9\n4,9", "line 1, '1,7', may hold decimal commas"),
        ("a.csv", "Om,\n1,\n,\n2,\n3,", "line 3 is empty, and may be a missing value"),
        ("a.csv", "a,b\n1,7\n#DIV/0!,8\n2,8\n3,9", "line 3: '#DIV/0!' is not a number"),
        ("a.csv", 'a,b\n1,"7\n2,8\n3,9', "line 2 has a quotation mark"),
        ("a.csv", ",a\n0,7\n1,8\n2,9", "line 1, .* gives column 0 no name.* pandas"),
    ],
)
def test_a_table_that_could_mislead(tmp_path, name, content, message):
    with pytest.raises(DataError, match=f"{name}: {message}"):
        labels_from(tmp_path, name, content)


@pytest.mark.parametrize("key", ["Name", "#Name"])
@pytest.mark.parametrize(
    "name, header, row",
    [
        ("a.csv", "#Name,Om,n", "{},{},{}"),
        ("a.csv", '"#Name","Om","n"', "{},{},{}"),
        ("a.csv", "Runs,,\n#Name,Om,n", "{},{},{}"),
        ("a.csv", "The runs of 2024;;\n;;\n#Name;Om;n", "{};{};{}"),
        ("a.csv", "Om,#Name,n", "{1},{0},{2}"),
        ("a.csv", "#Name,Om,n\n,1/m,kg", "{},{},{}"),
        ("a.txt", '"#Name"\t"Om"\t"n"', "{}\t{}\t{}"),
        ("a.txt", "Runs\t\t\n#Name\tOm\tn", "{}\t{}\t{}"),
        ("a.txt", "Om\t#Name\tn", "{1}\t{0}\t{2}"),
        ("a.txt", "Om\tn\t#Name", "{1}\t{2}\t{0}"),
        ("a.txt", "Om #Name n", "{1} {0} {2}"),
    ],
)
def test_a_name_that_begins_with_a_hash(tmp_path, name, header, row, key):
    rows = [row.format(f"LH_{number}", *values) for number, values in enumerate(CLEAN)]
    content = "\n".join([header, *rows])
    assert labels_from(tmp_path, name, content, columns=["Om", "n"]) == CLEAN
    assert labels_from(tmp_path, name, key=key, row="LH_1") == [CLEAN[1]] * 3


def labels_by_number(folder, content, sims, name="a.csv", **label):
    """Give the labels of these simulations, each of which takes the row of its number."""
    for sim in sims:
        np.save(folder / f"sim{sim}.npy", np.ones(2))
    (folder / name).write_text(content)
    label = {"file": folder / name, "row": "{sim}", "columns": 1, **label}
    spec = {"files": folder / "sim{sim}.npy", "fields": {"x": {"axes": "x"}}}
    return [int(sample["y"]) for sample in Samples({**spec, "labels": {"y": label}})]


@pytest.mark.parametrize(
    "name, content, line",
    [
        ("a.csv", "sim,n\n0,10\n#1,11\n2,12\n3,13\n4,14", "line 3 is a row that is commented"),
        ("a.txt", "# sim n\n0 10\n# 1 11  crashed\n2 12\n3 13\n4 14", "line 3 is a row that"),
        ("a.txt", "0 10\n#1 NA\n2 12\n3 13", "line 2 is a row that is commented"),
        ("a.txt", "0 10\n# crashed: 1 11\n2 12\n3 13", "line 2 is a row that is commented"),
        ("a.txt", "0 10\n#1 11 # bad\n2 12\n3 13", "line 2 is a row that is commented"),
        ("a.csv", "sim,n\n0,10\n,\n2,12\n3,13\n4,14", "line 3 is an empty row"),
    ],
)
def test_a_row_that_is_gone_where_rows_are_counted(tmp_path, name, content, line):
    assert labels_by_number(tmp_path, content, [0], name) == [10]
    with pytest.raises(SpecError, match=f"{line}.*`key`"):
        labels_by_number(tmp_path, content, [0, 2], name)
    assert labels_by_number(tmp_path, content, [0, 2], name, key=0) == [10, 12]


def test_the_first_row_may_be_the_one_that_is_gone(tmp_path):
    with pytest.raises(SpecError, match="line 1 is a row that is commented out"):
        labels_by_number(tmp_path, "#0 10\n1 11\n2 12", [1], "a.txt")


def test_remarks_and_empty_rows_that_stand_for_no_sample(tmp_path):
    content = "sim,n\n0,10\n,\n# rerun in 2024\n1,11\n2,12"
    assert labels_by_number(tmp_path, content, [0, 1, 2]) == [10, 11, 12]


def test_a_count_above_one_column_is_no_row(tmp_path):
    content = "# 3 simulations\n10\n11\n12"
    assert labels_by_number(tmp_path, content, [0, 2], "a.txt", columns=0) == [10, 12]


@pytest.mark.parametrize("suffix", ["csv", "npy"])
def test_columns_that_change_places_between_tables(tmp_path, suffix):
    tables = [(("om", "s8"), (0.25, 0.75)), (("s8", "om"), (0.75, 0.25))]
    for sim, (names, row) in enumerate(tables):
        np.save(tmp_path / f"sim{sim}.npy", np.ones((1, 2)))
        np.save(tmp_path / f"p{sim}.npy", np.array([row], [(name, "f4") for name in names]))
        (tmp_path / f"p{sim}.csv").write_text(f"{names[0]},{names[1]}\n{row[0]}, {row[1]}")
    label = {"file": tmp_path / f"p{{sim}}.{suffix}"}
    spec = {"files": tmp_path / "sim{sim}.npy", "fields": {"x": {"axes": "nx"}}}
    for columns in (None, 0):
        with pytest.raises(DataError, match="has the column 's8' where .* has 'om'"):
            Samples(spec | {"labels": {"y": label | {"columns": columns}}})
    samples = Samples(spec | {"labels": {"y": label | {"columns": ["om", "s8"]}}})
    assert [sample["y"].tolist() for sample in samples] == [[0.25, 0.75]] * 2


def test_one_column_words_and_large_whole_numbers(tmp_path):
    table = f"kind,id,mass\ndisc,{2**60 + 1},1\nring,2,2.5\ndisc,3,4"
    assert labels_from(tmp_path, "a.csv", table, columns="id") == [2**60 + 1, 2, 3]
    assert labels_from(tmp_path, "a.csv", columns=["mass"]) == [[1], [2.5], [4]]
    assert labels_from(tmp_path, "a.csv", columns="kind", classes=["ring", "disc"]) == [1, 0, 1]
    assert labels_from(tmp_path, "a.csv", columns="mass", row=1) == [2.5] * 3
    with pytest.raises(SpecError, match=r"a.csv has the value ring, which is not in \['disc'\]"):
        labels_from(tmp_path, "a.csv", columns="kind", classes="disc")
    assert labels_from(tmp_path, "a.csv", columns="Mass") == [1, 2.5, 4]
    with pytest.raises(DataError, match="has no column 'mas'. Did you mean 'mass'"):
        labels_from(tmp_path, "a.csv", columns="mas")
    with pytest.raises(DataError, match="has 3 columns, so no column 3"):
        labels_from(tmp_path, "a.csv", columns=3)


def test_arrays_and_records(tmp_path):
    records = np.array(
        [(b"disc ", 0.25, 7), (b"ring", 0.5, 8), (b"disc", 0.75, 9)],
        [("kind", "S6"), ("Om", ">f4"), ("n", "i2")],
    )
    np.save(tmp_path / "plain.npy", np.fliplr(CLEAN))
    np.save(tmp_path / "records.npy", records)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["table"] = records
        file["kinds"] = ["disc", "ring", "disc"]
    assert labels_from(tmp_path, "plain.npy", columns=[1, 0]) == CLEAN
    assert labels_from(tmp_path, "records.npy", columns=["Om", "n"]) == CLEAN
    assert labels_from(tmp_path, "a.h5", dataset="table", columns=["Om", 2]) == CLEAN
    for label in ({"dataset": "table", "columns": "kind"}, {"dataset": "kinds"}):
        assert labels_from(tmp_path, "a.h5", classes=["disc", "ring"], **label) == [0, 1, 0]
    with pytest.raises(
        DataError, match="table holds .*disc.*, not numbers. Choose other `columns`"
    ):
        labels_from(tmp_path, "a.h5", dataset="table")


@pytest.mark.parametrize(
    "content, label, message",
    [
        (
            "1 2\n3 4",
            {},
            "a.txt: the table has 2 rows, but the fields have 3 samples in .*maps.npy",
        ),
        ("1 2", {}, "has 1 rows, but .*`repeat: 3` would give samples 0 to 2 its first row"),
        ("1 2\n3 4", {"repeat": 3}, "has 2 rows, but .* 3 samples .* one row for each 3"),
        ("1 2\n3 4", {"row": 2}, "has 2 rows, but .*maps.npy asks for row '2'.* use 0 to 1"),
        ("1 2", {"row": 0, "repeat": 3}, "y.repeat: with `row`"),
        ("1 2", {"row": "{sim}"}, "y.row: `files` has no capture {sim} in "),
        ("1 2", {"classes": ["a", 1]}, "mixes words with other values"),
    ],
)
def test_rows_that_do_not_pair(tmp_path, content, label, message):
    with pytest.raises(SpecError, match=message):
        labels_from(tmp_path, "a.txt", content, **label)


def test_a_shared_table_needs_a_row_for_files_of_one_sample(tmp_path):
    for sim in range(3):
        np.save(tmp_path / f"box{sim}.npy", np.ones((2, 2)))
        np.save(tmp_path / f"own{sim}.npy", CLEAN[sim])
    np.save(tmp_path / "all.npy", CLEAN)

    def values(**label):
        spec = {"files": tmp_path / "box{sim}.npy", "fields": {"x": {"axes": "xy"}}}
        return [sample["y"].tolist() for sample in Samples({**spec, "labels": {"y": label}})]

    assert values(file=tmp_path / "all.npy", row="{sim}") == CLEAN
    assert values(file=tmp_path / "own{sim}.npy") == CLEAN
    with pytest.raises(
        SpecError, match=r"all.npy: .*\(3, 2\), but .* 1 samples in .*box0.npy.*`row"
    ):
        values(file=tmp_path / "all.npy")


@pytest.mark.parametrize("column", [1, "kind"])
def test_words_under_a_commented_header_keep_their_first_row(tmp_path, column):
    content = "# name,kind\nA,cdm\nB,wdm\nC,fdm"
    classes = ["cdm", "wdm", "fdm"]
    assert labels_from(tmp_path, "a.csv", content, columns=column, classes=classes) == [0, 1, 2]


def test_whole_numbers_in_text_are_exact_to_64_bits(tmp_path):
    content = f"{2**64 - 1}\n{2**64 - 2}\n1"
    classes = [2**64 - 2, 2**64 - 1, 1]
    assert labels_from(tmp_path, "a.txt", content, columns=0, classes=classes) == [1, 0, 2]


@pytest.mark.parametrize("axes, content", [("nt", "1 2 3\n4 5 6"), ("tn", "1 4\n2 5\n3 6")])
def test_a_text_table_may_run_along_time(tmp_path, axes, content):
    np.save(tmp_path / "runs.npy", np.ones((2, 3, 4)))
    (tmp_path / "a.txt").write_text(content)
    spec = {
        "files": tmp_path / "runs.npy",
        "fields": {"x": {"axes": "ntx", "frames": 0}},
        "labels": {"y": {"file": tmp_path / "a.txt", "axes": axes, "frames": 0}},
    }
    assert [sample["y"] for sample in Samples(spec)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("kind", ["csv", "h5", "npy"])
def test_a_key_finds_the_row(tmp_path, kind):
    table = np.array(
        [(12, 0.75), (7, 0.25), (9, 0.5), (3, 1), (3, 2)], [("sim", "f4"), ("Om", "f8")]
    )
    (tmp_path / "a.csv").write_text("Sim,Om\n" + "".join(f"{sim:g},{om}\n" for sim, om in table))
    np.save(tmp_path / "a.npy", table)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["table"] = table
    label = {"file": tmp_path / f"a.{kind}", "row": "{sim}", "key": "sim"}
    label["dataset"] = "table" if kind == "h5" else None

    def values(*sims):
        for sim in sims:
            np.save(tmp_path / f"box{sim}.npy", np.ones(2))
        spec = {"files": tmp_path / "box{sim}.npy", "fields": {"x": {"axes": "x"}}}
        return [sample["y"].item() for sample in Samples({**spec, "labels": {"y": label}})]

    assert values("007", "9", "12") == [0.25, 0.5, 0.75]
    with pytest.raises(
        SpecError, match="box5.npy asks for '5', which the column 'sim' holds nowhere"
    ):
        values("5")
    with pytest.raises(SpecError, match=r"box3.npy asks for '3', .* in the rows \[3, 4\]"):
        values("3")


def test_a_key_may_be_a_word(tmp_path):
    table = "#Name Om\nLH_1 0.5\nLH_0 0.25"
    assert labels_from(tmp_path, "a.txt", table, row="LH_0", key=0, columns="Om") == [0.25] * 3
    assert labels_from(tmp_path, "a.txt", "12d4 5\n12d5 6", row="12d5", key=0) == [6] * 3
    assert labels_from(tmp_path, "a.csv", ",Om\n4,0.5\n2,0.25", row=2, key=0) == [0.25] * 3
