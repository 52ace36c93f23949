"""Reading through h5py, without the zeros and fill values that it gives for what is missing."""

from collections.abc import Sequence

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.elsewhere import files_held
from dali_cosmo._formats.files import Unreadable, find_dataset
from dali_cosmo._formats.filters import load_filters
from dali_cosmo._formats.stored_array import StoredArray


def open_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    dataset = find_dataset(file, name)  # it keeps its file open while it lives
    load_filters(dataset)
    return dataset


def read(array: StoredArray, dataset: h5py.Dataset, cells: Sequence[range], out: Array) -> None:
    """Afterwards the caller must check the dataset's own file, which may have been cut short."""
    # With fill time "never", HDF5 leaves unwritten parts of the buffer as they are.
    out[...] = np.frombuffer(bytes.fromhex(array.fill), array.dtype)[0]
    selection = tuple(slice(each.start, each.stop, each.step) for each in cells) or None
    if array.is_self_contained:
        dataset.read_direct(out, selection)
        return
    with files_held(dataset, cells) as others:
        dataset.read_direct(out, selection)
    stamps = {stamp.path: stamp for stamp in (*array.stamps, *array.other_stamps)}
    for other in others:
        if other not in stamps:
            raise Unreadable(f"now takes its values from {other}. Build a new loader.")
        stamps[other].check()
