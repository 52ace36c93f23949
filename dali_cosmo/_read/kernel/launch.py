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
    NO_CHANNEL_VIEWS,
    ChannelView,
    ChunkSelection,
    Scratch,
    Work,
)

# Each thread keeps decoded chunks of which later selections may need more (see `decode.py`).
_DECODE_BUFFER_BYTES = 2**22  # for all of those together
_MAX_DECODE_BUFFERS = 1021  # a prime, since a chunk's hash chooses its buffer


class Destination(NamedTuple):
    """What becomes of the patches. By default they are copied to their addresses."""

    # Whether to write around the CPU's caches, since this core will not use the values again
    should_stream: bool = False
    # The address of a kernel `transform(job, patch, views_will_last)`, or 0 only to copy. It is
    # called on each patch, and at the task's end with a null patch. `views_will_last` says whether
    # the memory of the patch's channel views stays valid until then.
    transform: int = 0
    job: int = 0  # the address of that kernel's own record, which is only passed on
    # With a transform, the patches of one chunk group (see `planning/patches.py`) at a time are
    # laid out in this memory, which must have room for the largest.
    buffer: int = 0
    itemsize: int = 0  # of a patch's values
    # Among a patch's `MAX_NDIM` axes. A transform that names it must read the patch's channel
    # views, since those channels are not copied to the buffer.
    channel_axis: int = NO_CHANNEL_VIEWS
    # Whether the patches lie in a cache. Such reads take Blosc's chunks whole, to decode them in
    # place. They also keep to working memory of their own, so that only as much of it is touched
    # as a few of them need, however many threads take turns.
    is_cache: bool = False


class KernelCounts(NamedTuple):
    """What the kernel has done so far."""

    preads: int
    decoded_chunks: int
    bytes_fetched: int
    bytes_decoded: int


class KernelLauncher:
    """Runs the read kernel on the calling thread. Thread-safe."""

    def __init__(self, concurrency: Concurrency, chunk_buffer_size: int) -> None:
        """`chunk_buffer_size` is room for the largest chunk that is decoded, in bytes."""
        self._concurrency = concurrency
        self._chunk_buffer_size = chunk_buffer_size
        # By `Destination.is_cache`
        self._idle_scratch: dict[bool, list[_ScratchMemory]] = collections.defaultdict(list)
        self._all_records: list[Array] = []  # of the scratches, for their counts
        self._core_permits = new_semaphore(concurrency.threads)  # one for each busy core
        self._shares_cores = False
        # At first, and whenever the page cache lacked some of the latest task's bytes
        self._should_read_ahead = True
        # Compile here, rather than on a reading thread.
        read_hyperslabs.address()
        copy_strided.address()

    def run(
        self, hyperslabs: Array, supplies: Array, patches: Array, destination: Destination
    ) -> bool:
        """Read the hyperslabs from their supplies. Returns whether a `pread` waited for storage.

        `supplies` has a `Supply` record for each hyperslab, which says where its bytes are. A read
        that fails raises nothing here: the kernel leaves a status in that record.
        """
        idle_scratch = self._idle_scratch[destination.is_cache]
        try:
            scratch = idle_scratch.pop()
        except IndexError:
            scratch = _ScratchMemory(self._chunk_buffer_size)
            self._all_records.append(scratch.record)
        work = Work.new(
            hyperslabs=address_of(hyperslabs),
            supplies=address_of(supplies),
            count=len(hyperslabs),
            patches=address_of(patches),
            scratch=scratch.address,
            should_read_ahead=self._should_read_ahead,
            should_stream=destination.should_stream,
            is_cache=destination.is_cache,
            transform=destination.transform,
            job=destination.job,
            buffer=destination.buffer,
            itemsize=destination.itemsize,
            channel_axis=destination.channel_axis,
        )
        waits_before = scratch.waits[0]
        # `workers` threads read, but only `threads` of them may compute at once.
        if self._concurrency.workers > self._concurrency.threads:
            # Most workers wait for storage, so the kernel takes a permit only while it computes.
            scratch.core_permits[0] = address_of(self._core_permits)
            self._should_read_ahead = bool(read_hyperslabs(address_of(work)))
        elif self._shares_cores:
            with holding_permit(self._core_permits):
                self._should_read_ahead = bool(read_hyperslabs(address_of(work)))
        else:
            self._should_read_ahead = bool(read_hyperslabs(address_of(work)))
        has_waited = bool(scratch.waits[0] > waits_before)
        idle_scratch.append(scratch)
        return has_waited

    def share_cores_with(self, other: "KernelLauncher") -> None:
        """Compute only with one of `other`'s core permits, from now on.

        Call this on every launcher that is to share them, including `other` itself. The loaders of
        a mixture do so.
        """
        self._core_permits = other._core_permits
        self._shares_cores = True

    def counts(self) -> KernelCounts:
        """Sum the counts of all threads."""
        records = np.concatenate([np.zeros(0, Scratch.dtype), *self._all_records])
        return KernelCounts(
            preads=int(records["preads"].sum()),
            decoded_chunks=int(records["decodes"].sum()),
            bytes_fetched=int(records["bytes_fetched"].sum()),
            bytes_decoded=int(records["bytes_decoded"].sum()),
        )

    def close(self) -> None:
        """Free the working memory, including what running threads will give back."""
        self._idle_scratch.clear()  # they give it back to lists that nothing else refers to


class _ScratchMemory:
    """A `Scratch` record with the memory that it points to. Pages never used cost nothing."""

    def __init__(self, chunk_buffer_size: int) -> None:
        buffers_for_kept_chunks = max(1, _DECODE_BUFFER_BYTES // chunk_buffer_size)
        # One more is for the chunks that a single selection uses up.
        num_decode_buffers = 1 + min(buffers_for_kept_chunks, _MAX_DECODE_BUFFERS)
        fetch_buffer_size = max(MAX_FETCH, 2 * chunk_buffer_size)
        self._range_buffer = aligned_bytes(chunk_buffer_size)
        self._memory = {
            "selections": np.empty(MAX_SELECTIONS, ChunkSelection.dtype),
            "order": np.empty((MAX_SELECTIONS, 2), np.int64),
            "channel_views": np.empty(MAX_SELECTIONS, ChannelView.dtype),
            "fetch_buffer": aligned_bytes(fetch_buffer_size),
            "spare_buffers": aligned_bytes(2 * chunk_buffer_size),
            "decode_buffers": aligned_bytes(num_decode_buffers * chunk_buffer_size),
            "decoded_chunks": np.full((num_decode_buffers, 2), NO_CHUNK, np.int64),
            "decoded_range": DecodedRange.new(buffer=address_of(self._range_buffer), array=-1),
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
        # Views of two fields, each an array of length 1
        self.waits = self.record["waits"]
        self.core_permits = self.record["core_permits"]
