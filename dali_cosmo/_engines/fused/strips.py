"""The kernel that transforms one subpatch, by handing its lines to `transform_lines`.

That takes only lines whose values adjoin in memory, in the output's order or its reverse. Where the
source has no such lines, they are made first: a strip (16 to 64 lines) at a time is copied to a
buffer that stays in the CPU's cache.

    source ---------------------------------------> transform_lines --> output
    source --> arrange.py --> the strip buffer ---> transform_lines --> output

The subpatch is always `job.waiting`: `kernel.py` lets each wait until the next can be prefetched.
`records.py` explains the axes CHANNEL, PLANE, LINE and CELL. All functions here are inlined, and
`@helper` marks those that may branch or loop on values known only at run time.
"""

from typing import Any

from dali_cosmo._arrays import CACHE_LINE
from dali_cosmo._engines.fused.prefetch import prefetch_remaining_spans
from dali_cosmo._engines.fused.records import (
    CELL,
    CHANNEL,
    LINE,
    MAX_CHANNELS_PER_COPY,
    MAX_STRIP_LINES,
    MIN_STRIP_LINES,
    NULL,
    PLANE,
    SQUARE_SIDE,
    WORD_BYTES,
    CopyJob,
    OutputView,
    TransformJob,
    corner_offset,
    round_down,
)
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, call, on_stack
from dali_cosmo._jit.translate import helper

_WANTED_STRIP_BYTES = 2**14  # where lines are short, a strip has as many as fill this


@Kernel
def run_waiting_subpatch(job: TransformJob) -> None:
    """Transform the waiting subpatch, if there is one, and prefetch all that is queued."""
    if job.waiting.transform_lines != NULL:
        _transform_subpatch(job)
    prefetch_remaining_spans(job.lines.prefetch_queue)


@helper
def _transform_subpatch(job: TransformJob) -> None:
    """Transform the waiting subpatch the fastest way, and flag its sample if it may overflow."""
    subpatch = job.waiting
    recipe = subpatch.recipe
    view = subpatch.views  # the first of them
    itemsize = job.itemsize
    channels_per_cell = recipe.channels_per_cell

    lines = job.lines
    lines.channels_per_cell = channels_per_cell
    lines.values_per_line = subpatch.num_planes * subpatch.num_cells * channels_per_cell
    lines.target_stride = recipe.output_strides[LINE]
    lines.lookup_table = recipe.lookup_table
    lines.parameters_per_row = recipe.parameters_per_row
    lines.is_out_of_range = False

    # A cell is whole if the source has its values side by side, just as the output has them.
    are_channels_in_order = subpatch.num_views == 1 and recipe.are_channels_consecutive != 0
    do_channels_adjoin = are_channels_in_order and view.strides[CHANNEL] == itemsize
    has_whole_cells = channels_per_cell == 1 or do_channels_adjoin
    is_forwards = view.strides[CELL] == channels_per_cell * itemsize
    is_backwards = channels_per_cell == 1 and view.strides[CELL] == -itemsize
    if has_whole_cells and subpatch.num_planes == 1 and (is_forwards or is_backwards):
        _transform_from_source(job, is_backwards)
    else:
        _transform_in_strips(job, has_whole_cells)

    if lines.is_out_of_range:
        subpatch.out_of_range[0] = True
        job.is_any_out_of_range = True


@helper
def _transform_from_source(job: TransformJob, is_backwards: Any) -> None:
    """Transform all lines of the waiting subpatch straight from where they lie."""
    subpatch = job.waiting
    view = subpatch.views  # it has only one
    lines = job.lines
    lines.source_stride = view.strides[LINE]
    lines.is_backwards = is_backwards
    lines.num_lines = subpatch.num_lines
    corner = view.start + corner_offset(subpatch, view.strides)
    stop_channel = subpatch.first_channel + subpatch.num_channels
    for channel in range(subpatch.first_channel, stop_channel, lines.channels_per_cell):
        cutout_channel = subpatch.recipe.cutout_channels[channel]
        lines.source = corner + cutout_channel * view.strides[CHANNEL]
        _call_transform_lines(job, channel, 0)


@helper
def _transform_in_strips(job: TransformJob, has_whole_cells: Any) -> None:
    """Transform the waiting subpatch a strip at a time, through the strip buffer.

    The buffer holds a strip's lines for one channel after the other. If the output's channels are
    interleaved, it has a single set of lines, in which they are interleaved too.
    """
    subpatch = job.waiting
    lines = job.lines
    cells_per_line = subpatch.num_planes * subpatch.num_cells
    bytes_per_line = cells_per_line * subpatch.num_channels * job.itemsize
    wanted_lines = round_down(_WANTED_STRIP_BYTES // bytes_per_line, MIN_STRIP_LINES)
    lines_per_strip = min(subpatch.num_lines, max(MIN_STRIP_LINES, wanted_lines), MAX_STRIP_LINES)

    # Lines lie an odd number of cache lines apart, so that they do not compete for cache sets.
    cache_lines = (lines.values_per_line * job.itemsize + CACHE_LINE - 1) // CACHE_LINE
    lines.source_stride = (cache_lines | 1) * CACHE_LINE
    lines.is_backwards = False
    channel_stride = lines.source_stride * lines_per_strip + CACHE_LINE

    for first_line in range(0, subpatch.num_lines, lines_per_strip):
        lines.num_lines = min(lines_per_strip, subpatch.num_lines - first_line)
        for number in range(subpatch.num_views):
            view = subpatch.views[number]
            _copy_to_strip_buffer(job, view, first_line, channel_stride, has_whole_cells)
        for channel in range(0, subpatch.num_channels, lines.channels_per_cell):
            lines.source = job.strip_buffer + channel * channel_stride
            _call_transform_lines(job, subpatch.first_channel + channel, first_line)


def _call_transform_lines(job: TransformJob, channel: Any, first_line: Any) -> None:
    """Point `job.lines`, whose source is set, at a channel's target and parameters, and run it."""
    subpatch = job.waiting
    recipe = subpatch.recipe
    lines = job.lines
    offset = first_line * recipe.output_strides[LINE] + channel * recipe.output_strides[CHANNEL]
    first_parameter = channel * recipe.parameters_per_channel
    lines.target = subpatch.target + offset
    lines.parameters = recipe.parameters + first_parameter * recipe.parameter_itemsize
    lines.packing_operands = subpatch.packing_operands + first_parameter * WORD_BYTES
    # That kernel is in `lines.py`.
    call(subpatch.transform_lines, lines)


@helper
def _copy_to_strip_buffer(
    job: TransformJob, view: OutputView, first_line: int, channel_stride: int, has_whole_cells: Any
) -> None:
    """Copy one view's channels of the strip that begins at `first_line` to the strip buffer."""
    subpatch = job.waiting
    recipe = subpatch.recipe
    copy = CopyJob(on_stack(CopyJob.dtype.itemsize))
    cell_bytes = recipe.channels_per_cell * job.itemsize
    _describe_grid(copy, job, view, cell_bytes)
    copy.prefetch_queue = job.lines.prefetch_queue
    copy.source_channel_stride = view.strides[CHANNEL]
    if recipe.channels_per_cell > 1:
        copy.target_channel_stride = job.itemsize
    else:
        copy.target_channel_stride = channel_stride

    # The channels that both have. Either the view has all of the subpatch's, or the reverse.
    first_channel = max(subpatch.first_channel, view.first_channel)
    num_channels = min(subpatch.num_channels, view.num_channels)
    if has_whole_cells and subpatch.num_channels == recipe.channels_per_cell:
        channels_per_copy = num_channels
        kernel = _choose_kernel_for_whole_cells(copy, job, view)
    else:
        channels_per_copy = recipe.channels_per_copy[min(num_channels, MAX_CHANNELS_PER_COPY)]
        kernel = recipe.copy_channels[channels_per_copy]

    corner = view.start + corner_offset(subpatch, view.strides)
    source = corner + first_line * view.strides[LINE]
    for num_copied in range(0, num_channels, channels_per_copy):
        # A kernel copies a fixed number of channels, so the last call may overlap the one before.
        channel = first_channel + min(num_copied, num_channels - channels_per_copy)
        target = job.strip_buffer + (channel - subpatch.first_channel) * copy.target_channel_stride
        copy.cutout_channels = Numbers(recipe.cutout_channels.at + channel * WORD_BYTES)
        for plane in range(subpatch.num_planes):  # their lines are joined end to end
            copy.source = source + plane * view.strides[PLANE]
            copy.target = target + plane * subpatch.num_cells * cell_bytes
            call(kernel, copy)


@helper
def _describe_grid(copy: CopyJob, job: TransformJob, view: OutputView, cell_bytes: int) -> None:
    """Set a copy's rows and columns, so that it reads the source in the order of its memory."""
    lines = job.lines
    if view.is_transposed:
        copy.num_columns = lines.num_lines
        copy.source_column_stride = view.strides[LINE]
        copy.target_column_stride = lines.source_stride
        copy.num_rows = job.waiting.num_cells
        copy.source_row_stride = view.strides[CELL]
        copy.target_row_stride = cell_bytes
    else:
        copy.num_columns = job.waiting.num_cells
        copy.source_column_stride = view.strides[CELL]
        copy.target_column_stride = cell_bytes
        copy.num_rows = lines.num_lines
        copy.source_row_stride = view.strides[LINE]
        copy.target_row_stride = lines.source_stride


@helper
def _choose_kernel_for_whole_cells(copy: CopyJob, job: TransformJob, view: OutputView) -> Any:
    """The address of the fast `transpose` if it can do this copy, or else of the general kernel."""
    recipe = job.waiting.recipe
    if view.is_transposed and recipe.channels_per_cell == 1:
        has_a_square = min(copy.num_columns, copy.num_rows) >= SQUARE_SIDE
        if has_a_square and abs(copy.source_column_stride) == job.itemsize:
            return recipe.transpose
    return recipe.copy_whole_cells
