"""Which frames of a trajectory make a sample.

With `frames: [0, 2]` on one field and `frames: 3` on another, a window is 4 frames long, and
a trajectory of 6 frames gives 3 samples:

    frame      0 1 2 3 4 5
    sample 0   a a . b
    sample 1     a a . b
    sample 2       a a . b

With a frame step of 2 its frames would be 0, 2 and 6. No window spans a *gap*, where time jumps.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.checks.alignment import Member
from dali_cosmo._catalog.checks.gaps import Gaps
from dali_cosmo._catalog.checks.shapes import Dataset, datasets_of, frames_in_region
from dali_cosmo._catalog.fields.geometry import Axis
from dali_cosmo._catalog.scan.groups import Group
from dali_cosmo._errors import DataError, SpecError, warn
from dali_cosmo._spec.keys import CommonKeys
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import as_range, reach


class Windows(NamedTuple):
    """Those of some samples."""

    trajectory: Array
    first_frame: Array  # counted from the region's start
    step: Array

    def frames(self, offsets: Any) -> Array:
        """For each sample, the region's frame at one offset, or a row of those at several."""
        return np.asarray((np.multiply.outer(offsets, self.step) + self.first_frame).T)


class _Series(NamedTuple):
    """Windows that follow each other frame by frame, in the order of the samples."""

    group: Array
    first: Array
    step: Array
    size: Array
    before: Array  # the sizes of all earlier series


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The split's time axis. Data without one counts as having a single frame."""

    cells: range  # the stored frames of the region, in the longest trajectory
    starts: Array  # for each group, the stored frame at which the region begins
    lengths: Array  # and how many frames it has there
    span: int  # the number of frames in a window, at step 1
    gaps: Mapping[int, Array] = dataclasses.field(default_factory=dict)  # the frames after them
    steps: tuple[int, ...] = (1,)

    @functools.cached_property
    def windows(self) -> Array:
        """For each group, the number of windows in one of its trajectories."""
        if not self.gaps:
            return self.windows_ignoring_gaps
        return np.bincount(self._series.group, self._series.size).astype(np.int64)

    @property
    def windows_ignoring_gaps(self) -> Array:
        return np.asarray(self._fitting(self.lengths[:, None], integers(self.steps)).sum(1))

    @property
    def fewest_frames(self) -> int:
        """That hold a window."""
        return (self.span - 1) * min(self.steps) + 1

    def unused_steps(self, groups: Array) -> list[int]:
        series = self._series
        used = series.step[np.isin(series.group, groups) & (series.size > 0)]
        return sorted(set(self.steps) - set(used.tolist()))

    def window(self, group: Array, number: Array) -> tuple[Array, Array]:
        """The first frame and the frame step of each of these windows of a trajectory."""
        if not self.gaps and len(self.steps) == 1:
            return number, np.full(len(number), self.steps[0])
        series = self._series
        number = number + series.before[series.group.searchsorted(group)]
        at = series.before.searchsorted(number, "right") - 1
        return series.first[at] + number - series.before[at], series.step[at]

    def _fitting(self, frames: Array, step: Array) -> Array:
        reach = np.minimum((self.span - 1.0) * step, 2**62).astype(np.int64)
        return np.asarray(np.maximum(frames - reach, 0))

    @functools.cached_property
    def _series(self) -> "_Series":
        group, first = np.arange(len(self.lengths)), np.zeros_like(self.lengths)
        group = np.concatenate([group, *(np.full(len(own), g) for g, own in self.gaps.items())])
        first = np.concatenate([first, *self.gaps.values()])
        order = np.lexsort([first, group])
        group, first = group[order], first[order]
        stop = np.where(np.diff(group, append=-1), self.lengths[group], np.roll(first, -1))
        unbroken = np.tile(np.arange(len(group)), len(self.steps))
        order = group[unbroken].argsort(kind="stable")
        unbroken, step = unbroken[order], integers(self.steps).repeat(len(group))[order]
        count = self._fitting((stop - first)[unbroken], step)
        return _Series(group[unbroken], first[unbroken], step, count, count.cumsum() - count)

    def stored(self, group: Any, frame: Any) -> Any:
        """The number in the file of a group's frame, which counts from the region's start."""
        return self.starts[group] + frame * self.cells.step

    def frames_of(self, keys: CommonKeys) -> range:
        """The frames that a field or label takes, counted from the start of a window."""
        return range(self.span) if keys.frames is None else as_range(keys.frames)

    def axes_of(self, keys: CommonKeys) -> list[Axis]:
        """The time axis of a field, if it has one."""
        return [Axis("t", self.cells, self.frames_of(keys))] * keys.is_timed


def fit_timeline(
    schema: Schema,
    split: str,
    groups: Sequence[Group],
    frames: Sequence[range],
    members: Sequence[Sequence[Member]],
) -> Timeline:
    starts, lengths = integers([own.start for own in frames]), integers(list(map(len, frames)))
    if not schema.is_timed:
        return Timeline(range(1), starts, lengths, 1)
    timed = [_shortest(datasets) for datasets in datasets_of(schema, groups)]
    longest = max(timed, key=lambda dataset: dataset.size("t"))
    cells = frames_in_region(schema, longest.size("t"))
    # Without `frames`, every trajectory must hold the whole region.
    least = longest if schema.has_windows else _shortest(timed)
    if "t" in schema.region and (reach(schema.region["t"]) > least.size("t") or not cells):
        raise SpecError(
            f"region.t: {schema.region['t']} reaches past the {least.size('t')} frames of "
            f"{least.array.name} in {least.array.path}. Keep the region within them."
        )
    if schema.has_windows:
        span, steps = max(_ends(schema).values()), tuple(schema.frame_steps or [1])
        avoids_gaps = span > 1 and schema.gaps != "ignore"
        gaps = dict(_gaps(schema, groups, frames, members)) if avoids_gaps else {}
        timeline = Timeline(cells, starts, lengths, span, gaps, steps)
        if timeline.fewest_frames > lengths.max():
            raise _too_short(schema, split, timeline, lengths.max())
        return timeline
    if np.ptp(lengths):
        raise DataError(
            f"{least}, but {longest}. Without `frames` a trajectory is one sample, so all need one "
            f"length. Add `frames`, or `region: {{t: [0, {least.size('t')}]}}`."
        )
    if not cells:
        raise DataError(f"{longest}, so its samples are empty. Name another dataset.")
    return Timeline(cells, starts, lengths, len(cells))


def _gaps(
    schema: Schema,
    groups: Sequence[Group],
    frames: Sequence[range],
    members: Sequence[Sequence[Member]],
) -> Iterator[tuple[int, Array]]:
    gaps = Gaps(schema)
    for number, (group, cells, own) in enumerate(zip(groups, frames, members, strict=True)):
        if inside := [gap for gap in gaps.of(group, own) if cells and cells[0] < gap <= cells[-1]]:
            yield number, np.unique(-((cells.start - integers(inside)) // cells.step))


def long_enough(
    schema: Schema, split: str, timeline: Timeline, groups: Sequence[Group], in_group: Array
) -> tuple[Array, int]:
    """Which trajectories hold a window, and how many windows are lost to gaps.

    `in_group` has the group of each trajectory.
    """
    fits = (timeline.lengths >= timeline.fewest_frames)[in_group]
    if not fits.any():
        raise _too_short(schema, split, timeline, timeline.lengths[in_group].max())
    if not fits.all():
        first = in_group[fits.argmin()]
        warn(
            f"{(~fits).sum():,} of the {len(fits):,} trajectories of {split} are left out, since a "
            f"window needs {timeline.fewest_frames} frames. The first, in {groups[first].path}, "
            f"has {timeline.lengths[first]}."
        )
    windows = timeline.windows[in_group]
    broken = timeline.windows_ignoring_gaps[in_group] - windows
    if broken.any():
        first = int(in_group[broken.nonzero()[0][0]])
        text = (
            f"{broken.sum():,} of the {(broken + windows).sum():,} windows of {split} span a gap "
            f"in time, and are left out. The first gap is before "
            f"{groups[first].place_of(timeline.stored(first, timeline.gaps[first][0]))}. "
            "`gaps: ignore` keeps them."
        )
        if not windows.any():
            raise SpecError(text)
        warn(text)
    return windows > 0, int(broken.sum())


def _too_short(schema: Schema, split: str, timeline: Timeline, longest: int) -> SpecError:
    key = next(keys for keys, end in _ends(schema).items() if end == timeline.span)
    span = f"{timeline.fewest_frames} frames"
    span += f" at the least of the `frame_steps`, {min(timeline.steps)}" * (min(timeline.steps) > 1)
    return SpecError(
        f"{'.'.join(key)}.frames: {schema.timed_outputs[key].frames} needs {span}, but the "
        f"longest trajectory of {split} has {longest}{' in the region' * ('t' in schema.region)}. "
        "Use earlier frames, or give the split longer trajectories."
    )


def _shortest(datasets: Sequence[Dataset]) -> Dataset:
    return min((each for each in datasets if "t" in each.axes), key=lambda each: each.size("t"))


def _ends(schema: Schema) -> dict[tuple[str, ...], int]:
    parts = schema.timed_outputs.items()
    return {keys: as_range(output.frames or 0)[-1] + 1 for keys, output in parts}
