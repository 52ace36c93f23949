"""Pairs each label's stored values with the trajectories and their frames."""

import itertools
import math
import re
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.checks.shapes import Dataset, datasets_of, frames_in_region
from dali_cosmo._catalog.fields.timeline import Timeline
from dali_cosmo._catalog.labels.values import Parts, concatenated
from dali_cosmo._catalog.scan.groups import Group, LabelPart, as_number, how_to_leave_out
from dali_cosmo._errors import DataError, SpecError, brief
from dali_cosmo._spec.keys import LabelKeys
from dali_cosmo._spec.paths import filled
from dali_cosmo._spec.schema import Schema

_Keys = dict[object, list[int]]  # the rows that hold each value of a label's `key`


def raw_rows(
    schema: Schema, name: str, groups: Sequence[Group], rows: Sequence[int], timeline: Timeline
) -> list[Parts]:
    """Each group's stored label values, with the axes: trajectories, frames (if any), columns."""
    label, tables, first_shape = schema.labels[name], [], None
    _require_axes_if_ambiguous(schema, name, groups)
    if label.row is not None and label.key is None:
        _require_rows_in_place(name, label, groups)
    pairing, is_timed = _Pairing(schema, name, groups[0]), label.is_timed
    spans = zip(timeline.starts.tolist(), timeline.lengths.tolist(), strict=True)
    for group, count, (start, length) in zip(groups, rows, spans, strict=True):
        leading = (count, length) if is_timed else (count,)
        parts = [pairing.values(group, at, leading, start) for at in range(len(group.labels[name]))]
        shape = parts[0].shape[len(leading) :]
        if label.is_joined or parts[1:]:
            parts = [p.reshape(*leading, math.prod(p.shape[len(leading) :])) for p in parts]
            shape = (sum(part.shape[-1] for part in parts),)
        first_shape = shape if first_shape is None else first_shape
        if shape != first_shape:
            raise DataError(
                f"{group.path}: {name} gives labels of shape {shape}, but "
                f"{groups[0].path} gives {first_shape}. Labels must have one shape; "
                f"{how_to_leave_out(group, groups)}."
            )
        tables.append(parts)
    return tables


class _Pairing:
    def __init__(self, schema: Schema, name: str, first: Group) -> None:
        self._schema, self._name, self._first = schema, name, first
        label = self._label = schema.labels[name]
        has_rows = any("n" in field.joined_axes for field in schema.fields.values())
        self._has_rows = (has_rows and not label.attribute) or label.row is not None
        self._has_rows |= label.repeat > 1
        self._indexes: dict[int, _Keys] = {}  # many groups may share a table

    def values(self, group: Group, at: int, leading: tuple[int, ...], start: int) -> Array:
        """One of the label's parts, with the `leading` sizes of n and perhaps t."""
        part = group.labels[self._name][at]
        if group.segments and leading[1:]:
            values, axes = self._joined(group, at, leading[0]), "t"
        else:
            values, axes = self._of_trajectories(group, part, leading[0])
        try:
            return _by_frame(self._schema, values, axes, leading, start)
        except ValueError as cause:
            if group.segments:
                part = part._replace(name=f"{part.name}, joined,", values=values[0])
            raise self._error(group, part, cause) from None

    def _joined(self, group: Group, at: int, count: int) -> Array:
        """Values without t stand for each frame of their file."""
        name, model = self._name, group.labels[self._name]
        if "t" in (model[at].axes or ""):  # a side file may hold the frames of several segments

            def source(own: Group) -> object:
                return [p[:2] for p in own.labels[name]], filled(str(self._label.row), own.captures)

            segments = [next(same) for _, same in itertools.groupby(group.segments, source)]
        else:
            segments = list(group.segments)
        found: list[Array] = []
        for own in segments:
            if is_alike := len(parts := own.labels[name]) == len(model):
                values, axes = self._of_trajectories(own, parts[at], count)
                found.append(values if "t" in axes else values[:, None])
            if not is_alike or found[-1].shape[2:] != found[0].shape[2:]:
                raise DataError(
                    f"{own.path}: {name} has shape {parts[0].values.shape}, but in {group.path} it "
                    f"has {model[0].values.shape}. Labels must have one shape; leave it out."
                )
        if "t" not in axes:
            return concatenated(found, 1).repeat(group.frames, 1)
        counts, is_in_each = [each.shape[1] for each in found], len(found) == len(group.frames)
        pairs = (
            zip(counts, group.frames, strict=True)
            if is_in_each
            else [(sum(counts), sum(group.frames))]
        )
        for own, (count, frames) in zip(segments, pairs, strict=False):
            if count != frames:
                part, where = own.labels[name][at], "in that file" if is_in_each else "in the join"
                raise DataError(
                    f"labels.{name}: {part.path}: {part.name} has {count} frames, but the fields "
                    f"have {frames} {where}. Check `axes`; to look a snapshot up in a table, write "
                    '`row: "{capture}"`.'
                )
        return concatenated(found, 1)

    def _of_trajectories(self, group: Group, part: LabelPart, count: int) -> tuple[Array, str]:
        try:
            values, axes = _in_order(part, self._has_rows)
            keys = self._rows_by_key(part)
            return _by_trajectory(self._schema, self._label, group, values, axes, count, keys), axes
        except ValueError as cause:
            raise self._error(group, part, cause) from None

    def _rows_by_key(self, part: LabelPart) -> _Keys | None:
        if (keys := part.table.keys) is not None and id(keys) not in self._indexes:
            for row, word in enumerate(keys.ravel().tolist()):
                self._indexes.setdefault(id(keys), {}).setdefault(as_key(word), []).append(row)
        return self._indexes.get(id(keys))

    def _error(self, group: Group, part: LabelPart, cause: ValueError) -> Exception:
        label, size = self._label, f"shape {part.values.shape}"
        key = "axes" if label.axes is not None else label.kinds[0]
        if label.columns is not None or not label.paths[0]:
            size = f"{len(part.values)} rows" if part.values.ndim == 1 else size
        for _, line, is_comment in part.table.omitted[:1]:
            size += f" (line {line} is {'commented out' if is_comment else 'empty'})"
        error = SpecError if group.captures is self._first.captures else DataError
        return error(f"labels.{self._name}.{key}: {part.path}: {part.name} has {size}, but {cause}")


def as_key(word: str) -> object:
    """The same for 7, 007 and 7.0."""
    number = as_number(word)
    return word if number is None else int(number) if number % 1 == 0 else number


def _in_order(part: LabelPart, has_rows: bool) -> tuple[Array, str]:
    """The part's values, transposed so that n and t come first, and the letters of its axes."""
    if part.axes is None:
        return part.values, "n" * (has_rows or part.is_table)
    if len(part.axes) != part.values.ndim:
        raise ValueError(f"{part.axes!r} names {len(part.axes)} axes. Give one letter for each.")
    order = sorted(range(len(axes := part.axes)), key=lambda at: "ntc".index(axes[at]))
    return part.values.transpose(order), axes


def _by_trajectory(
    schema: Schema,
    label: LabelKeys,
    group: Group,
    values: Array,
    axes: str,
    count: int,
    keys: _Keys | None,
) -> Array:
    """The label's values with one row per trajectory, or a single row that they all share."""
    if "n" not in axes and (label.row is not None or label.repeat > 1):
        raise ValueError("`row` and `repeat` need rows. Put n in `axes`.")
    if "n" not in axes:
        return values[None]
    stored = len(values) if values.ndim else 0
    if label.row is not None:
        row = filled(str(label.row), group.captures)
        if keys is not None:
            if len(found := keys.get(as_key(row), [])) != 1:
                raise ValueError(
                    f"{group.path} asks for {row!r:.60}, which the column {label.key!r} holds "
                    f"{f'in the rows {brief(found)}' if found else 'nowhere'}. It must stand once."
                )
            return values[found[0] : found[0] + 1]
        if not re.fullmatch("[0-9]+", row) or int(row) >= stored:
            raise ValueError(
                f"{group.path} asks for row {row!r}. Rows count from 0, so use 0 to {stored - 1}."
            )
        return values[int(row) : int(row) + 1]
    if values.ndim and stored * label.repeat == count:
        return values.repeat(label.repeat, 0) if label.repeat > 1 else values
    what = "trajectories" if schema.is_timed else "samples"
    need = f"{count} {what} in {group.path}. A label needs one row for each"
    raise ValueError(
        f"the fields have {need}{f' {label.repeat}' * (label.repeat > 1)}."
        + _hint(schema, label, values.shape, count)
    )


def _hint(schema: Schema, label: LabelKeys, shape: tuple[int, ...], count: int) -> str:
    if label.axes is None and shape[1:] == (count,):
        return " If its samples come last, write `axes: cn`."
    if label.axes is None and schema.is_timed:
        return " If it runs along time, write `axes: t`."
    if shape and 0 < shape[0] < count and count % shape[0] == 0:
        each = count // shape[0]
        return (
            f" Is this the whole table? `repeat: {each}` would give samples 0 to {each - 1} its "
            f"first row, the next {each} its second, and so on. Write that only if it is so."
        )
    if label.file and shape and shape[0] > count:
        return ' To pick a row by the file\'s name, write `row: "{capture}"`; for all, `axes: c`.'
    return ""


def _by_frame(
    schema: Schema, values: Array, axes: str, leading: tuple[int, ...], start: int
) -> Array:
    """Cut the values to the region's frames, and broadcast them to the `leading` n and t sizes."""
    if "t" in axes:
        cells = frames_in_region(schema, values.shape[1])
        if len(cells) != leading[1] or (cells and cells.start != start):
            raise ValueError(
                f"the fields have {leading[1]} frames there. Check `axes`, or give a `region` on t "
                "that both hold."
            )
        values = values[:, cells.start : cells.stop : cells.step]
    elif leading[1:]:
        values = values[:, None]
    shape = leading + values.shape[len(leading) :]
    return values if values.shape == shape else np.broadcast_to(values, shape)


def _require_rows_in_place(name: str, label: LabelKeys, groups: Sequence[Group]) -> None:
    """Where rows are counted, a line that gives none would move all later ones up."""
    last_asked: dict[str, tuple[int, LabelPart]] = {}
    for group in (segment for own in groups for segment in own.segments or [own]):
        for part in (part for part in group.labels.get(name, ()) if part.table.omitted):
            if (asked := filled(str(label.row), group.captures)).isdecimal():
                last = last_asked.get(part.path, (-1, part))[0]
                last_asked[part.path] = max(last, int(asked)), part
    for last, part in last_asked.values():
        # An empty row stood for no sample if the other rows are just as many as the samples.
        fits = last == len(part.values) - 1
        for row, line, is_comment in part.table.omitted:
            if row <= last and (is_comment or not fits):
                raise SpecError(
                    f"labels.{name}.row: {part.path}: line {line} is "
                    f"{'a row that is commented out' if is_comment else 'an empty row'}, but `row` "
                    "counts rows, so later samples could get a neighbour's labels. Look rows up "
                    "by a `key` column; or delete the line, if no sample has its number."
                )


def _require_axes_if_ambiguous(schema: Schema, name: str, groups: Sequence[Group]) -> None:
    stored = (axes for field in schema.fields.values() for axes in field.dataset_axes)
    # A program that stores the fields' samples last, such as MATLAB, does so for labels too.
    may_be_last = not schema.labels[name].attribute and any(axes.endswith("n") for axes in stored)
    is_given = all(part.has_given_axes for part in groups[0].labels[name])
    if is_given or not (may_be_last or schema.is_timed):
        return
    frames = [set(map(_frames_in_a_file, each)) - {0} for each in datasets_of(schema, groups)]
    for parts in zip(*(group.labels[name] for group in groups), strict=False):
        first, shapes = parts[0], [part.values.shape for part in parts]
        has = f"labels.{name}.axes: {first.name} in {first.path} has shape {shapes[0]}"
        if first.has_given_axes:
            continue
        if may_be_last and all(len(each) > 1 and each[0] == each[-1] > 1 for each in shapes):
            columns = "c" * (len(shapes[0]) - 1)
            raise SpecError(
                f"{has}, and the fields have their samples last, so either end could count the "
                f"samples. Write `axes: {columns}n` if they come last here too, or else "
                f"`axes: n{columns}`."
            )
        if all(own & set(shape) - {1} for own, shape in zip(frames, shapes, strict=True)):
            raise SpecError(
                f"{has}, and a trajectory has {min(frames[0])} frames, so it may run along time. "
                "Name its axes, of n, t and c, as in `axes: t` or `axes: nc`."
            )


def _frames_in_a_file(dataset: Dataset) -> int:
    """In the first of a join. 0 if that has no t."""
    shape = dataset.array.segments()[0].shape
    has_time = "t" in dataset.axes and len(shape) == len(dataset.axes)
    return shape[dataset.axes.index("t")] if has_time else 0
