"""Runs one stage. Unless its lines lie ready, they are first arranged in the output's order.

That is done a *strip* of lines at a time, in a buffer that stays in the CPU's cache.
"""

from typing import Any

from dali_cosmo._arrays import CACHE_LINE
from dali_cosmo._engines.fused.prefetch import ask_for_the_rest
from dali_cosmo._engines.fused.records import (
    MOST_AT_ONCE,
    MOST_STRIP_LINES,
    SQUARE,
    STRIP_LINES,
    C,
    Job,
    Move,
    OutputView,
    P,
    Q,
    R,
    offset_of,
)
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, call, on_stack
from dali_cosmo._jit.translate import helper

_STRIP_BYTES = 2**14  # where lines are short, a strip has as many as fill this


@Kernel
def run_stage(job: Job) -> None:
    """Run the stage that waits, if there is one, and prefetch the next."""
    if job.stage.transform_lines:
        _run_strips(job)
    ask_for_the_rest(job.lines.ahead)


@helper
def _run_strips(job: Job) -> None:
    stage, lines, recipe, size = job.stage, job.lines, job.stage.recipe, job.itemsize
    sheet, width = stage.sheets, recipe.width
    cells = stage.count_q * stage.count_r
    lines.width, lines.count, lines.to_pitch = width, cells * width, recipe.strides[P]
    lines.table, lines.numbers_per_row, lines.has_strays = recipe.table, recipe.numbers_per_row, 0
    is_in_order = stage.num_sheets == 1 and recipe.are_picks_in_order and sheet.strides[C] == size
    has_whole_cells, by_r = width == 1 or is_in_order, sheet.strides[R]
    is_one_run = stage.count_q == 1 and (by_r == width * size or by_r * width == -size)
    lies_ready = has_whole_cells and is_one_run
    strip = stage.count_p
    if not lies_ready:
        filling = _STRIP_BYTES // (cells * stage.channels * size) & -STRIP_LINES
        strip = min(strip, max(STRIP_LINES, filling), MOST_STRIP_LINES)
    # An odd number of cache lines, so that the lines do not compete for the same cache sets.
    pitch = ((lines.count * size + CACHE_LINE - 1) >> 6 | 1) * CACHE_LINE
    plane, start = pitch * strip + CACHE_LINE, sheet.start + offset_of(stage, sheet.strides)
    lines.pitch = sheet.strides[P] if lies_ready else pitch
    lines.is_backwards = lies_ready and by_r < 0
    for p in range(0, stage.count_p, strip):
        lines.lines = min(strip, stage.count_p - p)
        for number in range(0 if lies_ready else stage.num_sheets):
            _arrange(job, stage.sheets[number], p, plane, has_whole_cells)
        for c in range(stage.first_channel, stage.first_channel + stage.channels, width):
            if lies_ready:
                lines.start = start + recipe.picks[c] * sheet.strides[C]
            else:
                lines.start = job.strip + (c - stage.first_channel) * plane
            lines.to = stage.to + p * recipe.strides[P] + c * recipe.strides[C]
            lines.numbers = recipe.numbers + c * recipe.numbers_per_channel * recipe.number_size
            lines.packing = stage.packing + c * recipe.numbers_per_channel * 8
            call(stage.transform_lines, lines)
    if lines.has_strays:
        stage.suspect[0] = job.has_suspects = True


@helper
def _arrange(job: Job, sheet: OutputView, p: int, plane: int, has_whole_cells: Any) -> None:
    """Copy a sheet's share of a strip to the buffer: into its lines, or a plane of them each."""
    stage, recipe, size, lines = job.stage, job.stage.recipe, job.itemsize, job.lines
    move, cell = Move(on_stack(Move.dtype.itemsize)), recipe.width * size
    start = sheet.start + offset_of(stage, sheet.strides) + p * sheet.strides[P]
    move.by_c, move.to_by_c = sheet.strides[C], size if recipe.width > 1 else plane
    if sheet.is_along_r:
        move.count, move.by, move.to_by = stage.count_r, sheet.strides[R], cell
        move.rows, move.row_by, move.row_to_by = lines.lines, sheet.strides[P], lines.pitch
    else:
        move.count, move.by, move.to_by = lines.lines, sheet.strides[P], lines.pitch
        move.rows, move.row_by, move.row_to_by = stage.count_r, sheet.strides[R], cell
    first, channels = max(stage.first_channel, sheet.first), min(stage.channels, sheet.channels)
    group = recipe.groups[min(channels, MOST_AT_ONCE)]
    mover, move.ahead = recipe.move_channels[group], lines.ahead
    if has_whole_cells and stage.channels == recipe.width:
        is_square = not sheet.is_along_r and min(move.count, move.rows) >= SQUARE
        is_transposed = is_square and recipe.width == 1 and abs(move.by) == size
        mover, group = recipe.transpose if is_transposed else recipe.move_cells, channels
    for done in range(0, channels, group):
        c = first + min(done, channels - group)  # the last group may overlap the one before
        to = job.strip + (c - stage.first_channel) * move.to_by_c
        move.picks = Numbers(recipe.picks.at + 8 * c)
        for q in range(stage.count_q):
            move.start, move.to = start + q * sheet.strides[Q], to + q * stage.count_r * cell
            call(mover, move)
