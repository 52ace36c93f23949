"""Reads a table of boxes: supplies them, runs the kernel, checks the files, and tries again."""

import collections
import contextlib
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from dali_cosmo._arrays import Array, address_of, integers
from dali_cosmo._formats.stored_array import StoredArray, one_of_each_kind
from dali_cosmo._os.libc import holding, new_semaphore
from dali_cosmo._read.attempt import Attempt
from dali_cosmo._read.chunk_versions import ChunkVersions
from dali_cosmo._read.codecs.chain import capacity_for
from dali_cosmo._read.codecs.table import decoders_for, part_decoder
from dali_cosmo._read.concurrency import Concurrency
from dali_cosmo._read.faults import Faults
from dali_cosmo._read.kernel.copy import copy_strided
from dali_cosmo._read.kernel.read import read_slice
from dali_cosmo._read.kernel.scratch import ScratchMemory
from dali_cosmo._read.planning.hyperslabs import Hyperslabs, single_hyperslab
from dali_cosmo._read.planning.virtual import VirtualSourceMap
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._read.shortcuts import Shortcuts
from dali_cosmo._read.supplier import ReadAs, Supplier
from dali_cosmo._storage.failures import Unreadable, explained
from dali_cosmo._storage.open_files import OpenFiles
from dali_cosmo._storage.retry import RETRY_PAUSES, is_transient


class Destination(NamedTuple):
    """What becomes of the patches. By default they lie at their addresses, and that is all."""

    should_stream: bool = False  # around the CPU's caches, if this core will not use them again
    # A kernel of (job, patch, whether its layers last to the end). There it gets no patch.
    finish: int = 0
    job: int = 0
    buffer: int = 0  # with room for any bundle, for patches that cannot be finished where they lie
    itemsize: int = 0
    channel_axis: int = 0


_AT_THEIR_ADDRESSES = Destination()
_AT_ONCE = contextlib.nullcontext()


class Reader:
    """Any thread may use it."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        threads: int = 1,
        cache: str | None = None,
        mmap: bool | None = None,
        prefetch: int = 0,
        cache_size: int | None = None,
        since: int | None = None,
    ) -> None:
        """Files must not have changed `since` that time, in nanoseconds; by default, now."""
        ledger = ChunkVersions(since or time.time_ns())
        decoded = [a for a in one_of_each_kind(arrays) if a.filters and not obstacle_of(a)]
        # Compile now, rather than on a reading thread.
        read_slice.address(), copy_strided.address()
        for each in decoded:
            decoders_for(each.filters), part_decoder(each.filters, each.chunk_bytes)
        self._capacity = capacity_for(max((each.chunk_bytes for each in decoded), default=0))
        self.arrays, self.files = arrays, OpenFiles(mmap)
        self.concurrency = Concurrency(
            arrays, threads, mmap, bool(cache), self.files.capacity, self._capacity, prefetch
        )
        if self.concurrency.files_per_slice:
            Shortcuts.compile()
        self.virtual_sources = VirtualSourceMap(arrays)
        self._permits, self._shares_cores = new_semaphore(threads), False
        self._scratches: collections.deque[ScratchMemory] = collections.deque()
        self.supplier = Supplier(arrays, self.files, self.concurrency, cache, cache_size, ledger)

    def read(
        self,
        hyperslabs: Hyperslabs,
        patches: Array,
        dtype: ReadAs,
        to: Destination = _AT_THEIR_ADDRESSES,
        may_cache: bool = True,
        checks: bool = True,
    ) -> Attempt:
        """Gives the last attempt. Without `checks`, the caller must check its `files`."""
        most_files = (self.concurrency.files_per_slice or math.inf) + 1
        for pause in (*RETRY_PAUSES, None):
            attempt = Attempt(hyperslabs)
            self.supplier.supply(attempt, dtype, may_cache, most_files, self._read_stored)
            self._run_kernel(attempt, patches, to)
            if attempt.after_reading:
                attempt.after_reading(attempt)
            if checks or attempt.faults:
                attempt.check_files()
            if not attempt.faults or pause is None:
                break
            if not self.supplier.drop_failed_copies(attempt):
                if not any(map(is_transient, attempt.faults.values())):
                    break
                self.files.clear()
                time.sleep(pause)
        return attempt

    def read_cells(self, number: int, cells: Sequence[range], out: Array) -> None:
        """Fill `out` from one array, or raise `Unreadable`."""
        hyperslabs, patch = single_hyperslab(number, cells, out)
        dtype = None if out.dtype == self.arrays[number].dtype else out.dtype
        for fault in self.read(
            self.virtual_sources.in_sources(hyperslabs), patch, dtype
        ).faults.values():
            raise Unreadable(explained(fault))

    def share_cores_with(self, other: "Reader") -> None:
        """From now on, all that do so keep only as many cores busy as the other alone would."""
        self._permits, self._shares_cores = other._permits, True

    def stop(self) -> None:
        """Begin no more slow reads."""
        self.supplier.libraries.is_stopped = True

    def close(self) -> None:
        self.supplier.close()
        self._scratches = collections.deque(maxlen=0)
        self.files.clear()

    def _read_stored(
        self, hyperslabs: Hyperslabs, patches: Array, may_cache: bool = True
    ) -> Faults:
        return self.read(hyperslabs, patches, None, may_cache=may_cache).faults

    def _run_kernel(self, attempt: Attempt, patches: Array, to: Destination) -> None:
        try:
            scratch = self._scratches.pop()
        except IndexError:
            scratch = ScratchMemory(self._capacity)
        hyperslabs, concurrency, waits, permits = (
            attempt.hyperslabs,
            self.concurrency,
            scratch.waits[0],
            self._permits,
        )
        is_crowded = (
            concurrency.workers > concurrency.threads
        )  # then the kernel takes a core only to compute
        scratch.permits[0] = address_of(permits) * is_crowded
        tables = (
            address_of(hyperslabs),
            address_of(attempt.supplies),
            len(hyperslabs),
            address_of(patches),
        )
        work = integers([*tables, scratch.address, concurrency.is_cold, *to])  # as in `Work`
        with holding(permits) if self._shares_cores and not is_crowded else _AT_ONCE:
            concurrency.is_cold = bool(read_slice(address_of(work)))
        if not attempt.has_waited_elsewhere:
            concurrency.is_waiting = bool(scratch.waits[0] > waits)
        self._scratches.append(scratch)
        attempt.note_statuses(self.arrays)
