"""The one rule for coordinates: what is put into one sample agrees on every axis that it shares.

That covers the files of a join, and a sample's fields and labels. Only `align: position` lifts it.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._catalog.checks import coordinates as rulers
from dali_cosmo._catalog.checks.coordinates import Ruler, Stretch
from dali_cosmo._catalog.scan.groups import Group, LabelPart
from dali_cosmo._errors import DataError
from dali_cosmo._formats.declaration import Declaration, Dimension, is_time
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.keys import LabelKeys
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import SPACE, within

_SAME_PLACE_WITHIN = 0.6  # cells; the faces of a staggered grid lie half a cell from its centres
_UNDECLARED = Dimension()


class Member(NamedTuple):
    """One of the datasets that make up a group's samples."""

    key: str  # of its field or label in the spec
    number: int  # among that one's datasets
    rulers: Mapping[str, Ruler]  # by axis
    resolution: int
    is_compared: bool


def members_of(schema: Schema, groups: Sequence[Group]) -> Iterator[list[Member]]:
    """For each group, once its joins and its datasets are found to agree."""
    entries = [
        (name, number, entry, field.resolution)
        for name, field in schema.fields.items()
        for number, entry in enumerate(field.entries)
    ]
    labels = [
        (name, label, all(entry.align is None for entry in label.entries))
        for name, label in schema.labels.items()
    ]
    # Where slabs may be missing, snapshots need not have the same ones.
    excused = "".join(schema.join.keys() - {"t"}) if schema.gaps == "ignore" else ""
    for group in groups:
        members = []
        for name, number, entry, resolution in entries:
            key, axes = f"fields.{name}", entry.axes or ""
            skipped = "ntc" + SPACE if entry.align else excused
            found = _of_array(key, group.fields[name][number], axes, skipped)
            found = {
                axis: ruler for axis, ruler in found.items() if axis[0] in axes.replace("c", "")
            }
            members.append(Member(key, number, found, resolution, not entry.align))
        for name, label, is_compared in labels:
            for number, found in enumerate(_of_label(name, label, group)):
                members.append(Member(f"labels.{name}", number, found, 1, is_compared))
        if members[1:]:
            _require_agreement(schema, [each for each in members if each.is_compared])
        yield members


def _declared_by(
    declared: Declaration | None, axes: str, shape: Sequence[int], path: str, dataset: str
) -> dict[str, Ruler]:
    """The rulers of one stored dataset, by axis.

    A snapshot's one time stands under t, its one level under a key such as "c level", and what
    else tells its rows apart under one such as "n seed".
    """
    dimensions = declared.dimensions if declared else ()
    if len(shape) < len(axes):  # a join gives it its t
        axes = axes.replace("t", "")
    found: dict[str, Ruler] = {
        axis: [Stretch(dimension or _UNDECLARED, cells, path, dataset)]
        for axis, cells, dimension in itertools.zip_longest(axes, shape, dimensions[: len(axes)])
        if axis not in (None, "c")
    }
    for level in declared.levels if declared else ():
        found[f"c {level.name}"] = [Stretch(level, 1, path, dataset)]
    for rows in found.get("n", ()):
        for auxiliary in rows.dimension.auxiliaries:
            found[f"n {auxiliary.name}"] = [rows._replace(dimension=auxiliary)]
    if "t" not in axes:
        found["t"] = [Stretch((declared and declared.instant) or _UNDECLARED, 1, path, dataset)]
    return found


def _of_array(key: str, array: StoredArray, axes: str, skipped: str) -> dict[str, Ruler]:
    """Those of a join follow each other along its axis, and must be the same on all others."""
    if len(array.shape) < len(axes):
        axes = axes.replace("t", "")
    along = array.concatenated_on
    if along is None or axes[along] == "c":
        return _declared_by(array.declared, axes, array.shape, array.path, array.name)
    axis, sources = axes[along], array.sources
    by_source = [_of_array(key, source, axes, skipped) for source in sources]
    found = {name: ruler for name, ruler in by_source[0].items() if name[0] != axis}
    found[axis] = [stretch for own in by_source for stretch in own[axis]]
    if any(one is other for one, other in itertools.pairwise(sources)):
        found[axis] = []  # a file's one value stands for each of its frames
    for shared in found.keys() - {axis} if axis != "n" else ():  # rows are separate samples
        each_ruler = [own[shared] for own in by_source if shared in own]
        found[shared] = first = next(filter(_has_coordinates, each_ruler), each_ruler[0])
        for other in each_ruler if shared[0] not in skipped else ():
            if (cell := rulers.first_difference(first, other)) is not None:
                raise _disagreement(key, shared, cell, (first, cell), (other, cell))
    return found


def _of_label(name: str, label: LabelKeys, group: Group) -> Iterator[dict[str, Ruler]]:
    """For each of its parts. Rows that samples share, or that are looked up, pair with none."""
    has_own_rows = label.row is None and label.repeat == 1
    segments = group.segments if label.is_timed and group.segments else [group]
    by_segment = [segment.labels[name] for segment in segments]
    for parts in zip(*by_segment, strict=False):
        if not parts[0].table.declared:
            continue
        # A side file may hold the frames of several segments.
        distinct = (next(same) for _, same in itertools.groupby(parts, lambda part: part[:2]))
        by_part = list(map(_of_part, distinct))
        found: dict[str, Ruler] = {}
        if "t" in (parts[0].axes or "") and (label.row is None or not group.segments):
            found["t"] = [stretch for own in by_part for stretch in own["t"]]
        if has_own_rows and "n" in by_part[0]:
            found |= {name: ruler for name, ruler in by_part[0].items() if name[0] == "n"}
        yield found


def _of_part(part: LabelPart) -> dict[str, Ruler]:
    shape = part.values.shape
    axes = ("n" + "c" * len(shape))[: len(shape)] if part.axes is None else part.axes
    declared = part.table.declared
    if declared and len(declared.dimensions) != len(axes):  # `columns` has taken an axis away
        declared = declared._replace(dimensions=_without_columns(declared, shape))
    return _declared_by(declared, axes, shape, part.path, part.name)


def _without_columns(declared: Declaration, shape: Sequence[int]) -> tuple[Dimension, ...]:
    """The dimensions whose coordinates have these lengths, if that tells them apart."""
    found = []
    for cells in shape:
        fitting = [d for d in declared.dimensions if d.coordinates and d.coordinates.cells == cells]
        found.append(fitting[0] if len(fitting) == 1 else _UNDECLARED)
    return tuple(found)


def _has_coordinates(ruler: Ruler) -> bool:
    return any(own.dimension.coordinates or own.dimension.words for own in ruler)


def _require_agreement(schema: Schema, members: Sequence[Member]) -> None:
    models: dict[object, Member] = {}
    for member in members:
        for axis, ruler in member.rulers.items():
            if not _has_coordinates(ruler):
                continue
            model = models.setdefault(_meaning(axis, ruler), member)
            is_same = model.resolution == member.resolution or axis not in SPACE
            if not (is_same and rulers.are_alike(model.rulers[axis], ruler)):
                _compare(schema, axis, model, member)


def _is_one_cell(ruler: Ruler) -> bool:
    return len(ruler) == 1 and ruler[0].cells == 1


def _meaning(axis: str, ruler: Ruler) -> object:
    """What two rulers must have in common to be compared.

    Rows may be numbered by unlike things, such as times in one file and runs in another, and two
    surface fields may lie at different heights.
    """
    if axis in SPACE and _is_one_cell(ruler):  # it may be repeated along the others' axis
        return axis, ruler[0].dimension.name, axis == "z" and ruler[0].dataset
    if axis != "n":
        return axis
    dimension = ruler[0].dimension
    has_dates = dimension.coordinates and is_time(dimension.coordinates.units)
    return axis, "t" if has_dates or dimension.letter == "t" else dimension.name.lower()


def _compare(schema: Schema, axis: str, model: Member, member: Member) -> None:
    one, other = model.rulers[axis], member.rulers[axis]
    resolutions = (model.resolution, member.resolution) if axis in SPACE else (1, 1)
    count = sum(stretch.cells for stretch in one) // resolutions[0]
    used = within(schema.region.get(axis, [0, None]), min(count, schema.periods.get(axis, count)))
    cells = slice(used.start, used.stop, used.step)
    if axis not in SPACE or _is_one_cell(one):
        cell = rulers.first_difference(one, other, cells)
    elif (apart := rulers.offsets(one, other, resolutions)) is not None:
        is_far = abs(apart[cells]) > _SAME_PLACE_WITHIN
        cell = used[int(np.argmax(is_far))] if is_far.any() else None
    else:
        cell = None
    if cell is not None:
        places = (one, cell * resolutions[0]), (other, cell * resolutions[1])
        raise _disagreement(member.key, axis, cell, *places)


def _disagreement(
    key: str, axis: str, cell: int, one: tuple[Ruler, int], other: tuple[Ruler, int]
) -> DataError:
    where = {"n": "row", "t": "frame"}.get(axis[0], "cell")
    place = f"at {where} {cell} of {axis[0]}, " * (axis[0] != "c")
    return DataError(
        f"{key}: {place}{rulers.described(*other)}, but "
        f"{rulers.described(*one)}, so one sample would hold both. Name files that belong "
        f"together; or to pair them by position all the same, write `align: position` in {key}."
    )
