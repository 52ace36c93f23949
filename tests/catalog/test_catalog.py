"""Which samples a split has, and their labels."""

import errno
import itertools
import re
from dataclasses import astuple

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import numbered_shards, one_epoch, write

from dali_cosmo import DataError, Samples, Spec, SpecError
from dali_cosmo._spec.paths import most_slashes


def numbers(spec, split="train"):
    samples = list(Samples(spec, split))
    assert all((sample["x"] == sample["y"]).all() for sample in samples)
    return [int(sample["y"]) for sample in samples]


def test_globs_sort_naturally_and_lists_keep_their_order(tmp_path):
    spec = numbered_shards(tmp_path, [1, 0, 2, *[1] * 9])
    assert numbers(spec) == list(range(12))
    assert numbers({**spec, "files": [tmp_path / "rec11.h5", tmp_path / "rec2.h5"]}) == [11, 1, 2]
    assert astuple(Samples(spec).locate(2)) == (str(tmp_path / "rec2.h5"), "cube", 1, None)
    with pytest.raises(IndexError):
        Samples(spec)[12]


def test_two_dots_after_a_linked_folder(tmp_path):
    for folder, value in (("real", 1), ("home", 9)):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "d.h5", {"v": [value]})
    (tmp_path / "real/specs").mkdir()
    (tmp_path / "home/specs").symlink_to(tmp_path / "real/specs")
    text = "{files: %s, fields: {x: {dataset: v, axes: x}}}"
    (tmp_path / "real/specs/up.yaml").write_text(text % "[../d.h5, ../../home/d.h5]")
    (tmp_path / "real/beside.yaml").write_text(text % "d.h5")
    assert [each["x"] for each in Samples(tmp_path / "home/specs/up.yaml")] == [1, 9]
    assert Samples(tmp_path / "home/specs/../beside.yaml")[0]["x"] == 1


def test_select(shards):
    assert numbers({**shards, "select": {"first": 6}}) == list(range(6))
    assert numbers({**shards, "select": {"last": 3}}) == [10, 11, 12]
    assert numbers({**shards, "select": {"range": [4, 8]}}) == [4, 5, 6, 7]
    assert numbers({**shards, "select": {"range": [9, None]}}) == [9, 10, 11, 12]
    for select in ({"last": 14}, {"range": [4, 14]}, {"range": [13, None]}):
        with pytest.raises(SpecError, match="but there are 13 samples"):
            Samples({**shards, "select": select})
    assert numbers({**shards, "select": {"rows": [12, 5, 0]}}) == [12, 5, 0]
    assert numbers({**shards, "select": {"random": 5}}) == [3, 5, 7, 10, 11]  # must never change


@pytest.mark.parametrize(
    "by, pinned",
    [("sample", [4, 15, 18, 21, 23, 29, 36, 39]), ("file", [16, 17, 18, 19, 28, 29, 30, 31])],
)
def test_fractions_share_the_samples_out(tmp_path, by, pinned):
    part = {"fraction": 0.2, "by": by, "identity": "order"}
    parts = {"val": {**part, "fraction": [0.2, 0.4]}, "test": part}
    spec = {**numbered_shards(tmp_path, [4] * 10), "splits": parts}
    splits = [numbers(spec, name) for name in ("train", "val", "test")]
    assert tuple(map(len, splits)) == (24, 8, 8)
    assert sorted(np.concatenate(splits)) == list(range(40))
    assert (len({number // 4 for number in splits[1]}) == 2) == (by == "file")
    assert splits[1] == pinned  # users' results depend on this staying as it is
    for seed in (0, 1):
        options = {"split": "val", "seed": seed, "shard_id": seed, "num_shards": 2}
        assert one_epoch("torch", spec, 1, ["y"], **options)["y"].tolist() == splits[1][seed::2]


@pytest.fixture
def runs(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, times in (("run10", [12, 19.9, 31]), ("run07", [-7.5, 0, 4.9])):
            file[f"{name}/v"], file[f"{name}/t"] = np.ones((3, 2)), times
            file[name].attrs.update(omega=np.float32(0.1 * int(name[3:])), sigma=3)
        file.attrs["box"] = [1.5, 2.5]
    return Spec(
        files=tmp_path / "a.h5",
        match=r"run(?P<id>\d+)",
        fields={"x": {"dataset": "run{id}/v", "axes": "nx"}},
    )


@pytest.mark.parametrize(
    "label, expected, dtype",
    [
        ({"capture": "id"}, [7, 7, 7, 10, 10, 10], "int64"),
        ({"capture": "id", "classes": [10, 8, 7]}, [2, 2, 2, 0, 0, 0], "int64"),
        ({"capture": "id", "dtype": "float16"}, [7, 7, 7, 10, 10, 10], "float16"),
        ({"attribute": "box"}, [[1.5, 2.5]] * 6, "float32"),
        ({"attribute": "run{id}/omega", "keep": [0, 0.7]}, [0.7] * 3, "float32"),
        (
            {"attribute": ["run{id}/omega", "run{id}/sigma"], "normalize": {"scale": [10, 2]}},
            [[7, 6]] * 3 + [[10, 6]] * 3,
            "float32",
        ),
        ({"dataset": "run{id}/t", "keep": [0, 12]}, [0, 4.9, 12], "float32"),
        ({"dataset": "run{id}/t", "bin": {"width": 5, "origin": -10}}, [0, 2, 2, 4, 5, 8], "int64"),
        (
            {"dataset": "run{id}/t", "bin": {"width": 5, "origin": "group_min"}},
            [0, 1, 1, 0, 1, 4],
            "int64",
        ),
    ],
)
def test_labels(runs, framework, engine, label, expected, dtype):
    out = one_epoch(framework, runs.replace(labels={"y": label}), 4, ["y"], train=False, **engine)
    assert out["y"].dtype == dtype and out["y"].shape == np.shape(expected)
    np.testing.assert_allclose(out["y"], expected, rtol=1e-6)


def labels_of(folder, label, *files):
    """Write files, each given as a dict of label datasets, and return the delivered labels."""
    paths = [
        write(folder / f"{number}.h5", {"v": np.ones((len(next(iter(each.values()))), 2)), **each})
        for number, each in enumerate(files)
    ]
    spec = Spec(files=paths, fields={"x": {"dataset": "v", "axes": "nx"}}, labels={"y": label})
    spec.save(folder / "spec.yaml")
    return [sample["y"].tolist() for sample in Samples(folder / "spec.yaml")]


ODD = 2**53 + 1  # the first whole number that float64 lacks


@pytest.mark.parametrize("keys", [{}, {"dtype": "int64"}])
def test_signed_and_unsigned_labels_join_exactly(tmp_path, keys):
    signed, unsigned = np.int64([-ODD, 2**24 + 1]), np.uint64([ODD, 2**63 - 1])
    columns = labels_of(tmp_path, {"dataset": ["a", "b"], **keys}, {"a": signed, "b": unsigned})
    assert columns == [[-ODD, ODD], [2**24 + 1, 2**63 - 1]]
    rows = labels_of(tmp_path, {"dataset": "a", **keys}, {"a": signed}, {"a": unsigned})
    assert rows == [-ODD, 2**24 + 1, ODD, 2**63 - 1]
    with pytest.raises(SpecError, match=f"int64 cannot hold the value {2**63}"):
        labels_of(tmp_path, {"dataset": "a", **keys}, {"a": signed}, {"a": np.uint64([2**63])})


@pytest.mark.parametrize(
    "label, stored, expected",
    [
        ({"keep": [ODD, ODD]}, np.int64([ODD - 1, ODD, ODD + 1]), [ODD]),
        ({"keep": [ODD - 1, ODD - 1]}, np.uint64([ODD - 1, ODD]), [ODD - 1]),
        ({"classes": [ODD, ODD - 1]}, np.int64([ODD - 1, ODD]), [1, 0]),
        ({"bin": {"width": 1, "origin": ODD}}, np.int64([ODD, ODD + 1, ODD + 2]), [0, 1, 2]),
        (
            {"bin": {"width": 1, "origin": "group_min"}},
            np.int64([ODD, ODD + 1, ODD + 2]),
            [0, 1, 2],
        ),
        ({"bin": {"width": 1000, "origin": 17 * 10**17}}, np.int64([17 * 10**17 + 9984]), [9]),
        ({"bin": {"width": 0.1}}, np.int64([3, 7]), [30, 70]),
        ({"bin": {"width": 1}}, np.float16([2048, 2050]), [2048, 2050]),
        *(
            (
                {"keep": [0.7, 1], "bin": {"width": 0.1, "origin": 0.7}},
                np.array([0.6, 0.7, 0.75, 0.8, 0.89, 0.9, 1], dtype),
                [0, 0, 1, 1, 2, 3],
            )
            for dtype in ("f2", "f4", "f8")
        ),
    ],
)
def test_numbers_in_a_spec_meet_the_stored_ones(tmp_path, label, stored, expected):
    assert labels_of(tmp_path, {"dataset": "a", **label}, {"a": stored}) == expected


def test_each_column_of_a_label_is_compared_in_its_own_type(tmp_path):
    label = {"dataset": ["a", "b"], "keep": [0.7, 1], "classes": [1, 0.7]}
    columns = {"a": np.float32([0.7, 0.5]), "b": np.float64([0.7, 1])}
    assert labels_of(tmp_path, label, columns) == [[1, 1]]


def test_a_capture_of_19_digits_stays_whole(tmp_path):
    spec = Spec(
        files=write(tmp_path / "a.h5", {f"star{2**62 + 1}": np.ones(2)}),
        match=r"star(?P<id>\d+)",
        fields={"x": {"dataset": "star{id}", "axes": "x"}},
        labels={"y": {"capture": "id"}},
    )
    assert Samples(spec)[0]["y"] == 2**62 + 1


def test_more_samples_than_can_be_listed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (10**12, 4), "f4", chunks=(1024, 4))
    with pytest.raises(
        DataError, match="a.h5: v has shape .* 1,000,000,000,000 samples would take"
    ):
        Samples({"files": tmp_path / "a.h5", "fields": {"x": {"dataset": "v", "axes": "nx"}}})


PIECES = re.split(
    " ", r"a / . \. \d \D \w \S [^/] [^a] [0-9.] [+-9] [.-] ( ) | * + ? {2} \1 \\ [ ]"
)


@settings(max_examples=1500)
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=6))
@pytest.mark.filterwarnings("ignore:Possible")
def test_match_never_skips_a_depth_that_it_could_reach(pieces):
    try:
        pattern = re.compile("".join(pieces))
    except re.error:
        return
    texts = ("".join(each) for size in range(5) for each in itertools.product("a/1", repeat=size))
    deepest = max((text.count("/") for text in texts if pattern.fullmatch(text)), default=0)
    assert deepest <= most_slashes(pattern.pattern)


@pytest.mark.parametrize("module, name", [(h5py.h5g, "get_objinfo"), (h5py.h5a, "open")])
def test_a_passing_error_while_cataloguing_loses_nothing(runs, monkeypatch, module, name):
    original = getattr(module, name)

    def fail_once(*_):
        monkeypatch.setattr(module, name, original)
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(module, name, fail_once)
    spec = runs.replace(match=r"run(?P<id>\d+)/v", labels={"y": {"attribute": "run{id}/sigma"}})
    assert [sample["y"] for sample in Samples(spec)] == [3] * 6
    assert getattr(module, name) is original


def test_all_splits_count_the_same_classes(runs):
    labels = {"id": {"capture": "id"}, "kind": {"capture": "id", "classes": [10, 8, 7]}}
    spec = runs.replace(labels=labels, splits={"val": {"fraction": 0.5, "by": "group"}})
    for split in ("train", "val"):
        samples = Samples(spec, split)
        assert len({int(sample["id"]) for sample in samples}) == 1
        assert (samples.num_classes("id"), samples.num_classes("kind")) == (11, 3)


def test_dropout_zeroes_whole_labels_after_normalising(tmp_path, framework):
    label = {"dataset": "y", "normalize": {"standardize": {"mean": 5, "std": 1}}, "dropout": 0.25}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": np.ones((1, 2)), "y": [[6.0, 7.0]]}),
        fields={"x": {"dataset": "v", "axes": "nx"}},
        labels={"y": label},
        epoch_size=2000,
    )
    delivered = one_epoch(framework, spec, 500, ["y"])["y"]
    values, counts = np.unique(delivered, return_counts=True, axis=0)
    assert values.tolist() == [[0, 0], [1, 2]] and 440 < counts[0] < 560
    assert one_epoch(framework, spec, 1, ["y"], train=False)["y"].tolist() == [[1, 2]]
    assert spec.invert("y", [[1, 2]]).tolist() == [[6, 7]]
