"""The state of one try at reading some hyperslabs, and the seam for chunk sources."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._os import libc
from dali_cosmo._read.codecs.chain import BAD_SIZE, BAD_STREAM
from dali_cosmo._read.codecs.registry import CODECS
from dali_cosmo._read.kernel.queue import OUTSIDE
from dali_cosmo._read.kernel.records import Supply
from dali_cosmo._read.kernel.selections import count_values
from dali_cosmo._storage import failures
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.versions import Checkable, FileVersion

Errors = dict[int, BaseException]  # by the index of the hyperslab that could not be read


class ChunkSource(Protocol):
    """Brings the stored bytes of hyperslabs within the read kernel's reach. Thread-safe.

    `sources/choice.py` shows them all, and gives each array its own.
    """

    def fetch(self, attempt: "ReadAttempt", indices: Array) -> None:
        """For each of these hyperslabs of the attempt, call its `supply` or its `fail`.

        It repeats no read. For a file that the kernel will read, it calls `attempt.depend_on`.
        Bytes that it fetches need no such check, since `FileVersion.fetch` has made it.
        """


class Descriptor(NamedTuple):
    """An `ArrayDescriptor` record, and what keeps alive the memory that it points to."""

    record: Array
    address: int
    referents: object


class Dependency(NamedTuple):
    """What must be unchanged after the read, for some hyperslabs to be right."""

    indices: Array
    files: Sequence[Checkable]  # checked after every read
    paths: Sequence[FileVersion]  # checked from time to time


class ReadAttempt:
    """What chunk sources say of each hyperslab, for the kernel and for the check that follows.

    Its methods take hyperslabs as `indices` into its table.
    """

    def __init__(self, hyperslabs: Array, avoids_caches: bool = False) -> None:
        """One that `avoids_caches` reads the originals, so no eviction can make it fail."""
        self.hyperslabs = hyperslabs
        self.avoids_caches = avoids_caches
        self.is_for_cache = False  # see `Destination.is_cache`
        self.hits: list[Array] = []  # the hyperslabs that a cache held already
        self.supplies = np.zeros(len(hyperslabs), Supply.dtype)
        self.errors: Errors = {}
        self.dependencies: list[Dependency] = []
        # For sources with too many files to list: called after the read, for the doubtful ones.
        self.dependency_finders: list[Callable[[], Iterable[Dependency]]] = []
        # Called if any of their hyperslabs fails. Each returns the error to report instead.
        self.failure_handlers: list[tuple[Array, Callable[[], BaseException]]] = []
        self.has_waited_in_source = False  # as for a request, which the kernel does not see
        self._referents: list[object] = []
        self._owns_hyperslabs = False

    def by_array(self, indices: Array) -> Iterator[tuple[int, Array]]:
        """The number of each array that these hyperslabs lie in, with those that do."""
        numbers = self.hyperslabs["array"][indices]
        if len(numbers) == 0:
            return
        if numbers.tobytes() == numbers[:1].tobytes() * len(numbers):  # quicker than NumPy's ==
            yield int(numbers[0]), indices
            return
        # Nothing is sorted, since NumPy would give up the GIL for that.
        starts_of_runs = (numbers[1:] != numbers[:-1]).nonzero()[0] + 1
        for number in dict.fromkeys([int(numbers[0]), *numbers[starts_of_runs].tolist()]):
            yield number, indices[numbers == number]

    def count_values(self, indices: Array | None = None) -> int:
        """The number of values in these hyperslabs, or in all."""
        hyperslabs = self.hyperslabs if indices is None else self.hyperslabs.take(indices)
        return count_values.call_keeping_gil(address_of(hyperslabs), len(hyperslabs))

    def supply(self, indices: Array, descriptor: Descriptor) -> None:
        """Have the kernel read these hyperslabs from the array that `descriptor` describes."""
        self.supplies["descriptor"][indices] = descriptor.address
        self._referents.append(descriptor)

    def keep_alive(self, memory: object) -> None:
        """Hold memory that the kernel is going to read."""
        self._referents.append(memory)

    def release_memory(self) -> None:
        """Let go of that memory, once the kernel has run."""
        self._referents.clear()

    def depend_on(
        self, indices: Array, files: Sequence[Checkable] = (), paths: Sequence[FileVersion] = ()
    ) -> None:
        """Have these hyperslabs fail if a file or a path turns out to have changed."""
        self.dependencies.append(Dependency(indices, files, paths))

    def replace_hyperslabs(self, indices: Array, hyperslabs: Array) -> None:
        if not self._owns_hyperslabs:  # the next attempt needs them as they were
            self.hyperslabs = self.hyperslabs.copy()
            self._owns_hyperslabs = True
        self.hyperslabs[indices] = hyperslabs

    def fail(self, indices: Array, error: BaseException) -> None:
        # A traceback would keep files and buffers alive.
        self.errors |= dict.fromkeys(indices.tolist(), error.with_traceback(None))

    def call_failure_handlers(self) -> None:
        for indices, handle in self.failure_handlers:
            failed = indices[np.isin(indices, list(self.errors))]
            if len(failed):
                self.fail(failed, handle())

    def note_kernel_errors(self, arrays: Sequence[StoredArray]) -> None:
        """Turn the statuses that the kernel has left in the supplies into errors."""
        for index in self.supplies["status"].nonzero()[0].tolist():
            supply = self.supplies[index]
            array = arrays[self.hyperslabs["array"][index]]
            self.errors[index] = _error_of(int(supply["status"]), supply["failed_chunk"], array)


def _error_of(status: int, chunk: int, array: StoredArray) -> BaseException:
    if status == OUTSIDE:  # our own mistake, which `skip_errors` must not hide
        raise IndexError(f"A hyperslab lies outside {array.name}, of shape {array.shape}.")
    if status > 0:
        return OSError(status, os.strerror(status))
    if status == libc.CUT_SHORT:
        return Unreadable(failures.CUT_SHORT)

    if status == BAD_SIZE:
        damage = "has the wrong size"
    else:
        codec_name = array.filters[BAD_STREAM - status].name
        damage = CODECS[codec_name].damage or f"is not a whole {codec_name} stream"
    corner = np.multiply(np.unravel_index(chunk, array.chunk_grid), array.chunks)
    return Unreadable(
        f"the chunk at {tuple(corner.tolist())} {damage}. The file is damaged: copy it again."
    )
