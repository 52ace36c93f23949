"""Checks that the stored datasets agree with the spec's axes and with each other."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dali_cosmo._catalog.scan import Group
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import as_range


class Shapes(NamedTuple):
    extents: dict[str, int]  # of the spatial axes
    rows: list[int]  # in each group
    lengths: list[int]  # of each group's trajectories, in the region; 1 where there is no time


class Dataset(NamedTuple):
    field: str
    axes: str
    array: StoredArray

    def size(self, axis: str) -> int:
        return self.array.shape[self.axes.index(axis)]

    def __str__(self) -> str:
        return f"{self.array.path}: {self.array.name} has shape {self.array.shape}"


def datasets_of(schema: Schema, groups: Sequence[Group]) -> Iterator[list[Dataset]]:
    """Those of each group."""
    axes = {name: field.dataset_axes for name, field in schema.fields.items()}
    for group in groups:
        yield [
            Dataset(name, *pair)
            for name in axes
            for pair in zip(axes[name], group.fields[name], strict=True)
        ]


def frames_in_region(schema: Schema, stored: int) -> range:
    """A region may reach past the end of the shorter trajectories."""
    cells = as_range(schema.region.get("t", [0, stored]))
    return range(cells.start, min(cells.stop, stored), cells.step)


def fit_shapes(schema: Schema, groups: Sequence[Group]) -> Shapes:
    first = next(datasets_of(schema, groups))
    shapes = Shapes(_extents(schema, first), [], [])
    for datasets in datasets_of(schema, groups):
        for dataset, model in zip(datasets, first, strict=True):
            if dataset.array.shape != model.array.shape and _cell(dataset) != _cell(model):
                raise DataError(
                    f"{dataset}, but {model}. Samples must have one shape; leave this file out of "
                    "`files`."
                )
        rows = {each.size("n"): each for each in datasets if "n" in each.axes}
        shapes.rows.append(_agreed(rows, "samples"))
        timed = (each for each in datasets if "t" in each.axes)
        lengths = {len(frames_in_region(schema, each.size("t"))): each for each in timed}
        shapes.lengths.append(_agreed(lengths, "frames"))
    return shapes


def _cell(dataset: Dataset) -> list[int] | None:
    """The shape, without the axes on which files may differ."""
    if len(dataset.array.shape) != len(dataset.axes):
        return None
    sizes = zip(dataset.axes, dataset.array.shape, strict=True)
    return [size for axis, size in sizes if axis not in "nt"]


def _agreed(counts: dict[int, Dataset], what: str) -> int:
    if len(counts) > 1:
        one, other, *_ = counts.values()
        raise DataError(
            f"{other}, but {one.array.name} has {one.array.shape}. All fields need the same number "
            f"of {what}; check `axes`, or leave this file out of `files`."
        )
    return next(iter(counts), 1)


def _extents(schema: Schema, datasets: Sequence[Dataset]) -> dict[str, int]:
    for dataset in datasets:
        if (cell := _cell(dataset)) is None:
            raise SpecError(
                f"fields.{dataset.field}.axes: {dataset.axes!r} names {len(dataset.axes)} axes, "
                f"but {dataset}. Give one letter for each of its {len(dataset.array.shape)} axes."
            )
        if 0 in cell:
            raise DataError(f"{dataset}, so its samples are empty. Name another dataset.")

    def own(dataset: Dataset) -> dict[str, int]:
        return {axis: dataset.size(axis) for axis in schema.stored_space}

    extents = {}
    for axis in schema.stored_space:
        # A dataset with one cell on an axis is the same all along it.
        first, *others = [each for each in datasets if each.size(axis) > 1] or datasets
        extents[axis] = first.size(axis)
        for other in (each for each in others if each.size(axis) != extents[axis]):
            raise SpecError(
                f"fields.{other.field}.dataset: {other.array.name} has the extents {own(other)} in "
                f"{other.array.path}, but {first.array.name} has {own(first)}. All fields share "
                "one crop, so their extents must be equal: check `axes`, or use two specs."
            )
    return extents
