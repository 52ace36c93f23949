"""Keeps a limited number of files open, and checks that they have not changed.

An open file is checked after each read, since one that was rewritten would give new values for old
labels. One that was replaced or deleted still gives its old values, so paths are checked rarely.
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

from dali_cosmo._native.mappings import catch_bus_errors
from dali_cosmo._storage.stamps import Stamp
from dali_cosmo._storage.stores import store_of

Opened = TypeVar("Opened")

SECONDS_BETWEEN_CHECKS = 5


class OpenFile:
    """A store's handle on a catalogued file."""

    def __init__(self, stamp: Stamp, use_mmap: bool | None) -> None:
        try:
            self.handle = store_of(stamp.path).open(stamp.path, stamp.size, use_mmap)
        except FileNotFoundError:
            stamp.check()
            raise
        self.stamp = stamp
        self.notes: dict[Hashable, Any] = {}  # what readers keep for as long as it is open

    def check(self) -> None:
        """Raise unless all that was read so far is what the file held when it was catalogued."""
        self.stamp.check(self.handle.status())


class OpenFiles:
    """Keeps the most recently used files open. Threads wait only for others on the same file."""

    def __init__(self, use_mmap: bool | None) -> None:
        # A mapping takes a second descriptor, and other loaders and the user need theirs.
        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.capacity = max(2, min(128, allowed // 16))
        self._use_mmap = use_mmap
        self._open: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._file_locks: dict[str, threading.Lock] = {}
        self._checked_at: dict[Stamp, float] = {}
        self.make_checks_due()
        _EVERY.add(self)

    def file(self, stamp: Stamp) -> OpenFile:
        def open_it() -> OpenFile:
            started, file = time.monotonic(), OpenFile(stamp, self._use_mmap)
            self._checked_at[stamp] = started
            return file

        return self.kept(stamp, None, open_it)

    def kept(self, stamp: Stamp, dataset: str | None, open_it: Callable[[], Opened]) -> Opened:
        """What `open_it` gives for this file, or for a dataset that a format's library reads."""
        key = stamp, dataset
        with self._file_locks.setdefault(stamp.path, threading.Lock()):
            with self._lock:
                if key in self._open:
                    self._open.move_to_end(key)
                    kept: Opened = self._open[key]
                    return kept
            opened = open_it()
            with self._lock:
                self._open[key] = opened
                is_full = len(self._open) > self.capacity
                oldest = self._open.popitem(last=False) if is_full else None
        del oldest  # unmapping takes time, so outside the locks
        return opened

    def check_if_due(self, stamps: Iterable[Stamp]) -> None:
        for stamp in stamps:
            if self._is_due(stamp):
                with self._file_locks.setdefault(stamp.path, threading.Lock()):
                    if self._is_due(stamp):
                        started = time.monotonic()
                        stamp.check()
                        self._checked_at[stamp] = started

    def make_checks_due(self) -> None:
        self._checked_at = {}
        if self._use_mmap is not False:
            catch_bus_errors()

    def clear(self) -> None:
        with self._lock:
            dropped, self._open = self._open, collections.OrderedDict()
        del dropped

    def forget_changed_files(self) -> None:
        with self._lock:
            keys = list(self._open)
        if not all(stamp.is_current() for stamp, dataset in keys if dataset):
            self.clear()

    def _is_due(self, stamp: Stamp) -> bool:
        return time.monotonic() - self._checked_at.get(stamp, -math.inf) > SECONDS_BETWEEN_CHECKS


_EVERY: weakref.WeakSet[OpenFiles] = weakref.WeakSet()
os.register_at_fork(after_in_child=_EVERY.clear)  # their locks may be held


def forget_changed_files() -> None:
    """Close handles on changed files: while one is open, HDF5 serves the file's old contents."""
    for files in list(_EVERY):
        files.forget_changed_files()
