"""The C library's calls that kernels make."""

import ctypes
import errno
import os
import resource

import numpy as np
from numba import types

from dali_cosmo._arrays import Array, address_of, aligned_bytes
from dali_cosmo._native.jit import helper
from dali_cosmo._native.memory import pointer

CUT_SHORT = -1

_int, _word = types.intc, types.intp
_pread = types.ExternalFunction("pread", _word(_int, _word, _word, _word))
_advise = types.ExternalFunction("posix_fadvise", _int(_int, _word, _word, _int))
_wait = types.ExternalFunction("sem_wait", _int(_word))
_usage = types.ExternalFunction("getrusage", _int(_int, _word))
_errno_location = types.ExternalFunction("__errno_location", _word())
release = types.ExternalFunction("sem_post", _int(_word))
_EINTR, _WILL_NEED = errno.EINTR, os.POSIX_FADV_WILLNEED
_THREAD, _VOLUNTARY_SWITCHES = resource.RUSAGE_THREAD, 16


def new_semaphore(permits: int) -> Array:
    semaphore = aligned_bytes(64)
    ctypes.CDLL(None).sem_init(ctypes.c_void_p(address_of(semaphore)), 0, permits)
    return semaphore


@helper
def acquire(semaphore: int) -> None:
    while _wait(semaphore):  # interrupted by a signal: wait again
        pass


@helper
def read_fully(descriptor: int, to: int, size: int, offset: int) -> int:
    """Read exactly `size` bytes. Gives 0, an errno, or `CUT_SHORT` if the file ends first."""
    while size > 0:
        count = _pread(descriptor, to, size, offset)
        if count == 0:
            return CUT_SHORT
        if count > 0:
            to, size, offset = to + count, size - count, offset + count
            continue
        code: int = pointer(_errno_location(), np.int32)[0]
        if code != _EINTR:
            return code
    return 0


@helper
def times_slept(spare: int) -> int:
    """This thread's count of voluntary context switches. `spare` is 144 bytes to overwrite."""
    _usage(_THREAD, spare)
    return int(pointer(spare, np.int64)[_VOLUNTARY_SWITCHES])


@helper
def ask_to_read_ahead(descriptor: int, offset: int, size: int) -> None:
    _advise(descriptor, offset, size, _WILL_NEED)
