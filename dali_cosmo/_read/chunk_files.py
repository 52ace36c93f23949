"""Finds the chunks of a Zarr array: in files of their own, or in shards, through their indexes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.zarr.versions import Versions
from dali_cosmo._os.threads import map_concurrently
from dali_cosmo._read.chunk_versions import ChunkVersions
from dali_cosmo._read.heads import HeaderCache, damaged_index
from dali_cosmo._storage.fetch import Fetched, Range
from dali_cosmo._storage.stores.store import Status
from dali_cosmo._storage.versions import FileVersion

Place = Range | BaseException | None  # None for a chunk that was never written

_LISTED_AT_START = 256
_NOWHERE = -1


class _Wanted(NamedTuple):
    array: StoredArray
    versions: Versions
    paths: list[str]  # for each chunk
    inside: list[int]  # and its number in its shard


class ChunkFinder:
    """Any thread may use it."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        heads: HeaderCache,
        is_slow: bool,
        ledger: ChunkVersions,
    ) -> None:
        self._heads, self._is_slow, self._ledger = heads, is_slow, ledger
        first = [array for array in arrays if array.chunk_files][:_LISTED_AT_START]
        map_concurrently(
            Versions.list, [own for own in map(self._ledger.versions_of, first) if own.is_listed]
        )

    def places(self, wanted: Sequence[tuple[StoredArray, Array]]) -> list[list[Place]]:
        """For each array: where each of the chunks with these numbers is."""
        each = [self._in_files(array, chunks) for array, chunks in wanted]
        files = {path: own.versions for own in each for path in own.paths}
        file_versions: dict[str, FileVersion | BaseException | None] = {
            path: versions.known[path] for path, versions in files.items() if path in versions.known
        }
        if unknown := {path: own for path, own in files.items() if path not in file_versions}:
            file_versions |= self._first_stamps(unknown)
        shards = {
            _index_range(own.array, file_version): own.array.chunk_files.index_has_checksum
            for own in each
            if own.array.chunk_files and own.array.chunk_files.shard
            for file_version in map(file_versions.get, set(own.paths))
            if isinstance(file_version, FileVersion)
        }
        indexes = dict(
            zip(shards, self._heads.of(list(shards), list(shards.values())), strict=True)
        )
        return [
            [
                _place(own.array, file_versions[path], indexes, at)
                for path, at in zip(own.paths, own.inside, strict=True)
            ]
            for own in each
        ]

    def _first_stamps(
        self, files: dict[str, Versions]
    ) -> dict[str, FileVersion | BaseException | None]:
        file_versions: dict[str, FileVersion | BaseException | None] = {}
        by_array: dict[Versions, dict[str, Status | None]] = {}
        found = map_concurrently(lambda path: files[path].look_up(path), list(files), self._is_slow)
        for (path, versions), status in zip(files.items(), found, strict=True):
            if isinstance(status, BaseException):
                file_versions[path] = status
            else:
                by_array.setdefault(versions, {})[path] = status
        failures = map_concurrently(
            lambda own: own.note(by_array[own]), list(by_array), self._is_slow
        )
        for (versions, paths), failure in zip(by_array.items(), failures, strict=True):
            file_versions |= {path: failure or versions.known[path] for path in paths}
        return file_versions

    def _in_files(self, array: StoredArray, chunks: Array) -> _Wanted:
        files = array.chunk_files
        assert files
        places = np.array(np.unravel_index(chunks, array.grid))[list(files.axes)]
        inside = np.zeros_like(chunks)
        if files.shard:
            places, within = np.divmod(places, np.array(files.shard)[:, None])
            inside = np.ravel_multi_index(tuple(within), files.shard)
        paths = [files.start + files.separator.join(map(str, own)) for own in places.T.tolist()]
        return _Wanted(array, self._ledger.versions_of(array), paths, inside.tolist())


def _index_range(array: StoredArray, file_version: FileVersion) -> Range:
    files = array.chunk_files
    assert files
    size = 16 * math.prod(files.shard) + 4 * files.index_has_checksum
    return (
        Range(file_version, file_version.size - size, file_version.size)
        if files.index_is_last
        else Range(file_version, 0, size)
    )


def _place(
    array: StoredArray,
    file_version: FileVersion | BaseException | None,
    indexes: dict[Range, Fetched],
    at: int,
) -> Place:
    if not isinstance(file_version, FileVersion):
        return file_version
    if not (array.chunk_files and array.chunk_files.shard):
        return Range(file_version, 0, file_version.size)
    if isinstance(index := indexes[_index_range(array, file_version)], BaseException):
        return index
    offset, size = index[16 * at : 16 * at + 16].view("<i8").tolist()
    if offset == size == _NOWHERE:
        return None
    if not 0 <= offset < offset + size <= file_version.size:
        return damaged_index(file_version, "points outside it")
    return Range(file_version, offset, offset + size)
