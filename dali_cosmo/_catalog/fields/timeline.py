"""Says which frames of a trajectory make a sample.

A trajectory is one stored sample with all its frames. If the spec has `frames`, each *window* of
consecutive frames in it is a sample of its own. With `frames: [0, 2]` on field a and `frames: 3` on
field b, a window is 4 frames long, and a trajectory of 6 frames gives 3 samples:

    frame      0 1 2 3 4 5
    sample 0   a a . b
    sample 1     a a . b
    sample 2       a a . b

At a frame step of 2, the first sample would take frames 0, 2 and 6. A trajectory's windows are
numbered by their step, in the order of `frame_steps`, and then by their first frame.

No window spans a *gap*, where time jumps, as it does at a missing snapshot.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._catalog.checks.alignment import SampleDataset
from dali_cosmo._catalog.checks.gaps import GapFinder
from dali_cosmo._catalog.checks.shapes import (
    DatasetWithAxes,
    frames_in_region,
    iterate_field_datasets,
)
from dali_cosmo._catalog.fields.geometry import Axis
from dali_cosmo._catalog.scan.groups import Group
from dali_cosmo._errors import DataError, SpecError, warn
from dali_cosmo._spec.keys import OutputKeys
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import frames_as_range, least_extent

_LONGER_THAN_ANY_TRAJECTORY = 2**62  # frames; it still fits int64


class Windows(NamedTuple):
    """The windows of some samples. Each array has a value for each sample."""

    trajectory: Array
    first_frame: Array  # counted from the start of the region
    step: Array  # the frame step

    def frames(self, offsets: Any) -> Array:
        """Return the frame at an offset into each window, or a row of frames for several."""
        return np.asarray((np.multiply.outer(offsets, self.step) + self.first_frame).T)


class _WindowRuns(NamedTuple):
    """A table of runs: windows that have one step, and begin at consecutive frames.

    It lists one trajectory of each group, in the order in which windows are numbered. There is a
    run for each frame step and each part between two gaps, even if no window fits there.
    """

    group: Array
    first_frame: Array  # of the run's first window
    step: Array
    window_count: Array
    windows_before: Array  # in all earlier runs, of all groups


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The time axis of a split, and its windows. Data without time counts as one frame long.

    All the trajectories of a group are equally long and have the same gaps, so this holds values
    for each group, and none for each window. Frames count the spec's `region` on t, from 0, unless
    they are called stored.
    """

    region: range  # stored frames that span the region of every trajectory
    starts: Array  # for each group: the stored frame at which the region begins
    lengths: Array  # for each group: the number of frames in the region
    window_length: int  # the number of frames in a window, at step 1
    # For each group that has gaps: the frame that follows each of them.
    gaps: Mapping[int, Array] = dataclasses.field(default_factory=dict)
    steps: tuple[int, ...] = (1,)  # the spec's `frame_steps`

    @functools.cached_property
    def window_counts(self) -> Array:
        """For each group: the number of windows in one of its trajectories."""
        if not self.gaps:
            return self.window_counts_ignoring_gaps
        runs = self._runs
        return np.bincount(runs.group, weights=runs.window_count).astype(np.int64)

    @property
    def window_counts_ignoring_gaps(self) -> Array:
        """For each group: the number of windows in a trajectory, if they could span gaps."""
        by_group_and_step = self._count_windows(self.lengths[:, None], int64_array(self.steps))
        return np.asarray(by_group_and_step.sum(axis=1))

    @property
    def fewest_frames(self) -> int:
        """The length of the shortest trajectory that holds a window."""
        return (self.window_length - 1) * min(self.steps) + 1

    def unused_steps(self, groups: Array) -> list[int]:
        """Return the frame steps at which none of these groups has a window."""
        runs = self._runs
        is_used = np.isin(runs.group, groups) & (runs.window_count > 0)
        return sorted(set(self.steps) - set(runs.step[is_used].tolist()))

    def locate_windows(self, group: Array, number: Array) -> tuple[Array, Array]:
        """Return the first frame and the frame step of each window.

        A window is given by its group, and by its number within its trajectory.
        """
        if not self.gaps and len(self.steps) == 1:
            return number, np.full(len(number), self.steps[0])
        runs = self._runs
        first_run_of_group = runs.group.searchsorted(group)
        number_in_table = runs.windows_before[first_run_of_group] + number
        run = runs.windows_before.searchsorted(number_in_table, "right") - 1
        number_in_run = number_in_table - runs.windows_before[run]
        return runs.first_frame[run] + number_in_run, runs.step[run]

    def stored_frame(self, group: Any, frame: Any) -> Any:
        """Convert a frame of a group's region to its index in the dataset. Takes arrays too."""
        return self.starts[group] + frame * self.region.step

    def frames_of(self, keys: OutputKeys) -> range:
        """Return the frames that a field or label takes, counted from the start of a window."""
        if keys.frames is None:
            return range(self.window_length)
        return frames_as_range(keys.frames)

    def time_axis_of(self, keys: OutputKeys) -> Axis | None:
        """Return the time axis of a field, if it has one."""
        if not keys.has_time:
            return None
        return Axis("t", self.region, self.frames_of(keys))

    def _count_windows(self, frame_count: Array, step: Array) -> Array:
        """Count the windows that fit into so many frames without a gap, at these steps."""
        # In floats, since a huge step could overflow an integer.
        last_offset = np.minimum((self.window_length - 1.0) * step, _LONGER_THAN_ANY_TRAJECTORY)
        return np.asarray(np.maximum(frame_count - last_offset.astype(np.int64), 0))

    @functools.cached_property
    def _runs(self) -> _WindowRuns:
        part_group, part_start, part_length = self._split_at_gaps()
        # Pair each step with each part. A stable sort then gives the order (group, step, part).
        part_count = len(part_group)
        part = np.tile(np.arange(part_count), len(self.steps))
        step = int64_array(self.steps).repeat(part_count)
        order = part_group[part].argsort(kind="stable")
        part = part[order]
        step = step[order]
        window_count = self._count_windows(part_length[part], step)
        return _WindowRuns(
            group=part_group[part],
            first_frame=part_start[part],
            step=step,
            window_count=window_count,
            windows_before=window_count.cumsum() - window_count,
        )

    def _split_at_gaps(self) -> tuple[Array, Array, Array]:
        """Cut each group's frames at its gaps. Returns each part's group, start and length."""
        # One part begins at frame 0 of each group, and one more after each gap.
        groups = [np.arange(len(self.lengths))]
        starts = [np.zeros_like(self.lengths)]
        for group_number, frames_after_gaps in self.gaps.items():
            groups.append(np.full(len(frames_after_gaps), group_number))
            starts.append(frames_after_gaps)
        group = np.concatenate(groups)
        start = np.concatenate(starts)
        order = np.lexsort([start, group])  # by group, then by start
        group = group[order]
        start = start[order]
        is_last_of_group = np.diff(group, append=-1) != 0
        next_start = np.roll(start, -1)
        stop = np.where(is_last_of_group, self.lengths[group], next_start)
        return group, start, stop - start


def fit_timeline(
    schema: Schema,
    split: str,
    groups: Sequence[Group],
    frames_by_group: Sequence[range],
    coordinates_by_group: Sequence[Sequence[SampleDataset]],
) -> Timeline:
    """Make a split's timeline, or raise if its trajectories are too short for the spec.

    `frames_by_group` has each group's stored frames in the region. `coordinates_by_group` has the
    coordinates of each group's datasets, which show gaps. It is empty if no file declares any.
    """
    starts = int64_array([frames.start for frames in frames_by_group])
    lengths = int64_array([len(frames) for frames in frames_by_group])
    if not schema.is_timed:
        return Timeline(range(1), starts, lengths, window_length=1)

    # A group's trajectories are as long as its shortest dataset.
    limiting_datasets = [
        _shortest_in_time(datasets) for datasets in iterate_field_datasets(schema, groups)
    ]
    longest = max(limiting_datasets, key=_frame_count)
    if schema.has_dated_region:
        region_frames = _span(frames_by_group)
    else:
        region_frames = frames_in_region(schema, groups[0], _frame_count(longest))

    if schema.has_windows:
        # Shorter trajectories may end before the region does.
        _require_region_within(schema, longest, region_frames)
        window_length = max(_window_lengths_needed(schema).values())
        gaps = {}
        if window_length > 1 and schema.gaps != "ignore":
            gaps = _find_gaps(schema, groups, frames_by_group, coordinates_by_group)
        steps = tuple(schema.frame_steps or [1])
        timeline = Timeline(region_frames, starts, lengths, window_length, gaps, steps)
        if timeline.fewest_frames > lengths.max():
            raise _too_short_error(schema, split, timeline, lengths.max())
        return timeline

    # Without `frames`, the whole region is the one window, so every trajectory must hold it.
    shortest = _shortest_in_time(limiting_datasets)
    _require_region_within(schema, shortest, region_frames)
    if lengths.min() != lengths.max() and schema.has_dated_region:
        raise DataError(
            f"region.t: {schema.region['t']} has {lengths.min()} frames in "
            f"{groups[int(lengths.argmin())].path}, but {lengths.max()} in "
            f"{groups[int(lengths.argmax())].path}. Without `frames` a trajectory is one sample, "
            "so all need one length. Add `frames`, or `join` the files."
        )
    if lengths.min() != lengths.max():
        raise DataError(
            f"{shortest}, but {longest}. Without `frames` a trajectory is one sample, so all need "
            f"one length. Add `frames`, or `region: {{t: [0, {_frame_count(shortest)}]}}`."
        )
    if not region_frames:
        raise DataError(f"{longest}, so its samples are empty. Name another dataset.")
    return Timeline(region_frames, starts, lengths, window_length=int(lengths[0]))


def _span(frames_by_group: Sequence[range]) -> range:
    """The frames from the earliest start through the latest end. Some group has frames."""
    used = [frames for frames in frames_by_group if frames]
    start = min(frames.start for frames in used)
    stop = max(frames[-1] for frames in used) + 1
    step = used[0].step
    return range(start, stop + step - 1, step)


def _frame_count(dataset: DatasetWithAxes) -> int:
    return dataset.size("t")


def _shortest_in_time(datasets: Sequence[DatasetWithAxes]) -> DatasetWithAxes:
    """Return the dataset with the fewest frames, among those that have a time axis."""
    return min((dataset for dataset in datasets if "t" in dataset.axes), key=_frame_count)


def _require_region_within(schema: Schema, dataset: DatasetWithAxes, region_frames: range) -> None:
    """Raise if the spec's region on t reaches past a dataset's frames, or selects none."""
    if "t" not in schema.region or schema.has_dated_region:
        return
    region = schema.region["t"]
    if least_extent(region) > _frame_count(dataset) or not region_frames:
        raise SpecError(
            f"region.t: {region} reaches past the {_frame_count(dataset)} frames of "
            f"{dataset.array.name} in {dataset.array.path}. Keep the region within them, or write "
            "dates in full, as in '2020-01-01'."
        )


def _window_lengths_needed(schema: Schema) -> dict[tuple[str, ...], int]:
    """Return how long a window each field and label with time needs, by its key in the spec."""
    lengths = {}
    for key, output in schema.timed_outputs.items():
        last_frame = frames_as_range(output.frames or 0)[-1]
        lengths[key] = last_frame + 1
    return lengths


def _find_gaps(
    schema: Schema,
    groups: Sequence[Group],
    frames_by_group: Sequence[range],
    coordinates_by_group: Sequence[Sequence[SampleDataset]],
) -> dict[int, Array]:
    """Find the groups that have gaps in the region, and the region's first frame after each gap."""
    gap_finder = GapFinder(schema)
    gaps = {}
    for number, (group, frames) in enumerate(zip(groups, frames_by_group, strict=True)):
        coordinates = coordinates_by_group[number] if coordinates_by_group else []
        stored_after_gaps = gap_finder.find(group, coordinates)
        if not frames:
            continue
        inside = [frame for frame in stored_after_gaps if frames[0] < frame <= frames[-1]]
        if inside:
            # Round up, since a region with a step may skip the stored frame that follows a gap.
            offsets = int64_array(inside) - frames.start
            gaps[number] = np.unique(-(-offsets // frames.step))
    return gaps


def check_windows(
    schema: Schema,
    split: str,
    timeline: Timeline,
    groups: Sequence[Group],
    group_of_trajectory: Array,
) -> tuple[Array, int]:
    """Return whether each trajectory holds a window, and how many windows are lost to gaps.

    Warns of trajectories that are too short and of lost windows. Raises if no window remains.
    """
    is_long_enough = (timeline.lengths >= timeline.fewest_frames)[group_of_trajectory]
    if not is_long_enough.any():
        longest = timeline.lengths[group_of_trajectory].max()
        raise _too_short_error(schema, split, timeline, longest)
    is_too_short = ~is_long_enough
    if schema.has_dated_region:  # those of other years are meant to be left out
        is_too_short &= timeline.lengths[group_of_trajectory] > 0
    if is_too_short.any():
        short_group = group_of_trajectory[is_too_short.argmax()]
        warn(
            f"{is_too_short.sum():,} of the {len(is_too_short):,} trajectories of {split} "
            f"are left out, since a window needs {timeline.fewest_frames} frames. The first, in "
            f"{groups[short_group].path}, has {timeline.lengths[short_group]}."
        )

    windows = timeline.window_counts[group_of_trajectory]
    lost_windows = timeline.window_counts_ignoring_gaps[group_of_trajectory] - windows
    lost_count = int(lost_windows.sum())
    if lost_count:
        group = int(group_of_trajectory[np.flatnonzero(lost_windows)[0]])
        frame_after_gap = timeline.stored_frame(group, timeline.gaps[group][0])
        message = (
            f"{lost_count:,} of the {lost_count + windows.sum():,} windows of {split} span a gap "
            "in time, and are left out. The first gap is before "
            f"{groups[group].describe_frame(frame_after_gap)}. `gaps: ignore` keeps them."
        )
        if not windows.any():
            raise SpecError(message)
        warn(message)
    return windows > 0, lost_count


def _too_short_error(schema: Schema, split: str, timeline: Timeline, longest: int) -> SpecError:
    """Make the error for a window that fits no trajectory. It names the key that needs most."""
    lengths_needed = _window_lengths_needed(schema)
    key = max(lengths_needed, key=lambda key: lengths_needed[key])
    needs = f"{timeline.fewest_frames} frames"
    if min(timeline.steps) > 1:
        needs += f" at the least of the `frame_steps`, {min(timeline.steps)}"
    in_region = " in the region" if "t" in schema.region else ""
    return SpecError(
        f"{'.'.join(key)}.frames: {schema.timed_outputs[key].frames} needs {needs}, but the "
        f"longest trajectory of {split} has {longest}{in_region}. Use earlier frames, or give the "
        "split longer trajectories."
    )
