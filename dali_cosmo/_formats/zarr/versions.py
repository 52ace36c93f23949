"""Gives each chunk file of a Zarr array its `FileVersion`: the one from when reading began.

An array may have millions, so they are not in the catalog. A bucket lists those of a smaller array
at once. Any other gets its version at its first read, and must then prove by its times that it is
the file that was there at the start. From then on it is checked like any file.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Mapping

from dali_cosmo._formats.absent_chunks import AbsentChunkWarning
from dali_cosmo._formats.stored_array import StoredArray, chunk_grid_of
from dali_cosmo._formats.zarr.layout import FolderId
from dali_cosmo._storage.failures import RequestFailed, Unreadable
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.store import Status
from dali_cosmo._storage.versions import FileVersion

MAX_LISTED_FILES = 2**15  # chunk files of one array
_CLOCK_SKEW = 2 * 10**9  # nanoseconds by which a server's clock may be ahead of ours
_SECONDS_BEFORE_LAST_TRY = 0.2

Statuses = Mapping[str, Status | None]  # by key; None for a file that is not there


def count_files(array: StoredArray) -> int:
    """The number of chunk or shard files in a fully written array."""
    layout = array.chunk_files
    assert layout
    grid = tuple(array.chunk_grid[axis] for axis in layout.axes)
    if layout.shard:
        grid = chunk_grid_of(grid, layout.shard)
    return math.prod(grid)


class ChunkVersions:
    """The chunk versions of all of one reader's arrays. Thread-safe."""

    def __init__(self, since: int, warning: AbsentChunkWarning) -> None:
        """No file may have changed `since` that time, in nanoseconds."""
        self._since = since
        self._warning = warning
        self._by_metadata: dict[FileVersion, ArrayVersions] = {}

    def of_array(self, array: StoredArray) -> "ArrayVersions":
        metadata = array.file_versions[0]
        versions = self._by_metadata.get(metadata)
        if versions is None:
            new_versions = ArrayVersions(array, self._since, self._warning)
            versions = self._by_metadata.setdefault(metadata, new_versions)
        return versions


class ArrayVersions:
    """The versions of the files below one array's folder. Thread-safe.

    They are all in one store, so they go by their keys: a batch then makes no path for a file that
    has been read before.
    """

    def __init__(self, array: StoredArray, since: int, warning: AbsentChunkWarning) -> None:
        assert array.chunk_files
        self._metadata = array.file_versions[0]
        self._folder = self._metadata.path.parent
        self._folder_id = array.chunk_files.folder
        self._store = self._folder.store
        self._since = since
        self._warning = warning
        self.is_listed = self._store.is_on_server and count_files(array) <= MAX_LISTED_FILES
        self._listing: Mapping[str, Status] | None = None
        self._listing_lock = threading.Lock()
        self.known: dict[str, FileVersion | None] = {}  # None for a file that is not there

    def file_version(self, path: StorePath) -> FileVersion | None:
        """None if there surely is no such file, so that its cells have the fill value."""
        key = path.key
        if key not in self.known:
            self.accept({key: self.look_up(key)})
        return self.known[key]

    def list_files(self) -> None:
        """Get all the statuses in one listing, the first time, if the array is one to be listed."""
        with self._listing_lock:
            if self.is_listed and self._listing is None:
                with contextlib.suppress(RequestFailed):  # reading may be allowed nonetheless
                    self._listing = self._request_listing()
                self.is_listed = self._listing is not None

    def look_up(self, key: str) -> Status | None:
        """A file's status, for `accept`."""
        self.list_files()
        if self._listing is not None:
            return self._listing.get(key)
        status = self._status_of(key)
        if status is None and self._store.is_on_server:  # ask twice: the answer holds for the run
            time.sleep(_SECONDS_BEFORE_LAST_TRY)
            status = self._status_of(key)
        return status

    def accept(self, statuses: Statuses) -> None:
        """Make these the files' versions, or raise if any is not the file from the start.

        The array's folder is checked here, after the files were looked up, to vouch for that too.
        """
        if self._folder_id:
            self._require_same_on_disk(self._folder_id, statuses)
        elif self._listing is None:
            self._require_same_on_server(statuses)
        else:
            self._require_old(statuses)
        for key, status in statuses.items():
            path = StorePath(self._store, key)
            if status is None:
                self.known.setdefault(key, None)
                self._warning.note_absent(path, self._folder)
            else:
                self.known.setdefault(key, FileVersion(path, *status))

    def _status_of(self, key: str) -> Status | None:
        try:
            return self._store.status(key)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _os_path_of(self, key: str) -> str:
        os_path = self._store.os_path(key)
        assert os_path is not None
        return os_path

    def _request_listing(self) -> Mapping[str, Status] | None:
        if not self._folder.can_list():
            return None
        listing = self._store.list_recursively(self._folder.key)
        metadata_status = listing.get(self._metadata.path.key)
        if metadata_status is None:  # a server that has just started may list nothing
            return None
        self._metadata.check(metadata_status)
        return listing

    def _require_same_on_server(self, statuses: Statuses) -> None:
        metadata_now = self._status_of(self._metadata.path.key)
        self._metadata.check(metadata_now)
        # Some servers give the time of their answer as that of the last change.
        has_true_times = metadata_now and metadata_now.changed == self._metadata.changed
        if has_true_times:
            self._require_old(statuses)

    def _require_same_on_disk(self, folder_at_start: FolderId, statuses: Statuses) -> None:
        """Old files keep their times if a folder or a link above them is swapped; it does not."""
        self._metadata.check()
        folder_now = FolderId.of(self._os_path_of(self._folder.key))
        if not folder_at_start.is_same(folder_now):
            raise self._changed_error(self._folder.key)
        for key, status in statuses.items():
            if status is None and os.path.islink(self._os_path_of(key)):
                path = StorePath(self._store, key)
                raise Unreadable(f"{path} is a link to a file that is gone. Restore it.")

        subfolders = self._subfolders_above(statuses)
        self._require_old(statuses)
        self._require_old({key: self._status_of(key) for key in subfolders})
        if self._is_new(folder_now.changed):  # an entry came or went: a chunk, a link, or another
            for key in (*statuses, *subfolders):
                os_path = self._os_path_of(key)
                if not os.path.lexists(os_path) or self._is_new(os.lstat(os_path).st_ctime_ns):
                    raise self._changed_error(key)

    def _subfolders_above(self, statuses: Statuses) -> set[str]:
        """The keys of the folders between the array's own and these files."""
        subfolders: set[str] = set()
        for key in statuses:
            parent = key.rpartition("/")[0]
            while parent != self._folder.key and parent not in subfolders:
                subfolders.add(parent)
                parent = parent.rpartition("/")[0]
        return subfolders

    def _require_old(self, statuses: Statuses) -> None:
        for key, status in statuses.items():
            if status and self._is_new(status.changed):
                raise self._changed_error(key)

    def _is_new(self, changed: int) -> bool:
        """Whether a ctime, which no copy can set back, lies after the start."""
        if changed <= self._since:
            return False
        skew = 0
        if self._metadata.path.is_slow():
            skew = _CLOCK_SKEW
        # A time that has yet to come only shows that a clock is wrong.
        return self._since + skew < changed <= time.time_ns() + skew

    def _changed_error(self, key: str) -> Unreadable:
        return Unreadable(
            f"{StorePath(self._store, key)} has changed since the loader was built. Leave files "
            "alone while they are read, or build a new loader."
        )
