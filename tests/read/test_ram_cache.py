"""The cache in RAM: what it holds, how ranks share it, and how it gives memory back."""

import contextlib
import errno
import gc
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import (
    damage_chunk,
    describe_stored,
    noise,
    python_command,
    read_hyperslab,
    reader_of,
    rewrite_unnoticed,
    run,
    start,
    wait_until,
    write,
)

from dali_cosmo._arrays import pad_to_rank
from dali_cosmo._os import machine
from dali_cosmo._read.cache import quota
from dali_cosmo._read.cache.buffer import ChunkBuffer
from dali_cosmo._read.cache.entries import EntryTable
from dali_cosmo._read.kernel.launch import KernelLauncher
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.versions import FileVersion
from dali_cosmo.torch import Loader

VALUES = noise((6, 512, 512), "u2") % 50


@pytest.fixture
def compressed(tmp_path):
    gc.collect()  # an earlier test's cache may still wait for that
    return write(tmp_path / "a.h5", {"v": VALUES}, chunks=(1, 256, 256), compression="gzip")


def bytes_in_each_cache():
    """The memory that each RAM cache of this process holds, as the system tells it."""
    by_inode = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:dali_cosmo" in os.readlink(link):
                status = link.stat()
                assert status.st_mode & 0o077 == 0
                by_inode[status.st_ino] = status.st_blocks * 512
    return list(by_inode.values())


def evict_everything(reader):
    reader.sources.ram.cache.evict(2**60)


def test_it_is_filled_on_first_use_in_the_stored_type(compressed):
    array = describe_stored(compressed)
    reader = reader_of(array, cache="ram")
    assert sum(bytes_in_each_cache()) <= 4096

    read_hyperslab(reader, array, (range(1), range(9), range(9)))
    assert 0 < sum(bytes_in_each_cache()) < VALUES.nbytes / 2
    read_hyperslab(reader, array)
    assert VALUES.nbytes <= sum(bytes_in_each_cache()) < 1.01 * VALUES.nbytes

    rewrite_unnoticed(compressed)
    assert np.array_equal(read_hyperslab(reader, array), VALUES)
    reader.close()
    assert not bytes_in_each_cache()


def test_it_fills_only_the_chunks_that_a_crop_of_a_huge_box_needs(tmp_path):
    crop = noise((5, 64, 64, 64), "f4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        box = file.create_dataset("v", (5, 1024, 1024, 1024), "f4", chunks=crop.shape)
        box[:, 100:164, 200:264, 300:364] = crop
    spec = {
        "files": str(tmp_path / "a.h5"),
        "fields": {"x": {"dataset": "v", "axes": "cxyz"}},
        "region": {"x": [100, 164], "y": [200, 264], "z": [300, 364]},
    }
    with Loader(spec, 1, cache="ram", device="cpu") as loader:
        assert np.array_equal(next(iter(loader))["x"][0], crop)
        assert crop.nbytes <= sum(bytes_in_each_cache()) < 8.1 * crop.nbytes


def test_ranks_share_one_copy_which_ends_with_the_last(compressed):
    program = """
        import sys
        from support import read_hyperslab, reader_of, describe_stored
        array = describe_stored(sys.argv[1])
        reader = reader_of(array, cache="ram")
        print(read_hyperslab(reader, array).sum(), flush=True)
        input()
    """
    array = describe_stored(compressed)
    with start(python_command(program, compressed)) as other_rank:
        assert int(other_rank.stdout.readline()) == VALUES.sum()
        reader = reader_of(array, cache="ram")
        other_rank.kill()
    rewrite_unnoticed(compressed)
    assert np.array_equal(read_hyperslab(reader, array), VALUES)
    reader.close()
    with pytest.raises(Unreadable):
        read_hyperslab(reader_of(array, cache="ram"), array)


def test_with_too_little_room_it_says_so_once(compressed, monkeypatch, caplog):
    monkeypatch.setattr(machine, "available_memory", lambda: 2**30)
    array = describe_stored(compressed)
    with contextlib.closing(reader_of(array, cache="ram")) as reader:
        for _ in range(2):
            assert np.array_equal(read_hyperslab(reader, array), VALUES)
    assert caplog.text.count("has no room") == 1


def test_a_damaged_chunk_spares_its_neighbours(compressed):
    damage_chunk(compressed, "v", 0)
    array = describe_stored(compressed)
    with contextlib.closing(reader_of(array, cache="ram")) as reader:
        second = read_hyperslab(reader, array, (range(1, 2), range(512), range(512)))
        assert np.array_equal(second, VALUES[1:2])
        with pytest.raises(Unreadable, match="gzip"):
            read_hyperslab(reader, array)


def test_it_works_under_condas_python(compressed, monkeypatch, caplog):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    array = describe_stored(compressed)
    with contextlib.closing(reader_of(array, cache="ram")) as reader:
        assert np.array_equal(read_hyperslab(reader, array), VALUES)
        assert sum(bytes_in_each_cache()) >= VALUES.nbytes
    assert not caplog.text


def test_it_gives_memory_back_when_the_job_runs_short_even_while_idle(compressed, monkeypatch):
    array = describe_stored(compressed)
    with contextlib.closing(reader_of(array, cache="ram")) as reader:
        read_hyperslab(reader, array)
        monkeypatch.setattr(machine, "available_memory", lambda: 2**29)
        wait_until(lambda: sum(bytes_in_each_cache()) < VALUES.nbytes / 100)
        assert np.array_equal(read_hyperslab(reader, array), VALUES)
        assert sum(bytes_in_each_cache()) < VALUES.nbytes / 100


@pytest.mark.parametrize("chunks", [(1, 500, 509), (7, 100, 90), None], ids=str)
def test_evicting_an_entry_leaves_its_neighbours_whole(tmp_path, chunks):
    """The entries here do not end with pages, and the last ones are short."""
    values = noise((7, 500, 509), "f4")
    array = describe_stored(write(tmp_path / "a.h5", {"v": values}, chunks=chunks))
    with contextlib.closing(reader_of(array, cache="ram")) as reader:
        for evicted_bytes in range(1, values.nbytes, values.nbytes // 7):
            assert np.array_equal(read_hyperslab(reader, array), values)
            bytes_before = sum(bytes_in_each_cache())
            reader.sources.ram.cache.evict(evicted_bytes)
            assert sum(bytes_in_each_cache()) < bytes_before
        assert np.array_equal(read_hyperslab(reader, array), values)


@pytest.mark.parametrize("reads_before", [0, 1, 2])
@pytest.mark.parametrize("kernel_run", range(5))
def test_another_rank_evicts_at_any_moment(compressed, monkeypatch, reads_before, kernel_run):
    """A first read runs the kernel for each of two fills, and once to copy from the cache."""
    array = describe_stored(compressed)
    reader = reader_of(array, cache="ram")
    other_rank = reader_of(array, cache="ram")
    for _ in range(reads_before):
        read_hyperslab(reader, array)

    run_kernel = KernelLauncher.run
    runs = []

    def evict_around_one_run(*arguments):
        is_the_one = len(runs) == kernel_run
        runs.append(None)
        if is_the_one:
            evict_everything(other_rank)
        has_waited = run_kernel(*arguments)
        if is_the_one:
            evict_everything(other_rank)
        return has_waited

    monkeypatch.setattr(KernelLauncher, "run", evict_around_one_run)
    for _ in range(5):
        assert np.array_equal(read_hyperslab(reader, array), VALUES)
    assert len(runs) > kernel_run
    reader.close()
    other_rank.close()


def test_a_fill_that_fails_spoils_nothing(tmp_path, monkeypatch):
    zarr = pytest.importorskip("zarr")
    values = noise((2, 64, 64), "f4")
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=values.shape)
    spec = {"files": str(tmp_path / "a.zarr"), "fields": {"x": {"axes": "nxy"}}}
    options = {"cache": "ram", "mmap": False, "prefetch": 0, "train": False, "device": "cpu"}
    fetch = FileVersion.fetch
    with Loader(spec, 2, **options) as loader, Loader(spec, 2, **options) as other_rank:

        def fail_once(*_):
            monkeypatch.setattr(FileVersion, "fetch", fetch)
            raise OSError(errno.EIO, os.strerror(errno.EIO))

        monkeypatch.setattr(FileVersion, "fetch", fail_once)
        for rank in (loader, other_rank, loader):
            assert np.array_equal(next(iter(rank))["x"], values)


@pytest.mark.parametrize("fate", ["killed", "suspended"])
def test_a_rank_that_stops_in_a_fill_holds_up_no_other(compressed, monkeypatch, fate):
    program = """
        import sys
        from support import read_hyperslab, reader_of, describe_stored
        from dali_cosmo._read.kernel.launch import KernelLauncher
        array = describe_stored(sys.argv[1])
        reader = reader_of(array, cache="ram")
        KernelLauncher.run = lambda *_: input("filling\\n")
        read_hyperslab(reader, array)
    """
    monkeypatch.setattr("dali_cosmo._read.sources.ram._PATIENCE_SECONDS", 0.1)
    array = describe_stored(compressed)
    with start(python_command(program, compressed)) as other_rank:
        assert other_rank.stdout.readline() == "filling\n"
        with contextlib.closing(reader_of(array, cache="ram")) as reader:
            if fate == "killed":
                other_rank.kill()
                other_rank.wait()
            assert np.array_equal(read_hyperslab(reader, array), VALUES)
            assert np.array_equal(read_hyperslab(reader, array), VALUES)
            assert (reader.stats()["bytes_decoded"] == VALUES.nbytes) == (fate == "killed")
        other_rank.kill()


def test_a_process_that_is_suspended_in_the_ledger_holds_up_no_other(compressed, monkeypatch):
    monkeypatch.setattr(quota, "_PATIENCE_SECONDS", 0.05)
    spec = {"files": compressed, "fields": {"x": {"dataset": "v", "axes": "nxy"}}}
    options = {"cache": "ram", "train": False, "device": "cpu"}
    with Loader(spec, 6, **options) as running:  # noqa: SIM117
        with quota.MemoryQuota("other", quota.Use.ASKED_FOR, None).locked():
            assert np.array_equal(next(iter(running))["x"], VALUES)
            with Loader(spec, 6, **options) as starting:
                assert np.array_equal(next(iter(starting))["x"], VALUES)


def test_a_forked_child_does_not_keep_the_cache_alive(compressed):
    program = """
        import os, sys
        from pathlib import Path
        from support import read_hyperslab, reader_of, describe_stored
        array = describe_stored(sys.argv[1])
        reader = reader_of(array, cache="ram")
        expected = read_hyperslab(reader, array).sum()
        if os.fork() == 0:
            links = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
            print("memfd:dali" in str(links) + Path("/proc/self/maps").read_text(), flush=True)
            os._exit(0)
        os.wait()
        assert read_hyperslab(reader, array).sum() == expected
    """
    assert run(python_command(program, compressed)).stdout == "False\n"


def test_entries_that_get_room_together_never_displace_each_other(compressed):
    array = describe_stored(compressed)
    table = EntryTable([array], {0: pad_to_rank((1, 512, 512), 1)})
    buffer = ChunkBuffer(table, capacity=2 * VALUES[0].nbytes, is_automatic=False)
    buffer.reserve(np.arange(6))
    assert buffer.have_room(np.arange(6)).tolist() == [True, True, False, False, False, False]


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
@pytest.mark.parametrize("channels", [2, 3, 5, 8, 9])
def test_channels_that_have_a_chunk_each_are_put_side_by_side(tmp_path, dtype, channels):
    values = noise((7, 9, 37, channels), dtype)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("v", values.shape, dtype, chunks=(3, 4, 20, 1), compression=1)
        dataset[:6] = values[:6]
    values[6] = 0  # never written
    spec = {"files": str(tmp_path / "a.h5"), "fields": {"x": {"dataset": "v", "axes": "nxyc"}}}
    spec["fields"]["x"]["dtype"] = values.dtype.name
    with Loader(spec, 7, train=False, cache="ram", device="cpu") as loader:
        assert np.array_equal(next(iter(loader))["x"], values)
        assert loader.stats()["cache_hit_share"] == 1


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, {"scaleoffset": 0}], ids=str)
@pytest.mark.parametrize(("dtype", "channels"), [("u1", 8), ("<i2", 4), (">i4", 3), ("f8", 2)])
def test_channels_that_are_stored_last_but_in_a_chunk_each(tmp_path, storage, dtype, channels):
    values = np.random.default_rng(0).integers(0, 100, (6, 9, 21, channels)).astype(dtype)
    path = write(tmp_path / "a.h5", {"v": values}, chunks=(3, 5, 21, 1), **storage)
    spec = {"files": path, "fields": {"x": {"axes": "nxyc", "layout": "xyc"}}}
    for options in ({}, {"cache": "ram"}, {"cache": None, "shuffle_buffer": "1 MB"}):
        for mmap in (None, False):
            with Loader(spec, 6, device="cpu", mmap=mmap, **options) as loader:
                [batch] = loader
            np.testing.assert_array_equal(batch["x"], values[batch["index"]])
