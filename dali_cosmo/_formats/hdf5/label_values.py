"""Reads a label's values from a dataset or an attribute of an HDF5 file."""

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import suggest
from dali_cosmo._formats.format import require_label_size
from dali_cosmo._formats.hdf5 import through_h5py
from dali_cosmo._formats.hdf5.describe import VersionOf, describe_dataset
from dali_cosmo._formats.hdf5.files import path_of
from dali_cosmo._formats.hdf5.filters import load_filters
from dali_cosmo._formats.hdf5.links import find_object
from dali_cosmo._formats.hdf5.other_files import list_other_files
from dali_cosmo._formats.tables.table import ColumnSelection, Table, select_from_dataset
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.retry import is_transient
from dali_cosmo._storage.stores.path import StorePath


def read_dataset(
    path: StorePath,
    name: str,
    dataset_id: h5py.h5d.DatasetID,
    selection: ColumnSelection,
    version_of: VersionOf,
) -> Table:
    """Read a whole dataset, which was opened as `name` in the file at `path`."""
    has_records = dataset_id.get_type().get_class() == h5py.h5t.COMPOUND and dataset_id.dtype.names
    if has_records or selection.as_words:
        values = _read_any_type(name, h5py.Dataset(dataset_id), version_of)
    else:
        values = _read_numbers(path, name, dataset_id, version_of)
    return select_from_dataset(name, values, selection)


def _read_any_type(name: str, dataset: h5py.Dataset, version_of: VersionOf) -> Array:
    """Read records or words, which `describe_dataset` would refuse."""
    require_label_size(name, dataset.nbytes)
    load_filters(dataset)
    for path in (path_of(dataset.id), *list_other_files(dataset)):
        version_of(path)  # records it, so that a change to it is noticed
    return np.asarray(dataset[()])


def _read_numbers(
    path: StorePath, name: str, dataset_id: h5py.h5d.DatasetID, version_of: VersionOf
) -> Array:
    array = describe_dataset(path, name, dataset_id, version_of, with_chunks=False)
    require_label_size(name, array.nbytes)
    values = np.empty(array.shape, array.dtype)
    if array.offset:  # contiguous, so every value is in this file
        dataset_id.read(h5py.h5s.ALL, h5py.h5s.ALL, values, dataset_id.get_type())
    elif values.size:
        all_cells = [range(size) for size in array.shape]
        through_h5py.read(array, h5py.Dataset(dataset_id), all_cells, values)
    return values


def read_attribute(
    file: h5py.File, path: str, selection: ColumnSelection, version_of: VersionOf
) -> Table:
    """Read an attribute, whose `path` is that of its group or dataset and then its name."""
    owner_path, _, name = path.rpartition("/")
    try:
        numbers = _read_numeric_attribute(file, owner_path, name, version_of)
        if numbers is not None:
            return select_from_dataset(path, numbers, selection)
    except LIBRARY_ERRORS as error:  # the slower way below tells what is wrong
        if is_transient(error):
            raise

    attributes = find_object(file, owner_path or "/").attrs
    if name not in attributes:
        raise Unreadable(f"/{owner_path} has no attribute {name!r}. {suggest(name, attributes)}")
    values = np.asarray(attributes[name])
    if not selection.as_words:
        raise Unreadable(
            f"the attribute {path} is {values.tolist()!r:.60}, not a number. For a word, list the "
            "possible ones in `classes`."
        )
    return select_from_dataset(path, values, selection)


def _read_numeric_attribute(
    file: h5py.File, owner_path: str, name: str, version_of: VersionOf
) -> Array | None:
    """Read an attribute if it holds numbers, several times as fast as h5py's `attrs` would."""
    owner = h5py.h5o.open(file.id, f"/{owner_path}".encode())
    attribute = h5py.h5a.open(owner, name.encode())
    shape = attribute.shape
    dtype = attribute.dtype
    version_of(path_of(owner))  # records the file, which a link may have made another
    if shape is None or dtype.base.kind not in "biufc":
        return None
    values = np.empty(shape, dtype)
    attribute.read(values, h5py.h5t.py_create(dtype))
    return values
