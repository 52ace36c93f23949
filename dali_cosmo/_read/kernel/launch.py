"""Calls the read kernel from Python, with working memory and a limit on the cores in use."""

import collections
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, address_of, aligned_bytes
from dali_cosmo._os.libc import holding_permit, new_semaphore
from dali_cosmo._read.codecs.blosc import DecodedRange
from dali_cosmo._read.concurrency import Concurrency
from dali_cosmo._read.kernel.copy import copy_strided
from dali_cosmo._read.kernel.decode import NO_CHUNK
from dali_cosmo._read.kernel.read import read_hyperslabs
from dali_cosmo._read.kernel.records import (
    MAX_FETCH,
    MAX_SELECTIONS,
    ChannelView,
    ChunkSelection,
    Scratch,
    Work,
)

_DECODE_BUFFER_BYTES = 2**22  # in all, for the chunks that are used in parts
_MAX_DECODE_BUFFERS = 1021


class Destination(NamedTuple):
    """What becomes of the patches. By default they are copied to their addresses."""

    # Whether to write around the CPU's caches, since this core will not use the values again
    should_stream: bool = False
    # A kernel of (job, patch, whether its channel views last to the task's end). It is called on
    # each patch, and at the task's end once more with none.
    transform: int = 0
    job: int = 0
    # For that kernel's patches: memory with room for any chunk group, and their layout there
    buffer: int = 0
    itemsize: int = 0
    channel_axis: int = 0


class KernelCounts(NamedTuple):
    """What the kernel has done so far."""

    preads: int
    decoded_chunks: int


class KernelLauncher:
    """Runs the read kernel on the calling thread. Thread-safe."""

    def __init__(self, concurrency: Concurrency, chunk_buffer_size: int) -> None:
        self._concurrency = concurrency
        self._chunk_buffer_size = chunk_buffer_size
        self._idle_scratch: collections.deque[_ScratchMemory] = collections.deque()
        self._core_permits = new_semaphore(concurrency.threads)
        self._shares_cores = False
        self._is_cold = True  # whether the page cache lacked some of the latest task's bytes
        # Compile here, rather than on a reading thread.
        read_hyperslabs.address()
        copy_strided.address()

    def run(
        self, hyperslabs: Array, supplies: Array, patches: Array, destination: Destination
    ) -> bool:
        """Read the hyperslabs from their supplies. Returns whether it waited for storage."""
        try:
            scratch = self._idle_scratch.pop()
        except IndexError:
            scratch = _ScratchMemory(self._chunk_buffer_size)
        work = Work.new(
            hyperslabs=address_of(hyperslabs),
            supplies=address_of(supplies),
            count=len(hyperslabs),
            patches=address_of(patches),
            scratch=scratch.address,
            should_read_ahead=self._is_cold,
            should_stream=destination.should_stream,
            transform=destination.transform,
            job=destination.job,
            buffer=destination.buffer,
            itemsize=destination.itemsize,
            channel_axis=destination.channel_axis,
        )
        waits_before = scratch.waits[0]
        if self._concurrency.workers > self._concurrency.threads:
            # Most workers wait for storage, so the kernel takes a core only while it computes.
            scratch.core_permits[0] = address_of(self._core_permits)
            self._is_cold = bool(read_hyperslabs(address_of(work)))
        elif self._shares_cores:
            with holding_permit(self._core_permits):
                self._is_cold = bool(read_hyperslabs(address_of(work)))
        else:
            self._is_cold = bool(read_hyperslabs(address_of(work)))
        has_waited = bool(scratch.waits[0] > waits_before)
        self._idle_scratch.append(scratch)
        return has_waited

    def share_cores_with(self, other: "KernelLauncher") -> None:
        """From now on, all that do so keep only as many cores busy as the other alone would."""
        self._core_permits = other._core_permits
        self._shares_cores = True

    def counts(self) -> KernelCounts:
        """These are complete while no thread is in the kernel."""
        records = [scratch.record for scratch in list(self._idle_scratch)]
        return KernelCounts(
            preads=sum(int(record["fetches"][0]) for record in records),
            decoded_chunks=sum(int(record["decodes"][0]) for record in records),
        )

    def close(self) -> None:
        """Free the working memory, including what running threads will give back."""
        self._idle_scratch = collections.deque(maxlen=0)


class _ScratchMemory:
    """A `Scratch` record with the memory that it points to. Pages never used cost nothing."""

    def __init__(self, chunk_buffer_size: int) -> None:
        buffers_for_parts = max(1, _DECODE_BUFFER_BYTES // chunk_buffer_size)
        num_decode_buffers = 1 + min(buffers_for_parts, _MAX_DECODE_BUFFERS)
        fetch_buffer_size = max(MAX_FETCH, 2 * chunk_buffer_size)
        self._window_buffer = aligned_bytes(chunk_buffer_size)
        self._memory = {
            "selections": np.empty(MAX_SELECTIONS, ChunkSelection.dtype),
            "order": np.empty((MAX_SELECTIONS, 2), np.int64),
            "channel_views": np.empty(MAX_SELECTIONS, ChannelView.dtype),
            "fetch_buffer": aligned_bytes(fetch_buffer_size),
            "spare_buffers": aligned_bytes(2 * chunk_buffer_size),
            "decode_buffers": aligned_bytes(num_decode_buffers * chunk_buffer_size),
            "decoded_chunks": np.full((num_decode_buffers, 2), NO_CHUNK, np.int64),
            "window": DecodedRange.new(buffer=address_of(self._window_buffer), array=-1),
        }
        addresses = {name: address_of(memory) for name, memory in self._memory.items()}
        self.record = Scratch.new(
            **addresses,
            fetch_buffer_size=fetch_buffer_size,
            chunk_buffer_size=chunk_buffer_size,
            num_decode_buffers=num_decode_buffers,
            copy_strided=copy_strided.address(),
        )
        self.address = address_of(self.record)
        self.waits = self.record["waits"]
        self.core_permits = self.record["core_permits"]
