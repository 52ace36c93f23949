"""The read kernel: copies a slice's boxes into their patches, and has each patch finished.

The pieces of a bundle are sorted by file and offset, so that neighbours are fetched in one call and
each chunk is decoded once.
"""

from typing import Any

from dali_cosmo._arrays import CACHE_LINE, RANK
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, call, fence_streams, on_stack, prefetch
from dali_cosmo._jit.translate import helper
from dali_cosmo._os import libc
from dali_cosmo._os.mapped_files import keep_catching_bus_errors
from dali_cosmo._read.codecs.chain import decode_chunk
from dali_cosmo._read.kernel.records import (
    MAX_PIECES,
    ArrayDescriptor,
    ChunkSelection,
    Hyperslab,
    Patch,
    Scratch,
    Work,
)
from dali_cosmo._read.kernel.selections import (
    begin,
    fault_in,
    new_walk,
    next_piece,
    sort_pieces,
    sorted_piece,
)
from dali_cosmo._read.kernel.transform import finish, finish_bundle, leave_as_layer, place_bundle
from dali_cosmo._storage.fetch import GAP

OUTSIDE = -2
_SHORT_PIECE = 2**14  # bytes; in a longer one, the CPU's own prefetcher does better than ours


@Kernel
def read_slice(work: Work) -> Any:
    """True if the page cache lacked some of the bytes."""
    keep_catching_bus_errors()
    use_before, first = libc.storage_use(), 0
    if work.asks_ahead:
        _ask_ahead(work)
    while first < work.count:
        stop = place_bundle(work, first) if work.finish else work.count
        _read_boxes(work, first, stop)
        if work.finish:
            finish_bundle(work, first, stop)
        first = stop
    if work.finish:
        finish(work, Patch(0), False)
    fence_streams()
    return libc.storage_use() > use_before


@helper
def _ask_ahead(work: Work) -> None:
    """Page faults fetch little at a time, so tell the system of all that the slice will need."""
    walk, piece = new_walk(), work.scratch.pieces
    start = end = 0
    for number in range(work.count):
        hyperslab, holder = work.hyperslabs[number], work.supplies[number].holder
        is_mapped = holder.at and holder.is_mapped
        has_more = begin(walk, hyperslab, holder, True) if is_mapped else False
        while has_more:
            has_more = next_piece(walk, piece, hyperslab, holder, work.patches[hyperslab.patch])
            if not piece.offset or fault_in(piece, holder, work.scratch):
                continue
            address = holder.memory + piece.offset
            if not start <= address <= end + GAP:
                libc.ask_to_read_ahead(start, end - start)
                start = end = address
            end = max(end, address + piece.size)
    libc.ask_to_read_ahead(start, end - start)


@helper
def _read_boxes(work: Work, first: int, stop: int) -> None:
    scratch, walk, count, number, has_more = work.scratch, new_walk(), 0, first - 1, False
    while number < stop:
        number += not has_more
        hyperslab, supply = work.hyperslabs[number], work.supplies[number]
        if not has_more and number < stop and supply.holder.at:
            has_more = begin(walk, hyperslab, supply.holder, not supply.holder.memory)
            supply.status = 0 if has_more else OUTSIDE
        if has_more:
            piece, holder = scratch.pieces[count], supply.holder
            has_more = next_piece(walk, piece, hyperslab, holder, work.patches[hyperslab.patch])
            piece.hyperslab, fault = number, fault_in(piece, holder, scratch)
            if fault:
                supply.status, supply.chunk = fault, piece.chunk
            else:
                _prefetch_ends(piece, holder)
                file = holder.descriptor if holder.descriptor >= 0 else holder.number
                # Within a chunk that is decoded in blocks, go from its start to its end.
                inside = (
                    piece.size * piece.first // holder.chunk_bytes if holder.is_in_blocks else 0
                )
                scratch.order[2 * count] = ((file & 0x7FFF) << 48) + piece.offset + inside
                scratch.order[2 * count + 1] = count
                count += 1
        if count == MAX_PIECES or number == stop:
            sort_pieces(scratch.order, count)
            _deliver(work, count)
            count = 0
    for number in range(first, stop):
        _repeat(work, work.hyperslabs[number], number)


@helper
def _prefetch_ends(piece: ChunkSelection, holder: ArrayDescriptor) -> None:
    """So that its pages are looked up while the other pieces are listed."""
    if holder.memory:
        for at in (0, CACHE_LINE, 2 * CACHE_LINE, 3 * CACHE_LINE, piece.size - 1):
            prefetch(holder.memory + piece.offset + at)


@helper
def _deliver(work: Work, count: int) -> None:
    scratch, at = work.scratch, 0
    while at < count:
        first = sorted_piece(scratch, at)
        holder = work.supplies[first.hyperslab].holder
        stop, file_start, fault = at + 1, holder.memory, 0
        if first.offset and not holder.memory:
            stop, end = _neighbours(work, at, count)
            is_direct = stop == at + 1 and _is_one_run(work, first, holder)
            to = first.target if is_direct else scratch.fetched
            fault = _fetch(scratch, holder, to, end - first.offset, first.offset)
            file_start, at = to - first.offset, stop if is_direct and not fault else at
        for place in range(at, stop):
            piece = sorted_piece(scratch, place)
            status = fault or _put(
                work, piece, sorted_piece(scratch, min(place + 1, count - 1)), file_start
            )
            if status:
                work.supplies[piece.hyperslab].status = status
                work.supplies[piece.hyperslab].chunk = piece.chunk
        at = stop


@helper
def _neighbours(work: Work, at: int, count: int) -> tuple[int, int]:
    """Where the pieces end that one call can fetch with this one: in the order, and in the file."""
    scratch, first = work.scratch, sorted_piece(work.scratch, at)
    holder, stop, end = work.supplies[first.hyperslab].holder, at + 1, first.offset + first.size
    while stop < count:
        piece = sorted_piece(scratch, stop)
        other = work.supplies[piece.hyperslab].holder
        is_same_file = other.descriptor == holder.descriptor and other.shift == holder.shift
        is_near = first.offset <= piece.offset <= end + GAP
        has_room = piece.offset + piece.size - first.offset <= scratch.fetched_bytes
        if not (is_same_file and is_near and has_room):
            break
        stop, end = stop + 1, max(end, piece.offset + piece.size)
    return stop, end


@helper
def _is_one_run(work: Work, piece: ChunkSelection, holder: ArrayDescriptor) -> Any:
    """Whether the piece is contiguous both in its file and in its patch."""
    hyperslab = work.hyperslabs[piece.hyperslab]
    run, is_one = (
        holder.itemsize,
        not (holder.num_decoders or work.supplies[piece.hyperslab].conversion.at),
    )
    for a in range(RANK - 1, -1, -1):
        to_stride = work.patches[hyperslab.patch].strides[hyperslab.fills[a]]
        is_one &= piece.count[a] == 1 or holder.strides[a] * hyperslab.step[a] == to_stride == run
        run *= piece.count[a]
    return is_one


@helper
def _fetch(scratch: Scratch, holder: ArrayDescriptor, to: int, size: int, offset: int) -> Any:
    slept = libc.times_slept()
    fault = libc.read_fully(holder.descriptor, to, size, offset - holder.shift)
    scratch.waits += libc.times_slept() > slept
    scratch.fetches += 1
    return fault


@helper
def _put(work: Work, piece: ChunkSelection, following: ChunkSelection, file_start: int) -> int:
    """Decode the piece if need be, and copy it to its patch or finish it. Gives a status."""
    hyperslab, supply = work.hyperslabs[piece.hyperslab], work.supplies[piece.hyperslab]
    holder, patch, conversion = supply.holder, work.patches[hyperslab.patch], supply.conversion
    start = file_start + piece.offset if piece.offset else holder.fill
    if piece.offset and holder.num_decoders:
        if holder.is_in_blocks and not piece.skipped and piece.bytes < holder.chunk_bytes:
            status, chunk = _decoded_in_part(piece, holder, start, work.scratch)
        else:
            status, chunk = _decoded(piece, holder, start, work.scratch)
        if status:
            return status
        start = chunk + piece.first
    strides, to_strides = Numbers(on_stack(8 * RANK)), Numbers(on_stack(8 * RANK))
    for a in range(RANK):
        strides[a] = holder.strides[a] * hyperslab.step[a] if piece.offset else 0
        to_strides[a] = patch.strides[hyperslab.fills[a]]
    copied = piece.target, to_strides, start, strides, piece.count
    if conversion.at:
        call(conversion.function, *copied, conversion)
    elif not (work.finish and piece.offset and leave_as_layer(work, piece, start, strides)):
        is_short = holder.memory and not holder.num_decoders and piece.size <= _SHORT_PIECE
        ahead = following.offset - piece.offset if is_short else 0
        call(work.scratch.copy_strided, *copied, holder.itemsize, work.should_stream, ahead)
    return 0


@helper
def _decoded(
    piece: ChunkSelection, holder: ArrayDescriptor, start: int, scratch: Scratch
) -> tuple[int, int]:
    """Decode the piece's chunk unless it is still kept. Gives a status and the chunk's address."""
    kept, spares, capacity = scratch.kept, scratch.decoded, scratch.capacity
    slot = 1 + (piece.chunk + holder.number * 331) % (scratch.num_kept - 1)
    for each in (0, slot):
        if kept[2 * each] == holder.number and kept[2 * each + 1] == piece.chunk + 1:
            return 0, spares + (2 + each) * capacity
    slot = 0 if piece.bytes == holder.chunk_bytes else slot
    result, decoders = (
        spares + (2 + slot) * capacity,
        (holder.decoders, holder.num_decoders, piece.skipped),
    )
    libc.acquire(scratch.permits)
    status = decode_chunk(
        *decoders, start, piece.size, result, holder.chunk_bytes, spares, capacity
    )
    libc.release(scratch.permits)
    scratch.decodes += 1
    kept[2 * slot], kept[2 * slot + 1] = holder.number, 0 if status else piece.chunk + 1
    return status, result


@helper
def _decoded_in_part(
    piece: ChunkSelection, holder: ArrayDescriptor, start: int, scratch: Scratch
) -> tuple[int, int]:
    """Gives a status, and where the chunk would begin if all of it were decoded."""
    window = scratch.window
    if window.array != holder.number or window.chunk != piece.chunk:
        window.array, window.chunk, window.start, window.stop = holder.number, piece.chunk, 0, 0
    libc.acquire(scratch.permits)
    chunk = holder.decoders, start, piece.size, holder.chunk_bytes
    status = call(holder.is_in_blocks, window, *chunk, piece.first, piece.first + piece.span)
    libc.release(scratch.permits)
    return status, window.bytes - window.start


@helper
def _repeat(work: Work, hyperslab: Hyperslab, number: int) -> None:
    """Replicate a box that is in its patch, along the axes on which it is broadcast or pads."""
    supply, patch, is_repeated = work.supplies[number], work.patches[hyperslab.patch], False
    for a in range(RANK):
        is_repeated |= hyperslab.repeats[a] > 1
    if not is_repeated or not supply.holder.at or supply.status:
        return
    itemsize = supply.conversion.itemsize if supply.conversion.at else supply.holder.itemsize
    start, shape, strides = patch.address, Numbers(on_stack(8 * RANK)), Numbers(on_stack(8 * RANK))
    for a in range(RANK):
        start += (hyperslab.corner[a] - patch.corner[a]) * patch.strides[a]
        shape[a], strides[a] = (
            hyperslab.repeats[a],
            patch.strides[a] if hyperslab.repeats[a] == 1 else 0,
        )
    for a in range(RANK):
        shape[hyperslab.fills[a]] *= hyperslab.count[a]
    for a in range(RANK):
        if hyperslab.repeats[a] > 1:
            # Copy the first layer to the others. Later axes then fill only that first layer.
            shape[a] -= 1
            to = start + patch.strides[a]
            call(
                work.scratch.copy_strided,
                to,
                patch.strides,
                start,
                strides,
                shape,
                itemsize,
                False,
                0,
            )
            shape[a] = 1
