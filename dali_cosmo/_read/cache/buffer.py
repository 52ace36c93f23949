"""One rank's buffer of decoded chunks, for an order that needs each only for a while.

Its entries lie in *slots*, which pass from one to the next, since new pages would cost more than
many a codec. The read-ahead says until which position of the epoch it needs each entry. Of the
others, those that have been unused for longest make way. One that is being read is *pinned*.
"""

import contextlib
import itertools
import mmap
import os
import threading
import weakref

import numpy as np

from dali_cosmo._arrays import Array, address_of, aligned_bytes
from dali_cosmo._os import shared_memory
from dali_cosmo._read.attempt import Descriptor
from dali_cosmo._read.cache.entries import MAX_PARTS, EntryTable
from dali_cosmo._read.cache.quota import MemoryQuota, Use
from dali_cosmo._read.cache.store import EntryStore
from dali_cosmo._read.sources.descriptors import describe_decoded

_SMALLEST_MAPPED_SLOT = 2**17  # smaller ones would waste much of their last page
_MADV_WIPEONFORK = 18


class _Pin:
    """Keeps entries in their slots for as long as it lives."""

    def __init__(self, pins: dict[int, Array], entries: Array) -> None:
        self._pins = pins
        pins[id(self)] = entries

    def check(self) -> None:
        """Nothing that is pinned is evicted."""

    def __del__(self) -> None:
        self._pins.pop(id(self), None)


class ChunkBuffer(EntryStore):
    """Holds at most `capacity` bytes of entries."""

    def __init__(self, table: EntryTable, capacity: int, is_automatic: bool) -> None:
        """If it `is_automatic`, the user did not allow the memory, so it comes from the quota."""
        lock_file = shared_memory.create("dali-cosmo-locks", size=0)
        weakref.finalize(self, os.close, lock_file).atexit = False
        super().__init__(table, np.zeros(self.count_marks(table), np.uint8), lock_file)
        self._capacity = capacity
        self._slots: dict[int, Array] = {}  # by entry
        self._nbytes = 0
        self._addresses = np.zeros(table.num_entries, np.int64)
        self._last_use = np.zeros(table.num_entries, np.int64)
        self._uses = itertools.count(1)
        self._needed_until = np.zeros(table.num_entries, np.int64)
        self.position = 0  # in the epoch, before which all batches have been read
        self._pins: dict[int, Array] = {}
        self._lock = threading.RLock()  # the garbage collector may close a loader on any thread
        self._quota = None
        if is_automatic:
            name = os.urandom(16).hex()
            self._quota = MemoryQuota(name, Use.AUTOMATIC_BUFFER, capacity)
            self._quota.watch(give_back=self.evict)

    def hold(self, entries: Array) -> _Pin:
        with self._lock:
            self._last_use[entries] = next(self._uses)
            return _Pin(self._pins, entries)

    def keep_until(self, entries: Array, position: int) -> None:
        """Have these entries stay, once they have room, until the loop has reached a position."""
        with self._lock:
            self._needed_until[entries] = np.maximum(self._needed_until[entries], position)
            self._last_use[entries] = next(self._uses)

    def forget_needs(self) -> None:
        """Begin an epoch, or go on from another place in one."""
        with self._lock:
            self._needed_until = np.zeros(self.table.num_entries, np.int64)
            self.position = 0

    def ask_for_memory(self) -> None:
        """Have the shared caches leave room for this buffer, before it first needs any."""
        if self._quota:
            self._quota.ask_for_all()

    def reserve(self, entries: Array) -> None:
        with self._lock:
            entries = entries[~self.have_room(entries)]
            pin = _Pin(self._pins, entries)  # or the later of them could displace the earlier
            victims: list[int] | None = None
            count = 0
            for entry, size in zip(
                entries.tolist(), self.table.bytes_of(entries).tolist(), strict=True
            ):
                slot = self._new_slot(size)
                if slot is None:
                    if victims is None:
                        victims = self._list_victims(self.position)
                    slot = self._slot_from_victims(size, victims)
                if slot is None:
                    break
                self._slots[entry] = slot
                self._addresses[entry] = address_of(slot)
                count += 1
            self._note_room(entries[:count])
            del pin

    def addresses_to_fill(self, parts: Array) -> Array:
        return np.asarray(self._addresses[parts // MAX_PARTS])

    def describe(self, number: int) -> Descriptor:
        table = self.table
        place = int(table.place_of_array[number])
        entry_shape = table.tiling_at(place)["entry_shape"].tolist()
        addresses = self._addresses[table.first_entries[place] : table.first_entries[place + 1]]
        return describe_decoded(number, table.arrays[number], entry_shape, addresses)

    def close(self) -> None:
        self._capacity = 0
        if self._quota:
            self._quota.close()

    def evict(self, nbytes: int) -> None:
        """Give about so many bytes back to the system, even of entries that are still needed."""
        with self._lock:
            victims = self._list_victims(position=np.iinfo(np.int64).max)
            while victims and nbytes > 0:
                size = len(self._take_slot(victims.pop()))
                self._note_freed(size)
                nbytes -= size

    def _new_slot(self, size: int) -> Array | None:
        if self._nbytes + size > self._capacity:
            return None
        if self._quota and not self._quota.take_one(size):
            return None
        self._nbytes += size
        return _allocate(size)

    def _slot_from_victims(self, size: int, victims: list[int]) -> Array | None:
        """Take over a victim's slot of this size, or free others until a new one fits."""
        while victims:
            slot = self._take_slot(victims.pop())
            if len(slot) == size:
                return slot
            self._note_freed(len(slot))
            del slot  # before another is allocated
            new_slot = self._new_slot(size)
            if new_slot is not None:
                return new_slot
        return None

    def _list_victims(self, position: int) -> list[int]:
        """The entries that are not pinned, nor needed from a position on. The last goes first."""
        entries = np.fromiter(self._slots, np.int64, len(self._slots))
        entries = entries[self._needed_until[entries] <= position]
        pinned = list(self._pins.values())
        if pinned and len(entries):
            entries = entries[~np.isin(entries, np.concatenate(pinned), kind="sort")]
        victims: list[int] = entries[(-self._last_use[entries]).argsort()].tolist()
        return victims

    def _take_slot(self, entry: int) -> Array:
        self._has_room[entry] = False
        return self._slots.pop(entry)

    def _note_freed(self, size: int) -> None:
        self._nbytes -= size
        if self._quota:
            self._quota.release(size)


def _allocate(size: int) -> Array:
    """Memory that goes back to the system when it is dropped, which the heap's may not."""
    if size < _SMALLEST_MAPPED_SLOT:
        return aligned_bytes(size)
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    # A forked child would keep a copy of each page that is then written.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with contextlib.suppress(OSError):
            mapping.madvise(advice)
    return np.frombuffer(mapping, np.uint8)
