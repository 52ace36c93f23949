"""Compares what files declare, so no sample arrives transposed, reversed or in other units."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dali_cosmo._catalog.groups import Group, LabelPart
from dali_cosmo._errors import DataError
from dali_cosmo._formats import measures
from dali_cosmo._formats.dimensions import UNKNOWN, Declaration, Dimension
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import SPACE

_SENSES = {1: "rises", -1: "falls"}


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
        part.table.declared for part in parts
    )


def compare(schema: Schema, groups: Sequence[Group]) -> dict[str, int]:
    """Raise where files disagree, and bring times to the first file's units.

    Gives 1 or -1 for each spatial axis whose coordinates rise or fall.
    """
    of_fields: list[Witness] = []
    for name, field in schema.fields.items():
        for at, axes in enumerate(field.dataset_axes):
            arrays = (group.fields[name][at] for group in groups)
            witnesses = _distinct(
                Witness(each.path, each.name, axes * is_alike, each.shape, each.declared)
                for array in arrays
                for each in (array, *array.sources)
                if each.declared
                for is_alike in [len(each.shape) == len(array.shape)]
            )
            _require_alike(f"fields.{name}", witnesses, field.unpack)
            of_fields += witnesses
    for name, label in schema.labels.items():
        for at in range(min(len(group.labels[name]) for group in groups)):
            if label.unpack:
                _in_one_time_unit(name, [group.labels[name] for group in groups], at)
            witnesses = _distinct(_of_label(group.labels[name][at] for group in groups))
            _require_alike(f"labels.{name}", witnesses, label.unpack)
    return _on_one_grid(of_fields)


def _of_label(parts: Iterable[LabelPart]) -> Iterator[Witness]:
    for part in parts:
        if declared := part.table.declared:
            count = len(declared.dimensions)
            axes = part.axes if part.axes and len(part.axes) == count else "n" + "c" * (count - 1)
            yield Witness(part.path, part.source, axes, part.values.shape, declared)


def _distinct(witnesses: Iterable[Witness]) -> list[Witness]:
    """One for each declaration, whatever its gaps."""
    firsts: dict[object, Witness] = {}
    for each in witnesses:
        firsts.setdefault(each.declared, each)
    exact, firsts = firsts.values(), {}
    for each in exact:
        firsts.setdefault((each.declared[:2], *(d[:-1] for d in each.declared.dimensions)), each)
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
    _senses(witnesses, "tc")


def _on_one_grid(witnesses: Sequence[Witness]) -> dict[str, int]:
    """For all fields' datasets, which share one crop."""
    firsts: dict[frozenset[str], tuple[dict[str, str], Witness]] = {}
    seams: dict[tuple[str, int], tuple[float, Witness]] = {}
    for other in witnesses:
        axes = {_meaning(each): axis for axis, each in other.on(SPACE).items()}
        first_axes, first = firsts.setdefault(frozenset(axes), (axes, other))
        if axes != first_axes and "" not in axes and len(axes) == len(other.on(SPACE)):
            raise DataError(
                f"{_with_dimensions(other)}, and `axes: {other.axes}`, but "
                f"{_with_dimensions(first)}, and `axes: {first.axes}`. So one would arrive "
                "transposed. Give each dimension one letter in all `axes`."
            )
        for axis, each in other.on(SPACE).items():
            if each.seam is not None:
                cells = other.shape[other.axes.index(axis)]
                seam, first = seams.setdefault((axis, cells), (each.seam, other))
                if 1 <= (each.seam - seam) % cells <= cells - 1:
                    raise DataError(
                        f"{each.name} begins at {each.seam * 360 / cells:g} degrees for {other}, "
                        f"but at {seam * 360 / cells:g} for {first}, so one would arrive shifted. "
                        "Roll it to match, or leave it out."
                    )
    return _senses(witnesses, SPACE)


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
        table, is_whole = part.table._replace(declared=declared), times.dtype.kind == "i"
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
