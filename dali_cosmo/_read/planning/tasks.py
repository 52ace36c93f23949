"""Shares a batch among threads. A *slice* is one thread's task, of whole bundles."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.cutout import Cutout
from dali_cosmo._read.planning.hyperslabs import Hyperslabs, in_datasets
from dali_cosmo._read.planning.patches import LEAST_PATCH_BYTES, Patcher, PatchRule
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.supplier import needs_python
from dali_cosmo._storage.last_check import LastCheck

_LEAST_SLICE_BYTES = 2**20  # below this, Python's overhead outweighs the kernel's work
_LARGE_SLICE_BYTES = 2**26
_WAITS_PER_SLICE = 6  # small bundles per slice on slow storage; fewer would contend for the GIL
_SLICES_PER_CHECK = 3  # with fewer to each file, they do better to check their own at once
_MOST_SLICE_BYTES_IN_PYTHON = 2**22
_MOST_FETCHED_BYTES = 2**25


class ReadTask(NamedTuple):
    hyperslabs: Hyperslabs
    patches: Array  # those of other slices too; `boxes["patch"]` indexes them
    largest_group_bytes: int  # in bytes
    # With the slices that share it. Without it, the slice checks its own files.
    last_check: tuple[LastCheck, list[Any]] | None = None


class TaskSplitter:
    def __init__(
        self, cutout: Cutout, catalog: Catalog, reader: Reader, batch_size: int, rule: PatchRule
    ) -> None:
        self._cutout, self._reader, self._pace = cutout, reader, reader.concurrency
        holders = catalog.leaf_sources_of(cutout)
        self._is_filtered = any(holder.filters for holder in holders)
        self._chunk_bytes = max(holder.chunk_bytes if holder.filters else 0 for holder in holders)
        self._needs_python = True in [needs_python(holder, cutout.read_as) for holder in holders]
        self._patcher = Patcher(cutout, catalog, holders, reader.concurrency, batch_size, rule)

    def tasks(
        self, hyperslabs: Hyperslabs, groups: Array, sizes: Sequence[int]
    ) -> list[list[ReadTask]]:
        """The slices of several batches, of these `sizes`, whose rows are numbered right through.

        `groups` gives the catalogue's group (file or match) for each row.
        """
        first_rows = np.cumsum([0, *sizes])
        batch_of = np.arange(len(sizes)).repeat(sizes)
        hyperslabs, patches = self._patcher.patches(hyperslabs, groups, batch_of)
        hyperslabs = self._reader.virtual_sources.in_sources(
            in_datasets(hyperslabs, self._cutout, groups)
        )
        bundles = np.flatnonzero(patches["begins_chunk_group"])
        bounds = batch_of[patches["row"][bundles]].searchsorted(np.arange(len(sizes) + 1))
        for table in (hyperslabs, patches):
            table["row"] -= first_rows[batch_of[table["row"]]]
        nbytes = np.add.reduceat(patches["bytes"], bundles)
        firsts = np.append(hyperslabs["patch"].searchsorted(bundles), len(hyperslabs))
        whole, before = (
            ReadTask(hyperslabs, patches, int(nbytes.max())),
            np.append(0, nbytes.cumsum()),
        )
        return [
            self._shared_out(whole, firsts[a : b + 1], before[a : b + 1])
            for a, b in itertools.pairwise(bounds.tolist())
        ]

    def _shared_out(self, whole: ReadTask, firsts: Array, before: Array) -> list[ReadTask]:
        """Cut one batch. For each bundle and the end: its first box, and the bytes before it."""
        (hyperslabs, patches, largest, _), concurrency = whole, self._pace
        start, stop, total = int(firsts[0]), int(firsts[-1]), int(before[-1] - before[0])
        count = self._count(total, len(firsts) - 1)
        if count == 1 and not concurrency.files_per_slice:
            return [ReadTask(hyperslabs[start:stop], patches, largest)]
        numbers = (before[:-1] - before[0]) * count // total
        files = concurrency.file_of[hyperslabs["holder"][start:stop]]
        if limit := concurrency.files_per_slice:
            numbers += (np.diff(files, prepend=files[0]) != 0).cumsum()[
                firsts[:-1] - start
            ] // limit
        cuts = [start, *firsts[1:-1][numbers[1:] != numbers[:-1]].tolist(), stop]
        tasks = [ReadTask(hyperslabs[a:b], patches, largest) for a, b in itertools.pairwise(cuts)]
        if (
            concurrency.fetches_ahead
            or not concurrency.is_waiting
            or len(set(files.tolist())) * _SLICES_PER_CHECK > len(tasks)
        ):
            return tasks
        shared = LastCheck(len(tasks)), tasks
        return [ReadTask(own.hyperslabs, patches, largest, shared) for own in tasks]

    def _count(self, total_bytes: int, bundles: int) -> int:
        if self._pace.fetches_ahead:  # a slice holds all that it fetches
            fetched = max(total_bytes, bundles * self._chunk_bytes)
            count = max(
                min(self._pace.threads, fetched // _LEAST_SLICE_BYTES),
                fetched // _MOST_FETCHED_BYTES,
                1,
            )
        elif self._pace.is_waiting:
            count = max(total_bytes // LEAST_PATCH_BYTES, -(-bundles // _WAITS_PER_SLICE))
            count = min(self._pace.most_slices, count)
        else:
            work = total_bytes * (4 if self._is_filtered else 1)
            # While other batches keep the other threads busy, only large ones are worth sharing.
            wanted = max(self._pace.threads_per_batch, work // _LARGE_SLICE_BYTES)
            count = min(self._pace.threads, wanted, max(1, work // _LEAST_SLICE_BYTES))
        return max(count, total_bytes // _MOST_SLICE_BYTES_IN_PYTHON * self._needs_python)
