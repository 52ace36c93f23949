"""For the read kernel: hands patches to an engine's kernel, with as little copying as it can.

The engine gets each patch while it is still in the CPU's cache, which saves a pass through memory.
"""

from dali_cosmo._arrays import MAX_NDIM
from dali_cosmo._jit.memory import Numbers, call
from dali_cosmo._jit.translate import helper
from dali_cosmo._os import libc
from dali_cosmo._read.kernel.records import MAX_SELECTIONS, ChannelView, ChunkSelection, Patch, Work


@helper
def place_chunk_group(work: Work, first: int) -> int:
    """Lay out in the buffer the patches of the chunk group that hyperslab `first` begins.

    Returns the index of the first hyperslab after the group.
    """
    address = work.buffer
    index = first
    while index < work.count:
        patch_number = work.hyperslabs[index].patch
        patch = work.patches[patch_number]
        if index > first and patch.begins_chunk_group:
            break
        stride = work.itemsize
        for axis in range(MAX_NDIM - 1, -1, -1):
            patch.strides[axis] = stride
            stride *= patch.shape[axis]
        patch.address = address
        patch.channel_views = ChannelView(0)
        patch.is_transformed = False
        address += patch.bytes
        while index < work.count and work.hyperslabs[index].patch == patch_number:
            index += 1
    return index


@helper
def use_in_place(work: Work, selection: ChunkSelection, source: int, strides: Numbers) -> bool:
    """Make the selection a channel view of its patch, to spare its copy. False if it cannot be.

    It must have all the patch's cells, for some of the channels. Bytes that were fetched or decoded
    are soon overwritten, so they must be the whole patch, which is then transformed at once.
    """
    scratch = work.scratch
    hyperslab = work.hyperslabs[selection.hyperslab]
    array = work.supplies[selection.hyperslab].descriptor
    patch = work.patches[hyperslab.patch]

    channels = 1
    for axis in range(array.first_axis, MAX_NDIM):
        if hyperslab.cutout_axis[axis] == work.channel_axis:
            channels *= selection.count[axis]
    has_all_cells = selection.bytes * patch.shape[work.channel_axis] == patch.bytes * channels
    will_last = array.is_in_memory and not array.num_decoders
    is_whole_patch = selection.bytes == patch.bytes
    has_room = scratch.num_channel_views < MAX_SELECTIONS
    if not (has_all_cells and has_room and (will_last or is_whole_patch)):
        return False

    view = scratch.channel_views[scratch.num_channel_views]
    scratch.num_channel_views += 1
    view.first = 0
    if selection.target > patch.address:
        view.first = (selection.target - patch.address) // patch.strides[work.channel_axis]
    view.channels = channels
    view.address = source
    for axis in range(MAX_NDIM):
        view.strides[axis] = 0
    for axis in range(array.first_axis, MAX_NDIM):
        if selection.count[axis] > 1:
            view.strides[hyperslab.cutout_axis[axis]] += strides[axis]
    view.following = patch.channel_views.at
    patch.channel_views = view

    if not will_last:
        patch.is_transformed = True
        call_engine(work, patch, views_will_last=False)
    return True


@helper
def transform_chunk_group(work: Work, first: int, stop: int) -> None:
    """Give the engine those patches of the hyperslabs `first` to `stop` that it has not had."""
    for patch_number in range(work.hyperslabs[first].patch, work.hyperslabs[stop - 1].patch + 1):
        patch = work.patches[patch_number]
        if not patch.is_transformed:
            call_engine(work, patch, views_will_last=True)
    work.scratch.num_channel_views = 0


def call_engine(work: Work, patch: Patch, views_will_last: bool) -> None:
    """Call `Destination.transform`. The fused engine's is `transform_patch`, in its `kernel.py`."""
    libc.acquire(work.scratch.core_permits)
    call(work.transform, work.job, patch, views_will_last)
    libc.release(work.scratch.core_permits)
