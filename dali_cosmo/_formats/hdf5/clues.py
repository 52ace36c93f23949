"""What a file declares about its datasets' axes: The Well, openPMD, netCDF and dimension scales."""

import contextlib
import posixpath
from typing import Any

import h5py
import numpy as np

from dali_cosmo._formats.cf.coordinates import NAMING_OTHERS, cell_size, clues_of, rounded
from dali_cosmo._formats.declaration import UNKNOWN, Clues, Dimension
from dali_cosmo._formats.hdf5 import the_well
from dali_cosmo._formats.hdf5.attributes import Attributes
from dali_cosmo._formats.hdf5.dimensions import NO_VARIABLE, letter_of, words_of
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable


class ClueFinder:
    """Looks up the datasets of one open file."""

    def __init__(self, file: h5py.File) -> None:
        self._known: dict[str, Clues] = {}
        if the_well.FIELD_GROUPS[0] in file:
            with contextlib.suppress(Unreadable, *LIBRARY_ERRORS):
                self._known = _of_the_well(file)
        self._is_openpmd = "openPMD" in file.attrs
        self._describing: set[str] = set()

    def note(self, path: str, dataset: h5py.Dataset) -> None:
        """Learn which others only describe this dataset's grid. Do so for all, before `of`."""
        with contextlib.suppress(*LIBRARY_ERRORS):
            own = Attributes(dataset.id)
            for name in " ".join(map(own.text, NAMING_OTHERS)).split():
                self._describing.add(posixpath.normpath(posixpath.join(f"/{path}", "..", name))[1:])

    def of(self, path: str, dataset: h5py.Dataset) -> Clues:
        if path in self._known:
            return self._known[path]
        with contextlib.suppress(*LIBRARY_ERRORS):  # what cannot be read declares nothing
            for record in (dataset, dataset.parent) if self._is_openpmd else (dataset,):
                if "axisLabels" in record.attrs:
                    return _of_openpmd(record, dataset)
            clues = _of_dimensions(path, dataset)
            return clues._replace(is_coordinate=True) if path in self._describing else clues
        return Clues()


def _of_the_well(file: h5py.File) -> dict[str, Clues]:
    well, origin = the_well.well_file(file), "The Well's attributes"
    names = the_well.words(file["dimensions"], "spatial_dims")
    is_cartesian = _text(file, "grid_type") in ("cartesian", "") and set(names) <= set("xyz")
    periodic = "".join(sorted(well.periodic))
    sizes = tuple(_cell_size(file["dimensions"].get(name)) for name in names)
    known = {
        each.path: Clues(origin, each.axes, is_cartesian, sizes, periodic, has_components=True)
        for each in well.quantities
    }
    if "dimensions/time" in file:
        known["dimensions/time"] = Clues(origin, "nt"[-file["dimensions/time"].ndim :])
    return known


def _of_openpmd(record: Any, dataset: h5py.Dataset) -> Clues:
    labels = the_well.words(record, "axisLabels")
    sizes = list(map(rounded, np.resize(record.attrs.get("gridSpacing", 1), len(labels))))
    if _text(record, "dataOrder") == "F":  # Fortran lists the fastest axis first
        labels, sizes = labels[::-1], sizes[::-1]
    if len(labels) != dataset.ndim:
        return Clues()
    is_cartesian = _text(record, "geometry") in ("cartesian", "") and set(labels) <= set("xyz")
    position = np.ravel(dataset.attrs.get("position", 0.5))
    return Clues(
        f"openPMD's axisLabels ({', '.join(labels)})",
        "".join(labels) if is_cartesian else UNKNOWN * len(labels),
        is_cartesian,
        tuple(sizes),
        is_staggered=len(set(position.tolist())) > 1,
    )


def _of_dimensions(path: str, dataset: h5py.Dataset) -> Clues:
    if _text(dataset, "CLASS") == "DIMENSION_SCALE":
        letter = _letter(path, dataset) if dataset.ndim == 1 else ""
        is_empty = _text(dataset, "NAME").startswith(NO_VARIABLE)
        return Clues(
            "the dimension's name", letter, is_coordinate=True, is_empty_dimension=is_empty
        )
    if not {"DIMENSION_LIST", "DIMENSION_LABELS"} & dataset.attrs.keys():
        return Clues()
    dimensions, sizes = [], []
    for dimension in dataset.dims:
        scale = dimension[0] if len(dimension) else None
        name = dimension.label or ("" if scale is None else scale.name.rpartition("/")[2])
        letter, words = _letter(name, scale), () if scale is None else words_of(scale.id)
        dimensions.append(Dimension(name, letter, words=words))
        sizes.append(_cell_size(scale) if letter in "xyz" else None)
    return clues_of(dimensions, sizes, Attributes(dataset.id))


def _cell_size(coordinates: h5py.Dataset | None) -> float | None:
    """1 if there are no coordinates to tell."""
    if coordinates is None or _text(coordinates, "NAME").startswith(NO_VARIABLE):
        return 1
    if coordinates.ndim != 1 or len(coordinates) < 2:
        return 1
    return cell_size(coordinates[()])


def _letter(name: str, scale: h5py.Dataset | None) -> str:
    return letter_of(name.rpartition("/")[2], None if scale is None else scale.id)


def _text(holder: Any, name: str) -> str:
    return "".join(the_well.words(holder, name)) if name in holder.attrs else ""
