"""The route for every dataset whose bytes we cannot read ourselves."""

import h5py
import numpy as np

from dali_cosmo._hdf5 import libhdf5
from dali_cosmo._hdf5.elsewhere import files_held
from dali_cosmo._hdf5.files import Stamp, Unreadable, find_dataset, open_file
from dali_cosmo._hdf5.filters import load_filters
from dali_cosmo._hdf5.handles import Handles
from dali_cosmo._hdf5.storage import Storage, Window, slices
from dali_cosmo._native.memory import Array


def read(handles: Handles, home: Stamp, storage: Storage, window: Window) -> Array:
    """`home` is the file that holds the dataset, or a copy of it if it is self-contained."""
    if storage.is_self_contained:
        dataset = handles.get((home, storage.name), lambda: _open(home.path, storage.name))
        return _read(dataset, storage, window)
    # An open virtual dataset never closes the sources it has read, so it is not kept open.
    with libhdf5.lock, open_file(storage.path) as file:
        dataset = find_dataset(file, storage.name)
        load_filters(dataset)
        with files_held(dataset, window) as others:
            values = _read(dataset, storage, window)
    stamps = {stamp.path: stamp for stamp in (*storage.stamps, *storage.other_stamps)}
    for other in others:
        if other not in stamps:
            raise Unreadable(f"now takes its values from {other}. Build a new loader.")
        stamps[other].check()
    return values


def _open(path: str, name: str) -> h5py.Dataset:
    dataset = find_dataset(open_file(path), name)  # it keeps its file open while it lives
    load_filters(dataset)
    return dataset


def _read(dataset: h5py.Dataset, storage: Storage, window: Window) -> Array:
    # With fill time "never", HDF5 leaves unwritten parts of the buffer as they are.
    values = np.empty([len(cells) for cells in window], dataset.dtype)
    values[...] = np.frombuffer(bytes.fromhex(storage.fill), storage.dtype)[0]
    dataset.read_direct(values, slices(window) or None)
    return values
