"""How a batch is read: in how many calls, how many at once, and when files are checked."""

import itertools
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from support import noise, numbered_shards, wait_until, write

from dali_cosmo import DataError
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._read.reader import Reader
from dali_cosmo._storage import open_files, versions
from dali_cosmo.torch import Loader


def spec_of(tmp_path, values, axes, storage=None, **keys):
    path = write(tmp_path / "a.h5", {"v": values}, **(storage or {}))
    return {"files": path, "fields": {"x": {"dataset": "v", "axes": axes}}, **keys}


def first_batch(spec, batch_size, **options):
    """The batch, the calls to `pread` that it took, and the chunks that were decoded."""
    options = {"device": "cpu", "threads": 3, "prefetch": 0, **options}
    runner = Runner(make_config(spec, batch_size, options))
    batch = next(runner.batches())
    counts = runner.reader.kernel.counts()
    runner.close()
    return batch, counts.preads, counts.decoded_chunks


@pytest.mark.parametrize("engine", ["fused", "dali"])
def test_neighbouring_chunks_are_fetched_together(tmp_path, engine):
    values = noise((2, 64, 64, 1028), "f4")
    spec = spec_of(tmp_path, values, "nxyz", {"chunks": (1, 8, 8, 129)}, region={"z": [0, 1024]})
    batch, reads, _ = first_batch(spec, 2, mmap=False, engine=engine)
    assert np.array_equal(batch.arrays["x"].squeeze(), values[batch.draws.index, ..., :1024])
    assert reads <= 2 * 100  # each sample has 512 chunks, of which HDF5 wrote 64 out of order


def test_neighbouring_rows_are_fetched_together(tmp_path):
    values = noise((256, 32, 32), "f4")
    batch, reads, _ = first_batch(spec_of(tmp_path, values, "nxy"), 256, mmap=False, train=False)
    assert np.array_equal(batch.arrays["x"], values)
    assert reads == 1


@pytest.mark.parametrize("engine", ["fused", "dali"])
@pytest.mark.parametrize("mmap", [True, False])
class TestAChunkIsDecodedOnce:
    def test_when_it_holds_several_rows(self, tmp_path, engine, mmap):
        values = noise((48, 128, 128), "f4")
        spec = spec_of(tmp_path, values, "nxy", {"chunks": (16, 64, 128), "compression": "lzf"})
        batch, _, decoded = first_batch(spec, 48, mmap=mmap, engine=engine)
        assert np.array_equal(batch.arrays["x"].squeeze(), values[batch.draws.index])
        assert decoded == 6

    def test_when_crops_overlap(self, tmp_path, engine, mmap):
        storage = {"chunks": (32, 32, 32), "compression": "gzip"}
        spec = spec_of(tmp_path, noise((96,) * 3, "f4"), "xyz", storage, crop=48, epoch_size=16)
        batch, _, decoded = first_batch(spec, 16, mmap=mmap, engine=engine)
        touched = set()
        for corner in batch.draws.corner:
            chunk_ranges = [range(start // 32, (start + 47) // 32 + 1) for start in corner]
            touched.update(itertools.product(*chunk_ranges))
        assert decoded == len(touched)


@pytest.mark.parametrize("engine", ["fused", "dali"])
@pytest.mark.parametrize("storage", [{}, {"chunks": (1, 128, 128), "compression": "lzf"}])
def test_frames_that_two_fields_share_are_read_once(tmp_path, engine, storage):
    def bytes_fetched():
        return int(Path("/proc/self/io").read_text().split()[1])

    values = noise((40, 128, 128), "f4")
    field = {"dataset": "v", "axes": "txy"}
    spec = spec_of(tmp_path, values, "txy", storage)
    spec["fields"] = {"x": {**field, "frames": [0, 8]}, "y": {**field, "frames": [1, 9]}}
    options = {"device": "cpu", "engine": engine, "mmap": False, "train": False}
    with Loader(spec, 1, **options) as loader:
        list(loader)
        before = bytes_fetched()
        for first, batch in enumerate(loader):
            assert np.array_equal(batch["x"][0], values[first : first + 8])
            assert np.array_equal(batch["y"][0], values[first + 1 : first + 9])
        assert bytes_fetched() - before < 1.2 * len(loader) * values[:9].nbytes
        stats = loader.stats()
    batches_read = stats["bytes_read"] / values[:9].nbytes
    assert batches_read in (stats["batches"], stats["batches"] + 1)  # DALI works one ahead


def test_a_chunk_with_frames_of_two_fields_is_decoded_once(tmp_path):
    field = {"dataset": "v", "axes": "txy"}
    storage = {"chunks": (8, 32, 32), "compression": "lzf"}
    spec = spec_of(tmp_path, noise((8, 1024, 1024), "f4"), "txy", storage)
    spec["fields"] = {"x": {**field, "frames": [0, 4]}, "y": {**field, "frames": 4}}
    _, _, decoded = first_batch(spec, 1)
    assert decoded == 32 * 32


def test_reads_in_flight_have_their_own_bound(tmp_path, monkeypatch):
    waiting = []
    released = threading.Event()
    read = Reader.read

    def slow(*arguments, **keywords):
        waiting.append(None)
        released.wait()
        return read(*arguments, **keywords)

    monkeypatch.setattr(open_files.resource, "getrlimit", lambda _: (4096, 4096))
    spec = spec_of(tmp_path, noise((4096, 64, 64), "u2"), "nxy")
    with Loader(spec, 256, threads=1, mmap=False, device="cpu") as loader:
        monkeypatch.setattr(Reader, "read", slow)
        consumer = threading.Thread(target=lambda: next(iter(loader)))
        consumer.start()
        try:
            wait_until(lambda: len(waiting) >= 64)
            assert len(waiting) == 64
        finally:
            released.set()
            consumer.join()


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"cache": "ram"}], ids=str)
def test_paths_are_checked_once_an_epoch_and_open_files_once_a_batch(
    tmp_path, monkeypatch, options
):
    monkeypatch.setattr(versions, "SECONDS_BETWEEN_CHECKS", 10**6)
    spec = numbered_shards(tmp_path, [200, 200])
    checked = []  # paths and descriptors
    stat = os.stat

    def recording_stat(path, **keywords):
        checked.append(path)
        return stat(path, **keywords)

    with Loader(spec, 10, prefetch=0, device="cpu", **options) as loader:
        list(loader)
        monkeypatch.setattr(os, "stat", recording_stat)
        list(loader)
    paths = [path for path in checked if isinstance(path, str)]
    assert sorted(map(os.path.basename, paths)) == ["rec0.h5", "rec1.h5"]
    assert len(checked) - len(paths) <= 2 * 2 * len(loader)


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"cache": "ram"}], ids=str)
def test_a_file_replaced_in_the_middle_of_an_epoch_is_noticed(tmp_path, monkeypatch, options):
    with Loader(numbered_shards(tmp_path, [50]), 2, prefetch=0, device="cpu", **options) as loader:
        batches = iter(loader)
        next(batches)
        os.replace(write(tmp_path / "new", {"cube": np.ones((50, 4, 4, 4))}), tmp_path / "rec0.h5")
        monkeypatch.setattr(versions, "SECONDS_BETWEEN_CHECKS", 0)
        with pytest.raises(DataError, match="rec0.h5 has changed"):
            next(batches)


@pytest.mark.parametrize("engine", ["fused", "dali"])
@pytest.mark.parametrize("storage", [{}, {"chunks": (1, 32, 32)}, {"scaleoffset": 0}], ids=str)
@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("lost", [10, 20_000])
def test_a_file_cut_between_checks_never_gives_zeros(
    tmp_path, monkeypatch, engine, storage, mmap, lost
):
    monkeypatch.setattr(versions, "SECONDS_BETWEEN_CHECKS", 10**6)
    values = noise((40, 32, 32), "u2") % 1000
    spec = spec_of(tmp_path, values, "nxy", storage)
    options = {"mmap": mmap, "engine": engine, "prefetch": 0, "device": "cpu", "train": False}
    options["cache"] = None  # or it would go on with the right values
    with Loader(spec, 2, **options) as loader, pytest.raises(DataError, match="a.h5 has changed"):
        for step, batch in enumerate(loader):
            assert np.array_equal(batch["x"], values[batch["index"]])
            if step == 0:
                os.truncate(spec["files"], os.path.getsize(spec["files"]) - lost)
