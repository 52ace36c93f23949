"""The C library's calls that kernels make."""

import contextlib
import ctypes
import errno
import mmap
import resource
from collections.abc import Iterator
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, address_of, aligned_bytes
from dali_cosmo._jit.memory import Numbers, as_c_int, call, on_stack
from dali_cosmo._jit.translate import helper

CUT_SHORT = -1

_USAGE_BYTES, _MAJOR_FAULTS, _BLOCKS_READ, _VOLUNTARY_SWITCHES = 144, 9, 11, 16  # `struct rusage`
_STATUS_BYTES, _SIZE, _MODIFIED = 256, 5, 14  # `struct statx`, which is the same on every CPU
_ANY_FOLDER, _SIZE_AND_TIME = -100, 0x240
_READ_AHEAD_STEP = 2**17  # Linux cuts each request down to the device's read-ahead, this or more
_libc = ctypes.CDLL(None)


def new_semaphore(permits: int) -> Array:
    semaphore = aligned_bytes(64)
    _libc.sem_init(ctypes.c_void_p(address_of(semaphore)), 0, permits)
    return semaphore


@contextlib.contextmanager
def holding(semaphore: Array) -> Iterator[None]:
    address = ctypes.c_void_p(address_of(semaphore))
    while _libc.sem_wait(address):
        continue  # interrupted by a signal
    try:
        yield
    finally:
        _libc.sem_post(address)


@helper
def acquire(semaphore: int) -> None:
    while semaphore and as_c_int(call("sem_wait", semaphore)):
        continue  # interrupted by a signal


@helper
def release(semaphore: int) -> None:
    if semaphore:
        call("sem_post", semaphore)


@helper
def read_fully(descriptor: int, to: int, size: int, offset: int) -> Any:
    """Read exactly `size` bytes. Gives 0, an errno, or `CUT_SHORT` if the file ends first."""
    while size > 0:
        count = call("pread", descriptor, to, size, offset)
        if count == 0:
            return CUT_SHORT
        if count > 0:
            to, size, offset = to + count, size - count, offset + count
            continue
        code = Numbers(call("__errno_location"), np.int32)[0]
        if code != errno.EINTR:
            return code
    return 0


@helper
def ask_to_read_ahead(address: int, size: int) -> None:
    """For these bytes of a mapped file."""
    for start in range(address & -mmap.PAGESIZE, address + size, _READ_AHEAD_STEP):
        call("madvise", start, min(_READ_AHEAD_STEP, address + size - start), mmap.MADV_WILLNEED)


@helper
def has_size_and_time(path: int, size: int, modified: int) -> Any:
    """False also if that cannot be told."""
    found = Numbers(on_stack(_STATUS_BYTES))
    if as_c_int(call("statx", _ANY_FOLDER, path, 0, _SIZE_AND_TIME, found)):
        return False
    nanoseconds = found[_MODIFIED] * 10**9 + (found[_MODIFIED + 1] & 0xFFFFFFFF)
    return (found[_SIZE] == size) & (nanoseconds == modified)


def times_slept() -> Any:
    """How often this thread has given up its core to wait."""
    return _usage()[_VOLUNTARY_SWITCHES]


def storage_use() -> Any:
    """A count that grows whenever this thread needs bytes that the page cache lacks."""
    usage = _usage()
    return usage[_MAJOR_FAULTS] + usage[_BLOCKS_READ]


def _usage() -> Numbers:
    usage = Numbers(on_stack(_USAGE_BYTES))
    call("getrusage", resource.RUSAGE_THREAD, usage)
    return usage
