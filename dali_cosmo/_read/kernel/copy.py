"""The kernel that copies an array of values between any two strided layouts.

A shape and its strides have `MAX_NDIM` entries, and strides are in bytes. The copy is split into
*runs*: ranges of bytes that are contiguous in both layouts. The runs along one axis make a *plane*,
and the axes before that one number the planes.
"""

from typing import Any

import numpy as np

from dali_cosmo._arrays import CACHE_LINE, MAX_NDIM
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, load, memcpy, prefetch, store, stream_store
from dali_cosmo._jit.translate import helper

# Sizes of a run, in bytes.
_COMMON_TINY_RUNS = (1, 2, 4, 8, 12, 16, 32)  # with a constant size, memcpy is one or two moves
_MAX_INLINE_RUN = 2048  # up to this, calling memcpy would take as long as the copy
_MAX_SCATTERED_RUN = 2048  # the CPU's own prefetcher misses scattered runs up to this long
_MIN_UNALIGNED_STREAMED_RUN = 256  # its ends, in cache lines that others share, cannot be streamed

_RUNS_AHEAD = 16  # how far ahead scattered runs are prefetched


@Kernel
def copy_strided(
    target: int,
    target_strides: Numbers,
    source: int,
    source_strides: Numbers,
    shape: Numbers,
    itemsize: int,
    should_stream: int,
    bytes_ahead: int,
) -> None:
    """Copy `shape` values from `source` to `target`.

    With `should_stream`, they are written past the CPU's caches where that pays. Unless
    `bytes_ahead` is 0, the next copy's source probably lies that far ahead, and is prefetched.
    """
    run_length, axis, num_planes = split_into_runs(
        shape, target_strides, itemsize, source_strides, itemsize
    )
    run_bytes = run_length * itemsize
    num_runs = shape[axis]
    source_stride = source_strides[axis]
    target_stride = target_strides[axis]

    has_gaps = source_stride > run_bytes + CACHE_LINE
    is_scattered = CACHE_LINE <= run_bytes <= _MAX_SCATTERED_RUN and has_gaps
    is_aligned = (target | target_stride | run_bytes) % CACHE_LINE == 0
    is_streamed = should_stream and (run_bytes >= _MIN_UNALIGNED_STREAMED_RUN or is_aligned)

    # Planes may be tiny, so most are found by a step along one axis, without any division.
    plane_axis = max(0, axis - 1)
    while plane_axis and shape[plane_axis] == 1:
        plane_axis -= 1
    planes_left_in_row = shape[plane_axis]
    source_plane = source
    target_plane = target
    for plane in range(num_planes):
        next_source_plane = source_plane + source_strides[plane_axis]
        next_target_plane = target_plane + target_strides[plane_axis]
        planes_left_in_row -= 1
        if planes_left_in_row == 0:
            planes_left_in_row = shape[plane_axis]
            next_source_plane = source + offset_of(plane + 1, shape, source_strides, axis)
            next_target_plane = target + offset_of(plane + 1, shape, target_strides, axis)
        if is_scattered or is_streamed:
            for run in range(num_runs):
                target_run = target_plane + run * target_stride
                source_run = source_plane + run * source_stride
                if is_scattered:
                    _prefetch_later_run(
                        run, num_runs, run_bytes, source_stride, source_plane, next_source_plane
                    )
                if is_streamed:
                    if not is_aligned:
                        # The next copy probably ends in this cache line, and must load it.
                        prefetch(target_run + 2 * run_bytes - 1)
                    stream_bytes(target_run, source_run, run_bytes, bytes_ahead)
                else:
                    _copy_run(target_run, source_run, run_bytes, bytes_ahead=0)
        else:
            _copy_plane(
                target_plane,
                target_stride,
                source_plane,
                source_stride,
                num_runs,
                run_bytes,
                bytes_ahead,
            )
        source_plane = next_source_plane
        target_plane = next_target_plane


@helper
def split_into_runs(
    shape: Numbers,
    target_strides: Numbers,
    target_itemsize: int,
    source_strides: Numbers,
    source_itemsize: int,
) -> Any:
    """Merge the last axes into one run, as far as both layouts are contiguous.

    Returns the number of values in a run, the axis along which runs follow each other, and the
    number of planes.
    """
    run_length = 1
    axis = MAX_NDIM - 1
    while axis:  # axis 0 always has length 1, and is left for when all the others merge
        if shape[axis] != 1 and (
            source_strides[axis] != run_length * source_itemsize
            or target_strides[axis] != run_length * target_itemsize
        ):
            break
        run_length *= shape[axis]
        axis -= 1
    num_planes = 1
    for plane_axis in range(axis):
        num_planes *= shape[plane_axis]
    return run_length, axis, num_planes


@helper
def offset_of(flat_index: int, shape: Numbers, strides: Numbers, num_axes: int) -> int:
    """The offset of the element that has this index, in C order, among the first `num_axes`."""
    offset = 0
    for axis in range(num_axes - 1, -1, -1):
        if shape[axis] > 1:  # dividing is slow
            flat_index, index = divmod(flat_index, shape[axis])
            offset += index * strides[axis]
    return offset


@helper
def _prefetch_later_run(
    run: int, num_runs: int, run_bytes: int, stride: int, plane_start: int, next_plane_start: int
) -> None:
    """Prefetch a run that comes some way after this one, which may be in the next plane."""
    later_run = run + min(num_runs, _RUNS_AHEAD)
    if later_run < num_runs:
        start = plane_start + later_run * stride
    else:
        start = next_plane_start + (later_run - num_runs) * stride
    for line in range(start & -CACHE_LINE, start + run_bytes, CACHE_LINE):
        prefetch(line)


@helper
def _copy_plane(
    target: int,
    target_stride: int,
    source: int,
    source_stride: int,
    num_runs: int,
    run_bytes: int,
    bytes_ahead: int,
) -> None:
    for constant_size in _COMMON_TINY_RUNS:
        if run_bytes == constant_size:
            for run in range(num_runs):
                memcpy(target + run * target_stride, source + run * source_stride, constant_size)
            return
    for run in range(num_runs):
        target_run = target + run * target_stride
        _copy_run(target_run, source + run * source_stride, run_bytes, bytes_ahead)


@helper
def _copy_run(target: int, source: int, size: int, bytes_ahead: int) -> None:
    """Copy contiguous bytes through the CPU's caches."""
    if not CACHE_LINE <= size <= _MAX_INLINE_RUN:
        memcpy(target, source, size)
        return
    last_offset = size - CACHE_LINE  # the last step may overlap the one before
    for offset in range(0, last_offset, CACHE_LINE):
        if bytes_ahead:
            prefetch(source + offset + bytes_ahead)
        store(target + offset, _load_line(source + offset))
    memcpy(target + last_offset, source + last_offset, CACHE_LINE)


@helper
def stream_bytes(target: int, source: int, size: int, bytes_ahead: int) -> None:
    """Copy contiguous bytes, writing the target's whole cache lines past the CPU's caches."""
    lines_start = min(size, -target % CACHE_LINE)
    num_lines = (size - lines_start) // CACHE_LINE
    lines_end = lines_start + num_lines * CACHE_LINE
    if lines_start:
        memcpy(target, source, lines_start)
    for offset in range(lines_start, lines_end, CACHE_LINE):
        if bytes_ahead:
            prefetch(source + offset + bytes_ahead)
        stream_store(target + offset, _load_line(source + offset))
    if lines_end < size:
        memcpy(target + lines_end, source + lines_end, size - lines_end)


def _load_line(address: Any) -> Any:
    """Load as many bytes as a cache line has, as one vector."""
    return load(address, np.int64, lanes=CACHE_LINE // 8)
