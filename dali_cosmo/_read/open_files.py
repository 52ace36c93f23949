"""Keeps a limited number of files open, and checks now and then that they have not changed."""

import collections
import contextlib
import mmap
import os
import resource
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import h5py
import numpy as np

from dali_cosmo._arrays import address_of
from dali_cosmo._formats.files import Stamp, open_file
from dali_cosmo._formats.through_h5py import open_dataset
from dali_cosmo._machine import is_remote
from dali_cosmo._read.tables import Source

SECONDS_BETWEEN_CHECKS = 5

Handle = TypeVar("Handle")


class _RawFile:
    """A descriptor and perhaps a mapping. They close when their last user lets go."""

    def __init__(self, stamp: Stamp, use_mmap: bool | None) -> None:
        self.descriptor = -1
        self.descriptor = os.open(stamp.path, os.O_RDONLY | os.O_NONBLOCK)
        device = stamp.check(self.descriptor).st_dev
        self.memory = 0
        self.sources: dict[int, tuple[Source, Source]] = {}  # placed and unplaced, kept alive
        if use_mmap or (use_mmap is None and not is_remote(device)):
            with contextlib.suppress(OSError):  # pread serves where mapping is refused
                mapping = mmap.mmap(self.descriptor, stamp.size, access=mmap.ACCESS_READ)
                self._mapped = np.frombuffer(mapping, np.uint8)
                self.memory = address_of(self._mapped)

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
        _EVERY.add(self)

    def source(self, stamp: Stamp, unplaced: Source) -> Source:
        def open_it() -> _RawFile:
            started = time.monotonic()
            try:
                file = _RawFile(stamp, self._use_mmap)
            except FileNotFoundError:
                stamp.check()
                raise
            self._checked_at[stamp] = started
            return file

        file = self._get(stamp, None, open_it)
        if unplaced.address not in file.sources:
            placed = unplaced.inside(None, file.descriptor, file.memory, stamp.size)
            file.sources.setdefault(unplaced.address, (placed, unplaced))
        placed, _ = file.sources[unplaced.address]
        return Source(placed.record, placed.address, file)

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
