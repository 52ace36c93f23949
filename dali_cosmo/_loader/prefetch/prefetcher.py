"""`Prefetcher`: gives the batch at a cursor, and meanwhile has those after it read."""

import collections
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from dali_cosmo._arrays import Array
from dali_cosmo._errors import DataError, SpecError, log
from dali_cosmo._loader.lifecycle.footprint import batch_bytes
from dali_cosmo._loader.prefetch.batch import Batch, BatchTools
from dali_cosmo._loader.prefetch.read_ahead import ReadAhead
from dali_cosmo._loader.prefetch.stager import Stager
from dali_cosmo._sampling.plan import Cursor

_TIMEOUT_VARIABLE = "DALI_COSMO_READ_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = "600"
_SECONDS_BETWEEN_CHECKS = 0.25  # of whether the loader was closed, or the read is stuck
_SMALL_BATCH_BYTES = 2**24


def closed_error() -> RuntimeError:
    return RuntimeError("This loader is closed. Build a new one.")


def batches_ahead(prefetch: int, nbytes: int, waits_for_storage: bool) -> int:
    """How many batches of this size are read beyond the one that the loop has asked for."""
    if not prefetch:
        return 0
    # Small batches are soon read, and the threads would idle until the loop has asked for more.
    if nbytes <= _SMALL_BATCH_BYTES:
        return prefetch + 2
    # While a batch checks whether its files have changed it reads nothing, so one more batch keeps
    # the storage busy.
    if waits_for_storage:
        return prefetch + 1
    return prefetch


class Prefetcher:
    """A queue of consecutive batches, which starts afresh when another cursor is asked for.

    It lasts as long as its loader, so reading ahead goes on from one epoch's loop into the next,
    unless the reader has a buffer: see `read_ahead.py`.
    """

    def __init__(self, tools: BatchTools, prefetch: int, stager: Stager | None) -> None:
        self.tools = tools
        self._stager = stager
        self.timeout = _read_timeout()
        self.while_waiting: Callable[[], None] | None = None  # it may raise, to end the wait
        self.is_closed = False
        self.has_given_up = False  # whether the latest wait timed out or was interrupted
        self.skipped: set[int] = set()  # the samples that were replaced
        self.rows_read = 0
        self.read_seconds = 0.0
        self._prefetch = prefetch
        rows = tools.plan.batch_size * tools.plan.views
        self._batch_bytes = batch_bytes(tools.contents.array_specs, rows)
        self._queue: collections.deque[Batch] = collections.deque()
        self._after_queue: Cursor | None = None  # of the next batch to join it
        self._read_ahead: ReadAhead | None = None
        self._lock = threading.Lock()
        self._process_id = os.getpid()

    @property
    def bytes_read(self) -> int:
        positions_read = self.rows_read // self.tools.plan.views
        return positions_read * self.tools.contents.bytes_per_position

    def batch_at(self, cursor: Cursor) -> Batch:
        """Wait for a batch, and raise here what went wrong on the workers."""
        self.require_open()
        with self._lock:
            try:
                batch = self._take(cursor)
                self._wait_for(batch)
                self._raise_errors(batch)
            except BaseException:
                self._empty_queue()  # so that the next call tries again
                raise
            self.rows_read += len(batch.draws.index)
            self.read_seconds += sum(batch.step_seconds)
            if self._read_ahead:
                self.read_seconds += self._read_ahead.take_seconds()
        return batch

    def converted_at(self, cursor: Cursor) -> Any:
        """The batch as the framework's tensors."""
        return self.batch_at(cursor).converted

    def arrays_from(self, start: Cursor) -> Callable[[], dict[str, Array]]:
        """A callback for DALI, which gives each batch's arrays in turn, across epochs."""
        plan = self.tools.plan
        cursor = next(plan.cursors(start), None)

        def next_arrays() -> dict[str, Array]:
            nonlocal cursor
            if cursor is None:  # this shard has no batch at all
                raise closed_error()
            batch = self.batch_at(cursor)  # if this raises, the next call asks for the same
            cursor = plan.advance(cursor)
            return batch.arrays

        return next_arrays

    def require_open(self) -> None:
        if self.is_closed:
            raise closed_error()
        if os.getpid() != self._process_id:
            raise RuntimeError(
                "This loop began before a fork, which its threads do not survive. Begin a new one."
            )

    def close(self) -> None:
        """Stop reading ahead. Any thread may call it, and one that waits for a batch raises."""
        self.is_closed = True
        self._empty_queue()

    def _take(self, cursor: Cursor) -> Batch:
        """Take the batch at this cursor from the queue, or begin it. Then top the queue up."""
        try:
            batch = self._queue.popleft()
        except IndexError:
            batch = None
        plan = self.tools.plan
        is_next = batch is not None and batch.cursor == cursor
        has_jumped = not is_next and (batch is not None or cursor != self._after_queue)
        if self._stager and (has_jumped or cursor.position == 0):
            self._stager.follow(cursor)
        if batch is None or not is_next:
            if batch:
                batch.abandon()
            if has_jumped or cursor.position == 0 or not self._read_ahead:
                self._empty_queue()
                self._read_ahead = self._make_read_ahead(cursor)
            batch = Batch(cursor, self.tools, self._read_ahead)
            self._after_queue = plan.advance(cursor)
        read_ahead = self._read_ahead
        if read_ahead:
            read_ahead.note_position(cursor)

        assert self._after_queue is not None
        waits_for_storage = self.tools.reader.concurrency.is_waiting
        wanted = batches_ahead(self._prefetch, self._batch_bytes, waits_for_storage)
        for _ in range(wanted - len(self._queue)):
            if read_ahead and self._after_queue.epoch != cursor.epoch:
                break
            self._queue.append(Batch(self._after_queue, self.tools, read_ahead))
            self._after_queue = plan.advance(self._after_queue)
        return batch

    def _make_read_ahead(self, start: Cursor) -> ReadAhead | None:
        tools = self.tools
        ram = tools.reader.sources.ram
        if not ram or not ram.buffer:
            return None
        cutout_readers = tools.contents.cutout_readers
        threads = tools.reader.concurrency.threads
        return ReadAhead(tools.plan, start, cutout_readers, ram, tools.workers, threads)

    def _empty_queue(self) -> None:
        read_ahead = self._read_ahead
        self._read_ahead = None
        if read_ahead:
            read_ahead.abandon()
        dropped = self._queue
        self._queue = collections.deque()
        for batch in dropped.copy():  # another thread may still add to it
            batch.abandon()

    def _wait_for(self, batch: Batch) -> None:
        """Wait until the batch is done. Raise if no worker ends a step of it within the timeout."""
        if batch.is_done:
            return
        steps_ended = 0
        last_progress = time.monotonic()
        try:
            while not batch.wait(min(_SECONDS_BETWEEN_CHECKS, self.timeout)):
                self.require_open()
                if self.while_waiting:
                    self.while_waiting()
                if self._count_steps_ended(batch) > steps_ended:
                    steps_ended = self._count_steps_ended(batch)
                    last_progress = time.monotonic()
                elif time.monotonic() - last_progress > self.timeout:
                    raise self._timeout_error(batch)
        except (KeyboardInterrupt, InterruptedError, DataError):
            self.has_given_up = True
            batch.abandon()
            raise
        self.has_given_up = False
        self.require_open()

    def _count_steps_ended(self, batch: Batch) -> int:
        """A count that grows with the batch's own steps, and with what fills caches for it."""
        count = len(batch.step_seconds) + batch.rows_mapped
        read_ahead = self._read_ahead
        if read_ahead:
            count += read_ahead.fills_ended
        if self._stager:
            count += self.tools.reader.traffic.bytes_fetched.total
        return count

    def _timeout_error(self, batch: Batch) -> DataError:
        row = batch.first_unmapped_row()
        if row is not None:
            return DataError(
                f"{self.tools.contents.catalog.locate(batch.draws.index[row])}: map_sample has not "
                f"returned in {self.timeout:g} s. Check it, or raise {_TIMEOUT_VARIABLE}."
            )
        index = self.tools.plan.draw(batch.cursor).index[batch.first_unwritten_row()]
        return DataError(
            f"{self.tools.contents.catalog.locate(index)}: the read has not returned in "
            f"{self.timeout:g} s. Check the file system, or raise {_TIMEOUT_VARIABLE}."
        )

    def _raise_errors(self, batch: Batch) -> None:
        """Raise the batch's first error, but for replaced samples while `skip_errors` allows."""
        if batch.error:
            batch.abandon()
            raise batch.error
        # In row order, so that which sample raises does not depend on the threads' timing.
        for row, error in sorted(batch.row_errors.items()):
            if row in batch.replaced:
                self._count_skipped(batch.replaced[row], error)
            elif self.tools.skip_errors:
                raise DataError(f"{error} No sample tried in its place could be read.")
            else:
                raise DataError(str(error))

    def _count_skipped(self, index: int, error: DataError) -> None:
        if index in self.skipped:
            return
        if len(self.skipped) == self.tools.skip_errors:
            raise DataError(f"{error} skip_errors={self.tools.skip_errors} is used up.")
        self.skipped.add(index)
        log.warning("Skipping sample %d: %s", index, error)


def _read_timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT_SECONDS)
    try:
        if 0 < float(text) < threading.TIMEOUT_MAX:
            return float(text)
    except ValueError:
        pass
    raise SpecError(f"{_TIMEOUT_VARIABLE} is {text!r}. Set it to a positive number of seconds.")
