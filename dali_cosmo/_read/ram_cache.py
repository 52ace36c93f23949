"""`cache="ram"`: decoded datasets in shared memory, filled block by block on first use.

A *block* is about a megabyte of whole chunks, and is contiguous in the cache. Its "filled" flag is
set only once its bytes are in place. Ranks that fill the same block at once write the same bytes,
so they need no lock, and one that is killed half-way leaves the flag unset.
"""

import math
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import RANK, Array, c_strides, integers
from dali_cosmo._errors import in_units, log
from dali_cosmo._formats.stored_array import StoredArray, grid_of
from dali_cosmo._os import machine as _machine
from dali_cosmo._os import shared_memory
from dali_cosmo._read.chunk_versions import contents_of
from dali_cosmo._read.faults import Faults
from dali_cosmo._read.holders import HeldArray, unplaced
from dali_cosmo._read.planning.hyperslabs import Hyperslabs, cut, single_hyperslab
from dali_cosmo._sharing import digest

_VERSION = 2
_BLOCK_BYTES = 2**20
_BYTES_PER_LOOK = 32 * 2**20

ReadStored = Callable[[Hyperslabs, Array], Faults]


class _Region(NamedTuple):
    """One dataset's part of the memory."""

    flags: int
    data: int
    block: tuple[int, ...]
    grid: tuple[int, ...]
    is_in_c_order: bool  # blocks are slabs, so that together they are one plain array


def _block_shape(array: StoredArray) -> tuple[int, ...]:
    block = list(map(min, array.chunks, array.shape)) or [1] * len(array.shape)
    for axis in reversed(range(len(block))):
        times = max(1, _BLOCK_BYTES // (math.prod(block) * array.dtype.itemsize))
        block[axis] = min(array.shape[axis], block[axis] * times)
        if block[axis] < array.shape[axis]:
            break
    return tuple(block)


class RamCache:
    def __init__(self, arrays: Sequence[StoredArray]) -> None:
        self._arrays = arrays
        self._regions: dict[tuple[str, str], _Region] = {}
        held = {a.key: a for a in arrays if a.shape and a.nbytes and a.mappings is None}
        size = 1
        for key, array in sorted(held.items()):
            block = _block_shape(array)
            grid = grid_of(array.shape, block)
            thick = next((axis for axis, cells in enumerate(block) if cells > 1), len(block))
            is_in_c_order = math.prod(grid[thick + 1 :]) == 1
            data = -(-(size + math.prod(grid)) // 64) * 64
            self._regions[key] = _Region(size, data, block, grid, is_in_c_order)
            cells = math.prod(array.shape if is_in_c_order else (*grid, *block))
            size = data + cells * array.dtype.itemsize
        name = f"dali_cosmo-{digest(_VERSION, [contents_of(held[key]) for key in sorted(held)])}"
        self._descriptor = -1
        self._descriptor = shared_memory.attach(name, size)
        self._memory = np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8)
        self._held: dict[int, HeldArray] = {}
        self._complete: set[int] = set()
        self._filling = [threading.Lock() for _ in range(1021)]
        self._budgeting = threading.Lock()
        self._allowance = 0
        self._is_full = False

    def held(self, number: int) -> HeldArray:
        if number not in self._held:
            array = self._arrays[number]
            region = self._regions[array.key]
            if region.is_in_c_order:
                chunks, table = array.shape, integers([[region.data]])
            else:
                chunks, block_bytes = region.block, math.prod(region.block) * array.dtype.itemsize
                table = region.data + np.arange(math.prod(region.grid))[:, None] * block_bytes
            self._held[number] = unplaced(number, array, chunks, table).in_memory(self._memory)
        return self._held[number]

    def is_complete(self, number: int) -> bool:
        return number in self._complete

    def take_in(self, number: int, hyperslabs: Hyperslabs, read: ReadStored) -> Array:
        """Fill the blocks that these boxes of one array need, and tell which boxes are held."""
        is_held = np.ones(len(hyperslabs), bool)
        if (region := self._regions.get(self._arrays[number].key)) is None:
            return ~is_held
        flags = self._memory[region.flags :][: math.prod(region.grid)]
        hyperslabs = hyperslabs.copy()
        hyperslabs["patch"], first = np.arange(len(hyperslabs)), RANK - len(region.block)
        for axis, (cells, count) in enumerate(zip(region.block, region.grid, strict=True), first):
            hyperslabs = (
                cut(hyperslabs, axis, np.arange(1, count) * cells) if count > 1 else hyperslabs
            )
        blocks = (
            hyperslabs["start"][:, first:] // region.block @ integers(c_strides(region.grid, 1))
        )
        for block in dict.fromkeys(blocks[flags[blocks] == 0].tolist()):
            # A block with a damaged chunk stays unfilled; its other samples come from the file.
            lock = self._filling[(number * 97 + block) % len(self._filling)]
            with lock:
                if not flags[block] and self._fill(number, region, block, read):
                    flags[block] = 1
        if flags.all():
            self._complete.add(number)
        is_held[hyperslabs["patch"][flags[blocks] == 0]] = False
        return is_held

    def _fill(self, number: int, region: _Region, block: int, read: ReadStored) -> bool:
        array = self._arrays[number]
        corner = np.multiply(np.unravel_index(block, region.grid), region.block).tolist()
        cells = [
            range(size)[start : start + length]
            for size, start, length in zip(array.shape, corner, region.block, strict=True)
        ]
        block_bytes = math.prod(region.block) * array.dtype.itemsize
        if not self._has_room_for(block_bytes):
            return False
        strides = c_strides(
            array.shape if region.is_in_c_order else region.block, array.dtype.itemsize
        )
        start = region.data + (
            np.dot(corner, strides) if region.is_in_c_order else block * block_bytes
        )
        out = np.ndarray(list(map(len, cells)), array.dtype, self._memory, start, strides)
        return not read(*single_hyperslab(number, cells, out))

    def _has_room_for(self, size: int) -> bool:
        with self._budgeting:
            if self._allowance < size and not self._is_full:
                self._allowance = max(size, _BYTES_PER_LOOK)
                self._is_full = _machine.memory_for_caches() < self._allowance
                if self._is_full:
                    log.warning(
                        "cache='ram' has no room for all %s. The rest is read from the files.",
                        in_units(len(self._memory)),
                    )
            self._allowance -= size
            return not self._is_full

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._descriptor >= 0:
            close(self._descriptor)
