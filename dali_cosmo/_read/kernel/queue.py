"""The read kernel's queue: the next chunk selections to read, sorted by file and offset.

In that order neighbours can be fetched in one call, and each chunk is decoded once.
"""

from typing import Any

from dali_cosmo._arrays import CACHE_LINE, MAX_NDIM
from dali_cosmo._jit.memory import Numbers, Record, memcpy, on_stack, prefetch
from dali_cosmo._jit.translate import helper
from dali_cosmo._os import libc
from dali_cosmo._read.codecs.chain import BAD_SIZE
from dali_cosmo._read.kernel.records import (
    MAX_SELECTIONS,
    ArrayDescriptor,
    ChunkSelection,
    Hyperslab,
    Patch,
    Scratch,
    Supply,
    Work,
)
from dali_cosmo._read.kernel.selections import (
    Walk,
    locate,
    max_span_in,
    new_walk,
    next_selection,
    start_walk,
)

OUTSIDE = -2  # the status of a hyperslab that does not lie inside its array

_OFFSET_BITS = 48  # of a sort key; the bits above them tell files apart
_FILE_MASK = 0x7FFF


class Progress(Record):
    """How far the hyperslabs have been queued. One may fill the queue several times."""

    hyperslab: int
    num_queued: int  # of that hyperslab's selections
    walk: Walk


def new_progress(first_hyperslab: Any) -> Progress:
    progress = Progress(on_stack(Progress.dtype.itemsize))
    progress.hyperslab = first_hyperslab
    progress.num_queued = 0
    progress.walk = new_walk()
    return progress


def queued(scratch: Scratch, place: Any) -> ChunkSelection:
    """The selection at this place in the sorted queue."""
    return scratch.selections[scratch.order[2 * place + 1]]


@helper
def fill_queue(work: Work, progress: Progress, stop: int) -> int:
    """Queue selections until there is no room, or hyperslab `stop` is reached. Returns how many."""
    scratch = work.scratch
    count = 0
    while progress.hyperslab < stop and count < MAX_SELECTIONS:
        index = progress.hyperslab
        hyperslab = work.hyperslabs[index]
        supply = work.supplies[index]
        if not progress.num_queued and not _start(work, progress, hyperslab, supply):
            progress.hyperslab += 1
            continue

        selection = scratch.selections[count]
        _take_selection(progress, selection, hyperslab, supply)
        selection.hyperslab = index
        array = supply.descriptor
        status = bounds_status(selection, array, scratch)
        if status:
            supply.status = status
            supply.failed_chunk = selection.chunk
            continue

        selection.target = _target_of(selection, hyperslab, array, work.patches[hyperslab.patch])
        if array.is_in_memory:
            _prefetch_ends(array.base_address + selection.offset, selection.size)
        scratch.order[2 * count] = _sort_key(selection, array)
        scratch.order[2 * count + 1] = count
        count += 1
    _sort_pairs(scratch.order, count)
    return count


@helper
def bounds_status(selection: ChunkSelection, array: ArrayDescriptor, scratch: Scratch) -> int:
    """A status, which is not 0 if a damaged file puts the selection where it cannot be read."""
    if selection.offset < 0 or selection.size > array.file_size:
        return libc.CUT_SHORT
    if selection.offset > array.file_size - selection.size:
        return libc.CUT_SHORT
    if array.num_decoders and selection.size > scratch.fetch_buffer_size:
        return BAD_SIZE
    return 0


@helper
def _start(work: Work, progress: Progress, hyperslab: Hyperslab, supply: Supply) -> Any:
    """Begin a hyperslab. False if it has nothing to read."""
    array = supply.descriptor
    if not array.at:
        return False
    max_span = max_span_in(array, is_fetched=not array.is_in_memory)
    if work.is_cache and array.num_decoders:
        max_span = 0
    is_inside = start_walk(progress.walk, hyperslab, array, max_span)
    if not is_inside:
        supply.status = OUTSIDE
    return is_inside


@helper
def _take_selection(
    progress: Progress, selection: ChunkSelection, hyperslab: Hyperslab, supply: Supply
) -> None:
    """Fill in the hyperslab's next selection. After its last one, go on to the next hyperslab."""
    num_queued = progress.num_queued
    if supply.selections.at:
        memcpy(selection.at, supply.selections[num_queued].at, ChunkSelection.dtype.itemsize)
        has_more = num_queued + 1 < supply.num_selections
    else:
        has_more = next_selection(progress.walk, selection, hyperslab, supply.descriptor)
        locate(selection, supply.descriptor)
    if has_more:
        progress.num_queued = num_queued + 1
    else:
        progress.num_queued = 0
        progress.hyperslab += 1


@helper
def _target_of(
    selection: ChunkSelection, hyperslab: Hyperslab, array: ArrayDescriptor, patch: Patch
) -> Any:
    """The address in the patch for the selection's first cell."""
    target = patch.address
    for axis in range(MAX_NDIM):
        target += (hyperslab.corner[axis] - patch.corner[axis]) * patch.strides[axis]
    for axis in range(array.first_axis, MAX_NDIM):
        target += selection.position[axis] * patch.strides[hyperslab.cutout_axis[axis]]
    return target


@helper
def _prefetch_ends(address: int, size: int) -> None:
    """Have the CPU look up a selection's pages while the other selections are queued."""
    for offset in (0, CACHE_LINE, 2 * CACHE_LINE, 3 * CACHE_LINE, size - 1):
        prefetch(address + offset)


@helper
def _sort_key(selection: ChunkSelection, array: ArrayDescriptor) -> Any:
    file = array.file_descriptor
    if file < 0:
        file = array.number
    offset = selection.offset
    if array.decode_part:  # such a chunk is best decoded from its start to its end
        offset += selection.size * selection.first_byte // array.chunk_bytes
    return ((file & _FILE_MASK) << _OFFSET_BITS) + offset


@helper
def _sort_pairs(pairs: Numbers, count: int) -> None:
    """Sort (key, value) pairs. Shell sort allocates nothing, and is fast on nearly sorted input."""
    gap = count // 3 + 1
    while True:
        for end in range(gap, count):
            key = pairs[2 * end]
            value = pairs[2 * end + 1]
            place = end
            while place >= gap and pairs[2 * (place - gap)] > key:
                pairs[2 * place] = pairs[2 * (place - gap)]
                pairs[2 * place + 1] = pairs[2 * (place - gap) + 1]
                place -= gap
            pairs[2 * place] = key
            pairs[2 * place + 1] = value
        if gap == 1:
            return
        gap = (gap + 1) // 3
