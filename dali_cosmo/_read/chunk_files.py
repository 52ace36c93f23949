"""Finds the chunks of a Zarr array: in files of their own, or in shards, through their indexes."""

import collections
import contextlib
import hashlib
import math
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.stored_array import StoredArray, grid_of
from dali_cosmo._storage.at_once import at_once
from dali_cosmo._storage.failures import RequestFailed, Unreadable
from dali_cosmo._storage.fetcher import Fetched, Fetcher, Range
from dali_cosmo._storage.stamps import Stamp
from dali_cosmo._storage.store import Status
from dali_cosmo._storage.stores import store_of
from dali_cosmo._storage.versions import Versions

Place = Range | BaseException | None  # None for a chunk that was never written

_HEAD_BYTES_KEPT = 2**26
_LISTED_AT_START = 256
_NOWHERE = -1


class Heads:
    """Keeps the latest of the small ranges that say where others are."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher, self._lock, self._bytes = fetcher, threading.Lock(), 0
        self._kept: collections.OrderedDict[Range, Array] = collections.OrderedDict()

    def of(self, ranges: Sequence[Range], are_checked: Sequence[bool]) -> list[Fetched]:
        found: dict[Range, Fetched] = {
            r: own for r in ranges if (own := self._kept.get(r)) is not None
        }
        missing = {
            r: is_checked
            for r, is_checked in zip(ranges, are_checked, strict=True)
            if r not in found
        }
        for wanted, fetched in zip(missing, self._fetcher.fetch(list(missing)), strict=True):
            if not isinstance(fetched, BaseException):
                if missing[wanted] and not _passes_checksum(fetched):
                    fetched = _damaged(wanted.stamp, "fails its CRC-32C checksum")
                else:
                    self._keep(wanted, fetched := fetched.copy())
            found[wanted] = fetched
        return [found[each] for each in ranges]

    def _keep(self, wanted: Range, fetched: Array) -> None:
        with self._lock:
            self._bytes += len(fetched) * (wanted not in self._kept)
            self._kept[wanted] = fetched
            while self._bytes > _HEAD_BYTES_KEPT:
                self._bytes -= len(self._kept.popitem(last=False)[1])


class Ledger:
    """The versions of every array's chunks, for a reader of data that was listed at `since`."""

    def __init__(self, since: int) -> None:
        self._since, self._versions = since, dict[Stamp, Versions]()

    def versions_of(self, array: StoredArray) -> Versions:
        if (found := self._versions.get(metadata := array.stamps[0])) is None:
            new = Versions(metadata, count_files(array), self._since)
            found = self._versions.setdefault(metadata, new)
        return found


class _Wanted(NamedTuple):
    array: StoredArray
    versions: Versions
    paths: list[str]  # for each chunk
    inside: list[int]  # and its number in its shard


class ChunkFinder:
    """Any thread may use it."""

    def __init__(
        self, arrays: Sequence[StoredArray], heads: Heads, is_slow: bool, ledger: Ledger
    ) -> None:
        self._heads, self._is_slow, self._ledger = heads, is_slow, ledger
        first = [array for array in arrays if array.chunk_files][:_LISTED_AT_START]
        at_once(
            Versions.list, [own for own in map(self._ledger.versions_of, first) if own.is_listed]
        )

    def places(self, wanted: Sequence[tuple[StoredArray, Array]]) -> list[list[Place]]:
        """For each array: where each of the chunks with these numbers is."""
        each = [self._in_files(array, chunks) for array, chunks in wanted]
        files = {path: own.versions for own in each for path in own.paths}
        stamps: dict[str, Stamp | BaseException | None] = {
            path: versions.known[path] for path, versions in files.items() if path in versions.known
        }
        unknown = [path for path in files if path not in stamps]
        found = at_once(lambda path: files[path].stamp(path), unknown, self._is_slow)
        stamps |= zip(unknown, found, strict=True)
        shards = {
            _index_range(own.array, stamp): own.array.chunk_files.index_has_checksum
            for own in each
            if own.array.chunk_files and own.array.chunk_files.shard
            for stamp in map(stamps.get, set(own.paths))
            if isinstance(stamp, Stamp)
        }
        indexes = dict(
            zip(shards, self._heads.of(list(shards), list(shards.values())), strict=True)
        )
        return [
            [
                _place(own.array, stamps[path], indexes, at)
                for path, at in zip(own.paths, own.inside, strict=True)
            ]
            for own in each
        ]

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


def count_files(array: StoredArray) -> int:
    """If all were written."""
    files = array.chunk_files
    assert files
    grid = [array.grid[axis] for axis in files.axes]
    return math.prod(grid_of(grid, files.shard) if files.shard else grid)


def written_files(array: StoredArray) -> dict[str, Status] | None:
    """Those of its chunks. None if they cannot be listed."""
    folder = os.path.dirname(array.stamps[0].path)
    with contextlib.suppress(RequestFailed):
        if (store := store_of(folder)).can_list(folder):
            found = store.below(folder).items()
            return {path: own for path, own in found if path[-1].isdigit()}
    return None


def contents_of(array: StoredArray) -> tuple[object, ...]:
    """Differs once its values may. Zarr's chunks can change with no trace in the metadata."""
    if not array.chunk_files:
        return array.identity
    if (files := written_files(array)) is None:  # so nothing that was kept can be trusted
        return *array.identity, os.urandom(16).hex()
    return *array.identity, hashlib.sha256(ascii(sorted(files.items())).encode()).hexdigest()


def _index_range(array: StoredArray, stamp: Stamp) -> Range:
    files = array.chunk_files
    assert files
    size = 16 * math.prod(files.shard) + 4 * files.index_has_checksum
    return (
        Range(stamp, stamp.size - size, stamp.size)
        if files.index_is_last
        else Range(stamp, 0, size)
    )


def _place(
    array: StoredArray, stamp: Stamp | BaseException | None, indexes: dict[Range, Fetched], at: int
) -> Place:
    if not isinstance(stamp, Stamp):
        return stamp
    if not (array.chunk_files and array.chunk_files.shard):
        return Range(stamp, 0, stamp.size)
    if isinstance(index := indexes[_index_range(array, stamp)], BaseException):
        return index
    offset, size = index[16 * at : 16 * at + 16].view("<i8").tolist()
    if offset == size == _NOWHERE:
        return None
    if not 0 <= offset < offset + size <= stamp.size:
        return _damaged(stamp, "points outside it")
    return Range(stamp, offset, offset + size)


def _passes_checksum(fetched: Array) -> bool:
    import google_crc32c  # which comes with zarr-python

    found = int(google_crc32c.value(fetched[:-4].tobytes()))
    return found == int.from_bytes(fetched[-4:].tobytes(), "little")


def _damaged(shard: Stamp, how: str) -> Unreadable:
    return Unreadable(f"the index of the shard {shard.path} {how}. It is damaged: copy it again.")
