"""`pread` for kernels."""

import errno
import os

import numpy as np
from numba import types

from dali_cosmo._hdf5.files import Unreadable
from dali_cosmo._native.jit import helper
from dali_cosmo._native.memory import pointer

# Kernels return 0, a positive errno, or a negative code such as this one.
CUT_SHORT = -1

_pread = types.ExternalFunction("pread", types.intp(types.intc, types.intp, types.intp, types.intp))
_errno_location = types.ExternalFunction("__errno_location", types.intp())
_EINTR = errno.EINTR


@helper
def read_fully(descriptor: int, to: int, size: int, offset: int) -> int:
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


def raise_for(status: int) -> None:
    if status > 0:
        raise OSError(status, os.strerror(status))
    if status == CUT_SHORT:
        raise Unreadable("the file ends before this data. It was cut short: copy it again.")
