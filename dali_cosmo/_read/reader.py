"""`Reader`: the one way into reading, and the one place where a failed read is repeated."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dali_cosmo._arrays import Array
from dali_cosmo._formats.stored_array import StoredArray, one_of_each_kind
from dali_cosmo._read.attempt import ChunkSource, ReadAttempt
from dali_cosmo._read.codecs.chain import buffer_size_for_chunk
from dali_cosmo._read.codecs.registry import decoders_for, part_decoder
from dali_cosmo._read.concurrency import Concurrency
from dali_cosmo._read.kernel.launch import Destination, KernelLauncher
from dali_cosmo._read.planning.hyperslabs import Hyperslabs, single_hyperslab
from dali_cosmo._read.planning.virtual import VirtualSourceMap
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._read.single_pass import SinglePass
from dali_cosmo._read.sources.choice import ChunkSources
from dali_cosmo._read.sources.converted import ReadAs
from dali_cosmo._storage.failures import Unreadable, explain_error
from dali_cosmo._storage.open_files import OpenFiles
from dali_cosmo._storage.retry import RETRY_PAUSES, CopyLost, is_transient
from dali_cosmo._storage.traffic import Traffic
from dali_cosmo._storage.versions import PathChecks

__all__ = ["Destination", "Fault", "ReadTask", "Reader", "SharedCheck"]


class ReadTask(NamedTuple):
    """One thread's share of reading a cutout for a batch."""

    hyperslabs: Hyperslabs
    patches: Array  # those of other tasks too; `hyperslabs["patch"]` indexes them
    largest_group_bytes: int = 0  # the room that any of its chunk groups needs
    shared_check: "SharedCheck | None" = None  # without one, the task checks its own files


class Fault(NamedTuple):
    """A hyperslab that could not be read, and why."""

    row: int
    dataset: int
    array: int
    error: BaseException


_Outcome = tuple[ReadTask, ReadAttempt]


class SharedCheck:
    """Lets the last of several tasks to end verify them all, and retry and report for them all.

    To verify a task is to check that its files have not changed. On slow storage that is a round
    trip for each file, so tasks that read the same few files share it.
    """

    def __init__(self, num_tasks: int) -> None:
        self._num_tasks = num_tasks
        self._ended: list[_Outcome] = []
        self._lock = threading.Lock()

    def hand_in(self, task: ReadTask, attempt: ReadAttempt) -> list[_Outcome]:
        """The last task gets back what all have handed in. The others get nothing."""
        with self._lock:
            # The task is kept without this check, which would make a cycle that holds files open.
            self._ended.append((task._replace(shared_check=None), attempt))
            if len(self._ended) < self._num_tasks:
                return []
            ended = self._ended
            self._ended = []
        return ended


class Reader:
    """Reads hyperslabs of stored arrays into patches, with retries. Thread-safe."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        threads: int = 1,
        cache_folder: str | None = None,
        mmap: bool | None = None,
        prefetch: int = 0,
        cache_size: int | None = None,
        since: int | None = None,
    ) -> None:
        """The options are a loader's. Files must not have changed `since` that time, in ns."""
        self.arrays = arrays
        self.virtual_sources = VirtualSourceMap(arrays)
        self.traffic = Traffic()
        self._path_checks = PathChecks()
        self._files = OpenFiles(mmap, self._path_checks)

        kinds = one_of_each_kind(arrays)
        chunk_buffer_size = _prepare_codecs(kinds)
        self.concurrency = Concurrency(
            arrays,
            threads=threads,
            prefetch=prefetch,
            use_mmap=mmap,
            is_cached=bool(cache_folder),
            has_chunk_files=any(kind.chunk_files for kind in kinds),
            max_open_files=self._files.capacity,
            chunk_buffer_size=chunk_buffer_size,
        )
        self.kernel = KernelLauncher(self.concurrency, chunk_buffer_size)
        self._single_pass = SinglePass(arrays, self.kernel, self.concurrency, self._path_checks)
        self.sources = ChunkSources(
            arrays,
            kinds,
            files=self._files,
            concurrency=self.concurrency,
            single_pass=self._single_pass,
            traffic=self.traffic,
            cache_folder=cache_folder,
            cache_size=cache_size,
            since=since or time.time_ns(),
        )

    def read(
        self,
        tasks: Sequence[ReadTask],
        dtype: ReadAs,
        destination: Destination,
        before_retry: Callable[[], None] | None = None,
    ) -> list[Fault]:
        """Read the tasks one after another, and again those that meet a transient error.

        Those are the errors of disks and of network file systems. A request to a server is retried
        by its store, whose final error is not transient, so the tries never multiply.

        An engine's kernel may have seen wrong bytes in a failed attempt. If writing them again does
        not undo that, give a `before_retry` that resets the engine. All tasks are then read again.
        """
        source = self.sources.for_dtype(dtype)
        lasting_faults: list[Fault] = []
        avoids_caches = False
        for pause in RETRY_PAUSES:
            results = self._read_once(source, tasks, destination, avoids_caches)
            transient_errors = []
            tasks_to_retry = []
            for task, faults in results:
                if not faults:
                    continue
                errors = [fault.error for fault in faults if is_transient(fault.error)]
                transient_errors += errors
                if errors:
                    tasks_to_retry.append(task)
                else:
                    lasting_faults += faults
            if not tasks_to_retry:
                return lasting_faults

            if not all(isinstance(error, CopyLost) for error in transient_errors):
                self._files.clear()  # a stale handle or a failed mapping does not recover
                time.sleep(pause)
            avoids_caches = True
            tasks = tasks_to_retry
            if before_retry:
                before_retry()
                tasks = [task for task, _ in results]
                lasting_faults = []

        for _, faults in self._read_once(source, tasks, destination, avoids_caches):
            lasting_faults += faults
        return lasting_faults

    def read_cells(self, number: int, cells: Sequence[range], out: Array) -> None:
        """Fill `out` from one array, or raise `Unreadable`."""
        hyperslabs, patches = single_hyperslab(number, cells, out)
        task = ReadTask(self.virtual_sources.map_to_sources(hyperslabs), patches)
        dtype = None
        if out.dtype != self.arrays[number].dtype:
            dtype = out.dtype
        faults = self.read([task], dtype, Destination())
        if faults:
            raise Unreadable(explain_error(faults[0].error))

    def stats(self) -> dict[str, float]:
        """The reader's part of a loader's `stats`."""
        traffic = self.traffic
        in_kernel = self.kernel.counts()
        return {
            "bytes_fetched": traffic.bytes_fetched.total + in_kernel.bytes_fetched,
            "bytes_decoded": traffic.bytes_decoded.total + in_kernel.bytes_decoded,
            "cache_hit_share": traffic.values_from_caches.total / max(1, traffic.values_read.total),
        }

    def make_checks_due(self) -> None:
        """Have each path checked at its next read, as at the start of an epoch."""
        self._path_checks.make_all_due()

    def share_cores_with(self, other: "Reader") -> None:
        """Count this reader's busy threads against `other`'s number of threads, from now on.

        Call this on every reader that is to share the limit, including `other` itself.
        """
        self.kernel.share_cores_with(other.kernel)

    def stop(self) -> None:
        """Begin no more reads through a format's library, which cannot be interrupted."""
        self.sources.stop()

    def close(self) -> None:
        self.sources.close()
        self.kernel.close()
        self._files.clear()

    def _read_once(
        self,
        source: ChunkSource,
        tasks: Sequence[ReadTask],
        destination: Destination,
        avoids_caches: bool,
    ) -> list[tuple[ReadTask, list[Fault]]]:
        """Try each task once. Returns each task that this call has verified, with its faults.

        Those are the given ones, unless they share a check.
        """
        results = []
        for task in tasks:
            attempt = self._single_pass.run(
                source, task.hyperslabs, task.patches, destination, avoids_caches
            )
            if self.sources.has_cache:
                self._count_hits(attempt)
            ended = [(task, attempt)]
            if task.shared_check:
                ended = task.shared_check.hand_in(task, attempt)
            self._single_pass.verify([ended_attempt for _, ended_attempt in ended])
            for ended_task, ended_attempt in ended:
                results.append((ended_task, _faults_of(ended_attempt)))
        return results

    def _count_hits(self, attempt: ReadAttempt) -> None:
        num_values = attempt.count_values()
        self.traffic.values_read.add(num_values)
        for indices in attempt.hits:
            are_all = len(indices) == len(attempt.hyperslabs)
            self.traffic.values_from_caches.add(
                num_values if are_all else attempt.count_values(indices)
            )


def _prepare_codecs(kinds: Sequence[StoredArray]) -> int:
    """Compile the arrays' codecs before any thread needs them. Returns a chunk buffer's size."""
    largest_chunk = 0
    for array in kinds:
        if array.filters and not obstacle_of(array):
            decoders_for(array.filters)
            part_decoder(array.filters, array.chunk_bytes)
            largest_chunk = max(largest_chunk, array.chunk_bytes)
    return buffer_size_for_chunk(largest_chunk)


def _faults_of(attempt: ReadAttempt) -> list[Fault]:
    """The attempt's errors as faults, in the order of the hyperslabs."""
    faults = []
    for index in sorted(attempt.errors):
        hyperslab = attempt.hyperslabs[index]
        fault = Fault(
            row=int(hyperslab["row"]),
            dataset=int(hyperslab["dataset"]),
            array=int(hyperslab["array"]),
            error=attempt.errors[index],
        )
        faults.append(fault)
    return faults
