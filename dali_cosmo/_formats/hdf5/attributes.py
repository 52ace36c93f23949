"""Reads attributes with h5py's low-level calls, which are several times as fast as `attrs`."""

from typing import Any

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.cf.attributes import Attributes

# The type of DIMENSION_LIST, which has a list of references to dimension scales for each axis.
_REFERENCE_LISTS = h5py.vlen_dtype(h5py.ref_dtype)
_REFERENCE_LISTS_IN_MEMORY = h5py.h5t.py_create(_REFERENCE_LISTS)


class Hdf5Attributes(Attributes):
    """The attributes of a dataset or group, which is given by its low-level handle."""

    def __init__(self, object_id: Any) -> None:
        self._object_id = object_id
        self.names = set()
        h5py.h5a.iterate(object_id, self.names.add, order=h5py.h5.ITER_NATIVE)

    def values(self, name: bytes) -> Array:
        if name not in self.names:
            return np.empty(0)
        attribute = h5py.h5a.open(self._object_id, name)
        stored_type = attribute.get_type()
        type_class = type(stored_type)
        # Converting a type between HDF5 and NumPy is slow, so the common ones are spelled out.
        dtype: Any
        if type_class is h5py.h5t.TypeStringID and not stored_type.is_variable_str():
            dtype = f"S{stored_type.get_size()}"
            memory_type = stored_type
        elif type_class is h5py.h5t.TypeVlenID and name == b"DIMENSION_LIST":
            dtype = _REFERENCE_LISTS
            memory_type = _REFERENCE_LISTS_IN_MEMORY
        elif type_class is h5py.h5t.TypeFloatID and stored_type.get_size() <= 8:
            dtype = np.float64
            memory_type = h5py.h5t.NATIVE_DOUBLE
        else:
            dtype = stored_type.dtype
            memory_type = None
        values = np.empty(attribute.get_space().get_simple_extent_npoints(), dtype)
        if memory_type is None:
            memory_type = h5py.h5t.py_create(values.dtype)
        if len(values):
            attribute.read(values, memory_type)
        return values.ravel()
