"""Open files, and a bound on how many there are."""

import collections
import contextlib
import mmap
import os
import resource
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from dali_cosmo._hdf5.files import Stamp
from dali_cosmo._machine import is_remote
from dali_cosmo._native.memory import Array

Handle = TypeVar("Handle")
Key = tuple[Stamp, str | None]  # a file, and perhaps a dataset in it


class RawFile:
    """A descriptor and perhaps a mapping. They close when their last user lets go."""

    def __init__(self, stamp: Stamp, use_mmap: bool | None) -> None:
        self.descriptor = -1
        self.descriptor = os.open(stamp.path, os.O_RDONLY | os.O_NONBLOCK)
        self.stamp = stamp
        self.check()
        self.mapped: Array | None = None
        if use_mmap or (use_mmap is None and not is_remote(os.fstat(self.descriptor).st_dev)):
            with contextlib.suppress(OSError):  # pread serves where mapping is refused
                mapping = mmap.mmap(self.descriptor, stamp.size, access=mmap.ACCESS_READ)
                self.mapped = np.frombuffer(mapping, np.uint8)

    def check(self) -> None:
        self.stamp.check(self.descriptor)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class Handles:
    """Keeps the most recently used handles."""

    def __init__(self) -> None:
        # A mapping takes a second descriptor, and other loaders and the user need theirs.
        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._capacity = max(2, min(128, allowed // 16))
        self._handles: collections.OrderedDict[Key, Any] = collections.OrderedDict()
        self._lock = threading.Lock()
        _EVERY.add(self)

    def get(self, key: Key, open_it: Callable[[], Handle]) -> Handle:
        with self._lock:
            if key in self._handles:
                self._handles.move_to_end(key)
                kept: Handle = self._handles[key]
                return kept
        handle = open_it()
        with self._lock:
            self._handles[key] = handle
            full = len(self._handles) > self._capacity
            oldest = self._handles.popitem(last=False) if full else None
        del oldest  # unmapping takes time, so outside the lock
        return handle

    def clear(self) -> None:
        with self._lock:
            dropped, self._handles = self._handles, collections.OrderedDict()
        del dropped

    def forget_changed_files(self) -> None:
        with self._lock:
            keys = list(self._handles)
        if not all(stamp.is_current() for stamp, dataset in keys if dataset):
            self.clear()


_EVERY: weakref.WeakSet[Handles] = weakref.WeakSet()
os.register_at_fork(after_in_child=_EVERY.clear)  # their locks may be held


def forget_changed_files() -> None:
    """HDF5 answers for a rewritten file from its caches while any old handle on it is open."""
    for handles in list(_EVERY):
        handles.forget_changed_files()
