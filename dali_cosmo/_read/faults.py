"""Turns the reasons why boxes could not be read (*faults*) into exceptions with messages."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.files import Unreadable
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._native.libc import CUT_SHORT
from dali_cosmo._read import codecs
from dali_cosmo._read.kernel import NO_MEMORY, OUTSIDE, Work

Faults = dict[int, BaseException]  # keyed by the box's index in its slice

_DAMAGE = {
    codecs.BAD_CHECKSUM: "fails its Fletcher-32 checksum",
    codecs.BAD_SIZE: "has the wrong size",
}


def of_kernel(work: Work, arrays: Sequence[StoredArray]) -> Faults:
    return {
        box: _fault(int(work.status[box]), int(work.chunks[box]), arrays[work.reads["holder"][box]])
        for box in work.status.nonzero()[0].tolist()
    }


def _fault(status: int, chunk: int, array: StoredArray) -> BaseException:
    if status == NO_MEMORY:
        raise MemoryError
    if status == OUTSIDE:
        raise IndexError(f"A box lies outside {array.name}, of shape {array.shape}.")
    if status > 0:
        return OSError(status, os.strerror(status))
    try:
        array.stamps[0].check()
    except (Unreadable, OSError) as error:
        return error.with_traceback(None)
    if status == CUT_SHORT:
        return Unreadable("the file ends before this data. It was cut short: copy it again.")
    damage = _DAMAGE.get(status) or (
        f"is not a whole {array.filters[codecs.BAD_STREAM - status].name} stream"
    )
    corner = tuple(np.multiply(np.unravel_index(chunk, array.grid), array.chunks).tolist())
    return Unreadable(f"the chunk at {corner} {damage}. The file is damaged: copy it again.")


def converted(values: Array, dtype: np.dtype[Any], starts: Array) -> tuple[Array, Faults]:
    """Cast to `dtype`, with a fault for each box that does not fit it. Boxes begin at `starts`."""
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    if np.can_cast(values.dtype, dtype):
        return result, {}
    is_lost = np.isinf(result) & np.isfinite(values) if dtype.kind == "f" else result != values
    strays = np.flatnonzero(is_lost)
    boxes, firsts = np.unique(starts.searchsorted(strays, "right") - 1, return_index=True)
    return result, {
        box: Unreadable(f"holds {value}, which is no {dtype}. Choose another `dtype`.")
        for box, value in zip(boxes.tolist(), values[strays[firsts]], strict=True)
    }
