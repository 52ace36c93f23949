"""Turns the reasons why boxes could not be read (*faults*) into exceptions with messages."""

import os

import numpy as np

from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._os.libc import CUT_SHORT
from dali_cosmo._read.codecs.chain import BAD_SIZE, BAD_STREAM
from dali_cosmo._read.codecs.table import CODECS
from dali_cosmo._read.kernel.read import OUTSIDE
from dali_cosmo._storage import failures
from dali_cosmo._storage.failures import Unreadable

Faults = dict[int, BaseException]  # by the box's index in its slice


def of_kernel(status: int, chunk: int, array: StoredArray) -> BaseException:
    if status == OUTSIDE:
        raise IndexError(f"A box lies outside {array.name}, of shape {array.shape}.")
    if status > 0:
        return OSError(status, os.strerror(status))
    try:
        array.file_versions[0].check()
    except (Unreadable, OSError) as error:
        return error.with_traceback(None)
    if status == CUT_SHORT:
        return Unreadable(failures.CUT_SHORT)
    damage = "has the wrong size"
    if status != BAD_SIZE:
        name = array.filters[BAD_STREAM - status].name
        damage = CODECS[name].damage or f"is not a whole {name} stream"
    corner = tuple(np.multiply(np.unravel_index(chunk, array.grid), array.chunks).tolist())
    return Unreadable(f"the chunk at {corner} {damage}. The file is damaged: copy it again.")
