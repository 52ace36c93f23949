"""A catalog of many groups is saved whole, and used until anything that it depends on changes."""

import os
import warnings
from unittest import mock

import h5py
import numpy as np
import pytest
from support import write

from dali_cosmo import DataError, Samples
from dali_cosmo._catalog import saved


@pytest.fixture
def build_catalog(monkeypatch):
    """Counts how often a catalog is built. Even one of two groups is saved."""
    counter = mock.Mock(wraps=saved.build_catalog)
    monkeypatch.setattr(saved, "_MANY_GROUPS", 2)
    monkeypatch.setattr(saved, "build_catalog", counter)
    return counter


@pytest.fixture
def spec(tmp_path):
    """Three runs that depend on other files: a link's target, a table, and a factor of 2.

    Run i holds the value i, and has the label 10 + i.
    """
    for number in range(3):
        write(tmp_path / f"source{number}.h5", {"v": np.full(4, number, "f4")})
        with h5py.File(tmp_path / f"run{number}.h5", "w") as file:
            file["v"] = h5py.ExternalLink(f"source{number}.h5", "v")
    np.savetxt(tmp_path / "table.txt", [10, 11, 12, 13])
    np.save(tmp_path / "factor.npy", [2.0])
    field = {"dataset": "v", "axes": "x", "normalize": [{"scale": str(tmp_path / "factor.npy")}]}
    labels = {"y": {"file": tmp_path / "table.txt", "row": "{run}"}}
    return {"files": tmp_path / "run{run}.h5", "fields": {"x": field}, "labels": labels}


def values_and_labels(spec):
    return [(sample["x"][0], sample["y"].item()) for sample in Samples(spec)]


def overwrite_keeping_time(path, rows):
    """Replace a table but keep its time of modification, as `rsync -t` would."""
    before = os.stat(path)
    np.savetxt(path, rows)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_later_start_builds_nothing(spec, build_catalog):
    for _ in range(2):
        assert values_and_labels(spec) == [(0, 10), (2, 11), (4, 12)]
    assert build_catalog.call_count == 1


def test_every_change_is_noticed(spec, build_catalog, tmp_path):
    values_and_labels(spec)

    overwrite_keeping_time(tmp_path / "table.txt", [20, 21, 22, 23])  # and its size
    assert values_and_labels(spec) == [(0, 20), (2, 21), (4, 22)]

    np.save(tmp_path / "factor.npy", [3.0])
    assert values_and_labels(spec) == [(0, 20), (3, 21), (6, 22)]

    # The first dataset moves `v` to another offset in the file.
    write(tmp_path / "source1.h5", {"before": np.ones(999), "v": np.full(4, 7, "f4")})
    assert values_and_labels(spec) == [(0, 20), (21, 21), (6, 22)]

    (tmp_path / "run0.h5").rename(tmp_path / "run3.h5")
    assert values_and_labels(spec) == [(21, 21), (6, 22), (0, 23)]

    assert values_and_labels({**spec, "select": {"last": 1}}) == [(0, 23)]

    (tmp_path / "source2.h5").unlink()
    with pytest.raises(DataError, match="dangling link"):
        Samples(spec)


def test_a_saved_catalog_repeats_its_warnings(tmp_path, build_catalog):
    for number, frames in enumerate([4, 1, 4]):  # 1.h5 is too short for a window
        write(tmp_path / f"{number}.h5", {"v": np.ones((frames, 2), "f4")})
    field = {"dataset": "v", "axes": "tx", "frames": [0, 2]}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            Samples({"files": tmp_path / "*.h5", "fields": {"x": field}})
    when_built, when_loaded = (str(warning.message) for warning in caught)
    assert "1.h5" in when_built
    assert when_loaded == when_built
    assert build_catalog.call_count == 1
