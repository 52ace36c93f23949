"""Reads through h5py, but raises where it would give zeros or fill values for a missing file."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.hdf5.other_files import keep_other_files_open
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._storage.failures import Unreadable


def read(array: StoredArray, dataset: h5py.Dataset, cells: Sequence[range], out: Array) -> None:
    """Read `cells` into `out`. The caller must then check that the file was not cut short."""
    if array.is_self_contained:
        _read_unchecked(array, dataset, cells, out)
        return
    with keep_other_files_open(dataset, cells[: dataset.ndim]) as paths_read:
        _read_unchecked(array, dataset, cells, out)
    catalogued = {
        file_version.path: file_version
        for file_version in array.file_versions + array.other_file_versions
    }
    for path in paths_read:
        if path not in catalogued:
            raise Unreadable(f"now takes its values from {path}. Build a new loader.")
        catalogued[path].check()


def _read_unchecked(
    array: StoredArray, dataset: h5py.Dataset, cells: Sequence[range], out: Array
) -> None:
    selection = tuple(slice(run.start, run.stop, run.step) for run in cells)
    ndim = dataset.ndim
    cell_shape = array.shape[ndim:]
    if cell_shape:  # an array type or a complex one, whose cells HDF5 can only read whole
        whole_cells: Any = np.ravel(dataset[selection[:ndim]]).view(array.dtype)
        whole_cells = whole_cells.reshape(out.shape[:ndim] + cell_shape)
        out[...] = whole_cells[(..., *selection[ndim:])]
        return
    # With fill time "never", HDF5 leaves unwritten parts of the buffer as they are.
    out[...] = np.frombuffer(bytes.fromhex(array.fill_hex), array.dtype)[0]
    dataset.read_direct(out, selection or None)
