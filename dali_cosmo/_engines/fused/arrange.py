"""Kernels that put a strip's cells in the output's order. They never read beyond a cell."""

from typing import Any

from dali_cosmo._engines.fused.prefetch import ask
from dali_cosmo._engines.fused.records import SQUARE, Move
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import load, memcpy, store


@Kernel
def move_cells(move: Move, *, size: int, channels: int, is_packed: bool) -> None:
    """Move `size` bytes for each of the picked channels. If `is_packed`, they end side by side."""
    offsets, start, to = _offsets(move, size, channels, is_packed), move.start, move.to
    count, by, to_by, row_by, row_to_by = (
        move.count,
        move.by,
        move.to_by,
        move.row_by,
        move.row_to_by,
    )
    for row in range(move.rows):
        read_at, target = start + row * row_by, to + row * row_to_by
        for cell in range(count):
            for offset, to_offset in offsets:
                memcpy(target + cell * to_by + to_offset, read_at + cell * by + offset, size)


def _offsets(move: Move, size: int, channels: int, is_packed: bool) -> list[tuple[Any, Any]]:
    to_by = size if is_packed else move.to_by_c
    return [(move.picks[c] * move.by_c, c * to_by) for c in range(channels)]


@Kernel
def transpose(move: Move, *, size: int) -> None:
    """As `move_cells` for adjacent values, in squares. Both sides must have `SQUARE` or more."""
    count, rows, row_by = move.count, move.rows, move.row_by
    start, to, to_by = move.start + move.picks[0] * move.by_c, move.to, move.to_by
    if move.by < 0:
        start, to, to_by = start - (count - 1) * size, to + (count - 1) * to_by, -to_by
    asked, listed = move.ahead.asked, move.ahead.listed
    for first_row in range(0, rows, SQUARE):
        for first_cell in range(0, count, SQUARE):
            if first_cell & SQUARE == 0:  # the other half is asked for with the lines
                asked = ask(asked, listed)
            row, cell = min(first_row, rows - SQUARE), min(first_cell, count - SQUARE)
            read_at = start + row * row_by + cell * size
            _transpose_square(to + cell * to_by + row * size, to_by, read_at, row_by, size)
    move.ahead.asked = asked


def _transpose_square(to: Any, to_stride: Any, start: Any, stride: Any, size: int) -> None:
    """Shuffles are cheap only within each half of a vector, so the loads cross the halves."""
    singles, pairs = [0, 8, 1, 9, 4, 12, 5, 13], [0, 1, 8, 9, 4, 5, 12, 13]

    def mixed(one: Any, other: Any, lanes: list[int]) -> list[Any]:
        return [one.shuffled([lane + by for lane in lanes], other) for by in (0, 2)]

    for first in (0, 4):
        fours = [load(start + row * stride + first * size, f"u{size}", 4) for row in range(8)]
        a, b, c, d = (fours[row].shuffled(range(8), fours[row + 4]) for row in range(4))
        halves = zip(mixed(a, b, singles), mixed(c, d, singles), strict=True)
        for place, column in enumerate(each for half in halves for each in mixed(*half, pairs)):
            store(to + (first + place) * to_stride, column)
