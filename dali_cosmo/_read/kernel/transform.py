"""For the read kernel: hands patches to an engine's kernel, with as little copying as it can."""

from dali_cosmo._arrays import RANK
from dali_cosmo._jit.memory import Numbers, call
from dali_cosmo._jit.translate import helper
from dali_cosmo._os import libc
from dali_cosmo._read.kernel.records import MAX_PIECES, ChannelView, ChunkSelection, Patch, Work


@helper
def place_bundle(work: Work, first: int) -> int:
    """Put the patches of the bundle that begins with this box in the buffer, and give its end."""
    address, stop = work.buffer, first
    while stop < work.count:
        number = work.hyperslabs[stop].patch
        patch, stride = work.patches[number], work.itemsize
        if stop > first and patch.begins_chunk_group:
            break
        for a in range(RANK - 1, -1, -1):
            patch.strides[a], stride = stride, stride * patch.shape[a]
        patch.address, address = address, address + patch.bytes
        patch.channel_views, patch.is_transformed = ChannelView(0), False
        while stop < work.count and work.hyperslabs[stop].patch == number:
            stop += 1
    return stop


@helper
def leave_as_layer(work: Work, piece: ChunkSelection, start: int, strides: Numbers) -> bool:
    """Spare a piece its copy, if it has all of its patch's cells, for some of the channels.

    Bytes that were fetched or decoded will not last, so they must be the whole patch.
    """
    hyperslab, holder, scratch = (
        work.hyperslabs[piece.hyperslab],
        work.supplies[piece.hyperslab].holder,
        work.scratch,
    )
    patch, c, channels = work.patches[hyperslab.patch], work.channel_axis, 1
    for a in range(holder.first_axis, RANK):
        channels *= piece.count[a] if hyperslab.fills[a] == c else 1
    will_last, has_room = holder.memory and not holder.num_decoders, scratch.num_layers < MAX_PIECES
    has_all_cells = piece.bytes * patch.shape[c] == patch.bytes * channels
    if not (has_all_cells and has_room and (will_last or piece.bytes == patch.bytes)):
        return False
    layer, scratch.num_layers = scratch.channel_views[scratch.num_layers], scratch.num_layers + 1
    layer.first = (
        (piece.target - patch.address) // patch.strides[c] if piece.target > patch.address else 0
    )
    layer.channels, layer.address, layer.following = channels, start, patch.channel_views.at
    for a in range(RANK):
        layer.strides[a] = 0
    for a in range(holder.first_axis, RANK):
        layer.strides[hyperslab.fills[a]] += strides[a] if piece.count[a] > 1 else 0
    patch.channel_views = layer
    if not will_last:
        patch.is_transformed = True
        finish(work, patch, False)
    return True


@helper
def finish_bundle(work: Work, first: int, stop: int) -> None:
    for number in range(work.hyperslabs[first].patch, work.hyperslabs[stop - 1].patch + 1):
        if not work.patches[number].is_transformed:
            finish(work, work.patches[number], True)
    work.scratch.num_layers = 0


def finish(work: Work, patch: Patch, layers_last: bool) -> None:
    libc.acquire(work.scratch.permits)
    call(work.finish, work.job, patch, layers_last)  # the fused engine's is `finish_patch`
    libc.release(work.scratch.permits)
