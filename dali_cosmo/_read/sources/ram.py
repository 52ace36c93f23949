"""The chunk source for `cache="ram"`. The memory itself is in `_read/ram_cache.py`."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import MAX_NDIM, Array, c_strides, int64_array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.attempt import ChunkSource, Descriptor, ReadAttempt
from dali_cosmo._read.planning.hyperslabs import Hyperslabs, cut, single_hyperslab
from dali_cosmo._read.ram_cache import CachedArray, Lease, RamCache
from dali_cosmo._read.single_pass import SinglePass
from dali_cosmo._read.sources.descriptors import describe_decoded


class RamCacheSource:
    """Wraps another source: fills the cache from that, and passes on what the cache cannot hold."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        cache: RamCache,
        uncached: ChunkSource,
        single_pass: SinglePass,
    ) -> None:
        self._arrays = arrays
        self._cache = cache
        self._uncached = uncached
        self._single_pass = single_pass
        self._descriptors: dict[int, Descriptor] = {}
        self._complete: dict[int, Lease] = {}  # the arrays that were found to be held whole

    def fetch(self, attempt: ReadAttempt, indices: Array) -> None:
        self._cache.give_back_if_memory_is_short()
        missed = []
        for number, array_indices in attempt.by_array(indices):
            array = self._arrays[number]
            cached = self._cache.place_of(array)
            if cached is None:
                missed.append(array_indices)
                continue

            lease = self._complete.get(number)
            if lease is None or not lease.is_valid():
                hyperslabs = attempt.hyperslabs[array_indices]
                is_held, lease = self._fill(number, cached, hyperslabs)
                missed.append(array_indices[~is_held])
                array_indices = array_indices[is_held]
                attempt.has_waited_in_source = True
            if len(array_indices):
                attempt.supply(array_indices, self._descriptor(number, cached))
                paths = array.file_versions + array.other_file_versions
                attempt.depend_on(array_indices, files=(lease,), paths=paths)
        if missed:
            self._uncached.fetch(attempt, np.concatenate(missed))

    def _fill(
        self, number: int, cached: CachedArray, hyperslabs: Hyperslabs
    ) -> tuple[Array, Lease]:
        """Fill the entries under these hyperslabs. Tells which are then held, and for how long."""
        entries, hyperslab_of_entry = _entries_under(hyperslabs, cached)
        read = functools.partial(self._read_cells, number)
        for entry in dict.fromkeys(entries[~self._cache.are_filled(entries)].tolist()):
            self._cache.fill(cached, entry, read)

        complete = self._cache.lease_whole(cached)
        if complete:
            self._complete[number] = complete
        is_filled, lease = self._cache.lease(entries)
        is_held = np.ones(len(hyperslabs), bool)
        is_held[hyperslab_of_entry[~is_filled]] = False
        return is_held, lease

    def _read_cells(self, number: int, cells: Sequence[range], out: Array) -> bool:
        """Fill `out`. False after any error: the entry's samples then come from the file."""
        hyperslabs, patches = single_hyperslab(number, cells, out)
        return not self._single_pass.read(self._uncached, hyperslabs, patches)

    def _descriptor(self, number: int, cached: CachedArray) -> Descriptor:
        if number not in self._descriptors:
            array = self._arrays[number]
            if cached.is_in_c_order:
                chunks = array.shape
                offsets = int64_array([cached.offset])
            else:
                chunks = cached.entry_shape
                offsets = cached.offset + np.arange(math.prod(cached.grid)) * cached.entry_bytes
            descriptor = describe_decoded(number, array, chunks, offsets, self._cache.memory)
            self._descriptors[number] = descriptor
        return self._descriptors[number]


def _entries_under(hyperslabs: Hyperslabs, cached: CachedArray) -> tuple[Array, Array]:
    """Cut the hyperslabs between entries. Returns each part's entry, and its hyperslab's index."""
    parts = hyperslabs.copy()
    parts["patch"] = np.arange(len(parts))  # which cutting keeps
    first_axis = MAX_NDIM - len(cached.grid)
    for axis, length in enumerate(cached.entry_shape):
        if cached.grid[axis] > 1:
            parts = cut(parts, first_axis + axis, np.arange(1, cached.grid[axis]) * length)
    places_in_grid = parts["start"][:, first_axis:] // cached.entry_shape
    entries = cached.first_entry + places_in_grid @ int64_array(c_strides(cached.grid, 1))
    return entries, parts["patch"]
