"""The fused engine's kernel: for each bundle of a slice, read its tiles and then transform them.

A tile that needs no decoding or assembling is transformed straight from its mapped file or the RAM
cache. `_read/slices.py` defines tiles, bundles and slices; `transform.py` defines stages.
"""

from typing import Any

import numpy as np

from dali_cosmo._arrays import LINE, Array
from dali_cosmo._formats.stored_array import RANK
from dali_cosmo._host.steps import BY_MEAN
from dali_cosmo._host.transform import COPIED, IN_PLACE, JOB, OUTER, TRANSPOSED, C, P, Q, R
from dali_cosmo._native import libc
from dali_cosmo._native.jit import helper, kernel
from dali_cosmo._native.memory import call, finish_streaming, pointer, start_of
from dali_cosmo._read.kernel import Work, point_at_source, read_boxes

_STAGE_BYTES = 96 * 1024
_ROW = 2048  # elements
_LEAST_RUN = 256  # bytes

# One field's transform under one symmetry.
RECIPE = np.dtype(
    [
        *((name, np.int64) for name in ("transform", "itemsize", "num_steps", "time_axis")),
        # Addresses. The first four are as in `JOB`; `frames` gives each of the window's frames its
        # index in the output, or -1.
        *((name, np.int64) for name in ("codes", "numbers", "picks", "table", "frames")),
        # For each axis: the window's axis that it runs along, its length and stride in the output,
        # and whether it is mirrored.
        *((name, np.int64, OUTER + 1) for name in ("along", "lengths", "strides", "is_mirrored")),
    ]
)


@helper
def _aim(job: Any, tile: Any, recipe: Any, out: int) -> bool:
    """Point the job at a tile and its output. False if the field uses none of the tile's frames."""
    frame = pointer(recipe.frames, np.int64)[tile.corner[recipe.time_axis]]
    job.start, job.to, job.channels = tile.address, out, tile.shape[recipe.along[C]]
    for a in range(OUTER + 1):
        along, length = recipe.along[a], recipe.lengths[a]
        size = tile.shape[along]
        corner = frame if along == recipe.time_axis else tile.corner[along]
        stride = tile.strides[along] if size > 1 else 0
        if recipe.is_mirrored[a]:
            job.start += (size - 1) * stride
            stride, corner = -stride, length - corner - size
        job.to += corner * recipe.strides[a]
        job.shape[a] = length if a == C else size
        job.strides[a], job.to_strides[a] = stride, recipe.strides[a]
    return bool(frame >= 0)


@helper
def _plan_stages(job: Any, itemsize: int) -> None:
    """Choose the size of the job's stages, and their layout in the buffer."""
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
def _pass_over(job: Any, address: int, transform: int) -> bool:
    start, to, following, has_memory = job.start, job.to, job.following, True
    job.total = 0.0
    for cell in range(1, job.shape[OUTER] + 1):
        job.following = job.start + job.strides[OUTER] if cell < job.shape[OUTER] else following
        has_memory &= call(transform, (address,)) != 0
        job.start += job.strides[OUTER]
        job.to += job.to_strides[OUTER]
    job.start, job.to = start, to
    return has_memory


@helper
def _transform(job: Any, address: int, recipe: Any, numbers: Array) -> bool:
    """Run a job, after a summing pass for each division by the mean. False if out of memory.

    `numbers` is room for a copy of the recipe's parameters, into which the means are written.
    """
    channels, codes = job.shape[C], pointer(recipe.codes, np.int64)
    for i in range(recipe.num_steps * 3 * channels):
        numbers[i] = pointer(recipe.numbers, np.float64)[i]
    job.codes, job.picks, job.table = recipe.codes, recipe.picks, recipe.table
    step, job.scale, job.numbers = 0, 1.0, start_of(numbers)
    while step <= recipe.num_steps:
        job.num_steps, job.only_sums = step, step < recipe.num_steps
        is_wanted = not job.only_sums or codes[step] == BY_MEAN
        if is_wanted and not _pass_over(job, address, recipe.transform):
            return False
        if is_wanted and job.only_sums:
            if not np.isfinite(job.total) and job.scale == 1:
                job.scale = 2.0**-64  # float64 values whose sum overflows: add them up again
                continue
            cells = channels * job.shape[OUTER] * job.shape[Q] * job.shape[P] * job.shape[R]
            half = 2.0 ** np.rint(-np.log2(abs(job.total)) / 2)
            half = half if 0 < half < np.inf else 1.0
            for at in range(step * 3 * channels, (step * 3 + 1) * channels):
                numbers[at], numbers[at + channels] = half, cells * job.scale / (job.total * half)
        step, job.scale = step + 1, 1.0
    return True


@helper
def _place_tiles(work: Work, buffer: int, itemsize: int) -> None:
    """Place each tile in its source if possible, or else in the buffer, which bundles reuse."""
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
    work: Work, recipes: Array, symmetries: Array, outs: Array, buffer: int, suspects: Array
) -> bool:
    """`recipes[field, symmetry]` writes to `outs[field]`: an address, and the bytes per sample.

    `buffer` must have room for the largest bundle. `suspects[field, row]` is set where a value may
    have overflowed, and the result tells whether any is.
    """
    reads, tiles, first, stop, most = work.reads, work.tiles, 0, 0, 0
    for field in range(len(recipes)):
        most = max(most, recipes[field, 0].num_steps * 3 * recipes[field, 0].lengths[C])
    jobs, numbers = np.zeros(1, JOB), np.empty(most)
    job, itemsize, has_suspects = jobs[0], recipes[0, 0].itemsize, False
    _place_tiles(work, buffer, itemsize)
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
            job.following = tiles[min(number + 1, reads[-1].tile)].address
            for field in range(len(recipes)):
                recipe = recipes[field, symmetries[tile.row]]
                if _aim(job, tile, recipe, outs[field, 0] + tile.row * outs[field, 1]):
                    _plan_stages(job, itemsize)
                    has_memory &= _transform(job, start_of(jobs), recipe, numbers)
                    if job.strays:
                        suspects[field, tile.row], job.strays, has_suspects = True, 0, True
        libc.release(work.scratch.permits)
        if not has_memory:
            raise MemoryError
        first = stop
    finish_streaming()
    return has_suspects
