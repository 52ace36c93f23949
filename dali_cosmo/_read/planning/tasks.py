"""Shares a batch among threads. A read task is one thread's share, made of whole chunk groups.

A *chunk group* is some patches that are read together (see `patches.py`). A plain *group* is the
catalog's: the samples of one file, of one place inside it that the spec's `match` finds, or of
several of those that its `join` makes one. `_read/concurrency.py` explains the numbers of threads.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.cutout import Cutout
from dali_cosmo._read.planning.hyperslabs import Hyperslabs, map_to_datasets
from dali_cosmo._read.planning.patches import MIN_PATCH_BYTES, Patcher, PatchRule
from dali_cosmo._read.reader import Reader, ReadTask, SharedCheck
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._read.sources.converted import is_converted_in_numpy

__all__ = ["ReadTask", "TaskSplitter"]

_MIN_TASK_BYTES = 2**20  # below this, Python's overhead outweighs the kernel's work
_LARGE_TASK_BYTES = 2**26  # worth a thread of its own, even while other batches are being read
_MAX_TASK_BYTES_IN_PYTHON = 2**22  # where NumPy converts, or the format's library reads
_MAX_FETCHED_BYTES = 2**25  # by a task that makes all its requests at once
_COST_OF_DECODING = 4  # as a multiple of copying
# On slow storage a task waits for this many small chunk groups in turn. More, smaller tasks would
# contend for the GIL.
_WAITS_PER_TASK = 6
# With fewer tasks than this for each file, each does better to check its own files as it ends.
_TASKS_PER_SHARED_CHECK = 3


class TaskSplitter:
    """Turns a cutout's hyperslabs into read tasks."""

    def __init__(
        self, cutout: Cutout, catalog: Catalog, reader: Reader, batch_size: int, rule: PatchRule
    ) -> None:
        self._cutout = cutout
        self._virtual_sources = reader.virtual_sources
        self._concurrency = reader.concurrency
        arrays = catalog.storage_examples_of(cutout)
        self._compressed_chunk_bytes = 0
        self._is_read_in_python = False
        for array in arrays:
            if array.filters:
                self._compressed_chunk_bytes = max(self._compressed_chunk_bytes, array.chunk_bytes)
            if is_converted_in_numpy(array, cutout.convert_to) or obstacle_of(array):
                self._is_read_in_python = True
        self._patcher = Patcher(cutout, catalog, arrays, reader.concurrency, batch_size, rule)

    def tasks(
        self,
        hyperslabs: Hyperslabs,
        group_of_row: Array,
        batch_sizes: Sequence[int],
        row_step: int = 1,
    ) -> list[list[ReadTask]]:
        """Make a list of tasks for each of several batches.

        In `hyperslabs`, the rows of each batch are numbered on from those of the one before.
        `group_of_row` has each row's group in the catalog. In the tasks, the rows are `row_step`
        apart, which leaves room for views that are not read.
        """
        batch_of_row = np.arange(len(batch_sizes)).repeat(batch_sizes)
        hyperslabs, patches = self._patcher.patches(hyperslabs, group_of_row, batch_of_row)
        # Each already names its array. This makes the padding, and goes over to that array's axes.
        hyperslabs = map_to_datasets(hyperslabs, self._cutout, group_of_row)
        hyperslabs = self._virtual_sources.map_to_sources(hyperslabs)

        # These have a value for each chunk group. The last two have one more, for the end.
        first_patches = np.flatnonzero(patches["begins_chunk_group"])
        batch_of_chunk_group = batch_of_row[patches["row"][first_patches]]
        chunk_group_bytes = np.add.reduceat(patches["bytes"], first_patches)
        bytes_before = np.append(0, chunk_group_bytes.cumsum())
        first_hyperslabs = hyperslabs["patch"].searchsorted(first_patches)
        first_hyperslabs = np.append(first_hyperslabs, len(hyperslabs))

        # From here on, rows count from the start of their own batch.
        first_rows = np.cumsum([0, *batch_sizes])
        hyperslabs["row"] -= first_rows[batch_of_row[hyperslabs["row"]]]
        patches["row"] -= first_rows[batch_of_row[patches["row"]]]
        hyperslabs["row"] *= row_step
        patches["row"] *= row_step

        largest_group_bytes = int(chunk_group_bytes.max())
        all_batches = ReadTask(hyperslabs, patches, largest_group_bytes)
        bounds = batch_of_chunk_group.searchsorted(np.arange(len(batch_sizes) + 1))
        tasks = []
        for first, end in itertools.pairwise(bounds.tolist()):
            part = slice(first, end + 1)  # this batch's chunk groups, and its end
            tasks.append(self._split_batch(all_batches, first_hyperslabs[part], bytes_before[part]))
        return tasks

    def _split_batch(
        self, all_batches: ReadTask, first_hyperslabs: Array, bytes_before: Array
    ) -> list[ReadTask]:
        """Cut one batch's part of `all_batches` into tasks of about equal bytes.

        The arrays have, for each of its chunk groups and for its end, the index of the first
        hyperslab and the bytes that come before.
        """
        hyperslabs, patches, largest_group_bytes, _ = all_batches
        files_per_task = self._concurrency.files_per_task
        start = int(first_hyperslabs[0])
        stop = int(first_hyperslabs[-1])
        total_bytes = int(bytes_before[-1] - bytes_before[0])
        num_tasks = self._count_tasks(total_bytes, num_chunk_groups=len(first_hyperslabs) - 1)
        if num_tasks == 1 and not files_per_task:
            return [ReadTask(hyperslabs[start:stop], patches, largest_group_bytes)]

        task_of_chunk_group = (bytes_before[:-1] - bytes_before[0]) * num_tasks // total_bytes
        files = self._concurrency.file_of_array[hyperslabs["array"][start:stop]]
        if files_per_task:  # also begin a task after so many files, since each must be open
            files_passed = (np.diff(files, prepend=files[0]) != 0).cumsum()
            # Neither term ever falls, so the sum changes wherever one of them does.
            task_of_chunk_group += files_passed[first_hyperslabs[:-1] - start] // files_per_task
        begins_task = task_of_chunk_group[1:] != task_of_chunk_group[:-1]
        bounds = [start, *first_hyperslabs[1:-1][begins_task].tolist(), stop]

        shared_check = None
        if self._should_share_check(files, len(bounds) - 1):
            shared_check = SharedCheck(len(bounds) - 1)
        return [
            ReadTask(hyperslabs[first:end], patches, largest_group_bytes, shared_check)
            for first, end in itertools.pairwise(bounds)
        ]

    def _should_share_check(self, files: Array, num_tasks: int) -> bool:
        """Whether only the last task to end should check that the files have not changed."""
        if self._concurrency.requests_at_once or not self._concurrency.is_waiting:
            return False
        return len(set(files.tolist())) * _TASKS_PER_SHARED_CHECK <= num_tasks

    def _count_tasks(self, total_bytes: int, num_chunk_groups: int) -> int:
        """How many tasks suit one batch, by whether requests, waits or the CPU take the time."""
        concurrency = self._concurrency
        if concurrency.requests_at_once:  # files on servers, or Zarr's chunks on slow storage
            # A task holds all that it fetches, so large batches need more than the threads do.
            fetched_bytes = max(total_bytes, num_chunk_groups * self._compressed_chunk_bytes)
            for_threads = min(concurrency.threads, fetched_bytes // _MIN_TASK_BYTES)
            count = max(1, for_threads, fetched_bytes // _MAX_FETCHED_BYTES)
        elif concurrency.is_waiting:
            for_bytes = total_bytes // MIN_PATCH_BYTES
            for_waits = math.ceil(num_chunk_groups / _WAITS_PER_TASK)
            count = min(concurrency.max_tasks, max(for_bytes, for_waits))
        else:
            work = total_bytes
            if self._compressed_chunk_bytes:
                work *= _COST_OF_DECODING
            # While other batches keep the other threads busy, only large ones are worth sharing.
            wanted = max(concurrency.threads_per_batch, work // _LARGE_TASK_BYTES)
            count = min(concurrency.threads, wanted, max(1, work // _MIN_TASK_BYTES))
        if self._is_read_in_python:  # which holds a task's values in memory, perhaps as float64
            count = max(count, total_bytes // _MAX_TASK_BYTES_IN_PYTHON)
        return count
