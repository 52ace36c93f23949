"""A table of the arrays in resting files, which serves and checks them with no Python for each.

A resting file is mapped, but holds no descriptor (see `_storage/open_files.py`). A batch from
thousands of snapshots has a file for each frame, and Python's work on each would take a quarter as
long as reading a megabyte.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record
from dali_cosmo._os import libc
from dali_cosmo._read.attempt import Dependency, Descriptor, ReadAttempt
from dali_cosmo._storage.open_files import OpenFile


class _Entry(Record):
    """One array in its resting file."""

    descriptor: int  # 0 until the rest is filled in
    path: int  # the address of a C string
    has_failed: Numbers  # a word that is set once a read from the mapping fails
    size: int  # these two are the file's version
    modified: int


class RestingArrays:
    """Remembers the descriptors of arrays in resting files. Thread-safe."""

    def __init__(self, num_arrays: int) -> None:
        self._entries = np.zeros(num_arrays, _Entry.dtype)
        self._referents: dict[int, tuple[OpenFile, Descriptor, Array]] = {}

    @staticmethod
    def compile() -> None:
        _may_any_have_changed.address()

    def add(self, number: int, file: OpenFile, descriptor: Descriptor) -> None:
        assert file.resting
        encoded_path, failure_address = file.resting
        path = np.frombuffer(encoded_path + b"\0", np.uint8)
        referents = (file, descriptor, path)
        if self._referents.setdefault(number, referents) is not referents:
            return  # another thread was quicker
        self._entries[number : number + 1] = _Entry.new(
            path=address_of(path),
            has_failed=failure_address,
            size=file.version.size,
            modified=file.version.modified,
        )
        self._entries["descriptor"][number] = descriptor.address

    def supply(self, attempt: ReadAttempt, indices: Array) -> Array:
        """Supply the hyperslabs whose arrays are in the table. Returns the others' indices."""
        numbers = attempt.hyperslabs["array"][indices]
        entries = self._entries[numbers]
        attempt.supplies["descriptor"][indices] = entries["descriptor"]
        attempt.dependency_finders.append(
            functools.partial(self._doubtful_files, entries, numbers, indices)
        )
        return np.asarray(indices[entries["descriptor"] == 0])

    def _doubtful_files(
        self, entries: Array, numbers: Array, indices: Array
    ) -> Iterator[Dependency]:
        """No file, unless a quick look finds a change. Then all, for the usual check to explain."""
        if not _may_any_have_changed(address_of(entries), len(entries)):
            return
        for number in np.unique(numbers[entries["descriptor"] != 0]).tolist():
            file, _, _ = self._referents[number]
            yield Dependency(indices[numbers == number], files=(file,), paths=())


@Kernel
def _may_any_have_changed(entries: _Entry, count: int) -> Any:
    latest_descriptor = 0
    for index in range(count):
        entry = entries[index]
        if not entry.descriptor or entry.descriptor == latest_descriptor:
            continue
        latest_descriptor = entry.descriptor
        if entry.has_failed[0]:
            return True
        if not libc.file_has_size_and_time(entry.path, entry.size, entry.modified):
            return True
    return False
