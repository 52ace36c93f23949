"""Pairs each label's stored values with the trajectories and their frames."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array, Slot, integers
from dali_cosmo._catalog import labels
from dali_cosmo._catalog.labels import Parts
from dali_cosmo._catalog.scan import Group
from dali_cosmo._catalog.shapes import frames_in_region
from dali_cosmo._catalog.timeline import Timeline
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._spec.schema import Schema


@dataclasses.dataclass(frozen=True)
class LabelTable:
    values: Array  # a row per trajectory
    num_classes: int | None

    def slot(self, name: str) -> Slot:
        return Slot(name, self.values.shape[1:], self.values.dtype)

    def at(self, trajectory: Array, first_frame: Array) -> Array:
        return np.asarray(self.values[trajectory])

    def of_some(self, trajectories: Array) -> "LabelTable":
        return dataclasses.replace(self, values=self.values[trajectories])


@dataclasses.dataclass(frozen=True)
class TimedTable(LabelTable):
    """`values` has a row per frame."""

    starts: Array  # for each trajectory: the row of its first frame
    frames: Array  # those of a window; with no axis if the label has none

    def slot(self, name: str) -> Slot:
        return Slot(name, self.frames.shape + self.values.shape[1:], self.values.dtype)

    def at(self, trajectory: Array, first_frame: Array) -> Array:
        rows = np.add.outer(self.starts[trajectory] + first_frame, self.frames)
        return np.asarray(self.values[rows])

    def of_some(self, trajectories: Array) -> "TimedTable":
        return dataclasses.replace(self, starts=self.starts[trajectories])


def read_labels(
    schema: Schema, groups: Sequence[Group], rows: Sequence[int], timeline: Timeline
) -> tuple[Array, dict[str, LabelTable]]:
    """The stored rows that every `keep` allows, and their labels."""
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
    is_narrowed = any(label.keep is not None for label in schema.labels.values())
    tables = {}
    for name, label in schema.labels.items():
        kept = raw[name]
        if label.is_timed:
            tables[name] = _timed_table(schema, name, groups, kept, masks, timeline)
            continue
        if is_narrowed:
            kept = [[part[mask] for part in parts] for parts, mask in zip(kept, masks, strict=True)]
        tables[name] = LabelTable(*labels.finish(name, label, groups, kept))
    return np.flatnonzero(np.concatenate(masks)), tables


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
    values, num_classes = labels.finish(name, label, groups, by_frame)
    frames = frames if schema.delivers_time(label) else frames.reshape(())
    return TimedTable(values, num_classes, np.concatenate(starts), frames)


def _raw_rows(
    schema: Schema, name: str, groups: Sequence[Group], rows: Sequence[int], timeline: Timeline
) -> list[Parts]:
    """Those of each group: trajectories, then frames if the label has time, then columns."""
    label, tables, first_shape = schema.labels[name], [], None
    has_rows = any("n" in field.joined_axes for field in schema.fields.values())
    given, is_timed, is_joined = [e.axes for e in label.entries], label.is_timed, label.is_joined
    _require_axes_if_ambiguous(schema, name, groups)
    for group, count, length in zip(groups, rows, timeline.lengths.tolist(), strict=True):
        error = SpecError if group is groups[0] else DataError
        leading = (count, length) if is_timed else (count,)
        parts = []
        for axes, (source, stored) in zip(given, group.labels[name], strict=True):
            try:
                values = _arranged(schema, stored, axes, bool(label.dataset and has_rows), leading)
            except ValueError as cause:
                key = label.kinds[0] if axes is None else "axes"
                where = f"{group.path}: {source} has shape {stored.shape}"
                raise error(f"labels.{name}.{key}: {where}, but {cause}") from None
            parts.append(values)
        shape = parts[0].shape[len(leading) :]
        if is_joined:
            parts = [p.reshape(*leading, math.prod(p.shape[len(leading) :])) for p in parts]
            shape = (sum(part.shape[-1] for part in parts),)
        first_shape = shape if first_shape is None else first_shape
        if shape != first_shape:
            raise DataError(
                f"{group.path}: {', '.join(label.paths)} gives labels of shape {shape}, but "
                f"{groups[0].path} gives {first_shape}. Leave this file out of `files`."
            )
        tables.append(parts)
    return tables


def _arranged(
    schema: Schema, values: Array, axes: str | None, has_rows: bool, leading: tuple[int, ...]
) -> Array:
    """With the `leading` axes, n and perhaps t, first; repeated along those that it lacks."""
    count, hint = leading[0], ""
    if axes is None:
        if values.shape[1:] == (count,):
            hint = " If its samples come last, write `axes: cn`."
        axes = "n" * has_rows
    elif len(axes) != values.ndim:
        raise ValueError(f"{axes!r} names {len(axes)} axes. Give one letter for each.")
    else:
        values = values.transpose([axes.index(axis) for axis in "ntc" if axis in axes])
    if "n" not in axes:
        values = values[None]
    elif values.shape[:1] != (count,):
        what = "trajectories" if schema.is_timed else "samples"
        hint = hint or " If it runs along time, write `axes: t`." * (
            axes == "n" and schema.is_timed
        )
        raise ValueError(
            f"the fields have {count} {what} there. A label needs one row for each.{hint}"
        )
    if "t" in axes:
        cells = frames_in_region(schema, values.shape[1])
        if len(cells) != leading[1]:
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
    """A program that stores the fields' samples last, such as MATLAB, does so for labels too."""
    label = schema.labels[name]
    stored = (axes for field in schema.fields.values() for axes in field.dataset_axes)
    if not (label.dataset and any(axes.endswith("n") for axes in stored)):
        return
    for place, entry in enumerate(label.entries):
        shapes = {group.labels[name][place][1].shape for group in groups}
        are_square = all(len(shape) == 2 and shape[0] == shape[1] > 1 for shape in shapes)
        if entry.axes is None and are_square:
            raise SpecError(
                f"labels.{name}.axes: {entry.path} is square, {min(shapes)}, and the fields have "
                "their samples last, so its rows or its columns could be the samples. Write "
                "`axes: cn` if the samples come last, as in the fields, or else `axes: nc`."
            )
