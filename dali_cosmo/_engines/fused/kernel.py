"""The kernel that the read kernel calls with each patch: it cuts the patch into subpatches.

For each row and field that is made from the patch, it

1. finds the patch's place in the output, under the sample's symmetry;
2. describes the patch's memory as `OutputView`s, whose strides apply that symmetry;
3. cuts the patch into subpatches that fit the CPU's cache, which `strips.py` transforms.

A subpatch is not transformed at once. It waits until the next is known, even if that is of
another patch, so that the bytes of the next are prefetched while it is transformed:

    prefetched      A    B    C
    transformed          A    B    C

`records.py` explains the axes CHANNEL, VOLUME, PLANE, LINE and CELL.
"""

from typing import Any

import numpy as np

from dali_cosmo._arrays import CACHE_LINE
from dali_cosmo._engines.fused.prefetch import PrefetchQueue, queue_runs
from dali_cosmo._engines.fused.records import (
    CELL,
    CHANNEL,
    LANES,
    LINE,
    MAX_STRIP_BYTES,
    MIN_STRIP_LINES,
    NULL,
    NUM_AXES,
    PLANE,
    VOLUME,
    WORD_BYTES,
    LinesJob,
    Output,
    OutputView,
    PerAxis,
    Recipe,
    Subpatch,
    TransformJob,
    corner_offset,
    round_down,
)
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, call, memcpy, on_stack
from dali_cosmo._jit.translate import helper
from dali_cosmo._jit.values import intrinsic
from dali_cosmo._read.kernel.records import ChannelView, Patch

_SUBPATCH_BYTES = 2**14
# A subpatch that must be transposed: the bytes that adjoin in its source, and its bytes in all.
_TRANSPOSED_RUN_BYTES = 1024
_TRANSPOSED_BYTES = 2**15
# The same, if it has several channels.
_TRANSPOSED_MULTICHANNEL_RUN_BYTES = 4096
_TRANSPOSED_MULTICHANNEL_BYTES = 2**17

_SCALE_AFTER_OVERFLOW = 2.0**-64  # no sum of finite float64 values overflows if scaled by this


class _PlacedPatch(Record):
    """A patch as one field's output sees it: where it goes, and where its values come from."""

    target: int  # the address of its corner in the output
    shape: PerAxis
    views: OutputView
    num_views: int


@Kernel
def transform_patch(job: TransformJob, patch: Patch, do_views_stay_valid: int) -> None:
    """Transform a patch into each of the job's outputs. Its last subpatch may be left waiting.

    `do_views_stay_valid` says whether the memory of the patch's channel views stays valid
    until the read task ends. The task ends with a call that has no patch, where this is false.
    """
    placed = _PlacedPatch(on_stack(_PlacedPatch.dtype.itemsize))
    can_wait = do_views_stay_valid != 0
    if patch.at != NULL:
        for row in range(patch.row, patch.row + job.rows_per_patch):
            for field_number in range(job.num_outputs):
                output = job.outputs[field_number]
                recipe = output.recipes[job.symmetries[row]]
                sample_address = output.address + row * output.row_stride
                if _place_patch(placed, patch, recipe, sample_address):
                    placed.views = _take_free_views(job)
                    uses_patch_buffer = _make_views(placed, patch, recipe, do_views_stay_valid)
                    if uses_patch_buffer:  # which the next chunk group overwrites
                        can_wait = False
                    _run_passes(job, placed, recipe, output, row)
    if not can_wait:
        _stop_waiting(job)


@helper
def _place_patch(placed: _PlacedPatch, patch: Patch, recipe: Recipe, sample_address: int) -> bool:
    """Set the patch's shape and address in the output. False if the field uses none of it."""
    placed.target = sample_address
    placed.shape[CHANNEL] = recipe.output_shape[CHANNEL]
    for axis in range(VOLUME, NUM_AXES):
        length = patch.shape[recipe.patch_axes[axis]]
        first = patch.corner[recipe.patch_axes[axis]]
        if recipe.index_maps[axis] != NULL:
            first = Numbers(recipe.index_maps[axis])[first]
        if first < 0:
            return False
        if recipe.is_mirrored[axis]:
            first = recipe.output_shape[axis] - first - length
        placed.target += first * recipe.output_strides[axis]
        placed.shape[axis] = length
    return True


def _take_free_views(job: TransformJob) -> OutputView:
    """Return the array of views that the waiting subpatch does not point into."""
    views = job.free_views
    job.free_views = job.used_views
    job.used_views = views
    return views


@helper
def _make_views(
    placed: _PlacedPatch, patch: Patch, recipe: Recipe, do_views_stay_valid: int
) -> bool:
    """Make a view of each run of delivered channels that lie in the same memory.

    Returns whether any channel lies in the patch's own buffer, and not in a channel view.
    """
    num_views = 0
    previous_address = NULL
    uses_patch_buffer = False
    for channel in range(placed.shape[CHANNEL]):
        channel_view = ChannelView(_find_channel_view(patch, recipe.cutout_channels[channel]))
        if channel == 0 or channel_view.at != previous_address:
            view = placed.views[num_views]
            view.first_channel = channel
            view.num_channels = 0
            if channel_view.at != NULL:
                view.start = channel_view.address
                view.needs_prefetch = do_views_stay_valid
                view.first_stored_channel = channel_view.first
                view.stored_channels_per_cell = channel_view.channels
                address_of_strides = channel_view.strides.at
            else:
                view.start = patch.address
                view.needs_prefetch = False
                view.first_stored_channel = 0
                view.stored_channels_per_cell = patch.shape[recipe.patch_axes[CHANNEL]]
                address_of_strides = patch.strides.at
                uses_patch_buffer = True
            _apply_symmetry(view, Numbers(address_of_strides), placed, recipe)
            previous_address = channel_view.at
            num_views += 1
        placed.views[num_views - 1].num_channels += 1
    placed.num_views = num_views
    return uses_patch_buffer


@helper
def _find_channel_view(patch: Patch, cutout_channel: int) -> Any:
    """The address of the patch's channel view that has this channel, or NULL if none has it."""
    address = patch.channel_views.at
    while address != NULL:
        channel_view = ChannelView(address)
        if 0 <= cutout_channel - channel_view.first < channel_view.channels:
            break
        address = channel_view.following
    return address


@helper
def _apply_symmetry(
    view: OutputView, stored_strides: Numbers, placed: _PlacedPatch, recipe: Recipe
) -> None:
    """Give a view its strides, as NumPy's `transpose` and `flip` would, and move its start."""
    view.strides[CHANNEL] = stored_strides[recipe.patch_axes[CHANNEL]]
    start = view.start - view.first_stored_channel * view.strides[CHANNEL]
    for axis in range(VOLUME, NUM_AXES):
        stride = 0
        if placed.shape[axis] > 1:
            stride = stored_strides[recipe.patch_axes[axis]]
        if recipe.is_mirrored[axis]:
            start += (placed.shape[axis] - 1) * stride
            stride = -stride
        view.strides[axis] = stride
    view.start = start

    line_distance = abs(view.strides[LINE])
    cell_distance = abs(view.strides[CELL])
    if line_distance == 0 or 0 < cell_distance < line_distance:
        view.is_transposed = False
        nearest_distance = cell_distance
    else:
        view.is_transposed = True
        nearest_distance = line_distance
    if view.strides[CHANNEL] >= nearest_distance:  # the channels are not interleaved
        view.stored_channels_per_cell = 1


@helper
def _run_passes(
    job: TransformJob, placed: _PlacedPatch, recipe: Recipe, output: Output, row: int
) -> None:
    """Go through the patch once for each mean that the steps divide by, and once to write it.

    Where there is a mean, the patch is the whole sample. One loop serves all passes, since each
    call of a helper is compiled in place.
    """
    lines = job.lines
    subpatch = Subpatch(on_stack(Subpatch.dtype.itemsize))
    subpatch.recipe = recipe
    subpatch.out_of_range = Numbers(output.out_of_range.at + row * WORD_BYTES)
    subpatch.packing_operands = output.packing_operands + row * output.packing_stride
    pass_number = 0
    sum_scale = 1.0
    while True:
        lines.total = 0.0
        lines.sum_scale = sum_scale
        subpatch.transform_lines = recipe.passes[pass_number]  # a variant of that in `lines.py`
        _cut_by_channel(job, placed, subpatch)
        if pass_number == recipe.num_passes - 1:
            return
        _stop_waiting(job)  # so that the total is complete
        is_total_finite = abs(lines.total) < np.inf
        if not is_total_finite and sum_scale == 1:
            sum_scale = _SCALE_AFTER_OVERFLOW  # and add the same values up again
        else:
            _store_mean_factors(lines, placed, pass_number)
            pass_number += 1
            sum_scale = 1.0


@helper
def _store_mean_factors(lines: LinesJob, placed: _PlacedPatch, mean_number: int) -> None:
    """Store 1 / mean as two factors, since a single one could overflow.

    The first is a power of two near 1 / sqrt(total), by which a value is multiplied exactly.
    """
    shape = placed.shape
    num_values = shape[CHANNEL] * shape[VOLUME] * shape[PLANE] * shape[LINE] * shape[CELL]
    exponent = intrinsic("rint", -intrinsic("log2", abs(lines.total)) / 2)
    power_of_two = intrinsic("exp2", exponent)
    if not 0 < power_of_two < np.inf:  # the total is zero, infinite or NaN
        power_of_two = 1.0
    scaled_count = num_values.astype(np.float64) * lines.sum_scale
    factors = Numbers(lines.mean_factors, np.float64)
    factors[2 * mean_number] = power_of_two
    factors[2 * mean_number + 1] = scaled_count / (lines.total * power_of_two)


@helper
def _cut_by_channel(job: TransformJob, placed: _PlacedPatch, subpatch: Subpatch) -> None:
    """Take the patch a channel at a time, but keep together those interleaved on either side."""
    is_output_interleaved = subpatch.recipe.channels_per_cell > 1
    channel = 0
    view_number = 0
    while channel < placed.shape[CHANNEL]:
        view = placed.views[view_number]
        if is_output_interleaved:
            num_views = placed.num_views
            num_channels = placed.shape[CHANNEL]
        elif view.stored_channels_per_cell > 1:
            num_views = 1
            num_channels = view.num_channels
        else:
            num_views = 1
            num_channels = 1
        subpatch.views = view
        subpatch.num_views = num_views
        subpatch.first_channel = channel
        subpatch.num_channels = num_channels
        _cut_in_space(job, placed, subpatch)
        channel += num_channels
        if channel >= view.first_channel + view.num_channels:
            view_number += 1


@helper
def _cut_in_space(job: TransformJob, placed: _PlacedPatch, subpatch: Subpatch) -> None:
    """Move the subpatch, whose channels are set, over the patch, and submit it at each place."""
    shape = placed.shape
    strides = subpatch.recipe.output_strides
    max_lines, max_cells = _choose_subpatch_shape(placed, subpatch, job.itemsize)
    # Scattered writes of under 512 bytes are slow. So where a short line goes on in the output
    # with the same line of the next plane, take several planes, and run their lines as one.
    max_planes = 1
    if subpatch.views.is_transposed and strides[PLANE] == shape[CELL] * strides[CELL]:
        max_planes = max(1, max_cells // shape[CELL])
    for volume in range(shape[VOLUME]):
        for plane in range(0, shape[PLANE], max_planes):
            for line in range(0, shape[LINE], max_lines):
                for cell in range(0, shape[CELL], max_cells):
                    subpatch.volume = volume
                    subpatch.first_plane = plane
                    subpatch.first_line = line
                    subpatch.first_cell = cell
                    subpatch.num_planes = min(max_planes, shape[PLANE] - plane)
                    subpatch.num_lines = min(max_lines, shape[LINE] - line)
                    subpatch.num_cells = min(max_cells, shape[CELL] - cell)
                    subpatch.target = placed.target + corner_offset(subpatch, strides)
                    _submit(job, subpatch)


@helper
def _choose_subpatch_shape(
    placed: _PlacedPatch, subpatch: Subpatch, itemsize: int
) -> tuple[int, int]:
    """The most lines in a subpatch, and the most cells in each. Its strips fit the strip buffer.

    It is long on the axis along which the source runs through memory.
    """
    cell_bytes = subpatch.num_channels * itemsize
    if not subpatch.views.is_transposed:
        cells_that_fit = round_down(_SUBPATCH_BYTES // cell_bytes, LANES)
        num_cells = min(placed.shape[CELL], max(LANES, cells_that_fit))
        lines_that_fit = _SUBPATCH_BYTES // (num_cells * cell_bytes)
        return max(1, lines_that_fit), num_cells

    if subpatch.num_channels > 1:
        run_bytes = _TRANSPOSED_MULTICHANNEL_RUN_BYTES
        total_bytes = _TRANSPOSED_MULTICHANNEL_BYTES
    else:
        run_bytes = _TRANSPOSED_RUN_BYTES
        total_bytes = _TRANSPOSED_BYTES
    lines_in_run = round_down(run_bytes // cell_bytes, MIN_STRIP_LINES)
    num_lines = min(placed.shape[LINE], max(MIN_STRIP_LINES, lines_in_run))
    line_bytes = min(total_bytes // num_lines, MAX_STRIP_BYTES // MIN_STRIP_LINES)
    cells_in_line = round_down(line_bytes // cell_bytes, LANES)
    return num_lines, max(LANES, cells_in_line)


@helper
def _submit(job: TransformJob, subpatch: Subpatch) -> None:
    """Transform the waiting subpatch while this one is prefetched, and let this one wait next."""
    for number in range(subpatch.num_views):
        view = subpatch.views[number]
        if view.needs_prefetch:
            _queue_for_prefetch(job.lines.prefetch_queue, subpatch, view, job.itemsize)
    call(job.run_waiting_subpatch, job)
    memcpy(job.waiting.at, subpatch.at, Subpatch.dtype.itemsize)


def _stop_waiting(job: TransformJob) -> None:
    """Transform the waiting subpatch, if there is one, without another taking its place."""
    call(job.run_waiting_subpatch, job)
    job.waiting.transform_lines = NULL


@helper
def _queue_for_prefetch(
    queue: PrefetchQueue, subpatch: Subpatch, view: OutputView, itemsize: int
) -> None:
    """Queue the bytes that a subpatch will read from one view, as runs of neighbouring cells."""
    if view.is_transposed:
        cells_per_run = subpatch.num_lines
        cell_stride = view.strides[LINE]
        num_runs = subpatch.num_cells
        run_stride = view.strides[CELL]
    else:
        cells_per_run = subpatch.num_cells
        cell_stride = view.strides[CELL]
        num_runs = subpatch.num_lines
        run_stride = view.strides[LINE]
    if abs(cell_stride) > view.stored_channels_per_cell * itemsize + CACHE_LINE:
        return  # the cells are so far apart that most cache lines of a run would be of no use

    channel_stride = view.strides[CHANNEL]
    cell_bytes = (view.stored_channels_per_cell - 1) * channel_stride + itemsize
    run_bytes = (cells_per_run - 1) * abs(cell_stride) + cell_bytes
    corner = view.start + corner_offset(subpatch, view.strides)
    start = _lowest_address(corner, cells_per_run, cell_stride)
    if abs(run_stride) == run_bytes:  # the runs adjoin, and so make a single one
        start = _lowest_address(start, num_runs, run_stride)
        run_bytes *= num_runs
        num_runs = 1

    is_interleaved = view.stored_channels_per_cell > 1
    # The channels that both have. Either the view has all of the subpatch's, or the reverse.
    first_channel = max(subpatch.first_channel, view.first_channel)
    num_channels = min(subpatch.num_channels, view.num_channels)
    if is_interleaved:  # the same runs hold all channels
        num_channels = 1
    for channel in range(first_channel, first_channel + num_channels):
        cutout_channel = view.first_stored_channel
        if not is_interleaved:
            cutout_channel = subpatch.recipe.cutout_channels[channel]
        for plane in range(subpatch.num_planes):
            offset = cutout_channel * channel_stride + plane * view.strides[PLANE]
            queue_runs(queue, start + offset, run_bytes, num_runs, run_stride)


@helper
def _lowest_address(first: int, count: int, stride: int) -> int:
    """The lowest of `count` evenly spaced addresses, whose stride may be negative."""
    return first + min(0, (count - 1) * stride)
