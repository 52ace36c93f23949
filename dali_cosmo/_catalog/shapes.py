"""Checks that the stored datasets agree with the spec's axes and with each other."""

from collections.abc import Sequence

from dali_cosmo._catalog.scan import Group
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.schema import Schema


def sizes_of(array: StoredArray, axes: str) -> dict[str, int]:
    return dict(zip(axes, array.shape, strict=True))


def count_rows(schema: Schema, groups: Sequence[Group]) -> list[int]:
    """The number of samples in each group."""
    _check_first(schema, groups[0])
    return [_rows(schema, group, groups[0]) for group in groups]


def _has(array: StoredArray) -> str:
    return f"{array.path}: {array.name} has shape {array.shape}"


def _check_first(schema: Schema, group: Group) -> None:
    seen: tuple[StoredArray, dict[str, int]] | None = None
    for name, field in schema.fields.items():
        for array in group.fields[name]:
            if len(array.shape) != len(field.axes):
                raise SpecError(
                    f"fields.{name}.axes: {field.axes!r} names {len(field.axes)} axes, but "
                    f"{_has(array)}. Give one letter for each of its {len(array.shape)} axes."
                )
            sizes = sizes_of(array, field.axes)
            if 0 in (size for axis, size in sizes.items() if axis != "n"):
                raise DataError(f"{_has(array)}, so its samples are empty. Name another dataset.")
            extents = {axis: sizes[axis] for axis in field.space}
            seen = seen or (array, extents)
            if extents != seen[1]:
                raise SpecError(
                    f"fields.{name}.dataset: {array.name} has the extents {extents} in "
                    f"{array.path}, but {seen[0].name} has {seen[1]}. All fields share one crop, "
                    "so their extents must be equal: check `axes`, or use two specs."
                )


def _rows(schema: Schema, group: Group, first: Group) -> int:
    counts: dict[int, StoredArray] = {}
    for name, field in schema.fields.items():
        for array, model in zip(group.fields[name], first.fields[name], strict=True):
            sizes = sizes_of(array, field.axes) if len(array.shape) == len(field.axes) else {}
            if {**sizes, "n": 0} != {**sizes_of(model, field.axes), "n": 0}:
                raise DataError(
                    f"{_has(array)}, but {_has(model)}. Samples must have one shape; leave this "
                    "file out of `files`."
                )
            counts.setdefault(sizes.get("n", 1), array)
    if len(counts) > 1:
        one, other, *_ = counts.values()
        raise DataError(
            f"{_has(other)}, but {one.name} has {one.shape}. All fields need the same number of "
            "samples; check `axes`, or leave this file out of `files`."
        )
    return next(iter(counts))
