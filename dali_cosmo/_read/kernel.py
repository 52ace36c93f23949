"""Copies boxes into their tiles, without the GIL. `tables.py` describes the records used here.

Each box is split into *pieces*, each within one chunk. The pieces are sorted by file and offset, so
that neighbours are fetched in one call and each chunk is decoded once. A box's status stays 0, or
becomes an errno or one of our negative codes. A box whose source address is 0 is skipped.
"""

from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.stored_array import RANK
from dali_cosmo._native import libc
from dali_cosmo._native.jit import helper, kernel
from dali_cosmo._native.memory import (
    call,
    copy_strided,
    finish_streaming,
    pointer,
    record_at,
    start_of,
)
from dali_cosmo._read.codecs import BAD_SIZE, DECODED
from dali_cosmo._read.tables import DECODES, FETCHES, MAX_FETCH, SOURCE, WAITS, Scratch
from dali_cosmo._read.unpack import CONVERSION

OUTSIDE, NO_MEMORY = -2, -3
_SOURCE = np.zeros(0, SOURCE)
_GAP = 2**16  # reading through this many unwanted bytes costs less than another system call
_READ_AHEAD_FROM = 2**20
_DONE, _MOST, _FROM, _TO = range(4)  # the rows of `Scratch.axes`


class Work(NamedTuple):
    """A slice, ready for a kernel."""

    reads: Array
    sources: Array  # for each box, the address of a `SOURCE`; negated if the box needs no copy
    conversions: Array  # for each box, the address of a `CONVERSION`, or 0 to copy its bytes
    status: Array
    chunks: Array  # for each box that failed, the chunk at fault
    tiles: Array
    scratch: Scratch


@helper
def _begin(box: Any, source: Any, axes: Array) -> bool:
    """Set the largest piece's size on each axis. False if the box lies outside the array."""
    span, may_grow = source.itemsize, True
    is_fetched = not source.memory and not source.num_codecs
    for a in range(RANK - 1, -1, -1):
        most, last = box.count[a], box.start[a] + (box.count[a] - 1) * box.step[a]
        if box.start[a] < 0 or most < 1 or box.step[a] < 1 or last >= source.shape[a]:
            return False
        if is_fetched and most > 1:
            stride = source.strides[a] * box.step[a]
            in_chunk = min(most, (source.chunk[a] - 1) // box.step[a] + 1)
            is_near = may_grow and stride - span <= _GAP
            most = min(in_chunk, (MAX_FETCH - span) // stride + 1) if is_near else 1
            span, may_grow = span + (most - 1) * stride, may_grow and most == in_chunk
        axes[_DONE, a], axes[_MOST, a] = 0, most
    return True


@helper
def _next_piece(piece: Any, box: Any, source: Any, tile: Any, axes: Array) -> bool:
    """Fill in `piece` with the next piece of the box. True if more pieces follow."""
    chunk, first, span, size, target = 0, 0, source.itemsize, source.itemsize, tile.address
    for a in range(RANK):
        target += (box.corner[a] - tile.corner[a]) * tile.strides[a]
        piece.count[a] = 1
    for a in range(source.first_axis, RANK):
        step, cells = box.step[a], source.chunk[a]
        number, cell = divmod(box.start[a] + axes[_DONE, a] * step, cells)
        count = min(box.count[a] - axes[_DONE, a], axes[_MOST, a], (cells - 1 - cell) // step + 1)
        chunk += number * source.grid[a]
        first += cell * source.strides[a]
        span += (count - 1) * step * source.strides[a]
        size *= count
        target += axes[_DONE, a] * tile.strides[box.fills[a]]
        piece.count[a] = count
    entry = pointer(source.table + 8 * chunk * source.table_width, np.int64)
    piece.chunk, piece.target, piece.bytes = chunk, target, size
    if not entry[0]:
        piece.offset = piece.size = 0
    elif source.num_codecs:
        piece.offset, piece.size, piece.first = entry[0], entry[1] & 0xFFFFFFFF, first
        piece.skipped = entry[1] >> 32
    else:
        piece.offset, piece.size = entry[0] + first if entry[0] > 0 else -1, span
    for a in range(RANK - 1, -1, -1):
        axes[_DONE, a] += piece.count[a]
        if axes[_DONE, a] < box.count[a]:
            return True
        axes[_DONE, a] = 0
    return False


@helper
def _fault_in(piece: Any, source: Any, scratch: Scratch) -> int:
    if piece.offset < 0 or piece.size > source.size or piece.offset > source.size - piece.size:
        return libc.CUT_SHORT
    if source.num_codecs and piece.size > len(scratch.fetched):
        return BAD_SIZE
    # Page faults fetch little at a time, so ask the OS to read ahead for large, dense pieces.
    is_large = piece.bytes >= max(_READ_AHEAD_FROM, piece.size // 2)
    if is_large and source.memory and source.descriptor >= 0 and piece.offset:
        libc.ask_to_read_ahead(source.descriptor, piece.offset, piece.size)
    return 0


@helper
def point_at_source(work: Work, number: int) -> None:
    """Avoid a copy: if a box is a whole tile and is in memory, unfiltered, point the tile at it."""
    if work.status[number] or not work.sources[number] or work.conversions[number]:
        return
    box, source = work.reads[number], record_at(work.sources[number], _SOURCE)
    tile, piece, axes = work.tiles[box.tile], work.scratch.pieces[0], work.scratch.axes
    if not source.memory or source.num_codecs or not _begin(box, source, axes):
        return
    has_more = _next_piece(piece, box, source, tile, axes)
    is_whole_tile = not has_more and piece.bytes == tile.bytes
    if not is_whole_tile or not piece.offset or _fault_in(piece, source, work.scratch):
        return
    tile.address = source.memory + piece.offset
    for a in range(RANK):
        if box.count[a] > 1:
            tile.strides[box.fills[a]] = source.strides[a] * box.step[a]
    work.sources[number] *= -1


@helper
def _sort(order: Array, count: int) -> None:
    """Shell sort: it allocates nothing, and is fast on input that is nearly sorted."""
    gap = count // 3 + 1
    while gap:
        for end in range(gap, count):
            key, number, at = order[end, 0], order[end, 1], end
            while at >= gap and order[at - gap, 0] > key:
                order[at, 0], order[at, 1] = order[at - gap, 0], order[at - gap, 1]
                at -= gap
            order[at, 0], order[at, 1] = key, number
        gap = 0 if gap == 1 else (gap + 1) // 3 or 1


@helper
def _set_strides(work: Work, piece: Any, source: Any) -> bool:
    """Set the strides for copying the piece. True if it is contiguous in both file and tile."""
    box, axes = work.reads[piece.box], work.scratch.axes
    run, is_one_run = source.itemsize, not (source.num_codecs or work.conversions[piece.box])
    for a in range(RANK - 1, -1, -1):
        axes[_FROM, a] = source.strides[a] * box.step[a] if piece.offset else 0
        axes[_TO, a] = work.tiles[box.tile].strides[box.fills[a]]
        is_one_run &= piece.count[a] == 1 or axes[_FROM, a] == axes[_TO, a] == run
        run *= piece.count[a]
    return is_one_run


@helper
def _decoded(piece: Any, source: Any, start: int, scratch: Scratch) -> tuple[int, int]:
    """Decode the piece's chunk unless it is still kept. Gives a status and the chunk's address."""
    kept, capacity = scratch.kept, scratch.decoded.shape[1]
    slot = 1 + (piece.chunk + source.number * 331) % (len(kept) - 1)
    spares = start_of(scratch.decoded)
    for each in (0, slot):
        if kept[each, 0] == source.number and kept[each, 1] == piece.offset:
            return 0, spares + (2 + each) * capacity
    slot = 0 if piece.bytes == source.chunk_bytes else slot
    result = spares + (2 + slot) * capacity
    codecs = source.codecs, source.num_codecs, piece.skipped
    libc.acquire(scratch.permits)
    outcome = call(
        source.decoder, (*codecs, start, piece.size, result, source.chunk_bytes, spares, capacity)
    )
    libc.release(scratch.permits)
    scratch.counts[DECODES] += 1
    kept[slot, 0], kept[slot, 1] = source.number, piece.offset if outcome == DECODED else 0
    return 0 if outcome == DECODED else outcome or NO_MEMORY, result


@helper
def _deliver(work: Work, count: int, should_stream: bool) -> None:
    scratch, at = work.scratch, 0
    pieces, order, axes = scratch.pieces, scratch.order, scratch.axes
    _sort(order, count)
    while at < count:
        first = pieces[order[at, 1]]
        source = record_at(work.sources[first.box], _SOURCE)
        stop, end, file_start, fault = at + 1, first.offset + first.size, source.memory, 0
        if first.offset and not source.memory:
            while stop < count:
                piece = pieces[order[stop, 1]]
                other = record_at(work.sources[piece.box], _SOURCE)
                is_near = first.offset <= piece.offset <= end + _GAP
                has_room = piece.offset + piece.size - first.offset <= len(scratch.fetched)
                if other.descriptor != source.descriptor or not is_near or not has_room:
                    break
                stop, end = stop + 1, max(end, piece.offset + piece.size)
            is_direct = stop == at + 1 and _set_strides(work, first, source)
            to = first.target if is_direct else start_of(scratch.fetched)
            slept = libc.times_slept(start_of(scratch.usage))
            fault = libc.read_fully(source.descriptor, to, end - first.offset, first.offset)
            scratch.counts[WAITS] += libc.times_slept(start_of(scratch.usage)) > slept
            scratch.counts[FETCHES] += 1
            file_start, at = to - first.offset, stop if is_direct and not fault else at
        for place in range(at, stop):
            piece = pieces[order[place, 1]]
            source = record_at(work.sources[piece.box], _SOURCE)
            status, start = fault, file_start + piece.offset if piece.offset else source.fill
            if piece.offset and source.num_codecs and not status:
                status, start = _decoded(piece, source, start, scratch)
                start += piece.first
            if status:
                work.status[piece.box], work.chunks[piece.box] = status, piece.chunk
                continue
            _set_strides(work, piece, source)
            to, size, how = piece.target, source.itemsize, work.conversions[piece.box]
            if how != 0:
                to_by, by = start_of(axes[_TO]), start_of(axes[_FROM])
                convert = record_at(how, CONVERSION).function
                call(convert, (how, to, to_by, start, by, start_of(piece.count)))
            else:
                copy_strided(to, axes[_TO], start, axes[_FROM], piece.count, size, should_stream)
        at = stop


@helper
def _repeat(box: Any, tile: Any, itemsize: int, axes: Array) -> None:
    """Replicate a box that is already in its tile, along the axes where it is broadcast or pads."""
    start = tile.address
    for a in range(RANK):
        start += (box.corner[a] - tile.corner[a]) * tile.strides[a]
        axes[_MOST, a] = box.repeats[a]
        axes[_FROM, a] = tile.strides[a] if box.repeats[a] == 1 else 0
    for a in range(RANK):
        axes[_MOST, box.fills[a]] *= box.count[a]
    for a in range(RANK):
        if box.repeats[a] > 1:
            # Copy the first layer to the others. Later axes then fill only that first layer.
            axes[_MOST, a] -= 1
            to = start + tile.strides[a]
            copy_strided(to, tile.strides, start, axes[_FROM], axes[_MOST], itemsize, False)
            axes[_MOST, a] = 1


@helper
def read_boxes(work: Work, first: int, stop: int, should_stream: bool) -> None:
    scratch, count, number, has_more = work.scratch, 0, first - 1, False
    while number < stop:
        if not has_more:
            number += 1
            if number < stop and work.sources[number] > 0 and not work.status[number]:
                source = record_at(work.sources[number], _SOURCE)
                has_more = _begin(work.reads[number], source, scratch.axes)
                work.status[number] = 0 if has_more else OUTSIDE
        if has_more:
            box, piece = work.reads[number], scratch.pieces[count]
            source, piece.box = record_at(work.sources[number], _SOURCE), number
            has_more = _next_piece(piece, box, source, work.tiles[box.tile], scratch.axes)
            fault = _fault_in(piece, source, scratch)
            if fault:
                work.status[number], work.chunks[number] = fault, piece.chunk
            else:
                scratch.order[count, 0] = source.descriptor << 44 | piece.offset
                scratch.order[count, 1] = count
                count += 1
        if count == len(scratch.pieces) or number == stop:
            _deliver(work, count, should_stream)
            count = 0
    for number in range(first, stop):
        box, is_broadcast = work.reads[number], False
        for a in range(RANK):
            is_broadcast |= box.repeats[a] > 1
        if is_broadcast and work.sources[number] > 0 and not work.status[number]:
            itemsize = record_at(work.sources[number], _SOURCE).itemsize
            if work.conversions[number]:
                itemsize = record_at(work.conversions[number], CONVERSION).itemsize
            _repeat(box, work.tiles[box.tile], itemsize, scratch.axes)


@kernel
def read_slice(work: Work, should_stream: bool) -> None:
    """`should_stream` bypasses the CPU caches, for tiles that this core will not use again."""
    read_boxes(work, 0, len(work.reads), should_stream)
    finish_streaming()
