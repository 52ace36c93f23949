"""The disk cache: blocks of any store's files, in a sparse copy of each file.

    | block 0 | block 1 | ... | last block | checksum 0 | checksum 1 | ... |

Each block lies at the same offset as in the original, so a complete copy can be mapped, or opened
by h5py. A block's checksum is written after it, and a block counts only while that matches. So
ranks need no lock, and what a killed one leaves is never read.

A copy is named by its original's version, so that of another version is never found.
"""

import contextlib
import math
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import deflate
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._sharing import digest
from dali_cosmo._storage.cache.quota import CacheQuota, note_use
from dali_cosmo._storage.fetch import Range
from dali_cosmo._storage.stores.local import LOCAL
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion

BLOCK_BYTES = 2**20

_VERSION = 3
_CHECKSUM_BYTES = 8
_IS_WRITTEN = 1 << 32  # in each checksum, so that none looks like a hole in the file
# A complete copy is *sealed*: its modification time is set to a random second before this one, in
# 2001. Any later write ends that, and a copy that is made again is another version.
_LAST_SEAL_SECOND = 10**9


def count_blocks(original: FileVersion) -> int:
    return math.ceil(original.size / BLOCK_BYTES)


def block_range(original: FileVersion, block: int) -> Range:
    start = block * BLOCK_BYTES
    return Range(original, start, min(start + BLOCK_BYTES, original.size))


class SparseCopy:
    """One open copy, of which any blocks may be there."""

    def __init__(self, original: FileVersion, file_descriptor: int, quota: CacheQuota) -> None:
        self._original = original
        self._file_descriptor = file_descriptor
        self._quota = quota

    def read_block(self, block: int) -> Array | None:
        """None if it is missing or damaged."""
        checksum = os.pread(self._file_descriptor, _CHECKSUM_BYTES, self._checksum_offset(block))
        if not any(checksum):
            return None
        _, start, stop = block_range(self._original, block)
        data = np.empty(stop - start, np.uint8)
        count = os.preadv(self._file_descriptor, [data.data], start)
        if count != len(data) or checksum != _checksum_of(data):
            return None
        return data

    def reserve_block(self, block: int) -> None:
        """Take the room for one block and its checksum, or raise an OSError."""
        _, start, stop = block_range(self._original, block)
        checksum_offset = self._checksum_offset(block)
        extents = [range(start, stop), range(checksum_offset, checksum_offset + _CHECKSUM_BYTES)]
        self._quota.reserve(self._file_descriptor, extents)

    def reserve_all(self) -> None:
        """Take the room for all blocks, or none of it and raise an OSError."""
        size = self._checksum_offset(count_blocks(self._original))
        self._quota.reserve(self._file_descriptor, [range(size)])

    def write_block(self, block: int, data: Array) -> None:
        self._quota.require_memory(len(data))  # each time, since other ranks are writing too
        self._write(data.data, block * BLOCK_BYTES)
        self._write(memoryview(_checksum_of(data)), self._checksum_offset(block))

    def seal(self) -> None:
        """Mark the copy as complete, so that it is trusted without a look at its checksums."""
        os.fsync(self._file_descriptor)
        seal = secrets.randbelow(_LAST_SEAL_SECOND)
        os.utime(self._file_descriptor, (time.time(), seal))

    def _checksum_offset(self, block: int) -> int:
        return self._original.size + block * _CHECKSUM_BYTES

    def _write(self, data: memoryview, offset: int) -> None:
        while data:
            count = os.pwrite(self._file_descriptor, data, offset)
            data = data[count:]
            offset += count


class DiskCache:
    """The folder of copies, which a node's ranks share. Thread-safe."""

    def __init__(self, directory: str, max_bytes: int | None) -> None:
        self.quota = CacheQuota(directory, max_bytes)

    def path_of(self, original: FileVersion) -> Path:
        return self.quota.folder / f"{digest(_VERSION, original)}.copy"

    @contextlib.contextmanager
    def open(self, original: FileVersion, *, create: bool) -> Iterator[SparseCopy]:
        """Raises an OSError if there is no copy, or none can be made."""
        path = self.path_of(original)
        flags = os.O_RDWR
        if create:
            flags |= os.O_CREAT
        file_descriptor = os.open(path, flags, 0o600)
        try:
            note_use(file_descriptor)
            yield SparseCopy(original, file_descriptor, self.quota)
        finally:
            if create and os.fstat(file_descriptor).st_size == 0:  # there was no room
                path.unlink(missing_ok=True)
            os.close(file_descriptor)

    def complete_copy(self, original: FileVersion) -> FileVersion | None:
        """The version of the copy, if it is sealed."""
        path = self.path_of(original)
        try:
            note_use(path)
            copy = FileVersion.of(StorePath(LOCAL, str(path)))
        except OSError:
            return None
        complete_size = original.size + count_blocks(original) * _CHECKSUM_BYTES
        is_sealed = copy.modified < _LAST_SEAL_SECOND * 10**9
        if is_sealed and copy.size == complete_size:
            return copy
        return None

    def remove_other_version(self, original: FileVersion) -> None:
        """Remove the copy of what was at this path when this was last called for it.

        A link, named by the path alone, leads there. To list the folder instead would make the
        time to fill it grow with the square of its files.
        """
        link = self.quota.folder / f"{digest(original.path)}.latest"
        name = self.path_of(original).name
        with contextlib.suppress(FileNotFoundError):
            earlier_name = os.readlink(link)
            if earlier_name == name:
                return
            link.unlink()
            self.quota.remove(self.quota.folder / earlier_name)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(name)


def _checksum_of(data: Array) -> bytes:
    return (_IS_WRITTEN | int(deflate.crc32(data.data))).to_bytes(_CHECKSUM_BYTES, "little")
