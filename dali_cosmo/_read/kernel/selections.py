"""Splits a hyperslab into chunk selections, and finds each one's stored bytes.

A hyperslab of 2 x 3 cells, in an array with chunks of 2 x 2, has four selections:

    . . | . .
    . a | b b
    ----+----
    . c | d d
    . . | . .

A selection's *span* is the bytes from its first cell through its last in the decoded chunk, with
the gaps between them.
"""

from typing import Any

import numpy as np

from dali_cosmo._arrays import MAX_NDIM, Array, address_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Record, on_stack
from dali_cosmo._jit.translate import helper
from dali_cosmo._read.kernel.records import (
    MAX_FETCH,
    ArrayDescriptor,
    ChunkSelection,
    Hyperslab,
    PerAxis,
)
from dali_cosmo._storage.fetch import GAP

_USUAL_SELECTIONS = 4  # for each hyperslab


class Walk(Record):
    """The state of a walk through one hyperslab's selections, in C order."""

    position: PerAxis  # of the next selection, in the hyperslab
    max_count: PerAxis  # the largest selection that is allowed


def new_walk() -> Walk:
    """A walk on the calling kernel's stack. With no loop or branch, this needs no `@helper`."""
    return Walk(on_stack(Walk.dtype.itemsize))


@helper
def max_span_in(array: ArrayDescriptor, is_fetched: Any) -> int:
    """The most bytes that one selection may span, for `start_walk`, or 0 for no limit.

    `is_fetched` says that the bytes come from storage, not from memory. A chunk that is decoded
    whole needs no limit even then.
    """
    if array.decode_part or (is_fetched and not array.num_decoders):
        return MAX_FETCH
    return 0


@helper
def start_walk(walk: Walk, hyperslab: Hyperslab, array: ArrayDescriptor, max_span: Any) -> bool:
    """Go to the hyperslab's first cell. False if the hyperslab does not lie inside its array.

    Give a `max_span` other than 0 if each selection's span is fetched or decoded by itself. Spans
    then have at most so many bytes, and no wide gap.
    """
    span = array.itemsize
    inner_axes_are_whole = True
    for axis in range(MAX_NDIM - 1, -1, -1):
        start = hyperslab.start[axis]
        step = hyperslab.step[axis]
        count = hyperslab.count[axis]
        if start < 0 or count < 1 or step < 1 or start + (count - 1) * step >= array.shape[axis]:
            return False

        max_count = count
        if max_span and count > 1:
            stride = array.strides[axis] * step
            count_in_chunk = min(count, (array.chunk_shape[axis] - 1) // step + 1)
            max_count = 1
            if inner_axes_are_whole and stride - span <= GAP:
                max_count = min(count_in_chunk, (max_span - span) // stride + 1)
            span += (max_count - 1) * stride
            inner_axes_are_whole &= max_count == count_in_chunk
        walk.position[axis] = 0
        walk.max_count[axis] = max_count
    return True


@helper
def next_selection(
    walk: Walk, selection: ChunkSelection, hyperslab: Hyperslab, array: ArrayDescriptor
) -> bool:
    """Fill in which cells `selection` has, and step past them. True if more follow."""
    chunk = 0
    first_byte = 0
    span = array.itemsize
    nbytes = array.itemsize
    for axis in range(MAX_NDIM):
        selection.count[axis] = 1
    for axis in range(array.first_axis, MAX_NDIM):
        step = hyperslab.step[axis]
        position = walk.position[axis]
        chunk_length = array.chunk_shape[axis]
        cell = hyperslab.start[axis] + position * step
        count = min(hyperslab.count[axis] - position, walk.max_count[axis])
        # Dividing is slow, so it is left out in the first chunk, and for a step of 1.
        if cell + (count - 1) * step >= chunk_length:
            chunks_before, cell = divmod(cell, chunk_length)
            chunk += chunks_before * array.grid_strides[axis]
            if step == 1:
                count = min(count, chunk_length - cell)
            else:
                count = min(count, (chunk_length - 1 - cell) // step + 1)
        first_byte += cell * array.strides[axis]
        span += (count - 1) * step * array.strides[axis]
        nbytes *= count
        selection.position[axis] = position
        selection.count[axis] = count
    selection.chunk = chunk
    selection.first_byte = first_byte
    selection.span = span
    selection.bytes = nbytes

    for axis in range(MAX_NDIM - 1, -1, -1):
        walk.position[axis] += selection.count[axis]
        if walk.position[axis] < hyperslab.count[axis]:
            return True
        walk.position[axis] = 0
    return False


@helper
def locate(selection: ChunkSelection, array: ArrayDescriptor) -> None:
    """Fill in which stored bytes hold the selection, from the array's chunk table."""
    row = selection.chunk * array.table_width
    chunk_offset = array.chunk_table[row]
    selection.is_written = chunk_offset != 0 or not array.zero_is_unwritten
    if not selection.is_written:
        selection.offset = 0
        selection.size = 0
    elif array.num_decoders:
        size_and_mask = array.chunk_table[row + 1]
        selection.offset = chunk_offset
        selection.size = size_and_mask & 0xFFFFFFFF
        selection.skipped_filters = size_and_mask >> 32
    elif chunk_offset < 0:  # a damaged table; adding to it could make it look right
        selection.offset = chunk_offset
        selection.size = selection.span
    else:
        selection.offset = chunk_offset + selection.first_byte
        selection.size = selection.span


def list_selections(hyperslabs: Array, descriptor_address: int, max_span: int) -> Array:
    """The selections of some hyperslabs of one array, for `sources/ranges.py` to locate itself.

    A hyperslab that does not lie inside the array has none. The read kernel reports it later.
    """
    room = _USUAL_SELECTIONS * len(hyperslabs)
    while True:
        selections = np.zeros(room, ChunkSelection.dtype)
        count = write_selections.call_keeping_gil(
            address_of(hyperslabs),
            len(hyperslabs),
            descriptor_address,
            max_span,
            address_of(selections),
            room,
        )
        if count <= room:
            return selections[:count]
        room = count


@Kernel
def write_selections(
    hyperslabs: Hyperslab,
    num_hyperslabs: int,
    array: ArrayDescriptor,
    max_span: int,
    selections: ChunkSelection,
    room: int,
) -> int:
    """Write the hyperslabs' selections, and count them. With more than `room`, they are garbage."""
    walk = new_walk()
    count = 0
    for index in range(num_hyperslabs):
        has_more = start_walk(walk, hyperslabs[index], array, max_span)
        while has_more:
            selection = selections[min(count, room - 1)]
            has_more = next_selection(walk, selection, hyperslabs[index], array)
            selection.hyperslab = index
            count += 1
    return count


@Kernel
def count_values(hyperslabs: Hyperslab, num_hyperslabs: int) -> int:
    total = 0
    for index in range(num_hyperslabs):
        num_values = 1
        for axis in range(MAX_NDIM):
            num_values *= hyperslabs[index].count[axis]
        total += num_values
    return total
