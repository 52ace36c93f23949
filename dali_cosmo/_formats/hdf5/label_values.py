"""Reads a label's dataset or attribute from an HDF5 file."""

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import in_units, suggest
from dali_cosmo._formats.format import MOST_LABEL_BYTES
from dali_cosmo._formats.hdf5 import through_h5py
from dali_cosmo._formats.hdf5.describe import StampOf, described
from dali_cosmo._formats.hdf5.elsewhere import other_files
from dali_cosmo._formats.hdf5.files import file_name_of, find
from dali_cosmo._formats.hdf5.filters import load_filters
from dali_cosmo._formats.tables.table import Selection, Table, selected
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.retry import is_transient


def dataset(
    path: str, name: str, stored: h5py.h5d.DatasetID, selection: Selection, version_of: StampOf
) -> Table:
    is_compound = stored.get_type().get_class() == h5py.h5t.COMPOUND and stored.dtype.names
    if is_compound or selection.as_words:
        opened = h5py.Dataset(stored)
        _require_small(name, opened.nbytes)
        load_filters(opened)
        for file in (file_name_of(stored), *other_files(opened)):
            version_of(file)
        return _selected(name, np.asarray(opened[()]), selection)
    array = described(path, name, stored, False, version_of)
    _require_small(name, array.nbytes)
    values = np.empty(array.shape, array.dtype)
    if array.offset:  # contiguous, so no value can be missing
        stored.read(h5py.h5s.ALL, h5py.h5s.ALL, values, stored.get_type())
    elif values.size:
        through_h5py.read(array, h5py.Dataset(stored), list(map(range, array.shape)), values)
    return _selected(name, values, selection)


def attribute(file: h5py.File, path: str, selection: Selection, version_of: StampOf) -> Table:
    holder, _, name = path.rpartition("/")
    try:  # h5py's low-level calls are several times as fast as `attrs`
        owner = h5py.h5o.open(file.id, f"/{holder}".encode())
        found = h5py.h5a.open(owner, name.encode())
        shape, dtype = found.shape, found.dtype
        version_of(file_name_of(owner))
        if shape is not None and dtype.base.kind in "biufc":
            found.read(values := np.empty(shape, dtype), h5py.h5t.py_create(dtype))
            return _selected(path, values, selection)
    except LIBRARY_ERRORS as error:
        if is_transient(error):
            raise
    attributes = find(file, holder or "/").attrs
    if name not in attributes:
        raise Unreadable(f"/{holder} has no attribute {name!r}. {suggest(name, attributes)}")
    values = np.asarray(attributes[name])
    if not selection.as_words:
        raise Unreadable(
            f"the attribute {path} is {values.tolist()!r:.60}, not a number. For a word, list the "
            "possible ones in `classes`."
        )
    return _selected(path, values, selection)


def _require_small(name: str, nbytes: int) -> None:
    if nbytes > MOST_LABEL_BYTES:
        raise Unreadable(f"{name} holds {in_units(nbytes)}, too much for a label. Make it a field.")


def _selected(name: str, values: Array, selection: Selection) -> Table:
    try:
        return selected(values, selection)
    except Unreadable as error:
        raise Unreadable(f"{name} {error}") from None
