"""What xarray's conventions declare of a Zarr array: its packing, units and dimensions."""

import base64
import contextlib
import posixpath
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.cf import coordinates
from dali_cosmo._formats.cf import packing as conventions
from dali_cosmo._formats.declaration import (
    UNKNOWN,
    Clues,
    Declaration,
    Dimension,
    is_time,
    letter_by_name,
)
from dali_cosmo._formats.packing import Packing, Unpacking
from dali_cosmo._formats.zarr.decoding import decoded

_NAMES = "_ARRAY_DIMENSIONS"
_RANGES = ("valid_range", "valid_min", "valid_max")


class Attributes:
    """Those of an array, with `_FillValue` as xarray takes it in each version."""

    def __init__(self, array: Any) -> None:
        self._values = values = array.attrs.asdict()
        names = getattr(array.metadata, "dimension_names", None) or values.get(_NAMES) or ()
        is_list = isinstance(names, list | tuple) and len(names) == array.ndim
        self.dimensions = [str(name or "") for name in names] if is_list else []
        is_first_version = array.metadata.zarr_format == 2
        if is_first_version and _NAMES in values and _means_missing(array.fill_value, values):
            values = self._values = values | {"_FillValue": array.fill_value}
        elif isinstance(fill := values.get("_FillValue"), str):
            with contextlib.suppress(ValueError, struct.error):
                self._values = values | {"_FillValue": struct.unpack("<d", base64.b64decode(fill))}
        if np.dtype(array.dtype).kind == "f" and not _is_packed(values):
            # xarray leaves a range of packed integers on what it has unpacked, and ignores it.
            kinds = {key: self.values(key.encode()).dtype.kind for key in _RANGES}
            self._values = {k: v for k, v in self._values.items() if kinds.get(k) != "i"}
        self.names = {name.encode(errors="replace") for name in self._values}

    def values(self, name: bytes) -> Array:
        try:
            values = np.ravel(self._values.get(name.decode(), ()))
        except ValueError:  # lists of unequal lengths
            return np.array([None])
        return values

    def text(self, name: bytes) -> str:
        return "".join(map(str, self.values(name).tolist()))


def _means_missing(fill: Any, attributes: Mapping[str, Any]) -> bool:
    """xarray keeps `_FillValue` as Zarr 2's fill value. But 0 is what other writers leave there."""
    return fill is not None and (_is_packed(attributes) or bool(np.any(fill)))


def _is_packed(attributes: Mapping[str, Any]) -> bool:
    return "scale_factor" in attributes or "add_offset" in attributes


def packing_of(name: str, array: Any, unpacking: Unpacking) -> Packing | None:
    if not unpacking.is_on:
        return None
    own, dtype = Attributes(array), np.dtype(array.dtype)
    return conventions.packing_of(lambda: name, dtype, own, unpacking, bool(own.dimensions))


class Dimensions:
    """Looks up the arrays of one store. Each coordinate is read once."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        """`find` gives the array at a path, or None."""
        self._find = find
        self._known: dict[str, Dimension] = {}

    def declared(self, path: str, array: Any) -> Declaration | None:
        own = measured = Attributes(array)
        if b"units" not in own.names and own.dimensions and array.shape[1:] == (2,):
            scale = self._find(posixpath.join(posixpath.dirname(path), own.dimensions[0]))
            if scale is not None and Attributes(scale).text(b"bounds") == posixpath.basename(path):
                measured = Attributes(scale)
        units = measured.text(b"units").strip()
        calendar = measured.text(b"calendar") if is_time(units) else ""
        dimensions = tuple(self._of(path, name) for name in own.dimensions)
        is_bare = array.ndim == 1 and all(map(coordinates.says_nothing, dimensions))
        if is_bare and coordinates.is_time_series(path, units):
            dimensions = (_from_coordinates("", "t", array),)
        auxiliaries = list(self._auxiliaries(path, own))
        return coordinates.declaration_of(units, calendar, dimensions, auxiliaries)

    def _auxiliaries(self, beside: str, own: Attributes) -> Iterator[coordinates.Auxiliary]:
        """Those that CF's `coordinates` names, each with the dimension that it lies along."""
        for name in own.text(b"coordinates").split():
            path = posixpath.join(posixpath.dirname(beside), name)
            if ".." in name or (found := self._find(path)) is None:
                continue
            if path not in self._known:
                self._known[path] = _from_coordinates(name, letter_by_name(name), found)
            if not found.ndim:
                yield None, self._known[path]
            elif along := Attributes(found).dimensions:
                yield along[0], self._known[path]

    def clues(self, path: str, array: Any) -> Clues:
        own = Attributes(array)
        if not any(own.dimensions):
            return Clues()
        dimensions = [self._of(path, name) for name in own.dimensions]
        if own.dimensions == [posixpath.basename(path)]:
            return Clues("the dimension's name", dimensions[0].letter, is_coordinate=True)
        return coordinates.clues_of(dimensions, list(map(_cell_size, dimensions)), own)

    def _of(self, beside: str, name: str) -> Dimension:
        """Its coordinates are in the same group, or one above."""
        folder = posixpath.dirname(beside)
        if (path := posixpath.join(folder, name)) not in self._known:
            letter = letter_by_name(name)
            scale = self._find(path) if name else None
            if scale is not None and scale.ndim:
                if letter == UNKNOWN:
                    letter = coordinates.letter_by_attributes(Attributes(scale))
                self._known[path] = _from_coordinates(name, letter, scale)
            elif folder:
                self._known[path] = self._of(folder, name)
            else:
                self._known[path] = coordinates.bare_dimension(name, letter)
        return self._known[path]


def _from_coordinates(name: str, letter: str, scale: Any) -> Dimension:
    dtype = np.dtype(scale.dtype)
    if dtype.kind in "OSTU":
        is_words = scale.ndim == 1 or (scale.ndim == 2 and dtype == "S1")
        is_coordinate = is_words and scale.shape[0] <= coordinates.MOST_WORDS
    else:
        is_coordinate = dtype.kind in "iufmM" and scale.ndim < 2
    if not is_coordinate or not scale.size:
        return coordinates.bare_dimension(name, letter)
    return coordinates.dimension_of(name, letter, np.atleast_1d(decoded(scale)), Attributes(scale))


def _cell_size(dimension: Dimension) -> float | None:
    """1 if there are no coordinates to tell."""
    own = dimension.coordinates
    return coordinates.cell_size(own.values) if own and own.cells > 1 else 1
