"""Checks that the stored datasets agree with the spec's axes and with each other."""

from collections.abc import Sequence

from dali_cosmo._catalog.scan import Group
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._hdf5.storage import Storage
from dali_cosmo._spec.schema import Schema


def sizes_of(storage: Storage, axes: str) -> dict[str, int]:
    return dict(zip(axes, storage.shape, strict=True))


def count_rows(schema: Schema, groups: Sequence[Group]) -> list[int]:
    """The number of samples in each group."""
    _check_first(schema, groups[0])
    return [_rows(schema, group, groups[0]) for group in groups]


def _has(storage: Storage) -> str:
    return f"{storage.path}: {storage.name} has shape {storage.shape}"


def _check_first(schema: Schema, group: Group) -> None:
    seen: tuple[Storage, dict[str, int]] | None = None
    for name, field in schema.fields.items():
        for storage in group.fields[name]:
            if len(storage.shape) != len(field.axes):
                raise SpecError(
                    f"fields.{name}.axes: {field.axes!r} names {len(field.axes)} axes, but "
                    f"{_has(storage)}. Give one letter for each of its {len(storage.shape)} axes."
                )
            sizes = sizes_of(storage, field.axes)
            if 0 in (size for axis, size in sizes.items() if axis != "n"):
                raise DataError(f"{_has(storage)}, so its samples are empty. Name another dataset.")
            extents = {axis: sizes[axis] for axis in field.space}
            seen = seen or (storage, extents)
            if extents != seen[1]:
                raise SpecError(
                    f"fields.{name}.dataset: {storage.name} has the extents {extents} in "
                    f"{storage.path}, but {seen[0].name} has {seen[1]}. All fields share one crop, "
                    "so their extents must be equal: check `axes`, or use two specs."
                )


def _rows(schema: Schema, group: Group, first: Group) -> int:
    counts: dict[int, Storage] = {}
    for name, field in schema.fields.items():
        for storage, model in zip(group.fields[name], first.fields[name], strict=True):
            sizes = sizes_of(storage, field.axes) if len(storage.shape) == len(field.axes) else {}
            if {**sizes, "n": 0} != {**sizes_of(model, field.axes), "n": 0}:
                raise DataError(
                    f"{_has(storage)}, but {_has(model)}. Samples must have one shape; leave this "
                    "file out of `files`."
                )
            counts.setdefault(sizes.get("n", 1), storage)
    if len(counts) > 1:
        one, other, *_ = counts.values()
        raise DataError(
            f"{_has(other)}, but {one.name} has {one.shape}. All fields need the same number of "
            "samples; check `axes`, or leave this file out of `files`."
        )
    return next(iter(counts))
