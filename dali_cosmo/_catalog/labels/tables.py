"""Each label's delivered values, for the trajectories that are kept."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, ArraySpec, integers
from dali_cosmo._catalog.fields.timeline import Timeline, Windows
from dali_cosmo._catalog.labels import values as labels
from dali_cosmo._catalog.labels.rows import raw_rows
from dali_cosmo._catalog.labels.values import Parts
from dali_cosmo._catalog.scan.groups import Group
from dali_cosmo._errors import SpecError, warn
from dali_cosmo._formats.zarr.versions import tell_of_absent_chunk
from dali_cosmo._spec.keys import FRAME_STEP
from dali_cosmo._spec.schema import Schema


@dataclasses.dataclass(frozen=True)
class LabelTable:
    values: Array  # a row per trajectory
    num_classes: int | None
    is_packed: bool  # whether `unpack` matters to it

    def array_spec(self, name: str) -> ArraySpec:
        return ArraySpec(name, self.values.shape[1:], self.values.dtype)

    def at(self, windows: Windows) -> Array:
        return np.asarray(self.values[windows.trajectory])

    def of_some(self, trajectories: Array) -> "LabelTable":
        return dataclasses.replace(self, values=self.values[trajectories])


@dataclasses.dataclass(frozen=True)
class TimedTable(LabelTable):
    """A label that changes in time, so that `values` has a row per frame."""

    starts: Array  # for each trajectory: the row of its first frame
    frames: Array  # offsets from a sample's first frame; a scalar if t is not delivered

    def array_spec(self, name: str) -> ArraySpec:
        return ArraySpec(name, self.frames.shape + self.values.shape[1:], self.values.dtype)

    def at(self, windows: Windows) -> Array:
        rows = windows.frames(self.frames).T + self.starts[windows.trajectory]
        return np.asarray(self.values[rows.T], order="C")

    def of_some(self, trajectories: Array) -> "TimedTable":
        return dataclasses.replace(self, starts=self.starts[trajectories])


class FrameStepTable(LabelTable):
    """The frame step of each sample, which batches hold as they do a label."""

    def at(self, windows: Windows) -> Array:
        return windows.step

    def of_some(self, trajectories: Array) -> "FrameStepTable":
        return self


class Labels(NamedTuple):
    kept: Array  # the stored rows that every `keep` allows, counted over all groups
    tables: dict[str, LabelTable]
    stored: dict[str, list[Parts]]  # for labels without time: each group's kept values


def read_labels(
    schema: Schema, groups: Sequence[Group], rows: Sequence[int], timeline: Timeline
) -> Labels:
    raw = {name: raw_rows(schema, name, groups, rows, timeline) for name in schema.labels}
    _warn_of_an_absent_chunk(groups)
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
    if schema.frame_steps:
        tables[FRAME_STEP] = FrameStepTable(integers(timeline.steps), None, False)
    return Labels(np.flatnonzero(np.concatenate(masks)), tables, stored)


def _warn_of_an_absent_chunk(groups: Sequence[Group]) -> None:
    segments = (segment for group in groups for segment in group.segments or [group])
    parts = (part for segment in segments for own in segment.labels.values() for part in own)
    if path := next(filter(None, (part.table.absent_chunk for part in parts)), None):
        tell_of_absent_chunk(path)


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
