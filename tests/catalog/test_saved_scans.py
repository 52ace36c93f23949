"""What a first start saves of each file, and how a later one notices a change."""

import os
import shutil

import h5py
import numpy as np
import pytest
from support import noise, numbered_shards, write

from dali_cosmo import Samples, _sharing
from dali_cosmo._catalog.scan import saved_scans
from dali_cosmo._formats.hdf5 import describe
from dali_cosmo._formats.hdf5 import format as hdf5_format

VALUES = noise((6, 512, 512), "u2") % 50


def record_calls(monkeypatch, module, name, first_arguments):
    """Make a module's function add its first argument to a list."""
    function = getattr(module, name)

    def recording(first, *others):
        first_arguments.append(first)
        return function(first, *others)

    monkeypatch.setattr(module, name, recording)


def test_a_second_start_opens_only_the_files_that_changed(tmp_path, monkeypatch):
    spec = numbered_shards(tmp_path, [1] * 60)
    opened = []
    record_calls(monkeypatch, saved_scans, "scan_file", opened)
    Samples(spec)
    assert len(opened) == len(os.listdir(tmp_path)) == 60  # nothing is written beside the data
    opened.clear()
    changed = write(tmp_path / "rec7.h5", {"cube": np.ones((2, 4, 4, 4)), "number": [-1.0, -2.0]})
    samples = Samples(spec)
    assert [str(path) for path in opened] == [changed]
    assert [sample["y"] for sample in samples] == [*range(7), -1, -2, *range(8, 60)]
    assert samples[60]["x"].mean() == 59

    for store in _sharing.user_cache("scans").iterdir():
        store.write_bytes(store.read_bytes()[:-20])
    assert len(Samples(spec)) == 61
    assert len(opened) == 61


@pytest.fixture
def listings(monkeypatch):
    """The datasets whose chunks have been listed."""
    datasets = []
    for module in (hdf5_format, describe):
        record_calls(monkeypatch, module, "list_chunks", datasets)
    return datasets


def test_short_chunk_tables_are_saved_with_the_catalog(tmp_path, listings):
    spec = numbered_shards(tmp_path, [2] * 60, chunks=(1, 2, 4, 4), compression="gzip")
    for _ in range(2):
        assert [sample["x"].mean() for sample in Samples(spec)] == list(range(120))
        assert len(listings) == 60


def test_a_long_chunk_table_is_listed_at_the_first_read_and_saved(tmp_path, listings):
    path = write(tmp_path / "a.h5", {"v": VALUES}, chunks=(1, 32, 32), compression="gzip")
    spec = {"files": path, "fields": {"x": {"dataset": "v", "axes": "nxy"}}}
    Samples(spec)
    assert not listings
    for _ in range(2):
        assert np.array_equal(Samples(spec)[3]["x"], VALUES[3])
    assert len(listings) == 1
    with h5py.File(path, "r+") as file:
        file["v"][0] = 7
    assert (Samples(spec)[0]["x"] == 7).all()


def test_a_saved_catalog_notices_a_swap_that_keeps_size_and_time(tmp_path):
    spec = numbered_shards(tmp_path, [1] * 60)
    Samples(spec)
    times = (tmp_path / "rec3.h5").stat()
    shutil.copy(tmp_path / "rec9.h5", tmp_path / "rec3.h5")
    os.utime(tmp_path / "rec3.h5", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert Samples(spec)[3]["y"] == Samples(spec)[3]["x"].mean() == 9


@pytest.mark.parametrize("label", [{"attribute": "p/omega"}, {"dataset": "p/omega"}], ids=str)
def test_a_saved_catalog_notices_a_change_behind_an_external_link(tmp_path, label):
    spec = {**numbered_shards(tmp_path, [1] * 50), "labels": {"y": label}}
    for path in tmp_path.glob("rec*.h5"):
        with h5py.File(path, "r+") as file:
            file["p"] = h5py.ExternalLink("params.h5", "/p")
    for omega in (0.25, 0.5):
        with h5py.File(write(tmp_path / "params.h5", {"p/omega": [omega]}), "r+") as file:
            file["p"].attrs["omega"] = omega
        assert Samples(spec)[7]["y"] == omega


def test_an_old_loaders_h5py_handles_do_not_serve_a_rewritten_file(tmp_path):
    spec = numbered_shards(tmp_path, [2, 2], scaleoffset=2)
    old = Samples(spec)
    assert old[0]["x"].mean() == 0
    shutil.copy(tmp_path / "rec1.h5", tmp_path / "rec0.h5")
    assert Samples(spec)[0]["y"] == Samples(spec)[0]["x"].mean() == 2
