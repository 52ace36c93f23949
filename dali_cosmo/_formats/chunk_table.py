"""Where each chunk of a dataset lies.

The table is one int64 array with a row per chunk, in C order: the address, 0 for a chunk that was
never written; and, if the dataset has filters, the stored size plus the filter mask times 2**32.
"""

import contextlib
import math
import zipfile
from typing import Any

import h5py
import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._formats.files import Unreadable, find_dataset, open_file
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._sharing import cache_path, digest, made_once, save_atomically

_VERSION = 2
_BLOCK = 2**16


def chunk_table(array: StoredArray) -> Array:
    """The array's chunk table. The catalogue holds short ones; long ones are listed and saved."""
    if not array.chunks:
        return integers([[array.offset]])
    if array.chunk_table is not None:
        return array.chunk_table
    path, identity = cache_path("chunks", array.key), digest(_VERSION, array.identity)

    def load() -> Array | None:
        unusable = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
        with contextlib.suppress(*unusable), open(path or "", "rb") as file, np.load(file) as saved:
            if saved["identity"] == identity:
                return np.asarray(saved["table"])
        return None

    def make() -> Array:
        try:
            with open_file(array.path) as opened:
                table = list_chunks(array, find_dataset(opened, array.name))
        finally:  # a change to the file is the better explanation for any error
            for stamp in array.stamps:
                stamp.check()
        if path:
            save_atomically(path, lambda file: np.savez(file, identity=identity, table=table))
        return table

    return made_once(path, load, make)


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
