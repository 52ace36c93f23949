"""The one iterator behind every framework's loader."""

import threading
import time
from collections.abc import Callable
from typing import Any

from dali_cosmo._graph import captures
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._loader.prefetch.prefetcher import closed_error
from dali_cosmo._sampling.plan import Cursor
from dali_cosmo._sampling.progress import Pass


class Outlet:
    """Gives the batches from one cursor on, across epochs, as `Feed.convert` has made them."""

    def __init__(self, runner: Runner, start: Cursor) -> None:
        self._stream = runner.stream(runner.config.plan.cursors(start))

    def next(self) -> Any:
        if batch := self._stream.next():
            return batch.converted
        raise closed_error()

    def close(self) -> None:
        self._stream.close()


NewOutlet = Callable[[Runner, Cursor], Outlet]


class Dispenser:
    """Serves all of a loader's iterators, so that reading ahead goes on from one to the next."""

    def __init__(self, runner: Runner, new_outlet: NewOutlet) -> None:
        self._runner, self._new_outlet = runner, new_outlet
        self._outlets: list[Outlet] = []  # at most one; a list, so that closing needs no `self`
        self._expected: Cursor | None = None
        self.turn = threading.Lock()  # for threads that each loop over the loader
        self.batches, self.wait_seconds = 0, 0.0
        runner.on_close(_close_all, self._outlets)
        runner.on_close(
            runner.prefetcher.close
        )  # runs first, so that closing an outlet never waits
        self.require_open = runner.prefetcher.require_open

    def batch_at(self, cursor: Cursor) -> Any:
        if not self._outlets or self._expected != cursor:
            _close_all(self._outlets)
            self._outlets.append(self._new_outlet(self._runner, cursor))
        self._expected = None  # if this is interrupted, nothing is known of what is queued
        try:
            batch = self._outlets[0].next()
        except Exception:
            _close_all(self._outlets)  # or the error's traceback would keep the loader alive
            raise
        self._expected = self._runner.config.plan.after(cursor)
        return batch


def _close_all(outlets: list[Outlet]) -> None:
    while outlets:
        outlets.pop().close()


class Batches:
    """One pass. After an error it tries the same batch again, where a generator would end.

    The latest `lead` batches are still on their way through the framework, and do not count yet.
    """

    def __init__(self, dispenser: Dispenser, own: Pass, epochs: int | None, lead: int = 0) -> None:
        self._dispenser, self._pass, self._lead, self._given = dispenser, own, lead, 0
        self._cursors, self._counting = own.cursors(epochs), threading.Lock()
        self._cursor = next(self._cursors, None)

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        dispenser, asked = self._dispenser, time.perf_counter()
        if self._cursor is None:
            self.count(self._given)
            self._pass.use_up()
            raise StopIteration
        dispenser.require_open()
        captures.require_unpaused()
        with dispenser.turn:
            batch = dispenser.batch_at(self._cursor)
            self._cursor, self._given = next(self._cursors, None), self._given + 1
            self.count(self._given - self._lead)
            dispenser.wait_seconds += time.perf_counter() - asked
        return batch

    def count(self, delivered: int) -> None:
        """Note that at least so many batches have reached the loop."""
        with self._counting:
            while self._pass.steps < delivered:
                self._pass.delivered()
                self._dispenser.batches += 1
