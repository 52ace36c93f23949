"""For the read kernel: splits a box into *pieces*, each of which lies in one chunk."""

from typing import Any

from dali_cosmo._arrays import RANK
from dali_cosmo._jit.memory import Numbers, Record, on_stack
from dali_cosmo._jit.translate import helper
from dali_cosmo._os import libc
from dali_cosmo._read.codecs.chain import BAD_SIZE
from dali_cosmo._read.kernel.records import (
    MAX_FETCH,
    ArrayDescriptor,
    ChunkSelection,
    Hyperslab,
    Patch,
    PerAxis,
    Scratch,
)
from dali_cosmo._storage.fetch import GAP


class Walk(Record):
    """How far a box has been split."""

    done: PerAxis
    most: PerAxis  # the size of the largest piece


def new_walk() -> Walk:
    return Walk(on_stack(Walk.dtype.itemsize))


@helper
def begin(walk: Walk, hyperslab: Hyperslab, holder: ArrayDescriptor, is_fetched: Any) -> bool:
    """False if the box is outside its array. Pieces fetched or decoded alone hold no wide gap."""
    span, may_grow = holder.itemsize, True
    for a in range(RANK - 1, -1, -1):
        most, last = (
            hyperslab.count[a],
            hyperslab.start[a] + (hyperslab.count[a] - 1) * hyperslab.step[a],
        )
        if hyperslab.start[a] < 0 or most < 1 or hyperslab.step[a] < 1 or last >= holder.shape[a]:
            return False
        if (holder.is_in_blocks or (is_fetched and not holder.num_decoders)) and most > 1:
            stride = holder.strides[a] * hyperslab.step[a]
            in_chunk = min(most, (holder.chunk[a] - 1) // hyperslab.step[a] + 1)
            is_near = may_grow and stride - span <= GAP
            most = min(in_chunk, (MAX_FETCH - span) // stride + 1) if is_near else 1
            span, may_grow = span + (most - 1) * stride, may_grow and most == in_chunk
        walk.done[a], walk.most[a] = 0, most
    return True


@helper
def next_piece(
    walk: Walk, piece: ChunkSelection, hyperslab: Hyperslab, holder: ArrayDescriptor, patch: Patch
) -> bool:
    """Fill in `piece`. True if more follow."""
    chunk, first, span, size, target = 0, 0, holder.itemsize, holder.itemsize, patch.address
    for a in range(RANK):
        target += (hyperslab.corner[a] - patch.corner[a]) * patch.strides[a]
        piece.count[a] = 1
    for a in range(holder.first_axis, RANK):
        step, cells, done = hyperslab.step[a], holder.chunk[a], walk.done[a]
        cell, count = hyperslab.start[a] + done * step, min(hyperslab.count[a] - done, walk.most[a])
        if cell + (count - 1) * step >= cells:  # dividing is slow, and one chunk needs none
            number, cell = divmod(cell, cells)
            count = min(count, cells - cell if step == 1 else (cells - 1 - cell) // step + 1)
            chunk += number * holder.grid[a]
        first += cell * holder.strides[a]
        span += (count - 1) * step * holder.strides[a]
        size *= count
        target += done * patch.strides[hyperslab.fills[a]]
        piece.count[a] = count
    row = (_place_of(chunk, holder) if holder.listed.at else chunk) * holder.table_width
    offset = holder.table[row]
    piece.chunk, piece.target, piece.bytes = chunk, target, size
    piece.first, piece.span = first, span
    if not offset:
        piece.offset = piece.size = 0
    elif holder.num_decoders:
        size_and_mask = holder.table[row + 1]
        piece.offset, piece.size = offset, size_and_mask & 0xFFFFFFFF
        piece.skipped = size_and_mask >> 32
    else:
        piece.offset, piece.size = offset + first if offset > 0 else -1, span
    for a in range(RANK - 1, -1, -1):
        walk.done[a] += piece.count[a]
        if walk.done[a] < hyperslab.count[a]:
            return True
        walk.done[a] = 0
    return False


@helper
def _place_of(chunk: int, holder: ArrayDescriptor) -> int:
    start, stop = 0, holder.num_listed
    while stop - start > 1:
        middle = (start + stop) >> 1
        if holder.listed[middle] <= chunk:
            start = middle
        else:
            stop = middle
    return start


@helper
def fault_in(piece: ChunkSelection, holder: ArrayDescriptor, scratch: Scratch) -> int:
    if piece.offset < 0 or piece.size > holder.size or piece.offset > holder.size - piece.size:
        return libc.CUT_SHORT
    return BAD_SIZE if holder.num_decoders and piece.size > scratch.fetched_bytes else 0


@helper
def sort_pieces(order: Numbers, count: int) -> None:
    """Shell sort, of pairs: it allocates nothing, and is fast on input that is nearly sorted."""
    gap = count // 3 + 1
    while gap:
        for end in range(gap, count):
            key, number, at = order[2 * end], order[2 * end + 1], end
            while at >= gap and order[2 * (at - gap)] > key:
                order[2 * at], order[2 * at + 1] = order[2 * (at - gap)], order[2 * (at - gap) + 1]
                at -= gap
            order[2 * at], order[2 * at + 1] = key, number
        gap = 0 if gap == 1 else (gap + 1) // 3 or 1


def sorted_piece(scratch: Scratch, place: Any) -> ChunkSelection:
    return scratch.pieces[scratch.order[2 * place + 1]]
