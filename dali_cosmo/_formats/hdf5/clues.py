"""Finds clues to a dataset's axes for `inspect --spec`: from The Well, openPMD or its scales."""

import contextlib
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from dali_cosmo._formats.cf.clues import (
    DEFAULT_CELL_SIZE,
    clues_of_coordinate,
    clues_of_variable,
    measure_cell_size,
    round_cell_size,
)
from dali_cosmo._formats.cf.variables import axis_letter
from dali_cosmo._formats.declaration import UNKNOWN, Clues, Dimension
from dali_cosmo._formats.hdf5.attributes import Hdf5Attributes
from dali_cosmo._formats.hdf5.the_well import FIELD_GROUPS, read_well_file, read_words
from dali_cosmo._formats.hdf5.variables import (
    NO_COORDINATES,
    OPENPMD_CELL_CENTRE,
    Hdf5Variable,
    resolve_beside,
)
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable


class ClueFinder:
    """Finds the clues of the datasets in one open file. What cannot be read gives none."""

    def __init__(self, file: h5py.File, datasets: Mapping[str, h5py.Dataset]) -> None:
        """`datasets` are all that the file has, by path."""
        self._well_clues: dict[str, Clues] = {}
        if FIELD_GROUPS[0] in file:
            with contextlib.suppress(Unreadable, *LIBRARY_ERRORS):
                self._well_clues = _read_well_clues(file)
        self._is_openpmd = "openPMD" in file.attrs
        self._grid_paths = set()  # of the datasets that only describe the grid of others
        for path, dataset in datasets.items():
            with contextlib.suppress(*LIBRARY_ERRORS):
                for name in Hdf5Attributes(dataset.id).grid_variables():
                    self._grid_paths.add(resolve_beside(path, name))

    def find_clues(self, path: str, dataset: h5py.Dataset) -> Clues:
        """Give the clues of the first convention that covers the dataset."""
        if path in self._well_clues:
            return self._well_clues[path]
        try:
            if "axisLabels" in dataset.attrs:
                return _read_openpmd_clues(dataset, dataset)
            if self._is_openpmd and "axisLabels" in dataset.parent.attrs:
                return _read_openpmd_clues(dataset.parent, dataset)
            clues = _read_scale_clues(path, dataset)
        except LIBRARY_ERRORS:
            return Clues()
        if path in self._grid_paths:
            return clues._replace(is_coordinate=True)
        return clues


def _read_well_clues(file: h5py.File) -> dict[str, Clues]:
    """Give the clues of all the datasets in a file of The Well, by path."""
    origin = "The Well's attributes"
    well = read_well_file(file)
    dimensions = file["dimensions"]
    names = read_words(dimensions, "spatial_dims")
    common = Clues(
        origin,
        is_cartesian=_is_cartesian(_read_text(file, "grid_type"), names),
        cell_sizes=tuple(_cell_size(dimensions.get(name)) for name in names),
        periodic="".join(sorted(well.periodic)),
        has_components=True,
    )
    clues = {quantity.path: common._replace(axes=quantity.axes) for quantity in well.quantities}
    if "time" in dimensions:
        time_axes = "t" if dimensions["time"].ndim == 1 else "nt"
        clues["dimensions/time"] = Clues(origin, time_axes)
    return clues


def _read_openpmd_clues(record: Any, dataset: h5py.Dataset) -> Clues:
    """`record` has openPMD's attributes: it is the dataset, or for a component its group."""
    labels = read_words(record, "axisLabels")
    spacings = np.resize(record.attrs.get("gridSpacing", DEFAULT_CELL_SIZE), len(labels))
    cell_sizes = [round_cell_size(spacing) for spacing in spacings]
    if _read_text(record, "dataOrder") == "F":  # Fortran lists the fastest axis first
        labels.reverse()
        cell_sizes.reverse()
    if len(labels) != dataset.ndim:
        return Clues()
    is_cartesian = _is_cartesian(_read_text(record, "geometry"), labels)
    position_in_cell = np.ravel(dataset.attrs.get("position", OPENPMD_CELL_CENTRE)).tolist()
    return Clues(
        origin=f"openPMD's axisLabels ({', '.join(labels)})",
        axes="".join(labels) if is_cartesian else UNKNOWN * len(labels),
        is_cartesian=is_cartesian,
        cell_sizes=tuple(cell_sizes),
        is_staggered=len(set(position_in_cell)) > 1,
    )


def _read_scale_clues(path: str, dataset: h5py.Dataset) -> Clues:
    """Give the clues from dimension scales and labels, as netCDF-4 has them."""
    if _read_text(dataset, "CLASS") == "DIMENSION_SCALE":
        letter = ""
        if dataset.ndim == 1:
            letter = axis_letter(_base_name(path), Hdf5Variable(dataset.id))
        return clues_of_coordinate(letter, is_empty=_lacks_coordinates(dataset))
    if "DIMENSION_LIST" not in dataset.attrs and "DIMENSION_LABELS" not in dataset.attrs:
        return Clues()

    dimensions = []
    cell_sizes = []
    for axis in dataset.dims:
        scale = axis[0] if len(axis) else None
        dimension = _read_dimension(axis.label, scale)
        dimensions.append(dimension)
        cell_sizes.append(_cell_size(scale) if dimension.letter in "xyz" else None)
    return clues_of_variable(dimensions, cell_sizes, Hdf5Attributes(dataset.id))


def _read_dimension(label: str, scale: h5py.Dataset | None) -> Dimension:
    """Make the dimension of an axis, which may have a label and may have a scale."""
    if scale is None:
        return Dimension(label, axis_letter(_base_name(label), None))
    name = label or _base_name(scale.name)
    coordinate = Hdf5Variable(scale.id)
    words = coordinate.as_dimension("", UNKNOWN).names
    return Dimension(name, axis_letter(_base_name(name), coordinate), names=words)


def _cell_size(coordinates: h5py.Dataset | None) -> float | None:
    if coordinates is None or _lacks_coordinates(coordinates):
        return DEFAULT_CELL_SIZE
    if coordinates.ndim != 1 or len(coordinates) < 2:
        return DEFAULT_CELL_SIZE
    return measure_cell_size(coordinates[()])


def _is_cartesian(geometry: str, axis_names: list[str]) -> bool:
    return geometry in ("cartesian", "") and set(axis_names) <= {"x", "y", "z"}


def _lacks_coordinates(scale: h5py.Dataset) -> bool:
    """Whether a scale is only netCDF's stand-in for a dimension without coordinates."""
    return _read_text(scale, "NAME").startswith(NO_COORDINATES)


def _base_name(path: str) -> str:
    return path.rpartition("/")[2]


def _read_text(owner: Any, name: str) -> str:
    if name not in owner.attrs:
        return ""
    return "".join(read_words(owner, name))
