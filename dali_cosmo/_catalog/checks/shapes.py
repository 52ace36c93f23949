"""Checks that the stored datasets agree with the spec's axes and with each other."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from dali_cosmo._catalog.scan.groups import Group, how_to_leave_out
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import reach, within

Count = TypeVar("Count", int, range)


# For each stored spatial axis, its extent at resolution 1. A region allows several.
Grid = dict[str, dict[int, "Dataset"]]


class Shapes(NamedTuple):
    grids: list[Grid]  # a few that stand for all
    grid_of_group: list[int]
    rows: list[int]  # the number of trajectories in each group
    frames: list[range]  # each group's stored frames in the region; one without time

    def extents(self, axis: str) -> dict[int, "Dataset"]:
        """Those of all groups, each with its first dataset."""
        found: dict[int, Dataset] = {}
        for extent, dataset in (each for grid in self.grids for each in grid[axis].items()):
            found.setdefault(extent, dataset)
        return found


class Dataset(NamedTuple):
    field: str
    axes: str
    array: StoredArray
    resolution: int
    periods: Mapping[str, int]  # in cells of the base grid

    def stored_size(self, axis: str) -> int:
        return self.array.shape[self.axes.index(axis)] if axis in self.axes else 1

    def size(self, axis: str) -> int:
        """Without the cells beyond a period."""
        if axis in self.periods:
            return min(self.stored_size(axis), self.periods[axis] * self.resolution)
        return self.stored_size(axis)

    def __str__(self) -> str:
        joined = ", joined," * (self.array.joined_on is not None)
        return f"{self.array.path}: {self.array.name}{joined} has shape {self.array.shape}"


def datasets_of(schema: Schema, groups: Sequence[Group]) -> Iterator[list[Dataset]]:
    """For each group, the datasets of all its fields."""
    axes = {name: field.dataset_axes for name, field in schema.fields.items()}
    periods = schema.periods
    for group in groups:
        yield [
            Dataset(name, *pair, schema.fields[name].resolution, periods)
            for name in axes
            for pair in zip(axes[name], group.fields[name], strict=True)
        ]


def frames_in_region(schema: Schema, stored: int) -> range:
    """The region's frames in a trajectory of `stored` frames, which may end before it does."""
    return within(schema.region.get("t", [0, None]), stored)


def fit_shapes(schema: Schema, groups: Sequence[Group]) -> Shapes:
    first = next(datasets_of(schema, groups))
    free = [axis for axis in schema.stored_space if axis in schema.region or schema.crop_on(axis)]
    free += schema.periods
    each_grid: list[list[Dataset]] = []
    shapes, numbers = Shapes([], [], [], []), dict[object, int]()
    for group, datasets in zip(groups, datasets_of(schema, groups), strict=True):
        if (key := tuple(each.array.shape for each in datasets)) not in numbers:
            for dataset, model in zip(datasets, first, strict=True):
                if _cell(dataset, free) != _cell(model, free):
                    raise DataError(
                        f"{dataset}, but {model}. Samples must have one shape; "
                        f"{how_to_leave_out(group, groups)}, or give a `crop`, or a `region` that "
                        "all of them hold."
                    )
            numbers[key] = len(shapes.grids)
            each_grid.append(datasets)
            shapes.grids.append(_grid(schema, datasets, DataError if numbers[key] else SpecError))
        shapes.grid_of_group.append(numbers[key])
        # If the first group's fields disagree, the spec is more likely at fault than the file.
        remedy = "check `axes`" if group is groups[0] else how_to_leave_out(group, groups)
        rows = {each.size("n"): each for each in datasets if "n" in each.axes}
        shapes.rows.append(_agreed(rows, 1, "samples", remedy))
        timed = (each for each in datasets if "t" in each.axes)
        frames = {frames_in_region(schema, each.size("t")): each for each in timed}
        shapes.frames.append(_agreed(frames, range(1), "frames", remedy))
    for axis in free:
        _require_broadcast_alike(each_grid, axis)
    for axis in schema.region.keys() - {"t"}:
        is_free = schema.crop_on(axis)
        for extents in [grid[axis] for grid in shapes.grids] if is_free else [shapes.extents(axis)]:
            _require_same_cells(schema, axis, extents)
    return shapes


def _require_same_cells(schema: Schema, axis: str, extents: dict[int, Dataset]) -> None:
    cells = {within(schema.region[axis], extent): each for extent, each in extents.items()}
    if len(cells) > 1:
        one, other, *_ = cells.values()
        raise SpecError(
            f"region.{axis}: {schema.region[axis]} counts from the end, but {other}, and {one}. "
            "Give bounds that count from 0."
        )


def _cell(dataset: Dataset, free: Container[str]) -> list[int] | None:
    """The sizes that files must share: not those of n, t or the `free` axes, unless they are 0."""
    if len(dataset.array.shape) != len(dataset.axes):
        return None
    sizes = zip(dataset.axes, dataset.array.shape, strict=True)
    return [min(size, 1) if axis in free else size for axis, size in sizes if axis not in "nt"]


def _require_broadcast_alike(each_grid: Sequence[Sequence[Dataset]], axis: str) -> None:
    """One cell may stand for a whole axis, but then the dataset must have just one in all files."""
    for same in zip(*each_grid, strict=True):
        widest = max(same, key=lambda dataset: dataset.size(axis))
        for dataset, others in zip(same, each_grid, strict=True):
            is_repeated = dataset.size(axis) == 1 < max(own.size(axis) for own in others)
            is_base_cell = all(own.size(axis) <= own.resolution for own in others)
            if is_repeated and not is_base_cell and widest.size(axis) > 1:
                raise DataError(
                    f"{dataset}, so it would be repeated along {axis}, but {widest}. Store both "
                    "in one way, or leave one out."
                )


def _agreed(counts: dict[Count, Dataset], default: Count, what: str, remedy: str) -> Count:
    if len(counts) > 1:
        one, other, *_ = counts.values()
        raise DataError(f"{other}, but {one}. All fields need the same number of {what}; {remedy}.")
    return next(iter(counts), default)


def require_fitting_axes(schema: Schema, first: Group) -> None:
    for dataset in next(datasets_of(schema, [first])):
        axes, shape = dataset.axes, dataset.array.shape
        if len(axes) != len(shape):
            raise SpecError(
                f"fields.{dataset.field}.axes: {axes!r} names {len(axes)} axes, but {dataset}. "
                f"Give one letter for each of its {len(shape)} axes."
            )
        if any(size == 0 for axis, size in zip(axes, shape, strict=True) if axis not in "nt"):
            raise DataError(f"{dataset}, so its samples are empty. Name another dataset.")


def _grid(schema: Schema, datasets: Sequence[Dataset], error: type[Exception]) -> Grid:
    extents = {}
    for axis in schema.stored_space:
        # A dataset with one cell on an axis is the same all along it.
        full = [each for each in datasets if each.size(axis) > 1] or datasets
        for dataset in full if axis in schema.periods else ():
            _require_whole_period(dataset, axis, error)
        if axis in schema.region:
            extents[axis] = {_extent_in_region(schema, d, axis, error): d for d in full}
            continue
        base = min(full, key=lambda each: each.resolution)
        extents[axis] = {(extent := base.size(axis) // base.resolution): base}
        for other in (each for each in full if each.size(axis) != extent * each.resolution):
            raise error(_unequal_extents(base, other, axis))
    return extents


def _require_whole_period(dataset: Dataset, axis: str, error: type[Exception]) -> None:
    needed = dataset.periods[axis] * dataset.resolution
    if dataset.size(axis) < needed:
        raise error(
            f"periodic.{axis}: {dataset.periods[axis]} needs {needed} cells, but {dataset}, with "
            f"{dataset.size(axis)} on {axis}. Give the number after which the box repeats."
        )


def _extent_in_region(schema: Schema, dataset: Dataset, axis: str, error: type[Exception]) -> int:
    region, extent = schema.region[axis], dataset.size(axis) // dataset.resolution
    if reach(region) > extent or not within(region, extent):
        finer = f" at resolution {dataset.resolution}" * (dataset.resolution > 1)
        raise error(
            f"region.{axis}: {region} reaches past the end of {dataset.array.name}, which has "
            f"{dataset.size(axis)} cells on {axis}{finer} in {dataset.array.path}. Keep the region "
            "within them."
        )
    return extent


def _unequal_extents(base: Dataset, other: Dataset, axis: str) -> str:
    def has(dataset: Dataset) -> str:
        return f"{dataset.array.name} in {dataset.array.path} has {dataset.size(axis)} cells"

    if other is base:
        return (
            f"fields.{base.field}.resolution: {has(base)} on {axis}, which {base.resolution} does "
            "not divide. Check `resolution` and `axes`."
        )
    if other.resolution > 1:
        needed = base.size(axis) // base.resolution * other.resolution
        return (
            f"fields.{other.field}.resolution: {has(other)} on {axis}, but {has(base)}, so "
            f"resolution {other.resolution} needs {needed}. Check `resolution` and `axes`."
        )
    return (
        f"fields.{other.field}.dataset: {has(other)} on {axis}, but {has(base)}. All fields share "
        "one crop, so their extents must be equal: check `axes`, give the finer field a "
        "`resolution`, or give a `region` that both hold."
    )
