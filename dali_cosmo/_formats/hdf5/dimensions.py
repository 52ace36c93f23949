"""What a dataset declares that must hold for every sample: its units and its dimensions.

This runs for each dataset of a first start, so it asks HDF5 as little as it can.
"""

import posixpath
from typing import Any

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.cf.coordinates import (
    MOST_WORDS,
    Auxiliary,
    bare_dimension,
    declaration_of,
    dimension_of,
    is_time_series,
    letter_by_attributes,
    says_nothing,
)
from dali_cosmo._formats.declaration import (
    UNKNOWN,
    Declaration,
    Dimension,
    is_time,
    letter_by_name,
)
from dali_cosmo._formats.hdf5.attributes import Attributes
from dali_cosmo._storage.failures import LIBRARY_ERRORS
from dali_cosmo._storage.retry import is_transient

NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable"
_IN_MEMORY = {
    h5py.h5t.TypeIntegerID: (np.int64, h5py.h5t.NATIVE_INT64),
    h5py.h5t.TypeFloatID: (np.float64, h5py.h5t.NATIVE_DOUBLE),
}


def letter_of(name: str, scale: h5py.h5d.DatasetID | None) -> str:
    if (letter := letter_by_name(name)) != UNKNOWN or scale is None:
        return letter
    return letter_by_attributes(Attributes(scale))


class Dimensions:
    """Looks up the datasets of one open file. Each coordinate is read once."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._scales: dict[object, Dimension] = {}  # by file and address
        self._links: dict[str, dict[int, bytes]] = {}  # for each group: its members by address
        self._auxiliaries: dict[str, Auxiliary | None] = {}  # by their paths

    def declared(
        self, path: str, stored: h5py.h5d.DatasetID, attributes: Attributes
    ) -> Declaration | None:
        if not attributes.names and not is_time_series(path, ""):
            return None
        measured = (
            attributes if b"units" in attributes.names else _bounded(path, stored, attributes)
        )
        units = measured.text(b"units").strip()
        calendar = measured.text(b"calendar") if is_time(units) else ""
        dimensions = self._of(path, stored, attributes)
        if stored.rank == 1 and all(map(says_nothing, dimensions)):
            if is_time_series(path, units):
                own = self._scales.get(_place_of(stored))
                dimensions = (own or _of_scale("", "t", stored),)
            elif attributes.text(b"CLASS") == "DIMENSION_SCALE":
                dimensions = (self._scale(path, stored),)
        return declaration_of(units, calendar, dimensions, self._auxiliaries_of(path, attributes))

    def _of(self, path: str, stored: h5py.h5d.DatasetID, own: Attributes) -> tuple[Dimension, ...]:
        if own.names.isdisjoint((b"DIMENSION_LIST", b"DIMENSION_LABELS", b"position")):
            return ()
        found = [Dimension()] * stored.rank
        for axis, scales in enumerate(own.values(b"DIMENSION_LIST")[: len(found)]):
            if scale := _first_of(scales, stored):
                found[axis] = self._scale(path, scale)
        for axis, (label, shift) in zip(range(len(found)), self._labels(path, own), strict=False):
            if name := label.decode(errors="replace") if type(label) is bytes else str(label or ""):
                letter = letter_by_name(name).replace(UNKNOWN, found[axis].letter)
                found[axis] = found[axis]._replace(name=name, letter=letter, shift=shift)
        return tuple(found) if any(each.name for each in found) else ()

    def _auxiliaries_of(self, path: str, own: Attributes) -> list[Auxiliary]:
        names = own.text(b"coordinates").split()
        paths = (posixpath.normpath(posixpath.join(f"/{path}", "..", name)) for name in names)
        return list(filter(None, map(self._auxiliary, paths)))

    def _auxiliary(self, path: str) -> Auxiliary | None:
        if path not in self._auxiliaries:
            self._auxiliaries[path] = self._read_auxiliary(path)
        return self._auxiliaries[path]

    def _read_auxiliary(self, path: str) -> Auxiliary | None:
        try:
            stored = h5py.h5d.open(self._file.id, path.encode())
        except LIBRARY_ERRORS as error:  # a variable is often copied without them
            if is_transient(error):
                raise
            return None
        if (values := _coordinates(stored)) is None:
            return None
        name, own = path.rpartition("/")[2], Attributes(stored)
        auxiliary = dimension_of(name, letter_by_name(name), values, own)
        if not stored.rank:
            return None, auxiliary
        dimensions = self._of(path[1:], stored, own)
        return (dimensions[0].name, auxiliary) if dimensions else None

    def _labels(self, path: str, own: Attributes) -> list[tuple[Any, float]]:
        """The name of each axis, and how far its values lie from the cells' centres."""
        if b"position" not in own.names or not h5py.h5a.exists(self._file.id, b"openPMD"):
            return [(label, 0) for label in own.values(b"DIMENSION_LABELS").tolist()]
        record = own if b"axisLabels" in own.names else Attributes(self._file[path].parent.id)
        labels = record.values(b"axisLabels").tolist()
        shifts = np.resize(own.values(b"position") - 0.5, len(labels)).tolist()
        pairs = list(zip(labels, shifts, strict=True))
        return pairs[::-1] if record.text(b"dataOrder") == "F" else pairs

    def _scale(self, path: str, scale: h5py.h5d.DatasetID) -> Dimension:
        if (place := _place_of(scale)) not in self._scales:
            name = self._name_at(path, place[1][0]) or Attributes(scale).text(b"NAME")
            name = "" if name.startswith(NO_VARIABLE) else name
            self._scales[place] = _of_scale(name, letter_of(name, scale), scale)
        return self._scales[place]

    def _name_at(self, path: str, address: int) -> str:
        """netCDF keeps a dimension in its variable's group or above. HDF5 would search the file."""
        while path:
            path = path.rpartition("/")[0]
            if path not in self._links:
                self._links[path] = _members(h5py.h5g.open(self._file.id, f"/{path}".encode()))
            if name := self._links[path].get(address):
                return name.decode(errors="replace")
        return ""


def _bounded(path: str, stored: h5py.h5d.DatasetID, own: Attributes) -> Attributes:
    """The attributes with its units: those of the coordinate whose `bounds` it is, if any."""
    may_be_bounds = b"DIMENSION_LIST" in own.names and stored.shape[1:] == (2,)
    if may_be_bounds and (scale := _first_of(own.values(b"DIMENSION_LIST")[0], stored)):
        theirs = Attributes(scale)
        return theirs if theirs.text(b"bounds") == path.rpartition("/")[2] else own
    return own


def _members(group: h5py.h5g.GroupID) -> dict[int, bytes]:
    names: dict[int, bytes] = {}
    group.links.iterate(lambda name, link: names.update({link.u: name}), info=True)
    return names


def _place_of(scale: h5py.h5d.DatasetID) -> tuple[Any, Any]:
    found = h5py.h5g.get_objinfo(scale)
    return found.fileno, found.objno


def words_of(scale: h5py.h5d.DatasetID) -> tuple[str, ...]:
    """A dimension's coordinates, if they are names."""
    return _of_scale("", UNKNOWN, scale).words


def _of_scale(name: str, letter: str, scale: h5py.h5d.DatasetID) -> Dimension:
    if (values := _coordinates(scale)) is None:
        return bare_dimension(name, letter)
    return dimension_of(name, letter, values, Attributes(scale))


def _coordinates(scale: h5py.h5d.DatasetID) -> Array | None:
    """Its values, if it can be a coordinate. netCDF may store each name as a row of letters."""
    shape = scale.shape if scale.get_storage_size() else None
    if shape is None or len(shape) > 2:
        return None
    kind = type(scale.get_type())
    if kind in _IN_MEMORY and len(shape) < 2:
        dtype, in_memory = _IN_MEMORY[kind]
        scale.read(h5py.h5s.ALL, h5py.h5s.ALL, values := np.empty(shape or 1, dtype), in_memory)
        return values
    if kind is h5py.h5t.TypeStringID and shape and shape[0] <= MOST_WORDS:
        is_words = len(shape) == 1 or scale.dtype == "S1"
        return np.asarray(h5py.Dataset(scale)[()]) if is_words else None
    if kind is h5py.h5t.TypeOpaqueID and scale.dtype.kind in "mM" and len(shape) < 2:
        return np.ravel(h5py.Dataset(scale)[()])
    return None


def _first_of(scales: Any, stored: h5py.h5d.DatasetID) -> h5py.h5d.DatasetID | None:
    """Of an axis's references. None if it has none, or the dataset was copied without them."""
    if not isinstance(scales, np.ndarray) or not len(scales):
        return None
    try:
        found = h5py.h5r.dereference(scales[0], stored)
    except LIBRARY_ERRORS as error:
        if is_transient(error):
            raise
        return None
    return found if isinstance(found, h5py.h5d.DatasetID) else None
