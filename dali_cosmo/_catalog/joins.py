"""Makes one group of those that differ only in a capture. Each is a *segment* of the join.

Its arrays are virtual ones, whose sources are the segments' arrays. With several axes, space is
joined first, so that each snapshot may be cut into slabs in its own way.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import integers
from dali_cosmo._catalog.groups import Group, as_number
from dali_cosmo._errors import DataError
from dali_cosmo._formats import virtual
from dali_cosmo._formats.declaration import GAP_FROM
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.paths import filled
from dali_cosmo._spec.schema import Schema


def with_static_parts(schema: Schema, groups: Sequence[Group]) -> Sequence[Group]:
    """Give the later segments of a join whatever static field or label only its first has."""
    if not any(group.absent for group in groups):
        return groups
    found = []
    for first, *later in in_series(groups, schema.join["t"], []):
        for why in first.absent.values():
            raise DataError(why)
        for group in later:
            group.fields.update({n: first.fields[n] for n in group.absent if n in first.fields})
            group.labels.update({n: first.labels[n] for n in group.absent if n in first.labels})
        found += [first, *later]
    return found


def joined(schema: Schema, groups: Sequence[Group]) -> Sequence[Group]:
    axes = sorted(schema.join, reverse=True)
    for done, axis in enumerate(axes, 1):
        series = in_series(groups, schema.join[axis], [schema.join[each] for each in axes[done:]])
        groups = [_join(schema, axis, segments) for segments in series]
    return groups


def number_of(segment: Group, capture: str) -> float:
    if (number := as_number(text := segment.captures[capture])) is None:
        raise DataError(
            f"{_named(segment)}: capture {capture} is {text!r:.60}, not a number, so `join` cannot "
            "put it in order. Capture only the digits, or leave it out."
        )
    return number


def in_series(groups: Sequence[Group], capture: str, others: Sequence[str]) -> list[list[Group]]:
    """The segments of each join, in order. They agree in the `others` of the joined captures."""
    found: dict[object, dict[float, Group]] = {}
    for group in groups:
        key = group.family, group.match, *(number_of(group, other) for other in others)
        twin = found.setdefault(key, {}).setdefault(number := number_of(group, capture), group)
        if twin is not group:
            raise DataError(
                f"{_named(twin)} and {_named(group)} both have {capture} = {number}, so `join` "
                "cannot put them in order. Leave one out."
            )
    return [[own[number] for number in sorted(own)] for own in found.values()]


def _named(segment: Group) -> str:
    return ": ".join(filter(None, [segment.path, filled(segment.match, segment.captures)]))


def _join(schema: Schema, axis: str, segments: Sequence[Group]) -> Group:
    fields: dict[str, list[StoredArray]] = {}
    made: dict[object, StoredArray] = {}  # fields that name one dataset share its join
    sizes = [1] * len(segments)
    for name, field in schema.fields.items():
        for at, entry in enumerate(field.entries):
            array, axes = segments[0].fields[name][at], entry.axes or ""
            is_new = axis == "t" and schema.gives_one_frame(field, entry)
            if is_new or axis in axes:
                axes = schema.joined_axes_of(field, entry) if is_new else axes
                if (key := (id(array), entry, is_new)) not in made:
                    arrays = [segment.fields[name][at] for segment in segments]
                    made[key] = _joined_array(arrays, axes, axis, is_new)
                array = made[key]
                if not is_new and len(array.sources) == len(segments):
                    sizes = [source.shape[axes.index(axis)] for source in array.sources]
            fields.setdefault(name, []).append(array)
    if axis == "t":
        return segments[0]._replace(fields=fields, segments=segments, frames=sizes)
    if schema.gaps != "ignore":
        _require_every_slab(segments, axis, schema.join[axis], sizes)
    return segments[0]._replace(fields=fields)


def _joined_array(arrays: Sequence[StoredArray], axes: str, axis: str, is_new: bool) -> StoredArray:
    at, first = axes.index(axis), arrays[0]
    if not is_new:  # a side file may hold the cells of several segments
        arrays = [next(same) for _, same in itertools.groupby(arrays, lambda array: array.key)]

    def others(shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:at] + shape[at + (not is_new) :]

    for array in {each.shape: each for each in arrays[::-1]}.values():
        if len(array.shape) != len(axes) - is_new or others(array.shape) != others(first.shape):
            beside = f"{first.path}: {first.name} has {first.shape}"
            raise DataError(
                f"{array.path}: {array.name} has shape {array.shape}, but "
                f"{beside if array is not first else f'`axes` names {len(axes) - is_new} axes'}. "
                f"The files of one `join` must have one shape, apart from {axis}. Leave it out."
            )
    sizes = integers([1] * len(arrays) if is_new else [array.shape[at] for array in arrays])
    shape = (*first.shape[:at], int(sizes.sum()), *first.shape[at + (not is_new) :])
    return first.but(
        shape=shape,
        obstacle=None,
        offset=0,
        chunks=(),
        filters=(),
        other_stamps=(),
        chunk_table=None,
        sources=tuple(arrays),
        mappings=virtual.joining(shape, at, sizes, is_new),
        joined_on=at,
    )


def _require_every_slab(
    segments: Sequence[Group], axis: str, capture: str, sizes: Sequence[int]
) -> None:
    """The captures either count the slabs, or give the cell at which each begins."""
    steps = np.diff([number_of(segment, capture) for segment in segments])
    if len(steps) and not np.array_equal(steps, sizes[:-1]):
        for at in np.flatnonzero(steps > GAP_FROM * steps.min()).tolist():
            raise DataError(
                f"{_named(segments[at + 1])} follows {_named(segments[at])}, so a slab on {axis} "
                "seems to be missing between them. Add it; or if the numbers are just uneven, "
                "write `gaps: ignore`."
            )
