"""Reads through h5py, but raises where it would give zeros or fill values for a missing file."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.hdf5.elsewhere import files_held
from dali_cosmo._formats.hdf5.files import find_dataset
from dali_cosmo._formats.hdf5.filters import load_filters
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._storage.failures import Unreadable


def open_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    dataset = find_dataset(file, name)  # it keeps its file open while it lives
    load_filters(dataset)
    return dataset


def read(array: StoredArray, dataset: h5py.Dataset, cells: Sequence[range], out: Array) -> None:
    """Read `cells` into `out`. The caller must then check that the file was not cut short."""
    if array.is_self_contained:
        _fill(array, dataset, cells, out)
        return
    with files_held(dataset, cells[: dataset.ndim]) as others:
        _fill(array, dataset, cells, out)
    file_versions = {
        file_version.path: file_version
        for file_version in (*array.file_versions, *array.other_file_versions)
    }
    for other in others:
        if other not in file_versions:
            raise Unreadable(f"now takes its values from {other}. Build a new loader.")
        file_versions[other].check()


def _fill(array: StoredArray, dataset: h5py.Dataset, cells: Sequence[range], out: Array) -> None:
    selection = tuple(slice(each.start, each.stop, each.step) for each in cells)
    if inner := array.shape[dataset.ndim :]:  # HDF5 reads array types and complex numbers whole
        whole: Any = np.ravel(dataset[selection[: dataset.ndim]]).view(array.dtype)
        whole = whole.reshape(out.shape[: dataset.ndim] + inner)
        out[...] = whole[(..., *selection[dataset.ndim :])]
        return
    # With fill time "never", HDF5 leaves unwritten parts of the buffer as they are.
    out[...] = np.frombuffer(bytes.fromhex(array.fill), array.dtype)[0]
    dataset.read_direct(out, selection or None)
