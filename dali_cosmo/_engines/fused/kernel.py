"""Cuts a patch into stages, so that it is turned and normalised in one pass through main memory.

Each stage waits until the next is known, even if that is of another patch. `strips.py` then runs
it, while the next is prefetched.
"""

from typing import Annotated

import numpy as np

from dali_cosmo._arrays import CACHE_LINE
from dali_cosmo._engines.fused.prefetch import Ahead, list_runs
from dali_cosmo._engines.fused.records import (
    LANES,
    OUTER,
    STRIP_BYTES,
    STRIP_LINES,
    C,
    Job,
    Output,
    OutputView,
    P,
    Q,
    R,
    Recipe,
    Stage,
    offset_of,
)
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, call, memcpy, on_stack
from dali_cosmo._jit.translate import helper
from dali_cosmo._jit.values import intrinsic
from dali_cosmo._read.kernel.records import ChannelView, Patch

_STAGE_BYTES = 2**14
# A stage that must be transposed: its bytes along p and in all, for single values and for cells.
_CROSSING_RUN, _CROSSING_BYTES = 1024, 2**15
_WIDE_CROSSING_RUN, _WIDE_CROSSING_BYTES = 4096, 2**17


class _View(Record):
    """A patch, seen in the order of one field's output."""

    to: int
    shape: Annotated[Numbers, 5]
    sheets: OutputView
    num_sheets: int


@Kernel
def transform_patch(job: Job, patch: Patch, layers_last: int) -> None:
    view = _View(on_stack(_View.dtype.itemsize))
    will_last = layers_last != 0
    for number in range(job.num_outputs if patch.at else 0):
        output = job.outputs[number]
        recipe = output.recipes[job.symmetries[patch.row]]
        if _aim(view, patch, recipe, output.address + patch.row * output.stride):
            # The stage that waits still needs the sheets from last time.
            view.sheets, job.sheets, job.other_sheets = job.sheets, job.other_sheets, job.sheets
            will_last &= _find_sheets(view, patch, recipe, layers_last)
            _run_passes(job, view, recipe, output, patch.row)
    if not will_last:
        _flush(job)


@helper
def _aim(view: _View, patch: Patch, recipe: Recipe, out: int) -> bool:
    """False if the field uses none of the patch."""
    view.to, view.shape[C] = out, recipe.lengths[C]
    for a in range(OUTER, R + 1):
        size, place = patch.shape[recipe.along[a]], patch.corner[recipe.along[a]]
        place = Numbers(recipe.places[a])[place] if recipe.places[a] else place
        if place < 0:
            return False
        place = recipe.lengths[a] - place - size if recipe.is_mirrored[a] else place
        view.to, view.shape[a] = view.to + place * recipe.strides[a], size
    return True


@helper
def _find_sheets(view: _View, patch: Patch, recipe: Recipe, layers_last: int) -> bool:
    """False if one is the patch's buffer, which the next bundle overwrites."""
    count, latest, are_layers = 0, -1, True
    for c in range(view.shape[C]):
        pick, layer = recipe.picks[c], patch.channel_views.at
        while layer and not 0 <= pick - ChannelView(layer).first < ChannelView(layer).channels:
            layer = ChannelView(layer).following
        if layer != latest:
            sheet, own = view.sheets[count], ChannelView(layer)
            sheet.first, sheet.channels, count, latest = c, 0, count + 1, layer
            are_layers, sheet.is_far = are_layers and layer != 0, layer and layers_last
            sheet.lowest = own.first if layer else 0
            sheet.held = own.channels if layer else patch.shape[recipe.along[C]]
            strides = Numbers(own.strides.at if layer else patch.strides.at)
            _place_sheet(sheet, view, recipe, own.address if layer else patch.address, strides)
        view.sheets[count - 1].channels += 1
    view.num_sheets = count
    return are_layers


@helper
def _place_sheet(
    sheet: OutputView, view: _View, recipe: Recipe, start: int, strides: Numbers
) -> None:
    sheet.strides[C] = strides[recipe.along[C]]
    for a in range(OUTER, R + 1):
        stride = strides[recipe.along[a]] if view.shape[a] > 1 else 0
        start += (view.shape[a] - 1) * stride * recipe.is_mirrored[a]
        sheet.strides[a] = -stride if recipe.is_mirrored[a] else stride
    sheet.start = start - sheet.lowest * sheet.strides[C]
    by_p, by_r = abs(sheet.strides[P]), abs(sheet.strides[R])
    sheet.is_along_r = not by_p or 0 < by_r < by_p
    sheet.held = sheet.held if sheet.strides[C] < (by_r if sheet.is_along_r else by_p) else 1


@helper
def _run_passes(job: Job, view: _View, recipe: Recipe, output: Output, row: int) -> None:
    lines, number, scale = job.lines, 0, 1.0
    stage = Stage(on_stack(Stage.dtype.itemsize))
    stage.recipe, stage.suspect = recipe, Numbers(output.suspects.at + 8 * row)
    stage.packing = output.packings + row * output.packing_stride
    while True:
        lines.total, lines.scale, stage.transform_lines = 0.0, scale, recipe.passes[number]
        _queue_channels(job, view, stage)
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
def _queue_channels(job: Job, view: _View, stage: Stage) -> None:
    """Channels go together if they are interleaved, whether in the output or in their sheet."""
    c, number, is_interleaved = 0, 0, stage.recipe.width > 1
    while c < view.shape[C]:
        sheet = view.sheets[number]
        stage.sheets, stage.num_sheets = sheet, view.num_sheets if is_interleaved else 1
        together = view.shape[C] if is_interleaved else sheet.channels if sheet.held > 1 else 1
        stage.first_channel, stage.channels = c, together
        _queue_stages(job, view, stage)
        c += together
        number += c >= sheet.first + sheet.channels


@helper
def _queue_stages(job: Job, view: _View, stage: Stage) -> None:
    shape, strides = view.shape, stage.recipe.strides
    extent_p, extent_r = _extents(view, stage, stage.channels * job.itemsize)
    # Scattered writes of under 512 bytes are slow, so run such lines as one.
    lines_adjoin = strides[Q] == shape[R] * strides[R] and not stage.sheets.is_along_r
    extent_q = max(1, extent_r // shape[R]) if lines_adjoin else 1
    for outer in range(shape[OUTER]):
        for q in range(0, shape[Q], extent_q):
            for p in range(0, shape[P], extent_p):
                for r in range(0, shape[R], extent_r):
                    stage.at_outer, stage.at_q, stage.at_p, stage.at_r = outer, q, p, r
                    stage.count_q = min(extent_q, shape[Q] - q)
                    stage.count_p = min(extent_p, shape[P] - p)
                    stage.count_r = min(extent_r, shape[R] - r)
                    stage.to = view.to + offset_of(stage, strides)
                    for number in range(stage.num_sheets):
                        if stage.sheets[number].is_far:
                            _list_sheet(job.lines.ahead, stage, stage.sheets[number], job.itemsize)
                    call(job.run_stage, job)
                    memcpy(job.stage.at, stage.at, Stage.dtype.itemsize)


@helper
def _extents(view: _View, stage: Stage, cell: int) -> tuple[int, int]:
    """A stage's cells on p and r. A strip of it fits in `strip_bytes`."""
    if stage.sheets.is_along_r:
        extent_r = min(view.shape[R], max(LANES, _STAGE_BYTES // cell & -LANES))
        return max(1, _STAGE_BYTES // (extent_r * cell)), extent_r
    run = _WIDE_CROSSING_RUN if stage.channels > 1 else _CROSSING_RUN
    size = _WIDE_CROSSING_BYTES if stage.channels > 1 else _CROSSING_BYTES
    extent_p = min(view.shape[P], max(STRIP_LINES, run // cell & -STRIP_LINES))
    most = min(size // extent_p, STRIP_BYTES // STRIP_LINES) // cell
    return extent_p, max(LANES, most & -LANES)


@helper
def _list_sheet(ahead: Ahead, stage: Stage, sheet: OutputView, itemsize: int) -> None:
    """Note where the stage's bytes are, for the stage before it to prefetch."""
    cells, by, count, across = stage.count_r, sheet.strides[R], stage.count_p, sheet.strides[P]
    if not sheet.is_along_r:
        cells, by, count, across = count, across, cells, by
    if abs(by) > sheet.held * itemsize + CACHE_LINE:  # most of these lines would be of no use
        return
    size = (cells - 1) * abs(by) + (sheet.held - 1) * sheet.strides[C] + itemsize
    start = sheet.start + offset_of(stage, sheet.strides) + min(0, (cells - 1) * by)
    if abs(across) == size:
        start, size, count = start + min(0, (count - 1) * across), size * count, 1
    first = max(stage.first_channel, sheet.first)
    for c in range(first, first + (1 if sheet.held > 1 else min(stage.channels, sheet.channels))):
        plane = (sheet.lowest if sheet.held > 1 else stage.recipe.picks[c]) * sheet.strides[C]
        for q in range(stage.count_q):
            list_runs(ahead, start + plane + q * sheet.strides[Q], size, count, across)


def _flush(job: Job) -> None:
    call(job.run_stage, job)
    job.stage.transform_lines = 0
