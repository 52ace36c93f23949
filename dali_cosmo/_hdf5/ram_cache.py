"""`cache="ram"`: decoded datasets in shared memory, filled block by block on first use.

A block is a contiguous run of a dataset that holds whole chunks. Its flag is set only once its
bytes are in place. Ranks that fill the same block at once write the same bytes, so they need no
lock, and one that is killed half-way leaves the flag unset.
"""

import itertools
import math
import mmap
import os
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from dali_cosmo import _machine
from dali_cosmo._errors import in_units, log
from dali_cosmo._hdf5 import shared_memory
from dali_cosmo._hdf5.contiguous import view_in
from dali_cosmo._hdf5.saved import digest
from dali_cosmo._hdf5.storage import Storage, Window, slices
from dali_cosmo._native.memory import Array

_VERSION = 1
_BLOCK_BYTES = 2**20
_RESERVE = 2 * 2**30  # left free for the job itself
_BYTES_PER_LOOK = 32 * 2**20

Source = Callable[[Storage, Window, Array], None]


class _Place(NamedTuple):
    flags: int
    data: int
    block: tuple[int, ...]  # its shape, on the leading axes that it does not span
    grid: tuple[int, ...]


def _block_shape(storage: Storage) -> tuple[int, ...]:
    chunks = storage.chunks or (1,) * len(storage.shape)
    for axis, (chunk, stride) in enumerate(zip(chunks, storage.strides, strict=True)):
        if min(chunk, storage.shape[axis]) > 1 or stride <= _BLOCK_BYTES:
            return (1,) * axis + (max(1, _BLOCK_BYTES // max(1, stride * chunk)) * chunk,)
    return ()


class RamCache:
    def __init__(self, storages: Iterable[Storage]) -> None:
        self._places: dict[tuple[str, str], _Place] = {}
        contents = sorted({storage.key: storage for storage in storages}.items())
        size = 0
        for key, storage in contents:
            block = _block_shape(storage)
            grid = tuple(-(-cells // step) for cells, step in zip(storage.shape, block))  # noqa: B905
            data = -(-(size + math.prod(grid)) // 64) * 64
            self._places[key] = _Place(size, data, block, grid)
            size = data + storage.nbytes
        name = f"dali_cosmo-{digest(_VERSION, [storage.to_json() for _, storage in contents])}"
        self._size = size
        self._descriptor = -1
        self._descriptor = shared_memory.attach(name, size)
        self._memory = np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8)
        self._filling = [threading.Lock() for _ in range(61)]
        self._budgeting = threading.Lock()
        self._allowance = 0
        self._is_full = False

    def view(self, storage: Storage, window: Window, source: Source) -> Array | None:
        """The window, or None where there is no room for it."""
        place = self._places[storage.key]
        flags = np.ndarray(place.grid, np.uint8, self._memory, place.flags)
        axes = list(zip(window, place.block))  # noqa: B905
        covering = tuple(range(cells[0] // step, cells[-1] // step + 1) for cells, step in axes)
        if not flags[slices(covering)].all():
            touched = (sorted({cell // step for cell in cells}) for cells, step in axes)
            missing = [block for block in itertools.product(*touched) if not flags[block]]
            for block in missing:
                with self._filling[hash((storage.key, block)) % len(self._filling)]:
                    if not flags[block] and not self._fill(storage, place, block, source):
                        return None
                    flags[block] = 1
        return view_in(self._memory, place.data, storage, window)

    def _fill(self, storage: Storage, at: _Place, block: tuple[int, ...], source: Source) -> bool:
        window = [range(cells) for cells in storage.shape]
        offset = at.data
        for axis, (number, step) in enumerate(zip(block, at.block, strict=True)):
            window[axis] = window[axis][number * step : (number + 1) * step]
            offset += number * step * storage.strides[axis]
        shape = [len(cells) for cells in window]
        if not self._has_room_for(math.prod(shape) * storage.dtype.itemsize):
            return False
        values = np.empty(shape, storage.dtype)
        source(storage, tuple(window), values)
        remaining = values.reshape(-1).view(np.uint8).data
        while remaining:
            written = os.pwrite(self._descriptor, remaining, offset)
            remaining, offset = remaining[written:], offset + written
        return True

    def _has_room_for(self, size: int) -> bool:
        with self._budgeting:
            if self._allowance < size and not self._is_full:
                self._allowance = max(size, _BYTES_PER_LOOK)
                self._is_full = _machine.available_memory() - self._allowance < _RESERVE
                if self._is_full:
                    log.warning(
                        "cache='ram' has no room for all %s. The rest is read from the files.",
                        in_units(self._size),
                    )
            self._allowance -= size
            return not self._is_full

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._descriptor >= 0:
            close(self._descriptor)
