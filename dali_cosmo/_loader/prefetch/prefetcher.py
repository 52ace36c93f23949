"""Reads batches ahead of their use, and hands them over in order.

Worker threads do all the work on a batch. One picks its samples, crops and symmetries, and divides
the reading into *slices*. Any thread may write a slice, and the last to finish adds the labels.
"""

import collections
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._engines.engine import Writer
from dali_cosmo._errors import DataError, SpecError, log
from dali_cosmo._loader.lifecycle.footprint import batch_bytes
from dali_cosmo._loader.prefetch.contents import BatchContents
from dali_cosmo._loader.prefetch.planner import BatchPlanner
from dali_cosmo._loader.prefetch.workers import Workers
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Cursor, Draws, Plan

_TIMEOUT_VARIABLE = "DALI_COSMO_READ_TIMEOUT"
_STAND_INS_TO_TRY = 64
_SMALL_BATCH_BYTES = 2**24


def _read_timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE, "600")
    try:
        if 0 < float(text) < threading.TIMEOUT_MAX:
            return float(text)
    except ValueError:
        pass
    raise SpecError(f"{_TIMEOUT_VARIABLE} is {text!r}. Set it to a positive number of seconds.")


def closed_error() -> RuntimeError:
    return RuntimeError("This loader is closed. Build a new one.")


def batches_ahead(prefetch: int, size: int, is_waiting: bool) -> int:
    """Small batches are soon read, and the threads would idle until the loop has asked for more."""
    if prefetch and size <= _SMALL_BATCH_BYTES:
        return prefetch + 2
    # A batch that waits for its files' check reads nothing, so one more keeps storage busy.
    return prefetch + bool(prefetch and is_waiting)


class Batch:
    draws: Draws
    arrays: dict[str, Array]
    converted: Any

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.unreadable: dict[int, DataError] = {}  # the error of each row that failed
        self.replaced: dict[int, int] = {}  # the sample that each of those rows was to hold
        self.error: BaseException | None = None  # an error that belongs to no single row
        self.tasks: dict[int, tuple[Writer, ReadTask]] = {}  # the slices not yet written
        self.seconds: list[float] = []
        self.is_abandoned = self.is_done = False
        self.lock, self.busy = threading.Lock(), threading.Lock()
        self.busy.acquire()


class Prefetcher:
    def __init__(
        self,
        plan: Plan,
        contents: BatchContents,
        new_arrays: Callable[[int], dict[str, Array]],
        reader: Reader,
        workers: Workers,
        skip_errors: int,
    ) -> None:
        self.plan, self.contents, self.reader = plan, contents, reader
        self._new_arrays, self._workers, self._skip_errors = new_arrays, workers, skip_errors
        self._agenda = BatchPlanner(plan, contents.writers)
        self.timeout = _read_timeout()
        self._process = os.getpid()
        self.is_closed = self.has_given_up = False
        self.while_waiting: Callable[[], None] = lambda: None
        # Makes the framework's tensors, on the threads, so that the training loop need not.
        self.convert: Callable[[dict[str, Array]], Any] = lambda _: None
        self.skipped: set[int] = set()
        self.rows_read = 0
        self.read_seconds = 0.0

    @property
    def bytes_read(self) -> int:
        return self.rows_read * self.contents.bytes_per_row

    def close(self) -> None:
        self.is_closed = True

    def require_open(self) -> None:
        if self.is_closed:
            raise closed_error()
        if os.getpid() != self._process:
            raise RuntimeError(
                "This loop began before a fork, which its threads do not survive. Begin a new one."
            )

    def start(self, cursor: Cursor) -> Batch:
        batch = Batch(cursor)
        self._workers.submit(functools.partial(self._run, batch, self._begin))
        return batch

    def complete(self, batch: Batch) -> None:
        """Wait for the batch, and raise here what went wrong in the threads."""
        if not batch.is_done:
            try:
                self._wait_for(batch)
            except (KeyboardInterrupt, InterruptedError, DataError):
                self.has_given_up = True
                raise
            self.has_given_up = False
            self.require_open()
        if batch.error:
            raise batch.error
        # In row order, so that which sample raises does not depend on the threads' timing.
        for row, error in sorted(batch.unreadable.items()):
            if row not in batch.replaced:
                tried = " No sample tried in its place could be read." * bool(self._skip_errors)
                raise DataError(f"{error}{tried}")
            self._count_skipped(batch.replaced[row], error)
        self.rows_read += len(batch.draws.index)
        self.read_seconds += sum(batch.seconds)

    def _wait_for(self, batch: Batch) -> None:
        done, since = 0, time.monotonic()
        while not batch.busy.acquire(timeout=min(0.25, self.timeout)):
            self.require_open()
            self.while_waiting()
            if len(batch.seconds) > done:
                done, since = len(batch.seconds), time.monotonic()
            elif time.monotonic() - since > self.timeout:
                rows = [own.hyperslabs["row"].min() for _, own in batch.tasks.copy().values()]
                index = self.plan.draw(batch.cursor).index[min(rows, default=0)]
                raise DataError(
                    f"{self.contents.catalog.locate(index)}: the read has not returned in "
                    f"{self.timeout:g} s. Check the file system, or raise {_TIMEOUT_VARIABLE}."
                )

    def _run(self, batch: Batch, work: Callable[..., bool], *arguments: int) -> None:
        """Run one task of a batch on a worker thread. `work` returns whether the batch is done."""
        if batch.is_abandoned or self.is_closed:
            return
        started = time.perf_counter()
        try:
            is_done = work(batch, *arguments)
        except BaseException as error:
            batch.error, is_done = error, True
        batch.seconds.append(time.perf_counter() - started)
        with batch.lock:
            if is_done and not batch.is_done:
                batch.is_done = True
                batch.busy.release()

    def _begin(self, batch: Batch) -> bool:
        if batch.cursor.position == 0:
            self.reader.files.make_checks_due()
        batch.draws, tasks, prepares = self._agenda.take(batch.cursor)
        batch.arrays = self._new_arrays(len(batch.draws.index))
        batch.tasks = dict(enumerate(tasks))
        for number in range(1, len(tasks)):
            self._workers.submit(functools.partial(self._run, batch, self._write, number))
        if prepares:
            self._workers.submit(functools.partial(self._look_ahead, prepares))
        return self._write(batch, 0) if tasks else self._wrap_up(batch)

    def _look_ahead(self, cursor: Cursor) -> None:
        with contextlib.suppress(Exception):  # the batch itself will meet it again
            if not self.is_closed:
                self._agenda.prepare(cursor)

    def _write(self, batch: Batch, number: int) -> bool:
        writer, own = batch.tasks[number]
        unreadable = writer.write(own, batch.draws, batch.arrays)
        with batch.lock:
            batch.unreadable = unreadable | batch.unreadable
            del batch.tasks[number]
            is_last = not batch.tasks
        return is_last and self._wrap_up(batch)

    def _wrap_up(self, batch: Batch) -> bool:
        for row in batch.unreadable if self._skip_errors else ():
            self._find_stand_in(batch, row)
        self.contents.write_small(batch.arrays, batch.draws, batch.cursor)
        batch.converted = self.convert(batch.arrays)
        return True

    def _find_stand_in(self, batch: Batch, row: int) -> None:
        """Put a readable sample in the place of one that is not, and note that in the draws."""
        draws, unreadable = batch.draws, int(batch.draws.index[row])
        from_row = {name: array[row:] for name, array in batch.arrays.items()}
        for index in self.plan.stand_ins(unreadable, _STAND_INS_TO_TRY):
            spans = self.plan.grids.spans_of(integers([index]))  # its grid may be smaller
            corner = np.minimum(draws.corner[row], np.hstack([span.corners for span in spans]) - 1)
            other = Draws.one(index, corner, draws.symmetry[row])
            if index != unreadable and not any(
                writer.write(own, other, from_row)
                for writer in self.contents.writers
                for own in writer.cutouts.tasks(other)
            ):
                draws.index[row], draws.valid[row], batch.replaced[row] = index, False, unreadable
                draws.corner[row] = corner
                return

    def _count_skipped(self, index: int, error: DataError) -> None:
        if index not in self.skipped:
            if len(self.skipped) == self._skip_errors:
                raise DataError(f"{error} skip_errors={self._skip_errors} is used up.")
            self.skipped.add(index)
            log.warning("Skipping sample %d: %s", index, error)


class Stream:
    """Gives the batches at the given cursors in order, with `prefetch` more being read ahead."""

    def __init__(self, prefetcher: Prefetcher, cursors: Iterator[Cursor], prefetch: int) -> None:
        self._prefetcher, self._cursors, self._prefetch = prefetcher, cursors, prefetch
        self._bytes = batch_bytes(prefetcher.contents.array_specs, prefetcher.plan.batch_size)
        self._ahead: collections.deque[Batch] = collections.deque()

    def next(self) -> Batch | None:
        self._prefetcher.require_open()
        most = batches_ahead(
            self._prefetch, self._bytes, self._prefetcher.reader.concurrency.is_waiting
        )
        while len(self._ahead) <= most and (cursor := next(self._cursors, None)):
            self._ahead.append(self._prefetcher.start(cursor))
        if not self._ahead:
            return None
        self._prefetcher.complete(self._ahead[0])  # if this raises, so will the next call
        return self._ahead.popleft()

    def next_arrays(self) -> dict[str, Array]:
        if batch := self.next():
            return batch.arrays
        raise closed_error()

    def close(self) -> None:
        self._cursors = iter(())
        while self._ahead:
            self._ahead.popleft().is_abandoned = True
