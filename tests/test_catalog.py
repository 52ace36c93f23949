"""Which samples a split has, and their labels."""

import h5py
import numpy as np
import pytest
from support import numbered_shards, one_epoch, write

from dali_cosmo import Samples, Spec


def numbers(spec, split="train"):
    samples = list(Samples(spec, split))
    assert all((sample["x"] == sample["y"]).all() for sample in samples)
    return [int(sample["y"]) for sample in samples]


def test_globs_sort_naturally_and_lists_keep_their_order(tmp_path):
    spec = numbered_shards(tmp_path, [1, 0, 2, *[1] * 9])
    assert numbers(spec) == list(range(12))
    assert numbers({**spec, "files": [tmp_path / "rec11.h5", tmp_path / "rec2.h5"]}) == [11, 1, 2]
    assert Samples(spec).locate(2) == (str(tmp_path / "rec2.h5"), "cube", 1)
    with pytest.raises(IndexError):
        Samples(spec)[12]


def test_select(shards):
    assert numbers({**shards, "select": {"first": 6}}) == list(range(6))
    assert numbers({**shards, "select": {"rows": [12, 5, 0]}}) == [0, 5, 12]
    assert numbers({**shards, "select": {"random": 5}}) == [3, 5, 7, 10, 11]  # pinned for good


@pytest.mark.parametrize(
    "by, pinned",
    [("sample", [4, 15, 18, 21, 23, 29, 36, 39]), ("file", [16, 17, 18, 19, 28, 29, 30, 31])],
)
def test_fractions_share_the_samples_out(tmp_path, by, pinned):
    part = {"fraction": 0.2, "by": by}
    spec = {**numbered_shards(tmp_path, [4] * 10), "splits": {"val": part, "test": part}}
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
