"""Holds each chunk of a Zarr array to the version that it had when reading began.

An array may have millions, so they are not in the catalogue. A bucket lists those of a smaller
array at once. Any other is stamped at its first read, and must then prove by its times that it is
the file that was there at the start.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping

from dali_cosmo._errors import log
from dali_cosmo._formats.zarr.layout import FolderId
from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._storage.failures import RequestFailed, Unreadable
from dali_cosmo._storage.stores.registry import store_of
from dali_cosmo._storage.stores.store import Status
from dali_cosmo._storage.versions import FileVersion

MOST_LISTED = 2**15
_CLOCK_SKEW = 2 * 10**9  # nanoseconds by which a server's clock may be ahead of ours


_SECONDS_BEFORE_LAST_TRY = 0.2
_told_of: set[str] = set()


def tell_of_absent_chunk(chunk: str, array: str | None = None) -> None:
    """Once for each array, however many loaders read it."""
    if (array or chunk) not in _told_of:
        _told_of.add(array or chunk)
        log.warning(
            "%s is not there, so the fill value stands for its cells. That is right if they hold "
            "nothing else, but not for an incomplete copy, or if its writer was stopped. Others "
            "are not reported; `dali-cosmo check --deep` looks for them.",
            chunk,
        )


class Versions:
    """Of the files below one folder. Any thread may use it."""

    def __init__(
        self,
        metadata: FileVersion,
        folder: FolderId | None,
        files: int,
        since: int,
        on_absent: Callable[[str, str], None],
    ) -> None:
        self._metadata = metadata
        self._folder = os.path.dirname(metadata.path)
        self._store = store_of(metadata.path)
        self._folder_id = folder
        self._since = since
        self._on_absent = on_absent
        self.is_listed = bool(scheme_of(self._folder)) and files <= MOST_LISTED
        self._listing: Mapping[str, Status] | None = None
        self._lock = threading.Lock()
        self.known: dict[str, FileVersion | None] = {}

    def list(self) -> None:
        with self._lock:
            if self.is_listed and self._listing is None:
                with contextlib.suppress(RequestFailed):  # reading may be allowed nonetheless
                    self._listing = self._listed()
                self.is_listed = self._listing is not None

    def file_version(self, path: str) -> FileVersion | None:
        """None if there surely is no such file, so that its cells have the fill value."""
        if path not in self.known:
            self.note({path: self.look_up(path)})
        return self.known[path]

    def look_up(self, path: str) -> Status | None:
        self.list()
        if self._listing is not None:
            return self._listing.get(path)
        status = self._status_of(path)
        if status is None and scheme_of(path):  # the answer holds for the whole run
            time.sleep(_SECONDS_BEFORE_LAST_TRY)
            return self._status_of(path)
        return status

    def note(self, found: Mapping[str, Status | None]) -> None:
        """Make these the files' versions, or raise if any is not the one from the start.

        It checks the way to them after they were looked up, and so vouches for that too.
        """
        if self._folder_id:
            self._require_same_on_disk(self._folder_id, found)
        elif self._listing is None:
            self._require_same_on_server(found)
        else:
            self._require_old(found)
        for path, status in found.items():
            self.known.setdefault(path, status and FileVersion(path, *status))
            if status is None:
                self._on_absent(path, self._folder)

    def _status_of(self, path: str) -> Status | None:
        try:
            return self._store.status(path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _listed(self) -> Mapping[str, Status] | None:
        if not self._store.can_list(self._folder):
            return None
        found = self._store.below(self._folder)
        # A server that has just started may list nothing.
        if self._metadata.path not in found:
            return None
        self._metadata.check(found[self._metadata.path])
        return found

    def _require_same_on_server(self, found: Mapping[str, Status | None]) -> None:
        metadata = self._status_of(self._metadata.path)
        self._metadata.check(metadata)
        # Some servers give the time of their answer as that of the last change.
        if metadata and metadata.changed == self._metadata.changed:
            self._require_old(found)

    def _require_same_on_disk(self, before: FolderId, found: Mapping[str, Status | None]) -> None:
        """Old files keep their times if a folder or a link is swapped, but those do not."""
        self._metadata.check()
        now = FolderId.of(self._folder)
        if not before.is_same(now):
            raise _changed(self._folder)
        inner: set[str] = set()
        for path, status in found.items():
            if status is None and os.path.islink(path):
                raise Unreadable(f"{path} is a link to a file that is gone. Restore it.")
            while (path := path.rpartition("/")[0]) != self._folder and path not in inner:
                inner.add(path)
        self._require_old({**found, **{path: self._status_of(path) for path in inner}})
        if self._is_new(now.changed):  # an entry came or went: a chunk, a link, or something else
            for path in (*found, *inner):
                if not os.path.lexists(path) or self._is_new(os.lstat(path).st_ctime_ns):
                    raise _changed(path)

    def _require_old(self, found: Mapping[str, Status | None]) -> None:
        for path, status in found.items():
            if status and self._is_new(status.changed):
                raise _changed(path)

    def _is_new(self, changed: int) -> bool:
        """For the time of the last change of any kind, which no copy can set back."""
        if changed <= self._since:
            return False
        skew = _CLOCK_SKEW if self._store.is_slow(self._metadata.path) else 0
        # A time that has yet to come only shows that a clock is wrong.
        return self._since + skew < changed <= time.time_ns() + skew


def _changed(path: str) -> Unreadable:
    return Unreadable(
        f"{path} has changed since the loader was built. Leave files alone while they are read, "
        "or build a new loader."
    )
