"""Zarr arrays as CF variables, by xarray's conventions.

An array names its dimensions, and a dimension's coordinates are the array of that name.
"""

import base64
import contextlib
import posixpath
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.cf.attributes import Attributes
from dali_cosmo._formats.cf.clues import (
    DEFAULT_CELL_SIZE,
    clues_of_coordinate,
    clues_of_variable,
    measure_cell_size,
)
from dali_cosmo._formats.cf.coordinates import TEXT_KINDS, bare_dimension, can_be_words
from dali_cosmo._formats.cf.packing import RANGE_ATTRIBUTES, read_packing
from dali_cosmo._formats.cf.variables import DeclarationReader, Variable, axis_letter
from dali_cosmo._formats.declaration import Clues, Dimension, letter_by_name
from dali_cosmo._formats.packing import Packing, UnpackOptions
from dali_cosmo._formats.zarr.decoding import read_values

_DIMENSION_NAMES = "_ARRAY_DIMENSIONS"  # xarray's attribute, since Zarr 2 has no place for them


class ZarrAttributes(Attributes):
    """The attributes of a Zarr array, as xarray takes them."""

    def __init__(self, array: Any) -> None:
        self._values = dict(array.attrs.asdict())
        self._set_fill_value(array)
        if np.dtype(array.dtype).kind == "f" and not _is_scaled(self._values):
            # xarray leaves the range of packed integers on what it has unpacked, and ignores it.
            for name in RANGE_ATTRIBUTES:
                if self.values(name).dtype.kind == "i":
                    del self._values[name.decode()]
        self.names = {name.encode(errors="replace") for name in self._values}

    def values(self, name: bytes) -> Array:
        try:
            return np.ravel(self._values.get(name.decode(), ()))
        except ValueError:  # lists of unequal lengths
            return np.array([None])

    def _set_fill_value(self, array: Any) -> None:
        """Make `_FillValue` a number. xarray stores it in another way in each version of Zarr."""
        # In Zarr 2 it is the array's own fill value. But 0 is what other writers leave there.
        follows_xarray_2 = array.metadata.zarr_format == 2 and _DIMENSION_NAMES in self._values
        has_fill = follows_xarray_2 and array.fill_value is not None
        if has_fill and (_is_scaled(self._values) or np.any(array.fill_value)):
            self._values["_FillValue"] = array.fill_value
            return
        # In Zarr 3 it is an attribute, which holds a float as its bytes in base64.
        encoded = self._values.get("_FillValue")
        if isinstance(encoded, str):
            with contextlib.suppress(ValueError, struct.error):
                self._values["_FillValue"] = struct.unpack("<d", base64.b64decode(encoded))


def _is_scaled(attributes: Mapping[str, Any]) -> bool:
    return "scale_factor" in attributes or "add_offset" in attributes


class ZarrVariable(Variable):
    """One of zarr-python's arrays, with its attributes and the names of its dimensions."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.dtype: np.dtype[Any] = np.dtype(array.dtype)
        self._attributes = ZarrAttributes(array)
        self.dimension_names = _read_dimension_names(array)

    @property
    def attributes(self) -> ZarrAttributes:
        return self._attributes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def read_coordinates(self) -> Array | None:
        if self.dtype.kind in TEXT_KINDS:
            is_coordinate = can_be_words(self.shape, self.dtype)
        else:
            is_coordinate = self.dtype.kind in "iufmM" and self.ndim < 2
        if not is_coordinate or not self.array.size:
            return None
        return np.atleast_1d(read_values(self.array))

    def read_packing(self, name: str, unpacking: UnpackOptions) -> Packing | None:
        """Read its packing, unless the spec asks for the stored numbers. `name` is for errors."""
        if not unpacking.is_on:
            return None
        return read_packing(
            self.attributes,
            self.dtype,
            unpacking,
            follows_cf=bool(self.dimension_names),
            get_name=lambda: name,
        )


def _read_dimension_names(array: Any) -> list[str]:
    """Give a name for each axis, which may be empty; or none, unless each axis has an entry."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get(_DIMENSION_NAMES)
    if not isinstance(names, list | tuple) or len(names) != array.ndim:
        return []
    return [str(name or "") for name in names]


class ZarrDeclarations(DeclarationReader[ZarrVariable]):
    """Finds the dimensions and coordinates of the arrays in one store."""

    def __init__(self, find_array: Callable[[str], Any]) -> None:
        """`find_array` gives zarr-python's array at a path, or None."""
        super().__init__()
        self._find_array = find_array
        self._dimensions: dict[str, Dimension] = {}  # by the path that their coordinates would have

    def find_variable(self, path: str) -> ZarrVariable | None:
        array = self._find_array(path)
        if array is None:
            return None
        return ZarrVariable(array)

    def find_first_coordinate(self, path: str, variable: ZarrVariable) -> ZarrVariable | None:
        if not variable.dimension_names:
            return None
        return self.find_variable(sibling_path(path, variable.dimension_names[0]))

    def read_dimensions(self, path: str, variable: ZarrVariable) -> tuple[Dimension, ...]:
        group = posixpath.dirname(path).lstrip("/")  # `coordinates` may give a path from the root
        return tuple(self._find_dimension(group, name) for name in variable.dimension_names)

    def resolve_auxiliary(self, path: str, name: str) -> str | None:
        if ".." in name:  # zarr-python refuses such a path
            return None
        return sibling_path(path, name)

    def read_auxiliary(self, path: str, name: str, auxiliary: ZarrVariable) -> Dimension:
        if path not in self._dimensions:  # it may be a dimension's coordinate variable as well
            self._dimensions[path] = auxiliary.as_dimension(name, letter_by_name(name))
        return self._dimensions[path]

    def read_clues(self, path: str, variable: ZarrVariable) -> Clues:
        """Give the clues for `inspect --spec` of the array at `path`."""
        if not any(variable.dimension_names):
            return Clues()
        dimensions = self.read_dimensions(path, variable)
        if variable.dimension_names == [posixpath.basename(path)]:
            return clues_of_coordinate(dimensions[0].letter)
        cell_sizes = [_cell_size(dimension) for dimension in dimensions]
        return clues_of_variable(dimensions, cell_sizes, variable.attributes)

    def _find_dimension(self, group: str, name: str) -> Dimension:
        """Find the dimension of this name, whose coordinates are in the group or in one above."""
        path = posixpath.join(group, name)
        if path in self._dimensions:
            return self._dimensions[path]
        coordinate = self.find_variable(path) if name else None
        if coordinate is not None and coordinate.ndim > 0:
            dimension = coordinate.as_dimension(name, axis_letter(name, coordinate))
        elif group:
            dimension = self._find_dimension(posixpath.dirname(group), name)
        else:
            dimension = bare_dimension(name, letter_by_name(name))
        self._dimensions[path] = dimension
        return dimension


def sibling_path(path: str, name: str) -> str:
    """Give the path of `name` in the group that holds `path`."""
    return posixpath.join(posixpath.dirname(path), name)


def _cell_size(dimension: Dimension) -> float | None:
    coordinates = dimension.coordinates
    if coordinates is None or coordinates.cells < 2:
        return DEFAULT_CELL_SIZE
    return measure_cell_size(coordinates.values)
