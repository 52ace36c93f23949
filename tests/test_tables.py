"""Labels from tables: text, `.npy` and compound datasets."""

import h5py
import numpy as np
import pytest

from dali_cosmo import DataError, Samples, SpecError

CLEAN = [[0.25, 7], [0.5, 8], [0.75, 9]]


def labels_from(folder, name, content=None, **label):
    np.save(folder / "maps.npy", np.ones((3, 2, 2)))
    if content is not None:
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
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
        ("a.txt", "0.25 7\r0.5 8\r0.75 9\r", {}),
        ("a.txt", "# run\n#Name n Om\nLH_0 7 .25\nLH_1 8 .5\nLH_2 9 .75", {"columns": ["Om", "n"]}),
        ("a.txt", "LH_0 7 .25\nLH_1 8 .5\nLH_2 9 .75", {"columns": [2, 1]}),
        ("a.txt", "0.25 0.5 0.75\n7 8 9", {"axes": "cn"}),
        ("a.csv", "Om,n\n0.25,7\n0.5,8\n0.75,9\n", {}),
        ("a.csv", '\ufeff"Om", n ,\r\n"0.25", 7,\r\n0.5,8,\r\n\r\n0.75,9,\r\n,,\r\n', {}),
        ("a.csv", "# Om,n\n0.25,7\n0.5,8\n0.75,9\n", {"columns": ["Om", "n"]}),
        ("a.csv", ',Om,note,n\n0,.25,"a, #b",7\n1,.5,,8\n2,.75,c,9', {"columns": ["Om", "n"]}),
    ],
)
def test_a_table_as_people_save_it(tmp_path, name, content, label):
    assert labels_from(tmp_path, name, content, **label) == CLEAN


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", "Om n\n0.25 7\n0.5 8", "line 1: 'Om' is not a number.* begin the line with #"),
        (
            "a.txt",
            "# a\n0.25 7\n\n0.5\n0.75 9",
            "line 4, '0.5', has another number of columns than line 2",
        ),
        ("a.txt", "0,25 7\n0,5 8\n0,75 9", "line 1: '0,25' is not a number"),
        ("a.txt", "1 7\n#N/A 8\n2 9\n3 9", "line 2: '#N/A' is not a number"),
        ("a.txt", "1\n\n2\n3", "line 2 is empty, and may be a missing value"),
        ("a.txt", "1 2\n3 4\n5 6".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.txt", "# nothing\n", "has no rows"),
        ("a.csv", "1,7\n2,8\n3,9\n4,9", "line 1, '1,7', holds values.* one header"),
        ("a.csv", "a,b\n1,7\n,\n2,8\n3,9", "line 3: '' is not a number"),
        ("a.csv", "a,b\n1,7\n#DIV/0!,8\n2,8\n3,9", "line 3: '#DIV/0!' is not a number"),
        ("a.csv", "a;b\n1;7\n2;8\n3;9", "line 1, 'a;b', has no commas"),
        ("a.csv", 'a,b\n1,"7\n2,8\n3,9', "line 2 has a quotation mark"),
        ("a.csv", ",a\n0,7\n1,8\n2,9", "line 1, .* gives column 0 no name.* pandas"),
    ],
)
def test_a_table_that_could_mislead(tmp_path, name, content, message):
    with pytest.raises(DataError, match=f"{name}: {message}"):
        labels_from(tmp_path, name, content)


def test_one_column_words_and_large_whole_numbers(tmp_path):
    table = f"kind,id,mass\ndisc,{2**60 + 1},1\nring,2,2.5\ndisc,3,4"
    assert labels_from(tmp_path, "a.csv", table, columns="id") == [2**60 + 1, 2, 3]
    assert labels_from(tmp_path, "a.csv", columns=["mass"]) == [[1], [2.5], [4]]
    assert labels_from(tmp_path, "a.csv", columns="kind", classes=["ring", "disc"]) == [1, 0, 1]
    assert labels_from(tmp_path, "a.csv", columns="mass", row=1) == [2.5] * 3
    with pytest.raises(SpecError, match=r"a.csv has the value ring, which is not in \['disc'\]"):
        labels_from(tmp_path, "a.csv", columns="kind", classes="disc")
    with pytest.raises(DataError, match="has no column 'Mass'. Did you mean 'mass'"):
        labels_from(tmp_path, "a.csv", columns="Mass")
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
        file["table"], file["kinds"] = records, ["disc", "ring", "disc"]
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
        ("1 2", {}, "has 1 rows, but .* write `repeat: 3`"),
        ("1 2\n3 4", {"repeat": 3}, "has 2 rows, but .* 3 samples .* one row for each 3"),
        ("1 2\n3 4", {"row": 2}, "has 2 rows, but .*maps.npy asks for row '2'.* use 0 to 1"),
        ("1 2", {"row": 0, "repeat": 3}, "y.repeat: with `row`"),
        ("1 2", {"row": "{sim}"}, r"y.row: `match` has no capture \(\?P<sim>"),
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

    assert (
        values(file=tmp_path / "all.npy", row="{sim}")
        == values(file=tmp_path / "own{sim}.npy")
        == CLEAN
    )
    with pytest.raises(
        SpecError, match=r"all.npy: .*\(3, 2\), but .* 1 samples in .*box0.npy.*`row"
    ):
        values(file=tmp_path / "all.npy")
