"""Prefetching for loops that read in no simple order: a list of the cache lines to come.

Whoever knows what comes next lists it. The inner loops each ask for a line now and then, so that
memory is busy all the while that they compute.
"""

from typing import Any

from dali_cosmo._arrays import LINE
from dali_cosmo._native.memory import Numbers, Record, load, prefetch, store
from dali_cosmo._native.translate import helper
from dali_cosmo._native.values import vector, where

MOST_LINES = 2048
_EIGHT_LINES = range(0, 8 * LINE, LINE)


class Ahead(Record):
    listed: int
    asked: int
    lines: Numbers  # room for `MOST_LINES`, and for all that one loop may ask for beyond them


@helper
def list_runs(ahead: Ahead, start: int, size: int, count: int, stride: int) -> None:
    """As many as there is room for."""
    to, listed = ahead.lines.at, ahead.listed
    # Where runs differ in alignment, take the worst.
    lines = ((start if stride % LINE == 0 else LINE - 1) % LINE + size + LINE - 1) // LINE
    lines = min(lines, MOST_LINES - listed)
    for run in range(count):
        if listed + lines > MOST_LINES:
            break
        for done in range(0, lines, len(_EIGHT_LINES)):
            store(
                to + 8 * (listed + done), start + run * stride + done * LINE + vector(_EIGHT_LINES)
            )
        listed += lines
    ahead.listed = listed


def reserve(ahead: Ahead, count: Any) -> Any:
    """The place of the next lines, of which the caller will `ask` for up to `count`."""
    asked = ahead.asked
    ahead.asked = where(asked + count < MOST_LINES, asked + count, MOST_LINES)
    return ahead.lines.at + 8 * asked


def ask(place: Any) -> Any:
    """Prefetch one line, and give the place of the next."""
    prefetch(load(place, "i8"))
    return place + 8


@helper
def ask_for_the_rest(ahead: Ahead) -> None:
    for place in range(ahead.asked, ahead.listed):
        prefetch(ahead.lines[place])
    ahead.listed = ahead.asked = 0
