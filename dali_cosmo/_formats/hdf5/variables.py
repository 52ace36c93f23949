"""HDF5 datasets as CF variables: their dimensions by dimension scales, labels or openPMD.

A *dimension scale* is HDF5's form of a coordinate variable, and is what netCDF-4 writes. A dataset
refers to the scales of its axes in its attribute DIMENSION_LIST.

This runs for each dataset of a first start, so it asks HDF5 as little as it can.
"""

import posixpath
from typing import Any, NamedTuple

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.cf.attributes import as_text
from dali_cosmo._formats.cf.coordinates import can_be_words, is_time_series
from dali_cosmo._formats.cf.variables import DeclarationReader, Variable, axis_letter
from dali_cosmo._formats.declaration import UNKNOWN, Declaration, Dimension, letter_by_name
from dali_cosmo._formats.hdf5.attributes import Hdf5Attributes
from dali_cosmo._storage.failures import LIBRARY_ERRORS
from dali_cosmo._storage.retry import is_transient

# netCDF begins the NAME of a scale with this if its dimension has no coordinates.
NO_COORDINATES = "This is a netCDF dimension but not a netCDF variable"
OPENPMD_CELL_CENTRE = 0.5  # as an openPMD `position`, which is in cells

_DIMENSION_ATTRIBUTES = (b"DIMENSION_LIST", b"DIMENSION_LABELS", b"position")
# For each class of numbers, the type in which coordinates are read: NumPy's, and HDF5's for it.
_COORDINATE_TYPES = {
    h5py.h5t.TypeIntegerID: (np.int64, h5py.h5t.NATIVE_INT64),
    h5py.h5t.TypeFloatID: (np.float64, h5py.h5t.NATIVE_DOUBLE),
}


class Hdf5Variable(Variable):
    """A dataset, by its low-level handle. Its attributes and shape are read when first needed."""

    def __init__(self, dataset_id: h5py.h5d.DatasetID) -> None:
        self.id = dataset_id
        self._attributes: Hdf5Attributes | None = None
        self._shape: tuple[int, ...] | None = None

    @property
    def attributes(self) -> Hdf5Attributes:
        if self._attributes is None:
            self._attributes = Hdf5Attributes(self.id)
        return self._attributes

    @property
    def shape(self) -> tuple[int, ...]:
        if self._shape is None:
            self._shape = self.id.shape or ()  # an empty placeholder has None
        return self._shape

    def read_coordinates(self) -> Array | None:
        is_written = self.id.get_storage_size() > 0
        if not is_written:
            return None
        type_class = type(self.id.get_type())
        if type_class in _COORDINATE_TYPES and self.ndim < 2:
            dtype, memory_type = _COORDINATE_TYPES[type_class]
            values = np.empty(self.shape or 1, dtype)
            self.id.read(h5py.h5s.ALL, h5py.h5s.ALL, values, memory_type)
            return values
        if type_class is h5py.h5t.TypeStringID and can_be_words(self.shape, self.id.dtype):
            return np.asarray(h5py.Dataset(self.id)[()])
        # h5py stores NumPy's dates and durations as an opaque type.
        if type_class is h5py.h5t.TypeOpaqueID and self.ndim < 2 and self.id.dtype.kind in "mM":
            return np.ravel(h5py.Dataset(self.id)[()])
        return None


class _AxisLabel(NamedTuple):
    """A name that a dataset gives to one of its axes itself."""

    name: str
    shift: float  # of its values from the cells' centres, in cells


class Hdf5Declarations(DeclarationReader[Hdf5Variable]):
    """Finds the dimensions and coordinates of the datasets in one open file."""

    def __init__(self, file: h5py.File) -> None:
        super().__init__()
        self._file = file
        self._scales: dict[object, Dimension] = {}  # by `_identify`
        self._members: dict[str, dict[int, bytes]] = {}  # for each group: its names by address

    def read_declaration(self, path: str, variable: Hdf5Variable) -> Declaration | None:
        # A shortcut for the many datasets that have no attributes.
        if not variable.attributes.names and not is_time_series(path, units=""):
            return None
        return super().read_declaration(path, variable)

    def find_variable(self, path: str) -> Hdf5Variable | None:
        try:
            return Hdf5Variable(h5py.h5d.open(self._file.id, path.encode()))
        except LIBRARY_ERRORS as error:
            if is_transient(error):
                raise
            return None

    def find_first_coordinate(self, path: str, variable: Hdf5Variable) -> Hdf5Variable | None:
        if b"DIMENSION_LIST" not in variable.attributes.names:
            return None
        references = variable.attributes.values(b"DIMENSION_LIST")[0]
        return _open_first_scale(references, variable)

    def read_dimensions(self, path: str, variable: Hdf5Variable) -> tuple[Dimension, ...]:
        attributes = variable.attributes
        if attributes.names.isdisjoint(_DIMENSION_ATTRIBUTES):
            return ()
        ndim = variable.ndim
        dimensions = [Dimension()] * ndim
        for axis, references in enumerate(attributes.values(b"DIMENSION_LIST")[:ndim]):
            scale = _open_first_scale(references, variable)
            if scale is not None:
                dimensions[axis] = self._read_scale(path, scale)
        # A label's name prevails over that of the scale.
        for axis, label in enumerate(self._read_labels(path, attributes)[:ndim]):
            if not label.name:
                continue
            letter = letter_by_name(label.name)
            if letter == UNKNOWN:
                letter = dimensions[axis].letter
            dimensions[axis] = dimensions[axis]._replace(
                name=label.name, letter=letter, shift=label.shift
            )
        if not any(dimension.name for dimension in dimensions):
            return ()
        return tuple(dimensions)

    def resolve_auxiliary(self, path: str, name: str) -> str:
        return resolve_beside(path, name)

    def read_auxiliary(self, path: str, name: str, auxiliary: Hdf5Variable) -> Dimension | None:
        base_name = posixpath.basename(path)
        return auxiliary.read_dimension(base_name, letter_by_name(base_name))

    def read_as_times(self, variable: Hdf5Variable) -> Dimension:
        already_read = self._scales.get(_identify(variable))
        return already_read or super().read_as_times(variable)

    def read_as_coordinate(self, path: str, variable: Hdf5Variable) -> Dimension | None:
        if variable.attributes.text(b"CLASS") != "DIMENSION_SCALE":
            return None
        return self._read_scale(path, variable)

    def _read_labels(self, path: str, attributes: Hdf5Attributes) -> list[_AxisLabel]:
        """Read the axes' labels: openPMD's in such a file, and otherwise HDF5's own."""
        if b"position" in attributes.names and h5py.h5a.exists(self._file.id, b"openPMD"):
            return self._read_openpmd_labels(path, attributes)
        labels = attributes.values(b"DIMENSION_LABELS").tolist()
        return [_AxisLabel(as_text(label or ""), shift=0) for label in labels]

    def _read_openpmd_labels(self, path: str, attributes: Hdf5Attributes) -> list[_AxisLabel]:
        record = attributes
        if b"axisLabels" not in attributes.names:  # a vector's component has them in its group
            record = Hdf5Attributes(self._file[path].parent.id)
        names = record.values(b"axisLabels").tolist()
        shifts = np.resize(attributes.values(b"position") - OPENPMD_CELL_CENTRE, len(names))
        labels = [
            _AxisLabel(as_text(name or ""), shift)
            for name, shift in zip(names, shifts.tolist(), strict=True)
        ]
        if record.text(b"dataOrder") == "F":  # Fortran lists the fastest axis first
            labels.reverse()
        return labels

    def _read_scale(self, path: str, scale: Hdf5Variable) -> Dimension:
        """Read the dimension of a scale that the dataset at `path` refers to."""
        identity = _identify(scale)
        if identity not in self._scales:
            name = self._find_name(path, identity.address[0]) or scale.attributes.text(b"NAME")
            if name.startswith(NO_COORDINATES):
                name = ""
            self._scales[identity] = scale.as_dimension(name, axis_letter(name, scale))
        return self._scales[identity]

    def _find_name(self, path: str, address: int) -> str:
        """Find the name of the object at an address, in the groups above `path`; or else "".

        That is where netCDF keeps a variable's dimensions. HDF5 itself would search the whole file.
        """
        group = path
        while group:
            group = group.rpartition("/")[0]
            if group not in self._members:
                group_id = h5py.h5g.open(self._file.id, f"/{group}".encode())
                self._members[group] = _list_names_by_address(group_id)
            name = self._members[group].get(address)
            if name:
                return as_text(name)
        return ""


def resolve_beside(path: str, name: str) -> str:
    """Give the path, from the root, of a name that the dataset at `path` gives in an attribute."""
    absolute = posixpath.normpath(posixpath.join(f"/{path}", "..", name))
    return absolute.removeprefix("/")


class _ObjectIdentity(NamedTuple):
    """Tells a dataset from all others, by whatever link or reference it was opened."""

    file: tuple[int, int]
    address: tuple[int, int]  # the low word, then the high one


def _identify(variable: Hdf5Variable) -> _ObjectIdentity:
    info = h5py.h5g.get_objinfo(variable.id)
    return _ObjectIdentity(info.fileno, info.objno)


def _list_names_by_address(group_id: h5py.h5g.GroupID) -> dict[int, bytes]:
    names = {}

    def record(name: bytes, link: Any) -> None:
        names[link.u] = name  # for a hard link, `u` is the address of its target

    group_id.links.iterate(record, info=True)
    return names


def _open_first_scale(references: Any, variable: Hdf5Variable) -> Hdf5Variable | None:
    """Open the first scale of one axis. None if it has none, or was copied without them."""
    if not isinstance(references, np.ndarray) or not len(references):
        return None
    try:
        target = h5py.h5r.dereference(references[0], variable.id)
    except LIBRARY_ERRORS as error:
        if is_transient(error):
            raise
        return None
    if not isinstance(target, h5py.h5d.DatasetID):
        return None
    return Hdf5Variable(target)
