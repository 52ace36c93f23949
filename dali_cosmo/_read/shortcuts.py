"""Serves the boxes that lie in resting files, and checks those files, with no Python for each.

A batch from thousands of snapshots has a file for each frame, and Python's work on each would
take a quarter as long as reading a megabyte.
"""

import functools
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record
from dali_cosmo._os import libc
from dali_cosmo._read.attempt import Attempt
from dali_cosmo._read.holders import HeldArray
from dali_cosmo._storage.open_files import OpenFile


class _Shortcut(Record):
    holder: int  # 0 until the rest is filled in
    conversion: int
    path: int
    has_failed: Numbers
    size: int
    modified: int


class Shortcuts:
    """For one type that arrays are read as. Any thread may use it."""

    def __init__(self, arrays: int) -> None:
        self._table = np.zeros(arrays, _Shortcut.dtype)
        self._kept: dict[int, tuple[OpenFile, object]] = {}

    def add(self, number: int, file: OpenFile, held: HeldArray, conversion: Array | None) -> None:
        assert file.resting
        path = np.frombuffer(file.resting[0] + b"\0", np.uint8)
        kept = file, (held, conversion, path)
        if self._kept.setdefault(number, kept) is kept:
            how = 0 if conversion is None else address_of(conversion)
            self._table[number] = 0, how, address_of(path), file.resting[1], *file.file_version[1:3]
            self._table["holder"][number] = held.address

    @staticmethod
    def compile() -> None:
        _has_any_changed.address()

    def supply(self, attempt: Attempt) -> Array:
        """Gives the boxes that have no shortcut."""
        found = self._table[attempt.hyperslabs["holder"]]
        attempt.supplies["holder"] = found["holder"]
        attempt.supplies["conversion"] = found["conversion"]
        attempt.after_reading = functools.partial(self._check, found)
        return np.flatnonzero(found["holder"] == 0)

    def _check(self, found: Array, attempt: Attempt) -> None:
        """If one of their files has changed, have the attempt look at each, and tell how."""
        if _has_any_changed(address_of(found), len(found)):
            numbers = attempt.given["holder"]
            for number in set(numbers[found["holder"] != 0].tolist()):
                file, _ = self._kept[number]
                attempt.files.setdefault(file, []).append(np.flatnonzero(numbers == number))


@Kernel
def _has_any_changed(shortcuts: _Shortcut, count: int) -> Any:
    latest = 0
    for i in range(count):
        own = shortcuts[i]
        if own.holder and own.holder != latest:
            latest = own.holder
            if own.has_failed[0] or not libc.has_size_and_time(own.path, own.size, own.modified):
                return True
    return False
