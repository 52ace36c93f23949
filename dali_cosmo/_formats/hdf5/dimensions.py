"""What a dataset declares that must hold for every sample: its units and its dimensions.

This runs for each dataset of a first start, so it asks HDF5 as little as it can.
"""

from typing import Any

import h5py
import numpy as np

from dali_cosmo._formats.declaration import (
    GAP_FROM,
    UNKNOWN,
    Declaration,
    Dimension,
    Period,
    gaps_in,
    is_time,
    letter_by_name,
)
from dali_cosmo._formats.hdf5.attributes import Attributes
from dali_cosmo._storage.failures import LIBRARY_ERRORS, is_passing

NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable"
_NUMBER_TYPES = h5py.h5t.TypeIntegerID, h5py.h5t.TypeFloatID
_MOST_WORDS = 1024


def letter_of(name: str, scale: h5py.h5d.DatasetID | None) -> str:
    if (letter := letter_by_name(name)) != UNKNOWN or scale is None:
        return letter
    # The CF conventions. Their Z is left out: models take levels as channels.
    if (axis := (own := Attributes(scale)).text(b"axis")) in ("X", "Y", "T"):
        return axis.lower()
    return "t" if is_time(own.text(b"units")) else UNKNOWN


class Dimensions:
    """Looks up the datasets of one open file. Each coordinate is read once."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._scales: dict[object, Dimension] = {}  # by file and address
        self._links: dict[str, dict[int, bytes]] = {}  # for each group: its members by address

    def declared(
        self, path: str, stored: h5py.h5d.DatasetID, attributes: Attributes
    ) -> Declaration | None:
        if not attributes.names:
            return None
        measured = (
            attributes if b"units" in attributes.names else _bounded(path, stored, attributes)
        )
        units = measured.text(b"units").strip()
        calendar = measured.text(b"calendar") if is_time(units) else ""
        dimensions = self._of(path, stored, attributes)
        if is_time(units) and stored.rank == 1:  # it is a time coordinate itself
            own = self._scales.get(_place_of(stored)) or _of_scale("", "t", stored)
            dimensions = (own,)
        return Declaration(units, calendar, dimensions) if units or dimensions else None

    def _of(self, path: str, stored: h5py.h5d.DatasetID, own: Attributes) -> tuple[Dimension, ...]:
        if own.names.isdisjoint((b"DIMENSION_LIST", b"DIMENSION_LABELS", b"position")):
            return ()
        found = [Dimension()] * stored.rank
        for axis, scales in enumerate(own.values(b"DIMENSION_LIST")[: len(found)]):
            if scale := _first_of(scales, stored):
                found[axis] = self._scale(path, scale)
        for axis, label in zip(range(len(found)), self._labels(path, own), strict=False):
            if name := label.decode(errors="replace") if type(label) is bytes else str(label or ""):
                letter = letter_by_name(name).replace(UNKNOWN, found[axis].letter)
                found[axis] = found[axis]._replace(name=name, letter=letter)
        return tuple(found) if any(each.name for each in found) else ()

    def _labels(self, path: str, own: Attributes) -> list[Any]:
        if b"position" not in own.names or not h5py.h5a.exists(self._file.id, b"openPMD"):
            return list(own.values(b"DIMENSION_LABELS").tolist())
        record = own if b"axisLabels" in own.names else Attributes(self._file[path].parent.id)
        labels = record.values(b"axisLabels").tolist()
        return list(labels[::-1] if record.text(b"dataOrder") == "F" else labels)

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


def _of_scale(name: str, letter: str, scale: h5py.h5d.DatasetID) -> Dimension:
    has_values = letter != "n" and scale.get_storage_size()
    count, *others = (has_values and scale.get_space().get_simple_extent_dims()) or [0]
    if others or not count:
        return Dimension(name, letter)
    if (kind := type(scale.get_type())) is h5py.h5t.TypeStringID and count <= _MOST_WORDS:
        return Dimension(
            name, letter, words=", ".join(h5py.Dataset(scale).asstr("utf-8", "replace"))
        )
    if kind not in _NUMBER_TYPES or (count < 2 and letter != "t"):
        return Dimension(name, letter)
    scale.read(h5py.h5s.ALL, h5py.h5s.ALL, values := np.empty(count), h5py.h5t.NATIVE_DOUBLE)
    if h5py.h5a.exists(scale, b"scale_factor"):
        factors = Attributes(scale).values(b"scale_factor")
        values *= factors[0] if factors.size and factors.dtype.kind in "if" else 1
    steps = values[1:] - values[:-1] if count > 1 else np.zeros(1)
    steps.sort()  # any NaN goes last
    step = float(steps[(len(steps) - 1) // 2])  # unlike the mean, right for 350, 355, 0, 5
    found = Dimension(name, letter, (step > 0) - (step < 0))
    if letter == "t" and is_time(units := (own := Attributes(scale)).text(b"units")):
        is_even = steps[0] * steps[-1] >= 0 and max(-steps[0], steps[-1]) <= GAP_FROM * abs(step)
        gaps = () if is_even else tuple(gaps_in(np.diff(values) * found.sense).tolist())
        ends = float(values[0]), float(values[-1])
        period = Period(units.strip(), own.text(b"calendar"), *ends, step)
        return found._replace(gaps=gaps, period=None if b"add_offset" in own.names else period)
    if letter == "x" and step and -0.5 < count - 360 / abs(step) < 1.5:  # an end may repeat
        is_angle = name.lower().startswith("lon") or "degree" in Attributes(scale).text(b"units")
        return found._replace(seam=float(values[0] % 360)) if is_angle else found
    return found


def _first_of(scales: Any, stored: h5py.h5d.DatasetID) -> h5py.h5d.DatasetID | None:
    """Of an axis's references. None if it has none, or the dataset was copied without them."""
    if not isinstance(scales, np.ndarray) or not len(scales):
        return None
    try:
        found = h5py.h5r.dereference(scales[0], stored)
    except LIBRARY_ERRORS as error:
        if is_passing(error):
            raise
        return None
    return found if isinstance(found, h5py.h5d.DatasetID) else None
