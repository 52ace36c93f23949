"""What the shared cache and a rank's buffer have in common: entries get room, and are filled."""

from abc import ABC, abstractmethod

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers
from dali_cosmo._os.range_locks import RangeLocks
from dali_cosmo._read.attempt import Descriptor
from dali_cosmo._read.cache.entries import MAX_PARTS, EntryTable
from dali_cosmo._storage.versions import Checkable

_PART_NUMBERS = np.arange(MAX_PARTS)


class EntryStore(ABC):
    """Memory for some of a table's entries. Thread-safe.

    An entry first gets room, with all its parts missing. Whoever holds a part's lock may fill it in
    place. Nobody reads an entry while a part is missing, so a failed fill spoils nothing.
    """

    def __init__(self, table: EntryTable, marks: Array, lock_file: int) -> None:
        """`marks` is `count_marks(table)` zero bytes. Byte p of `lock_file` is part p's lock."""
        self.table = table
        self._has_room = marks[: table.num_entries].view(bool)
        self._is_missing = marks[table.num_entries :].view(bool)
        self._missing_by_entry = self._is_missing.reshape(-1, MAX_PARTS)
        self._lock_file = lock_file
        self.open_locks().close()  # if the system has none, that shows now

    @staticmethod
    def count_marks(table: EntryTable) -> int:
        return table.num_entries * (1 + MAX_PARTS)

    @abstractmethod
    def hold(self, entries: Array) -> Checkable:
        """Call this before looking at entries, and keep the result until they have been read.

        Its `check` raises if they may have been evicted meanwhile.
        """

    @abstractmethod
    def reserve(self, entries: Array) -> None:
        """Give room to these distinct entries, in order, as far as there is any."""

    @abstractmethod
    def addresses_to_fill(self, parts: Array) -> Array:
        """The address of each part's entry."""

    @abstractmethod
    def describe(self, number: int) -> Descriptor:
        """Describe an array for the read kernel, which may then read its filled entries."""

    @abstractmethod
    def close(self) -> None:
        """Take no more room. The memory is freed with the last reference to this store."""

    def have_room(self, entries: Array) -> Array:
        return np.asarray(self._has_room[entries])

    def are_filled(self, entries: Array) -> Array:
        entries = np.ascontiguousarray(entries)
        is_filled = np.empty(len(entries), bool)
        find_filled.call_keeping_gil(
            address_of(entries),
            len(entries),
            address_of(self._has_room),
            address_of(self._is_missing),
            address_of(is_filled),
        )
        return is_filled

    def missing_parts(self, entries: Array) -> Array:
        """The parts that those of these entries that have room still lack."""
        entries = entries[self._has_room[entries]]
        rows, parts = self._missing_by_entry[entries].nonzero()
        return np.asarray(entries[rows] * MAX_PARTS + parts)

    def is_missing(self, part: int) -> bool:
        return bool(self._has_room[part // MAX_PARTS] and self._is_missing[part])

    def note_filled(self, parts: Array) -> None:
        self._is_missing[parts] = False

    def open_locks(self) -> RangeLocks:
        return RangeLocks.on_open_file(self._lock_file)

    def _note_room(self, entries: Array) -> None:
        self._missing_by_entry[entries] = self.table.count_parts(entries)[:, None] > _PART_NUMBERS
        self._has_room[entries] = True


@Kernel
def find_filled(entries: Numbers, count: int, has_room: int, is_missing: int, result: int) -> None:
    """The last three are addresses of booleans.

    It looks at all rooms first, since `_note_room` sets those last.
    """
    is_filled = Numbers(result, np.uint8)
    for index in range(count):
        is_filled[index] = Numbers(has_room, np.uint8)[entries[index]]
    for index in range(count):
        missing_words = Numbers(is_missing + entries[index] * MAX_PARTS)
        for word in range(MAX_PARTS // 8):
            if missing_words[word]:
                is_filled[index] = 0
