"""Checks that all that is put into one sample has the same coordinates on the axes that it shares.

That covers a sample's fields and labels, and the files of a join. It catches, say, a target from
another day than its input. Only `align: position` in the spec lifts the rule.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._catalog.checks.coordinates import (
    AxisCoordinate,
    are_identical,
    count_cells,
    describe_cell,
    find_first_difference,
    make_mismatch_error,
    measure_offsets,
)
from dali_cosmo._catalog.checks.dataset_coordinates import (
    collect_array_coordinates,
    collect_label_coordinates,
    has_values,
)
from dali_cosmo._catalog.scan.groups import Group
from dali_cosmo._formats.declaration import is_date_units
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import SPACE, select_cells

_SAME_PLACE_WITHIN = 0.6  # cells; the faces of a staggered grid lie half a cell from its centres
_ALL_AXES = "ntc" + SPACE


class SampleDataset(NamedTuple):
    """One of the datasets that make up a group's samples, with its coordinates."""

    key: str  # of its field or label in the spec, such as "fields.density"
    number: int  # among the datasets of that field or label
    coordinates: Mapping[str, AxisCoordinate]  # by axis; `dataset_coordinates.py` has the keys
    resolution: int  # its cells for each cell of the base grid
    is_compared: bool  # False under `align: position`


class _FieldEntry(NamedTuple):
    """What the spec says of one of a field's datasets. It is the same for all groups."""

    field: str
    number: int
    axes: str
    resolution: int
    is_compared: bool
    unchecked_axes: str  # on which the files of a join may differ


def iterate_aligned_datasets(
    schema: Schema, groups: Sequence[Group]
) -> Iterator[list[SampleDataset]]:
    """Yield each group's datasets with their coordinates. Raise a `DataError` if those differ."""
    for group, datasets in zip(groups, iterate_sample_datasets(schema, groups), strict=True):
        if len(datasets) > 1:
            compared = [dataset for dataset in datasets if dataset.is_compared]
            _require_agreement(schema, group, compared)
        yield datasets


def iterate_sample_datasets(
    schema: Schema, groups: Sequence[Group]
) -> Iterator[list[SampleDataset]]:
    """Yield each group's datasets with their coordinates: the fields', and then the labels'."""
    field_entries = _list_field_entries(schema)
    is_label_compared = {}
    for name, label in schema.labels.items():
        is_label_compared[name] = all(entry.align is None for entry in label.entries)

    for group in groups:
        datasets = [_make_field_dataset(entry, group) for entry in field_entries]
        for name, label in schema.labels.items():
            key = f"labels.{name}"
            is_compared = is_label_compared[name]
            for number, coordinates in enumerate(collect_label_coordinates(name, label, group)):
                dataset = SampleDataset(
                    key, number, coordinates, resolution=1, is_compared=is_compared
                )
                datasets.append(dataset)
        yield datasets


def _list_field_entries(schema: Schema) -> list[_FieldEntry]:
    # Where segments may be missing from a join in space, snapshots need not have the same ones.
    incomplete_axes = ""
    if schema.gaps == "ignore":
        incomplete_axes = "".join(schema.join.keys() - {"t"})
    entries = []
    for name, field in schema.fields.items():
        for number, entry in enumerate(field.entries):
            field_entry = _FieldEntry(
                field=name,
                number=number,
                axes=entry.axes or "",
                resolution=field.resolution,
                is_compared=not entry.align,
                unchecked_axes=_ALL_AXES if entry.align else incomplete_axes,
            )
            entries.append(field_entry)
    return entries


def _make_field_dataset(entry: _FieldEntry, group: Group) -> SampleDataset:
    key = f"fields.{entry.field}"
    array = group.fields[entry.field][entry.number]
    collected = collect_array_coordinates(key, array, entry.axes, entry.unchecked_axes)
    # A single level, or the time of a dataset without t, need only agree among a join's files.
    shared_axes = entry.axes.replace("c", "")
    coordinates = {axis: collected[axis] for axis in collected if axis[0] in shared_axes}
    return SampleDataset(key, entry.number, coordinates, entry.resolution, entry.is_compared)


def _require_agreement(schema: Schema, group: Group, datasets: Sequence[SampleDataset]) -> None:
    """Compare each coordinate with the first one that means the same."""
    first_by_meaning: dict[object, SampleDataset] = {}
    for dataset in datasets:
        for axis, coordinate in dataset.coordinates.items():
            if not has_values(coordinate):
                continue
            first = first_by_meaning.setdefault(_classify(axis, coordinate), dataset)
            has_same_cell_size = axis not in SPACE or first.resolution == dataset.resolution
            if not (has_same_cell_size and are_identical(first.coordinates[axis], coordinate)):
                _require_same_places(schema, group, axis, first, dataset)


def _classify(axis: str, coordinate: AxisCoordinate) -> object:
    """Give a key that is equal for the coordinates that should be compared with each other."""
    dimension = coordinate[0].dimension
    if axis in SPACE and _is_one_cell(coordinate):
        # Such a dataset may be repeated along the others' axis, so it is not compared with those.
        if axis == "z":  # and two surface fields may lie at different heights
            return axis, dimension.name, coordinate[0].dataset
        return axis, dimension.name
    if axis == "n":
        # Rows may be numbered by unlike things, such as times in one file and runs in another.
        has_dates = dimension.coordinates and is_date_units(dimension.coordinates.units)
        if has_dates or dimension.letter == "t":
            return axis, "t"
        return axis, dimension.name.lower()
    return axis


def _is_one_cell(coordinate: AxisCoordinate) -> bool:
    return len(coordinate) == 1 and coordinate[0].cells == 1


def _require_same_places(
    schema: Schema, group: Group, axis: str, first: SampleDataset, other: SampleDataset
) -> None:
    """Compare two datasets' coordinates on an axis, at the cells that samples can hold."""
    expected = first.coordinates[axis]
    actual = other.coordinates[axis]
    resolutions = (1, 1)
    if axis in SPACE:
        resolutions = (first.resolution, other.resolution)

    length = count_cells(expected) // resolutions[0]
    length = min(length, schema.periods.get(axis, length))
    region = select_cells(group.region_on(axis, schema), length)
    region_slice = slice(region.start, region.stop, region.step)

    cell = None
    if axis not in SPACE or _is_one_cell(expected):
        cell = find_first_difference(expected, actual, region_slice)
    else:
        offsets = measure_offsets(expected, actual, resolutions)
        if offsets is not None:
            is_elsewhere = abs(offsets[region_slice]) > _SAME_PLACE_WITHIN
            if is_elsewhere.any():
                cell = region[int(np.argmax(is_elsewhere))]
    if cell is not None:
        raise make_mismatch_error(
            other.key,
            axis,
            cell,
            actual=describe_cell(actual, cell * resolutions[1]),
            expected=describe_cell(expected, cell * resolutions[0]),
        )
