"""Keeps a limited number of files open, and checks that they have not changed.

An open file is checked after each read, since one that was rewritten would give new values for old
labels. One that was replaced or deleted still gives its old values, so paths are checked rarely.

Mapping a file anew takes longer than reading a megabyte of it. So those beyond the limit *rest*:
each keeps its mapping but no descriptor, and is checked by its path.
"""

import collections
import math
import os
import resource
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from dali_cosmo._os.mapped_files import catch_bus_errors, has_room_to_keep_one
from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._storage.stores.registry import LOCAL
from dali_cosmo._storage.versions import FileVersion

Opened = TypeVar("Opened")

SECONDS_BETWEEN_CHECKS = 5
_MOST_RESTING_BYTES = 2**36  # their page tables take a 512th of this
_FASTER_UNMAPPED_BYTES = 2**22  # for a file that is read once, and closed


class OpenFile:
    """A handle on a catalogued local file."""

    resting: tuple[bytes, int] | None = None  # as `LocalFile.rest` gives it

    def __init__(self, file_version: FileVersion, use_mmap: bool | None) -> None:
        try:
            self.handle = LOCAL.open(file_version.path, file_version.size, use_mmap)
        except FileNotFoundError:
            file_version.check()
            raise
        self.file_version = file_version
        self.notes: dict[Hashable, Any] = {}  # what readers keep for as long as it is open

    def check(self) -> None:
        """Raise unless all that was read so far is what the file held when it was catalogued."""
        try:
            found = self.handle.status()
        except FileNotFoundError:
            found = None
        self.file_version.check(found)


class OpenFiles:
    """Keeps the most recently used files open. Threads wait only for others on the same file."""

    def __init__(self, use_mmap: bool | None) -> None:
        # Other loaders and the user need descriptors too.
        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.capacity = max(2, min(128, allowed // 16))
        self._budget = max(2, allowed // 4)  # for all of the process's loaders together
        self._use_mmap = use_mmap
        self._open: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._resting: dict[Any, Any] = {}
        self._resting_bytes = 0
        self.notes: dict[Hashable, Any] = {}  # what readers keep for as long as those rest
        self._lock = threading.Lock()
        self._file_locks: dict[str, threading.Lock] = {}
        self._checked_at: dict[FileVersion, float] = {}
        if use_mmap is not False:
            catch_bus_errors()
        _EVERY.add(weakref.ref(self, _EVERY.discard))

    def file(self, file_version: FileVersion) -> OpenFile:
        def open_it() -> OpenFile:
            is_full = len(self._open) >= self.capacity or _open_in_all() >= self._budget
            use_mmap = self._use_mmap
            may_rest = is_full and self._has_room_for(file_version)
            if is_full and not may_rest and file_version.size <= _FASTER_UNMAPPED_BYTES:
                use_mmap = bool(use_mmap)
            started, file = time.monotonic(), OpenFile(file_version, use_mmap)
            self._checked_at[file_version] = started
            if may_rest and file.handle.address:
                file.resting = file.handle.rest()
            return file

        return self.kept(file_version, None, open_it)

    def resting(self, file_version: FileVersion) -> OpenFile | None:
        """The file at rest, if it can be mapped and there is room."""
        if (file := self._resting.get((file_version, None))) or not self._has_room_for(
            file_version
        ):
            return file
        if (file := OpenFile(file_version, self._use_mmap)).handle.address:
            file.resting = file.handle.rest()
            return self.kept(file_version, None, lambda: file)
        return None

    def _has_room_for(self, file_version: FileVersion) -> bool:
        return (
            self._resting_bytes + file_version.size <= _MOST_RESTING_BYTES
            and has_room_to_keep_one()
        )

    def kept(
        self, file_version: FileVersion, dataset: str | None, open_it: Callable[[], Opened]
    ) -> Opened:
        """What `open_it` gives for this file, or for a dataset that a format's library reads."""
        key = file_version, dataset
        with self._file_locks.setdefault(file_version.path, threading.Lock()):
            with self._lock:
                if key in self._open:
                    self._open.move_to_end(key)
                kept: Opened | None = self._open.get(key, self._resting.get(key))
            if kept is not None:
                return kept
            opened = open_it()
            with self._lock:
                if isinstance(opened, OpenFile) and opened.resting:
                    self._resting[key] = opened
                    self._resting_bytes += file_version.size
                    return opened
                self._open[key] = opened
                is_full = len(self._open) > self.capacity
                oldest = self._open.popitem(last=False) if is_full else None
        del oldest  # unmapping takes time, so outside the locks
        if _open_in_all() > self._budget:
            max(_every(), key=lambda files: len(files._open))._close_oldest()
        return opened

    def _close_oldest(self) -> None:
        with self._lock:
            oldest = self._open.popitem(last=False) if self._open else None
        del oldest

    def check_if_due(self, file_versions: Iterable[FileVersion]) -> None:
        for file_version in file_versions:
            if self._is_due(file_version):
                with self._file_locks.setdefault(file_version.path, threading.Lock()):
                    if self._is_due(file_version):
                        started = time.monotonic()
                        file_version.check()
                        self._checked_at[file_version] = started

    def make_checks_due(self) -> None:
        self._checked_at = {}

    def clear(self) -> None:
        with self._lock:
            dropped = self._open, self._resting, self.notes
            self._open, self._resting, self._resting_bytes = collections.OrderedDict(), {}, 0
            self.notes = {}
        del dropped

    def forget_changed_files(self) -> None:
        with self._lock:
            keys = list(self._open)
        if not all(
            file_version.is_current()
            for file_version, name in keys
            if name and not scheme_of(file_version.path)
        ):
            self.clear()

    def _is_due(self, file_version: FileVersion) -> bool:
        return (
            time.monotonic() - self._checked_at.get(file_version, -math.inf)
            > SECONDS_BETWEEN_CHECKS
        )


_EVERY: set[weakref.ref[OpenFiles]] = set()
os.register_at_fork(after_in_child=_EVERY.clear)  # their locks may be held


def _every() -> list[OpenFiles]:
    """Unlike a loop over a WeakSet, this is safe while another thread builds a loader."""
    return [files for each in _EVERY.copy() if (files := each()) is not None]


def _open_in_all() -> int:
    return sum(len(files._open) for files in _every())


def forget_changed_files() -> None:
    """Close handles on changed files: while one is open, HDF5 serves the file's old contents."""
    for files in _every():
        files.forget_changed_files()
