"""The cache of decoded chunks: arrays in memory that a node's ranks share, filled on first use.

Every array has its own place in one sparse mapping, so nothing is looked up, and only what is
filled takes memory. It is filled and evicted by *entries*: about a megabyte of whole chunks.

Readers and fillers need no lock between processes, and any of them may be killed. Each entry has:

    its evictions   raised before its memory is freed, and again afterwards: odd in between
    its fill mark   set after a fill, to 1 more than what the evictions were before that fill

An entry is filled while its mark is its evictions + 1. So a fill that an eviction overlapped, or
that never ended, does not count. Ranks that fill an entry at the same time write the same bytes.
A reader holds a `Lease`, which tells it afterwards whether an eviction overlapped its read.
"""

import contextlib
import fcntl
import math
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import CACHE_LINE, Array, c_strides
from dali_cosmo._errors import format_bytes, log
from dali_cosmo._formats.stored_array import StoredArray, chunk_grid_of
from dali_cosmo._formats.zarr.chunks import contents_of
from dali_cosmo._os import machine, shared_memory
from dali_cosmo._sharing import digest
from dali_cosmo._storage.retry import CopyLost
from dali_cosmo._storage.stores.path import StorePath

_VERSION = 4  # in the shared memory's name, so that code with another layout does not share it
_ENTRY_BYTES = 2**20
_COUNTER = np.dtype(np.uint32)
_FILL_LOCKS = 1021
_BYTES_BETWEEN_LOOKS = 32 * 2**20  # at how much memory is free
_SECONDS_BETWEEN_LOOKS = 1
_TOLERATED_SHORTFALL = 2**30  # of the memory that caches leave free, before any is given back

ReadCells = Callable[[Sequence[range], Array], bool]  # fills an array, and tells if that worked


class CachedArray(NamedTuple):
    """One array's place in the cache."""

    array: StoredArray
    first_entry: int  # entries are numbered right through the cache, each array's in C order
    offset: int  # of its values
    entry_shape: tuple[int, ...]
    entry_bytes: int
    grid: tuple[int, ...]
    is_in_c_order: bool  # whether its entries together are one plain array, and not chunks

    @property
    def entries(self) -> slice:
        return slice(self.first_entry, self.first_entry + math.prod(self.grid))


class Lease:
    """Vouches for bytes in the cache, for as long as some counters keep their values."""

    def __init__(self, counters: Array, indices: Array | slice) -> None:
        self._counters = counters
        self._indices = indices
        self._values = counters[indices].tobytes()

    def is_valid(self) -> bool:
        return self._counters[self._indices].tobytes() == self._values

    def check(self) -> None:
        """Raise if the bytes may have been evicted. The reader then reads them again."""
        if not self.is_valid():
            raise CopyLost


class RamCache:
    """The shared memory, and which of its entries are filled. Thread-safe."""

    def __init__(self, arrays: Sequence[StoredArray]) -> None:
        self._file_descriptor = -1
        by_key = {array.key: array for array in arrays if _has_own_values(array)}
        in_order = [by_key[key] for key in sorted(by_key)]
        self._places, num_entries, values_size = _lay_out(in_order)

        # The counters follow the values, on pages of their own. The last counts all evictions.
        counters_offset = _round_up(values_size, mmap.PAGESIZE)
        size = counters_offset + (2 * num_entries + 1) * _COUNTER.itemsize
        contents = [contents_of(array) for array in in_order]
        name = f"dali_cosmo-{digest(_VERSION, contents)}"
        self._file_descriptor = shared_memory.attach(name, size)
        self._mapping = mmap.mmap(self._file_descriptor, size)
        self.memory = np.frombuffer(self._mapping, np.uint8)
        counters = self.memory[counters_offset:].view(_COUNTER)
        self._fill_marks = counters[:num_entries]
        self._evictions = counters[num_entries:-1]
        self._all_evictions = counters[-1:]

        self._fill_locks = [threading.Lock() for _ in range(_FILL_LOCKS)]
        self._eviction_lock = threading.Lock()
        self._budget_lock = threading.Lock()
        self._budget = 0  # the bytes that may be filled before the next look at free memory
        self._is_full = False  # once set it stays so, and this object fills nothing more
        self._next_look = 0.0

    def place_of(self, array: StoredArray) -> CachedArray | None:
        """None for an array with no values of its own, such as a virtual one."""
        return self._places.get(array.key)

    def are_filled(self, entries: Array | slice) -> Array:
        return np.asarray(self._fill_marks[entries] == self._evictions[entries] + 1)

    def lease(self, entries: Array) -> tuple[Array, Lease]:
        """Which of these entries are filled, and a lease on those."""
        lease = Lease(self._evictions, entries)  # first, so that it covers the look
        return self.are_filled(entries), lease

    def lease_whole(self, cached: CachedArray) -> Lease | None:
        """A lease on a whole array, or None unless all of it is held.

        It is quick to check, since it watches one counter. So an eviction from any array ends it.
        """
        lease = Lease(self._all_evictions, slice(None))
        is_being_evicted = self._all_evictions[0] % 2 == 1
        if is_being_evicted or not self.are_filled(cached.entries).all():
            return None
        return lease

    def fill(self, cached: CachedArray, entry: int, read: ReadCells) -> None:
        """Fill an entry, unless it is filled, there is no room, or the read fails."""
        with self._fill_locks[entry % _FILL_LOCKS]:
            evictions = int(self._evictions[entry])
            is_filled = self._fill_marks[entry] == evictions + 1
            is_being_evicted = evictions % 2 == 1
            if is_filled or is_being_evicted or not self._take_room(cached.entry_bytes):
                return
            cells, offset, strides = _locate_entry(cached, entry)
            shape = [len(axis_cells) for axis_cells in cells]
            # Not read in place: a read that fails writes wrong bytes, and by then another rank may
            # have filled and marked the entry.
            values = np.empty(shape, cached.array.dtype)
            if read(cells, values):
                np.ndarray(shape, values.dtype, self.memory, offset, strides)[...] = values
                self._fill_marks[entry] = evictions + 1

    def evict(self, cached: CachedArray, entries: Sequence[int]) -> None:
        """Give these entries' memory back to the system, for all ranks."""
        with self._evicting():
            for entry in entries:
                _, offset, _ = _locate_entry(cached, entry)
                # Pages that it shares with a neighbour stay.
                start = _round_up(offset, mmap.PAGESIZE)
                stop = _entry_end(cached, entry) // mmap.PAGESIZE * mmap.PAGESIZE
                self._evictions[entry] |= 1
                if start < stop:
                    self._mapping.madvise(mmap.MADV_REMOVE, start, stop - start)
                self._evictions[entry] += 1

    def give_back_if_memory_is_short(self) -> None:
        """Evict entries if the job has since taken most of the memory that was left free for it."""
        now = time.monotonic()
        if now < self._next_look:
            return
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        shortfall = -machine.memory_for_caches()
        if shortfall <= _TOLERATED_SHORTFALL:
            return
        with self._budget_lock:
            self._stop_filling()
        # With shuffled epochs one part is as good to keep as another, so the last ones go.
        for cached in reversed(self._places.values()):
            filled = cached.first_entry + np.flatnonzero(self.are_filled(cached.entries))
            victims = filled[::-1][: math.ceil(shortfall / cached.entry_bytes)].tolist()
            if victims:
                with contextlib.suppress(OSError):  # a sandbox may refuse; reading still works
                    self.evict(cached, victims)
            shortfall -= len(victims) * cached.entry_bytes
            if shortfall <= 0:
                break

    @contextlib.contextmanager
    def _evicting(self) -> Iterator[None]:
        """One thread of one rank at a time, with the count of all evictions odd meanwhile."""
        with self._eviction_lock:
            fcntl.flock(self._file_descriptor, fcntl.LOCK_EX)
            try:
                self._all_evictions[0] |= 1  # it is odd already if an evicting rank was killed
                yield
                self._all_evictions[0] += 1
            finally:
                fcntl.flock(self._file_descriptor, fcntl.LOCK_UN)

    def _take_room(self, size: int) -> bool:
        with self._budget_lock:
            if self._budget < size and not self._is_full:
                self._budget = max(size, _BYTES_BETWEEN_LOOKS)
                if machine.memory_for_caches() < self._budget:
                    self._stop_filling()
            self._budget -= size
            return not self._is_full

    def _stop_filling(self) -> None:
        if not self._is_full:
            self._is_full = True
            log.warning(
                "cache='ram' has no room for all %s. The rest is read from the files.",
                format_bytes(len(self.memory)),
            )

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        # `close` is bound early, since `os` may be gone while the interpreter shuts down.
        if self._file_descriptor >= 0:
            close(self._file_descriptor)


def _has_own_values(array: StoredArray) -> bool:
    return bool(array.shape) and array.nbytes > 0 and array.mappings is None


def _lay_out(
    arrays: Sequence[StoredArray],
) -> tuple[dict[tuple[StorePath, str], CachedArray], int, int]:
    """Put the arrays end to end. Returns their places, the number of entries, and the bytes."""
    places = {}
    num_entries = 0
    size = 0
    for array in arrays:
        entry_shape = _entry_shape(array)
        grid = chunk_grid_of(array.shape, entry_shape)
        thick_axes = [axis for axis, length in enumerate(entry_shape) if length > 1]
        is_in_c_order = not thick_axes or math.prod(grid[thick_axes[0] + 1 :]) == 1
        cached = CachedArray(
            array=array,
            first_entry=num_entries,
            offset=_round_up(size, CACHE_LINE),
            entry_shape=entry_shape,
            entry_bytes=math.prod(entry_shape) * array.dtype.itemsize,
            grid=grid,
            is_in_c_order=is_in_c_order,
        )
        places[array.key] = cached
        num_entries += math.prod(grid)
        if is_in_c_order:
            size = cached.offset + array.nbytes
        else:
            size = cached.offset + math.prod(grid) * cached.entry_bytes
    return places, num_entries, size


def _entry_shape(array: StoredArray) -> tuple[int, ...]:
    """A chunk, or one cell of a contiguous array, grown along the fastest axes first."""
    shape = [1] * len(array.shape)
    if array.chunks:
        shape = [min(lengths) for lengths in zip(array.chunks, array.shape, strict=True)]
    for axis in reversed(range(len(shape))):
        factor = max(1, _ENTRY_BYTES // (math.prod(shape) * array.dtype.itemsize))
        shape[axis] = min(array.shape[axis], shape[axis] * factor)
        if shape[axis] < array.shape[axis]:
            break
    return tuple(shape)


def _locate_entry(cached: CachedArray, entry: int) -> tuple[list[range], int, tuple[int, ...]]:
    """An entry's cells in its array, and its offset and strides in the cache."""
    array = cached.array
    place = entry - cached.first_entry
    corner = np.multiply(np.unravel_index(place, cached.grid), cached.entry_shape).tolist()
    cells = [
        range(start, min(start + length, size))
        for start, length, size in zip(corner, cached.entry_shape, array.shape, strict=True)
    ]
    if cached.is_in_c_order:
        strides = c_strides(array.shape, array.dtype.itemsize)
        return cells, cached.offset + int(np.dot(corner, strides)), strides
    strides = c_strides(cached.entry_shape, array.dtype.itemsize)
    return cells, cached.offset + place * cached.entry_bytes, strides


def _entry_end(cached: CachedArray, entry: int) -> int:
    """The offset just after an entry's last value."""
    cells, offset, strides = _locate_entry(cached, entry)
    last_cell = [len(axis_cells) - 1 for axis_cells in cells]
    return offset + int(np.dot(last_cell, strides)) + cached.array.dtype.itemsize


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
