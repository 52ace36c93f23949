"""Draws batches and cuts them into read tasks, several batches at once.

Planning a few batches takes little longer than planning one. NumPy's cost is in the number of its
calls, not of their rows, and between two rounds of planning the compiled kernels that read and
transform the data push its code out of the CPU's caches.

The first round has one batch, as has each round whose batches have very many hyperslabs. After such
a round nothing is planned ahead: the next is planned when its first batch is taken.
"""

import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

from dali_cosmo._engines.engine import Writer
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._sampling.plan import Cursor, Draws, Plan

_MAX_BATCHES_AT_ONCE = 16
_MAX_HYPERSLABS_AT_ONCE = 2048


class PlannedBatch(NamedTuple):
    """All that is decided about a batch before any file is read."""

    draws: Draws  # its samples, with their crops and symmetries
    tasks: list[tuple[Writer, ReadTask]]
    # Set on a round's second batch: whoever takes it should call `plan_ahead` with this cursor.
    next_round: Cursor | None = None


class BatchPlanner:
    """Plans a *round* of consecutive batches at a time, and keeps them until taken. Thread-safe."""

    def __init__(self, plan: Plan, writers: Sequence[Writer]) -> None:
        self._plan = plan
        self._writers = writers
        self._planned: dict[Cursor, PlannedBatch] = {}
        self._next_round: Cursor | None = None
        self._batches_per_round = 1  # until it is known how many hyperslabs a batch has
        self._lock = threading.Lock()

    def take(self, cursor: Cursor) -> PlannedBatch:
        """The batch at this cursor. If it is not planned yet, a round begins with it."""
        # One `pop` is atomic, so a planned batch need not wait while another round is planned.
        batch = self._planned.pop(cursor, None)
        if batch:
            return batch
        with self._lock:
            return self._planned.pop(cursor, None) or self._plan_round(cursor)

    def plan_ahead(self, cursor: Cursor) -> None:
        """Plan the next round before it is needed, so that no thread has to wait for it."""
        with self._lock:
            if cursor == self._next_round:  # or else the loop has jumped meanwhile
                self._planned[cursor] = self._plan_round(cursor)

    def _plan_round(self, first: Cursor) -> PlannedBatch:
        """Plan a round from this cursor on. Return its first batch, and keep the others."""
        # The plan's cursors never end. Take one more than the round has: it begins the next.
        later_cursors = self._plan.cursors(self._plan.advance(first))
        *cursors, next_round = [first, *itertools.islice(later_cursors, self._batches_per_round)]
        all_draws = self._plan.draw_all(cursors)
        batches = [PlannedBatch(draws, []) for draws in all_draws]
        num_hyperslabs = 0
        for writer in self._writers:
            tasks_by_batch = writer.cutout_reader.make_tasks_for_batches(all_draws)
            for batch, tasks in zip(batches, tasks_by_batch, strict=True):
                for task in tasks:
                    batch.tasks.append((writer, task))
                    num_hyperslabs += len(task.hyperslabs)
        if len(batches) > 1:
            batches[1] = batches[1]._replace(next_round=next_round)

        # Drop all but the newest: batches that the loop has jumped over are never taken.
        for cursor in list(self._planned)[:-_MAX_BATCHES_AT_ONCE]:
            self._planned.pop(cursor, None)
        self._planned.update(zip(cursors[1:], batches[1:], strict=True))
        self._next_round = next_round
        batches_that_fit = _MAX_HYPERSLABS_AT_ONCE * len(batches) // (num_hyperslabs + 1)
        self._batches_per_round = max(1, min(_MAX_BATCHES_AT_ONCE, batches_that_fit))
        return batches[0]
