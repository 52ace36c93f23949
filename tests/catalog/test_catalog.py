"""Which samples a split has, and their labels."""

import errno
import itertools
import pickle
import re
from dataclasses import astuple

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import numbered_shards, one_epoch, write

from dali_cosmo import DataError, Samples, Spec, SpecError
from dali_cosmo._spec.paths import max_slashes_in_match


def sample_numbers(spec, split="train"):
    """Return which samples of `numbered_shards` a split has, and check their fields' values."""
    samples = list(Samples(spec, split))
    for sample in samples:
        assert (sample["x"] == sample["y"]).all()
    return [int(sample["y"]) for sample in samples]


def test_globs_sort_naturally_and_lists_keep_their_order(tmp_path):
    spec = numbered_shards(tmp_path, [1, 0, 2] + [1] * 9)
    assert sample_numbers(spec) == list(range(12))
    listed_files = [tmp_path / "rec11.h5", tmp_path / "rec2.h5"]
    assert sample_numbers({**spec, "files": listed_files}) == [11, 1, 2]
    assert astuple(Samples(spec).locate(2)) == (str(tmp_path / "rec2.h5"), "cube", 1, None)
    with pytest.raises(IndexError):
        Samples(spec)[12]


def test_two_dots_after_a_linked_folder_lead_to_its_real_parent(tmp_path):
    for folder, value in (("real", 1), ("home", 9)):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "d.h5", {"v": [value]})
    (tmp_path / "real/specs").mkdir()
    (tmp_path / "home/specs").symlink_to(tmp_path / "real/specs")
    template = "{files: %s, fields: {x: {dataset: v, axes: x}}}"
    (tmp_path / "real/specs/up.yaml").write_text(template % "[../d.h5, ../../home/d.h5]")
    (tmp_path / "real/beside.yaml").write_text(template % "d.h5")
    assert [sample["x"] for sample in Samples(tmp_path / "home/specs/up.yaml")] == [1, 9]
    assert Samples(tmp_path / "home/specs/../beside.yaml")[0]["x"] == 1


@pytest.mark.parametrize(
    "select, expected",
    [
        ({"first": 6}, [0, 1, 2, 3, 4, 5]),
        ({"last": 3}, [10, 11, 12]),
        ({"range": [4, 8]}, [4, 5, 6, 7]),
        ({"range": [9, None]}, [9, 10, 11, 12]),
        ({"rows": [12, 5, 0]}, [12, 5, 0]),
        ({"random": 5}, [3, 5, 7, 10, 11]),  # users' results depend on this staying as it is
    ],
)
def test_select(shards, select, expected):
    assert sample_numbers({**shards, "select": select}) == expected


@pytest.mark.parametrize("select", [{"last": 14}, {"range": [4, 14]}, {"range": [13, None]}])
def test_select_must_stay_within_the_samples(shards, select):
    with pytest.raises(SpecError, match="but there are 13 samples"):
        Samples({**shards, "select": select})


@pytest.mark.parametrize(
    "by, expected_val",
    [("sample", [4, 15, 18, 21, 23, 29, 36, 39]), ("file", [16, 17, 18, 19, 28, 29, 30, 31])],
)
def test_fractions_share_the_samples_out(tmp_path, by, expected_val):
    spec = numbered_shards(tmp_path, [4] * 10)
    spec["splits"] = {
        "val": {"fraction": [0.2, 0.4], "by": by, "identity": "order"},
        "test": {"fraction": 0.2, "by": by, "identity": "order"},
    }
    train = sample_numbers(spec, "train")
    val = sample_numbers(spec, "val")
    test = sample_numbers(spec, "test")
    assert (len(train), len(val), len(test)) == (24, 8, 8)
    assert sorted(train + val + test) == list(range(40))
    val_files = {number // 4 for number in val}
    assert (len(val_files) == 2) == (by == "file")
    assert val == expected_val  # users' results depend on this staying as it is

    # Neither the seed nor the rank changes which samples a split has.
    for rank in (0, 1):
        epoch = one_epoch(
            "torch", spec, 1, ["y"], split="val", seed=rank, shard_id=rank, num_shards=2
        )
        assert epoch["y"].tolist() == val[rank::2]


@pytest.fixture
def runs(tmp_path):
    """A spec for one file with two HDF5 groups, run07 and run10, of three samples each."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, times in ((10, [12, 19.9, 31]), (7, [-7.5, 0, 4.9])):
            run = file.create_group(f"run{number:02}")
            run["v"] = np.ones((3, 2))
            run["t"] = times
            run.attrs.update(omega=np.float32(0.1 * number), sigma=3)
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
    spec = runs.replace(labels={"y": label})
    delivered = one_epoch(framework, spec, 4, ["y"], train=False, **engine)["y"]
    assert delivered.dtype == dtype
    assert delivered.shape == np.shape(expected)
    np.testing.assert_allclose(delivered, expected, rtol=1e-6)


def delivered_labels(folder, label, *files):
    """Write files, each given as a dict of label datasets, and return each sample's label."""
    paths = []
    for number, datasets in enumerate(files):
        first_dataset = next(iter(datasets.values()))
        field_values = np.ones((len(first_dataset), 2))
        paths.append(write(folder / f"{number}.h5", {"v": field_values, **datasets}))
    spec = Spec(files=paths, fields={"x": {"dataset": "v", "axes": "nx"}}, labels={"y": label})
    spec.save(folder / "spec.yaml")  # its numbers must survive YAML too
    return [sample["y"].tolist() for sample in Samples(folder / "spec.yaml")]


HUGE = 2**53 + 1  # the first integer that float64 cannot hold


@pytest.mark.parametrize("keys", [{}, {"dtype": "int64"}])
def test_signed_and_unsigned_labels_join_exactly(tmp_path, keys):
    signed = np.int64([-HUGE, 2**24 + 1])
    unsigned = np.uint64([HUGE, 2**63 - 1])

    two_columns = {"dataset": ["a", "b"], **keys}
    side_by_side = delivered_labels(tmp_path, two_columns, {"a": signed, "b": unsigned})
    assert side_by_side == [[-HUGE, HUGE], [2**24 + 1, 2**63 - 1]]

    one_column = {"dataset": "a", **keys}
    across_files = delivered_labels(tmp_path, one_column, {"a": signed}, {"a": unsigned})
    assert across_files == [-HUGE, 2**24 + 1, HUGE, 2**63 - 1]

    with pytest.raises(SpecError, match=f"int64 cannot hold the value {2**63}"):
        delivered_labels(tmp_path, one_column, {"a": signed}, {"a": np.uint64([2**63])})


@pytest.mark.parametrize(
    "label, stored, expected",
    [
        ({"keep": [HUGE, HUGE]}, np.int64([HUGE - 1, HUGE, HUGE + 1]), [HUGE]),
        ({"keep": [HUGE - 1, HUGE - 1]}, np.uint64([HUGE - 1, HUGE]), [HUGE - 1]),
        ({"classes": [HUGE, HUGE - 1]}, np.int64([HUGE - 1, HUGE]), [1, 0]),
        ({"bin": {"width": 1, "origin": HUGE}}, HUGE + np.int64([0, 1, 2]), [0, 1, 2]),
        ({"bin": {"width": 1, "origin": "group_min"}}, HUGE + np.int64([0, 1, 2]), [0, 1, 2]),
        ({"bin": {"width": 1000, "origin": 17 * 10**17}}, np.int64([17 * 10**17 + 9984]), [9]),
        ({"bin": {"width": 0.1}}, np.int64([3, 7]), [30, 70]),
        ({"bin": {"width": 1}}, np.float16([2048, 2050]), [2048, 2050]),
    ],
)
def test_numbers_in_a_spec_are_compared_exactly_with_stored_ones(tmp_path, label, stored, expected):
    assert delivered_labels(tmp_path, {"dataset": "a", **label}, {"a": stored}) == expected


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_decimals_in_a_spec_match_their_nearest_stored_floats(tmp_path, dtype):
    label = {"dataset": "a", "keep": [0.7, 1], "bin": {"width": 0.1, "origin": 0.7}}
    stored = np.array([0.6, 0.7, 0.75, 0.8, 0.89, 0.9, 1], dtype)
    assert delivered_labels(tmp_path, label, {"a": stored}) == [0, 0, 1, 1, 2, 3]


def test_each_column_of_a_label_is_compared_in_its_own_type(tmp_path):
    label = {"dataset": ["a", "b"], "keep": [0.7, 1], "classes": [1, 0.7]}
    columns = {"a": np.float32([0.7, 0.5]), "b": np.float64([0.7, 1])}
    assert delivered_labels(tmp_path, label, columns) == [[1, 1]]


def test_a_capture_of_19_digits_stays_exact(tmp_path):
    spec = Spec(
        files=write(tmp_path / "a.h5", {f"star{2**62 + 1}": np.ones(2)}),
        match=r"star(?P<id>\d+)",
        fields={"x": {"dataset": "star{id}", "axes": "x"}},
        labels={"y": {"capture": "id"}},
    )
    assert Samples(spec)[0]["y"] == 2**62 + 1


def test_more_samples_than_can_be_listed_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (10**12, 4), "f4", chunks=(1024, 4))
    message = "a.h5: v has shape .* 1,000,000,000,000 samples would take"
    with pytest.raises(DataError, match=message):
        Samples({"files": tmp_path / "a.h5", "fields": {"x": {"dataset": "v", "axes": "nx"}}})


REGEX_TOKENS = r"a / . \. \d \D \w \S [^/] [^a] [0-9.] [+-9] [.-] ( ) | * + ? {2} \1 \\ [ ]"


def short_paths():
    """Yield every text of up to four of the characters a, / and 1."""
    for length in range(5):
        for characters in itertools.product("a/1", repeat=length):
            yield "".join(characters)


@settings(max_examples=1500)
@given(tokens=st.lists(st.sampled_from(REGEX_TOKENS.split()), max_size=6))
@pytest.mark.filterwarnings("ignore:Possible")  # `re` warns of sets that may change their meaning
def test_match_never_skips_a_depth_that_it_could_reach(tokens):
    """A scan walks a file only as deep as `max_slashes_in_match` says that a match can lie."""
    try:
        regex = re.compile("".join(tokens))
    except re.error:
        return
    depths = [path.count("/") for path in short_paths() if regex.fullmatch(path)]
    assert max(depths, default=0) <= max_slashes_in_match(regex.pattern)


@pytest.mark.parametrize("module, name", [(h5py.h5g, "get_objinfo"), (h5py.h5a, "open")])
def test_a_transient_error_during_a_scan_loses_nothing(runs, monkeypatch, module, name):
    original = getattr(module, name)

    def fail_once(*_):
        monkeypatch.setattr(module, name, original)
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(module, name, fail_once)
    spec = runs.replace(match=r"run(?P<id>\d+)/v", labels={"y": {"attribute": "run{id}/sigma"}})
    assert [sample["y"] for sample in Samples(spec)] == [3] * 6
    assert getattr(module, name) is original  # so the error did occur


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
    distinct_rows, counts = np.unique(delivered, return_counts=True, axis=0)
    assert distinct_rows.tolist() == [[0, 0], [1, 2]]
    assert 440 < counts[0] < 560  # a quarter of 2000, within three standard deviations
    assert one_epoch(framework, spec, 1, ["y"], train=False)["y"].tolist() == [[1, 2]]
    assert spec.invert("y", [[1, 2]]).tolist() == [[6, 7]]


def test_a_slice_of_samples_is_a_sequence_of_those(shards):
    samples = Samples(shards)
    for part in (slice(3, 9), slice(None, None, -2), slice(-3, 99), slice(5, 2)):
        expected = list(range(13))[part]
        assert [sample["y"] for sample in samples[part]] == expected
        assert f"{len(expected)} samples" in repr(samples[part])
    part = pickle.loads(pickle.dumps(samples[4:][::3]))
    assert (len(part), part[-1]["x"].max(), part.locate(1).row) == (3, 10, 0)
    with pytest.raises(IndexError, match="no sample 3"):
        part[3]
