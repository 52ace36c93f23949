"""Keeps a limited number of local files open.

Mapping a file anew takes longer than reading a megabyte of it. So files beyond the limit *rest*:
each keeps its mapping but gives up its descriptor, and is checked by its path.
"""

import collections
import os
import resource
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from dali_cosmo._os.mapped_files import can_keep_closed_file_mapped, catch_bus_errors
from dali_cosmo._storage.stores.local import LOCAL
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion, PathChecks

Handle = TypeVar("Handle")
_Key = tuple[FileVersion, str | None]  # with the dataset's name, for a library's handle

_MAX_OPEN_FILES = 128
# Other loaders and the user need descriptors too, so these divide the process's limit.
_LOADER_SHARE = 16
_ALL_LOADERS_SHARE = 4
_MAX_RESTING_BYTES = 2**36  # their page tables take a 512th of this
_FASTER_UNMAPPED_BYTES = 2**22  # for a file that is read once, and closed


class OpenFile:
    """A catalogued local file, which stays open until the last reference to this is gone."""

    def __init__(self, version: FileVersion, use_mmap: bool | None) -> None:
        os_path = version.path.os_path
        assert os_path is not None
        try:
            self.handle = LOCAL.open(os_path, version.size, use_mmap)
        except FileNotFoundError:
            version.check()  # which has the better message
            raise
        self.version = version
        self.resting: tuple[bytes, int] | None = None  # as `LocalFile.keep_only_mapping` gives it
        self.derived: dict[Hashable, Any] = {}  # what its users keep for as long as it is open

    def rest(self) -> None:
        """Give up the descriptor, if the file is mapped."""
        if self.handle.address:
            self.resting = self.handle.keep_only_mapping()

    def check(self) -> None:
        """Raise unless all that was read so far is what the file held when it was catalogued.

        This must follow each read, since a rewritten file would give new values for old labels.
        """
        try:
            status = self.handle.status()
        except FileNotFoundError:
            status = None
        self.version.check(status)


class OpenFiles:
    """Keeps the most recently used files open. Threads wait only for others on the same file."""

    def __init__(self, use_mmap: bool | None, path_checks: PathChecks) -> None:
        process_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.capacity = max(2, min(_MAX_OPEN_FILES, process_limit // _LOADER_SHARE))
        self._capacity_of_all = max(2, process_limit // _ALL_LOADERS_SHARE)
        self._use_mmap = use_mmap
        self._path_checks = path_checks
        self._open: collections.OrderedDict[_Key, Any] = collections.OrderedDict()  # oldest first
        self._resting: dict[_Key, OpenFile] = {}
        self._resting_bytes = 0
        self.derived: dict[Hashable, Any] = {}  # what users keep until the next `clear`
        self._lock = threading.Lock()
        self._path_locks: dict[StorePath, threading.Lock] = {}
        if use_mmap is not False:
            catch_bus_errors()
        _INSTANCES.add(weakref.ref(self, _INSTANCES.discard))

    def open(self, version: FileVersion) -> OpenFile:
        """The file: open, or at rest if too many are."""
        return self.keep(version, None, lambda: self._open_anew(version))

    def open_resting(self, version: FileVersion) -> OpenFile | None:
        """The file at rest. None if it cannot be mapped, or there is no room."""
        file = self._resting.get((version, None))
        if file is not None or not self._has_room_to_rest(version):
            return file
        new_file = OpenFile(version, self._use_mmap)
        new_file.rest()
        if not new_file.resting:
            return None
        return self.keep(version, None, lambda: new_file)

    def keep(
        self, version: FileVersion, dataset: str | None, open_it: Callable[[], Handle]
    ) -> Handle:
        """What `open_it` gives for this file, or for a dataset that a format's library reads."""
        key = (version, dataset)
        with self._path_locks.setdefault(version.path, threading.Lock()):
            kept: Handle | None = self._look_up(key)
            if kept is not None:
                return kept
            handle = open_it()
            dropped = self._add(key, handle)
        del dropped  # unmapping takes time, so it is done outside the locks
        if _count_all_open() > self._capacity_of_all:
            fullest = max(_instances(), key=lambda files: len(files._open))
            fullest._close_oldest()
        return handle

    def clear(self) -> None:
        """Let go of all files. Each closes once no read uses it."""
        with self._lock:
            dropped = (self._open, self._resting, self.derived)
            self._open = collections.OrderedDict()
            self._resting = {}
            self._resting_bytes = 0
            self.derived = {}
        del dropped

    def clear_if_a_library_has_a_changed_file(self) -> None:
        with self._lock:
            keys = list(self._open)
        for version, dataset in keys:
            if dataset and version.path.os_path is not None and not version.is_current():
                self.clear()
                return

    def _open_anew(self, version: FileVersion) -> OpenFile:
        is_full = len(self._open) >= self.capacity or _count_all_open() >= self._capacity_of_all
        should_rest = is_full and self._has_room_to_rest(version)
        will_soon_close = is_full and not should_rest
        use_mmap = self._use_mmap
        if use_mmap is None and will_soon_close and version.size <= _FASTER_UNMAPPED_BYTES:
            use_mmap = False
        file = OpenFile(version, use_mmap)
        self._path_checks.note_opening(version)
        if should_rest:
            file.rest()
        return file

    def _has_room_to_rest(self, version: FileVersion) -> bool:
        fits = self._resting_bytes + version.size <= _MAX_RESTING_BYTES
        return fits and can_keep_closed_file_mapped()

    def _look_up(self, key: _Key) -> Any:
        with self._lock:
            if key in self._open:
                self._open.move_to_end(key)
                return self._open[key]
            return self._resting.get(key)

    def _add(self, key: _Key, handle: object) -> object:
        """Returns what had to make way, if anything."""
        with self._lock:
            if isinstance(handle, OpenFile) and handle.resting:
                self._resting[key] = handle
                self._resting_bytes += handle.version.size
                return None
            self._open[key] = handle
            if len(self._open) > self.capacity:
                return self._open.popitem(last=False)
            return None

    def _close_oldest(self) -> None:
        with self._lock:
            if not self._open:
                return
            oldest = self._open.popitem(last=False)
        del oldest


_INSTANCES: set[weakref.ref[OpenFiles]] = set()
os.register_at_fork(after_in_child=_INSTANCES.clear)  # their locks may be held


def _instances() -> list[OpenFiles]:
    """Unlike a loop over a WeakSet, this is safe while another thread builds a loader."""
    instances = []
    for reference in _INSTANCES.copy():
        files = reference()
        if files is not None:
            instances.append(files)
    return instances


def _count_all_open() -> int:
    count = 0
    for files in _instances():
        count += len(files._open)
    return count


def forget_changed_files() -> None:
    """Close handles on changed files: while one is open, HDF5 serves the file's old contents."""
    for files in _instances():
        files.clear_if_a_library_has_a_changed_file()
