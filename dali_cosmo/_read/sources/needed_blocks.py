"""Tells the stager which blocks of the disk cache some hyperslabs are going to need."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.attempt import ChunkSource
from dali_cosmo._read.planning.hyperslabs import Hyperslabs
from dali_cosmo._read.sources.library import LibrarySource
from dali_cosmo._read.sources.ranges import RangeSource
from dali_cosmo._read.sources.staged import StagedSource
from dali_cosmo._storage.cache.copy import Copy
from dali_cosmo._storage.cache.disk_cache import DiskCache, Wanted
from dali_cosmo._storage.cache.fetcher import blocks_of_ranges
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable

KnownBlocks = Callable[[Copy], Array]  # gives a mask of those that need not be listed


class NeededBlocks:
    """Asks each array's chunk source what it would read."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        cache: DiskCache,
        sources: dict[int, ChunkSource],
        choice_of_array: Array,
    ) -> None:
        self._arrays = arrays
        self._cache = cache
        self._sources = sources
        self._choice_of_array = choice_of_array

    def find(self, hyperslabs: Hyperslabs, known_blocks: KnownBlocks) -> Wanted:
        """What cannot be located is left out. Its batch will report that."""
        parts_by_copy = collections.defaultdict(list)
        choices = self._choice_of_array[hyperslabs["array"]]
        for choice in np.unique(choices).tolist():
            of_source = hyperslabs[choices == choice]
            for copy, blocks in self._ask(self._sources[choice], of_source, known_blocks):
                parts_by_copy[copy].append(blocks)

        wanted = {}
        for copy, parts in parts_by_copy.items():
            blocks = np.unique(np.concatenate(parts))
            wanted[copy] = blocks[~known_blocks(copy)[blocks]].tolist()
        return wanted

    def _ask(
        self, source: ChunkSource, hyperslabs: Hyperslabs, known_blocks: KnownBlocks
    ) -> Iterator[tuple[Copy, Array]]:
        if isinstance(source, RangeSource):
            for copy, in_ranges in blocks_of_ranges(
                self._cache, source.list_ranges(hyperslabs)
            ).items():
                yield copy, int64_array(in_ranges)
            return

        hyperslabs = hyperslabs[hyperslabs["array"].argsort(kind="stable")]
        numbers, firsts = np.unique(hyperslabs["array"], return_index=True)
        for number, of_array in zip(
            numbers.tolist(), np.split(hyperslabs, firsts[1:]), strict=True
        ):
            array = self._arrays[number]
            if isinstance(source, StagedSource):
                copy = self._cache.copy_of(array.file_versions[0])
                with contextlib.suppress(Unreadable, *LIBRARY_ERRORS):
                    blocks, _ = source.list_blocks(number, of_array, known_blocks(copy))
                    yield copy, blocks
            elif isinstance(source, LibrarySource):
                whole_copy = source.copy_of(array)
                if whole_copy:
                    yield whole_copy, np.arange(whole_copy.num_blocks)
