"""The innermost loop: loads a vector, converts and normalises it in registers, and streams it out.

It is compiled for each `Variant`. The steps' parameters are rows of the working type, three for
each step, in which the channels' numbers repeat just as they do along a line.
"""

from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import LINE
from dali_cosmo._engines.fused import floats
from dali_cosmo._engines.fused.records import LANES, Lines
from dali_cosmo._engines.fused.steps import STEPS
from dali_cosmo._native.compiler import Kernel
from dali_cosmo._native.memory import Numbers, load, memcpy, on_stack, prefetch, store, stream
from dali_cosmo._native.translate import helper
from dali_cosmo._native.values import as_value, vector, where
from dali_cosmo._spec.steps import DivideByMean, Step

_LANE_NUMBERS = range(LANES)


class Variant(NamedTuple):
    stored: np.dtype[Any]
    work: np.dtype[Any]
    delivered: np.dtype[Any] | None  # None keeps the stored bits
    has_table: bool = False
    steps: tuple[type[Step], ...] = ()
    is_guarded: bool = False  # whether two more rows of parameters hold a safe range
    only_sums: bool = False

    @property
    def out_size(self) -> int:
        return (self.stored if self.delivered is None else self.delivered).itemsize


class _Context(NamedTuple):
    """Read from `Lines` once, since any store could change that, for all the compiler knows."""

    table: Numbers
    is_backwards: Any
    numbers: Any
    numbers_per_row: Any
    factors: list[list[Any]]
    scale: Any


@Kernel
def finish_lines(job: Lines, *, how: Variant) -> None:
    own, count, width, size = _context(job, how), job.count, job.width, how.stored.itemsize
    by, advance = where(own.is_backwards, -size, size), LANES % width
    total, strays = as_value(0.0, np.float64, LANES), as_value(False, bool, LANES)
    runs, run_size, run, ahead, run_end = job.runs, job.run_size, job.run, job.ahead, job.run_end
    for line in range(job.lines):
        start, to = job.start + line * job.pitch, job.to + line * job.to_pitch
        head = min(count, -to % min(LINE, LANES * how.out_size) // how.out_size)
        tail = head + (count - head) // LANES * LANES
        phase = head % width if head else 0
        for i in range(head, tail, LANES):
            for _ in _lines_ahead(size):
                if ahead >= run_end and runs[run]:
                    ahead, run_end, run = runs[run] & -LINE, runs[run] + run_size, run + 1
                prefetch(ahead)
                ahead += LINE if ahead < run_end else 0
            result, x, is_stray = _finished(start + i * by, phase, own, how)
            strays |= is_stray
            phase += advance - (width if phase + advance >= width else 0)
            if how.only_sums:
                total += x.astype(np.float64) * own.scale
            else:
                stream(to + i * how.out_size, result)
        # What lies outside the aligned vectors goes through a buffer.
        for end in range(2 if head or tail < count else 0):
            first, length = tail if end else 0, count - tail if end else head
            padded = _padded(start + first * by, length, own, size)
            last, y, is_outside = _finished(padded, first % width, own, how)
            is_real = vector(_LANE_NUMBERS) < length
            strays |= is_real & is_outside
            if how.only_sums:
                total += where(is_real, y.astype(np.float64) * own.scale, 0.0)
            else:
                buffer = on_stack(LANES * how.out_size)
                store(buffer, last)
                memcpy(to + first * how.out_size, buffer, length * how.out_size)
    job.run, job.ahead, job.run_end = run, ahead, run_end
    job.has_strays |= strays.any()
    if how.only_sums:
        job.total += _sum(total)


def _lines_ahead(itemsize: int) -> range:
    return range(-(-LANES * itemsize // LINE))


def _sum(values: Any) -> Any:
    return sum(values[lane] for lane in range(LANES))


def _context(job: Lines, how: Variant) -> _Context:
    factors = Numbers(job.factors, np.float64)
    means = range(how.steps.count(DivideByMean))
    pairs = [[factors[2 * mean + i].astype(how.work) for i in (0, 1)] for mean in means]
    table, is_backwards = Numbers(job.table, np.float32), job.is_backwards != 0
    return _Context(table, is_backwards, job.numbers, job.numbers_per_row, pairs, job.scale)


def _padded(start: Any, length: Any, own: _Context, size: int) -> Any:
    """Copy the next few values to where a whole vector can be loaded in their direction."""
    store(buffer := on_stack(LANES * size), as_value(0, np.uint8, LANES * size))
    back = where(own.is_backwards, (length - 1) * size, 0)
    first = buffer + where(own.is_backwards, (LANES - 1) * size, 0)
    memcpy(first - back, start - back, length * size)
    return first


def _finished(start: Any, phase: Any, own: _Context, how: Variant) -> tuple[Any, Any, Any]:
    """The vector from here: as delivered, as worked on, and which lanes lie outside the range."""

    def row(number: int) -> Any:
        at = own.numbers + number * own.numbers_per_row + phase * how.work.itemsize
        return load(at, how.work, LANES)

    loaded, factors = _either_way(start, own, how), iter(own.factors)
    if how.stored == np.float16 and not how.has_table:
        x = floats.from_float16_bits(loaded).astype(how.work)
    else:
        x = loaded.astype(how.work)
    for place, step in enumerate(how.steps):
        numbers = next(factors) if step is DivideByMean else [row(3 * place + i) for i in range(3)]
        x = STEPS[step](x, *numbers)
    last = 3 * len(how.steps)
    is_stray = (x < row(last)) | (x > row(last + 1)) if how.is_guarded else False
    if how.delivered is None:
        return loaded, x, is_stray
    is_half = how.delivered == np.float16
    return floats.float16_bits(x) if is_half else x.astype(how.delivered), x, is_stray


@helper
def _either_way(start: int, own: _Context, how: Variant) -> Any:
    return _loaded(start, -1, own, how) if own.is_backwards else _loaded(start, 1, own, how)


def _loaded(start: Any, direction: int, own: _Context, how: Variant) -> Any:
    size = how.stored.itemsize
    if how.has_table:
        keys = Numbers(start, f"u{size}")
        return vector([own.table[keys[direction * lane]] for lane in range(LANES)])
    dtype = np.uint16 if how.stored == np.float16 else how.stored
    if direction > 0:
        return load(start, dtype, LANES)
    return load(start - (LANES - 1) * size, dtype, LANES).shuffled(range(LANES)[::-1])
