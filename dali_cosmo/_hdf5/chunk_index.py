"""Where each chunk of a dataset lies.

The index is one int64 array with a row per chunk, in C order: the address, 0 for a chunk that was
never written; and, if the dataset has filters, the stored size plus the filter mask times 2**32.
"""

import contextlib
import math
import zipfile
from typing import Any

import numpy as np

from dali_cosmo._hdf5.files import Unreadable, find_dataset, open_file
from dali_cosmo._hdf5.saved import cache_path, digest, save_atomically
from dali_cosmo._hdf5.storage import Storage
from dali_cosmo._native.memory import Array

_VERSION = 1
_SAVE_FROM = 200_000
_BLOCK = 2**16


def chunk_index(storage: Storage) -> Array:
    is_large = math.prod(storage.grid) >= _SAVE_FROM
    path = cache_path("chunks", storage.key) if is_large else None
    if path is None:
        return _list_chunks(storage)
    identity = digest(_VERSION, storage.to_json())
    unusable = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
    with contextlib.suppress(*unusable), open(path, "rb") as file, np.load(file) as saved:
        if saved["identity"] == identity:
            return np.asarray(saved["index"])
    index = _list_chunks(storage)
    save_atomically(path, lambda file: np.savez(file, identity=identity, index=index))
    return index


def _list_chunks(storage: Storage) -> Array:
    index = np.zeros((math.prod(storage.grid), 2 if storage.filters else 1), np.int64)
    pending: list[int] = []

    def note(chunk: Any) -> None:  # any other return value would end the listing, silently
        corner, mask, address, size = chunk
        pending.extend((address or 0, size, mask, *corner))
        if len(pending) > _BLOCK:
            _enter(storage, index, pending)

    with open_file(storage.path) as file:
        find_dataset(file, storage.name).id.chunk_iter(note)
    _enter(storage, index, pending)
    for stamp in storage.stamps:
        stamp.check()
    return index


def _enter(storage: Storage, index: Array, pending: list[int]) -> None:
    rows = np.array(pending, np.uint64).reshape(-1, 3 + len(storage.shape)).view(np.int64)
    pending.clear()
    places, misaligned = np.divmod(rows[:, 3:], storage.chunks)
    if misaligned.any() or (rows[:, :2] <= 0).any() or (places < 0).any():
        raise Unreadable("its chunk index is damaged. Copy the file again.")
    inside = (places < storage.grid).all(axis=1)  # a dataset may have been shrunk
    addresses, sizes, masks = rows[inside, :3].T
    if (sizes >= 2**31).any() or (not storage.filters and (sizes != storage.chunk_bytes).any()):
        raise Unreadable("its chunk index gives impossible sizes. Copy the file again.")
    numbers = np.ravel_multi_index(tuple(places[inside].T), storage.grid)
    index[numbers, 0] = addresses
    if storage.filters:
        index[numbers, 1] = sizes | (masks & 0xFF) << 32
