"""Opens a file in any store as a Python file object, from which a format reads its metadata."""

import functools
import io
from collections.abc import Sequence
from typing import IO, Any

from dali_cosmo._arrays import Array
from dali_cosmo._os.threads import map_concurrently
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.stores.local import require_regular_file
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion

_PAGE_BYTES = 2**18
_PAGES_KEPT_PER_FILE = 64
# What `prefetch_first_pages` has fetched. A file takes its page out of here when it first needs it.
_first_pages: dict[FileVersion, Array] = {}


def open_binary(path: StorePath) -> IO[bytes]:
    """Open a local or remote file for reading bytes."""
    os_path = path.os_path
    if os_path is None:
        return io.BufferedReader(RemoteFile(path))
    require_regular_file(os_path)
    return open(os_path, "rb")


def prefetch_first_pages(paths: Sequence[StorePath]) -> None:
    """Fetch the first page of each remote file among these, all at once.

    HDF5 opens one file at a time, so it would otherwise wait for each of these requests in turn.
    A failure is ignored here: it comes up again when that file is opened.
    """
    remote_paths = [path for path in paths if path.store.is_on_server]
    results = map_concurrently(_fetch_first_page, remote_paths)
    _first_pages.clear()
    for result in results:
        if not isinstance(result, BaseException):
            file_version, page = result
            _first_pages[file_version] = page


class RemoteFile(io.RawIOBase):
    """A read-only, seekable view of one version of a remote file.

    Each request takes a round trip, so small reads are served from cached pages of 256 KiB.

    Attributes:
        failure: The error of the last read that failed. HDF5 may report a failed read as a
            damaged file, so its callers look here for the real cause.
    """

    def __init__(self, path: StorePath) -> None:
        self.file_version = FileVersion.of(path)
        self.failure: BaseException | None = None
        self._position = 0
        # The cache does not refer to `self`, so its pages are freed as soon as the file is dropped.
        load_page = functools.partial(_load_page, self.file_version)
        self._cached_page = functools.lru_cache(_PAGES_KEPT_PER_FILE)(load_page)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self.file_version.size
        self._position = offset
        return offset

    def readall(self) -> bytes:
        remaining = max(0, self.file_version.size - self._position)
        return self.read(remaining) or b""

    def readinto(self, buffer: Any) -> int:
        destination = memoryview(buffer).cast("B")
        start = self._position
        stop = min(start + len(destination), self.file_version.size)
        try:
            while self._position < stop:
                content = self._next_bytes(stop)
                offset = self._position - start
                destination[offset : offset + len(content)] = content.data
                self._position += len(content)
        except (OSError, Unreadable) as error:
            self.failure = error
            raise
        return self._position - start

    def _next_bytes(self, stop: int) -> Array:
        """Return the bytes from the position up to `stop`, or up to the end of a cached page."""
        count = stop - self._position
        if count > _PAGE_BYTES:
            return self.file_version.fetch(self._position, stop)
        page_number, offset = divmod(self._position, _PAGE_BYTES)
        return self._cached_page(page_number)[offset : offset + count]


def _load_page(file_version: FileVersion, page_number: int) -> Array:
    """Return the page that `prefetch_first_pages` has fetched, or else fetch it."""
    if page_number == 0:
        page = _first_pages.pop(file_version, None)
        if page is not None:
            return page
    return _fetch_page(file_version, page_number)


def _fetch_first_page(path: StorePath) -> tuple[FileVersion, Array]:
    file_version = FileVersion.of(path)
    return file_version, _fetch_page(file_version, 0)


def _fetch_page(file_version: FileVersion, page_number: int) -> Array:
    start = page_number * _PAGE_BYTES
    stop = min(start + _PAGE_BYTES, file_version.size)
    return file_version.fetch(start, stop)
