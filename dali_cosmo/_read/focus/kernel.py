"""Enters the cells of a patch that are above a number in their frame's table, where they lie.

A cell's number decides its place in the table, and of the cells that meet at one place, the one
with the least hash stays. So it does not matter how the frames were cut, or in which order.
"""

import math
from typing import Any

import numpy as np

from dali_cosmo._arrays import RANK, Array
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, load, on_stack, prefetch
from dali_cosmo._jit.translate import helper
from dali_cosmo._read.kernel.copy import offset_of
from dali_cosmo._read.kernel.records import ChannelView, Patch, PerAxis
from dali_cosmo._sampling.streams import one_below

EMPTY = 2**62  # an entry is less: a hash, with the cell's number as its lowest bits
_GOLDEN = 0x1E3779B97F4A7C15  # the golden section of 2**61: its multiples spread evenly
_LANES, _BYTES_AHEAD = 32, 2048
_INFINITE_FLOAT16 = 0x7C00


class Search(Record):
    bound: int  # the address of what `bound_for` gives
    channel_axis: int
    is_picked: Numbers  # for each channel
    first_frame: int  # that of the first row
    first_cell: int
    cell_strides: PerAxis
    cell_bits: int
    table: Numbers  # for each row
    place_bits: int
    patches_seen: int


def bound_for(above: float, dtype: np.dtype[Any]) -> Array | None:
    """A float in the values' type, so that a stored float32 0.1 is not above the spec's 0.1.

    For integers it is the least that is above, or None if there is none.
    """
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.asarray(np.array([above], np.float64).astype(dtype) + 0)  # not -0
    limits = np.iinfo(dtype)
    least = math.floor(max(limits.min - 1, min(above, limits.max))) + 1
    return np.array([least], dtype) if least <= limits.max else None


def is_above(values: Any, bound: Any) -> Any:
    """For arrays, and in a kernel."""
    return values > bound if values.dtype.kind == "f" else values >= bound


def _is_above(address: Any, search: Search, dtype: np.dtype[Any], lanes: int) -> Any:
    if dtype != np.float16:
        return is_above(load(address, dtype, lanes), load(search.bound, dtype))
    # Not every CPU computes with float16, but its bits can be put in the same order.
    bits = load(address, np.int16, lanes), load(search.bound, np.int16)
    values, bound = (each ^ ((each >> 15) & 0x7FFF) for each in bits)
    return (values > bound) & (values <= _INFINITE_FLOAT16)


@Kernel
def search_patch(search: Search, patch: Patch, _layers_last: int, *, dtype: np.dtype[Any]) -> None:
    c = search.channel_axis
    for channel in range(patch.shape[c] if patch.at else 0):
        layer = patch.channel_views.at
        while layer and not 0 <= channel - ChannelView(layer).first < ChannelView(layer).channels:
            layer = ChannelView(layer).following
        strides = Numbers(ChannelView(layer).strides.at if layer else patch.strides.at)
        start = (
            ChannelView(layer).address - ChannelView(layer).first * strides[c]
            if layer
            else patch.address
        )
        if search.is_picked[channel]:
            _search_channel(search, patch, start + channel * strides[c], strides, dtype)
    search.patches_seen += patch.at != 0


@helper
def _search_channel(
    search: Search, patch: Patch, start: int, strides: Numbers, dtype: np.dtype[Any]
) -> None:
    shape, first, along, cells = Numbers(on_stack(8 * RANK)), search.first_cell, 0, 1
    for a in range(RANK):
        shape[a] = 1 if a == search.channel_axis else patch.shape[a]
        first += patch.corner[a] * search.cell_strides[a]
        if shape[a] > 1:
            along, cells = a, cells * shape[a]
    length, stride, cell_stride = shape[along], strides[along], search.cell_strides[along]
    for a in range(along - 1, 0, -1):  # join the axes that go on where the line ends
        goes_on = strides[a] == length * stride and search.cell_strides[a] == length * cell_stride
        if a == along - 1 and (goes_on or shape[a] == 1):
            along, length = a, length * shape[a]
    in_vectors = length - length % _LANES if stride == dtype.itemsize else 0
    for line in range(cells // length):
        address = start + offset_of(line, shape, strides, along)
        cell = first + offset_of(line, shape, search.cell_strides, along)
        for i in range(0, in_vectors, _LANES):
            for ahead in _lines_ahead(dtype):
                prefetch(address + i * stride + ahead)
            hits = _is_above(address + i * stride, search, dtype, _LANES).as_bits()
            while hits:
                _enter(search, patch.row, cell + (i + hits.lowest_bit()) * cell_stride)
                hits &= hits - 1
        for i in range(in_vectors, length):
            if _is_above(address + i * stride, search, dtype, 1):
                _enter(search, patch.row, cell + i * cell_stride)


def _lines_ahead(dtype: np.dtype[Any]) -> tuple[int, ...]:
    return tuple(range(_BYTES_AHEAD, _BYTES_AHEAD + _LANES * dtype.itemsize, 64))


@helper
def _enter(search: Search, row: int, cell: int) -> None:
    bits, cells = search.cell_bits, (1 << search.cell_bits) - 1
    spread = (cell * (_GOLDEN >> (61 - bits) | 1)) & cells  # an odd factor merges no two cells
    place = (row << search.place_bits) + (spread >> (bits - search.place_bits))
    entry = one_below((search.first_frame + row) << 32, cell, EMPTY) & ~cells | cell
    search.table[place] = min(search.table[place], entry)
