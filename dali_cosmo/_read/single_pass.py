"""The steps of a read, with no retry: fetch from a chunk source, run the kernel, and verify."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.attempt import ChunkSource, Dependency, Errors, ReadAttempt
from dali_cosmo._read.concurrency import Concurrency
from dali_cosmo._read.kernel.launch import Destination, KernelLauncher
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.versions import Checkable, PathChecks

_Outcomes = dict[Checkable, BaseException | None]


class SinglePass:
    """Runs and verifies attempts, for the reader and for sources that wrap others. Thread-safe."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        kernel: KernelLauncher,
        concurrency: Concurrency,
        path_checks: PathChecks,
    ) -> None:
        self._arrays = arrays
        self._kernel = kernel
        self._concurrency = concurrency
        self._path_checks = path_checks

    def read(
        self, source: ChunkSource, hyperslabs: Array, patches: Array, avoids_caches: bool = False
    ) -> Errors:
        """Copy hyperslabs to their patches' addresses, and verify them."""
        attempt = self.run(source, hyperslabs, patches, Destination(), avoids_caches)
        self.verify([attempt])
        return attempt.errors

    def fill(
        self,
        source: ChunkSource,
        hyperslabs: Array,
        patches: Array,
        destination: Destination,
        is_ahead: bool,
    ) -> Errors:
        """As `read`, into a cache. If that `is_ahead` of the batches, they do not wait with it."""
        attempt = ReadAttempt(hyperslabs)
        attempt.is_for_cache = True
        has_waited = self._run(source, attempt, patches, destination)
        if not is_ahead and not attempt.has_waited_in_source:
            self._concurrency.is_waiting = has_waited
        self.verify([attempt])
        return attempt.errors

    def run(
        self,
        source: ChunkSource,
        hyperslabs: Array,
        patches: Array,
        destination: Destination,
        avoids_caches: bool = False,
    ) -> ReadAttempt:
        """Read hyperslabs into their patches. The values may be wrong until they are verified."""
        attempt = ReadAttempt(hyperslabs, avoids_caches)
        has_waited = self._run(source, attempt, patches, destination)
        if not attempt.has_waited_in_source:
            self._concurrency.is_waiting = has_waited
        return attempt

    def verify(self, attempts: Iterable[ReadAttempt]) -> None:
        """Fail each hyperslab whose file has changed, whatever the kernel made of it.

        A file that several of the attempts have read is checked once.
        """
        outcomes: _Outcomes = {}
        for attempt in attempts:
            for find_dependencies in attempt.dependency_finders:
                attempt.dependencies.extend(find_dependencies())
            for dependency in attempt.dependencies:
                error = self._first_change(dependency, outcomes, is_in_doubt=bool(attempt.errors))
                if error is not None:
                    attempt.fail(dependency.indices, error)
            if attempt.errors:
                attempt.call_failure_handlers()

    def _run(
        self, source: ChunkSource, attempt: ReadAttempt, patches: Array, destination: Destination
    ) -> bool:
        """Returns whether the kernel has waited for storage."""
        source.fetch(attempt, _all_indices(len(attempt.hyperslabs)))
        has_waited = self._kernel.run(attempt.hyperslabs, attempt.supplies, patches, destination)
        attempt.release_memory()
        attempt.note_kernel_errors(self._arrays)
        return has_waited

    def _first_change(
        self, dependency: Dependency, outcomes: _Outcomes, is_in_doubt: bool
    ) -> BaseException | None:
        """The error of the first file or path that has changed, or None.

        After a failure, paths are checked even if that is not due: a change would explain it.
        """
        files = dependency.files
        if is_in_doubt:
            files = (*files, *dependency.paths)
        for file in files:
            if file not in outcomes:
                outcomes[file] = _outcome_of(file)
            if outcomes[file] is not None:
                return outcomes[file]
        try:
            for version in dependency.paths:
                self._path_checks.check_if_due(version)
        except (Unreadable, OSError) as error:
            return error
        return None


@functools.lru_cache(256)
def _all_indices(count: int) -> Array:
    """Kept, since `np.arange` gives up the GIL, which among 64 threads costs a context switch."""
    indices = np.arange(count)
    indices.flags.writeable = False
    return indices


def _outcome_of(file: Checkable) -> BaseException | None:
    try:
        file.check()
    except (Unreadable, OSError) as error:
        return error.with_traceback(None)
    return None
