"""Fills a reader's buffer ahead of the batches, with what the plan says they will need.

It takes the plan's *demands* in order. Each one's entries get room as soon as others have expired,
and the workers fill them. A batch is held back until its entries are filled. Otherwise its threads
would wait for each other, or it would run ahead of the room and read past the buffer.

Nothing is read for the next epoch until the loop asks for it, since that may never come.
"""

import collections
import dataclasses
import functools
import heapq
import itertools
import math
import threading
import time
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._errors import log
from dali_cosmo._os.threads import ThreadPool
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.sources.ram import Job, Ram
from dali_cosmo._sampling.plan import Cursor, Demand, Draws, Plan

_LEAST_DEMANDS_AHEAD = 8
_ROWS_AT_ONCE = 1024


@dataclasses.dataclass(eq=False)
class _OpenDemand:
    """A demand whose entries are not all filled yet."""

    start: int
    stop: int
    without_room: Array  # entries of the buffer
    unfinished_fills: int = 0


class ReadAhead:
    """Reads ahead for the rest of one epoch. The prefetcher makes a new one after each jump."""

    def __init__(
        self,
        plan: Plan,
        start: Cursor,
        cutout_readers: Sequence[CutoutReader],
        ram: Ram,
        workers: ThreadPool,
        threads: int,
    ) -> None:
        assert ram.buffer and ram.plan.buffer
        self.fills_ended = 0
        self._global_batch = plan.global_batch
        self._cutout_readers = cutout_readers
        self._ram = ram
        self._buffer = ram.buffer
        self._workers = workers
        self._most_ahead = max(_LEAST_DEMANDS_AHEAD, 2 * threads)
        self._demands = plan.demands(start, ram.plan.buffer.rows_per_demand)
        self._next_demand: Demand | None = None
        # Those before it that are not open yet, each with the jobs that fill the cache for it
        self._prepared: collections.deque[tuple[_OpenDemand, list[Job]]] = collections.deque()

        # The lock guards all of these.
        self._lock = threading.Lock()
        self._position = start.position  # of the batch that the loop has asked for
        self._planned_until: float = 0  # all demands that start before this have been opened
        self._open: list[_OpenDemand] = []
        self._without_room: _OpenDemand | None = None  # no later one is opened meanwhile
        self._starts_ahead: collections.deque[int] = collections.deque()
        self._expiries: list[int] = []  # a heap of the positions at which room is freed
        self._held_back: collections.deque[tuple[int, Job]] = collections.deque()
        self._queued_fills: collections.deque[Job] = collections.deque()
        self._fills_in_flight = 0
        self._seconds = 0.0
        self._is_advancing = False
        self._is_abandoned = False
        self._buffer.forget_needs()

    def post_when_ready(self, cursor: Cursor, begin_batch: Job) -> None:
        """Have a worker begin the batch at a cursor, once what it needs is in the buffer."""
        with self._lock:
            self._held_back.append((cursor.position, begin_batch))
            self._go_on()

    def note_position(self, cursor: Cursor) -> None:
        """The loop has all batches before this one."""
        with self._lock:
            self._position = cursor.position
            self._buffer.position = cursor.position
            self._go_on()

    def take_seconds(self) -> float:
        """The time of the fills that have ended since the last call."""
        with self._lock:
            seconds = self._seconds
            self._seconds = 0.0
        return seconds

    def abandon(self) -> None:
        """Begin nothing more. It takes no lock, since the garbage collector may call it."""
        self._is_abandoned = True
        self._held_back = collections.deque()
        self._queued_fills = collections.deque()  # which refer back to this object

    # These are called with the lock.

    def _go_on(self) -> None:
        held_back = self._held_back
        while held_back and self._is_ready(held_back[0][0]):
            self._workers.post(held_back.popleft()[1])
        if not self._is_advancing and self._can_advance():
            self._is_advancing = True
            self._workers.post(self._advance)

    def _is_ready(self, position: int) -> bool:
        end = position + self._global_batch
        if any(demand.start < end and demand.unfinished_fills for demand in self._open):
            return False
        waiting = self._without_room
        if waiting is None:
            return end <= self._planned_until
        if end <= waiting.start:
            return True
        # If no room is freed before this batch, it must read past the buffer.
        will_get_room = bool(self._expiries) and self._expiries[0] <= position
        return not will_get_room and not self._is_advancing

    def _can_advance(self) -> bool:
        if self._is_abandoned:
            return False
        if self._without_room:
            has_expired = bool(self._expiries) and self._expiries[0] <= self._position
            return has_expired or self._without_room.stop <= self._position
        if self._planned_until == math.inf:
            return False
        while self._starts_ahead and self._starts_ahead[0] <= self._position:
            self._starts_ahead.popleft()
        if len(self._starts_ahead) < self._most_ahead:
            return True
        held_back = self._held_back
        return bool(held_back) and held_back[0][0] + self._global_batch > self._planned_until

    def _post_fills(self, demand: _OpenDemand, fills: Sequence[Job]) -> None:
        if self._is_abandoned:
            return
        if fills and not demand.unfinished_fills:
            self._open.append(demand)
        demand.unfinished_fills += len(fills)
        self._queued_fills.extend(functools.partial(self._run_fill, demand, fill) for fill in fills)
        self._start_fills()

    def _start_fills(self) -> None:
        queued = self._queued_fills
        while queued and self._fills_in_flight < self._ram.fills_in_flight:
            self._fills_in_flight += 1
            self._workers.post(queued.popleft())

    # These run on the workers.

    def _advance(self) -> None:
        """Open one more demand, or try again to find room for the latest."""
        try:
            if self._without_room:
                self._admit(self._without_room)
            else:
                self._open_next()
        except BaseException as error:  # the batches can do without, and raise it if it matters
            log.info("Reading ahead has stopped: %r", error)
            with self._lock:
                self._planned_until = math.inf
                self._without_room = None
        with self._lock:
            self._is_advancing = False
            self._go_on()

    def _open_next(self) -> None:
        if not self._prepared:
            self._prepare_some()
        if self._prepared:
            demand, cache_fills = self._prepared.popleft()
            with self._lock:
                self._starts_ahead.append(demand.start)
                self._post_fills(demand, cache_fills)
            if len(demand.without_room) and not self._is_abandoned:
                self._buffer.keep_until(demand.without_room, demand.stop)
                self._admit(demand, is_new=True)

        planned_until = math.inf
        if self._prepared:
            planned_until = self._prepared[0][0].start
        elif self._next_demand:
            planned_until = self._next_demand.start
        with self._lock:
            self._planned_until = planned_until

    def _prepare_some(self) -> None:
        """Find the entries of the next demands. For several that takes no longer than for one.

        With a cache it takes just one, since that gets its room and its fills here.
        """
        demands: list[Demand] = []
        ends = [0]  # of their rows
        demand = self._next_demand or next(self._demands, None)
        while demand and ends[-1] < _ROWS_AT_ONCE and not (demands and self._ram.cache):
            demands.append(demand)
            ends.append(ends[-1] + len(demand.draws.index))
            demand = next(self._demands, None)
        self._next_demand = demand
        if not demands:
            return

        draws = Draws.join([demand.draws for demand in demands])
        demand_of_row = np.arange(len(demands)).repeat(np.diff(ends))
        num_entries = self._buffer.table.num_entries
        cache_fills: list[Job] = []
        keys = [int64_array([])]  # each is a demand's number and an entry's
        for cutout_reader in self._cutout_readers:
            for hyperslabs in cutout_reader.stored_hyperslabs(draws):
                fills, hyperslabs = self._ram.place_in_cache(hyperslabs)
                cache_fills += fills
                entries, owners = self._buffer.table.entries_under(hyperslabs)
                numbers = demand_of_row[hyperslabs["row"][owners]]
                keys.append(np.unique(numbers * num_entries + entries))
        numbers, entries = np.divmod(np.unique(np.concatenate(keys)), num_entries)
        bounds = numbers.searchsorted(np.arange(len(demands) + 1)).tolist()
        for demand, (first, stop) in zip(demands, itertools.pairwise(bounds), strict=True):
            prepared = _OpenDemand(demand.start, demand.stop, entries[first:stop])
            self._prepared.append((prepared, cache_fills))

    def _admit(self, demand: _OpenDemand, is_new: bool = False) -> None:
        position = self._position
        fills: list[Job] = []
        without_room = int64_array([])
        if demand.stop > position:  # or else the loop has passed it
            fills, without_room = self._ram.admit(demand.without_room)
        with self._lock:
            while self._expiries and self._expiries[0] <= position:
                heapq.heappop(self._expiries)
            if fills or (is_new and len(without_room) < len(demand.without_room)):
                heapq.heappush(self._expiries, demand.stop)
            demand.without_room = without_room
            self._without_room = demand if len(without_room) else None
            self._post_fills(demand, fills)

    def _run_fill(self, demand: _OpenDemand, fill: Job) -> None:
        if self._is_abandoned:
            return
        started = time.perf_counter()
        fill()
        with self._lock:
            self._seconds += time.perf_counter() - started
            self.fills_ended += 1
            demand.unfinished_fills -= 1
            if not demand.unfinished_fills:
                self._open.remove(demand)
                self._go_on()
            self._fills_in_flight -= 1
            self._start_fills()  # after the batches that were waiting for this one
