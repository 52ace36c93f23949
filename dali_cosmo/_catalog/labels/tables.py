"""Makes a table of each label's delivered values, for the trajectories that `keep` allows."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, ArraySpec, int64_array
from dali_cosmo._catalog.fields.timeline import Timeline, Windows
from dali_cosmo._catalog.labels.exact import Parts, make_comparable
from dali_cosmo._catalog.labels.pairing import pair_label
from dali_cosmo._catalog.labels.values import convert_label
from dali_cosmo._catalog.scan.groups import Group
from dali_cosmo._errors import SpecError, warn
from dali_cosmo._formats.absent_chunks import tell_of_absent_chunk
from dali_cosmo._spec.keys import FRAME_STEP, LabelKeys
from dali_cosmo._spec.schema import Schema

_ROUNDING_ERROR = 1e-13  # of a grid that was computed in float64, relative to its size
_LARGEST_WIDENED_BOUND = 1e6  # a larger one may be a seed or a time, which must stay exact


@dataclasses.dataclass(frozen=True)
class LabelTable:
    """A label's delivered values, with a row for each trajectory."""

    values: Array
    num_classes: int | None  # None unless it holds integers from 0 up, before any `normalize`
    is_packed: bool  # whether `unpack: false` would give other values

    def array_spec(self, name: str) -> ArraySpec:
        """Describe the label of one sample."""
        return ArraySpec(name, self.values.shape[1:], self.values.dtype)

    def look_up(self, windows: Windows) -> Array:
        """Look up the labels of some samples, which are given by their trajectories and frames."""
        return np.asarray(self.values[windows.trajectory])

    def take(self, trajectories: Array) -> "LabelTable":
        """Make the table of only these trajectories, in this order."""
        return dataclasses.replace(self, values=self.values[trajectories])


@dataclasses.dataclass(frozen=True)
class TimedTable(LabelTable):
    """The table of a label that changes in time, whose `values` have a row for each frame."""

    starts: Array  # for each trajectory: the row of its first frame
    frames: Array  # offsets from a sample's first frame; a scalar if t is not delivered

    def array_spec(self, name: str) -> ArraySpec:
        return ArraySpec(name, self.frames.shape + self.values.shape[1:], self.values.dtype)

    def look_up(self, windows: Windows) -> Array:
        # With the samples last, their starts broadcast whether or not each has several frames.
        rows = windows.frames(self.frames).T + self.starts[windows.trajectory]
        return np.asarray(self.values[rows.T], order="C")

    def take(self, trajectories: Array) -> "TimedTable":
        return dataclasses.replace(self, starts=self.starts[trajectories])


class FrameStepTable(LabelTable):
    """Delivers each sample's frame step as if it were a label. `values` lists the spec's steps."""

    def look_up(self, windows: Windows) -> Array:
        return windows.step

    def take(self, trajectories: Array) -> "FrameStepTable":
        return self


class Labels(NamedTuple):
    """All labels, for the trajectories that every `keep` allows."""

    kept: Array  # the numbers of those trajectories, counted through the stored rows of all groups
    tables: dict[str, LabelTable]
    stored: dict[str, list[Parts]]  # for labels without time: each group's unconverted values

    def lie_inside(self, ranges: Mapping[str, Sequence[float]], trajectories: Array) -> Array:
        """Mark those of some kept trajectories whose stored labels lie inside all these ranges."""
        is_inside = np.ones(len(self.kept), bool)
        for name, bounds in ranges.items():
            widened = _widen_by_rounding_error(bounds)
            by_group = [_lies_inside(widened, parts, leading_axes=1) for parts in self.stored[name]]
            is_inside &= np.concatenate(by_group)
        return np.asarray(is_inside[self.kept.searchsorted(trajectories)])

    def describe_range(self, name: str) -> str:
        """Say between which stored values a label lies, for a message."""
        return _describe_range(self.stored[name])


def make_label_tables(
    schema: Schema, groups: Sequence[Group], rows_per_group: Sequence[int], timeline: Timeline
) -> Labels:
    """Make the tables of all labels. A group has a row for each of its trajectories."""
    paired = {
        name: pair_label(schema, name, groups, rows_per_group, timeline) for name in schema.labels
    }
    _warn_of_absent_chunk(groups)
    keep_masks = _make_keep_masks(schema, groups, rows_per_group, paired)
    has_keep = any(label.keep is not None for label in schema.labels.values())

    tables: dict[str, LabelTable] = {}
    stored = {}
    for name, label in schema.labels.items():
        if label.has_time:
            tables[name] = _make_timed_table(
                schema, name, groups, paired[name], keep_masks, timeline
            )
            continue
        stored[name] = _take_rows(paired[name], keep_masks) if has_keep else paired[name]
        converted = convert_label(name, label, groups, stored[name])
        tables[name] = LabelTable(converted.values, converted.num_classes, converted.is_packed)
    if schema.frame_steps:
        steps = int64_array(timeline.steps)
        tables[FRAME_STEP] = FrameStepTable(steps, num_classes=None, is_packed=False)
    return Labels(np.flatnonzero(np.concatenate(keep_masks)), tables, stored)


def _warn_of_absent_chunk(groups: Sequence[Group]) -> None:
    """Warn of the first label for which a Zarr store lacks a chunk, and gave its fill value."""
    for group in groups:
        for segment in group.segments or [group]:
            for parts in segment.labels.values():
                for part in parts:
                    if part.table.absent_chunk:
                        tell_of_absent_chunk(part.table.absent_chunk)
                        return


def _make_keep_masks(
    schema: Schema,
    groups: Sequence[Group],
    rows_per_group: Sequence[int],
    paired: Mapping[str, Sequence[Parts]],
) -> list[Array]:
    """For each group, mark the trajectories whose values lie inside every label's `keep`."""
    masks = [np.ones(num_rows, bool) for num_rows in rows_per_group]
    for name, label in schema.labels.items():
        if label.keep is None:
            continue
        for mask, parts in zip(masks, paired[name], strict=True):
            mask &= _lies_inside(label.keep, parts, leading_axes=1)
        if not any(mask.any() for mask in masks):
            raise _make_nothing_kept_error(name, label, paired[name])
        if label.has_time:
            _warn_of_partly_kept(name, label.keep, groups, paired[name])
    return masks


def _widen_by_rounding_error(bounds: Sequence[float]) -> list[float]:
    """Widen a range so that it takes a grid's 0.1 + 0.2, which is just above 0.3."""
    scale = max((abs(bound) for bound in bounds if abs(bound) < math.inf), default=0)
    if scale > _LARGEST_WIDENED_BOUND:
        return list(bounds)
    low, high = bounds
    return [low - scale * _ROUNDING_ERROR, high + scale * _ROUNDING_ERROR]


def _lies_inside(bounds: Sequence[float], parts: Parts, leading_axes: int) -> Array:
    """Whether all values lie within the bounds: for each trajectory, or with 2 axes, each frame."""
    is_inside = np.ones(parts[0].shape[:leading_axes], bool)
    for values in parts:
        low, high = make_comparable(bounds, values)
        other_axes = tuple(range(leading_axes, values.ndim))
        is_inside &= ((low <= values) & (values <= high)).all(axis=other_axes)
    return is_inside


def _describe_range(parts_by_group: Sequence[Parts]) -> str:
    flat_parts = []
    for parts in parts_by_group:
        flat_parts += [part.ravel() for part in parts]
    values = np.concatenate(flat_parts)
    return f"from {np.fmin.reduce(values)} to {np.fmax.reduce(values)}"


def _make_nothing_kept_error(
    name: str, label: LabelKeys, parts_by_group: Sequence[Parts]
) -> SpecError:
    message = (
        f"labels.{name}.keep: {label.keep} keeps no sample; the values run "
        f"{_describe_range(parts_by_group)}. Widen it."
    )
    if label.has_time:
        message += (
            " A trajectory is kept only if all its frames are inside; `region` takes some of them."
        )
    return SpecError(message)


def _warn_of_partly_kept(
    name: str, keep: Sequence[float], groups: Sequence[Group], parts_by_group: Sequence[Parts]
) -> None:
    """Warn of trajectories that are left out although some of their frames lie inside `keep`."""
    counts = []
    for parts in parts_by_group:
        is_frame_inside = _lies_inside(keep, parts, leading_axes=2)
        is_partly_inside = is_frame_inside.any(axis=1) & ~is_frame_inside.all(axis=1)
        counts.append(np.count_nonzero(is_partly_inside))
    if any(counts):
        first_group = groups[np.flatnonzero(counts)[0]]
        warn(
            f"labels.{name}.keep: {sum(counts):,} trajectories lie only partly inside {keep}, and "
            f"are left out; the first is in {first_group.path}. To take some of a trajectory's "
            "frames, give a `region` on t."
        )


def _take_rows(parts_by_group: Sequence[Parts], masks: Sequence[Array]) -> list[Parts]:
    kept_by_group = []
    for parts, mask in zip(parts_by_group, masks, strict=True):
        kept_by_group.append([part[mask] for part in parts])
    return kept_by_group


def _make_timed_table(
    schema: Schema,
    name: str,
    groups: Sequence[Group],
    parts_by_group: Sequence[Parts],
    keep_masks: Sequence[Array],
    timeline: Timeline,
) -> TimedTable:
    """Lay the frames of all kept trajectories end to end, and note where each trajectory starts."""
    label = schema.labels[name]
    frames_by_group: list[Parts] = []
    starts_by_group = []
    next_row = 0
    lengths = timeline.lengths.tolist()
    for parts, mask, num_frames in zip(parts_by_group, keep_masks, lengths, strict=True):
        trajectories = np.flatnonzero(mask)
        # What all of a group's trajectories share, such as the times, is stored once.
        is_shared = all(part.strides[0] == 0 for part in parts)
        if is_shared:
            starts_by_group.append(np.full(len(trajectories), next_row))
            trajectories = trajectories[:1]
        else:
            starts_by_group.append(next_row + np.arange(len(trajectories)) * num_frames)
        num_rows = len(trajectories) * num_frames
        frames_by_group.append(
            [part[trajectories].reshape(num_rows, *part.shape[2:]) for part in parts]
        )
        next_row += num_rows

    frames = int64_array(timeline.frames_of(label))
    converted = convert_label(name, label, groups, frames_by_group)
    if not schema.delivers_time(label):
        frames = frames.reshape(())
    return TimedTable(
        values=converted.values,
        num_classes=converted.num_classes,
        is_packed=converted.is_packed,
        starts=np.concatenate(starts_by_group),
        frames=frames,
    )
