"""The fused engine's kernel: turn, convert and normalise a window, passing through memory once.

It works tile by tile. A tile is copied out of the window in long runs, into a buffer that stays in
the cache; rows of the output are then gathered from it, normalised, and stored in order. So a
transposition never strides through main memory.

Axes are (c, q, p, r): r is the output's fastest spatial axis; p is the window's, unless that is r.
"""

from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._native import floats
from dali_cosmo._native.jit import helper, kernel
from dali_cosmo._native.memory import (
    LINE,
    SHORT_RUN,
    Array,
    copy_runs,
    finish_streaming,
    memcpy,
    pointer,
    prefetch,
    start_of,
    stream,
)
from dali_cosmo._steps import run_on_row

C, Q, P, R = range(4)
_TILE_BYTES = 96 * 1024
_OVERRUN = 32
_ROW = 2048  # elements
_LEAST_RUN = 256  # bytes


class Box(NamedTuple):
    """A strided array, with strides in bytes."""

    address: int
    strides: tuple[int, ...]


class Tiling(NamedTuple):
    """How tiles are cut, and how they lie in the buffer. Strides there count elements."""

    extent_p: int
    extent_r: int
    runs_along_r: bool
    runs_hold_channels: bool
    rows_hold_channels: bool
    stride_c: int
    stride_p: int
    stride_r: int
    size: int


def plan_tiling(
    shape: tuple[int, ...], channels: int, itemsize: int, source: Box, target: Box
) -> Tiling:
    """`shape` is the output's; `channels` counts the window's."""
    step = [abs(stride) // itemsize for stride in source.strides]
    along = R if shape[P] == 1 or (shape[R] > 1 and step[R] < step[P]) else P
    across = P + R - along
    runs_hold_channels = channels == 1 or step[C] < step[along]
    rows_hold_channels = shape[C] > 1 and target.strides[C] < abs(target.strides[R])
    planes = 1 if runs_hold_channels else channels
    cell = max(1, step[along]) * itemsize * planes
    extent = {R: min(shape[R], max(1, _ROW // (shape[C] if rows_hold_channels else 1)))}
    if along == P:
        extent[R] = min(extent[R], 256)
    else:
        extent[R] = min(extent[R], max(1, _TILE_BYTES // cell))
    least = max(1, _LEAST_RUN * planes // cell) if along == P else 1
    extent[P] = min(shape[P], max(least, _TILE_BYTES // (extent[R] * cell)))
    run = (extent[along] - 1) * step[along] + (channels - 1) * step[C] * runs_hold_channels + 1
    # An odd number of cache lines, so that the runs do not all compete for the same cache sets.
    pitch = (-(-run * itemsize // LINE) | 1) * LINE // itemsize
    plane = pitch * extent[across]
    strides = {along: source.strides[along] // itemsize, across: pitch}
    return Tiling(
        extent_p=extent[P],
        extent_r=extent[R],
        runs_along_r=along == R,
        runs_hold_channels=runs_hold_channels,
        rows_hold_channels=rows_hold_channels,
        stride_c=step[C] if runs_hold_channels else plane,
        stride_p=strides[P],
        stride_r=strides[R],
        size=plane * planes,
    )


class _Runs(NamedTuple):
    """A tile, as evenly spaced runs in each of some planes of the window."""

    start: int
    planes: int
    per_plane: int
    stride: int
    size: int
    pitch: int  # in the buffer
    first: int  # the place there of the tile's first element, which mirroring puts last in its run


@helper
def _runs_of(
    start: int, source: Box, tiling: Tiling, channels: int, count_p: int, count_r: int, size: int
) -> _Runs:
    if tiling.runs_along_r:
        cells, step = count_r, tiling.stride_r
        count, pitch, stride = count_p, tiling.stride_p, source.strides[P]
    else:
        cells, step = count_p, tiling.stride_p
        count, pitch, stride = count_r, tiling.stride_r, source.strides[R]
    first = max(0, -step) * (cells - 1)
    run = (cells - 1) * abs(step) + 1
    if tiling.runs_hold_channels:
        run, channels = run + (channels - 1) * tiling.stride_c, 1
    return _Runs(start - first * size, channels, count, stride, run * size, pitch * size, first)


@helper
def _stage(tile: Array, runs: _Runs, source: Box, tiling: Tiling) -> None:
    for plane in range(runs.planes):
        to = start_of(tile) + plane * tiling.stride_c * tile.itemsize
        start = runs.start + plane * source.strides[C]
        copy_runs(to, runs.pitch, start, runs.stride, runs.per_plane, runs.size)


@helper
def _widen(value: Any, table: Array | bool | None) -> Any:
    if table is None:
        return value
    if isinstance(table, bool):
        return floats.from_float16_bits(value)
    return table[np.uintp(value)]


@helper
def _load(
    row: Array,
    count: int,
    start: int,
    like: Array,
    step: int,
    offsets: Array,
    table: Array | bool | None,
) -> None:
    """Gather a row, whose elements are `step` apart or, if that is 0, at `offsets`."""
    values = pointer(start, like)
    if step == 1:
        for i in range(count):
            row[i] = _widen(values[i], table)
    elif step == -1:
        for i in range(count):
            row[i] = _widen(values[-i], table)
    else:
        for i in range(count):
            row[i] = _widen(values[offsets[i]], table)


@helper
def _line_up(to: int, start: int, stride: int, cells: int, size: int) -> None:
    """Put scattered cells side by side, in moves that may overrun each by up to 31 bytes."""
    if size <= 32:
        for cell in range(cells):
            memcpy(to + cell * size, start + cell * stride, 32)
    else:
        for cell in range(cells):
            for at in range(0, size, 32):
                memcpy(to + cell * size + at, start + cell * stride + at, 32)


@helper
def _store(to: int, row: Array, count: int, narrow: Array, as_float16: bool | None) -> None:
    if as_float16 is not None:
        for i in range(count):
            narrow[i] = floats.float16_bits(row[i])
    elif narrow.itemsize < row.itemsize:
        for i in range(count):
            narrow[i] = row[i]
    finished = start_of(narrow) if narrow.itemsize < row.itemsize else start_of(row)
    stream(to, finished, count * narrow.itemsize)


@helper
def _total(row: Array, count: int) -> float:
    a = b = c = d = 0.0
    for i in range(0, count - 3, 4):
        a, b, c, d = a + row[i], b + row[i + 1], c + row[i + 2], d + row[i + 3]
    for i in range(count & ~3, count):
        a += row[i]
    return a + b + c + d


@helper
def _spread(spread: Array, numbers: Array, first: int, width: int) -> None:
    """Lay out the steps' numbers as a row has its channels: `width` of them from `first`."""
    for step in range(spread.shape[0]):
        for number in range(3):
            for channel in range(width):
                value = numbers[step, number, first + channel]
                for i in range(channel, spread.shape[2], width):
                    spread[step, number, i] = value


@kernel
def transform(
    source: Box,
    target: Box,
    shape: tuple[int, ...],
    channels: int,
    picks: Array,
    tiling: Tiling,
    source_like: Array,
    work_like: Array,
    target_like: Array,
    table: Array | bool | None,
    codes: Array | None,
    numbers: Array,
    as_float16: bool | None,
    only_sum: bool,
) -> float:
    """Write the target, or with `only_sum` give the sum of what would be written.

    `table` maps stored bits to values; True means that they are float16's. The steps `codes`
    follow, with `numbers[step, :, channel]`.
    """
    width = shape[C] if tiling.rows_hold_channels else 1
    length = tiling.extent_r * width
    tile = np.empty(tiling.size + _OVERRUN, source_like.dtype)
    lined_up = np.empty(length + _OVERRUN, source_like.dtype)
    row, narrow = np.empty(length, work_like.dtype), np.empty(length, target_like.dtype)
    offsets = np.empty(length, np.int32)
    has_whole_cells = width > 1
    for i in range(length):
        offsets[i] = i // width * tiling.stride_r
        if width > 1:
            offsets[i] += picks[i % width] * tiling.stride_c
            has_whole_cells &= picks[i % width] * tiling.stride_c == i % width
    step = tiling.stride_r if width == 1 else int(has_whole_cells)
    size = tile.itemsize
    spread = np.empty((len(numbers), 3, length), work_like.dtype)
    spread_for = -1
    total = 0.0
    for q in range(shape[Q]):
        for p in range(0, shape[P], tiling.extent_p):
            for r in range(0, shape[R], tiling.extent_r):
                count_p = min(tiling.extent_p, shape[P] - p)
                count_r = min(tiling.extent_r, shape[R] - r)
                start = source.address + q * source.strides[Q] + p * source.strides[P]
                start += r * source.strides[R]
                runs = _runs_of(start, source, tiling, channels, count_p, count_r, size)
                _stage(tile, runs, source, tiling)
                corner = target.address + q * target.strides[Q] + p * target.strides[P]
                corner += r * target.strides[R]
                count = count_r * width
                for c in range(0, shape[C], width):
                    ahead = (
                        runs.start
                        + source.strides[Q]
                        + picks[c] * source.strides[C] * (runs.planes > 1)
                    )
                    at = runs.first + (picks[c] * tiling.stride_c if width == 1 else 0)
                    if codes is not None and spread_for != c:
                        _spread(spread, numbers, c, width)
                        spread_for = c
                    for line in range(count_p):
                        # A run of the next plane arrives while this row is worked on.
                        if runs.size <= SHORT_RUN and line < runs.per_plane:
                            prefetch(ahead + line * runs.stride, runs.size)
                        place = at + line * tiling.stride_p
                        address = start_of(tile) + place * size
                        if has_whole_cells and tiling.stride_r != width:
                            stride = tiling.stride_r * size
                            _line_up(start_of(lined_up), address, stride, count_r, width * size)
                            address = start_of(lined_up)
                        _load(row, count, address, tile, step, offsets, table)
                        if codes is not None:
                            run_on_row(row, count, codes, spread)
                        if only_sum:
                            total += _total(row, count)
                        else:
                            to = corner + c * target.strides[C] + line * target.strides[P]
                            _store(to, row, count, narrow, as_float16)
    finish_streaming()
    return total
