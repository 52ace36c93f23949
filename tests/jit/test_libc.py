import ctypes
import mmap
import os

import numpy as np
import pytest
from support import wait_until

from dali_cosmo._arrays import address_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._os import libc
from dali_cosmo._os.mapped_files import Mapping


@Kernel
def _ask(address: int, size: int):
    libc.ask_to_read_ahead(address, size)


def cached_pages(file, size):
    whole = np.frombuffer(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ), "u1")
    pages = np.zeros(size // mmap.PAGESIZE, "u1")
    ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, (address_of(whole), size, address_of(pages))))
    return pages & 1


def test_all_that_is_asked_for_is_read_ahead(tmp_path):
    """Linux would cut a single request down to a few MiB."""
    size = 48 * 2**20
    with open(tmp_path / "bytes", "w+b", buffering=0) as file:
        file.write(bytes([1]) * size)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if cached_pages(file, size).any():
            pytest.skip("this file system keeps its files in memory")
        mapping = Mapping(file.fileno(), size)
        _ask(mapping.address + 5, size - 5)
        wait_until(lambda: cached_pages(file, size).all())
