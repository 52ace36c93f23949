"""Calls to the C library from kernels: semaphores, reading, read-ahead and a thread's counters.

Functions are called by name, never by system call number, and each struct here has the same layout
on x86-64 and aarch64.
"""

import contextlib
import ctypes
import errno
import mmap
import resource
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from dali_cosmo._arrays import Array, address_of, aligned_bytes
from dali_cosmo._jit.memory import Numbers, Record, as_c_int, call, load, on_stack
from dali_cosmo._jit.translate import helper

CUT_SHORT = -1  # the status of a read that met the end of its file; an errno is positive

_SEMAPHORE_BYTES = 64  # a whole cache line, of which `sem_t` takes 32
_READ_AHEAD_STEP = 2**17  # Linux cuts each request down to the device's read-ahead, this or more

_MADV_POPULATE_WRITE = 23
_AT_FDCWD = -100
_STATX_MTIME = 0x40
_STATX_SIZE = 0x200
# The size of a `struct statx`, and the offsets of its fields.
_STATX_BYTES = 256
_STX_SIZE = 40
_STX_MTIME_SECONDS = 112
_STX_MTIME_NANOSECONDS = 120

_libc = ctypes.CDLL(None)


class _ResourceUsage(Record):
    """C's `struct rusage`."""

    ru_utime: Annotated[Numbers, 2]
    ru_stime: Annotated[Numbers, 2]
    ru_maxrss: int
    ru_ixrss: int
    ru_idrss: int
    ru_isrss: int
    ru_minflt: int
    ru_majflt: int  # page faults that needed storage
    ru_nswap: int
    ru_inblock: int  # sectors read from storage
    ru_oublock: int
    ru_msgsnd: int
    ru_msgrcv: int
    ru_nsignals: int
    ru_nvcsw: int  # voluntary context switches
    ru_nivcsw: int


def new_semaphore(permits: int) -> Array:
    """A POSIX semaphore for this process's threads, which both Python and kernels can use."""
    semaphore = aligned_bytes(_SEMAPHORE_BYTES)
    is_shared_between_processes = 0
    _libc.sem_init(ctypes.c_void_p(address_of(semaphore)), is_shared_between_processes, permits)
    return semaphore


@contextlib.contextmanager
def holding_permit(semaphore: Array) -> Iterator[None]:
    """Hold one of the semaphore's permits, from Python."""
    address = ctypes.c_void_p(address_of(semaphore))
    while _libc.sem_wait(address) != 0:
        continue  # interrupted by a signal
    try:
        yield
    finally:
        _libc.sem_post(address)


def populate(address: int, size: int) -> None:
    """Get the pages that are about to be written, all at once. Before Linux 5.14, do nothing."""
    first_page = address & -mmap.PAGESIZE
    length = ctypes.c_size_t(address + size - first_page)
    _libc.madvise(ctypes.c_void_p(first_page), length, _MADV_POPULATE_WRITE)


def free_shared_pages(address: int, size: int) -> None:
    """Give pages of shared memory back, for all who map them. A sandbox may ignore this."""
    _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_REMOVE)


@helper
def acquire(semaphore: int) -> None:
    """Wait for a permit of the semaphore at this address. The address 0 means no limit."""
    if semaphore:
        while as_c_int(call("sem_wait", semaphore)) != 0:
            continue  # interrupted by a signal


@helper
def release(semaphore: int) -> None:
    """Give back the permit that `acquire` took."""
    if semaphore:
        call("sem_post", semaphore)


@helper
def read_fully(descriptor: int, target: int, size: int, offset: int) -> Any:
    """Read exactly `size` bytes of a file. Returns 0, an errno, or `CUT_SHORT`."""
    while size > 0:
        bytes_read = call("pread", descriptor, target, size, offset)
        if bytes_read == 0:
            return CUT_SHORT
        if bytes_read > 0:
            target += bytes_read
            offset += bytes_read
            size -= bytes_read
        else:
            error = Numbers(call("__errno_location"), np.int32)[0]
            if error != errno.EINTR:
                return error
    return 0


@helper
def ask_to_read_ahead(address: int, size: int) -> None:
    """Have Linux begin to read these bytes of a mapped file into the page cache."""
    first_page = address & -mmap.PAGESIZE
    end = address + size
    for start in range(first_page, end, _READ_AHEAD_STEP):
        call("madvise", start, min(_READ_AHEAD_STEP, end - start), mmap.MADV_WILLNEED)


@helper
def file_has_size_and_time(path: int, size: int, modified_ns: int) -> Any:
    """Whether the file's size and modification time still match. False if `statx` fails.

    `path` is the address of a C string.
    """
    status = on_stack(_STATX_BYTES)
    no_flags = 0
    if as_c_int(call("statx", _AT_FDCWD, path, no_flags, _STATX_SIZE | _STATX_MTIME, status)) != 0:
        return False
    seconds = load(status + _STX_MTIME_SECONDS, np.int64)
    nanoseconds = load(status + _STX_MTIME_NANOSECONDS, np.uint32).astype(np.int64)
    has_same_size = load(status + _STX_SIZE, np.int64) == size
    has_same_time = seconds * 10**9 + nanoseconds == modified_ns
    return has_same_size and has_same_time


def count_sleeps() -> Any:
    """How often this thread has given up its core to wait."""
    return _thread_usage().ru_nvcsw


def count_storage_reads() -> Any:
    """A count that grows whenever this thread needs bytes that the page cache lacks."""
    usage = _thread_usage()
    return usage.ru_majflt + usage.ru_inblock


def _thread_usage() -> _ResourceUsage:
    usage = _ResourceUsage(on_stack(_ResourceUsage.dtype.itemsize))
    call("getrusage", resource.RUSAGE_THREAD, usage)
    return usage
