"""The innermost loop: loads a vector, converts and normalises it in registers, and streams it out.

It is compiled for each `Variant`. The steps' parameters are rows of the working type, three for
each step, in which the channels' numbers repeat just as they do along a line.
"""

from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import CACHE_LINE
from dali_cosmo._engines.fused import floats
from dali_cosmo._engines.fused.prefetch import ask
from dali_cosmo._engines.fused.records import LANES, Lines
from dali_cosmo._engines.fused.steps import STEPS
from dali_cosmo._engines.packed import IS_VALID, SCALINGS
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, load, memcpy, on_stack, store, stream
from dali_cosmo._jit.translate import helper
from dali_cosmo._jit.values import FLOAT, as_value, vector, where
from dali_cosmo._spec.steps import DivideByMean, Step

_LANE_NUMBERS = range(LANES)
_VALUES_PER_ASK = 4 * LANES


class Variant(NamedTuple):
    stored: np.dtype[Any]
    work: np.dtype[Any]
    delivered: np.dtype[Any] | None  # None keeps the stored bits
    has_table: bool = False
    steps: tuple[type[Step], ...] = ()
    is_guarded: bool = False  # whether two more rows of parameters hold a safe range
    only_sums: bool = False
    is_planar: bool = False  # whether a line is all of one channel
    unpacking: tuple[str, ...] = ()  # the kinds of numbers in a sample's packing
    unpacked: np.dtype[Any] | None = None

    @property
    def out_size(self) -> int:
        return (self.stored if self.delivered is None else self.delivered).itemsize

    @property
    def alignment(self) -> int:
        return min(CACHE_LINE, LANES * self.out_size)


class _Context(NamedTuple):
    """Read from `Lines` once, since any store could change that, for all the compiler knows."""

    table: Numbers
    is_backwards: Any
    numbers: Any
    packing: Any
    numbers_per_row: Any
    factors: list[list[Any]]
    scale: Any


@Kernel
def transform_lines(job: Lines, *, how: Variant) -> None:
    own = _context(job, how)
    for direction in (1, -1):
        if own.is_backwards == (direction < 0):
            _finish_vectors(job, direction, own, how)
    if (job.to | job.to_pitch) & how.alignment - 1 or job.count % LANES:
        _finish_ends(job, own, how)


def _aligned_part(to: Any, count: Any, how: Variant) -> tuple[Any, Any]:
    """Where a line's whole, aligned vectors begin and end. The end may come first."""
    head = (-to & how.alignment - 1) >> how.out_size.bit_length() - 1
    head *= int(not how.only_sums)  # or a sum's rounding would depend on where the batch lies
    return head, head + (count - head & -LANES)


@helper
def _finish_vectors(job: Lines, direction: int, own: _Context, how: Variant) -> None:
    start, pitch, to, to_pitch, count = job.start, job.pitch, job.to, job.to_pitch, job.count
    width, asked, listed = 1 if how.is_planar else job.width, job.ahead.asked, job.ahead.listed
    advance, total, strays = (
        LANES % width,
        as_value(0.0, FLOAT, LANES),
        as_value(False, bool, LANES),
    )
    for _line in range(job.lines):
        head, tail = _aligned_part(to, count, how)
        phase = head % width if head else 0
        for i in range(head, tail, LANES):
            if (i - head) & (_VALUES_PER_ASK - 1) == 0:
                asked = ask(asked, listed)
            loaded = _loaded(start + i * direction * how.stored.itemsize, direction, own, how)
            result, x, is_stray = _finished(loaded, 0 if how.is_planar else phase, own, how)
            strays |= is_stray
            phase += advance - (width if phase + advance >= width else 0)
            if how.only_sums:
                total += x.astype(FLOAT) * own.scale
            else:
                stream(to + i * how.out_size, result)
        start, to = start + pitch, to + to_pitch
    job.ahead.asked = asked
    _note(job, total, strays, how)


@helper
def _finish_ends(job: Lines, own: _Context, how: Variant) -> None:
    """What lies outside a line's aligned vectors goes through a buffer."""
    count, buffer = job.count, on_stack(LANES * how.out_size)
    for line in range(job.lines):
        start, to = job.start + line * job.pitch, job.to + line * job.to_pitch
        head, tail = _aligned_part(to, count, how)
        for end in range(0 if head else 1, 2 if head <= tail < count else 1):
            first, stop = tail if end else 0, count if end else min(head, count)
            at = max(0, min(first, count - LANES))  # the vector that holds them
            loaded = _loaded_from_any(start, at, count, own, how)
            result, x, is_stray = _finished(
                loaded, 0 if how.is_planar else at % job.width, own, how
            )
            lanes = vector(_LANE_NUMBERS) + at
            is_wanted = (first <= lanes) & (lanes < stop)
            _note(
                job, where(is_wanted, x.astype(FLOAT) * own.scale, 0.0), is_wanted & is_stray, how
            )
            if not how.only_sums:
                store(buffer, result)
                wanted = buffer + (first - at) * how.out_size
                memcpy(to + first * how.out_size, wanted, (stop - first) * how.out_size)


def _note(job: Lines, total: Any, strays: Any, how: Variant) -> None:
    if how.is_guarded:
        job.has_strays |= strays.any()
    if how.only_sums:
        job.total += sum(total[lane] for lane in range(LANES))


def _context(job: Lines, how: Variant) -> _Context:
    factors = Numbers(job.factors, np.float64)
    means = range(how.steps.count(DivideByMean))
    pairs = [[factors[2 * mean + i].astype(how.work) for i in (0, 1)] for mean in means]
    table, is_backwards = Numbers(job.table, np.float32), job.is_backwards != 0
    return _Context(
        table, is_backwards, job.numbers, job.packing, job.numbers_per_row, pairs, job.scale
    )


@helper
def _loaded_from_any(start: int, at: int, count: int, own: _Context, how: Variant) -> Any:
    """A vector from a line of any length and direction. Nothing outside the line is read."""
    size = how.stored.itemsize
    if count >= LANES and not own.is_backwards:
        values = start + at * size
    else:
        values, by = on_stack(LANES * size), -size if own.is_backwards else size
        store(values, as_value(0, np.uint8, LANES * size))
        for i in range(min(count, LANES)):
            memcpy(values + i * size, start + (at + i) * by, size)
    return _loaded(values, 1, own, how)


def _finished(loaded: Any, phase: Any, own: _Context, how: Variant) -> tuple[Any, Any, Any]:
    """The vector as delivered, as worked on, and which lanes lie outside the range."""

    def row(number: int) -> Any:
        at = own.numbers + (number * own.numbers_per_row + phase) * how.work.itemsize
        return load(at, how.work, LANES)

    factors = iter(own.factors)
    if how.stored == np.float16 and not how.has_table:
        x = floats.from_float16_bits(loaded).astype(how.work)
    elif how.unpacking:
        x = _unpacked(loaded, phase, own, how).astype(how.work)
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


def _unpacked(loaded: Any, phase: Any, own: _Context, how: Variant) -> Any:
    x = stored = loaded.astype(FLOAT)
    for number, kind in enumerate(how.unpacking):
        row = load(own.packing + (number * own.numbers_per_row + phase) * 8, FLOAT, LANES)
        x = (
            SCALINGS[kind](x, row)
            if kind in SCALINGS
            else where(IS_VALID[kind](stored, row), x, np.nan)
        )
    return x.astype(how.unpacked)


def _loaded(start: Any, direction: int, own: _Context, how: Variant) -> Any:
    size = how.stored.itemsize
    lowest = start if direction > 0 else start - (LANES - 1) * size
    if how.has_table:  # the table's own loads keep the CPU busy, so take the keys a word at a time
        words = [Numbers(lowest)[word] for word in range(LANES * size // 8)]
        keys = [word >> bit & (256**size - 1) for word in words for bit in range(0, 64, 8 * size)]
        return vector([own.table[key] for key in keys[::direction]])
    loaded = load(lowest, np.uint16 if how.stored == np.float16 else how.stored, LANES)
    return loaded if direction > 0 else loaded.shuffled(range(LANES)[::-1])
