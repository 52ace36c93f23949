"""What the hardware could do at best for a case."""

import contextlib
import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.contender import Batches, Delivery, Setup
from dali_cosmo._arrays import address_of, aligned_bytes, contiguous_runs
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, fence_streams
from dali_cosmo._read.codecs.registry import find_c_functions
from dali_cosmo._read.kernel.copy import stream_bytes

_LARGER_THAN_CACHES = 2**30
_RING = 3  # batch buffers in rotation, as many as a loader has under way
_LEAST_DRAWS = 4096
_MOST_DRAWS = 2**15
_PIECE_BYTES = 1024  # small enough to stay in the CPU's cache while it is written several times
_SEQUENTIAL_READ_BYTES = 2**22


def stored_bytes(setup: Setup) -> int:
    """The size of one sample, in its stored type."""
    return sum(cutout.nbytes for cutout in setup.case.fresh().read(setup.case.draw(0)))


def _in_threads(setup: Setup, work: Callable[[range], object]) -> Batches:
    """Yield an empty batch each time that the threads have done `work` on all its positions."""
    batch_size = setup.case.batch_size
    num_shares = min(setup.cores, batch_size)
    shares = list(itertools.pairwise(np.linspace(0, batch_size, num_shares + 1, dtype=int)))
    with ThreadPoolExecutor(setup.cores) as pool:
        pending: list[Any] = []
        for first in itertools.count(0, batch_size):
            futures = [
                pool.submit(work, range(first + start, first + end)) for start, end in shares
            ]
            pending.append(futures)
            if len(pending) == _RING:
                for future in pending.pop(0):
                    future.result()
                yield Delivery([], None)


@Kernel
def _read_once(target: int, source: int, size: int, times: int) -> None:
    """Read `size` bytes, and write each piece of them `times` over."""
    for offset in range(0, size, _PIECE_BYTES):
        for copy in range(times):
            piece_target = target + offset * times + copy * _PIECE_BYTES
            stream_bytes(piece_target, source + offset, _PIECE_BYTES, 0)
    fence_streams()


def _traffic(setup: Setup, times: int) -> Batches:
    """Read as many bytes as the samples store, in one run, and write them `times` over."""
    size = stored_bytes(setup)
    ring_rows = _RING * setup.case.batch_size
    source_rows = ring_rows
    if not setup.case.is_small:
        source_rows *= max(1, _LARGER_THAN_CACHES // (ring_rows * size))
    source = aligned_bytes(source_rows * size + 2 * _PIECE_BYTES)
    ring = aligned_bytes(ring_rows * times * size + 2 * _PIECE_BYTES)
    source[:] = 1
    ring[:] = 1
    source_address = address_of(source)
    ring_address = address_of(ring)

    def work(positions: range) -> None:
        start = source_address + positions[0] % source_rows * size
        target = ring_address + positions[0] % ring_rows * size * times
        _read_once(target, start, len(positions) * size, times)

    yield from _in_threads(setup, work)


def memory_copy(setup: Setup, _: None) -> Batches:
    """A plain copy of as many bytes as the samples store."""
    return _traffic(setup, 1)


def least_traffic(setup: Setup, _: None) -> Batches:
    """The least memory traffic of any loader: read the stored bytes, and write float32."""
    cutout = setup.case.fresh().read(setup.case.draw(0))[0]
    return _traffic(setup, np.dtype(np.float32).itemsize // cutout.itemsize)


@Kernel
def _copy_runs(
    target: int, starts: Numbers, num_samples: int, offsets: Numbers, num_runs: int, run_bytes: int
) -> None:
    """Pack the samples at `starts`. Each is contiguous runs of bytes, at the same `offsets`."""
    for sample in range(num_samples):
        for run in range(num_runs):
            run_target = target + (sample * num_runs + run) * run_bytes
            stream_bytes(run_target, starts[sample] + offsets[run], run_bytes, 0)
    fence_streams()


class _FieldCopier:
    """Copies one field's cutouts, which are views of an array in RAM, into a ring of batches."""

    def __init__(self, cutouts: Sequence[np.ndarray], ring_rows: int) -> None:
        first = cutouts[0]
        self._cutouts = cutouts
        self._addresses = np.array([address_of(cutout) for cutout in cutouts])
        self._run_offsets, self._run_bytes = contiguous_runs(first)
        ring_bytes = aligned_bytes(ring_rows * first.nbytes)
        self._ring = ring_bytes.view(first.dtype).reshape(-1, *first.shape)

    def copy_with_numpy(self, first: int, row: int, count: int) -> None:
        cutouts = self._cutouts[first : first + count]
        for target, cutout in zip(self._ring[row:], cutouts, strict=False):
            np.copyto(target, cutout)

    def copy_with_streaming_stores(self, first: int, row: int, count: int) -> None:
        _copy_runs(
            address_of(self._ring[row]),
            address_of(self._addresses) + first * self._addresses.itemsize,
            count,
            address_of(self._run_offsets),
            len(self._run_offsets),
            self._run_bytes,
        )


def sample_copy(setup: Setup, method: str) -> Batches:
    """Copy the case's own samples or crops, in random order, out of arrays in RAM."""
    case = setup.case.in_ram()
    ring_rows = _RING * case.batch_size
    wanted_draws = min(max(case.count(), _LEAST_DRAWS), _MOST_DRAWS)
    num_draws = case.batch_size * math.ceil(wanted_draws / case.batch_size)
    samples = [case.read(case.draw(position)) for position in range(num_draws)]
    copiers = [_FieldCopier(cutouts, ring_rows) for cutouts in zip(*samples, strict=True)]

    def work(positions: range) -> None:
        first = positions[0] % num_draws
        row = positions[0] % ring_rows
        for copier in copiers:
            if method == "NumPy":
                copier.copy_with_numpy(first, row, len(positions))
            else:
                copier.copy_with_streaming_stores(first, row, len(positions))

    yield from _in_threads(setup, work)


def decoding(setup: Setup, _: None) -> Batches:
    """Run only the codec's C function, on chunks in RAM, with its output left in the CPU cache."""
    chunks = setup.case.fresh().compressed_chunks()
    size = stored_bytes(setup)
    is_zstd = setup.case.name == "zstd"
    # One signature serves all the functions, since C ignores arguments that are left over.
    signature = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 6)
    functions = [
        signature(address) for address in find_c_functions("zstd" if is_zstd else "gzip") or ()
    ]

    def decode_zstd(positions: range) -> None:
        decompress = functions[0]
        out = ctypes.create_string_buffer(size)
        for position in positions:
            chunk = chunks[position % len(chunks)]
            if decompress(out, size, chunk, len(chunk), 0, 0) != size:
                raise AssertionError("A chunk did not decode.")

    def decode_gzip(positions: range) -> None:
        decompress, allocate, free = functions
        out = ctypes.create_string_buffer(size)
        decompressor = allocate(0, 0, 0, 0, 0, 0)
        for position in positions:
            chunk = chunks[position % len(chunks)]
            if decompress(decompressor, chunk, len(chunk), out, size, 0):
                raise AssertionError("A chunk did not decode.")
        free(decompressor, 0, 0, 0, 0, 0)

    yield from _in_threads(setup, decode_zstd if is_zstd else decode_gzip)


def sequential_read(setup: Setup, _: None) -> Batches:
    """Read the files from end to end on one thread, a batch's share of them at a time."""
    case = setup.case
    paths = case.data_files()
    batch_bytes = sum(path.stat().st_size for path in paths) * case.batch_size // case.count()
    buffer = bytearray(_SEQUENTIAL_READ_BYTES)
    bytes_due = batch_bytes
    for path in itertools.cycle(paths):
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                bytes_due -= count
                while bytes_due <= 0:
                    bytes_due += batch_bytes
                    yield Delivery([], None)


def host_to_device(setup: Setup, _: None) -> Batches:
    """Copy a batch's stored bytes from pinned memory to the GPU."""
    import torch

    size = setup.case.batch_size * stored_bytes(setup)
    pinned = torch.ones(size, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(pinned, device=setup.device)
    while True:
        target.copy_(pinned, non_blocking=True)
        torch.cuda.synchronize(setup.device)
        yield Delivery([], None)


def copy_and_send(setup: Setup, _: None) -> Batches:
    """Both copies at once. They share the host's memory, as in any loader that stages a batch."""
    copies = sample_copy(setup, "streaming")
    with contextlib.closing(copies):
        for _ in zip(copies, host_to_device(setup, None), strict=True):
            yield Delivery([], None)
