"""`cache=directory`, for objects and Zarr's chunks: the blocks of them that have been fetched.

A block is named by its file's stamp, so that of another version is never found.
"""

import os
from pathlib import Path

import deflate

from dali_cosmo._arrays import Array
from dali_cosmo._sharing import digest
from dali_cosmo._storage.cache.quota import CacheQuota, note_use
from dali_cosmo._storage.versions import FileVersion

BLOCK = 2**20
_VERSION = 1
_CHECKSUM = 4


class BlockCache:
    def __init__(self, allowance: CacheQuota) -> None:
        self._allowance, self.is_full = allowance, False

    def load(self, file_version: FileVersion, number: int, to: Array) -> bool:
        """Fill `to` with the whole block. False if that is missing or damaged."""
        checksum, path = bytearray(_CHECKSUM), self._path(file_version, number)
        try:
            with open(path, "rb", buffering=0) as file:
                count = os.readv(file.fileno(), [to.data, checksum])
        except OSError:
            return False
        note_use(path)
        return count == len(to) + _CHECKSUM and checksum == _checksum(to)

    def save(self, file_version: FileVersion, number: int, block: Array) -> None:
        if self.is_full:
            return
        path, size = self._path(file_version, number), len(block) + _CHECKSUM
        try:
            self._allowance.require_memory(size)
            with self._allowance.new_file(path, size) as (descriptor, partial):
                with open(descriptor, "wb") as file:
                    file.writelines([block.data, _checksum(block)])
                os.replace(partial, path)
        except FileNotFoundError:  # another loader took it for a leftover
            pass
        except OSError as error:
            self.is_full = True
            self._allowance.warn_once(file_version.path, error)

    def _path(self, file_version: FileVersion, number: int) -> Path:
        return self._allowance.folder / f"{digest(_VERSION, file_version)}-{number}.block"


def _checksum(block: Array) -> bytes:
    return int(deflate.crc32(block.data)).to_bytes(_CHECKSUM, "little")
