"""Compares what files declare, so no sample arrives transposed, reversed or in other units."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dali_cosmo._catalog.checks.coordinates import Stretch, first_difference
from dali_cosmo._catalog.scan.groups import Group, LabelPart
from dali_cosmo._errors import DataError
from dali_cosmo._formats.cf import units as measures
from dali_cosmo._formats.cf.coordinates import is_level
from dali_cosmo._formats.declaration import UNKNOWN, Declaration, Dimension
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import SPACE

_SENSES = {1: "rises", -1: "falls"}
_UNNAMED = re.compile(r".*dim_?[0-9]+")  # xarray and netCDF number each dataset's own from 0


class Witness(NamedTuple):
    """A dataset that declares something."""

    path: str
    name: str
    axes: str  # as the spec names them
    shape: Sequence[int]
    declared: Declaration

    def on(self, letters: str) -> dict[str, Dimension]:
        """Its dimensions on those of the spec's axes that it has."""
        pairs = zip(self.axes, self.declared.dimensions, strict=False)
        return {axis: each for axis, each in pairs if axis in letters}

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


def declares_anything(group: Group) -> bool:
    arrays = (array for own in group.fields.values() for array in own)
    parts = (part for own in group.labels.values() for part in own)
    return any(a.declared or any(s.declared for s in a.sources) for a in arrays) or any(
        part.table.declared or part.table.column_names for part in parts
    )


def compare(schema: Schema, groups: Sequence[Group]) -> dict[str, int]:
    """Raise where files disagree, and bring times to the first file's units.

    Gives 1 or -1 for each spatial axis whose coordinates rise or fall.
    """
    of_fields: list[Witness] = []
    of_labels: list[Witness] = []
    in_place: list[Witness] = []  # those that are not paired by position alone
    for name, field in schema.fields.items():
        for at, entry in enumerate(field.entries):
            axes = entry.axes or ""
            arrays = (group.fields[name][at] for group in groups if group.has(name))
            witnesses = _distinct(
                Witness(each.path, each.name, axes * is_alike, each.shape, each.declared)
                for array in arrays
                for each in (array, *array.sources)
                if each.declared
                for is_alike in [_has_same_axes(each, array, axes)]
            )
            _require_alike(f"fields.{name}", witnesses, field.is_unpacked)
            _require_same_channels(f"fields.{name}", witnesses, bool(entry.align))
            of_fields += witnesses
            in_place += witnesses if not entry.align else []
    for name, label in schema.labels.items():
        by_group = [group.labels[name] for group in groups if group.has(name)]
        for at in range(min(map(len, by_group))):
            if label.is_unpacked:
                _in_one_time_unit(name, by_group, at)
            witnesses = _distinct(_of_label(parts[at] for parts in by_group))
            _require_alike(f"labels.{name}", witnesses, label.is_unpacked)
            is_by_position = any(entry.align for entry in label.entries)
            _require_same_channels(f"labels.{name}", witnesses, is_by_position)
            _require_same_columns(f"labels.{name}", (parts[at] for parts in by_group))
            of_labels += witnesses
    _senses([*of_fields, *of_labels], "t")
    _require_same_letters(of_fields)
    _require_one_seam(in_place)
    return _senses(of_fields, SPACE)


def _has_same_axes(source: StoredArray, array: StoredArray, axes: str) -> bool:
    """Whether the source of a virtual dataset has all its axes, and all its channels."""
    return source is array or (
        len(source.shape) == len(array.shape)
        and all(source.shape[at] == array.shape[at] for at, axis in enumerate(axes) if axis == "c")
    )


def _of_label(parts: Iterable[LabelPart]) -> Iterator[Witness]:
    for part in parts:
        if declared := part.table.declared:
            count = len(declared.dimensions)
            axes = part.axes if part.axes and len(part.axes) == count else "n" + "c" * (count - 1)
            yield Witness(part.path, part.name, axes, part.values.shape, declared)


def _distinct(witnesses: Iterable[Witness]) -> list[Witness]:
    """One for each declaration, whatever its times and places."""
    firsts: dict[object, Witness] = {}
    for each in witnesses:
        dimensions = each.declared.dimensions
        lasting = (
            own if axis == "c" else (own.name, own.letter, own.sense, own.seam)
            for axis, own in itertools.zip_longest(each.axes[: len(dimensions)], dimensions)
        )
        firsts.setdefault((each.declared[:2], *lasting), each)
    return list(firsts.values())


def _require_alike(key: str, witnesses: Sequence[Witness], has_units: bool) -> None:
    """For one of the spec's datasets, over all files."""
    measured = [each for each in witnesses if each.declared.units and has_units]
    for other in measured[1:]:
        if not measures.are_same(measured[0].declared, other.declared):
            raise _other_units(key, measured[0], other)
    places: dict[str, tuple[int, Witness]] = {}
    for other in witnesses:
        meanings = [_meaning(each) for each in other.declared.dimensions if other.axes]
        for place, meaning in enumerate(meanings):
            if meaning and meanings.count(meaning) == 1:
                first_place, first = places.setdefault(meaning, (place, other))
                if place != first_place:
                    raise DataError(
                        f"{key}: {_with_dimensions(other)}, but {_with_dimensions(first)}, so one "
                        "would arrive transposed. Rewrite it in the other's order, or leave it out."
                    )
    _senses(witnesses, "c")


def _require_same_channels(key: str, witnesses: Sequence[Witness], is_by_position: bool) -> None:
    """A channel must have the same name, or the same level, in all samples."""
    firsts: dict[object, Stretch] = {}
    for witness in witnesses:
        for (place, auxiliary), other in _channel_coordinates(witness):
            has_words = bool(other.dimension.words)
            first = firsts.setdefault((place, auxiliary, has_words), other)
            if first_difference([first], [other]) is None or (is_by_position and not has_words):
                continue
            # Other numbers along the channels, such as their means, may differ from file to file.
            if has_words or not auxiliary or is_level(auxiliary) or _is_reordered(first, other):
                remedy = f"; or if they mean the same, write `align: position` in {key}"
                raise DataError(
                    f"{key}: {witness} has the channels ({_channels(other):.200}), but "
                    f"{first.dataset} in {first.path} has ({_channels(first):.200}). Rewrite it to "
                    f"match, or leave it out{remedy * (not has_words)}."
                )


def _channel_coordinates(witness: Witness) -> Iterator[tuple[tuple[int, str], Stretch]]:
    """Each with the place of its axis, and its name if it is an auxiliary one."""
    pairs = zip(witness.axes, witness.declared.dimensions, strict=False)
    for place, (axis, dimension) in enumerate(pairs):
        for own in (dimension, *dimension.auxiliaries) if axis == "c" else ():
            if cells := own.coordinates.cells if own.coordinates else len(own.words):
                auxiliary = "" if own is dimension else own.name
                yield (place, auxiliary), Stretch(own, cells, witness.path, witness.name)


def _is_reordered(one: Stretch, other: Stretch) -> bool:
    own, theirs = one.coordinates, other.coordinates
    return bool(own and theirs and sorted(own.values) == sorted(theirs.values))


def _require_same_columns(key: str, parts: Iterable[LabelPart]) -> None:
    """Columns that are taken by their places must not change places from one table to the next."""
    tables = {part.table.column_names: part for part in parts if part.table.column_names}
    for (own, first), (theirs, other) in itertools.product(
        list(tables.items())[:1], tables.items()
    ):
        for name, their_name in zip(own.taken, theirs.taken, strict=False):
            if name != their_name and (name in theirs.all or their_name in own.all):
                raise DataError(
                    f"{key}: {other.path} has the column {their_name!r:.60} where {first.path} has "
                    f"{name!r:.60}. Choose the `columns` by their names."
                )


def _channels(stretch: Stretch) -> str:
    own = stretch.coordinates
    if own is None:
        return ", ".join(stretch.dimension.words)
    return f"{', '.join(f'{value:g}' for value in own.values[:40])} {own.units}".strip()


def _require_same_letters(witnesses: Sequence[Witness]) -> None:
    """For all fields' datasets, which share one crop. Slices through other planes may differ."""
    known: dict[frozenset[tuple[str, str]], Witness] = {}
    for each in witnesses:
        pairs = [
            (_meaning(dimension), axis.replace("n", "t"))
            for axis, dimension in each.on("nt" + SPACE).items()
            if dimension.name and not _UNNAMED.fullmatch(dimension.name)
        ]
        if len(dict(pairs)) == len(pairs):
            known.setdefault(frozenset(pairs), each)
    for (own, first), (theirs, other) in itertools.combinations(known.items(), 2):
        fewer, more = sorted([own, theirs], key=len)
        if dict(fewer).keys() <= dict(more).keys() and not fewer <= more:
            raise DataError(
                f"{_with_dimensions(other)}, and `axes: {other.axes}`, but "
                f"{_with_dimensions(first)}, and `axes: {first.axes}`. So one would arrive "
                "transposed. Give each dimension one letter in all `axes`."
            )


def _require_one_seam(witnesses: Sequence[Witness]) -> None:
    """Staggered or finer grids may begin less than a cell apart."""
    firsts: dict[str, tuple[float, int, Witness]] = {}
    for other in witnesses:
        for axis, each in other.on(SPACE).items():
            if each.seam is not None:
                cells = other.shape[other.axes.index(axis)]
                seam, first_cells, first = firsts.setdefault(axis, (each.seam, cells, other))
                apart = abs((each.seam - seam + 180) % 360 - 180)
                if apart > 0.99 * 360 / min(cells, first_cells):
                    raise DataError(
                        f"{each.name} begins at {each.seam:g} degrees for {other}, but at {seam:g} "
                        f"for {first}, so one would arrive shifted. Roll it, or leave it out."
                    )


def _senses(witnesses: Sequence[Witness], letters: str) -> dict[str, int]:
    firsts: dict[str, tuple[Dimension, Witness]] = {}
    for other in witnesses:
        for axis, each in other.on(letters).items():
            known, first = firsts.setdefault(axis, (each, other)) if each.sense else (each, other)
            if each.sense != known.sense:
                raise DataError(
                    f"{each.name} {_SENSES[each.sense]} for {other}, but {known.name} "
                    f"{_SENSES[known.sense]} for {first}, so one would arrive reversed on {axis}. "
                    "Rewrite it in the other's order, or leave it out."
                )
    return {axis: each.sense for axis, (each, _) in firsts.items()}


def _in_one_time_unit(name: str, by_group: Sequence[list[LabelPart]], at: int) -> None:
    first: Witness | None = None
    for parts in by_group:
        part = parts[at]
        if not (own := part.table.declared) or not own.units:
            continue
        first = first or next(_of_label([part]))
        if own[:2] == first.declared[:2] or measures.are_same(own, first.declared):
            continue
        if (times := measures.times_in(first.declared, part.values, own)) is None:
            raise _other_units(f"labels.{name}", first, next(_of_label([part])))
        declared = own._replace(units=first.declared.units, calendar=first.declared.calendar)
        table, is_whole = (
            part.table._replace(declared=declared, is_packed=True),
            times.dtype.kind == "i",
        )
        parts[at] = part._replace(values=times, is_whole=is_whole, table=table)


def _other_units(key: str, first: Witness, other: Witness) -> DataError:
    one, another = (", ".join(filter(None, each.declared[:2])) for each in (first, other))
    return DataError(
        f"{key}: {other} is in {another!r:.80}, but {first} is in {one!r:.80}. Convert one, or "
        "leave it out. If they mean the same, correct the `units`, or write `unpack: false` to "
        "get the stored numbers."
    )


def _meaning(dimension: Dimension) -> str:
    """The same for `lat` and `latitude`."""
    return dimension.name.lower() if dimension.letter == UNKNOWN else dimension.letter


def _with_dimensions(witness: Witness) -> str:
    names = ", ".join(each.name or UNKNOWN for each in witness.declared.dimensions)
    return f"{witness} has the dimensions ({names})"
