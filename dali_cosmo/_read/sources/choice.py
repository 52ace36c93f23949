"""Chooses each array's chunk source, once, when a reader is built.

ConvertedSource             unpacks or casts, if any array is not of the type asked for
  RamCacheSource            with `cache="ram"`: decoded values, in shared memory
    one of these for each array:
      FileSource            one local file, mapped or read with `pread`  ┐ through the disk
      RangeSource           Zarr's chunk files, and files on servers     │ cache, with
      LibrarySource         what only h5py or zarr-python can read       ┘ `cache=folder`
"""

import os
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._errors import log
from dali_cosmo._formats.absent_chunks import AbsentChunkWarning
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.zarr.chunks import ChunkLocator
from dali_cosmo._formats.zarr.versions import ChunkVersions
from dali_cosmo._read.attempt import ChunkSource, ReadAttempt
from dali_cosmo._read.concurrency import Concurrency
from dali_cosmo._read.ram_cache import RamCache
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._read.single_pass import SinglePass
from dali_cosmo._read.sources.converted import ConvertedSource, ReadAs, is_converted
from dali_cosmo._read.sources.files import FileSource
from dali_cosmo._read.sources.library import LibrarySource
from dali_cosmo._read.sources.ram import RamCacheSource
from dali_cosmo._read.sources.ranges import RangeSource, is_fetched_in_blosc_blocks
from dali_cosmo._storage.cache.disk_cache import DiskCache
from dali_cosmo._storage.cache.fetcher import CachingFetcher
from dali_cosmo._storage.cache.stager import Stager
from dali_cosmo._storage.fetch import Fetcher, HeaderCache
from dali_cosmo._storage.open_files import OpenFiles

_FILE, _RANGES, _LIBRARY = range(3)  # the kinds of source


class ChunkSources:
    """Builds a reader's chunk sources, and owns their caches."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        kinds: Sequence[StoredArray],
        *,
        files: OpenFiles,
        concurrency: Concurrency,
        single_pass: SinglePass,
        cache: str | None,
        cache_size: int | None,
        since: int,
    ) -> None:
        """`kinds` has one of the arrays for each way of storing them."""
        self._arrays = arrays
        self._kinds = kinds
        self._single_pass = single_pass
        self._converted: dict[str, ChunkSource] = {}

        disk_cache = None
        self.stager = None
        if cache not in (None, "ram"):
            disk_cache = DiskCache(os.path.expanduser(cache), cache_size)
            self.stager = Stager(disk_cache)

        warning = AbsentChunkWarning()
        chunk_versions = ChunkVersions(since, warning)
        self._library = LibrarySource(arrays, files, self.stager, chunk_versions, warning)
        sources: dict[int, ChunkSource] = {
            _LIBRARY: self._library,
            _FILE: FileSource(
                arrays, files, self.stager, warning, single_pass, concurrency.files_per_task
            ),
        }
        choices = _choose_sources(arrays, kinds, concurrency)
        if _RANGES in choices:
            fetcher = Fetcher(concurrency.is_waiting)
            if disk_cache:
                fetcher = CachingFetcher(concurrency.is_waiting, disk_cache)
            headers = HeaderCache(fetcher)
            locator = ChunkLocator(arrays, chunk_versions, headers, concurrency.is_waiting)
            may_map = not (concurrency.is_waiting or disk_cache)
            sources[_RANGES] = RangeSource(
                arrays, files, fetcher, headers, locator, warning, may_map
            )

        self._stored: ChunkSource
        if len(set(choices)) == 1:
            self._stored = sources[choices[0]]
        else:
            self._stored = _SourceOfEachArray(sources, int64_array(choices))

        self.ram_cache = None
        if cache == "ram":
            self.ram_cache = _open_ram_cache(arrays)
        if self.ram_cache:
            self._stored = RamCacheSource(arrays, self.ram_cache, self._stored, single_pass)

    def for_dtype(self, dtype: ReadAs) -> ChunkSource:
        """The source of all arrays' values as this type; or with None, as they are stored."""
        if dtype is None:
            return self._stored
        source = self._converted.get(dtype.str)
        if source is None:
            source = self._stored
            if any(is_converted(kind, dtype) for kind in self._kinds):
                source = ConvertedSource(self._arrays, dtype, source, self._single_pass)
            self._converted[dtype.str] = source
        return source

    def stop(self) -> None:
        self._library.stop()

    def close(self) -> None:
        """Stop staging, and let go of the caches' memory."""
        if self.stager:
            self.stager.close()
        self.stop()
        self._stored = self._library  # which refuses every read
        self._converted = {}
        self.ram_cache = None


class _SourceOfEachArray:
    """Passes each hyperslab on to its array's source."""

    def __init__(self, sources: dict[int, ChunkSource], choice_of_array: Array) -> None:
        self._sources = sources
        self._choice_of_array = choice_of_array

    def fetch(self, attempt: ReadAttempt, indices: Array) -> None:
        choices = self._choice_of_array[attempt.hyperslabs["array"][indices]]
        for choice in np.bincount(choices).nonzero()[0].tolist():
            self._sources[choice].fetch(attempt, indices[choices == choice])


def _choose_sources(
    arrays: Sequence[StoredArray], kinds: Sequence[StoredArray], concurrency: Concurrency
) -> list[int]:
    """The kind of source for each array."""
    if not concurrency.has_remote_files:
        choices = {_choose_source(kind, concurrency) for kind in kinds}
        if len(choices) == 1:  # which spares a look at each of thousands
            return [choices.pop()] * len(arrays)
    return [_choose_source(array, concurrency) for array in arrays]


def _choose_source(array: StoredArray, concurrency: Concurrency) -> int:
    if obstacle_of(array):
        return _LIBRARY
    if array.chunk_files:
        return _RANGES
    if concurrency.has_remote_files and array.file_versions[0].path.store.is_on_server:
        return _RANGES
    if not concurrency.is_mapped and is_fetched_in_blosc_blocks(array):
        return _RANGES
    return _FILE


def _open_ram_cache(arrays: Sequence[StoredArray]) -> RamCache | None:
    try:
        return RamCache(arrays)
    except (OSError, OverflowError) as error:  # such as a limit on the address space
        log.warning("cache='ram' cannot be set up: %s. All is read from the files.", error)
        return None
