"""Keeps a limited number of files open, and checks that they have not changed.

An open file is checked after each read, since one that was rewritten would give new values for old
labels. One that was replaced or deleted still gives its old values, so paths are checked rarely.
"""

import collections
import contextlib
import errno
import os
import resource
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import h5py
import numpy as np

from dali_cosmo._formats.files import Stamp, open_file
from dali_cosmo._formats.through_h5py import open_dataset
from dali_cosmo._machine import is_remote
from dali_cosmo._native.mappings import Mapping, catch_bus_errors
from dali_cosmo._read.tables import Source

SECONDS_BETWEEN_CHECKS = 5

Handle = TypeVar("Handle")


class RawFile:
    """A descriptor and perhaps a mapping. They close when their last user lets go."""

    def __init__(self, stamp: Stamp, use_mmap: bool | None) -> None:
        self.descriptor, self._stamp = -1, stamp
        self.descriptor = os.open(stamp.path, os.O_RDONLY | os.O_NONBLOCK)
        self.sources: dict[int, tuple[Source, Source]] = {}  # placed and unplaced, kept alive
        self.mapping: Mapping | None = None
        self.is_remote = False
        if use_mmap is not False:
            self.is_remote = is_remote(stamp.check(self.descriptor).st_dev)
        if use_mmap or (use_mmap is None and not self.is_remote):
            with contextlib.suppress(OSError, ValueError):  # pread serves where mapping is refused
                self.mapping = Mapping(self.descriptor, stamp.size)

    def check(self) -> None:
        """Raise unless all that was read so far is what the file held when it was catalogued."""
        self._stamp.check(self.descriptor)
        if self.mapping and self.mapping.has_failed:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class OpenFiles:
    """Keeps the most recently used files open. Threads wait only for others on the same file."""

    def __init__(self, use_mmap: bool | None) -> None:
        # A mapping takes a second descriptor, and other loaders and the user need theirs.
        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.capacity = max(2, min(128, allowed // 16))
        self._use_mmap = use_mmap
        self._handles: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._file_locks: dict[str, threading.Lock] = {}
        self._checked_at: dict[Stamp, float] = {}
        self._remote_folders: set[str] = set()  # whose files need no `stat` to tell that
        self.make_checks_due()
        _EVERY.add(self)

    def source(self, stamp: Stamp, unplaced: Source) -> tuple[Source, RawFile]:
        def open_it() -> RawFile:
            started, folder = time.monotonic(), os.path.dirname(stamp.path)
            try:
                file = RawFile(stamp, False if folder in self._remote_folders else self._use_mmap)
            except FileNotFoundError:
                stamp.check()
                raise
            if file.is_remote and not self._use_mmap:
                self._remote_folders.add(folder)
            self._checked_at[stamp] = started
            return file

        file = self._get(stamp, None, open_it)
        if unplaced.address not in file.sources:
            memory = file.mapping.address if file.mapping else 0
            placed = unplaced.inside(None, file.descriptor, memory, stamp.size)
            file.sources.setdefault(unplaced.address, (placed, unplaced))
        placed, _ = file.sources[unplaced.address]
        return placed, file

    def dataset(self, stamp: Stamp, name: str) -> h5py.Dataset:
        return self._get(stamp, name, lambda: open_dataset(open_file(stamp.path), name))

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
            dropped, self._handles = self._handles, collections.OrderedDict()
        del dropped

    def forget_changed_files(self) -> None:
        with self._lock:
            keys = list(self._handles)
        if not all(stamp.is_current() for stamp, dataset in keys if dataset):
            self.clear()

    def _is_due(self, stamp: Stamp) -> bool:
        return time.monotonic() - self._checked_at.get(stamp, -np.inf) > SECONDS_BETWEEN_CHECKS

    def _get(self, stamp: Stamp, dataset: str | None, open_it: Callable[[], Handle]) -> Handle:
        key = stamp, dataset
        with self._file_locks.setdefault(stamp.path, threading.Lock()):
            with self._lock:
                if key in self._handles:
                    self._handles.move_to_end(key)
                    kept: Handle = self._handles[key]
                    return kept
            handle = open_it()
            with self._lock:
                self._handles[key] = handle
                is_full = len(self._handles) > self.capacity
                oldest = self._handles.popitem(last=False) if is_full else None
        del oldest  # unmapping takes time, so outside the locks
        return handle


_EVERY: weakref.WeakSet[OpenFiles] = weakref.WeakSet()
os.register_at_fork(after_in_child=_EVERY.clear)  # their locks may be held


def forget_changed_files() -> None:
    """Close handles on changed files: while one is open, HDF5 serves the file's old contents."""
    for files in list(_EVERY):
        files.forget_changed_files()
