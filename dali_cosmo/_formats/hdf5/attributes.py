"""Reads attributes with h5py's low-level calls, which are several times as fast as `attrs`."""

from typing import Any

import h5py
import numpy as np

from dali_cosmo._arrays import Array

_REFERENCES = h5py.vlen_dtype(h5py.ref_dtype)
_REFERENCES_IN_MEMORY = h5py.h5t.py_create(_REFERENCES)


class Attributes:
    def __init__(self, holder: Any) -> None:
        self._holder = holder
        self.names: set[bytes] = set()
        h5py.h5a.iterate(holder, self.names.add, order=h5py.h5.ITER_NATIVE)

    def values(self, name: bytes) -> Array:
        """The attribute as a flat array, which is empty if there is none."""
        if name not in self.names:
            return np.empty(0)
        found = h5py.h5a.open(self._holder, name)
        stored = found.get_type()
        kind, count = type(stored), found.get_space().get_simple_extent_npoints()
        if kind is h5py.h5t.TypeStringID and not stored.is_variable_str():
            values, in_memory = np.empty(count, f"S{stored.get_size()}"), stored
        elif kind is h5py.h5t.TypeVlenID and name == b"DIMENSION_LIST":
            values, in_memory = np.empty(count, _REFERENCES), _REFERENCES_IN_MEMORY
        elif kind is h5py.h5t.TypeFloatID and stored.get_size() <= 8:
            values, in_memory = np.empty(count), h5py.h5t.NATIVE_DOUBLE
        else:
            values = np.empty(count, stored.dtype)
            in_memory = h5py.h5t.py_create(values.dtype)
        if count:
            found.read(values, in_memory)
        return values.ravel()

    def text(self, name: bytes) -> str:
        words = self.values(name).tolist() if name in self.names else ()
        return "".join(w.decode(errors="replace") if type(w) is bytes else str(w) for w in words)
