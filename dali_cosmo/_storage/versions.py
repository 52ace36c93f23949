"""Holds each chunk of a Zarr array to the version that it had when reading began.

An array may have millions, so they are not in the catalogue. A bucket lists those of a smaller
array at once. Any other is stamped at its first read, when a local one also shows by its time
whether it has been written since.
"""

import contextlib
import os
import threading
import time
from collections.abc import Mapping

from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._storage.failures import RequestFailed, Unreadable
from dali_cosmo._storage.stamps import Stamp
from dali_cosmo._storage.store import Status
from dali_cosmo._storage.stores import store_of

MOST_LISTED = 2**15


class Versions:
    """Of the files below one folder. Any thread may use it."""

    def __init__(self, metadata: Stamp, files: int, since: int) -> None:
        self._metadata, self._folder = metadata, os.path.dirname(metadata.path)
        self._store, self._since = store_of(metadata.path), since
        self.is_listed = bool(scheme_of(self._folder)) and files <= MOST_LISTED
        self._listing: Mapping[str, Status] | None = None
        self._lock = threading.Lock()
        self.known: dict[str, Stamp | None] = {}

    def list(self) -> None:
        with self._lock:
            if self.is_listed and self._listing is None:
                with contextlib.suppress(RequestFailed):  # reading may be allowed nonetheless
                    self._listing = self._listed()
                self.is_listed = self._listing is not None

    def stamp(self, path: str) -> Stamp | None:
        """None if there surely is no such file, so that its cells have the fill value."""
        if path not in self.known:
            self.list()
            status = self._asked_for(path) if self._listing is None else self._listing.get(path)
            self.known.setdefault(path, status and Stamp(path, *status))
        return self.known[path]

    def _listed(self) -> Mapping[str, Status] | None:
        if not self._store.can_list(self._folder):
            return None
        found = self._store.below(self._folder)
        # A server that has just started may list nothing.
        if self._metadata.path not in found:
            return None
        self._metadata.check(found[self._metadata.path])
        return found

    def _asked_for(self, path: str) -> Status | None:
        try:
            status = self._store.status(path)
        except (FileNotFoundError, NotADirectoryError):
            self._metadata.check()  # or else the whole array is gone
            self._require_old(path, None)
            return None
        self._require_old(path, status)
        return status

    def _require_old(self, path: str, status: Status | None) -> None:
        """Only where the file system shares our clock. A deletion shows in the folder's time."""
        if scheme_of(path) or self._store.is_slow(self._metadata.path):
            return
        if status is None and os.path.islink(path):
            raise Unreadable(f"{path} is a link to a file that is gone. Restore it.")
        folder = path
        while status is None:
            with contextlib.suppress(FileNotFoundError):
                status = self._store.status(folder := os.path.dirname(folder))
        if self._since < status.modified <= time.time_ns():
            raise Unreadable(
                f"{folder} has changed since the loader was built. Leave files alone while they "
                "are read, or build a new loader."
            )
