"""What the hardware could do at best for a case."""

import contextlib
import ctypes
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.contender import Batches, Delivery, Setup
from dali_cosmo._arrays import address_of, aligned_bytes, runs_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, fence_streams
from dali_cosmo._read.codecs.table import c_functions
from dali_cosmo._read.kernel.copy import stream_bytes

_LARGER_THAN_CACHES = 2**30
_RING = 3  # batch buffers in rotation, as many as a loader has under way
_LEAST_DRAWS, _MOST_DRAWS = 4096, 2**15
_BLOCK, _SEQUENTIAL_BLOCK = 1024, 2**22


def stored_bytes(setup: Setup) -> int:
    return sum(window.nbytes for window in setup.case.fresh().read(setup.case.draw(0)))


def _in_threads(setup: Setup, work: Callable[[range], object]) -> Batches:
    """Each thread does `work` on its share of a batch's positions."""
    size = setup.case.batch_size
    shares = list(itertools.pairwise(np.linspace(0, size, min(setup.cores, size) + 1, dtype=int)))
    with ThreadPoolExecutor(setup.cores) as pool:
        pending: list[Any] = []
        for first in itertools.count(0, size):
            pending.append([pool.submit(work, range(first + a, first + b)) for a, b in shares])
            if len(pending) == _RING:
                for future in pending.pop(0):
                    future.result()
                yield Delivery([], None)


@Kernel
def _read_once(to: int, start: int, size: int, times: int) -> None:
    for at in range(0, size, _BLOCK):
        for time in range(times):
            stream_bytes(to + at * times + time * _BLOCK, start + at, _BLOCK, 0)
    fence_streams()


def _traffic(setup: Setup, times: int) -> Batches:
    """Read as many bytes as the samples store, in one run, and write them `times` over."""
    size, rows = stored_bytes(setup), _RING * setup.case.batch_size
    samples = rows * max(1, 0 if setup.case.is_small else _LARGER_THAN_CACHES // (rows * size))
    source, ring = (aligned_bytes(n * size + 2 * _BLOCK) for n in (samples, rows * times))
    source[:] = ring[:] = 1
    start, to = address_of(source), address_of(ring)

    def work(positions: range) -> None:
        at, row = positions[0] % samples, positions[0] % rows
        _read_once(to + row * size * times, start + at * size, len(positions) * size, times)

    yield from _in_threads(setup, work)


def memory_copy(setup: Setup, _: None) -> Batches:
    return _traffic(setup, 1)


def least_traffic(setup: Setup, _: None) -> Batches:
    """The least memory traffic of any loader: read the stored bytes, and write float32."""
    return _traffic(setup, 4 // setup.case.fresh().read(setup.case.draw(0))[0].itemsize)


@Kernel
def _copy_rows(
    to: int, starts: Numbers, samples: int, rows: Numbers, count: int, size: int
) -> None:
    for sample in range(samples):
        for row in range(count):
            stream_bytes(to + (sample * count + row) * size, starts[sample] + rows[row], size, 0)
    fence_streams()


def sample_copy(setup: Setup, how: str) -> Batches:
    """Copy the case's own samples or crops, in random order, out of arrays in RAM."""
    case, size = setup.case.in_ram(), setup.case.batch_size
    draws = size * -(-min(max(case.count(), _LEAST_DRAWS), _MOST_DRAWS) // size)
    each_dataset = list(zip(*(case.read(case.draw(at)) for at in range(draws)), strict=True))
    starts = [np.array(list(map(address_of, windows))) for windows in each_dataset]
    rows = [runs_of(first) for first, *_ in each_dataset]
    rings = [
        aligned_bytes(_RING * size * first.nbytes).view(first.dtype).reshape(-1, *first.shape)
        for first, *_ in each_dataset
    ]

    def work(positions: range) -> None:
        at, place, count = positions[0] % draws, positions[0] % (_RING * size), len(positions)
        for windows, own, (offsets, run), ring in zip(
            each_dataset, starts, rows, rings, strict=True
        ):
            if how == "NumPy":
                for target, window in zip(ring[place:], windows[at : at + count], strict=False):
                    np.copyto(target, window)
            else:
                given = address_of(own) + 8 * at, count, address_of(offsets), len(offsets), run
                _copy_rows(address_of(ring[place]), *given)

    yield from _in_threads(setup, work)


def decoding(setup: Setup, _: None) -> Batches:
    """Run only the codec's C function, on chunks in RAM, with its output left in the CPU cache."""
    chunks, size = setup.case.fresh().compressed_chunks(), stored_bytes(setup)
    is_zstd, word = setup.case.name == "zstd", ctypes.c_void_p
    addresses = c_functions("zstd" if is_zstd else "gzip") or ()
    decode, *inflaters = (ctypes.CFUNCTYPE(word, *[word] * 6)(each) for each in addresses)

    def work(positions: range) -> None:
        out = ctypes.create_string_buffer(size)
        inflater = None if is_zstd else inflaters[0](*[0] * 6)
        for chunk in (chunks[position % len(chunks)] for position in positions):
            if is_zstd:
                is_whole = decode(out, size, chunk, len(chunk), 0, 0) == size
            else:
                is_whole = not decode(inflater, chunk, len(chunk), out, size, 0)
            if not is_whole:
                raise AssertionError("A chunk did not decode.")
        if inflater:
            inflaters[1](inflater, *[0] * 5)

    yield from _in_threads(setup, work)


def sequential_read(setup: Setup, _: None) -> Batches:
    """Read the files from end to end on one thread, a batch's share of them at a time."""
    paths, case = setup.case.data_files(), setup.case
    share = sum(path.stat().st_size for path in paths) * case.batch_size // case.count()
    block, due = bytearray(_SEQUENTIAL_BLOCK), share
    for path in itertools.cycle(paths):
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(block):
                due -= count
                while due <= 0:
                    due += share
                    yield Delivery([], None)


def host_to_device(setup: Setup, _: None) -> Batches:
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
