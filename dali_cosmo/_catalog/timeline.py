"""Which frames of a trajectory make a sample.

With `frames: [0, 2]` on one field and `frames: 3` on another, a time window is 4 frames long, and
a trajectory of 6 frames gives 3 samples:

    frame      0 1 2 3 4 5
    sample 0   a a . b
    sample 1     a a . b
    sample 2       a a . b
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.groups import Group
from dali_cosmo._catalog.shapes import Dataset, datasets_of, frames_in_region
from dali_cosmo._errors import DataError, SpecError, warn
from dali_cosmo._spec.parts import Part
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import as_range


class Timeline(NamedTuple):
    """The split's time axis. Data without one counts as having a single frame."""

    cells: range  # the stored frames of the region, in the longest trajectory
    lengths: Array  # how many of them each group's trajectories have
    span: int  # the number of frames in a time window

    @property
    def windows(self) -> Array:
        """For each group, the number of time windows in one of its trajectories."""
        return np.asarray(np.maximum(self.lengths - self.span + 1, 0))

    def frames_of(self, part: Part) -> range:
        """The frames that a field or label takes, counted from the start of a time window."""
        if part.frames is None:
            return range(self.span if part.is_timed else 1)
        return as_range(part.frames)


def fit_timeline(schema: Schema, groups: Sequence[Group], lengths: Sequence[int]) -> Timeline:
    if not schema.is_timed:
        return Timeline(range(1), integers(lengths), 1)
    timed = [_shortest(datasets) for datasets in datasets_of(schema, groups)]
    longest = max(timed, key=lambda dataset: dataset.size("t"))
    cells = frames_in_region(schema, longest.size("t"))
    # Without `frames`, every trajectory must hold the whole region.
    least = longest if schema.has_windows else _shortest(timed)
    if "t" in schema.region and as_range(schema.region["t"]).stop > least.size("t"):
        raise SpecError(
            f"region.t: {schema.region['t']} reaches past the {least.size('t')} frames of "
            f"{least.array.name} in {least.array.path}. Keep the region within them."
        )
    if schema.has_windows:
        return Timeline(cells, integers(lengths), max(_ends(schema).values()))
    if len(set(lengths)) > 1:
        raise DataError(
            f"{least}, but {longest}. Without `frames` a trajectory is one sample, so all need one "
            f"length. Add `frames`, or `region: {{t: [0, {least.size('t')}]}}`."
        )
    if not cells:
        raise DataError(f"{longest}, so its samples are empty. Name another dataset.")
    return Timeline(cells, integers(lengths), len(cells))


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
