"""Checks that the stored datasets' shapes agree with the spec's axes and with each other.

On the way it finds each group's number of rows and frames, and its extents in space. A row is an
index on the axis n, and so one trajectory. Extents count cells of the *base grid*: a field with
`resolution: 2` has two cells for each of those.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from dali_cosmo._catalog.scan.groups import Group, remedy_for_misfit
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import least_extent, select_cells

_RowsOrFrames = TypeVar("_RowsOrFrames", int, range)


class DatasetWithAxes(NamedTuple):
    """One of a field's stored arrays in one group, with what the spec says of its axes."""

    field: str
    axes: str
    array: StoredArray
    resolution: int
    periods: Mapping[str, int]  # by axis: after how many cells of the base grid the box repeats

    def stored_size(self, axis: str) -> int:
        """Give its length on an axis, or 1 if it lacks that axis."""
        if axis not in self.axes:
            return 1
        return self.array.shape[self.axes.index(axis)]

    def size(self, axis: str) -> int:
        """Give its length on an axis, without any cells beyond the period."""
        if axis in self.periods:
            return min(self.stored_size(axis), self.periods[axis] * self.resolution)
        return self.stored_size(axis)

    def __str__(self) -> str:
        name = self.array.name
        if self.array.join_axis is not None:
            name += ", joined,"
        if self.array.merged_axis is not None:
            name += ", with nn as one axis,"
        return f"{self.array.path}: {name} has shape {self.array.shape}"


# The extents that datasets have on one axis, each with a dataset to name in errors. A group has
# just one, unless a `region` takes the same cells from datasets of several sizes.
DatasetByExtent = dict[int, DatasetWithAxes]
# A group's extents on each stored spatial axis.
Grid = dict[str, DatasetByExtent]


class Shapes(NamedTuple):
    """The sizes of all groups. Groups whose datasets have the same shapes share a grid."""

    grids: list[Grid]
    grid_of_group: list[int]  # an index in `grids`
    rows: list[int]  # the number of trajectories in each group
    frames: list[range]  # each group's stored frames in the region; a single one without time

    def extents(self, axis: str) -> DatasetByExtent:
        """Collect the extents of all groups on an axis, each with its first dataset."""
        extents: DatasetByExtent = {}
        for grid in self.grids:
            for extent, dataset in grid[axis].items():
                extents.setdefault(extent, dataset)
        return extents


def iterate_field_datasets(
    schema: Schema, groups: Sequence[Group]
) -> Iterator[list[DatasetWithAxes]]:
    """Yield, for each group, the datasets of all its fields."""
    fields = [(name, field.dataset_axes, field.resolution) for name, field in schema.fields.items()]
    periods = schema.periods
    for group in groups:
        datasets = []
        for name, axes_by_dataset, resolution in fields:
            for axes, array in zip(axes_by_dataset, group.fields[name], strict=True):
                datasets.append(DatasetWithAxes(name, axes, array, resolution, periods))
        yield datasets


def frames_in_region(schema: Schema, group: Group, num_stored: int) -> range:
    """Give those of a trajectory's stored frames that lie in the spec's `region` on t."""
    return select_cells(group.region_on("t", schema), num_stored)


def require_fitting_axes(schema: Schema, first: Group) -> None:
    """Require `axes` to have a letter for each axis of a group's datasets, and no empty sample."""
    for dataset in next(iterate_field_datasets(schema, [first])):
        axes = dataset.axes
        shape = dataset.array.shape
        if len(axes) != len(shape):
            raise SpecError(
                f"fields.{dataset.field}.axes: {axes!r} names {len(axes)} axes, but {dataset}. "
                f"Give one letter for each of its {len(shape)} axes."
            )
        for axis, size in zip(axes, shape, strict=True):
            if size == 0 and axis not in "nt":
                raise DataError(f"{dataset}, so its samples are empty. Name another dataset.")


def fit_shapes(schema: Schema, groups: Sequence[Group]) -> Shapes:
    """Find the sizes of all groups. Raise if their samples would not all have one shape."""
    cut_axes = _list_cut_axes(schema)
    first_datasets = next(iterate_field_datasets(schema, groups))
    shapes = Shapes(grids=[], grid_of_group=[], rows=[], frames=[])
    grid_numbers: dict[object, int] = {}  # by the shapes of a group's datasets
    datasets_by_grid: list[list[DatasetWithAxes]] = []

    for group, datasets in zip(groups, iterate_field_datasets(schema, groups), strict=True):
        # If the first group's fields disagree, the spec is more likely at fault than the file.
        is_first = group is groups[0]
        remedy = "check `axes`" if is_first else remedy_for_misfit(group, groups)
        stored_shapes = tuple(dataset.array.shape for dataset in datasets)
        if stored_shapes not in grid_numbers:
            _require_same_sample_shapes(datasets, first_datasets, cut_axes, remedy)
            grid_numbers[stored_shapes] = len(shapes.grids)
            shapes.grids.append(_fit_grid(schema, datasets, SpecError if is_first else DataError))
            datasets_by_grid.append(datasets)
        shapes.grid_of_group.append(grid_numbers[stored_shapes])
        shapes.rows.append(_count_rows(datasets, remedy))
        shapes.frames.append(_find_frames(schema, group, datasets, remedy))

    for axis in cut_axes:
        _require_broadcast_alike(datasets_by_grid, axis)
    for axis in schema.region.keys() - {"t"}:
        if schema.crop_on(axis):  # then each group may have a region of its own size
            for grid in shapes.grids:
                _require_same_region_cells(schema, axis, grid[axis])
        else:
            _require_same_region_cells(schema, axis, shapes.extents(axis))
    return shapes


def _list_cut_axes(schema: Schema) -> list[str]:
    """List the spatial axes that a region, a crop or a period cuts. Files may differ on those."""
    axes = [axis for axis in schema.stored_space if axis in schema.region or schema.crop_on(axis)]
    return axes + list(schema.periods)


def _require_same_sample_shapes(
    datasets: Sequence[DatasetWithAxes],
    first_datasets: Sequence[DatasetWithAxes],
    cut_axes: Container[str],
    remedy: str,
) -> None:
    for dataset, first in zip(datasets, first_datasets, strict=True):
        if _list_fixed_sizes(dataset, cut_axes) != _list_fixed_sizes(first, cut_axes):
            raise DataError(
                f"{dataset}, but {first}. Samples must have one shape; {remedy}, or give a `crop`, "
                "or a `region` that all of them hold."
            )


def _list_fixed_sizes(dataset: DatasetWithAxes, cut_axes: Container[str]) -> list[int] | None:
    """List the sizes that all files must share. Gives None if the dataset has the wrong rank.

    Those of n and t are left out. On an axis that is cut, it only matters whether it is empty.
    """
    if len(dataset.array.shape) != len(dataset.axes):
        return None
    sizes = []
    for axis, size in zip(dataset.axes, dataset.array.shape, strict=True):
        if axis in "nt":
            continue
        sizes.append(min(size, 1) if axis in cut_axes else size)
    return sizes


def _count_rows(datasets: Sequence[DatasetWithAxes], remedy: str) -> int:
    """Count a group's trajectories. A group without n is a single one."""
    by_rows = {dataset.size("n"): dataset for dataset in datasets if "n" in dataset.axes}
    if not by_rows:
        return 1
    return _require_single(by_rows, "samples", remedy)


def _find_frames(
    schema: Schema, group: Group, datasets: Sequence[DatasetWithAxes], remedy: str
) -> range:
    """Find a group's stored frames in the region. A group without t has a single one."""
    by_frames = {}
    for dataset in datasets:
        if "t" in dataset.axes:
            by_frames[frames_in_region(schema, group, dataset.size("t"))] = dataset
    if not by_frames:
        return range(1)
    return _require_single(by_frames, "frames", remedy)


def _require_single(
    dataset_by_size: dict[_RowsOrFrames, DatasetWithAxes], noun: str, remedy: str
) -> _RowsOrFrames:
    """Give the one size that a group's datasets have, or raise if they have several."""
    if len(dataset_by_size) > 1:
        first, second, *_ = dataset_by_size.values()
        raise DataError(
            f"{second}, but {first}. All fields need the same number of {noun}; {remedy}."
        )
    [size] = dataset_by_size
    return size


def _fit_grid(
    schema: Schema, datasets: Sequence[DatasetWithAxes], error_type: type[Exception]
) -> Grid:
    """Find one group's extents, and require its datasets to fit together on each spatial axis."""
    grid: Grid = {}
    for axis in schema.stored_space:
        # A dataset with one cell on an axis is the same all along it, and so fits any extent.
        spanning = [dataset for dataset in datasets if dataset.size(axis) > 1] or datasets
        if axis in schema.periods:
            for dataset in spanning:
                _require_whole_period(dataset, axis, error_type)
        if axis in schema.region:
            grid[axis] = {}
            for dataset in spanning:
                extent = dataset.size(axis) // dataset.resolution
                _require_region_inside(schema, dataset, axis, extent, error_type)
                grid[axis][extent] = dataset
        else:
            coarsest = min(spanning, key=lambda dataset: dataset.resolution)
            extent = coarsest.size(axis) // coarsest.resolution
            for dataset in spanning:
                if dataset.size(axis) != extent * dataset.resolution:
                    raise error_type(_describe_unequal_extents(coarsest, dataset, axis))
            grid[axis] = {extent: coarsest}
    return grid


def _require_whole_period(dataset: DatasetWithAxes, axis: str, error_type: type[Exception]) -> None:
    needed = dataset.periods[axis] * dataset.resolution
    if dataset.size(axis) < needed:
        raise error_type(
            f"periodic.{axis}: {dataset.periods[axis]} needs {needed} cells, but {dataset}, with "
            f"{dataset.size(axis)} on {axis}. Give the number after which the box repeats."
        )


def _require_region_inside(
    schema: Schema, dataset: DatasetWithAxes, axis: str, extent: int, error_type: type[Exception]
) -> None:
    region = schema.region[axis]
    if least_extent(region) <= extent and select_cells(region, extent):
        return
    cells = f"{dataset.size(axis)} cells on {axis}"
    if dataset.resolution > 1:
        cells += f" at resolution {dataset.resolution}"
    raise error_type(
        f"region.{axis}: {region} reaches past the end of {dataset.array.name}, which has {cells} "
        f"in {dataset.array.path}. Keep the region within them."
    )


def _describe_unequal_extents(coarsest: DatasetWithAxes, other: DatasetWithAxes, axis: str) -> str:
    """Word the error for a dataset that does not fit the extent that the coarsest one gives."""

    def describe(dataset: DatasetWithAxes) -> str:
        return f"{dataset.array.name} in {dataset.array.path} has {dataset.size(axis)} cells"

    if other is coarsest:
        return (
            f"fields.{other.field}.resolution: {describe(other)} on {axis}, which "
            f"{other.resolution} does not divide. Check `resolution` and `axes`."
        )
    mismatch = f"{describe(other)} on {axis}, but {describe(coarsest)}"
    if other.resolution > 1:
        needed = coarsest.size(axis) // coarsest.resolution * other.resolution
        return (
            f"fields.{other.field}.resolution: {mismatch}, so resolution {other.resolution} needs "
            f"{needed}. Check `resolution` and `axes`."
        )
    return (
        f"fields.{other.field}.dataset: {mismatch}. All fields share one crop, so their extents "
        "must be equal: check `axes`, give the finer field a `resolution`, or give a `region` that "
        "both hold."
    )


def _require_broadcast_alike(
    datasets_by_grid: Sequence[Sequence[DatasetWithAxes]], axis: str
) -> None:
    """Require a dataset whose one cell stands for a whole axis to have just one in all files."""
    for dataset_in_each_grid in zip(*datasets_by_grid, strict=True):
        widest = max(dataset_in_each_grid, key=lambda dataset: dataset.size(axis))
        if widest.size(axis) <= 1:
            continue
        for dataset, same_grid in zip(dataset_in_each_grid, datasets_by_grid, strict=True):
            if dataset.size(axis) != 1:
                continue
            # In a sample that is only one base cell wide, nothing is repeated.
            if any(other.size(axis) > other.resolution for other in same_grid):
                raise DataError(
                    f"{dataset}, so it would be repeated along {axis}, but {widest}. Store both "
                    "in one way, or leave one out."
                )


def _require_same_region_cells(schema: Schema, axis: str, extents: DatasetByExtent) -> None:
    """Refuse a region with negative bounds if it would take other cells from each extent."""
    region = schema.region[axis]
    dataset_by_cells = {
        select_cells(region, extent): dataset for extent, dataset in extents.items()
    }
    if len(dataset_by_cells) > 1:
        first, second, *_ = dataset_by_cells.values()
        raise SpecError(
            f"region.{axis}: {region} counts from the end, but {second}, and {first}. Give bounds "
            "that count from 0."
        )
