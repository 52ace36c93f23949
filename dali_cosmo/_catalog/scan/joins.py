"""Makes one group of those that differ only in a capture. Each is a *segment* of the join.

Its arrays are virtual ones, whose sources are the segments' arrays. With several axes, space is
joined first, so that each snapshot may be cut into slabs in its own way.
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from dali_cosmo._arrays import integers
from dali_cosmo._catalog.checks.missing_segments import (
    Box,
    require_no_missing_slab,
    require_same_slabs,
)
from dali_cosmo._catalog.scan.groups import Group, as_number
from dali_cosmo._errors import DataError
from dali_cosmo._formats import virtual
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.dates import is_packed_date, seconds_at
from dali_cosmo._spec.paths import filled
from dali_cosmo._spec.schema import Schema


def joined(schema: Schema, groups: Sequence[Group]) -> Sequence[Group]:
    axes, by = sorted(schema.join, reverse=True), schema.joined_by
    boxes: dict[str, list[Box]] = {}
    for done, axis in enumerate(axes, 1):
        series = in_series(groups, by[axis], [by[each] for each in axes[done:]])
        groups = [_join(schema, axis, segments) for segments in series]
        if axis != "t" and schema.gaps != "ignore":
            boxes[axis] = list(_boxes(schema, axis, series, groups))
    for why in (why for group in groups for why in group.absent.values()):
        raise DataError(why)
    for axis, own in boxes.items():
        require_same_slabs(axis, own)
    return groups


def numbers_of(segments: Sequence[Group], captures: Sequence[str]) -> list[float]:
    """Their places in a join. All count as dates or none does, or 1980 would precede 1979-07."""
    texts = [_text_of(segment, captures) for segment in segments]
    numbers = list(map(as_number, texts))
    if _are_dates(texts, numbers):
        numbers = list(map(seconds_at, texts))
    if odd := [at for at, number in enumerate(numbers) if number is None]:
        at = min(odd, key=lambda at: as_number(texts[at]) is not None)
        cause = "a number or a date" if as_number(texts[at]) is None else "a date like the others,"
        raise DataError(
            f"{_named(segments[at])}: capture {'-'.join(captures)} is {texts[at]!r:.60}, not "
            f"{cause} such as 2019-10-01, so `join` cannot put it in order. Capture only that "
            "part, or each part of a date, as in `join: {t: [year, month]}`."
        )
    return [number for number in numbers if number is not None]


def has_dates(segments: Sequence[Group], captures: Sequence[str]) -> bool:
    texts = [_text_of(segment, captures) for segment in segments]
    return _are_dates(texts, map(as_number, texts))


def _are_dates(texts: Sequence[str], numbers: Iterable[float | None]) -> bool:
    return None in numbers or all(map(is_packed_date, texts))


def _boxes(
    schema: Schema, axis: str, series: Sequence[Sequence[Group]], groups: Sequence[Group]
) -> Iterator[Box]:
    datasets = [
        (name, number, axes.index(axis))
        for name, field in schema.fields.items()
        for number, axes in enumerate(field.dataset_axes)
        if axis in axes
    ]
    for segments, group in zip(series, groups, strict=True):
        for name, number, at in [own for own in datasets if group.has(own[0])][:1]:
            cells = group.fields[name][number].shape[at] // schema.fields[name].resolution
            numbers = numbers_of(segments, schema.joined_by[axis])
            yield Box(group.path, (group.family, group.match), numbers, cells)


def _text_of(segment: Group, captures: Sequence[str]) -> str:
    return "-".join(segment.captures[each] for each in captures)


def in_series(
    groups: Sequence[Group], captures: Sequence[str], others: Sequence[Sequence[str]]
) -> list[list[Group]]:
    """The segments of each join, in order. They agree in the `others` of the joined captures."""
    found: dict[object, list[Group]] = {}
    for group, *numbers in zip(groups, *(numbers_of(groups, each) for each in others), strict=True):
        found.setdefault((group.family, group.match, *numbers), []).append(group)
    return [_in_order(segments, captures) for segments in found.values()]


def _in_order(segments: Sequence[Group], captures: Sequence[str]) -> list[Group]:
    found: dict[float, Group] = {}
    for number, segment in zip(numbers_of(segments, captures), segments, strict=True):
        if (twin := found.setdefault(number, segment)) is not segment:
            raise DataError(
                f"{_named(twin)} and {_named(segment)} both have {'-'.join(captures)} = "
                f"{_text_of(segment, captures)}, so `join` cannot put them in order. Leave one out."
            )
    return [found[number] for number in sorted(found)]


def _named(segment: Group) -> str:
    return ": ".join(filter(None, [segment.path, filled(segment.match, segment.captures)]))


class _Dataset(NamedTuple):
    """One of a field's, in each segment."""

    field: str
    number: int
    arrays: list[StoredArray]
    axes: str  # once it is joined
    is_new: bool  # whether the axis is one that only the join gives it
    resolution: int


def _join(schema: Schema, axis: str, segments: Sequence[Group]) -> Group:
    first, absent = segments[0], dict(segments[0].absent)
    for name, why in (each for segment in segments for each in segment.absent.items()):
        keys = schema.fields.get(name) or schema.labels[name]
        if keys.is_timed if axis == "t" else name in schema.fields:
            absent.setdefault(name, why)
    fields = {name: list(own) for name, own in first.fields.items()}
    datasets = list(_datasets(schema, axis, segments, absent))
    made: dict[object, StoredArray] = {}  # fields that name one dataset share its join
    sizes: list[float] | None = None
    for own in sorted(datasets, key=lambda each: each.is_new):
        if (key := (id(own.arrays[0]), id(own.arrays[-1]), own.axes, own.is_new)) not in made:
            arrays = own.arrays
            if own.is_new and sizes:  # it stands for each frame of its file
                arrays = [
                    a for a, size in zip(arrays, sizes, strict=True) for _ in range(int(size))
                ]
            made[key] = _joined_array(arrays or own.arrays, own.axes, axis, own.is_new)
        fields[own.field][own.number] = array = made[key]
        if not own.is_new and len(array.sources) == len(segments):
            sizes = _same_sizes(own, axis, sizes)
    sizes = sizes or [1] * len(segments)
    _require_same_totals(axis, [(own, fields[own.field][own.number]) for own in datasets])
    if axis == "t":
        frames = list(map(int, sizes))
        return first._replace(fields=fields, absent=absent, segments=segments, frames=frames)
    if schema.gaps != "ignore" and datasets:
        numbers = numbers_of(segments, schema.joined_by[axis])
        slabs = [(own.arrays, own.axes.index(axis)) for own in datasets]
        require_no_missing_slab(
            axis, numbers, [own for own in slabs if own[0][0] is not own[0][-1]]
        )
    return first._replace(fields=fields, absent=absent)


def _datasets(
    schema: Schema, axis: str, segments: Sequence[Group], absent: Container[str]
) -> Iterator[_Dataset]:
    """Those that are joined. The others come from the first segment."""
    for name, field in schema.fields.items():
        for at, entry in enumerate(() if name in absent else field.entries):
            is_new = axis == "t" and schema.gives_one_frame(field, entry)
            axes = schema.joined_axes_of(field, entry) if is_new else entry.axes or ""
            if axis in axes:
                arrays = [segment.fields[name][at] for segment in segments]
                yield _Dataset(
                    name, at, arrays, axes, is_new, 1 if axis == "t" else field.resolution
                )


def _same_sizes(own: _Dataset, axis: str, known: list[float] | None) -> list[float]:
    """Its size in each segment. If another's differed, the two would drift apart."""
    sizes = [array.shape[own.axes.index(axis)] / own.resolution for array in own.arrays]
    for array, size, other in zip(own.arrays, sizes, known or sizes, strict=True):
        if size != other:
            raise DataError(
                f"{array.path}: {array.name} has {size * own.resolution:g} {_cells(axis)}, but "
                f"another field has {other * own.resolution:g} there. In a `join`, all need the "
                "same number in each file."
            )
    return sizes


def _require_same_totals(axis: str, joined: Sequence[tuple[_Dataset, StoredArray]]) -> None:
    totals = {array.shape[own.axes.index(axis)] / own.resolution: array for own, array in joined}
    if len(totals) > 1:
        (one, first), (other, second), *_ = totals.items()
        raise DataError(
            f"{second.path}: {second.name} has {other:g} {_cells(axis)} in all, but {first.name} "
            f"has {one:g} in the join from {first.path} on. Is a file missing?"
        )


def _cells(axis: str) -> str:
    return "frames" if axis == "t" else f"cells on {axis}"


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
        other_file_versions=(),
        chunk_table=None,
        chunk_files=None,
        sources=tuple(arrays),
        mappings=virtual.joining(shape, at, sizes, is_new),
        joined_on=at,
    )
