"""Compares what the files declare, so that no sample arrives unlike the others.

A declaration is a dataset's units, and the names and coordinates of its dimensions. It shows if one
file's samples would arrive transposed, reversed, shifted in longitude, in other units, or with
other channels. This compares file with file; `alignment.py` compares the datasets of one sample.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dali_cosmo._catalog.checks.coordinates import CoordinatePart, find_first_difference
from dali_cosmo._catalog.scan.groups import Group, LabelPart
from dali_cosmo._errors import DataError
from dali_cosmo._formats.cf import units as cf_units
from dali_cosmo._formats.cf.coordinates import is_level
from dali_cosmo._formats.declaration import UNKNOWN, Declaration, Dimension
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import SPACE
from dali_cosmo._storage.stores.path import StorePath

_DIRECTION_WORDS = {1: "rises", -1: "falls"}
_UNNAMED = re.compile(r".*dim_?[0-9]+")  # xarray and netCDF number each dataset's own from 0
_CIRCLE = 360  # degrees
_MOST_START_DIFFERENCE = 0.99  # cells; staggered or finer grids may begin less than a cell apart
_MOST_CHANNELS_SHOWN = 40


class _DeclaredDataset(NamedTuple):
    """A stored dataset with its declaration."""

    path: StorePath
    name: str
    axes: str  # as the spec names them; empty if they are not this dataset's own
    shape: Sequence[int]
    declared: Declaration

    def dimensions_on(self, letters: str) -> dict[str, Dimension]:
        """Give its dimensions on those of these axes that it has, by their letters."""
        pairs = zip(self.axes, self.declared.dimensions, strict=False)
        return {axis: dimension for axis, dimension in pairs if axis in letters}

    def describe_dimensions(self) -> str:
        names = ", ".join(dimension.name or UNKNOWN for dimension in self.declared.dimensions)
        return f"{self} has the dimensions ({names})"

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


def declares_anything(group: Group) -> bool:
    """Whether any of a group's datasets has a declaration, or any of its tables column names."""
    for arrays in group.fields.values():
        for array in arrays:
            if array.declaration or any(source.declaration for source in array.sources):
                return True
    for parts in group.labels.values():
        for part in parts:
            if part.table.declaration or part.table.column_names:
                return True
    return False


def compare_declarations(schema: Schema, groups: Sequence[Group]) -> dict[str, int]:
    """Raise a `DataError` where files disagree, and give the direction of each spatial axis.

    A direction is 1 if the coordinates rise, and -1 if they fall. Axes without any are left out.
    This also changes the groups: labels that hold times are converted to the first file's units.
    """
    field_datasets: list[_DeclaredDataset] = []
    aligned_field_datasets: list[_DeclaredDataset] = []  # those without `align: position`
    for name, field in schema.fields.items():
        for number, entry in enumerate(field.entries):
            arrays = (group.fields[name][number] for group in groups if group.has(name))
            datasets = _drop_duplicates(_iterate_field_datasets(arrays, entry.axes or ""))
            _compare_across_files(f"fields.{name}", datasets, field.is_unpacked, bool(entry.align))
            field_datasets += datasets
            if not entry.align:
                aligned_field_datasets += datasets

    label_datasets: list[_DeclaredDataset] = []
    for name, label in schema.labels.items():
        key = f"labels.{name}"
        is_by_position = any(entry.align for entry in label.entries)
        parts_by_group = [group.labels[name] for group in groups if group.has(name)]
        for number in range(min(map(len, parts_by_group))):
            if label.is_unpacked:
                _convert_times_in_place(key, parts_by_group, number)
            parts = [group_parts[number] for group_parts in parts_by_group]
            declaring_parts = (part for part in parts if part.table.declaration)
            datasets = _drop_duplicates(map(_make_label_dataset, declaring_parts))
            _compare_across_files(key, datasets, label.is_unpacked, is_by_position)
            _require_same_columns(key, parts)
            label_datasets += datasets

    _require_same_directions(field_datasets + label_datasets, "t")
    _require_same_letters(field_datasets)
    _require_same_first_longitude(aligned_field_datasets)
    return _require_same_directions(field_datasets, SPACE)


def _compare_across_files(
    key: str, datasets: Sequence[_DeclaredDataset], is_unpacked: bool, is_by_position: bool
) -> None:
    """Compare one of the spec's datasets, as each file has it."""
    if is_unpacked:  # `unpack: false` asks for the stored numbers, whatever their units
        _require_same_units(key, datasets)
    _require_same_axis_order(key, datasets)
    _require_same_directions(datasets, "c")
    _require_same_channels(key, datasets, is_by_position)


# Collecting the declarations


def _iterate_field_datasets(arrays: Iterable[StoredArray], axes: str) -> Iterator[_DeclaredDataset]:
    """Yield the arrays that declare something, and likewise the sources of virtual ones."""
    for array in arrays:
        if array.declaration:
            yield _DeclaredDataset(array.path, array.name, axes, array.shape, array.declaration)
        for source in array.sources:
            if source.declaration:
                source_axes = axes if _has_same_axes(source, array, axes) else ""
                yield _DeclaredDataset(
                    source.path, source.name, source_axes, source.shape, source.declaration
                )


def _has_same_axes(source: StoredArray, array: StoredArray, axes: str) -> bool:
    """Whether the source of a virtual dataset has all its axes, and all its channels."""
    if len(source.shape) != len(array.shape):
        return False
    channel_axes = (number for number, axis in enumerate(axes) if axis == "c")
    return all(source.shape[number] == array.shape[number] for number in channel_axes)


def _make_label_dataset(part: LabelPart) -> _DeclaredDataset:
    declared = part.table.declaration
    assert declared
    rank = len(declared.dimensions)
    axes = part.axes
    if not axes or len(axes) != rank:  # rows come first, and all else is columns
        axes = "n" + "c" * (rank - 1)
    return _DeclaredDataset(part.path, part.name, axes, part.values.shape, declared)


def _drop_duplicates(datasets: Iterable[_DeclaredDataset]) -> list[_DeclaredDataset]:
    """Keep the first of the datasets that declare the same, whatever their times and places."""
    first_by_summary: dict[object, _DeclaredDataset] = {}
    for dataset in datasets:
        declared = dataset.declared
        summary: list[object] = [declared.units, declared.calendar]
        axes = dataset.axes[: len(declared.dimensions)]
        for axis, dimension in itertools.zip_longest(axes, declared.dimensions):
            if axis == "c":
                summary.append(dimension)
            else:
                summary.append(
                    (
                        dimension.name,
                        dimension.letter,
                        dimension.direction,
                        dimension.first_longitude,
                    )
                )
        first_by_summary.setdefault(tuple(summary), dataset)
    return list(first_by_summary.values())


# Units


def _require_same_units(key: str, datasets: Sequence[_DeclaredDataset]) -> None:
    with_units = [dataset for dataset in datasets if dataset.declared.units]
    for dataset in with_units[1:]:
        if not cf_units.have_same_units(with_units[0].declared, dataset.declared):
            raise _make_units_error(key, with_units[0], dataset)


def _convert_times_in_place(
    key: str, parts_by_group: Sequence[list[LabelPart]], number: int
) -> None:
    """Bring one of a label's datasets to the first file's units. Only times can be converted."""
    first: _DeclaredDataset | None = None
    for parts in parts_by_group:
        part = parts[number]
        declared = part.table.declaration
        if not declared or not declared.units:
            continue
        if first is None:
            first = _make_label_dataset(part)
        wanted = first.declared
        is_spelled_alike = declared.units == wanted.units and declared.calendar == wanted.calendar
        if is_spelled_alike or cf_units.have_same_units(declared, wanted):
            continue
        times = cf_units.convert_times(wanted, part.values, declared)
        if times is None:
            raise _make_units_error(key, first, _make_label_dataset(part))
        declared = declared._replace(units=wanted.units, calendar=wanted.calendar)
        # It counts as packed, since `unpack: false` would give other numbers.
        table = part.table._replace(declaration=declared, is_packed=True)
        parts[number] = part._replace(
            values=times, holds_integers=times.dtype.kind == "i", table=table
        )


def _make_units_error(key: str, first: _DeclaredDataset, other: _DeclaredDataset) -> DataError:
    def describe_units(dataset: _DeclaredDataset) -> str:
        return ", ".join(filter(None, [dataset.declared.units, dataset.declared.calendar]))

    return DataError(
        f"{key}: {other} is in {describe_units(other)!r:.80}, but {first} is in "
        f"{describe_units(first)!r:.80}. Convert one, or leave it out. If they mean the same, "
        "correct the `units`, or write `unpack: false` to get the stored numbers."
    )


# The order and the direction of axes


def _identify(dimension: Dimension) -> str:
    """Give a name for a dimension that is the same for, say, `lat` and `latitude`."""
    if dimension.letter == UNKNOWN:
        return dimension.name.lower()
    return dimension.letter


def _require_same_axis_order(key: str, datasets: Sequence[_DeclaredDataset]) -> None:
    """Require each dimension to be the same stored axis in all files."""
    first_seen: dict[str, tuple[int, _DeclaredDataset]] = {}
    for dataset in datasets:
        if not dataset.axes:
            continue
        names = [_identify(dimension) for dimension in dataset.declared.dimensions]
        for axis_number, name in enumerate(names):
            if not name or names.count(name) > 1:
                continue
            first_axis_number, first = first_seen.setdefault(name, (axis_number, dataset))
            if axis_number != first_axis_number:
                raise DataError(
                    f"{key}: {dataset.describe_dimensions()}, but {first.describe_dimensions()}, "
                    "so one would arrive transposed. Rewrite it in the other's order, or leave it "
                    "out."
                )


def _require_same_letters(datasets: Sequence[_DeclaredDataset]) -> None:
    """Require the spec to give each dimension one letter in all fields, which share one crop.

    Two datasets are compared only if one has all the dimensions of the other, since slices through
    other planes may well differ.
    """
    first_by_letters: dict[frozenset[tuple[str, str]], _DeclaredDataset] = {}
    for dataset in datasets:
        pairs = []  # of a dimension and its letter
        for axis, dimension in dataset.dimensions_on("nt" + SPACE).items():
            if dimension.name and not _UNNAMED.fullmatch(dimension.name):
                # One field may take as rows what another takes as frames.
                pairs.append((_identify(dimension), axis.replace("n", "t")))
        has_distinct_dimensions = len(dict(pairs)) == len(pairs)
        if has_distinct_dimensions:
            first_by_letters.setdefault(frozenset(pairs), dataset)

    for first_pairs, other_pairs in itertools.combinations(first_by_letters, 2):
        fewer, more = sorted([first_pairs, other_pairs], key=len)
        has_all_dimensions = dict(fewer).keys() <= dict(more).keys()
        if has_all_dimensions and not fewer <= more:
            first = first_by_letters[first_pairs]
            other = first_by_letters[other_pairs]
            raise DataError(
                f"{other.describe_dimensions()}, and `axes: {other.axes}`, but "
                f"{first.describe_dimensions()}, and `axes: {first.axes}`. So one would arrive "
                "transposed. Give each dimension one letter in all `axes`."
            )


def _require_same_directions(datasets: Sequence[_DeclaredDataset], letters: str) -> dict[str, int]:
    """Require the coordinates on each of these axes all to rise (1) or all to fall (-1).

    Gives the direction of each axis that has one.
    """
    first_seen: dict[str, tuple[Dimension, _DeclaredDataset]] = {}
    for dataset in datasets:
        for axis, dimension in dataset.dimensions_on(letters).items():
            if not dimension.direction:
                continue
            first_dimension, first = first_seen.setdefault(axis, (dimension, dataset))
            if dimension.direction != first_dimension.direction:
                raise DataError(
                    f"{dimension.name} {_DIRECTION_WORDS[dimension.direction]} for {dataset}, but "
                    f"{first_dimension.name} {_DIRECTION_WORDS[first_dimension.direction]} for "
                    f"{first}, so one would arrive reversed on {axis}. Rewrite it in the other's "
                    "order, or leave it out."
                )
    return {axis: dimension.direction for axis, (dimension, _) in first_seen.items()}


def _require_same_first_longitude(datasets: Sequence[_DeclaredDataset]) -> None:
    """Require all global grids to begin at one longitude: not some at 0 and others at -180."""
    first_seen: dict[str, tuple[float, int, _DeclaredDataset]] = {}
    for dataset in datasets:
        for axis, dimension in dataset.dimensions_on(SPACE).items():
            start = dimension.first_longitude
            if start is None:
                continue
            cells = dataset.shape[dataset.axes.index(axis)]
            first_start, first_cells, first = first_seen.setdefault(axis, (start, cells, dataset))
            degrees_apart = abs((start - first_start + _CIRCLE / 2) % _CIRCLE - _CIRCLE / 2)
            if degrees_apart > _MOST_START_DIFFERENCE * _CIRCLE / min(cells, first_cells):
                raise DataError(
                    f"{dimension.name} begins at {start:g} degrees for {dataset}, but at "
                    f"{first_start:g} for {first}, so one would arrive shifted. Roll it, or leave "
                    "it out."
                )


# Channels and columns


def _require_same_channels(
    key: str, datasets: Sequence[_DeclaredDataset], is_by_position: bool
) -> None:
    """Require each channel to have the same name, or the same level, in all files.

    `align: position` excuses other numbers, but never other names.
    """
    first_seen: dict[object, CoordinatePart] = {}
    for dataset in datasets:
        for axis_number, auxiliary_name, channels in _iterate_channel_coordinates(dataset):
            has_names = bool(channels.dimension.names)
            first = first_seen.setdefault((axis_number, auxiliary_name, has_names), channels)
            if find_first_difference([first], [channels]) is None:
                continue
            if has_names:
                raise _make_channels_error(key, first, channels, further_remedy="")
            if is_by_position:
                continue
            # Other numbers along the channels, such as their means, may differ from file to file.
            identifies_channels = not auxiliary_name or is_level(auxiliary_name)
            if identifies_channels or _is_reordered(first, channels):
                remedy = f"; or if they mean the same, write `align: position` in {key}"
                raise _make_channels_error(key, first, channels, remedy)


def _iterate_channel_coordinates(
    dataset: _DeclaredDataset,
) -> Iterator[tuple[int, str, CoordinatePart]]:
    """Yield each coordinate along a channel axis, after that axis's number and its own name.

    The name is empty for a dimension's main coordinate, and given for CF's auxiliary ones.
    """
    pairs = zip(dataset.axes, dataset.declared.dimensions, strict=False)
    for axis_number, (axis, main) in enumerate(pairs):
        if axis != "c":
            continue
        for dimension in (main, *main.auxiliaries):
            cells = dimension.coordinates.cells if dimension.coordinates else len(dimension.names)
            if cells:
                auxiliary_name = "" if dimension is main else dimension.name
                channels = CoordinatePart(dimension, cells, dataset.path, dataset.name)
                yield axis_number, auxiliary_name, channels


def _is_reordered(first: CoordinatePart, other: CoordinatePart) -> bool:
    """Whether two coordinates hold the same numbers, in whatever order."""
    if first.numbers is None or other.numbers is None:
        return False
    return sorted(first.numbers.values) == sorted(other.numbers.values)


def _make_channels_error(
    key: str, first: CoordinatePart, other: CoordinatePart, further_remedy: str
) -> DataError:
    return DataError(
        f"{key}: {other.dataset} in {other.path} has the channels ({_list_channels(other):.200}), "
        f"but {first.dataset} in {first.path} has ({_list_channels(first):.200}). Rewrite it to "
        f"match, or leave it out{further_remedy}."
    )


def _list_channels(channels: CoordinatePart) -> str:
    """Word the channels' names or levels for a message."""
    numbers = channels.numbers
    if numbers is None:
        return ", ".join(channels.dimension.names)
    values = ", ".join(f"{value:g}" for value in numbers.values[:_MOST_CHANNELS_SHOWN])
    return f"{values} {numbers.units}".strip()


def _require_same_columns(key: str, parts: Iterable[LabelPart]) -> None:
    """Require columns that are taken by number not to change places from one table to the next."""
    path_by_names = {
        part.table.column_names: part.path for part in parts if part.table.column_names
    }
    if not path_by_names:
        return
    first, *others = path_by_names
    for other in others:
        for first_name, other_name in zip(first.taken, other.taken, strict=False):
            # A column that is only called something else does no harm.
            has_moved = first_name in other.all or other_name in first.all
            if first_name != other_name and has_moved:
                raise DataError(
                    f"{key}: {path_by_names[other]} has the column {other_name!r:.60} where "
                    f"{path_by_names[first]} has {first_name!r:.60}. Choose the `columns` by their "
                    "names."
                )
