"""Merges two sample axes, `nn`, into one, so that all later steps know only `n`.

Two cosmologies with three realisations of each are six samples:

    first n     0 0 0 1 1 1      a label may have this axis alone
    second n    0 1 2 0 1 2
    merged n    0 1 2 3 4 5

A field's values are not copied: its merged dataset is a virtual one.
"""

from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.scan.groups import Group, LabelPart
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._formats.declaration import Declaration, Dimension
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.keys import LabelKeys
from dali_cosmo._spec.schema import Schema

SampleShape = tuple[int, int]  # the lengths of the two axes


def merge_sample_axes(schema: Schema, groups: list[Group]) -> list[Group]:
    """Give each group with one sample axis in all its datasets. The groups are not joined yet."""
    outputs = [*schema.fields.values(), *schema.labels.values()]
    if not any(entry.has_two_sample_axes for output in outputs for entry in output.entries):
        return groups
    merger = _Merger(schema)
    return [merger.merge(group) for group in groups]


def require_same_sample_axes(joined_groups: Sequence[Group]) -> None:
    """Raise if the files of a join have their samples on axes of other lengths."""
    for group in joined_groups:
        for arrays in group.fields.values():
            for array in arrays:
                for segment in array.segments():
                    if segment.merged_axis is not None:
                        shape = segment.sources[0].shape
                        _require_sample_shape(segment, shape, segment.merged_axis, group)


class _Merger:
    """Merges the axes of one group after another."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._field_entries = {name: field.entries for name, field in schema.fields.items()}
        # So that fields and groups that share a dataset go on sharing it.
        self._merged: dict[tuple[StoredArray, int], StoredArray] = {}

    def merge(self, group: Group) -> Group:
        fields = {name: list(arrays) for name, arrays in group.fields.items()}
        for name, arrays in fields.items():
            if not group.has(name):
                continue
            for number, entry in enumerate(self._field_entries[name]):
                if entry.has_two_sample_axes:
                    array = arrays[number]
                    axis = _find_first_axis(f"fields.{name}", array, array.shape, entry.stored_axes)
                    if group.sample_shape is None:
                        group = group._replace(sample_shape=_lengths_at(array.shape, axis))
                    _require_sample_shape(array, array.shape, axis, group)
                    arrays[number] = self._merge_array(array, axis)
        labels = {}
        for name, parts in group.labels.items():
            label = self._schema.labels[name]
            labels[name] = [_merge_label_part(name, label, part, group) for part in parts]
        return group._replace(fields=fields, labels=labels)

    def _merge_array(self, array: StoredArray, axis: int) -> StoredArray:
        if (array, axis) not in self._merged:
            declaration = _merge_declaration(
                array.declaration, axis, _lengths_at(array.shape, axis)
            )
            self._merged[array, axis] = array.with_axes_merged(axis).replace(
                declaration=declaration
            )
        return self._merged[array, axis]


def _lengths_at(shape: Sequence[int], axis: int) -> SampleShape:
    return shape[axis], shape[axis + 1]


def _find_first_axis(
    key: str, dataset: StoredArray | LabelPart, shape: tuple[int, ...], axes: str | None
) -> int:
    """Find the first of the two sample axes, or raise if `axes` does not fit the shape."""
    assert axes
    if len(axes) != len(shape):
        raise SpecError(
            f"{key}.axes: {axes!r} names {len(axes)} axes, but {dataset.path}: {dataset.name} has "
            f"shape {shape}. Give one letter for each of its {len(shape)} axes."
        )
    return axes.index("nn")


def _require_sample_shape(
    dataset: StoredArray | LabelPart, shape: tuple[int, ...], axis: int, group: Group
) -> None:
    if group.sample_shape not in (None, _lengths_at(shape, axis)):
        raise DataError(
            f"{dataset.path}: {dataset.name} has shape {shape}, with {_lengths_at(shape, axis)} "
            f"samples on nn, but the first field has {group.sample_shape} in {group.describe()}. "
            "Check `axes`: all need the same two sample axes, in the same order."
        )


def _merge_label_part(name: str, label: LabelKeys, part: LabelPart, group: Group) -> LabelPart:
    """Give the part a row for each sample, if it has both sample axes or the first alone."""
    shape = part.values.shape
    if part.axes and "nn" in part.axes:
        axis = _find_first_axis(f"labels.{name}", part, shape, part.axes)
        _require_sample_shape(part, shape, axis, group)
        values = part.values.reshape(
            *shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]
        )
        declaration = _merge_declaration(part.table.declaration, axis, _lengths_at(shape, axis))
        table = part.table._replace(declaration=declaration)
        return part._replace(values=values, axes=part.axes.replace("nn", "n"), table=table)
    return _repeat_along_second_axis(name, label, part, group)


def _repeat_along_second_axis(
    name: str, label: LabelKeys, part: LabelPart, group: Group
) -> LabelPart:
    """Repeat the rows of a part that has the first sample axis alone. Leave any other as it is."""
    shape = part.values.shape
    axis = _find_row_axis(label, part)
    if axis is None or group.sample_shape is None or shape[axis] != group.sample_shape[0]:
        return part
    if part.axes is None and shape[:2] == group.sample_shape:
        columns = "c" * (len(shape) - 2)
        raise SpecError(
            f"labels.{name}.axes: {part.name} in {part.path} has shape {shape}, and the fields "
            f"have {group.sample_shape} samples. Write `axes: nn{columns}` if it has both of "
            f"those axes, or `axes: nc{columns}` if it has the first alone."
        )
    declaration = part.table.declaration
    if declaration and len(declaration.dimensions) == len(shape):
        dimensions = list(declaration.dimensions)
        dimensions.insert(axis + 1, Dimension())  # the second sample axis, of which it says nothing
        declaration = declaration._replace(dimensions=tuple(dimensions))
        declaration = _merge_declaration(declaration, axis, group.sample_shape)
    return part._replace(
        values=part.values.repeat(group.sample_shape[1], axis),
        table=part.table._replace(declaration=declaration),
        repeat=group.sample_shape[1],
    )


def _find_row_axis(label: LabelKeys, part: LabelPart) -> int | None:
    """Find the axis of rows that pair with the samples in order. None if the part has none."""
    if label.row is not None or label.repeat > 1 or part.values.ndim == 0:
        return None
    if part.axes is None:
        return None if label.attribute else 0
    if "n" not in part.axes or len(part.axes) != part.values.ndim:
        return None
    return part.axes.index("n")


def _merge_declaration(
    declaration: Declaration | None, axis: int, sample_shape: SampleShape
) -> Declaration | None:
    """Make the two dimensions auxiliaries of one, so that their coordinates are still compared."""
    if declaration is None or len(declaration.dimensions) < axis + 2:
        return declaration
    dimensions = list(declaration.dimensions)
    cells_of_samples = np.indices(sample_shape).reshape(2, -1)
    auxiliaries = []
    for number, cells in enumerate(cells_of_samples):
        dimension = dimensions[axis + number]
        for coordinate in (dimension, *dimension.auxiliaries):
            auxiliaries.append(_take_cells(coordinate, cells, sample_shape[number]))
    dimensions[axis : axis + 2] = [Dimension(auxiliaries=tuple(auxiliaries))]
    return declaration._replace(dimensions=tuple(dimensions))


def _take_cells(dimension: Dimension, cells: Array, length: int) -> Dimension:
    """The dimension with its coordinates at these cells, if it has any for an axis so long."""
    coordinates = dimension.coordinates
    if coordinates and coordinates.cells == length:
        values = coordinates.values[cells].astype(np.float64)
        coordinates = coordinates._replace(cells=len(cells), uneven=values.tobytes())
        return Dimension(dimension.name, coordinates=coordinates)
    if len(dimension.names) == length:
        return Dimension(dimension.name, names=tuple(dimension.names[cell] for cell in cells))
    return Dimension(dimension.name)
