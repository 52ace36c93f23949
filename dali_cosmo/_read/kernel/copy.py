"""Copies a box of values between any two layouts. A *run* is a contiguous range of bytes."""

from typing import Any

import numpy as np

from dali_cosmo._arrays import CACHE_LINE, RANK
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, load, memcpy, prefetch, store, stream
from dali_cosmo._jit.translate import helper

_INLINE = 2048
_RUNS_AHEAD = 16
_WORTH_STREAMING = 256  # bytes in a run whose ends, in lines that others share, cannot be streamed
_SHORT_RUN = 2048  # bytes; the CPU's own prefetcher misses scattered runs up to this long


@helper
def offset_of(flat: int, shape: Numbers, strides: Numbers, axes: int) -> int:
    """The offset of the element with this C-order number among the first `axes` axes."""
    offset = 0
    for axis in range(axes - 1, -1, -1):
        if shape[axis] > 1:
            flat, place = divmod(flat, shape[axis])
            offset += place * strides[axis]
    return offset


@helper
def as_runs(shape: Numbers, to_strides: Numbers, to_size: int, strides: Numbers, size: int) -> Any:
    """The values in a run, the axis along which runs follow each other, and how many such rows."""
    run, axis, planes = 1, RANK - 1, 1
    while axis and (
        shape[axis] == 1 or (strides[axis] == run * size and to_strides[axis] == run * to_size)
    ):
        run, axis = run * shape[axis], axis - 1
    for outer in range(axis):
        planes *= shape[outer]
    return run, axis, planes


@helper
def stream_bytes(to: int, start: int, size: int, ahead: int) -> None:
    head = min(size, -to % CACHE_LINE)
    tail = head + (size - head) // CACHE_LINE * CACHE_LINE
    if head:
        memcpy(to, start, head)
    for at in range(head, tail, CACHE_LINE):
        if ahead:
            prefetch(start + at + ahead)
        stream(to + at, load(start + at, np.int64, CACHE_LINE // 8))
    if tail < size:
        memcpy(to + tail, start + tail, size - tail)


@helper
def _copy_run(to: int, start: int, size: int, ahead: int) -> None:
    if not CACHE_LINE <= size <= _INLINE:
        memcpy(to, start, size)
        return
    for at in range(0, size - CACHE_LINE, CACHE_LINE):  # a call would take as long as such a copy
        if ahead:
            prefetch(start + at + ahead)
        store(to + at, load(start + at, np.int64, CACHE_LINE // 8))
    memcpy(to + size - CACHE_LINE, start + size - CACHE_LINE, CACHE_LINE)


@helper
def _copy_runs(
    to: int, to_stride: int, start: int, stride: int, count: int, size: int, ahead: int
) -> None:
    for usual in (1, 2, 4, 8, 12):  # a known size makes memcpy one or two moves
        if size == usual:
            for i in range(count):
                memcpy(to + i * to_stride, start + i * stride, usual)
            return
    for i in range(count):
        _copy_run(to + i * to_stride, start + i * stride, size, ahead)


@Kernel
def copy_strided(
    to: int,
    to_strides: Numbers,
    start: int,
    strides: Numbers,
    shape: Numbers,
    itemsize: int,
    should_stream: int,
    ahead: int,
) -> None:
    """The next box is likely to lie so many bytes `ahead`, and is prefetched."""
    values, axis, planes = as_runs(shape, to_strides, itemsize, strides, itemsize)
    size, count, stride, to_stride = values * itemsize, shape[axis], strides[axis], to_strides[axis]
    is_scattered = CACHE_LINE <= size <= _SHORT_RUN and stride > size + CACHE_LINE
    is_aligned = (to | to_stride | size) % CACHE_LINE == 0
    is_streamed = should_stream and (size >= _WORTH_STREAMING or is_aligned)
    read_at = start
    for plane in range(planes):
        target = to + offset_of(plane, shape, to_strides, axis)
        following = start + offset_of(plane + 1, shape, strides, axis)
        if is_scattered or is_streamed:
            for i in range(count):
                if is_scattered:
                    later = i + min(count, _RUNS_AHEAD)
                    run = (
                        read_at if later < count else following - count * stride
                    ) + later * stride
                    for line in range(run & -CACHE_LINE, run + size, CACHE_LINE):
                        prefetch(line)
                if is_streamed:
                    if not is_aligned:  # the next box probably ends in this line, and must load it
                        prefetch(target + i * to_stride + 2 * size - 1)
                    stream_bytes(target + i * to_stride, read_at + i * stride, size, ahead)
                else:
                    _copy_run(target + i * to_stride, read_at + i * stride, size, 0)
        else:
            _copy_runs(target, to_stride, read_at, stride, count, size, ahead)
        read_at = following
