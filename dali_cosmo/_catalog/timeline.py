"""Which frames of a trajectory make a sample.

With `frames: [0, 2]` on one field and `frames: 3` on another, a window is 4 frames long, and
a trajectory of 6 frames gives 3 samples:

    frame      0 1 2 3 4 5
    sample 0   a a . b
    sample 1     a a . b
    sample 2       a a . b

No window spans a *gap*, where the files' time coordinate jumps.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.geometry import Axis
from dali_cosmo._catalog.groups import Group
from dali_cosmo._catalog.shapes import Dataset, datasets_of, frames_in_region
from dali_cosmo._errors import DataError, SpecError, warn
from dali_cosmo._spec.keys import CommonKeys
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import as_range, reach


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The split's time axis. Data without one counts as having a single frame."""

    cells: range  # the stored frames of the region, in the longest trajectory
    starts: Array  # for each group, the stored frame at which the region begins
    lengths: Array  # and how many frames it has there
    span: int  # the number of frames in a window
    gaps: Mapping[int, Array] = dataclasses.field(
        default_factory=dict
    )  # by group: frames after one

    @functools.cached_property
    def windows(self) -> Array:
        """For each group, the number of windows in one of its trajectories."""
        counts = np.maximum(self.lengths - self.span + 1, 0)
        counts[list(self.gaps)] = list(map(len, self._unbroken))
        return np.asarray(counts)

    def first_frames(self, group: Array, number: Array) -> Array:
        """The frame at which each of these windows of a trajectory begins."""
        if not self.gaps:
            return number
        offsets, firsts = self._table
        return np.where(
            offsets[group] < 0, number, firsts.take(offsets[group] + number, mode="clip")
        )

    @functools.cached_property
    def _unbroken(self) -> list[Array]:
        """For each group with gaps, the first frames of the windows that span none."""
        found = []
        for group, gaps in self.gaps.items():
            firsts = np.arange(self.lengths[group] - self.span + 1)
            before = gaps.searchsorted([firsts, firsts + self.span - 1], "right")
            found.append(firsts[before[0] == before[1]])
        return found

    @functools.cached_property
    def _table(self) -> tuple[Array, Array]:
        offsets = np.full(len(self.lengths), -1)
        offsets[list(self.gaps)] = np.cumsum([0, *map(len, self._unbroken[:-1])])
        return offsets, np.concatenate([*self._unbroken, integers([0])])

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
    schema: Schema, split: str, groups: Sequence[Group], frames: Sequence[range]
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
        if (span := max(_ends(schema).values())) > lengths.max():
            raise _too_short(schema, split, span, lengths.max())
        gaps = dict(_gaps(schema, groups, frames)) if span > 1 and schema.gaps != "ignore" else {}
        return Timeline(cells, starts, lengths, span, gaps)
    if np.ptp(lengths):
        raise DataError(
            f"{least}, but {longest}. Without `frames` a trajectory is one sample, so all need one "
            f"length. Add `frames`, or `region: {{t: [0, {least.size('t')}]}}`."
        )
    if not cells:
        raise DataError(f"{longest}, so its samples are empty. Name another dataset.")
    return Timeline(cells, starts, lengths, len(cells))


def _gaps(
    schema: Schema, groups: Sequence[Group], frames: Sequence[range]
) -> Iterator[tuple[int, Array]]:
    """The gaps in the time coordinate of any field, and in any label that is one."""
    fields = [(name, field.dataset_axes) for name, field in schema.fields.items()]
    timed = [name for name, label in schema.labels.items() if label.is_timed]
    for number, group in enumerate(groups):
        declared = [
            *(
                (a, each.declared)
                for name, own in fields
                for a, each in zip(own, group.fields[name], strict=True)
            ),
            *(
                (output.axes, output.table.declared)
                for name in timed
                for output in group.labels[name]
            ),
        ]
        stored = [
            gap
            for axes, own in declared
            if own and axes
            for axis, dimension in zip(axes, own.dimensions, strict=False)
            if axis == "t"
            for gap in dimension.gaps
        ]
        cells = frames[number]
        if inside := [gap for gap in stored if cells and cells[0] < gap <= cells[-1]]:
            yield number, np.unique(-((cells.start - integers(inside)) // cells.step))


def long_enough(
    schema: Schema, split: str, timeline: Timeline, groups: Sequence[Group], in_group: Array
) -> tuple[Array, int]:
    """Which trajectories hold a window, and how many windows are lost to gaps.

    `in_group` has the group of each trajectory.
    """
    fits = (timeline.lengths >= timeline.span)[in_group]
    if not fits.any():
        raise _too_short(schema, split, timeline.span, timeline.lengths[in_group].max())
    if not fits.all():
        first = in_group[fits.argmin()]
        warn(
            f"{(~fits).sum():,} of the {len(fits):,} trajectories of {split} are left out, since a "
            f"window needs {timeline.span} frames. The first, in {groups[first].path}, has "
            f"{timeline.lengths[first]}."
        )
    windows = timeline.windows[in_group]
    broken = np.where(fits, timeline.lengths[in_group] - timeline.span + 1 - windows, 0)
    if broken.any():
        first = int(in_group[broken.nonzero()[0][0]])
        text = (
            f"{broken.sum():,} of the {(broken + windows).sum():,} windows of {split} span a gap "
            f"in time, and are left out. The first gap is before frame "
            f"{timeline.stored(first, timeline.gaps[first][0])} of {groups[first].path}. "
            "`gaps: ignore` keeps them."
        )
        if not windows.any():
            raise SpecError(text)
        warn(text)
    return windows > 0, int(broken.sum())


def _too_short(schema: Schema, split: str, span: int, longest: int) -> SpecError:
    key = next(keys for keys, end in _ends(schema).items() if end == span)
    return SpecError(
        f"{'.'.join(key)}.frames: {schema.timed_outputs[key].frames} needs {span} frames, but the "
        f"longest trajectory of {split} has {longest}{' in the region' * ('t' in schema.region)}. "
        "Use earlier frames, or give the split longer trajectories."
    )


def _shortest(datasets: Sequence[Dataset]) -> Dataset:
    return min((each for each in datasets if "t" in each.axes), key=lambda each: each.size("t"))


def _ends(schema: Schema) -> dict[tuple[str, ...], int]:
    parts = schema.timed_outputs.items()
    return {keys: as_range(output.frames or 0)[-1] + 1 for keys, output in parts}
