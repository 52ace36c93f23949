"""Asks HDF5 where a dataset's chunks are, and makes its chunk table (see `chunk_table.py`)."""

import math
from typing import Any

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._storage.failures import Unreadable

# HDF5 reports chunks one by one. They gather in a flat list, and go into the table in bulk.
_MAX_PENDING_NUMBERS = 2**16
_MAX_STORED_CHUNK_BYTES = 2**31 - 1
# A chunk's filter mask has a bit for each filter that was skipped. It lies above the chunk's size.
_FILTER_MASK_BITS = 0xFF
_FILTER_MASK_SHIFT = 32


def list_chunks(array: StoredArray, dataset: h5py.Dataset) -> Array:
    """Make the chunk table of a dataset, which `array` describes."""
    columns = 2 if array.filters else 1
    table = np.zeros((math.prod(array.chunk_grid), columns), np.int64)
    pending: list[int] = []
    # An array type or a complex one adds axes that HDF5 does not count, and never cuts.
    corner_in_cell = (0,) * (len(array.shape) - dataset.ndim)

    def record(chunk: Any) -> None:  # returning anything but None would silently end the listing
        corner, filter_mask, address, size = chunk
        pending.extend((address or 0, size, filter_mask, *corner, *corner_in_cell))
        if len(pending) > _MAX_PENDING_NUMBERS:
            _enter_chunks(array, table, pending)
            pending.clear()

    dataset.id.chunk_iter(record)
    _enter_chunks(array, table, pending)
    return table


def _enter_chunks(array: StoredArray, table: Array, numbers: list[int]) -> None:
    """Check chunks and enter them in the table. Each is an address, size, mask and corner."""
    # A damaged index may give any 64 bits. As signed numbers, the absurd ones are negative.
    chunks = np.array(numbers, np.uint64).view(np.int64).reshape(-1, 3 + len(array.shape))
    addresses_and_sizes = chunks[:, :2]
    grid_positions, misalignment = np.divmod(chunks[:, 3:], array.chunks)
    if misalignment.any() or (addresses_and_sizes <= 0).any() or (grid_positions < 0).any():
        raise Unreadable("its chunk index is damaged. Copy the file again.")

    grid = array.chunk_grid
    is_inside = grid_positions < grid
    if not is_inside.all():  # a dataset that was shrunk may keep chunks beyond its end
        is_kept = is_inside.all(axis=1)
        chunks = chunks[is_kept]
        grid_positions = grid_positions[is_kept]

    addresses, sizes, filter_masks = chunks[:, :3].T
    has_wrong_size = not array.filters and (sizes != array.chunk_bytes).any()
    if has_wrong_size or (sizes > _MAX_STORED_CHUNK_BYTES).any():
        raise Unreadable("its chunk index gives impossible sizes. Copy the file again.")

    rows = np.ravel_multi_index(tuple(grid_positions.T), grid)
    table[rows, 0] = addresses
    if array.filters:
        table[rows, 1] = sizes | ((filter_masks & _FILTER_MASK_BITS) << _FILTER_MASK_SHIFT)
