"""Windows of contiguous datasets, as views of a mapping or through `pread`."""

import math
import os

import numpy as np

from dali_cosmo._hdf5.handles import RawFile
from dali_cosmo._hdf5.pread import raise_for, read_fully
from dali_cosmo._hdf5.storage import Storage, Window
from dali_cosmo._native.jit import kernel
from dali_cosmo._native.memory import Array, address_of, copy_box, integers, offset_of

# Reading through a gap of this size costs about as much as another system call.
_GAP = 8192
_MAX_SPAN = 2**20
_READ_AHEAD_FROM = 2**20


def _placement(storage: Storage, window: Window) -> tuple[int, list[int], list[int]]:
    """The window's first byte in the dataset, its shape and its strides."""
    axes = list(zip(window, storage.strides, strict=True))
    first = sum(cells.start * stride for cells, stride in axes)
    return first, [len(cells) for cells in window], [cells.step * stride for cells, stride in axes]


def view_in(memory: Array, start: int, storage: Storage, window: Window) -> Array:
    """The window of a dataset whose bytes begin at `memory[start]`."""
    first, shape, strides = _placement(storage, window)
    return np.ndarray(shape, storage.dtype, memory, start + first, strides)


def ask_to_read_ahead(file: RawFile, storage: Storage, window: Window) -> None:
    """Page faults fetch little at a time, so announce a window that fills most of its span."""
    first, shape, strides = _placement(storage, window)
    wanted = math.prod(shape) * storage.dtype.itemsize
    if wanted >= _READ_AHEAD_FROM:
        span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if span < 2 * wanted:
            os.posix_fadvise(file.descriptor, storage.offset + first, span, os.POSIX_FADV_WILLNEED)


def read(file: RawFile, storage: Storage, window: Window, out: Array) -> None:
    first, shape, strides = _placement(storage, window)
    # Each call reads one span, which covers the axes from `inner` on.
    inner, span, is_direct = len(shape), out.itemsize, True
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1:
            wider = span + (shape[axis] - 1) * strides[axis]
            stays_direct = is_direct and strides[axis] == out.strides[axis] == span
            is_far = strides[axis] - span > _GAP or (wider > _MAX_SPAN and span > out.itemsize)
            if is_far and not stays_direct:
                break
            span, is_direct = wider, stays_direct
        inner = axis
    scratch = np.empty(0 if is_direct else span, np.uint8)
    raise_for(
        _read_spans(
            file.descriptor,
            storage.offset + first,
            integers(strides),
            address_of(out),
            integers(out.strides),
            integers(shape),
            out.itemsize,
            inner,
            span,
            0 if is_direct else address_of(scratch),
        )
    )


@kernel
def _read_spans(
    descriptor: int,
    start: int,
    strides: Array,
    to: int,
    to_strides: Array,
    shape: Array,
    itemsize: int,
    inner: int,
    span: int,
    scratch: int,
) -> int:
    spans = 1
    for axis in range(inner):
        spans *= shape[axis]
    for number in range(spans):
        target = to + offset_of(number, shape, to_strides, inner)
        offset = start + offset_of(number, shape, strides, inner)
        status = read_fully(descriptor, scratch or target, span, offset)
        if status:
            return status
        if scratch:
            copy_box(target, to_strides[inner:], scratch, strides[inner:], shape[inner:], itemsize)
    return 0
