"""Collects the coordinates of a field's or a label's dataset, under the spec's letters for axes.

The result is a dict whose keys begin with an axis's letter:

    "n", "t", "x", "y", "z"   the coordinate along that axis; for a snapshot, "t" is its one time
    "n seed"                  a further coordinate that tells rows apart, here one called seed
    "c level"                 a single level that the whole dataset lies at, here one called level

The coordinates along the channels are left out, since `declarations.py` compares those.
"""

import itertools
from collections.abc import Iterator, Sequence

from dali_cosmo._catalog.checks.coordinates import (
    AxisCoordinate,
    CoordinatePart,
    describe_cell,
    find_first_difference,
    make_mismatch_error,
)
from dali_cosmo._catalog.scan.groups import Group, LabelPart
from dali_cosmo._formats.declaration import Declaration, Dimension
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.keys import LabelKeys
from dali_cosmo._storage.stores.path import StorePath

CoordinatesByAxis = dict[str, AxisCoordinate]

_NO_DECLARATION = Declaration()
_UNDECLARED_DIMENSION = Dimension()


def has_values(coordinate: AxisCoordinate) -> bool:
    """Whether any file gives numbers or names for it."""
    return any(part.dimension.coordinates or part.dimension.names for part in coordinate)


def collect_array_coordinates(
    key: str, array: StoredArray, axes: str, unchecked_axes: str
) -> CoordinatesByAxis:
    """Collect the coordinates of one of a field's datasets, which may be joined from sources.

    The sources' coordinates follow each other along the axis of the join. On all other axes they
    must be the same, unless the axis is in `unchecked_axes`. `key` names the field in that error.
    """
    if len(array.shape) < len(axes):  # a snapshot, which gets its t only from a join
        axes = axes.replace("t", "")
    if array.concatenation_axis is None or axes[array.concatenation_axis] == "c":
        return _collect_declared(array.declaration, axes, array.shape, array.path, array.name)

    joined_axis = axes[array.concatenation_axis]
    by_source = [
        collect_array_coordinates(key, source, axes, unchecked_axes) for source in array.sources
    ]
    coordinates: CoordinatesByAxis = {}
    for axis, coordinate in by_source[0].items():
        if axis[0] == joined_axis:
            continue
        if joined_axis != "n":  # rows are separate samples, which need not agree
            candidates = [source[axis] for source in by_source if axis in source]
            coordinate = next(filter(has_values, candidates), coordinate)
            if axis[0] not in unchecked_axes:
                _require_same_coordinate(key, axis, coordinate, candidates)
        coordinates[axis] = coordinate

    if any(earlier is later for earlier, later in itertools.pairwise(array.sources)):
        # A file's one value stands for each of its frames, so it gives no times.
        coordinates[joined_axis] = []
    else:
        coordinates[joined_axis] = _concatenate(by_source, joined_axis)
    return coordinates


def collect_label_coordinates(
    name: str, label: LabelKeys, group: Group
) -> Iterator[CoordinatesByAxis]:
    """Yield the coordinates on n and t of each of a label's datasets that declares something.

    Rows that samples share, or that are looked up, do not pair with the fields' rows one to one.
    Those get no coordinate on n.
    """
    has_row_per_sample = label.row is None and label.repeat == 1
    is_looked_up_by_segment = label.row is not None and bool(group.segments)
    segments: Sequence[Group] = [group]
    if label.has_time and group.segments:
        segments = group.segments

    parts_by_segment = [segment.labels[name] for segment in segments]
    for parts in zip(*parts_by_segment, strict=False):  # one dataset's part in each segment
        if not parts[0].table.declaration:
            continue
        # A side file may hold the frames of several segments, and then counts once.
        runs = itertools.groupby(parts, key=lambda part: (part.path, part.name))
        by_file = [_collect_from_label_part(next(run)) for _, run in runs]
        coordinates: CoordinatesByAxis = {}
        if "t" in (parts[0].axes or "") and not is_looked_up_by_segment:
            coordinates["t"] = _concatenate(by_file, "t")
        if has_row_per_sample:
            for axis, coordinate in by_file[0].items():
                if axis[0] == "n":
                    coordinates[axis] = coordinate
        yield coordinates


def _collect_declared(
    declared: Declaration | None, axes: str, shape: Sequence[int], path: StorePath, dataset: str
) -> CoordinatesByAxis:
    """Collect the coordinates of a dataset in one file."""
    declared = declared or _NO_DECLARATION
    if len(shape) < len(axes):  # a snapshot, which gets its t only from a join
        axes = axes.replace("t", "")
    coordinates: CoordinatesByAxis = {}
    dimensions = declared.dimensions[: len(axes)]
    for axis, cells, dimension in itertools.zip_longest(axes, shape, dimensions):
        if axis not in (None, "c"):
            dimension = dimension or _UNDECLARED_DIMENSION
            coordinates[axis] = [CoordinatePart(dimension, cells, path, dataset)]
    for level in declared.levels:
        coordinates[f"c {level.name}"] = [CoordinatePart(level, 1, path, dataset)]
    if "n" in coordinates:
        [rows] = coordinates["n"]
        for auxiliary in rows.dimension.auxiliaries:
            coordinates[f"n {auxiliary.name}"] = [rows._replace(dimension=auxiliary)]
    if "t" not in axes:
        instant = declared.instant or _UNDECLARED_DIMENSION
        coordinates["t"] = [CoordinatePart(instant, 1, path, dataset)]
    return coordinates


def _collect_from_label_part(part: LabelPart) -> CoordinatesByAxis:
    shape = part.values.shape
    axes = part.axes
    if axes is None:  # rows come first, and all else is columns
        axes = "".join("n" if axis == 0 else "c" for axis in range(len(shape)))
    declared = part.table.declaration
    if declared and len(declared.dimensions) != len(axes):  # `columns` has taken an axis away
        dimensions = tuple(_find_dimension_by_length(declared, cells) for cells in shape)
        declared = declared._replace(dimensions=dimensions)
    return _collect_declared(declared, axes, shape, part.path, part.name)


def _find_dimension_by_length(declared: Declaration, cells: int) -> Dimension:
    """Find the dimension whose coordinates have this length, if there is just one."""
    matches = []
    for dimension in declared.dimensions:
        if dimension.coordinates and dimension.coordinates.cells == cells:
            matches.append(dimension)
    if len(matches) == 1:
        return matches[0]
    return _UNDECLARED_DIMENSION


def _concatenate(by_file: Sequence[CoordinatesByAxis], axis: str) -> AxisCoordinate:
    """Put the files' coordinates on one axis end to end."""
    parts: list[CoordinatePart] = []
    for coordinates in by_file:
        parts += coordinates[axis]
    return parts


def _require_same_coordinate(
    key: str, axis: str, expected: AxisCoordinate, others: Sequence[AxisCoordinate]
) -> None:
    for other in others:
        cell = find_first_difference(expected, other)
        if cell is not None:
            raise make_mismatch_error(
                key, axis, cell, describe_cell(other, cell), describe_cell(expected, cell)
            )
