"""For the read kernel: hands patches to an engine's kernel, with as little copying as it can."""

from dali_cosmo._arrays import RANK
from dali_cosmo._native import libc
from dali_cosmo._native.memory import Numbers, call
from dali_cosmo._native.translate import helper
from dali_cosmo._read.records import MAX_PIECES, Layer, Patch, Piece, Work


@helper
def place_bundle(work: Work, first: int) -> int:
    """Put the patches of the bundle that begins with this box in the buffer, and give its end."""
    address, stop = work.buffer, first
    while stop < work.count:
        number = work.boxes[stop].patch
        patch, stride = work.patches[number], work.itemsize
        if stop > first and patch.begins_bundle:
            break
        for a in range(RANK - 1, -1, -1):
            patch.strides[a], stride = stride, stride * patch.shape[a]
        patch.address, address = address, address + patch.bytes
        patch.layers, patch.is_finished = Layer(0), False
        while stop < work.count and work.boxes[stop].patch == number:
            stop += 1
    return stop


@helper
def leave_as_layer(work: Work, piece: Piece, start: int, strides: Numbers) -> bool:
    """Spare a piece its copy, if it has all of its patch's cells, for some of the channels.

    Bytes that were fetched or decoded will not last, so they must be the whole patch.
    """
    box, holder, scratch = work.boxes[piece.box], work.supplies[piece.box].holder, work.scratch
    patch, c, channels = work.patches[box.patch], work.channel_axis, 1
    for a in range(holder.first_axis, RANK):
        channels *= piece.count[a] if box.fills[a] == c else 1
    will_last, has_room = holder.memory and not holder.num_decoders, scratch.num_layers < MAX_PIECES
    has_all_cells = piece.bytes * patch.shape[c] == patch.bytes * channels
    if not (has_all_cells and has_room and (will_last or piece.bytes == patch.bytes)):
        return False
    layer, scratch.num_layers = scratch.layers[scratch.num_layers], scratch.num_layers + 1
    layer.first = (
        (piece.target - patch.address) // patch.strides[c] if piece.target > patch.address else 0
    )
    layer.channels, layer.address, layer.following = channels, start, patch.layers.at
    for a in range(RANK):
        layer.strides[a] = 0
    for a in range(holder.first_axis, RANK):
        layer.strides[box.fills[a]] += strides[a] if piece.count[a] > 1 else 0
    patch.layers = layer
    if not will_last:
        patch.is_finished = True
        finish(work, patch, False)
    return True


@helper
def finish_bundle(work: Work, first: int, stop: int) -> None:
    for number in range(work.boxes[first].patch, work.boxes[stop - 1].patch + 1):
        if not work.patches[number].is_finished:
            finish(work, work.patches[number], True)
    work.scratch.num_layers = 0


def finish(work: Work, patch: Patch, layers_last: bool) -> None:
    libc.acquire(work.scratch.permits)
    call(work.finish, work.job, patch, layers_last)  # the fused engine's is `finish_patch`
    libc.release(work.scratch.permits)
