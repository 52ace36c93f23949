"""The C library's calls from kernels, against Python's own."""

import ctypes
import errno
import mmap
import os
import resource
import time

import numpy as np
import pytest
from support import wait_until

from dali_cosmo._arrays import address_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._os import libc
from dali_cosmo._os.mapped_files import FileMapping


@Kernel
def ask_to_read_ahead(address: int, size: int):
    libc.ask_to_read_ahead(address, size)


@Kernel
def read_fully(descriptor: int, target: int, size: int, offset: int):
    return libc.read_fully(descriptor, target, size, offset)


@Kernel
def has_size_and_time(path: int, size: int, modified_ns: int):
    return libc.file_has_size_and_time(path, size, modified_ns)


@Kernel
def times_slept():
    return libc.count_sleeps()


def cached_pages(file, size):
    """For each page of the file, whether it is in the page cache."""
    content = np.frombuffer(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ), "u1")
    flags = np.zeros(size // mmap.PAGESIZE, "u1")
    ctypes.CDLL(None).mincore(
        ctypes.c_void_p(address_of(content)),
        ctypes.c_size_t(size),
        ctypes.c_void_p(address_of(flags)),
    )
    return flags & 1


def test_all_that_is_asked_for_is_read_ahead(tmp_path):
    """Linux would cut a single request down to a few MiB."""
    size = 48 * 2**20
    with open(tmp_path / "bytes", "w+b", buffering=0) as file:
        file.write(bytes([1]) * size)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if cached_pages(file, size).any():
            pytest.skip("this file system keeps its files in memory")
        mapping = FileMapping(file.fileno(), size)
        ask_to_read_ahead(mapping.address + 5, size - 5)
        wait_until(lambda: cached_pages(file, size).all())


def test_a_read_is_whole_or_says_why_not(tmp_path):
    (tmp_path / "bytes").write_bytes(b"0123456789")
    out = np.zeros(4, "u1")
    with open(tmp_path / "bytes", "rb") as file:
        assert read_fully(file.fileno(), address_of(out), 4, 3) == 0
        assert out.tobytes() == b"3456"
        assert read_fully(file.fileno(), address_of(out), 4, 7) == libc.CUT_SHORT
    assert read_fully(-1, address_of(out), 4, 0) == errno.EBADF


def test_size_and_time_are_those_of_stat(tmp_path):
    path = tmp_path / "bytes"
    path.write_bytes(b"0123456789")
    os.utime(path, ns=(1, 1_700_000_000_123_456_789))
    modified_ns = path.stat().st_mtime_ns
    c_path = np.frombuffer(os.fsencode(path) + b"\0", "u1")

    assert has_size_and_time(address_of(c_path), 10, modified_ns)
    assert not has_size_and_time(address_of(c_path), 11, modified_ns)
    assert not has_size_and_time(address_of(c_path), 10, modified_ns + 1)
    path.unlink()
    assert not has_size_and_time(address_of(c_path), 10, modified_ns)


def test_times_slept_is_that_of_getrusage():
    time.sleep(0.001)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    assert before <= times_slept() <= resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
