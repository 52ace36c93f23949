"""Turns, converts and normalises one tile, passing through main memory once.

The axes are named for their roles. c is the channels. r is the output's fastest axis in space or
time. p is the window's fastest, or the output's next if that is r. q is the remaining one. 3D data
with time has one more, the outer axis, over which the caller loops.

A *stage* is a block of the tile in p and r that fits the CPU cache. One is worked on while the next
is prefetched. Unless it is already in the output's order, it is first copied in long runs into a
buffer, so that a transposition never strides through main memory. Its *lines* (cells along r) are
then gathered into a *row* buffer, normalised there and stored.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._host import floats
from dali_cosmo._host.steps import GUARD, has_strays, run_on_row
from dali_cosmo._native.jit import compile_for_call, helper
from dali_cosmo._native.memory import (
    copy_runs,
    memcpy,
    pointer,
    prefetch,
    record_at,
    start_of,
    stream,
    transpose,
)

C, Q, P, R, OUTER = range(5)
AS_NUMBER, AS_FLOAT16, BY_TABLE = range(3)  # how a stored value is converted on loading
IN_PLACE, COPIED, TRANSPOSED = range(3)  # how a stage is held
_OVERRUN = 32
_ROW = 512  # short lines are normalised together, up to this many values at a time

# The arguments for transforming one tile of one field.
JOB = np.dtype(
    [
        # Addresses of the tile, its output and the next tile; and the number of window channels.
        *((name, np.int64) for name in ("start", "to", "following", "channels")),
        *((name, np.int64, 5) for name in ("shape", "strides", "to_strides")),
        # Addresses: of the steps, of their `numbers[step, :, channel]`, of the window's channel for
        # each delivered one, and of the table from stored bits to values.
        *((name, np.int64) for name in ("codes", "numbers", "picks", "table", "num_steps")),
        # A stage: its extents, how it is held, its strides and size in elements, and the number
        # of channels that are interleaved in a line (`width`).
        *((name, np.int64) for name in ("extent_p", "extent_r", "stride_c", "stride_p")),
        *((name, np.int64) for name in ("stride_r", "staging", "pitch", "staged", "width")),
        *((name, np.int64) for name in ("runs_along_r", "runs_hold_channels", "only_sums")),
        # With `only_sums`, each value that would be written is added to `total`, times `scale`.
        *((name, np.float64) for name in ("total", "scale")),
        ("strays", np.int64),  # set if a `GUARD` step met a value outside its range
    ]
)
_JOB = np.zeros(0, JOB)


class _Runs(NamedTuple):
    """A stage's bytes in the tile: evenly spaced runs, in one plane or in a plane per channel."""

    start: int
    planes: int
    per_plane: int
    stride: int
    size: int


@helper
def _runs_of(job: Any, q: int, p: int, r: int, size: int) -> _Runs:
    strides, along, across = job.strides, P, R
    cells, count = min(job.extent_p, job.shape[P] - p), min(job.extent_r, job.shape[R] - r)
    if job.runs_along_r:
        cells, count, along, across = count, cells, R, P
    span = (cells - 1) * strides[along]
    start = job.start + q * strides[Q] + p * strides[P] + r * strides[R] + min(0, span)
    run, planes = abs(span) + size, job.channels
    if job.runs_hold_channels:
        run, planes = run + (job.channels - 1) * strides[C], 1
    return _Runs(start, planes, count, strides[across], run)


@helper
def _runs_after(job: Any, q: int, p: int, r: int, size: int) -> _Runs:
    if r + job.extent_r < job.shape[R]:
        return _runs_of(job, q, p, r + job.extent_r, size)
    if p + job.extent_p < job.shape[P]:
        return _runs_of(job, q, p + job.extent_p, 0, size)
    if q + 1 < job.shape[Q]:
        return _runs_of(job, q + 1, 0, 0, size)
    first = _runs_of(job, 0, 0, 0, size)
    return _Runs(job.following, 1, first.per_plane, first.size, first.size)


@helper
def _stage(stage: Array, runs: _Runs, job: Any, count_p: int, count_r: int) -> int:
    """Buffer a stage if needed. Gives its first cell's address, which ends a run if mirrored."""
    size = stage.itemsize
    first = size * max(
        0, (1 - count_r) * job.stride_r if job.runs_along_r else (1 - count_p) * job.stride_p
    )
    if job.staging == IN_PLACE:
        return int(runs.start + first)
    for plane in range(runs.planes):
        to, pitch = start_of(stage) + plane * job.stride_c * size, job.pitch * size
        start = runs.start + plane * job.strides[C]
        if job.staging == COPIED:
            copy_runs(to, pitch, start, runs.stride, runs.per_plane, runs.size)
        elif min(count_p, count_r) >= 8:
            transpose(to, pitch, start, runs.stride, count_r, count_p, stage)
        else:
            for r in range(count_r):
                copy_runs(to + r * size, pitch, start + r * runs.stride, size, count_p, size)
    return int(start_of(stage) + first)


@helper
def _widen(value: Any, table: Any, is_float16: bool | None) -> Any:
    """Convert a stored value. Numba compiles away the branches whose argument is None."""
    if table is not None:
        return table[np.uintp(value)]
    if is_float16 is not None:
        return floats.from_float16_bits(value)
    return value


@helper
def _load(
    row: Any, count: int, start: int, like: Array, step: int, offsets: Array, how: Any
) -> None:
    """Gather one line. Its elements are adjacent if `step` is 1 or -1, and else at `offsets`."""
    values = pointer(start, like)
    if step == 1:
        for i in range(count):
            row[i] = _widen(values[i], how[0], how[1])
    elif step == -1:
        for i in range(count):
            row[i] = _widen(values[-i], how[0], how[1])
    else:
        for i in range(count):
            row[i] = _widen(values[offsets[i]], how[0], how[1])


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
def _finished(row: Array, count: int, narrow: Array, as_float16: bool | None) -> int:
    """Convert the row to the delivered type if that is narrower, and give the result's address."""
    if as_float16 is not None:
        for i in range(count):
            narrow[i] = floats.float16_bits(row[i])
    elif narrow.itemsize < row.itemsize:
        for i in range(count):
            narrow[i] = row[i]
    return start_of(narrow) if narrow.itemsize < row.itemsize else start_of(row)


@helper
def _total(row: Array, count: int, scale: float) -> float:
    a = b = c = d = 0.0
    for i in range(0, count - 3, 4):
        a, b = a + row[i] * scale, b + row[i + 1] * scale
        c, d = c + row[i + 2] * scale, d + row[i + 3] * scale
    for i in range(count & ~3, count):
        a += row[i] * scale
    return a + b + c + d


@helper
def _spread(spread: Array, job: Any, first: int) -> None:
    """Repeat the steps' parameters along a line, for the `width` channels from `first` on."""
    numbers, width = pointer(job.numbers, np.float64), job.width
    for step in range(spread.shape[0]):
        for number in range(3):
            for channel in range(width):
                value = numbers[(step * 3 + number) * job.shape[C] + first + channel]
                for i in range(channel, spread.shape[2], width):
                    spread[step, number, i] = value


@functools.cache
def transform_for(stored: str, taken: int, work: str, delivered: str, has_steps: bool) -> int:
    """Compile a function for these number types that runs a `JOB`, and give its address."""
    as_float16 = True if delivered == "float16" else None
    stored_type, work_type = np.dtype(stored).type, np.dtype(work).type
    delivered_type = np.uint16 if as_float16 else np.dtype(delivered).type
    by_table, is_half = taken == BY_TABLE, True if taken == AS_FLOAT16 else None

    def transform(address: int) -> int:
        job = record_at(address, _JOB)
        shape, to_strides, width = job.shape, job.to_strides, job.width
        codes, picks = pointer(job.codes, np.int64), pointer(job.picks, np.int64)
        length, table = job.extent_r * width, pointer(job.table, np.float32)
        stage = np.empty(job.staged + _OVERRUN, stored_type)
        lined_up = np.empty(length + _OVERRUN, stored_type)
        together = max(1, _ROW // length)
        row = np.empty(together * length, work_type)
        narrow = np.empty(together * length, delivered_type)
        spread, spread_for = np.empty((job.num_steps, 3, length), work_type), -1
        offsets, has_whole_cells = np.empty(length, np.int32), width > 1
        for channel in range(width):
            offset = picks[channel] * job.stride_c if width > 1 else 0
            has_whole_cells &= offset == channel
            for cell in range(job.extent_r):
                offsets[cell * width + channel] = cell * job.stride_r + offset
        step, size = job.stride_r if width == 1 else int(has_whole_cells), stage.itemsize
        for q in range(shape[Q]):
            for p in range(0, shape[P], job.extent_p):
                for r in range(0, shape[R], job.extent_r):
                    count_p = min(job.extent_p, shape[P] - p)
                    count_r = min(job.extent_r, shape[R] - r)
                    corner = job.to + q * to_strides[Q] + p * to_strides[P] + r * to_strides[R]
                    start = _stage(stage, _runs_of(job, q, p, r, size), job, count_p, count_r)
                    ahead, count = _runs_after(job, q, p, r, size), count_r * width
                    for c in range(0, shape[C], width):
                        channel = start + (picks[c] * job.stride_c * size if width == 1 else 0)
                        coming = ahead.start + picks[c] * job.strides[C] * (ahead.planes > 1)
                        asked = 0 if c == 0 or ahead.planes > 1 else ahead.per_plane
                        if has_steps and spread_for != c:
                            _spread(spread, job, c)
                            spread_for = c
                        for line in range(0, count_p, together):
                            lines = min(together, count_p - line)
                            while asked * count_p < (line + lines) * ahead.per_plane:
                                prefetch(coming + asked * ahead.stride, ahead.size)
                                asked += 1
                            for i in range(lines):
                                first = channel + (line + i) * job.stride_p * size
                                if has_whole_cells and job.stride_r != width:
                                    stride, cell = job.stride_r * size, width * size
                                    _line_up(start_of(lined_up), first, stride, count_r, cell)
                                    first = start_of(lined_up)
                                to = pointer(start_of(row) + i * count * row.itemsize, row)
                                if by_table:
                                    _load(to, count, first, stage, step, offsets, (table, None))
                                else:
                                    _load(to, count, first, stage, step, offsets, (None, is_half))
                            if has_steps:
                                for n in range(job.num_steps):
                                    cells = lines * count
                                    if codes[n] == GUARD:
                                        job.strays |= has_strays(row, cells, count, spread, n)
                                    else:
                                        run_on_row(row, cells, count, codes[n], spread, n)
                            if job.only_sums:
                                job.total += _total(row, lines * count, job.scale)
                                continue
                            done = _finished(row, lines * count, narrow, as_float16)
                            out, run = corner + c * to_strides[C], count * narrow.itemsize
                            for i in range(lines):
                                stream(out + (line + i) * to_strides[P], done + i * run, run)
        return 1

    # Each variant needs its own name, since its compiled symbol is looked up by name.
    transform.__qualname__ = f"transform_{stored}_{taken}_{work}_{delivered}_{has_steps}"
    return compile_for_call(transform)
