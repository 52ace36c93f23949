"""Draws batches and cuts them into slices, several at once.

NumPy's cost is in the number of its calls, not of their rows, and the kernels push that code out
of the CPU's caches. So a few batches take little longer than one.
"""

import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

from dali_cosmo._engines.engine import Writer
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._sampling.plan import Cursor, Draws, Plan

_MOST_BATCHES = 16
_MOST_BOXES = 2048


class Item(NamedTuple):
    draws: Draws
    tasks: list[tuple[Writer, ReadTask]]
    prepares: Cursor | None = None  # the first of the next few batches


class BatchPlanner:
    """Any thread may use it. It reads no file."""

    def __init__(self, plan: Plan, writers: Sequence[Writer]) -> None:
        self._plan, self._writers, self._preparing = plan, writers, threading.Lock()
        self._items: dict[Cursor, Item] = {}
        self._unprepared: Cursor | None = None  # the first after the latest few
        self._at_once = 1  # until it is known how many boxes a batch has

    def take(self, cursor: Cursor) -> Item:
        if item := self._items.pop(cursor, None):
            return item
        with self._preparing:
            return self._items.pop(cursor, None) or self._prepare_from(cursor)

    def prepare(self, cursor: Cursor) -> None:
        """For an item that `prepares`, so that no thread need wait for the batches after it."""
        with self._preparing:
            if cursor == self._unprepared:
                self._items[cursor] = self._prepare_from(cursor)

    def _prepare_from(self, first: Cursor) -> Item:
        """Give the first batch, and keep those after it."""
        cursors = list(itertools.islice(self._plan.cursors(self._plan.after(first)), self._at_once))
        batches = list(map(self._plan.draw, [first, *cursors[:-1]]))
        items, hyperslabs = [Item(draws, []) for draws in batches], 1
        for writer in self._writers:
            for item, tasks in zip(items, writer.cutouts.tasks_of_each(batches), strict=True):
                item.tasks.extend((writer, own) for own in tasks)
                hyperslabs += sum(len(own.hyperslabs) for own in tasks)
        if items[1:]:
            items[1] = items[1]._replace(prepares=cursors[-1])
        for stale in list(self._items)[:-_MOST_BATCHES]:  # left behind by a jump
            self._items.pop(stale, None)
        self._items.update(zip(cursors, items[1:], strict=False))
        self._unprepared = cursors[-1]
        self._at_once = max(1, min(_MOST_BATCHES, _MOST_BOXES * len(items) // hyperslabs))
        return items[0]
