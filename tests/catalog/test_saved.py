"""A catalogue of many groups is saved whole, and used until anything that it rests on changes."""

import os
import warnings

import h5py
import numpy as np
import pytest
from support import write

from dali_cosmo import DataError, Samples
from dali_cosmo._catalog import saved


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], saved.build_catalog
    monkeypatch.setattr(saved, "_MANY_GROUPS", 2)
    monkeypatch.setattr(saved, "build_catalog", lambda *given: calls.append(1) or build(*given))
    return calls


@pytest.fixture
def spec(tmp_path):
    for number in range(3):
        write(tmp_path / f"source{number}.h5", {"v": np.full(4, number, "f4")})
        with h5py.File(tmp_path / f"run{number}.h5", "w") as file:
            file["v"] = h5py.ExternalLink(f"source{number}.h5", "v")
    np.savetxt(tmp_path / "table.txt", [10, 11, 12, 13])
    np.save(tmp_path / "factor.npy", [2.0])
    field = {"dataset": "v", "axes": "x", "normalize": [{"scale": str(tmp_path / "factor.npy")}]}
    labels = {"y": {"file": tmp_path / "table.txt", "row": "{run}"}}
    return {"files": tmp_path / "run{run}.h5", "fields": {"x": field}, "labels": labels}


def values_of(spec):
    return [(each["x"][0], each["y"].item()) for each in Samples(spec)]


def in_place(path, change):
    """Keep the file's size and its time of modification, as `rsync -t` would."""
    before = os.stat(path)
    change()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_later_start_builds_nothing(spec, builds):
    assert values_of(spec) == values_of(spec) == [(0, 10), (2, 11), (4, 12)]
    assert len(builds) == 1


def test_every_change_is_noticed(spec, builds, tmp_path):
    values_of(spec)
    in_place(table := tmp_path / "table.txt", lambda: np.savetxt(table, [20, 21, 22, 23]))
    assert values_of(spec) == [(0, 20), (2, 21), (4, 22)]
    np.save(tmp_path / "factor.npy", [3.0])
    assert values_of(spec) == [(0, 20), (3, 21), (6, 22)]
    write(tmp_path / "source1.h5", {"before": np.ones(999), "v": np.full(4, 7, "f4")})
    assert values_of(spec) == [(0, 20), (21, 21), (6, 22)]
    (tmp_path / "run0.h5").rename(tmp_path / "run3.h5")
    assert values_of(spec) == [(21, 21), (6, 22), (0, 23)]
    assert values_of({**spec, "select": {"last": 1}}) == [(0, 23)]
    (tmp_path / "source2.h5").unlink()
    with pytest.raises(DataError, match="dangling link"):
        Samples(spec)


def test_its_warnings_are_given_again(tmp_path, builds):
    for number, frames in enumerate([4, 1, 4]):
        write(tmp_path / f"{number}.h5", {"v": np.ones((frames, 2), "f4")})
    field = {"dataset": "v", "axes": "tx", "frames": [0, 2]}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            Samples({"files": tmp_path / "*.h5", "fields": {"x": field}})
    first, second = (str(each.message) for each in caught)
    assert first == second and "1.h5" in first and len(builds) == 1
