"""Finds the chunks of a Zarr array: in files of their own, or in shards, through their indexes."""

import contextlib
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.zarr.layout import ChunkFiles
from dali_cosmo._formats.zarr.versions import ArrayVersions, ChunkVersions, count_files
from dali_cosmo._os.threads import map_concurrently
from dali_cosmo._sharing import digest
from dali_cosmo._storage.failures import RequestFailed, Unreadable
from dali_cosmo._storage.fetch import Fetched, HeaderCache, Range
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.store import Status
from dali_cosmo._storage.versions import FileVersion

# In both of these, None stands for what was never written.
Location = Range | BaseException | None  # of a chunk's stored bytes
# By the array and then by the file's key, since arrays in different stores may have the same keys.
_Versions = dict[ArrayVersions, dict[str, FileVersion | BaseException | None]]
_ChunkFile = tuple[ArrayVersions, str]  # with the file's key

_ARRAYS_LISTED_AT_START = 256
_INDEX_ENTRY_BYTES = 16  # an offset and a size
_CHECKSUM_BYTES = 4
_UNWRITTEN = -1  # as both numbers of an entry


class _ChunkKeys(NamedTuple):
    """Where some chunks of one array belong. The lists have an entry for each chunk."""

    layout: ChunkFiles
    versions: ArrayVersions
    file_keys: list[str]
    places_in_shard: list[int]


class ChunkLocator:
    """Turns chunk numbers into ranges of bytes, with many requests at once. Thread-safe."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        versions: ChunkVersions,
        headers: HeaderCache,
        is_slow: bool,
    ) -> None:
        self._versions = versions
        self._headers = headers
        self._is_slow = is_slow
        first_arrays = [array for array in arrays if array.chunk_files][:_ARRAYS_LISTED_AT_START]
        first_versions = [versions.of_array(array) for array in first_arrays]
        # What fails here is tried again, and reported, at the first read.
        map_concurrently(ArrayVersions.list_files, [v for v in first_versions if v.is_listed])

    def locate(self, wanted: Sequence[tuple[StoredArray, Array]]) -> list[list[Location]]:
        """For each array: where each of its chunks with these numbers is."""
        all_keys = [self._keys_of(array, chunks) for array, chunks in wanted]
        versions = self._file_versions(all_keys)
        indexes = self._shard_indexes(all_keys, versions)
        return [_locations(keys, versions, indexes) for keys in all_keys]

    def _keys_of(self, array: StoredArray, chunks: Array) -> _ChunkKeys:
        layout = array.chunk_files
        assert layout
        # A row for each number in a file's name, and a column for each chunk
        coordinates = np.array(np.unravel_index(chunks, array.chunk_grid))[list(layout.axes)]
        places_in_shard = np.zeros_like(chunks)
        if layout.shard:
            coordinates, in_shard = np.divmod(coordinates, np.array(layout.shard)[:, None])
            places_in_shard = np.ravel_multi_index(tuple(in_shard), layout.shard)
        file_keys = [
            layout.start + layout.separator.join(map(str, numbers))
            for numbers in coordinates.T.tolist()
        ]
        array_versions = self._versions.of_array(array)
        return _ChunkKeys(layout, array_versions, file_keys, places_in_shard.tolist())

    def _file_versions(self, all_keys: Sequence[_ChunkKeys]) -> _Versions:
        versions: _Versions = {}
        unknown: dict[_ChunkFile, None] = {}  # an ordered set
        for keys in all_keys:
            known = keys.versions.known
            by_key = versions.setdefault(keys.versions, {})
            for key in keys.file_keys:
                if key in known:
                    by_key[key] = known[key]
                else:
                    unknown[keys.versions, key] = None
        if unknown:
            self._add_first_versions(list(unknown), versions)
        return versions

    def _add_first_versions(self, files: list[_ChunkFile], versions: _Versions) -> None:
        """Look up files that have not been read before, and then have each array accept its own."""
        by_array: dict[ArrayVersions, dict[str, Status | None]] = {}
        statuses = map_concurrently(lambda file: ArrayVersions.look_up(*file), files, self._is_slow)
        for (array_versions, key), status in zip(files, statuses, strict=True):
            if isinstance(status, BaseException):
                versions[array_versions][key] = status
            else:
                by_array.setdefault(array_versions, {})[key] = status

        arrays = list(by_array)
        errors = map_concurrently(lambda each: each.accept(by_array[each]), arrays, self._is_slow)
        for array_versions, error in zip(arrays, errors, strict=True):
            for key in by_array[array_versions]:
                versions[array_versions][key] = error or array_versions.known[key]

    def _shard_indexes(
        self, all_keys: Sequence[_ChunkKeys], versions: _Versions
    ) -> dict[StorePath, Fetched]:
        """The index of each shard that is there, by its path."""
        has_checksum: dict[Range, bool] = {}
        for keys in all_keys:
            if not keys.layout.shard:
                continue
            for shard in versions[keys.versions].values():
                if isinstance(shard, FileVersion):
                    has_checksum[_index_range(keys.layout, shard)] = keys.layout.index_has_checksum

        def validate(index_range: Range, index: Array) -> Fetched:
            if has_checksum[index_range] and not _passes_checksum(index):
                return _damaged_index(index_range.version, "fails its CRC-32C checksum")
            return index

        ranges = list(has_checksum)
        paths = [index_range.version.path for index_range in ranges]
        return dict(zip(paths, self._headers.fetch(ranges, validate), strict=True))


def written_files(array: StoredArray) -> dict[str, Status] | None:
    """The status of each of the array's chunk files, by its key. None if they cannot be listed."""
    store, folder = array.file_versions[0].path.parent
    with contextlib.suppress(RequestFailed):
        if store.can_list(folder):
            files = store.list_recursively(folder)
            return {key: status for key, status in files.items() if key[-1].isdigit()}
    return None


def contents_of(array: StoredArray, most_files: int | None = None) -> tuple[object, ...]:
    """A key for caches of any array's values, which differs once those may.

    Zarr's chunks can change with no trace in its metadata, so they are listed. If the array has
    room for more than `most_files` of them they are not, and no two keys are equal.
    """
    if not array.chunk_files:
        return array.identity
    files = None
    if most_files is None or count_files(array) <= most_files:
        files = written_files(array)
    if files is None:  # then nothing that was kept can be trusted
        return (*array.identity, os.urandom(16).hex())
    return (*array.identity, digest(sorted(files.items())))


def _index_range(layout: ChunkFiles, shard: FileVersion) -> Range:
    size = _INDEX_ENTRY_BYTES * math.prod(layout.shard)
    if layout.index_has_checksum:
        size += _CHECKSUM_BYTES
    if layout.index_is_last:
        return Range(shard, shard.size - size, shard.size)
    return Range(shard, 0, size)


def _locations(
    keys: _ChunkKeys, versions: _Versions, indexes: dict[StorePath, Fetched]
) -> list[Location]:
    locations: list[Location] = []
    by_key = versions[keys.versions]
    for key, place in zip(keys.file_keys, keys.places_in_shard, strict=True):
        version = by_key[key]
        if not isinstance(version, FileVersion):
            locations.append(version)
        elif keys.layout.shard:
            locations.append(_location_in_shard(version, indexes[version.path], place))
        else:
            locations.append(Range(version, 0, version.size))
    return locations


def _location_in_shard(shard: FileVersion, index: Fetched, place: int) -> Location:
    if isinstance(index, BaseException):
        return index
    entry = index[place * _INDEX_ENTRY_BYTES : (place + 1) * _INDEX_ENTRY_BYTES]
    offset, size = entry.view("<i8").tolist()
    if offset == size == _UNWRITTEN:
        return None
    if not 0 <= offset < offset + size <= shard.size:
        return _damaged_index(shard, "points outside it")
    return Range(shard, offset, offset + size)


def _passes_checksum(index: Array) -> bool:
    import google_crc32c  # which comes with zarr-python

    computed = int(google_crc32c.value(index[:-_CHECKSUM_BYTES].tobytes()))
    return computed == int.from_bytes(index[-_CHECKSUM_BYTES:].tobytes(), "little")


def _damaged_index(shard: FileVersion, fault: str) -> Unreadable:
    return Unreadable(f"the index of the shard {shard.path} {fault}. It is damaged: copy it again.")
