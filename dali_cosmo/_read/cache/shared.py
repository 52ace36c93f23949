"""The cache of decoded chunks that a node's ranks share.

Every entry has its own place in one sparse mapping, so only what is filled takes memory. The cache
keeps what came first: with shuffled epochs, one part of the data is as good to keep as another. It
evicts only when the job needs the memory.

Any rank may be killed at any time. Its locks end with it, and what it was filling stays missing.
Readers take no lock. They hold a `Lease`, which tells them afterwards whether to read again.
"""

import contextlib
import mmap
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._errors import format_bytes, log
from dali_cosmo._formats.zarr.chunks import contents_of
from dali_cosmo._formats.zarr.versions import MAX_LISTED_FILES
from dali_cosmo._os import libc, machine
from dali_cosmo._os.shared_memory import SharedMemory
from dali_cosmo._read.attempt import Descriptor
from dali_cosmo._read.cache.entries import MAX_PARTS, EntryTable
from dali_cosmo._read.cache.entry_shapes import Shape
from dali_cosmo._read.cache.quota import MemoryQuota, Use
from dali_cosmo._read.cache.store import EntryStore
from dali_cosmo._read.sources.descriptors import describe_decoded
from dali_cosmo._sharing import digest
from dali_cosmo._storage.retry import CopyLost

_VERSION = 5  # in the shared memory's name, so that code with another layout does not share it
_COUNTER_BYTES = 8


class Lease:
    """Vouches for what was filled, for as long as nothing is evicted."""

    def __init__(self, evictions: Array) -> None:
        self._evictions = evictions
        self._evictions_before = int(evictions[0])

    def check(self) -> None:
        if self._evictions[0] != self._evictions_before:
            raise CopyLost


class SharedCache(EntryStore):
    """One loader's view of the cache."""

    def __init__(self, table: EntryTable, use: Use, max_bytes: int | None) -> None:
        name = f"dali_cosmo-{_identify(table, use, max_bytes)}"
        # The count of evictions and the marks follow the values, on pages of their own.
        values_size = _round_up(int(table.first_bytes[-1]), mmap.PAGESIZE)
        size = values_size + _COUNTER_BYTES + self.count_marks(table)
        memory = SharedMemory(name, size)
        self._memory = np.asarray(memory)
        self._evictions = self._memory[values_size:][:_COUNTER_BYTES].view(np.int64)
        super().__init__(
            table, self._memory[values_size + _COUNTER_BYTES :], memory.file_descriptor
        )
        self._should_warn = use is Use.ASKED_FOR
        self._quota = MemoryQuota(name, use, max_bytes)
        with self._quota.locked():  # the memory and its row in the ledger may not be equally old
            self._quota.set_held(int(table.bytes_of(np.flatnonzero(self._has_room)).sum()))
        self._quota.watch(give_back=self.evict)

    def hold(self, entries: Array) -> Lease:
        return Lease(self._evictions)

    def reserve(self, entries: Array) -> None:
        if self._quota.is_used_up:
            return
        count = 0
        with contextlib.suppress(TimeoutError), self._quota.locked():
            entries = entries[~self.have_room(entries)]
            count = self._quota.take(self.table.bytes_of(entries))
            self._note_room(entries[:count])
        if count < len(entries) and self._should_warn:
            self._should_warn = False
            log.warning(
                "cache='ram' has no room for all %s. The rest is read from the files.",
                format_bytes(int(self.table.first_bytes[-1])),
            )

    def addresses_to_fill(self, parts: Array) -> Array:
        entries, part_in_entry = np.divmod(parts, MAX_PARTS)
        addresses = address_of(self._memory) + self.table.offsets_of(entries)
        # To get pages in bulk is quicker than a fault for each. Each part gets an equal share.
        shares = self.table.bytes_of(entries) // self.table.count_parts(entries)
        for start, size in zip(addresses + part_in_entry * shares, shares, strict=True):
            libc.populate(int(start), int(size))
        return np.asarray(addresses)

    def describe(self, number: int) -> Descriptor:
        table = self.table
        place = int(table.place_of_array[number])
        tiling = table.tiling_at(place)
        num_chunks = int(tiling["num_entries"])
        chunk_shape = tuple(tiling["entry_shape"].tolist())
        plain_shape = _as_one_plain_array(chunk_shape, tiling["entry_grid"].tolist())
        if plain_shape:  # then a sample that spans several entries is still read in one piece
            chunk_shape = plain_shape
            num_chunks = 1
        first = address_of(self._memory) + int(table.first_bytes[place])
        entry_bytes = int(tiling["entry_bytes"])
        addresses = np.arange(first, first + num_chunks * entry_bytes, entry_bytes)
        return describe_decoded(number, table.arrays[number], chunk_shape, addresses)

    def close(self) -> None:
        self._quota.close()

    def evict(self, nbytes: int) -> None:
        """Give about so many bytes back to the system, for all ranks. The last entries go first."""
        with self._quota.locked(), contextlib.closing(self.open_locks()) as locks:
            victims = []
            candidates = np.flatnonzero(self._has_room)[::-1]
            for entry, size in zip(candidates, self.table.bytes_of(candidates), strict=True):
                if nbytes <= 0:
                    break
                if locks.try_lock(int(entry) * MAX_PARTS, MAX_PARTS):  # unless it is being filled
                    victims.append(entry)
                    nbytes -= int(size)
            if not victims:
                return
            entries = np.array(victims[::-1])
            # In this order, a reader that still found them filled has a lease that ends.
            self._has_room[entries] = False
            self._evictions[0] += 1
            self._quota.release(int(self.table.bytes_of(entries).sum()))
            for run in np.split(entries, np.flatnonzero(np.diff(entries) > 1) + 1):
                self._free(run)

    def _free(self, run: Array) -> None:
        """Free the pages of consecutive entries, but for those that they share with others."""
        offsets = self.table.offsets_of(run)
        start = _round_up(int(offsets[0]), mmap.PAGESIZE)
        end = int(offsets[-1] + self.table.bytes_of(run)[-1])
        stop = end - end % mmap.PAGESIZE
        if start < stop:
            libc.free_shared_pages(address_of(self._memory) + start, stop - start)


def _identify(table: EntryTable, use: Use, max_bytes: int | None) -> str:
    """A digest that is equal for the loaders of one job that would keep the same values alike."""
    most_files = None
    if use is not Use.ASKED_FOR:  # to share a Zarr array, each rank must first list its chunks
        most_files = MAX_LISTED_FILES
    contents = [contents_of(table.arrays[number], most_files) for number in table.numbers.tolist()]
    return digest(
        _VERSION, machine.memory_domain(), use.name, max_bytes, table.describe(), contents
    )


def _as_one_plain_array(entry_shape: Shape, grid: Sequence[int]) -> Shape | None:
    """The shape of the array in C order that the entries make end to end, if they make one."""
    thick_axes = [axis for axis, length in enumerate(entry_shape) if length > 1]
    if thick_axes and max(grid[thick_axes[0] + 1 :], default=1) > 1:
        return None
    return tuple(length * count for length, count in zip(entry_shape, grid, strict=True))


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
