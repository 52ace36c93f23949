"""`cache=folder`, for local files. `test_staging.py` has how a loader fills it."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
from support import (
    describe_stored,
    noise,
    overwrite,
    read_hyperslab,
    reader_of,
    rewrite_unnoticed,
    write,
)

from dali_cosmo import SpecError
from dali_cosmo._os import machine
from dali_cosmo._os.range_locks import RangeLocks
from dali_cosmo._read.kernel.launch import KernelLauncher
from dali_cosmo._storage.cache import copy as copy_module
from dali_cosmo._storage.cache import quota
from dali_cosmo._storage.versions import FileVersion

VALUES = noise((6, 512, 512), "u2") % 50


def copies_in(folder):
    return list(Path(folder).glob("*/*.copy"))


def bytes_on_disk(folder):
    return sum(copy.stat().st_blocks * 512 for copy in copies_in(folder))


def is_copy_of(copy, original):
    return copy.read_bytes().startswith(Path(original).read_bytes())


def fill_cache(path, folder, **options):
    """Read all of the file's values, as one run would, and return them."""
    array = describe_stored(path)
    with contextlib.closing(reader_of(array, cache=str(folder), **options)) as reader:
        return read_hyperslab(reader, array)


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, {"scaleoffset": 0}], ids=str)
def test_a_later_run_reads_the_private_copy(tmp_path, storage):
    path = write(tmp_path / "a.h5", {"v": VALUES[0]}, **storage)
    folder = tmp_path / "new" / "cache"
    fill_cache(path, folder)
    [copy] = copies_in(folder)
    assert is_copy_of(copy, path)
    assert copy.stat().st_mode & 0o077 == 0
    assert copy.parent.stat().st_mode & 0o077 == 0

    array = describe_stored(path)
    with contextlib.closing(reader_of(array, cache=str(folder))) as reader:
        read_hyperslab(reader, array, (range(1), range(1)))  # chunks are listed from the original
        rewrite_unnoticed(path)
        assert np.array_equal(read_hyperslab(reader, array), VALUES[0])


def test_a_stale_copy_is_replaced(tmp_path):
    fill_cache(write(tmp_path / "a.h5", {"v": VALUES}), tmp_path)
    path = write(tmp_path / "a.h5", {"v": VALUES + 1})
    assert np.array_equal(fill_cache(path, tmp_path), VALUES + 1)
    [copy] = copies_in(tmp_path)
    assert is_copy_of(copy, path)


@pytest.mark.parametrize("fault", ["cut short", "zeroed", "one block damaged"])
def test_an_unfinished_or_touched_copy_is_never_read_and_is_mended(tmp_path, fault):
    path = write(tmp_path / "a.h5", {"v": VALUES})
    fill_cache(path, tmp_path)
    [copy] = copies_in(tmp_path)
    if fault == "cut short":
        os.truncate(copy, 100_000)
    elif fault == "zeroed":
        copy.write_bytes(bytes(copy.stat().st_size))
    else:
        overwrite(copy, 1_500_000, b"damage")
    assert np.array_equal(fill_cache(path, tmp_path), VALUES)
    assert is_copy_of(copy, path)


def test_only_the_blocks_that_a_copy_lacks_are_fetched_again(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", {"v": VALUES})
    fill_cache(path, tmp_path)
    [copy] = copies_in(tmp_path)
    overwrite(copy, 1_500_000, b"damage")
    fetched = []
    fetch = FileVersion.fetch

    def noted_fetch(version, start, stop, *file):
        fetched.append((start, stop))
        return fetch(version, start, stop, *file)

    monkeypatch.setattr(FileVersion, "fetch", noted_fetch)
    fill_cache(path, tmp_path)
    assert fetched == [(2**20, 2**21)]


@pytest.mark.parametrize("change", ["wiped", "damaged"])
@pytest.mark.parametrize("storage", [{}, {"scaleoffset": 0}], ids=str)
def test_the_cache_changes_while_in_use(tmp_path, change, storage):
    path = write(tmp_path / "a.h5", {"v": VALUES}, **storage)
    folder = tmp_path / "cache"
    fill_cache(path, folder)
    array = describe_stored(path)
    with contextlib.closing(reader_of(array, cache=str(folder))) as reader:
        read_hyperslab(reader, array)
        if change == "wiped":
            shutil.rmtree(folder)
        else:
            overwrite(copies_in(folder)[0], 500_000, b"damage" * 100)
        for _ in range(3):  # the later ones read the new copy
            assert np.array_equal(read_hyperslab(reader, array), VALUES)


def test_what_h5py_has_read_from_a_damaged_copy_is_not_used_again(tmp_path):
    path = write(tmp_path / "a.h5", {"v": VALUES}, chunks=(1, 256, 512), scaleoffset=0)
    array = describe_stored(path)
    with h5py.File(path) as file:
        last_chunk = file["v"].id.get_chunk_info(11).byte_offset
    with contextlib.closing(reader_of(array, cache=str(tmp_path))) as reader:
        read_hyperslab(reader, array, (range(1), range(1), range(1)))
        overwrite(copies_in(tmp_path)[0], last_chunk + 100, b"damage" * 100)
        for _ in range(3):
            last_rows = read_hyperslab(reader, array, (range(5, 6), range(256, 512), range(512)))
            assert np.array_equal(last_rows, VALUES[5:, 256:])


def test_a_lack_of_descriptors_does_not_end_the_caching(tmp_path, monkeypatch):
    array = describe_stored(write(tmp_path / "a.h5", {"v": VALUES}))
    with contextlib.closing(reader_of(array, cache=str(tmp_path))) as reader:
        with monkeypatch.context() as patch:
            patch.setattr(
                copy_module, "RangeLocks", mock.Mock(side_effect=OSError(errno.EMFILE, ""))
            )
            assert np.array_equal(read_hyperslab(reader, array), VALUES)
        read_hyperslab(reader, array)
    assert is_copy_of(copies_in(tmp_path)[0], tmp_path / "a.h5")


def test_blocks_that_a_suspended_rank_has_locked_are_read_from_the_original(tmp_path, monkeypatch):
    monkeypatch.setattr("dali_cosmo._storage.cache.disk_cache.PATIENCE_SECONDS", 0.05)
    array = describe_stored(write(tmp_path / "a.h5", {"v": VALUES}))
    with contextlib.closing(reader_of(array, cache=str(tmp_path))) as reader:
        read_hyperslab(reader, array, (range(1), range(1), range(1)))
        with contextlib.closing(RangeLocks(copies_in(tmp_path)[0])) as other_rank:
            assert other_rank.try_lock(1)
            assert np.array_equal(read_hyperslab(reader, array), VALUES)


def test_with_a_size_a_part_is_kept_and_unused_files_make_way(tmp_path, caplog):
    paths = [write(tmp_path / f"{number}.h5", {"v": VALUES + number}) for number in range(4)]
    folder = tmp_path / "cache"
    size = int(2.5 * VALUES.nbytes)
    arrays = [describe_stored(path) for path in paths[:3]]
    with contextlib.closing(reader_of(*arrays, cache=str(folder), cache_size=size)) as reader:
        for number, array in enumerate(arrays):
            assert np.array_equal(read_hyperslab(reader, array), VALUES + number)
    assert "cache_size" in caplog.text
    assert 2 * VALUES.nbytes < bytes_on_disk(folder) <= size

    time.sleep(0.02)  # a file's times are coarse
    fill_cache(paths[3], folder, cache_size=size)
    assert any(is_copy_of(copy, paths[3]) for copy in copies_in(folder))
    assert bytes_on_disk(folder) <= size


@pytest.mark.parametrize("cache_size", [None, 10**9])
def test_filling_lists_the_folder_no_more_often_for_more_files(tmp_path, cache_size):
    """A listing for each file would make the time grow with the square of their number."""
    folder = tmp_path / "cache"
    listings = []

    def note_listing(event, arguments):
        if event in ("os.scandir", "os.listdir") and str(folder) in str(arguments[0]):
            listings.append(arguments[0])

    sys.addaudithook(note_listing)
    arrays = [describe_stored(write(tmp_path / f"{n}.h5", {"v": VALUES[0, 0]})) for n in range(40)]
    with contextlib.closing(reader_of(*arrays, cache=str(folder), cache_size=cache_size)) as reader:
        for array in arrays:
            read_hyperslab(reader, array)
    assert len(listings) <= 1
    assert len(copies_in(folder)) == 40


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_full_disk_loses_nothing_and_is_reported_once(tmp_path, monkeypatch, caplog, is_foreseen):
    tries = []

    def no_room_left(_):
        tries.append(None)
        return shutil._ntuple_diskusage(total=1, used=1, free=0)

    def failing_write(*_):
        tries.append(None)
        raise OSError(errno.ENOSPC, "No space left on device")

    if is_foreseen:
        monkeypatch.setattr(shutil, "disk_usage", no_room_left)
    else:
        monkeypatch.setattr(copy_module, "_write_all", failing_write)
    arrays = [describe_stored(write(tmp_path / f"{n}.h5", {"v": VALUES + n})) for n in range(3)]
    with contextlib.closing(reader_of(*arrays, cache=str(tmp_path / "cache"))) as reader:
        for _ in range(2):
            for number, array in enumerate(arrays):
                assert np.array_equal(read_hyperslab(reader, array), VALUES + number)
    assert len(tries) <= 2  # one of which may be for the size of the disk
    assert caplog.text.count("read from the originals") == 1
    assert not copies_in(tmp_path / "cache")


def test_a_folder_in_memory_counts_against_the_job(tmp_path, monkeypatch, caplog):
    if not machine.is_memory_file_system(os.stat("/dev/shm").st_dev):
        pytest.skip("/dev/shm is no tmpfs")
    monkeypatch.setattr(machine, "available_memory", lambda: 2**30)
    monkeypatch.setattr(quota, "_FREE_BYTES_LEFT", 0)
    array = describe_stored(write(tmp_path / "a.h5", {"v": VALUES}))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        with contextlib.closing(reader_of(array, cache=folder)) as reader:
            assert np.array_equal(read_hyperslab(reader, array), VALUES)
        assert "held in memory" in caplog.text
        assert not copies_in(folder)


def test_a_folder_that_cannot_be_used(tmp_path):
    array = describe_stored(write(tmp_path / "a.h5", {"v": VALUES[0]}))
    (tmp_path / f"dali_cosmo-{os.geteuid()}").symlink_to(tmp_path)
    with pytest.raises(SpecError, match="cache: cannot use"):
        reader_of(array, cache=str(tmp_path))


def test_a_copy_that_is_made_again_during_a_read_is_not_trusted(tmp_path, monkeypatch):
    """The read finds holes, and the new copy is complete by the time that it is checked."""
    path = write(tmp_path / "a.h5", {"v": VALUES})
    fill_cache(path, tmp_path)
    [copy] = copies_in(tmp_path)
    array = describe_stored(path)
    run_kernel = KernelLauncher.run

    def run_between_eviction_and_staging(*arguments):
        monkeypatch.setattr(KernelLauncher, "run", run_kernel)
        copy.write_bytes(bytes(copy.stat().st_size))
        has_waited = run_kernel(*arguments)
        fill_cache(path, tmp_path)
        return has_waited

    monkeypatch.setattr(KernelLauncher, "run", run_between_eviction_and_staging)
    with contextlib.closing(reader_of(array, cache=str(tmp_path))) as reader:
        assert np.array_equal(read_hyperslab(reader, array), VALUES)


def test_a_lost_copy_costs_no_pause(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", {"v": VALUES})
    fill_cache(path, tmp_path)
    array = describe_stored(path)
    with contextlib.closing(reader_of(array, cache=str(tmp_path))) as reader:
        read_hyperslab(reader, array)
        copies_in(tmp_path)[0].unlink()
        monkeypatch.setattr("dali_cosmo._read.reader.RETRY_PAUSES", ("not a number",))
        assert np.array_equal(read_hyperslab(reader, array), VALUES)
