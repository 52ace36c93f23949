"""A file's version, by which every change to a file during a run is noticed."""

import math
import threading
import time
from typing import NamedTuple, Protocol

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._storage.failures import CUT_SHORT, Denied, RequestFailed, Unreadable
from dali_cosmo._storage.stores.local import LocalFile
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.store import Status

SECONDS_BETWEEN_CHECKS = 5  # of one path

_ABSENT = -1  # as a size


class Checkable(Protocol):
    """Something that was read from, and that can tell afterwards whether its bytes were right.

    That is an `OpenFile`, a `FileVersion`, or a `Lease` on the RAM cache.
    """

    def check(self) -> None:
        """Raise `Unreadable` or an OSError if they may not have been."""


class FileVersion(NamedTuple):
    """A file's path, with its size and times when it was catalogued."""

    path: StorePath
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: StorePath) -> "FileVersion":
        """The version that is there now."""
        return cls(path, *path.status())

    @classmethod
    def of_absent(cls, path: StorePath) -> "FileVersion":
        """For a file whose absence counts, as that of a Zarr store's metadata may."""
        return cls(path, _ABSENT, 0, 0)

    def check(self, status: Status | None = None) -> None:
        """Raise `Unreadable` if the file has changed. Every check of what was read ends here.

        `status` is that of an open file or of a server's answer. By default the path is asked.
        """
        try:
            status = status or self.path.status()
        except Denied:
            if self.size == _ABSENT:  # a bucket that may not be listed says this of absent keys
                return
            raise
        except (FileNotFoundError, NotADirectoryError):
            if self.size == _ABSENT:
                return
            raise Unreadable(f"{self.path} was deleted or moved. Put it back.") from None
        if status.size == self.size and status.modified == self.modified:
            return
        sizes = ""
        if self.size not in (status.size, _ABSENT):
            sizes = f" (it had {self.size:,} bytes, now {status.size:,})"
        raise Unreadable(
            f"{self.path} has changed since it was catalogued{sizes}. "
            "Leave files alone while they are read, or build a new loader."
        )

    def is_current(self) -> bool:
        """Whether what an earlier run saved about the file may be trusted.

        Unlike `check`, this is also false after a swap that kept the size and time, or a chmod.
        """
        try:
            status = self.path.status()
        except Denied:
            if self.size == _ABSENT:
                return True
            raise
        except RequestFailed:  # which says nothing of the file
            raise
        except OSError:
            return self.size == _ABSENT
        return status == (self.size, self.modified, self.changed)

    def fetch(self, start: int, stop: int, file: LocalFile | None = None) -> Array:
        """Exactly these bytes, of the file as it was catalogued. It may be open already."""
        if not 0 <= start <= stop <= self.size:
            raise Unreadable(CUT_SHORT)
        if start == stop:
            return np.empty(0, np.uint8)
        try:
            data, status = (file or self.path).fetch(start, stop)
        except OSError as error:
            # HTTP's 416 refuses a range that lies beyond the end.
            may_be_gone_or_shorter = not isinstance(error, RequestFailed) or "416" in str(error)
            if may_be_gone_or_shorter:
                self.check()
            raise
        self.check(status)
        if len(data) != stop - start:
            raise Unreadable(CUT_SHORT)
        return data


class PathChecks:
    """Spaces out the checks of what lies at each path. Thread-safe.

    An open file or a cache still gives the old values after the file was replaced or deleted. So
    the user should hear of that soon, but no batch is wrong meanwhile.
    """

    def __init__(self) -> None:
        self._checked_at: dict[FileVersion, float] = {}
        self._locks: dict[FileVersion, threading.Lock] = {}

    def check_if_due(self, version: FileVersion) -> None:
        if not self._is_due(version):
            return
        with self._locks.setdefault(version, threading.Lock()):
            if self._is_due(version):  # unless another thread has checked it meanwhile
                started = time.monotonic()
                version.check()
                self._checked_at[version] = started

    def note_opening(self, version: FileVersion) -> None:
        """To open a file looks its path up, and the check of the open file does the rest."""
        self._checked_at[version] = time.monotonic()

    def make_all_due(self) -> None:
        self._checked_at = {}

    def _is_due(self, version: FileVersion) -> bool:
        checked_at = self._checked_at.get(version, -math.inf)
        return time.monotonic() - checked_at > SECONDS_BETWEEN_CHECKS
