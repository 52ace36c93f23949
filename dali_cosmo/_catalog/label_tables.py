"""Pairs each label's stored values with the trajectories and their frames."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, Slot, integers
from dali_cosmo._catalog import labels
from dali_cosmo._catalog.groups import Group, LabelPart, as_number, how_to_leave_out
from dali_cosmo._catalog.labels import Parts
from dali_cosmo._catalog.shapes import datasets_of, frames_in_region
from dali_cosmo._catalog.timeline import Timeline
from dali_cosmo._errors import DataError, SpecError, brief, warn
from dali_cosmo._spec.keys import LabelKeys
from dali_cosmo._spec.paths import filled
from dali_cosmo._spec.schema import Schema

_Keys = dict[object, list[int]]  # the rows that hold each value of a label's `key`


@dataclasses.dataclass(frozen=True)
class LabelTable:
    values: Array  # a row per trajectory
    num_classes: int | None
    is_packed: bool  # whether `unpack` matters to it

    def slot(self, name: str) -> Slot:
        return Slot(name, self.values.shape[1:], self.values.dtype)

    def at(self, trajectory: Array, first_frame: Array) -> Array:
        return np.asarray(self.values[trajectory])

    def of_some(self, trajectories: Array) -> "LabelTable":
        return dataclasses.replace(self, values=self.values[trajectories])


@dataclasses.dataclass(frozen=True)
class TimedTable(LabelTable):
    """A label that changes in time, so that `values` has a row per frame."""

    starts: Array  # for each trajectory: the row of its first frame
    frames: Array  # offsets from a sample's first frame; a scalar if t is not delivered

    def slot(self, name: str) -> Slot:
        return Slot(name, self.frames.shape + self.values.shape[1:], self.values.dtype)

    def at(self, trajectory: Array, first_frame: Array) -> Array:
        rows = np.add.outer(self.starts[trajectory] + first_frame, self.frames)
        return np.asarray(self.values[rows])

    def of_some(self, trajectories: Array) -> "TimedTable":
        return dataclasses.replace(self, starts=self.starts[trajectories])


class Labels(NamedTuple):
    kept: Array  # the stored rows that every `keep` allows, counted over all groups
    tables: dict[str, LabelTable]
    stored: dict[str, list[Parts]]  # for labels without time: each group's kept values


def read_labels(
    schema: Schema, groups: Sequence[Group], rows: Sequence[int], timeline: Timeline
) -> Labels:
    raw = {name: _raw_rows(schema, name, groups, rows, timeline) for name in schema.labels}
    masks = [np.ones(count, bool) for count in rows]
    for name, label in schema.labels.items():
        if label.keep is not None:
            for mask, parts in zip(masks, raw[name], strict=True):
                mask &= labels.is_kept(label.keep, parts)
            if not any(mask.any() for mask in masks):
                found = np.concatenate([part.ravel() for parts in raw[name] for part in parts])
                raise SpecError(
                    f"labels.{name}.keep: {label.keep} keeps no sample; the values run from "
                    f"{found.min()} to {found.max()}. Widen it."
                    + " A trajectory is kept only if all its frames are inside; `region` takes "
                    "some of them." * label.is_timed
                )
            if label.is_timed:
                _warn_of_partly_kept(name, label.keep, groups, raw[name])
    is_narrowed = any(label.keep is not None for label in schema.labels.values())
    tables, stored = {}, {}
    for name, label in schema.labels.items():
        kept = raw[name]
        if label.is_timed:
            tables[name] = _timed_table(schema, name, groups, kept, masks, timeline)
            continue
        if is_narrowed:
            kept = [[part[mask] for part in parts] for parts, mask in zip(kept, masks, strict=True)]
        tables[name], stored[name] = LabelTable(*labels.finish(name, label, groups, kept)), kept
    return Labels(np.flatnonzero(np.concatenate(masks)), tables, stored)


def _warn_of_partly_kept(
    name: str, keep: Sequence[float], groups: Sequence[Group], raw: Sequence[Parts]
) -> None:
    counts = []
    for parts in raw:
        inside = labels.is_kept(keep, parts, leading=2)
        counts.append(np.count_nonzero(inside.any(1) & ~inside.all(1)))
    if any(counts):
        warn(
            f"labels.{name}.keep: {sum(counts):,} trajectories lie only partly inside {keep}, and "
            f"are left out; the first is in {groups[np.flatnonzero(counts)[0]].path}. To take "
            "some of a trajectory's frames, give a `region` on t."
        )


def _timed_table(
    schema: Schema,
    name: str,
    groups: Sequence[Group],
    raw: Sequence[Parts],
    masks: Sequence[Array],
    timeline: Timeline,
) -> LabelTable:
    label, by_frame, starts, total = schema.labels[name], [], [], 0
    for parts, mask, length in zip(raw, masks, timeline.lengths.tolist(), strict=True):
        kept = np.flatnonzero(mask)
        # What all of a group's trajectories share, such as the times, is stored once.
        is_shared = not any(part.strides[0] for part in parts)
        starts.append(total + np.arange(len(kept)) * (0 if is_shared else length))
        kept = kept[:1] if is_shared else kept
        by_frame.append([p[kept].reshape(len(kept) * length, *p.shape[2:]) for p in parts])
        total += len(kept) * length
    frames = integers(timeline.frames_of(label))
    finished = labels.finish(name, label, groups, by_frame)
    frames = frames if schema.delivers_time(label) else frames.reshape(())
    return TimedTable(*finished, np.concatenate(starts), frames)


def _raw_rows(
    schema: Schema, name: str, groups: Sequence[Group], rows: Sequence[int], timeline: Timeline
) -> list[Parts]:
    """Each group's stored label values, with the axes: trajectories, frames (if any), columns."""
    label, tables, first_shape = schema.labels[name], [], None
    has_rows = any("n" in field.joined_axes for field in schema.fields.values())
    has_rows = (has_rows and not label.attribute) or label.row is not None or label.repeat > 1
    is_timed = label.is_timed
    _require_axes_if_ambiguous(schema, name, groups)
    indexes: dict[int, _Keys] = {}  # many groups may share a table

    def find(part: LabelPart) -> _Keys | None:
        if (keys := part.table.keys) is not None and id(keys) not in indexes:
            for row, word in enumerate(keys.ravel().tolist()):
                indexes.setdefault(id(keys), {}).setdefault(as_key(word), []).append(row)
        return indexes.get(id(keys))

    spans = zip(timeline.starts.tolist(), timeline.lengths.tolist(), strict=True)
    for group, count, (start, length) in zip(groups, rows, spans, strict=True):
        error = SpecError if group is groups[0] else DataError
        leading = (count, length) if is_timed else (count,)
        parts = []
        for part in group.labels[name]:
            try:
                values, axes = _in_order(part, has_rows)
                values = _by_trajectory(schema, label, group, values, axes, count, find(part))
                parts.append(_by_frame(schema, values, axes, leading, start))
            except ValueError as cause:
                key = "axes" if label.axes is not None else label.kinds[0]
                size = f"shape {part.values.shape}"
                if label.columns is not None or not label.paths[0]:
                    size = f"{len(part.values)} rows" if part.values.ndim == 1 else size
                raise error(
                    f"labels.{name}.{key}: {part.path}: {part.name} has {size}, but {cause}"
                ) from None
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
        return f" If neighbours share a row, write `repeat: {count // shape[0]}`."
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


def _require_axes_if_ambiguous(schema: Schema, name: str, groups: Sequence[Group]) -> None:
    stored = (axes for field in schema.fields.values() for axes in field.dataset_axes)
    # A program that stores the fields' samples last, such as MATLAB, does so for labels too.
    may_be_last = not schema.labels[name].attribute and any(axes.endswith("n") for axes in stored)
    is_given = all(part.has_given_axes for part in groups[0].labels[name])
    if is_given or not (may_be_last or schema.is_timed):
        return
    frames = [{d.size("t") for d in each if "t" in d.axes} for each in datasets_of(schema, groups)]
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
