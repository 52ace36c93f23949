"""Kernels that copy a grid of cells to the strip buffer, and so put them in the output's order.

They copy bytes, whatever their number type, and never read beyond a cell. `strips.py` calls them.
Their keyword-only parameters are constants: a kernel is compiled for each combination.
"""

from typing import Any

from dali_cosmo._engines.fused.prefetch import prefetch_next_span
from dali_cosmo._engines.fused.records import SQUARE_SIDE, CopyJob
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import load, memcpy, store

_HALF_SIDE = SQUARE_SIDE // 2

# Shuffles of two vectors of 8 lanes, in which lanes 8 to 15 are those of the second. Each treats
# both halves of a vector alike: it interleaves their first two lanes, or their last two.
_INTERLEAVE_SINGLES = ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15])
_INTERLEAVE_PAIRS = ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15])


@Kernel
def copy_cells(copy: CopyJob, *, itemsize: int, num_channels: int, is_interleaved: bool) -> None:
    """Copy the first `num_channels` of `copy.cutout_channels`, in each cell of the grid.

    If `is_interleaved`, a cell's channels end up side by side. To copy whole cells, treat them as
    one channel whose `itemsize` is a cell's.
    """
    # Read the record once. For all the compiler knows, any store could change it.
    channel_offsets = _channel_offsets(copy, itemsize, num_channels, is_interleaved)
    source = copy.source
    target = copy.target
    num_columns = copy.num_columns
    source_column_stride = copy.source_column_stride
    target_column_stride = copy.target_column_stride
    source_row_stride = copy.source_row_stride
    target_row_stride = copy.target_row_stride
    for row in range(copy.num_rows):
        source_row = source + row * source_row_stride
        target_row = target + row * target_row_stride
        for column in range(num_columns):
            source_cell = source_row + column * source_column_stride
            target_cell = target_row + column * target_column_stride
            for source_offset, target_offset in channel_offsets:
                memcpy(target_cell + target_offset, source_cell + source_offset, itemsize)


def _channel_offsets(
    copy: CopyJob, itemsize: int, num_channels: int, is_interleaved: bool
) -> list[tuple[Any, Any]]:
    """For each channel to copy: its offset from a cell's address in the source and the target."""
    target_stride = copy.target_channel_stride
    if is_interleaved:
        target_stride = itemsize  # the same, but as a constant it lets the compiler join the stores
    offsets = []
    for channel in range(num_channels):
        source_offset = copy.cutout_channels[channel] * copy.source_channel_stride
        offsets.append((source_offset, channel * target_stride))
    return offsets


@Kernel
def transpose(copy: CopyJob, *, itemsize: int) -> None:
    """Copy one channel whose values adjoin along the source's rows and the target's columns.

    It works in squares of `SQUARE_SIDE`, so the grid must have at least so many rows and columns.
    """
    num_columns = copy.num_columns
    num_rows = copy.num_rows
    source = copy.source + copy.cutout_channels[0] * copy.source_channel_stride
    source_row_stride = copy.source_row_stride
    target = copy.target
    target_column_stride = copy.target_column_stride
    if copy.source_column_stride < 0:  # begin with the last column, so that loads run forwards
        source -= (num_columns - 1) * itemsize
        target += (num_columns - 1) * target_column_stride
        target_column_stride = -target_column_stride

    queue_head = copy.prefetch_queue.head
    queue_tail = copy.prefetch_queue.tail
    for unclamped_row in range(0, num_rows, SQUARE_SIDE):
        for unclamped_column in range(0, num_columns, SQUARE_SIDE):
            # Prefetch at every other square. `transform_lines` sees to the other half of the queue.
            if (unclamped_column & SQUARE_SIDE) == 0:
                queue_head = prefetch_next_span(queue_head, queue_tail)
            # The last square overlaps the one before, rather than reach beyond the grid.
            row = min(unclamped_row, num_rows - SQUARE_SIDE)
            column = min(unclamped_column, num_columns - SQUARE_SIDE)
            source_square = source + row * source_row_stride + column * itemsize
            target_square = target + column * target_column_stride + row * itemsize
            _transpose_square(
                source_square, source_row_stride, target_square, target_column_stride, itemsize
            )
    copy.prefetch_queue.head = queue_head


def _transpose_square(
    source: Any, source_stride: Any, target: Any, target_stride: Any, itemsize: int
) -> None:
    """Transpose 8 x 8 values in registers, four columns at a time.

    Shuffles are cheap only within each half of a vector, so the loads cross the halves. For the
    rows a to h, and the columns 0 to 3:

        loaded                      singles interleaved         pairs interleaved
        a0 a1 a2 a3 e0 e1 e2 e3     a0 b0 a1 b1 e0 f0 e1 f1     a0 b0 c0 d0 e0 f0 g0 h0
        b0 b1 b2 b3 f0 f1 f2 f3     a2 b2 a3 b3 e2 f2 e3 f3     a1 b1 c1 d1 e1 f1 g1 h1
        c0 c1 c2 c3 g0 g1 g2 g3     c0 d0 c1 d1 g0 h0 g1 h1     a2 b2 c2 d2 e2 f2 g2 h2
        d0 d1 d2 d3 h0 h1 h2 h3     c2 d2 c3 d3 g2 h2 g3 h3     a3 b3 c3 d3 e3 f3 g3 h3
    """
    for first_column in (0, _HALF_SIDE):
        half_rows = []
        for row in range(SQUARE_SIDE):
            address = source + row * source_stride + first_column * itemsize
            half_rows.append(load(address, f"u{itemsize}", _HALF_SIDE))
        loaded = []
        for row in range(_HALF_SIDE):
            loaded.append(half_rows[row].shuffle(range(SQUARE_SIDE), half_rows[row + _HALF_SIDE]))
        rows_ab = _interleave(loaded[0], loaded[1], _INTERLEAVE_SINGLES)
        rows_cd = _interleave(loaded[2], loaded[3], _INTERLEAVE_SINGLES)
        columns = _interleave(rows_ab[0], rows_cd[0], _INTERLEAVE_PAIRS)
        columns += _interleave(rows_ab[1], rows_cd[1], _INTERLEAVE_PAIRS)
        for number, column in enumerate(columns, first_column):
            store(target + number * target_stride, column)


def _interleave(first: Any, second: Any, shuffles: tuple[list[int], list[int]]) -> list[Any]:
    return [first.shuffle(lanes, second) for lanes in shuffles]
