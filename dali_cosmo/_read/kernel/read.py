"""The read kernel: reads a task's hyperslabs into their patches.

With a transform it takes one chunk group (see `planning/patches.py`) at a time, and otherwise the
whole task, through these steps:

    queue.py      split the hyperslabs into chunk selections, and sort those by file and offset
    this file     fetch neighbouring selections with one `pread`, unless they are in memory
    decode.py     decode each chunk, once
    this file     copy each selection to its patch, and repeat cells to broadcast or pad
    transform.py  call the engine's kernel on each patch

In kernels, `array` is an `ArrayDescriptor`, and a record's `.at` is its address, or 0 for none.
"""

from typing import Any

from dali_cosmo._arrays import MAX_NDIM
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, call, fence_streams, on_stack
from dali_cosmo._jit.translate import helper
from dali_cosmo._os import libc
from dali_cosmo._os.mapped_files import keep_catching_bus_errors
from dali_cosmo._read.kernel.decode import can_decode_in_place, decode, decode_to
from dali_cosmo._read.kernel.queue import bounds_status, fill_queue, new_progress, queued
from dali_cosmo._read.kernel.records import (
    NO_CHANNEL_VIEWS,
    ArrayDescriptor,
    ChunkSelection,
    Patch,
    Scratch,
    Work,
)
from dali_cosmo._read.kernel.selections import (
    locate,
    max_span_in,
    new_walk,
    next_selection,
    start_walk,
)
from dali_cosmo._read.kernel.transform import (
    call_engine,
    place_chunk_group,
    transform_chunk_group,
    use_in_place,
)
from dali_cosmo._storage.fetch import GAP

_SHORT_SELECTION = 2**14  # bytes; in a longer one, the CPU's own prefetcher does better than ours


@Kernel
def read_hyperslabs(work: Work) -> Any:
    """Read all hyperslabs of `work`, and note each failure in its hyperslab's `Supply`.

    Returns whether the page cache lacked some of the bytes.
    """
    keep_catching_bus_errors()  # which a failed read from a mapped file raises
    storage_use_before = libc.count_storage_reads()
    if work.should_read_ahead:
        _ask_to_read_ahead(work)

    first = 0
    while first < work.count:
        stop = work.count
        if work.transform:
            stop = place_chunk_group(work, first)
        progress = new_progress(first)
        while progress.hyperslab < stop:
            _read_queue(work, fill_queue(work, progress, stop))
        for index in range(first, stop):
            _repeat_cells(work, index)
        if work.transform:
            transform_chunk_group(work, first, stop)
        first = stop

    if work.transform:
        call_engine(work, Patch(0), views_will_last=False)  # a null patch ends the task
    fence_streams()
    return libc.count_storage_reads() > storage_use_before


@helper
def _ask_to_read_ahead(work: Work) -> None:
    """Tell the system of all the mapped bytes that are needed, since a page fault fetches few."""
    walk = new_walk()
    selection = work.scratch.selections[0]  # the queue is still empty, so this is free to use
    start = 0
    end = 0
    for index in range(work.count):
        hyperslab = work.hyperslabs[index]
        array = work.supplies[index].descriptor
        has_more = False
        if array.at and array.is_mapped:
            # The system fetches all of a span, so split them at wide gaps as for `pread`.
            max_span = max_span_in(array, is_fetched=True)
            has_more = start_walk(walk, hyperslab, array, max_span)
        while has_more:
            has_more = next_selection(walk, selection, hyperslab, array)
            locate(selection, array)
            if not selection.is_written or bounds_status(selection, array, work.scratch):
                continue
            address = array.base_address + selection.offset
            if not start <= address <= end + GAP:
                libc.ask_to_read_ahead(start, end - start)
                start = address
                end = address
            end = max(end, address + selection.size)
    libc.ask_to_read_ahead(start, end - start)


@helper
def _read_queue(work: Work, count: int) -> None:
    """Fetch the queued selections, and bring each to its patch."""
    scratch = work.scratch
    place = 0
    while place < count:
        leader = queued(scratch, place)
        array = work.supplies[leader.hyperslab].descriptor
        stop = place + 1
        base_address = array.base_address
        fetch_status = 0
        if leader.is_written and not array.is_in_memory:
            stop, end_offset = _find_neighbours(work, place, count)
            goes_straight_to_patch = False
            if stop == place + 1 and not array.num_decoders:
                goes_straight_to_patch = _is_one_run(work, leader, array)
            buffer = scratch.fetch_buffer
            if goes_straight_to_patch:
                buffer = leader.target
            fetch_status = _pread(scratch, array, buffer, leader.offset, end_offset)
            base_address = buffer - leader.offset
            if goes_straight_to_patch and not fetch_status:
                place = stop  # nothing is left to deliver

        while place < stop:
            selection = queued(scratch, place)
            following = queued(scratch, min(place + 1, count - 1))
            status = fetch_status
            if not status:
                status = _deliver(work, selection, following, base_address)
            if status:
                work.supplies[selection.hyperslab].status = status
                work.supplies[selection.hyperslab].failed_chunk = selection.chunk
            place += 1


@helper
def _find_neighbours(work: Work, place: int, count: int) -> tuple[int, int]:
    """Find the selections that one call can fetch together with the one at `place`.

    Returns where they end: in the queue, and in the file.
    """
    scratch = work.scratch
    leader = queued(scratch, place)
    file_descriptor = work.supplies[leader.hyperslab].descriptor.file_descriptor
    stop = place + 1
    end_offset = leader.offset + leader.size
    while stop < count:
        other = queued(scratch, stop)
        other_end = other.offset + other.size
        is_same_file = work.supplies[other.hyperslab].descriptor.file_descriptor == file_descriptor
        is_near = leader.offset <= other.offset <= end_offset + GAP
        fits_buffer = other_end - leader.offset <= scratch.fetch_buffer_size
        if not (is_same_file and is_near and fits_buffer):
            break
        stop += 1
        end_offset = max(end_offset, other_end)
    return stop, end_offset


@helper
def _is_one_run(work: Work, selection: ChunkSelection, array: ArrayDescriptor) -> Any:
    """Whether the selection is the same contiguous bytes in its decoded chunk as in its patch."""
    hyperslab = work.hyperslabs[selection.hyperslab]
    patch = work.patches[hyperslab.patch]
    is_one_run = not work.supplies[selection.hyperslab].conversion.at
    run_bytes = array.itemsize
    for axis in range(MAX_NDIM - 1, -1, -1):
        file_stride = array.strides[axis] * hyperslab.step[axis]
        patch_stride = patch.strides[hyperslab.cutout_axis[axis]]
        is_one_run &= selection.count[axis] == 1 or file_stride == patch_stride == run_bytes
        run_bytes *= selection.count[axis]
    return is_one_run


@helper
def _is_whole_chunk_of_patch(work: Work, selection: ChunkSelection, array: ArrayDescriptor) -> Any:
    """Whether the chunk can be decoded straight into its patch, as when a cache is filled."""
    if work.transform or work.should_stream or selection.bytes != array.chunk_bytes:
        return False
    if not can_decode_in_place(array):
        return False
    return _is_one_run(work, selection, array)


@helper
def _pread(scratch: Scratch, array: ArrayDescriptor, buffer: int, start: int, end: int) -> Any:
    """Read a range of the array's file, and count the call. Returns a status."""
    sleeps_before = libc.count_sleeps()
    status = libc.read_fully(array.file_descriptor, buffer, end - start, start)
    if libc.count_sleeps() > sleeps_before:
        scratch.waits += 1
    scratch.preads += 1
    if array.is_in_storage:
        scratch.bytes_fetched += end - start
    return status


@helper
def _deliver(
    work: Work, selection: ChunkSelection, following: ChunkSelection, base_address: int
) -> Any:
    """Decode a selection if need be, and copy or convert it into its patch. Returns a status."""
    hyperslab = work.hyperslabs[selection.hyperslab]
    supply = work.supplies[selection.hyperslab]
    array = supply.descriptor
    patch = work.patches[hyperslab.patch]

    source = array.fill_value
    if selection.is_written:
        source = base_address + selection.offset
        if array.is_in_storage and array.is_in_memory and not array.num_decoders:
            work.scratch.bytes_fetched += selection.bytes
    if selection.is_written and array.num_decoders:
        if _is_whole_chunk_of_patch(work, selection, array):
            return decode_to(
                selection.target, array.chunk_bytes, selection, array, source, work.scratch
            )
        status, chunk_address = decode(selection, array, source, work.scratch)
        if status:
            return status
        source = chunk_address + selection.first_byte

    source_strides = Numbers(on_stack(8 * MAX_NDIM))
    target_strides = Numbers(on_stack(8 * MAX_NDIM))
    for axis in range(MAX_NDIM):
        source_strides[axis] = 0  # which repeats the fill value
        if selection.is_written:
            source_strides[axis] = array.strides[axis] * hyperslab.step[axis]
        target_strides[axis] = patch.strides[hyperslab.cutout_axis[axis]]
    geometry = (selection.target, target_strides, source, source_strides, selection.count)

    if supply.conversion.at:
        call(supply.conversion.function, *geometry, supply.conversion)
        return 0
    may_skip_copy = work.channel_axis != NO_CHANNEL_VIEWS and selection.is_written
    if may_skip_copy and use_in_place(work, selection, source, source_strides):
        return 0
    bytes_to_following = 0  # where the copy should prefetch
    if array.is_in_memory and not array.num_decoders and selection.size <= _SHORT_SELECTION:
        bytes_to_following = following.offset - selection.offset
    call(  # the kernel in `copy.py`
        work.scratch.copy_strided, *geometry, array.itemsize, work.should_stream, bytes_to_following
    )
    return 0


@helper
def _repeat_cells(work: Work, index: int) -> None:
    """Replicate a hyperslab within its patch, along the axes on which it is broadcast or pads."""
    hyperslab = work.hyperslabs[index]
    supply = work.supplies[index]
    patch = work.patches[hyperslab.patch]
    is_repeated = False
    for axis in range(MAX_NDIM):
        is_repeated |= hyperslab.repeats[axis] > 1
    if not is_repeated or not supply.descriptor.at or supply.status:
        return

    itemsize = supply.descriptor.itemsize
    if supply.conversion.at:
        itemsize = supply.conversion.itemsize
    source = patch.address
    source_strides = Numbers(on_stack(8 * MAX_NDIM))
    shape = Numbers(on_stack(8 * MAX_NDIM))  # with the repeats, on the cutout's axes
    for axis in range(MAX_NDIM):
        source += (hyperslab.corner[axis] - patch.corner[axis]) * patch.strides[axis]
        shape[axis] = hyperslab.repeats[axis]
        source_strides[axis] = patch.strides[axis]
        if hyperslab.repeats[axis] > 1:
            source_strides[axis] = 0
    for axis in range(MAX_NDIM):
        shape[hyperslab.cutout_axis[axis]] *= hyperslab.count[axis]

    should_stream = False
    bytes_ahead = 0
    for axis in range(MAX_NDIM):
        if hyperslab.repeats[axis] > 1:
            # Fill all planes of this axis but the first, which is left to the later axes.
            shape[axis] -= 1
            target = source + patch.strides[axis]
            geometry = (target, patch.strides, source, source_strides, shape)
            call(work.scratch.copy_strided, *geometry, itemsize, should_stream, bytes_ahead)
            shape[axis] = 1
