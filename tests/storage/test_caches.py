"""The RAM cache, the disk cache, and the saved catalogue and chunk index."""

import contextlib
import errno
import gc
import os
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import (
    damage_chunk,
    noise,
    numbered_shards,
    python_command,
    read_window,
    reader_of,
    start,
    storage_of,
    wait_until,
    write,
)

from dali_cosmo import Samples, SpecError, _sharing
from dali_cosmo._catalog.scan import saved_scans
from dali_cosmo._formats.hdf5 import describe
from dali_cosmo._formats.hdf5 import format as hdf5_format
from dali_cosmo._os import machine as _machine
from dali_cosmo._storage.cache import quota as allowance
from dali_cosmo._storage.failures import Unreadable

VALUES = noise((6, 512, 512), "u2") % 50


@pytest.fixture
def packed(tmp_path):
    return write(tmp_path / "a.h5", {"v": VALUES}, chunks=(1, 256, 256), compression="gzip")


def rewrite_unnoticed(path):
    """Zero a file but keep its size and time, so that the old values can come only from a cache."""
    before = os.stat(path)
    Path(path).write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def shared_memory():
    """The bytes held by each RAM cache that this process has open, by inode."""
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:dali_cosmo" in os.readlink(link):
                assert link.stat().st_mode & 0o077 == 0
                found[link.stat().st_ino] = link.stat().st_blocks * 512
    return found


def test_ram_is_filled_on_first_use_in_the_stored_type(packed):
    gc.collect()  # an earlier test's cache may still wait for that
    storage = storage_of(packed)
    reader = reader_of(storage, cache="ram")
    assert list(shared_memory().values()) == [0]
    read_window(reader, storage, (range(1), range(9), range(9)))
    assert 0 < sum(shared_memory().values()) < VALUES.nbytes / 2
    read_window(reader, storage)
    assert VALUES.nbytes <= sum(shared_memory().values()) < 1.01 * VALUES.nbytes
    rewrite_unnoticed(packed)
    assert np.array_equal(read_window(reader, storage), VALUES)
    reader.close()
    assert not shared_memory()


def test_ram_fills_only_the_chunks_that_a_crop_of_a_huge_box_needs(tmp_path):
    crop = noise((5, 64, 64, 64), "f4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        box = file.create_dataset("v", (5, 1024, 1024, 1024), "f4", chunks=crop.shape)
        box[:, 100:164, 200:264, 300:364] = crop
    storage = storage_of(tmp_path / "a.h5")
    with contextlib.closing(reader_of(storage, cache="ram")) as reader:
        window = (range(5), range(100, 164), range(200, 264), range(300, 364))
        tracemalloc.start()
        assert np.array_equal(read_window(reader, storage, window), crop)
        _, on_the_way = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert 8 * crop.nbytes <= sum(shared_memory().values()) < 8.1 * crop.nbytes
        assert on_the_way < 8 * crop.nbytes


def test_ranks_share_one_copy_which_ends_with_the_last(packed):
    program = """
        import sys
        from support import read_window, reader_of, storage_of
        reader = reader_of(storage := storage_of(sys.argv[1]), cache="ram")
        print(read_window(reader, storage).sum(), flush=True)
        input()
    """
    storage = storage_of(packed)
    with start(python_command(program, packed)) as other:
        assert int(other.stdout.readline()) == VALUES.sum()
        reader = reader_of(storage, cache="ram")
        other.kill()
    rewrite_unnoticed(packed)
    assert np.array_equal(read_window(reader, storage), VALUES)
    reader.close()
    with pytest.raises(Unreadable):
        read_window(reader_of(storage, cache="ram"), storage)


def test_ram_with_too_little_room_says_so_once(packed, monkeypatch, caplog):
    monkeypatch.setattr(_machine, "available_memory", lambda: 2**30)
    storage = storage_of(packed)
    reader = reader_of(storage, cache="ram")
    for _ in range(2):
        assert np.array_equal(read_window(reader, storage), VALUES)
    assert caplog.text.count("has no room") == 1
    reader.close()


def test_a_damaged_chunk_in_ram_spares_its_neighbours(packed):
    damage_chunk(packed, "v", 0)
    storage = storage_of(packed)
    with contextlib.closing(reader_of(storage, cache="ram")) as reader:
        second = read_window(reader, storage, (range(1, 2), range(512), range(512)))
        assert np.array_equal(second, VALUES[1:2])
        with pytest.raises(Unreadable, match="gzip"):
            read_window(reader, storage)


def copies(folder):
    return list(Path(folder).glob("*/*.h5"))


def fill_disk_cache(path, folder):
    storage = storage_of(path)
    with contextlib.closing(reader_of(storage, cache=str(folder))) as reader:
        values = read_window(reader, storage)
        wait_until(lambda: reader.supplier._disk.copy_of(storage.file_versions[0]))
    return storage, values


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, {"scaleoffset": 0}], ids=str)
def test_a_later_run_reads_the_private_copy(tmp_path, storage):
    path = write(tmp_path / "a.h5", {"v": VALUES[0]}, **storage)
    found, _ = fill_disk_cache(path, tmp_path / "new" / "cache")
    [copy] = copies(tmp_path / "new" / "cache")
    assert copy.read_bytes() == Path(path).read_bytes()
    assert copy.stat().st_mode & 0o077 == copy.parent.stat().st_mode & 0o077 == 0
    with contextlib.closing(reader_of(found, cache=str(tmp_path / "new" / "cache"))) as reader:
        read_window(reader, found, (range(1), range(1)))  # chunks are listed from the source
        rewrite_unnoticed(path)
        assert np.array_equal(read_window(reader, found), VALUES[0])


def test_a_stale_copy_is_replaced(tmp_path):
    fill_disk_cache(write(tmp_path / "a.h5", {"v": VALUES}), tmp_path)
    path = write(tmp_path / "a.h5", {"v": VALUES + 1})
    assert np.array_equal(fill_disk_cache(path, tmp_path)[1], VALUES + 1)
    assert [copy.read_bytes() for copy in copies(tmp_path)] == [Path(path).read_bytes()]


@pytest.mark.parametrize("left_as", [".part", ".h5"])
def test_what_a_killed_run_left_is_never_read(tmp_path, left_as):
    path = write(tmp_path / "a.h5", {"v": VALUES})
    fill_disk_cache(path, tmp_path)
    [copy] = copies(tmp_path)
    copy.unlink()
    copy.with_suffix(left_as).write_bytes(bytes(100_000))
    assert np.array_equal(fill_disk_cache(path, tmp_path)[1], VALUES)
    assert copy.read_bytes() == Path(path).read_bytes() and not list(tmp_path.glob("*/*.part"))


def test_a_cache_that_is_wiped_while_in_use(tmp_path):
    storage, _ = fill_disk_cache(write(tmp_path / "a.h5", {"v": VALUES}), tmp_path / "cache")
    with contextlib.closing(reader_of(storage, cache=str(tmp_path / "cache"))) as reader:
        read_window(reader, storage)
        shutil.rmtree(tmp_path / "cache")
        assert np.array_equal(read_window(reader, storage), VALUES)


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_full_disk_loses_nothing_and_is_reported_once(tmp_path, monkeypatch, caplog, is_foreseen):
    tries = []

    def full(*_):
        tries.append(None)
        if is_foreseen:
            return shutil._ntuple_diskusage(1, 1, 0)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(*((shutil, "disk_usage") if is_foreseen else (os, "fsync")), full)
    storages = [storage_of(write(tmp_path / f"{n}.h5", {"v": VALUES + n})) for n in range(3)]
    with contextlib.closing(reader_of(*storages, cache=str(tmp_path / "cache"))) as reader:
        for _ in range(2):
            for number, storage in enumerate(storages):
                assert np.array_equal(read_window(reader, storage), VALUES + number)
            wait_until(lambda: len(tries) == 3)
    assert caplog.text.count("read from the originals") == 1
    assert not list(tmp_path.glob("cache/*/*"))


def test_a_cache_folder_in_memory_counts_against_the_job(packed, monkeypatch, caplog):
    if not _machine.is_in_memory(os.stat("/dev/shm").st_dev):
        pytest.skip("/dev/shm is no tmpfs")
    monkeypatch.setattr(_machine, "available_memory", lambda: 2**30)
    monkeypatch.setattr(allowance, "_RESERVE", 0)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        reader = reader_of(storage := storage_of(packed), cache=folder)
        assert np.array_equal(read_window(reader, storage), VALUES)
        wait_until(lambda: "held in memory" in caplog.text)
        reader.close()
        assert not list(Path(folder).glob("*/*.h5"))


def test_the_ram_cache_under_condas_python(packed, monkeypatch, caplog):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    reader = reader_of(storage := storage_of(packed), cache="ram")
    assert np.array_equal(read_window(reader, storage), VALUES)
    assert reader.supplier.ram.is_complete(0) and not caplog.text


def test_a_cache_folder_that_cannot_be_used(tmp_path, packed):
    (tmp_path / f"dali_cosmo-{os.geteuid()}").symlink_to(tmp_path)
    with pytest.raises(SpecError, match="cache: cannot use"):
        reader_of(storage_of(packed), cache=str(tmp_path))


def test_a_second_start_opens_only_the_files_that_changed(tmp_path, monkeypatch):
    spec, opened, scan = numbered_shards(tmp_path, [1] * 60), [], saved_scans.scan_file
    monkeypatch.setattr(saved_scans, "scan_file", lambda *a: opened.append(a[0]) or scan(*a))
    Samples(spec)
    assert len(opened) == len(os.listdir(tmp_path)) == 60  # nothing is written beside the data
    opened.clear()
    changed = write(tmp_path / "rec7.h5", {"cube": np.ones((2, 4, 4, 4)), "number": [-1.0, -2.0]})
    samples = Samples(spec)
    assert opened == [changed]
    assert [sample["y"] for sample in samples] == [*range(7), -1, -2, *range(8, 60)]
    assert samples[60]["x"].mean() == 59

    for store in _sharing.user_cache("scans").iterdir():
        store.write_bytes(store.read_bytes()[:-20])
    assert len(Samples(spec)) == 61 and len(opened) == 61


@pytest.fixture
def listings(monkeypatch):
    """The datasets whose chunks have been listed."""
    seen, list_chunks = [], describe.list_chunks
    for module in (hdf5_format, describe):
        monkeypatch.setattr(module, "list_chunks", lambda *a: seen.append(a[0]) or list_chunks(*a))
    return seen


def test_short_chunk_tables_are_saved_with_the_catalogue(tmp_path, listings):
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


def test_a_saved_catalogue_notices_a_swap_that_keeps_size_and_time(tmp_path):
    spec = numbered_shards(tmp_path, [1] * 60)
    Samples(spec)
    times = (tmp_path / "rec3.h5").stat()
    shutil.copy(tmp_path / "rec9.h5", tmp_path / "rec3.h5")
    os.utime(tmp_path / "rec3.h5", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert Samples(spec)[3]["y"] == Samples(spec)[3]["x"].mean() == 9


@pytest.mark.parametrize("label", [{"attribute": "p/omega"}, {"dataset": "p/omega"}], ids=str)
def test_a_saved_catalogue_notices_a_change_behind_an_external_link(tmp_path, label):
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
