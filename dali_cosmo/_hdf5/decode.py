"""Undoes gzip, shuffle and Fletcher-32 on one chunk, trusting no length that the file gives."""

import ctypes
import importlib
from typing import Any

import llvmlite.binding
import numpy as np
from numba import types

from dali_cosmo._hdf5.filters import FLETCHER32, GZIP
from dali_cosmo._native.jit import helper
from dali_cosmo._native.memory import Array, memcpy, pointer, start_of

BAD_STREAM, BAD_CHECKSUM, BAD_SIZE = -2, -3, -4

_libdeflate = ctypes.CDLL(importlib.import_module("deflate._deflate").__file__)


def _link(name: str, signature: Any) -> Any:
    """Kernels call libdeflate itself, so that a window of many chunks never takes the GIL."""
    address = ctypes.cast(getattr(_libdeflate, name), ctypes.c_void_p).value
    llvmlite.binding.add_symbol(name, address)
    return types.ExternalFunction(name, signature)


new_inflater = _link("libdeflate_alloc_decompressor", types.intp())
free_inflater = _link("libdeflate_free_decompressor", types.void(types.intp))
_inflate = _link("libdeflate_zlib_decompress", types.intc(*[types.intp] * 6))


@helper
def _byte(data: Any, place: int) -> int:
    return int(np.int64(data[place]))


@helper
def _fletcher32(start: int, size: int) -> int:
    """HDF5's variant: big-endian words, and sums folded so that only all zeros give 0."""
    data = pointer(start, np.uint8)
    low = high = 0
    for first in range(0, size // 2, 4096):
        count = min(4096, size // 2 - first)
        total = weighted = 0
        for i in range(count):
            word = _byte(data, 2 * (first + i)) << 8 | _byte(data, 2 * (first + i) + 1)
            total += word
            weighted += word * (count - i)
        low, high = _fold(low + total), _fold(high + low * count + weighted)
    if size % 2:
        low = _fold(low + (_byte(data, size - 1) << 8))
        high = _fold(high + low)
    return high << 16 | low


@helper
def _fold(total: Any) -> Any:
    return (total - 1) % 65535 + 1 if total else 0


@helper
def _checksum_holds(start: int, size: int) -> bool:
    tail = pointer(start + size, np.uint8)
    stored = 0
    for i in range(4):
        stored |= _byte(tail, i) << 8 * i
    actual = _fletcher32(start, size)
    # HDF5 before 1.6.3 swapped the bytes of each half.
    return stored == actual or stored == (actual & 0x00FF00FF) << 8 | (actual >> 8) & 0x00FF00FF


@helper
def _interleave(to: int, start: int, count: int, itemsize: int) -> None:
    target, source = pointer(to, np.uint8), pointer(start, np.uint8)
    for i in range(count):
        for byte in range(itemsize):
            target[i * itemsize + byte] = source[byte * count + i]


@helper
def _unshuffle(to: int, start: int, size: int, itemsize: int) -> None:
    count = size // itemsize
    # With a constant item size, the loop vectorises.
    if itemsize == 2:
        _interleave(to, start, count, 2)
    elif itemsize == 4:
        _interleave(to, start, count, 4)
    elif itemsize == 8:
        _interleave(to, start, count, 8)
    else:
        _interleave(to, start, count, itemsize)
    memcpy(to + count * itemsize, start + count * itemsize, size - count * itemsize)


@helper
def decode(
    start: int,
    size: int,
    filters: Array,
    skipped: int,
    itemsize: int,
    expected: int,
    result: int,
    spare: int,
    capacity: int,
    inflater: int,
    written: Array,
) -> int:
    """Decode `size` bytes into `result`, or return why not.

    `result` and `spare` hold `capacity` bytes each. No filter is in `filters` twice.
    """
    rewrites = 0
    for place in range(len(filters)):
        rewrites += filters[place] != FLETCHER32 and not skipped >> place & 1
    for place in range(len(filters) - 1, -1, -1):
        if skipped >> place & 1:
            continue
        if filters[place] == FLETCHER32:
            size -= 4
            if size < 0 or not _checksum_holds(start, size):
                return BAD_CHECKSUM
            continue
        rewrites -= 1
        to = spare if rewrites else result
        if filters[place] == GZIP:
            if _inflate(inflater, start, size, to, capacity, start_of(written)):
                return BAD_STREAM
            size = written[0]
        elif size > capacity:
            return BAD_SIZE
        else:
            _unshuffle(to, start, size, itemsize)
        start = to
    if size != expected:
        return BAD_SIZE
    if start != result:
        memcpy(result, start, size)
    return 0
