"""Reads batches ahead of their use, and hands them over in order."""

import collections
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator

from dali_cosmo._errors import DataError, SpecError, log
from dali_cosmo._feed.buffers import Packing, Pool
from dali_cosmo._feed.filler import Filler
from dali_cosmo._feed.workers import Workers
from dali_cosmo._plan.plan import Cursor, Plan

_TIMEOUT_VARIABLE = "DALI_COSMO_READ_TIMEOUT"
_LEAST_TASK_BYTES = 2**20


def _read_timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE, "600")
    try:
        if 0 < float(text) < threading.TIMEOUT_MAX:
            return float(text)
    except ValueError:
        pass
    raise SpecError(f"{_TIMEOUT_VARIABLE} is {text!r}. Set it to a positive number of seconds.")


class Batch:
    """A buffer and the work on it. The buffer is reused once the owner and all tasks let go."""

    def __init__(self, feed: "Feed", cursor: Cursor) -> None:
        self.cursor, self.draws = cursor, feed.plan.draw(cursor)
        self.rows = len(self.draws.index)
        self._pool = feed.pool
        self.buffer = feed.pool.take()
        self.arrays = feed.packing.arrays(self.buffer, self.rows)
        self.unfinished = set(range(self.rows))
        self.failures: dict[int, BaseException] = {}
        self.replaced: dict[int, tuple[int, DataError]] = {}
        self.seconds = 0.0
        self.is_released = False
        self.done = threading.Event()
        self._lock = threading.RLock()  # `release` may run in a finaliser, at any moment

    def finish(self, row: int, seconds: float) -> None:
        with self._lock:
            self.seconds += seconds
            self.unfinished.remove(row)
            if not self.unfinished:
                self.done.set()
                self._recycle()

    def release(self) -> None:
        with self._lock:
            self.is_released = True
            self._recycle()

    def _recycle(self) -> None:
        if self.is_released and not self.unfinished and self.arrays:
            self.arrays = {}
            self._pool.give_back(self.buffer)


class Feed:
    def __init__(
        self,
        plan: Plan,
        filler: Filler,
        packing: Packing,
        pool: Pool,
        workers: Workers,
        skip_errors: int,
    ) -> None:
        self.plan, self.packing, self.pool = plan, packing, pool
        self._filler, self._workers, self._skip_errors = filler, workers, skip_errors
        self._timeout = _read_timeout()
        self._rows_per_task = max(1, min(
            _LEAST_TASK_BYTES // max(1, filler.bytes_per_row), plan.batch_size // len(workers)
        ))  # fmt: skip
        self._process = os.getpid()
        self.is_closed = False
        self.while_waiting: Callable[[], None] = lambda: None
        self.skipped: set[int] = set()
        self.rows_read = 0
        self.read_seconds = 0.0

    @property
    def bytes_read(self) -> int:
        return self.rows_read * self._filler.bytes_per_row

    def close(self) -> None:
        self.is_closed = True
        self.pool.close()

    def require_open(self) -> None:
        if self.is_closed:
            raise RuntimeError("This loader is closed. Build a new one.")
        if os.getpid() != self._process:
            raise RuntimeError(
                "A loader's threads do not survive a fork. Build it in the process that uses it."
            )

    def start(self, cursor: Cursor) -> Batch:
        self.require_open()
        batch = Batch(self, cursor)
        rows, size = range(batch.rows), self._rows_per_task
        tasks = [functools.partial(self._fill, batch, rows[at : at + size]) for at in rows[::size]]
        self._workers.submit(tasks)
        return batch

    def complete(self, batch: Batch) -> None:
        """Wait for the batch, and raise here what went wrong in the threads."""
        self._wait_for(batch)
        self.require_open()  # closing leaves rows unwritten
        # In row order, so that which sample raises does not depend on the threads' timing.
        for row in sorted({*batch.failures, *batch.replaced}):
            if row in batch.failures:
                raise batch.failures[row]
            self._count_skipped(*batch.replaced[row])
        self._filler.write_small(batch.arrays, batch.draws)
        self.rows_read += batch.rows
        self.read_seconds += batch.seconds

    def _wait_for(self, batch: Batch) -> None:
        left, since = batch.rows, time.monotonic()
        while not batch.done.wait(min(0.25, self._timeout)):
            self.require_open()
            self.while_waiting()
            unfinished = batch.unfinished.copy()
            if len(unfinished) < left:
                left, since = len(unfinished), time.monotonic()
            elif time.monotonic() - since > self._timeout:
                where = self._filler.catalog.locate(batch.draws.index[min(unfinished)])
                raise DataError(
                    f"{where}: the read has not returned in {self._timeout:g} s. Check the file "
                    f"system, or raise {_TIMEOUT_VARIABLE}."
                )

    def _fill(self, batch: Batch, rows: range) -> None:
        for row in rows:
            started = time.perf_counter()
            try:
                if not (batch.is_released or self.is_closed):
                    self._fill_row(batch, row)
            except BaseException as error:
                # A DataError says it all, and its traceback would keep files and buffers alive.
                batch.failures[row] = DataError(*error.args) if type(error) is DataError else error
            batch.finish(row, time.perf_counter() - started)

    def _fill_row(self, batch: Batch, row: int) -> None:
        index = int(batch.draws.index[row])
        try:
            self._filler.write_fields(batch.arrays, batch.draws, row)
        except DataError as error:
            if not self._skip_errors:
                raise
            if not self._filler.write_stand_in(batch.arrays, batch.draws, row):
                raise DataError(f"{error} No sample tried in its place could be read.") from None
            batch.replaced[row] = index, DataError(*error.args)

    def _count_skipped(self, index: int, error: DataError) -> None:
        if index not in self.skipped:
            if len(self.skipped) == self._skip_errors:
                raise DataError(f"{error} skip_errors={self._skip_errors} is used up.")
            self.skipped.add(index)
            log.warning("Skipping sample %d: %s", index, error)


class Stream:
    """The batches at some cursors. Its user releases each when DALI is done with it."""

    def __init__(self, feed: Feed, cursors: Iterator[Cursor], prefetch: int) -> None:
        self._feed, self._cursors, self._prefetch = feed, cursors, prefetch
        self._ahead: collections.deque[Batch] = collections.deque()

    def next(self) -> Batch | None:
        self._feed.require_open()
        while len(self._ahead) <= self._prefetch and (cursor := next(self._cursors, None)):
            self._ahead.append(self._feed.start(cursor))
        if not self._ahead:
            return None
        self._feed.complete(self._ahead[0])  # if this raises, so will the next call
        return self._ahead.popleft()

    def close(self) -> None:
        self._cursors = iter(())
        while self._ahead:
            self._ahead.popleft().release()
