"""Prefetching for loops that read in no simple order: a list of the *spans* of bytes to come.

Whoever knows what comes next lists it. The inner loops each ask for a span now and then, so that
memory is busy all the while that they compute. A span's cache lines are asked for in one go: for
the scattered rows of a crop, that is a sixth faster than asking for them one by one.
"""

from typing import Any

from dali_cosmo._arrays import LINE
from dali_cosmo._native.memory import Record, prefetch
from dali_cosmo._native.translate import helper

MOST_SPANS = 1024
SPAN = 4 * LINE  # the most bytes in one
_POINTS = tuple(range(SPAN // LINE + 1))  # evenly spaced, these touch all its lines


class Span(Record):
    start: int
    step: int  # between its points


class Ahead(Record):
    spans: Span  # with room for `MOST_SPANS`
    asked: int  # these two are addresses in `spans`
    listed: int


@helper
def list_runs(ahead: Ahead, start: int, size: int, count: int, stride: int) -> None:
    """As many as there is room for."""
    to, end = ahead.listed, ahead.spans[MOST_SPANS].at
    for run in range(count):
        for done in range(0, size, SPAN):
            if to < end:
                span, to = Span(to), to + Span.dtype.itemsize
                span.start, span.step = start + run * stride + done, min(SPAN, size - done) >> 2
    ahead.listed = to


@helper
def ask(asked: int, listed: int) -> Any:
    """Prefetch the next span, if there is one, and give the new value of `asked`."""
    if asked >= listed:
        return asked
    start, step = Span(asked).start, Span(asked).step
    for point in _POINTS:
        prefetch(start + point * step - (point > 0))
    return asked + Span.dtype.itemsize


@helper
def ask_for_the_rest(ahead: Ahead) -> None:
    for asked in range(ahead.asked, ahead.listed, Span.dtype.itemsize):
        ask(asked, ahead.listed)
    ahead.asked = ahead.listed = ahead.spans.at
