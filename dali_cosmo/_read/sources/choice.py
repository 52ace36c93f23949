"""Chooses each array's chunk source, once, when a reader is built.

ConvertedSource             unpacks or casts, if any array is not of the type asked for
  RamSource                 decoded values in the shared cache, and then in the buffer, if any
    one of these for each array:
      StagedSource          with `cache=folder`, for an array in one file: that file's copy
      FileSource            one local file, mapped or read with `pread`
      RangeSource           Zarr's chunk files, and files on servers     ┐ through the disk
      LibrarySource         what only h5py or zarr-python can read       ┘ cache, if any
"""

import os
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._formats.absent_chunks import AbsentChunkWarning
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.zarr.chunks import ChunkLocator
from dali_cosmo._formats.zarr.versions import ChunkVersions
from dali_cosmo._read.attempt import ChunkSource, ReadAttempt
from dali_cosmo._read.cache.entries import compile_entry_kernels
from dali_cosmo._read.cache.store import find_filled
from dali_cosmo._read.concurrency import Concurrency
from dali_cosmo._read.kernel.selections import count_values
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._read.single_pass import SinglePass
from dali_cosmo._read.sources.converted import ConvertedSource, ReadAs, is_converted
from dali_cosmo._read.sources.files import FileSource
from dali_cosmo._read.sources.library import LibrarySource
from dali_cosmo._read.sources.needed_blocks import NeededBlocks
from dali_cosmo._read.sources.ram import Ram, RamPlan
from dali_cosmo._read.sources.ranges import RangeSource, is_fetched_in_blosc_blocks
from dali_cosmo._read.sources.staged import StagedSource
from dali_cosmo._storage.cache.disk_cache import DiskCache
from dali_cosmo._storage.cache.fetcher import CachingFetcher
from dali_cosmo._storage.fetch import Fetcher, HeaderCache
from dali_cosmo._storage.open_files import OpenFiles
from dali_cosmo._storage.traffic import Traffic

_FILE, _RANGES, _LIBRARY, _STAGED = range(4)  # the kinds of source


class ChunkSources:
    """Builds a reader's chunk sources, and owns their caches."""

    needed_blocks: NeededBlocks  # only with a `disk_cache`

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        kinds: Sequence[StoredArray],
        *,
        files: OpenFiles,
        concurrency: Concurrency,
        single_pass: SinglePass,
        traffic: Traffic,
        cache_folder: str | None,
        cache_size: int | None,
        since: int,
    ) -> None:
        """`kinds` has one of the arrays for each way of storing them."""
        self._arrays = arrays
        self._kinds = kinds
        self._single_pass = single_pass
        self._concurrency = concurrency
        self._converted: dict[str, ChunkSource] = {}

        self.disk_cache = None
        if cache_folder:
            folder = os.path.expanduser(cache_folder)
            self.disk_cache = DiskCache(folder, cache_size, traffic.bytes_fetched)

        warning = AbsentChunkWarning()
        chunk_versions = ChunkVersions(since, warning)

        def make_range_source(fetcher: Fetcher, may_map: bool) -> RangeSource:
            headers = HeaderCache(fetcher)
            locator = ChunkLocator(arrays, chunk_versions, headers, concurrency.is_waiting)
            return RangeSource(arrays, files, fetcher, headers, locator, warning, may_map)

        self._library = LibrarySource(
            arrays, files, self.disk_cache, chunk_versions, warning, traffic
        )
        sources: dict[int, ChunkSource] = {
            _LIBRARY: self._library,
            _FILE: FileSource(arrays, files, warning, single_pass, concurrency.files_per_task),
        }
        choices = int64_array(_choose_sources(arrays, kinds, concurrency))
        if _RANGES in choices:
            fetcher = Fetcher(concurrency.is_waiting, traffic.bytes_fetched)
            may_map = not (concurrency.is_waiting or self.disk_cache)
            sources[_RANGES] = make_range_source(fetcher, may_map)
        self._stored = _dispatch(sources, choices)

        if self.disk_cache:
            count_values.address()
            fetcher = CachingFetcher(concurrency.is_waiting, traffic.bytes_fetched, self.disk_cache)
            cached_ranges = make_range_source(fetcher, may_map=False)
            staged = StagedSource(
                arrays,
                self.disk_cache,
                files,
                warning,
                uncached=self._stored,
                in_ranges=cached_ranges,
                max_files=concurrency.files_per_task,
            )
            choices = int64_array(list(map(_choose_with_folder, arrays, choices.tolist())))
            sources = sources | {_RANGES: cached_ranges, _STAGED: staged}
            self._stored = _dispatch(sources, choices)
            self.needed_blocks = NeededBlocks(arrays, self.disk_cache, sources, choices)

        self.ram: Ram | None = None
        self.has_cache = self.disk_cache is not None

    def keep_in_ram(self, plan: RamPlan) -> None:
        """Put a cache, a buffer or both in front of the files. Call this before the first read."""
        if not plan.cache and not plan.buffer:
            return
        self.compile_kernels_for_ram()
        self.ram = Ram(self._arrays, plan, self._stored, self._single_pass, self._concurrency)
        self._stored = self.ram.source
        self.has_cache = True

    def compile_kernels_for_ram(self) -> None:
        """Compile them now, rather than on a reading thread."""
        compile_entry_kernels(self._kinds)
        find_filled.address()
        count_values.address()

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
        """Let go of the caches' memory."""
        if self.disk_cache:
            self.disk_cache.close()
        self.stop()
        self._stored = self._library  # which refuses every read
        self._converted = {}
        if self.ram:
            self.ram.close()
        self.ram = None


class _SourceOfEachArray:
    """Passes each hyperslab on to its array's source."""

    def __init__(self, sources: dict[int, ChunkSource], choice_of_array: Array) -> None:
        self._sources = sources
        self._choice_of_array = choice_of_array

    def fetch(self, attempt: ReadAttempt, indices: Array) -> None:
        choices = self._choice_of_array[attempt.hyperslabs["array"][indices]]
        for choice in np.bincount(choices).nonzero()[0].tolist():
            self._sources[choice].fetch(attempt, indices[choices == choice])


def _dispatch(sources: dict[int, ChunkSource], choices: Array) -> ChunkSource:
    if np.ptp(choices) == 0:
        return sources[int(choices[0])]
    return _SourceOfEachArray(sources, choices)


def _choose_with_folder(array: StoredArray, choice: int) -> int:
    """A virtual array has no bytes of its own to keep."""
    if choice == _LIBRARY or array.chunk_files or array.mappings is not None:
        return choice
    return _STAGED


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
