"""Turns, converts and normalises a patch, passing through main memory once.

The patch is cut into stages. Each waits until the next is known, even if that is of another patch,
and then runs while the next is prefetched. Unless its lines lie ready, it is first arranged in the
output's order, a *strip* of lines at a time, so that no transposition strides through main memory.
"""

from typing import Any

import numpy as np

from dali_cosmo._arrays import LINE
from dali_cosmo._engines.fused.records import (
    LANES,
    MOST_RUNS,
    OUTER,
    STRIP_BYTES,
    STRIP_LINES,
    C,
    Job,
    Lines,
    Move,
    P,
    PerRole,
    Q,
    R,
    Recipe,
    Stage,
)
from dali_cosmo._native.compiler import Kernel
from dali_cosmo._native.memory import Numbers, Record, call, memcpy, on_stack
from dali_cosmo._native.translate import helper
from dali_cosmo._native.values import intrinsic
from dali_cosmo._read.records import Patch

_STAGE_BYTES = 2**14
_CROSSING_RUN = 512  # bytes of a stage along p, where it must be transposed
_CROSSING_BYTES = 2**16
_TRANSPOSED_FROM = 8


class _View(Record):
    """A patch, seen in the order of its output."""

    start: int
    to: int
    channels: int  # of the patch
    shape: PerRole
    strides: PerRole


@Kernel
def finish_patch(job: Job, patch: Patch, will_last: int) -> None:
    view = _View(on_stack(_View.dtype.itemsize))
    for number in range(job.num_outputs if patch.at else 0):
        output = job.outputs[number]
        recipe = output.recipes[job.symmetries[patch.row]]
        if _aim(view, patch, recipe, output.address + patch.row * output.stride):
            _run_passes(job, view, recipe, output.suspects.at + 8 * patch.row)
    if not will_last:
        _flush(job)


@helper
def _aim(view: _View, patch: Patch, recipe: Recipe, out: int) -> bool:
    """False if the field uses none of the patch."""
    view.start, view.to, view.channels = patch.address, out, patch.shape[recipe.along[C]]
    view.shape[C], view.strides[C] = recipe.lengths[C], patch.strides[recipe.along[C]]
    for a in range(OUTER, R + 1):
        size, place = patch.shape[recipe.along[a]], patch.corner[recipe.along[a]]
        stride = patch.strides[recipe.along[a]] if size > 1 else 0
        place = Numbers(recipe.places[a])[place] if recipe.places[a] else place
        if place < 0:
            return False
        if recipe.is_mirrored[a]:
            view.start += (size - 1) * stride
            stride, place = -stride, recipe.lengths[a] - place - size
        view.to += place * recipe.strides[a]
        view.shape[a], view.strides[a] = size, stride
    return True


@helper
def _run_passes(job: Job, view: _View, recipe: Recipe, suspect: int) -> None:
    lines, number, scale = job.lines, 0, 1.0
    while True:
        lines.total, lines.scale = 0.0, scale
        _queue_stages(job, view, recipe, recipe.passes[number], suspect)
        if number == recipe.num_passes - 1:
            return
        _flush(job)
        if not abs(lines.total) < np.inf and scale == 1:
            scale = 2.0**-64  # float64 values whose sum overflows: add them up again
            continue
        # One over the mean, as two factors, since a single one could overflow.
        cells = view.shape[C] * view.shape[OUTER] * view.shape[Q] * view.shape[P] * view.shape[R]
        half = intrinsic("exp2", intrinsic("rint", -intrinsic("log2", abs(lines.total)) / 2))
        half = half if 0 < half < np.inf else 1.0
        factors = Numbers(lines.factors + 16 * number, np.float64)
        factors[0], factors[1] = half, cells.astype(np.float64) * scale / (lines.total * half)
        number, scale = number + 1, 1.0


@helper
def _queue_stages(job: Job, view: _View, recipe: Recipe, finish: int, suspect: int) -> None:
    shape, strides, to_strides = view.shape, view.strides, recipe.strides
    stage = Stage(on_stack(Stage.dtype.itemsize))
    stage.recipe, stage.finish, stage.suspect = recipe, finish, Numbers(suspect)
    stage.by_c, stage.by_p, stage.by_r = strides[C], strides[P], strides[R]
    stage.is_along_r = shape[P] == 1 or (shape[R] > 1 and abs(strides[R]) < abs(strides[P]))
    step = abs(strides[R] if stage.is_along_r else strides[P])
    held = view.channels if strides[C] < step else 1  # the channels in each of the patch's cells
    stage.channels = channels = shape[C] if held > 1 or recipe.width > 1 else 1
    extent_p, extent_r = _extents(view, stage.is_along_r, channels * job.itemsize)
    for c in range(0, shape[C], channels):
        for outer in range(shape[OUTER]):
            for q in range(shape[Q]):
                start = view.start + outer * strides[OUTER] + q * strides[Q]
                to = view.to + outer * to_strides[OUTER] + q * to_strides[Q]
                for p in range(0, shape[P], extent_p):
                    for r in range(0, shape[R], extent_r):
                        stage.first_channel = c
                        stage.start = start + p * strides[P] + r * strides[R]
                        stage.to = to + p * to_strides[P] + r * to_strides[R]
                        stage.count_p = min(extent_p, shape[P] - p)
                        stage.count_r = min(extent_r, shape[R] - r)
                        _list_runs(job.lines, stage, held, job.itemsize)
                        call(job.run, job)
                        memcpy(job.stage.at, stage.at, Stage.dtype.itemsize)


@helper
def _extents(view: _View, is_along_r: int, cell: int) -> tuple[int, int]:
    """A stage's cells on p and r. A strip of it fits in `strip_bytes`."""
    if is_along_r:
        extent_r = min(view.shape[R], max(LANES, _STAGE_BYTES // cell & -LANES))
        return max(1, _STAGE_BYTES // (extent_r * cell)), extent_r
    extent_p = min(view.shape[P], max(STRIP_LINES, _CROSSING_RUN // cell & -STRIP_LINES))
    most = min(_CROSSING_BYTES // extent_p, STRIP_BYTES // STRIP_LINES) // cell
    return extent_p, max(LANES, most & -LANES)


@helper
def _list_runs(lines: Lines, stage: Stage, held: int, itemsize: int) -> None:
    """Note where the stage's bytes are, for the stage before it to prefetch."""
    cells, by, count, across = stage.count_r, stage.by_r, stage.count_p, stage.by_p
    if not stage.is_along_r:
        cells, by, count, across = count, across, cells, by
    size = (cells - 1) * abs(by) + (held - 1) * stage.by_c + itemsize
    first, listed = stage.start + min(0, (cells - 1) * by), 0
    if abs(across) == size:
        first, size, count = first + min(0, (count - 1) * across), size * count, 1
    is_dense = abs(by) <= held * itemsize + LINE
    for plane in range(0 if not is_dense else 1 if held > 1 else stage.channels):
        offset = 0 if held > 1 else stage.recipe.picks[stage.first_channel + plane] * stage.by_c
        for run in range(min(count, MOST_RUNS - listed)):
            lines.runs[listed] = first + offset + run * across
            listed += 1
    lines.runs[listed], lines.run_size = 0, size


def _flush(job: Job) -> None:
    job.lines.runs[0] = 0
    call(job.run, job)
    job.stage.finish = 0


@Kernel
def run_stage(job: Job) -> None:
    """Run the stage that waits, if there is one."""
    stage, lines, recipe, size = job.stage, job.lines, job.stage.recipe, job.itemsize
    lines.run = lines.ahead = lines.run_end = lines.has_strays = 0
    if not stage.finish:
        return
    width = lines.width = recipe.width
    lines.count, lines.to_pitch = stage.count_r * width, recipe.strides[P]
    lines.table, lines.numbers_per_row = recipe.table, recipe.numbers_per_row
    has_whole_cells = width == 1 or (recipe.are_picks_in_order and stage.by_c == size)
    lies_ready = has_whole_cells and (stage.by_r == width * size or stage.by_r * width == -size)
    # An odd number of cache lines, so that the lines do not compete for the same cache sets.
    pitch = (-(-lines.count * size // LINE) | 1) * LINE
    plane, strip = pitch * STRIP_LINES + LINE, stage.count_p if lies_ready else STRIP_LINES
    if stage.is_along_r:
        plane = pitch * min(STRIP_LINES, stage.count_p) + LINE
    lines.pitch, lines.is_backwards = pitch, lies_ready and stage.by_r < 0
    for p in range(0, stage.count_p, strip):
        start, lines.lines = stage.start + p * stage.by_p, min(strip, stage.count_p - p)
        if not lies_ready:
            _arrange(job, start, pitch, plane, has_whole_cells)
        for c in range(stage.first_channel, stage.first_channel + stage.channels, width):
            if lies_ready:
                lines.start, lines.pitch = start + recipe.picks[c] * stage.by_c, stage.by_p
            else:
                lines.start = job.strip + (c - stage.first_channel) * plane
            lines.to = stage.to + p * recipe.strides[P] + c * recipe.strides[C]
            lines.numbers = recipe.numbers + c * recipe.numbers_per_channel
            call(stage.finish, lines)
    stage.suspect[0] |= lines.has_strays


@helper
def _arrange(job: Job, start: int, pitch: int, plane: int, has_whole_cells: Any) -> None:
    """Copy the strip that begins here into the job's buffer, as lines or a plane of them each."""
    stage, recipe, size, count_p = job.stage, job.stage.recipe, job.itemsize, job.lines.lines
    move, cell = Move(on_stack(Move.dtype.itemsize)), recipe.width * size
    move.start, move.to, move.picks = (
        start,
        job.strip,
        Numbers(recipe.picks.at + 8 * stage.first_channel),
    )
    move.by_c, move.to_by_c = stage.by_c, size if recipe.width > 1 else plane
    if stage.is_along_r:
        move.count, move.by, move.to_by = stage.count_r, stage.by_r, cell
        move.rows, move.row_by, move.row_to_by = count_p, stage.by_p, pitch
    else:
        move.count, move.by, move.to_by = count_p, stage.by_p, pitch
        move.rows, move.row_by, move.row_to_by = stage.count_r, stage.by_r, cell
    if has_whole_cells and stage.channels == recipe.width:
        is_square = not stage.is_along_r and min(move.count, move.rows) >= _TRANSPOSED_FROM
        is_transposed = is_square and recipe.width == 1 and abs(move.by) == size
        call(recipe.transpose if is_transposed else recipe.move_cells, move)
        return
    for c in range(0, stage.channels, recipe.group):
        first = min(c, stage.channels - recipe.group)  # the last group may overlap the one before
        move.to, move.picks = job.strip + first * move.to_by_c, Numbers(recipe.picks.at + 8 * first)
        call(recipe.move_channels, move)
