"""Asks HDF5 for a dataset's chunk table."""

import math
from typing import Any

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._storage.failures import Unreadable

_BLOCK = 2**16


def list_chunks(array: StoredArray, dataset: h5py.Dataset) -> Array:
    table = np.zeros((math.prod(array.grid), 2 if array.filters else 1), np.int64)
    pending: list[int] = []
    in_each_cell = (0,) * (len(array.shape) - dataset.ndim)  # the axes of an array type

    def note(chunk: Any) -> None:  # returning anything but None would silently end the listing
        corner, mask, address, size = chunk
        pending.extend((address or 0, size, mask, *corner, *in_each_cell))
        if len(pending) > _BLOCK:
            _enter(array, table, pending)

    dataset.id.chunk_iter(note)
    _enter(array, table, pending)
    return table


def _enter(array: StoredArray, table: Array, pending: list[int]) -> None:
    rows = np.array(pending, np.uint64).reshape(-1, 3 + len(array.shape)).view(np.int64)
    pending.clear()
    places, misaligned = np.divmod(rows[:, 3:], array.chunks)
    if misaligned.any() or rows[:, :2].min(initial=1) <= 0 or places.min(initial=0) < 0:
        raise Unreadable("its chunk index is damaged. Copy the file again.")
    grid = array.grid
    if not (inside := places < grid).all():  # a dataset may have been shrunk
        rows, places = rows[inside.all(1)], places[inside.all(1)]
    addresses, sizes, masks = rows[:, :3].T
    if sizes.max(initial=0) >= 2**31 or (not array.filters and (sizes != array.chunk_bytes).any()):
        raise Unreadable("its chunk index gives impossible sizes. Copy the file again.")
    numbers = np.ravel_multi_index(tuple(places.T), grid)
    table[numbers, 0] = addresses
    if array.filters:
        table[numbers, 1] = sizes | (masks & 0xFF) << 32
