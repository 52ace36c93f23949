"""The fused engine's one call for a slice: read a bundle of tiles, transform each, and go on.

A tile that lies in a mapped file or the RAM cache as it is needed is transformed where it lies.
"""

from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import LINE, Array
from dali_cosmo._formats.stored_array import RANK
from dali_cosmo._host.steps import BY_MEAN
from dali_cosmo._host.transform import COPIED, IN_PLACE, JOB, TRANSPOSED, C, P, Q, R
from dali_cosmo._native import libc
from dali_cosmo._native.jit import helper, kernel
from dali_cosmo._native.memory import call, finish_streaming, start_of
from dali_cosmo._read.kernel import Work, check_sizes, point_at_source, read_boxes

_STAGE_BYTES = 96 * 1024
_ROW = 2048  # elements
_LEAST_RUN = 256  # bytes

# For each of the transform's four axes: the window's axis that it runs along, its length and
# stride in the output, and whether it is mirrored.
WINDOW_AXIS, LENGTH, STRIDE, IS_MIRRORED = range(4)


class Recipe(NamedTuple):
    """One field's transform. `turns`, `picks` and `numbers` have an entry for each symmetry."""

    transform: int  # its address
    itemsize: int
    table: int
    codes: Array
    turns: Array
    picks: Array
    numbers: Array


@helper
def _aim(job: Any, tile: Any, turn: Array, out: int) -> None:
    job.start, job.to, job.channels = tile.address, out, tile.shape[turn[C, WINDOW_AXIS]]
    for a in range(4):
        along, length = turn[a, WINDOW_AXIS], turn[a, LENGTH]
        size, corner = tile.shape[along], tile.corner[along]
        stride = tile.strides[along] if size > 1 else 0
        if turn[a, IS_MIRRORED]:
            job.start += (size - 1) * stride
            stride, corner = -stride, length - corner - size
        job.to += corner * turn[a, STRIDE]
        job.shape[a] = length if a == C else size
        job.strides[a], job.to_strides[a] = stride, turn[a, STRIDE]


@helper
def _plan_stages(job: Any, itemsize: int) -> None:
    """How much of the tile is staged at a time, and how that lies in its buffer."""
    shape, channels = job.shape, job.channels
    step_c, step_p = abs(job.strides[C]) // itemsize, abs(job.strides[P]) // itemsize
    step_r = abs(job.strides[R]) // itemsize
    job.runs_along_r = along_r = shape[P] == 1 or (shape[R] > 1 and step_r < step_p)
    step = step_r if along_r else step_p
    job.runs_hold_channels = channels == 1 or step_c < step
    job.width = shape[C] if shape[C] > 1 and job.to_strides[C] < job.to_strides[R] else 1
    planes = 1 if job.runs_hold_channels else channels
    cell = max(1, step) * itemsize * planes
    most_r = max(1, _STAGE_BYTES // cell) if along_r else 256
    job.extent_r = min(shape[R], max(1, _ROW // job.width), most_r)
    least = 1 if along_r else max(1, _LEAST_RUN * planes // cell)
    job.extent_p = min(shape[P], max(least, _STAGE_BYTES // (job.extent_r * cell)))
    along, across = (job.extent_r, job.extent_p) if along_r else (job.extent_p, job.extent_r)
    run = (along - 1) * step + (channels - 1) * step_c * job.runs_hold_channels + 1
    job.staging = COPIED
    if job.width == 1 and along_r:
        job.staging, job.staged = IN_PLACE, 0
        job.stride_c, job.stride_p = step_c, job.strides[P] // itemsize
        job.stride_r = job.strides[R] // itemsize
        return
    if job.width == 1 and step == 1 and run == along:
        job.staging, run, across = TRANSPOSED, across, along
    # An odd number of cache lines, so that the runs do not all compete for the same cache sets.
    job.pitch = pitch = (-(-run * itemsize // LINE) | 1) * LINE // itemsize
    job.stride_c = step_c if job.runs_hold_channels else pitch * across
    job.stride_p = pitch if along_r else job.strides[P] // itemsize
    job.stride_r = job.strides[R] // itemsize if along_r else pitch
    if job.staging == TRANSPOSED:
        job.stride_p, job.stride_r = job.stride_p * pitch, 1
    job.staged = pitch * across * planes


@helper
def _transform(job: Any, address: int, recipe: Recipe, numbers: Array) -> bool:
    """False if it ran out of memory."""
    step, job.scale = 0, 1.0
    while step <= len(recipe.codes):
        job.num_steps, job.only_sums = step, step < len(recipe.codes)
        is_wanted = not job.only_sums or recipe.codes[step] == BY_MEAN
        if is_wanted and not call(recipe.transform, (address,)):
            return False
        if is_wanted and job.only_sums:
            if not np.isfinite(job.total) and job.scale == 1:
                job.scale = 2.0**-64  # float64 values whose sum overflows: add them up again
                continue
            cells = job.shape[C] * job.shape[Q] * job.shape[P] * job.shape[R]
            half = 2.0 ** np.rint(-np.log2(abs(job.total)) / 2)
            half = half if 0 < half < np.inf else 1.0
            for channel in range(numbers.shape[2]):
                numbers[step, 0, channel] = half
                numbers[step, 1, channel] = cells * job.scale / (job.total * half)
        step, job.scale = step + 1, 1.0
    return True


@helper
def _place_tiles(work: Work, buffer: int, itemsize: int) -> None:
    """Where they lie, if that will do; or else side by side in the buffer, a bundle at a time."""
    reads, address = work.reads, buffer
    for box in range(len(reads)):
        if box and reads[box - 1].tile == reads[box].tile:
            continue
        tile, stride = work.tiles[reads[box].tile], itemsize
        for a in range(RANK - 1, -1, -1):
            tile.strides[a], stride = stride, stride * tile.shape[a]
        tile.address = buffer if tile.begins_bundle else address
        address = tile.address + tile.bytes
        if box + 1 == len(reads) or reads[box + 1].tile != reads[box].tile:
            point_at_source(work, box)


@kernel
def read_and_transform(
    work: Work, recipe: Recipe, symmetries: Array, out: int, row_bytes: int, buffer: int
) -> None:
    """`buffer` holds the largest bundle."""
    reads, tiles, first, stop = work.reads, work.tiles, 0, 0
    jobs, numbers = np.zeros(1, JOB), recipe.numbers[0].copy()
    job = jobs[0]
    job.table, job.codes, job.numbers = recipe.table, start_of(recipe.codes), start_of(numbers)
    check_sizes(work)
    _place_tiles(work, buffer, recipe.itemsize)
    while first < len(reads):
        last = reads[first].tile
        while stop < len(reads) and (
            reads[stop].tile == last or not tiles[reads[stop].tile].begins_bundle
        ):
            last, stop = reads[stop].tile, stop + 1
        read_boxes(work, first, stop, False)
        libc.acquire(work.scratch.permits)
        has_memory = True
        for number in range(reads[first].tile, last + 1):
            tile = tiles[number]
            symmetry = symmetries[tile.row]
            for i in range(numbers.size):
                numbers.flat[i] = recipe.numbers.flat[symmetry * numbers.size + i]
            job.following = tiles[min(number + 1, reads[-1].tile)].address
            job.picks = start_of(recipe.picks) + symmetry * recipe.picks.strides[0]
            _aim(job, tile, recipe.turns[symmetry], out + tile.row * row_bytes)
            _plan_stages(job, recipe.itemsize)
            has_memory &= _transform(job, start_of(jobs), recipe, numbers)
        libc.release(work.scratch.permits)
        if not has_memory:
            raise MemoryError
        first = stop
    finish_streaming()
    check_sizes(work)
