"""Finds the cells of a patch that are above a threshold, and enters them in their frame's table.

A frame's table has a fixed number of slots. A cell's number decides its slot, and of the cells that
meet in one slot, the one with the least hash stays. So the result is a fair sample, and does not
depend on how the frames were cut, or in which order they were read.
"""

import math
from typing import Any

import numpy as np

from dali_cosmo._arrays import CACHE_LINE, MAX_NDIM, Array
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, load, on_stack, prefetch
from dali_cosmo._jit.translate import helper
from dali_cosmo._read.kernel.copy import offset_of
from dali_cosmo._read.kernel.records import ChannelView, Patch, PerAxis
from dali_cosmo._sampling.randomness import integer_below

EMPTY = 2**62  # a slot's entry is less: a hash, with the cell's number as its lowest bits

_GOLDEN_BITS = 61
_GOLDEN = 0x1E3779B97F4A7C15  # the golden section of 2**61: its multiples spread evenly
_LANES = 32
_BYTES_AHEAD = 2048
_INFINITE_FLOAT16 = 0x7C00


class Search(Record):
    """The kernel's job: one subvolume of several frames, each of which is a row."""

    bound: int  # the address of what `bound_for` gives
    channel_axis: int
    is_searched: Numbers  # for each of the cutout's channels: whether the field has it
    first_frame: int  # that of row 0, numbered right through the split
    first_cell: int  # the number of the subvolume's corner
    cell_strides: PerAxis  # the steps in a cell's number
    cell_bits: int  # that any cell's number needs
    table: Numbers  # the slots of each row
    slot_bits: int  # a row has 2 to this power


def bound_for(above: float, dtype: np.dtype[Any]) -> Array | None:
    """The threshold in the values' type, so that a stored float32 0.1 is not above the spec's 0.1.

    For integers it is the least one that is above, or None if there is none.
    """
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            bound = np.array([above], np.float64).astype(dtype)
        return np.asarray(bound + 0)  # which turns -0 into 0
    limits = np.iinfo(dtype)
    least = math.floor(max(limits.min - 1, min(above, limits.max))) + 1
    if least > limits.max:
        return None
    return np.array([least], dtype)


def is_above(values: Any, bound: Any) -> Any:
    """Compare with what `bound_for` gave. This works on arrays, and in a kernel."""
    if values.dtype.kind == "f":
        return values > bound
    return values >= bound


@Kernel
def search_patch(
    search: Search, patch: Patch, _views_will_last: int, *, dtype: np.dtype[Any]
) -> None:
    """Search one patch. The read kernel calls this on each, and at the end on a null patch."""
    if not patch.at:
        return
    for channel in range(patch.shape[search.channel_axis]):
        if search.is_searched[channel]:
            address, strides_address = _find_channel(patch, channel, search.channel_axis)
            _search_channel(search, patch, address, Numbers(strides_address), dtype)


@helper
def _find_channel(patch: Patch, channel: int, channel_axis: int) -> tuple[int, int]:
    """The addresses of a channel's values and of their strides: in a view, or else in the patch."""
    view_address = patch.channel_views.at
    while view_address:
        view = ChannelView(view_address)
        channel_in_view = channel - view.first
        if 0 <= channel_in_view < view.channels:
            return view.address + channel_in_view * view.strides[channel_axis], view.strides.at
        view_address = view.following
    return patch.address + channel * patch.strides[channel_axis], patch.strides.at


@helper
def _search_channel(
    search: Search, patch: Patch, start: int, strides: Numbers, dtype: np.dtype[Any]
) -> None:
    """Go through one channel by *lines*: along its fastest axis, and on over those that adjoin."""
    shape = Numbers(on_stack(8 * MAX_NDIM))
    first_cell = search.first_cell
    num_cells = 1
    line_axis = 0
    for axis in range(MAX_NDIM):
        shape[axis] = patch.shape[axis]
        if axis == search.channel_axis:
            shape[axis] = 1
        first_cell += patch.corner[axis] * search.cell_strides[axis]
        num_cells *= shape[axis]
        if shape[axis] > 1:
            line_axis = axis

    length = shape[line_axis]
    stride = strides[line_axis]
    cell_stride = search.cell_strides[line_axis]
    while line_axis > 1:
        outer = line_axis - 1
        adjoins_in_memory = strides[outer] == length * stride
        adjoins_in_number = search.cell_strides[outer] == length * cell_stride
        if shape[outer] != 1 and not (adjoins_in_memory and adjoins_in_number):
            break
        line_axis = outer
        length *= shape[outer]

    length_in_vectors = 0
    if stride == dtype.itemsize:
        length_in_vectors = length - length % _LANES
    for line in range(num_cells // length):
        address = start + offset_of(line, shape, strides, line_axis)
        cell = first_cell + offset_of(line, shape, search.cell_strides, line_axis)
        for i in range(0, length_in_vectors, _LANES):
            for ahead in _prefetch_offsets(dtype):
                prefetch(address + i * stride + ahead)
            hits = _are_above(address + i * stride, search, dtype, _LANES).as_bits()
            while hits:
                _enter(search, patch.row, cell + (i + hits.lowest_bit()) * cell_stride)
                hits &= hits - 1  # which clears that bit
        for i in range(length_in_vectors, length):
            if _are_above(address + i * stride, search, dtype, 1):
                _enter(search, patch.row, cell + i * cell_stride)


def _prefetch_offsets(dtype: np.dtype[Any]) -> tuple[int, ...]:
    """One for each cache line of a vector."""
    return tuple(range(_BYTES_AHEAD, _BYTES_AHEAD + _LANES * dtype.itemsize, CACHE_LINE))


def _are_above(address: Any, search: Search, dtype: np.dtype[Any], lanes: int) -> Any:
    if dtype != np.float16:
        return is_above(load(address, dtype, lanes), load(search.bound, dtype))
    # Not every CPU computes with float16, but its bits can be compared.
    values = _in_order_of_value(load(address, np.int16, lanes))
    bound = _in_order_of_value(load(search.bound, np.int16))
    is_no_nan = values <= _INFINITE_FLOAT16
    return (values > bound) & is_no_nan


def _in_order_of_value(float16_bits: Any) -> Any:
    """Invert the magnitude of negative numbers, so that the bits sort as the numbers do."""
    return float16_bits ^ ((float16_bits >> 15) & 0x7FFF)


@helper
def _enter(search: Search, row: int, cell: int) -> None:
    """Put a cell in its slot, unless one with a lesser hash is there."""
    cell_mask = (1 << search.cell_bits) - 1
    factor = (_GOLDEN >> (_GOLDEN_BITS - search.cell_bits)) | 1  # odd, so it merges no two cells
    scrambled = (cell * factor) & cell_mask
    slot = (row << search.slot_bits) + (scrambled >> (search.cell_bits - search.slot_bits))
    cell_hash = integer_below((search.first_frame + row) << 32, cell, EMPTY)
    entry = (cell_hash & ~cell_mask) | cell
    search.table[slot] = min(search.table[slot], entry)
