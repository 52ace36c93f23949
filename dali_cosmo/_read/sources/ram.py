"""The chunk source that reads from decoded entries in RAM. Their memory is in `_read/cache/`."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._os.range_locks import work_or_wait
from dali_cosmo._read.attempt import ChunkSource, Descriptor, ReadAttempt
from dali_cosmo._read.cache.buffer import ChunkBuffer
from dali_cosmo._read.cache.entries import MAX_PARTS, NOT_KEPT, EntryTable
from dali_cosmo._read.cache.entry_shapes import Shape
from dali_cosmo._read.cache.quota import Use
from dali_cosmo._read.cache.shared import SharedCache
from dali_cosmo._read.cache.store import EntryStore
from dali_cosmo._read.concurrency import Concurrency
from dali_cosmo._read.planning.hyperslabs import Hyperslabs
from dali_cosmo._read.single_pass import SinglePass

# How much one thread fills in one read. More takes fewer calls and requests, but shares worse.
_BYTES_PER_FILL = 2**22
_BYTES_PER_FILL_BY_REQUESTS = 2**23
_LEAST_BYTES_AHEAD = 2**20
_MOST_BYTES_AHEAD = 2**23
_SHARE_FOR_FILLS = 0.25  # of a buffer's size: the working memory of the fills in flight
_PATIENCE_SECONDS = 10  # with another rank's fill; it may have been suspended


Job = Callable[[], None]


class CachePlan(NamedTuple):
    """What to keep in the cache that a node's ranks share."""

    entry_shapes: dict[int, Shape]  # by the array's number
    use: Use
    max_bytes: int | None


class BufferPlan(NamedTuple):
    """What to pass through this reader's own buffer."""

    entry_shapes: dict[int, Shape]
    capacity: int
    is_automatic: bool
    is_needed: bool  # if not, it only stands by in case the cache runs out of room
    rows_per_demand: int  # for the read-ahead


class RamPlan(NamedTuple):
    """What a reader keeps in RAM. `_read/cache/policy.py` decides it."""

    cache: CachePlan | None = None
    buffer: BufferPlan | None = None


class RamSource:
    """Gives the kernel the entries of one store, which it first fills if there is room."""

    def __init__(
        self,
        store: EntryStore,
        origin: ChunkSource,
        fallback: ChunkSource,
        single_pass: SinglePass,
        concurrency: Concurrency,
    ) -> None:
        """Entries are filled from `origin`. What the store cannot hold goes on to `fallback`."""
        self.store = store
        self._table = store.table
        self._origin = origin
        self._fallback = fallback
        self._single_pass = single_pass
        self._descriptors: dict[int, Descriptor] = {}
        self._stuck_parts: set[int] = set()  # that another rank has locked, but does not fill
        self._threads = concurrency.threads
        self._bytes_per_fill = _choose_bytes_per_fill(concurrency)

    def fetch(self, attempt: ReadAttempt, indices: Array) -> None:
        if attempt.avoids_caches:
            self._origin.fetch(attempt, indices)
            return
        hyperslabs = attempt.hyperslabs.take(indices)
        entries, owners = self._table.entries_under(hyperslabs)
        hold = self.store.hold(entries)
        is_held = self._table.place_of_array[hyperslabs["array"]] != NOT_KEPT
        is_hit = is_held
        is_filled = self.store.are_filled(entries)
        if np.count_nonzero(is_filled) < len(is_filled):
            is_hit = is_held.copy()
            is_hit[owners[~is_filled]] = False
            if self._fill_on_demand(np.unique(entries[~is_filled])):
                attempt.has_waited_in_source = True
                is_filled = self.store.are_filled(entries)
            is_held[owners[~is_filled]] = False

        attempt.hits.append(indices[is_hit])
        held = indices[is_held]
        if len(held):
            attempt.keep_alive(self.store)
            attempt.depend_on(held, files=(hold,))
        for number, array_indices in attempt.by_array(held):
            array = self._table.arrays[number]
            attempt.supply(array_indices, self._descriptor(number))
            attempt.depend_on(array_indices, paths=array.file_versions + array.other_file_versions)
        if len(held) < len(indices):
            self._fallback.fetch(attempt, indices[~is_held])

    def make_fills(self, entries: Array) -> list[Job]:
        """Make the jobs that fill those of these entries that have room. They raise nothing."""
        parts = self.store.missing_parts(entries)
        if not len(parts):
            return []
        # Each fill costs some Python, so there are few: for each thread equally many.
        nbytes = int(self._table.bytes_of_parts(parts).sum())
        rounds = math.ceil(nbytes / (self._threads * _MOST_BYTES_AHEAD))
        count = min(rounds * self._threads, len(parts), math.ceil(nbytes / _LEAST_BYTES_AHEAD))
        bounds = [len(parts) * number // count for number in range(count + 1)]
        return [
            functools.partial(self._fill_ahead, parts[first:stop])
            for first, stop in itertools.pairwise(bounds)
        ]

    def _fill_ahead(self, parts: Array) -> None:
        with contextlib.suppress(BaseException):  # the batch that needs them will meet it again
            hold = self.store.hold(parts // MAX_PARTS)
            self._fill(parts, is_ahead=True)
            del hold

    def _fill_on_demand(self, entries: Array) -> bool:
        """Fill what there is room for. Returns whether there was any."""
        self.store.reserve(entries)
        self._fill(self.store.missing_parts(entries), is_ahead=False)
        return bool(self.store.have_room(entries).any())

    def _fill(self, parts: Array, is_ahead: bool) -> None:
        """Fill these parts, or wait for those who are at it. One whose read fails stays missing."""
        if not len(parts):
            return
        sizes = dict(zip(parts.tolist(), self._table.bytes_of_parts(parts).tolist(), strict=True))
        fill_some = functools.partial(self._fill_some, sizes, is_ahead)
        self._stuck_parts.update(work_or_wait(sizes, fill_some, _PATIENCE_SECONDS))

    def _fill_some(self, sizes: dict[int, int], is_ahead: bool, parts: list[int]) -> list[int]:
        """Read one fill's worth of the parts that nobody else has locked. Returns the others."""
        ours = []
        remaining = []
        nbytes = 0
        with contextlib.closing(self.store.open_locks()) as locks:
            for part in parts:
                if not self.store.is_missing(part):
                    continue
                if nbytes >= self._bytes_per_fill and not is_ahead:
                    remaining.append(part)
                elif not locks.try_lock(part):
                    if part not in self._stuck_parts:
                        remaining.append(part)
                elif self.store.is_missing(part):  # unless it was filled just before the lock
                    ours.append(part)
                    nbytes += sizes[part]
            if ours:
                self._read_into_store(np.array(ours), is_ahead)
        return remaining

    def _read_into_store(self, parts: Array, is_ahead: bool) -> None:
        fill = self._table.describe_fill(parts, self.store.addresses_to_fill(parts))
        errors = self._single_pass.fill(
            self._origin, fill.hyperslabs, fill.patches, fill.destination, is_ahead
        )
        is_filled = np.ones(len(parts), bool)
        is_filled[fill.hyperslabs["row"][list(errors)]] = False
        self.store.note_filled(parts[is_filled])

    def _descriptor(self, number: int) -> Descriptor:
        if number not in self._descriptors:
            self._descriptors[number] = self.store.describe(number)
        return self._descriptors[number]


def _choose_bytes_per_fill(concurrency: Concurrency) -> int:
    if concurrency.requests_at_once:
        return _BYTES_PER_FILL_BY_REQUESTS
    return _BYTES_PER_FILL


class Ram:
    """A reader's cache and buffer, one behind the other. It may have either, or both."""

    source: ChunkSource  # the first of them
    fills_in_flight: int  # the most that the read-ahead should have

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        plan: RamPlan,
        origin: ChunkSource,
        single_pass: SinglePass,
        concurrency: Concurrency,
    ) -> None:
        self.plan = plan
        self.source = origin
        self.buffer = None
        self.cache = None
        self._buffer_source = None
        self._cache_source = None
        if plan.buffer:
            table = EntryTable(arrays, plan.buffer.entry_shapes)
            self.buffer = ChunkBuffer(table, plan.buffer.capacity, plan.buffer.is_automatic)
            if plan.buffer.is_needed:
                self.buffer.ask_for_memory()
            self._buffer_source = RamSource(self.buffer, origin, origin, single_pass, concurrency)
            self.source = self._buffer_source
            working_bytes = _choose_bytes_per_fill(concurrency) + concurrency.bytes_per_read
            affordable = int(_SHARE_FOR_FILLS * plan.buffer.capacity / working_bytes)
            self.fills_in_flight = max(
                concurrency.threads + 1, min(concurrency.workers, affordable)
            )
        if plan.cache:
            table = EntryTable(arrays, plan.cache.entry_shapes)
            self.cache = SharedCache(table, plan.cache.use, plan.cache.max_bytes)
            self._cache_source = RamSource(
                self.cache, origin, self.source, single_pass, concurrency
            )
            self.source = self._cache_source

    def place_in_cache(self, hyperslabs: Hyperslabs) -> tuple[list[Job], Hyperslabs]:
        """For the read-ahead: make room in the cache, as far as there is any.

        Returns the jobs that fill that room, and the hyperslabs that are left for the buffer.
        """
        if not self.cache or not self._cache_source:
            return [], hyperslabs
        fills = []
        entries, owners = self.cache.table.entries_under(hyperslabs)
        is_held = self.cache.table.place_of_array[hyperslabs["array"]] != NOT_KEPT
        unfilled = np.unique(entries[~self.cache.are_filled(entries)])
        if len(unfilled):
            self.cache.reserve(unfilled)
            fills = self._cache_source.make_fills(unfilled)
            is_held[owners[~self.cache.have_room(entries)]] = False
        return fills, hyperslabs[~is_held]

    def admit(self, entries: Array) -> tuple[list[Job], Array]:
        """Give entries room in the buffer. Returns the jobs that fill them, and those with none."""
        assert self.buffer and self._buffer_source
        new_entries = entries[~self.buffer.have_room(entries)]
        self.buffer.reserve(new_entries)
        fills = self._buffer_source.make_fills(new_entries)
        return fills, new_entries[~self.buffer.have_room(new_entries)]

    def close(self) -> None:
        for store in (self.buffer, self.cache):
            if store:
                store.close()
