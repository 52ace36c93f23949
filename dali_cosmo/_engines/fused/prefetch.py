"""Prefetching for loops that read in no simple order: a list of the *bursts* of bytes to come.

Whoever knows what comes next lists it. The inner loops each ask for a burst now and then, so that
memory is busy all the while that they compute. A burst's cache lines are asked for in one go: for
the scattered rows of a crop, that is a sixth faster than asking for them one by one.
"""

from typing import Any

from dali_cosmo._arrays import CACHE_LINE
from dali_cosmo._jit.memory import Record, prefetch
from dali_cosmo._jit.translate import helper

MOST_BURSTS = 1024
BURST = 4 * CACHE_LINE  # the most bytes in one
_POINTS = tuple(range(BURST // CACHE_LINE + 1))  # evenly spaced, these touch all its lines


class Burst(Record):
    start: int
    step: int  # between its points


class Ahead(Record):
    bursts: Burst  # with room for `MOST_BURSTS`
    asked: int  # these two are addresses in `bursts`
    listed: int


@helper
def list_runs(ahead: Ahead, start: int, size: int, count: int, stride: int) -> None:
    """As many as there is room for."""
    to, end = ahead.listed, ahead.bursts[MOST_BURSTS].at
    for run in range(count):
        for done in range(0, size, BURST):
            if to < end:
                burst, to = Burst(to), to + Burst.dtype.itemsize
                burst.start, burst.step = start + run * stride + done, min(BURST, size - done) >> 2
    ahead.listed = to


@helper
def ask(asked: int, listed: int) -> Any:
    """Prefetch the next burst, if there is one, and give the new value of `asked`."""
    if asked >= listed:
        return asked
    start, step = Burst(asked).start, Burst(asked).step
    for point in _POINTS:
        prefetch(start + point * step - (point > 0))
    return asked + Burst.dtype.itemsize


@helper
def ask_for_the_rest(ahead: Ahead) -> None:
    for asked in range(ahead.asked, ahead.listed, Burst.dtype.itemsize):
        ask(asked, ahead.listed)
    ahead.asked = ahead.listed = ahead.bursts.at
