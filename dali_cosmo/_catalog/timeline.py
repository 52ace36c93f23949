"""Which frames of a trajectory make a sample.

With `frames: [0, 2]` on one field and `frames: 3` on another, a time window is 4 frames long, and
a trajectory of 6 frames gives 3 samples:

    frame      0 1 2 3 4 5
    sample 0   a a . b
    sample 1     a a . b
    sample 2       a a . b
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.groups import Group
from dali_cosmo._catalog.shapes import Dataset, datasets_of, frames_in_region
from dali_cosmo._errors import DataError, SpecError, warn
from dali_cosmo._spec.parts import Part
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import as_range, reach


class Timeline(NamedTuple):
    """The split's time axis. Data without one counts as having a single frame."""

    cells: range  # the stored frames of the region, in the longest trajectory
    starts: Array  # for each group, the stored frame at which the region begins
    lengths: Array  # and how many frames it has there
    span: int  # the number of frames in a time window

    @property
    def windows(self) -> Array:
        """For each group, the number of time windows in one of its trajectories."""
        return np.asarray(np.maximum(self.lengths - self.span + 1, 0))

    def stored(self, group: Any, frame: Any) -> Any:
        """The number in the file of a group's frame, which counts from the region's start."""
        return self.starts[group] + frame * self.cells.step

    def frames_of(self, part: Part) -> range:
        """The frames that a field or label takes, counted from the start of a time window."""
        if part.frames is None:
            return range(self.span if part.is_timed else 1)
        return as_range(part.frames)


def fit_timeline(schema: Schema, groups: Sequence[Group], frames: Sequence[range]) -> Timeline:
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
        return Timeline(cells, starts, lengths, max(_ends(schema).values()))
    if np.ptp(lengths):
        raise DataError(
            f"{least}, but {longest}. Without `frames` a trajectory is one sample, so all need one "
            f"length. Add `frames`, or `region: {{t: [0, {least.size('t')}]}}`."
        )
    if not cells:
        raise DataError(f"{longest}, so its samples are empty. Name another dataset.")
    return Timeline(cells, starts, lengths, len(cells))


def long_enough(
    schema: Schema, split: str, timeline: Timeline, groups: Sequence[Group], in_group: Array
) -> Array:
    """Which trajectories are long enough for a time window. `in_group` has the group of each."""
    fits = (timeline.windows > 0)[in_group]
    if not fits.any():
        ends = _ends(schema)
        key = max(ends, key=lambda keys: ends[keys])
        raise SpecError(
            f"{'.'.join(key)}.frames: {schema.timed_parts[key].frames} needs {timeline.span} "
            f"frames, but the longest trajectory of {split} has {timeline.lengths[in_group].max()}"
            f"{' in the region' * ('t' in schema.region)}. Use earlier frames, or give the split "
            "longer trajectories."
        )
    if not fits.all():
        first = in_group[fits.argmin()]
        warn(
            f"{(~fits).sum():,} of the {len(fits):,} trajectories of {split} are left out, since a "
            f"window needs {timeline.span} frames. The first, in {groups[first].path}, has "
            f"{timeline.lengths[first]}."
        )
    return np.asarray(fits)


def _shortest(datasets: Sequence[Dataset]) -> Dataset:
    return min((each for each in datasets if "t" in each.axes), key=lambda each: each.size("t"))


def _ends(schema: Schema) -> dict[tuple[str, ...], int]:
    parts = schema.timed_parts.items()
    return {keys: as_range(part.frames or 0)[-1] + 1 for keys, part in parts}
