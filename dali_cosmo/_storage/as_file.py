"""Any store's file as one of Python's, for a format to read its metadata from."""

import functools
import io
from collections.abc import Sequence
from typing import IO, Any

from dali_cosmo._arrays import Array
from dali_cosmo._os.threads import map_concurrently
from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.stores.local import require_regular_file
from dali_cosmo._storage.versions import FileVersion

_BLOCK = 2**18
_BLOCKS_KEPT = 64
_first_blocks: dict[FileVersion, Array] = {}


def as_file(path: str) -> IO[bytes]:
    if scheme_of(path):
        return io.BufferedReader(RemoteFile(path))
    require_regular_file(path)
    return open(path, "rb")


def read_starts_ahead(paths: Sequence[str]) -> None:
    """HDF5 opens one file at a time, so fetch the first blocks of the next ones at once."""

    def first_block(path: str) -> tuple[FileVersion, Array]:
        return (file_version := FileVersion.of(path)), file_version.fetch(
            0, min(_BLOCK, file_version.size)
        )

    found = map_concurrently(first_block, list(filter(scheme_of, paths)))
    _first_blocks.clear()
    _first_blocks.update(each for each in found if not isinstance(each, BaseException))


class RemoteFile(io.RawIOBase):
    """Small reads come from large blocks, since each request takes a round trip."""

    def __init__(self, path: str) -> None:
        self.file_version, self._at = FileVersion.of(path), 0
        self._block = functools.lru_cache(_BLOCKS_KEPT)(
            functools.partial(_block_of, self.file_version)
        )
        self.failure: BaseException | None = None  # HDF5 may take a failed read for damage

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.file_version.size)[whence]
        return self._at

    def readall(self) -> bytes:
        return self.read(max(0, self.file_version.size - self._at)) or b""

    def readinto(self, buffer: Any) -> int:
        to = memoryview(buffer).cast("B")
        start, stop = self._at, min(self._at + len(to), self.file_version.size)
        try:
            while self._at < stop:
                if stop - self._at > _BLOCK:
                    found = self.file_version.fetch(self._at, stop)
                else:
                    found = self._block(self._at // _BLOCK)[self._at % _BLOCK :][: stop - self._at]
                to[self._at - start : self._at - start + len(found)] = found.data
                self._at += len(found)
        except (OSError, Unreadable) as error:
            self.failure = error
            raise
        return self._at - start


def _block_of(file_version: FileVersion, number: int) -> Array:
    if not number and (ahead := _first_blocks.pop(file_version, None)) is not None:
        return ahead
    return file_version.fetch(number * _BLOCK, min(number * _BLOCK + _BLOCK, file_version.size))
