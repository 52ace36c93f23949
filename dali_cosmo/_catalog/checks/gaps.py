"""The one rule for gaps: a step in time that is not about the median step of its whole run.

The times are a run's coordinates on t, in any unit. Where those do not tell how far two files of
a join are apart, the numbers or dates in their names do.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.checks import coordinates as rulers
from dali_cosmo._catalog.checks.alignment import Member
from dali_cosmo._catalog.checks.coordinates import Ruler
from dali_cosmo._catalog.scan.groups import Group
from dali_cosmo._catalog.scan.joins import has_dates, numbers_of
from dali_cosmo._errors import DataError
from dali_cosmo._formats.cf.coordinates import is_time_series
from dali_cosmo._formats.cf.units import conversion, seconds_in_unit
from dali_cosmo._formats.declaration import Coordinates, Declaration
from dali_cosmo._spec.dates import SECONDS_UNITS
from dali_cosmo._spec.schema import Schema

_GAP_FROM = 1.5  # times longer or shorter than the median step
_SAME_STEP_WITHIN = 1.2  # between runs; months differ by up to 1.11
_UNEVEN_BY_DESIGN = re.compile(r"redshifts?|z|a|(scale|expansion)_?factor", re.I)
_NAMES = "the files' names"


class _Steps(NamedTuple):
    """What one series of times says of a run."""

    gaps: list[int]  # the frames that follow one
    median: float  # 0 if time stands still, and so tells nothing
    model: Coordinates  # whose units that is in


class Gaps:
    """Looks at one run after another, and requires them all to have one step."""

    def __init__(self, schema: Schema) -> None:
        self._captures = schema.joined_by.get("t", [])
        self._firsts: dict[object, tuple[_Steps, Group]] = {}

    def of(self, group: Group, members: Sequence[Member]) -> list[int]:
        """The stored frames that follow a gap."""
        found: list[int] = []
        spans_files = False
        latest: Ruler = ()
        for member in members:
            ruler = member.rulers.get("t", ())
            is_index = rulers.is_index(ruler)  # then each file counts its frames anew
            if not rulers.model_of(ruler) or (is_index and group.segments):
                continue
            if rulers.are_alike(ruler, latest):
                continue
            latest = ruler
            if _UNEVEN_BY_DESIGN.fullmatch(ruler[0].dimension.name):
                found += _reversals(ruler)
                continue
            for start, steps, frames in _series(ruler):
                found += (start + gap for gap in steps.gaps)
                spans_files |= bool(steps.median) and frames == sum(group.frames)
                self._require_usual_step((*member[:2], bool(steps.model.units)), steps, group)
        for name, steps in self._of_each_row(group):
            found += steps.gaps
            self._require_usual_step(name, steps, group)
        if group.segments and not spans_files:
            steps = self._by_names(group)
            found += np.cumsum(group.frames)[np.array(steps.gaps, int) - 1].tolist()
            if steps.model.units and max(group.frames) == 1:  # a mere number gives no lead time
                self._require_usual_step(_NAMES, steps, group)
        return found

    def _of_each_row(self, group: Group) -> Iterator[tuple[str, _Steps]]:
        """For a label with each run's own times. A group's runs share their gaps."""
        for name, parts in () if group.segments else group.labels.items():
            for part in (part for part in parts if part.axes in ("nt", "tn")):
                units, calendar = (part.table.declared or Declaration())[:2]
                if part.values.ndim == 2 and is_time_series(part.name, units):
                    times = part.values if part.axes == "nt" else part.values.T
                    model = Coordinates(0, 0, 0, b"", units, calendar)
                    for steps in np.unique(np.diff(times.astype(np.float64)), axis=0):
                        yield name, _judged(steps, model)

    def _by_names(self, group: Group) -> _Steps:
        """A name may count the files, or give the time of its file's first frame."""
        numbers = np.array(numbers_of(group.segments, self._captures), np.longdouble)
        steps = np.diff(numbers).astype(np.float64)
        units = SECONDS_UNITS if has_dates(group.segments, self._captures) else ("", "")
        model = Coordinates(0, 0, 0, b"", *units)
        per_frame = steps / np.maximum(group.frames[:-1], 1)
        return min(_judged(steps, model), _judged(per_frame, model), key=lambda own: len(own.gaps))

    def _require_usual_step(self, source: object, steps: _Steps, group: Group) -> None:
        if not steps.median:
            return
        first, first_group = self._firsts.setdefault(source, (steps, group))
        ratio = steps.median / first.median
        if steps.model.units != first.model.units:
            ratio *= _ratio_of_units(steps.model, first.model)
        if not _is_same_step(ratio):
            raise DataError(
                f"{group.path}: its frames are {_interval(steps)} apart, but those of "
                f"{first_group.path} are {_interval(first)} apart, so windows would mix lead "
                "times. Leave one out of `files`, or write `gaps: ignore` to allow that."
            )


def _series(ruler: Ruler) -> Iterator[tuple[int, _Steps, int]]:
    """Its first frame, its steps and its frames: all in one, if the files' times can be related."""
    model = rulers.model_of(ruler)
    assert model
    if not ruler[1:]:
        yield 0, _of_one_file(model), model.cells
        return
    if all(own.coordinates and conversion(own.coordinates, model) for own in ruler if own.cells):
        times = rulers.values_of(ruler, model)
        steps = _judged(np.diff(times), model)
        yield 0, steps._replace(gaps=[*steps.gaps, *_in_odd_files(ruler, steps)]), len(times)
        return
    start = 0
    for stretch in ruler:
        if stretch.coordinates:
            yield start, _of_one_file(stretch.coordinates), stretch.cells
        start += stretch.cells


def _in_odd_files(ruler: Ruler, steps: _Steps) -> Iterator[int]:
    """The frames of files whose own regular step is another, as of 3 hours among 4."""
    start = 0
    for stretch in ruler:
        if steps.median and stretch.cells > 2 and (own := stretch.coordinates) and not own.uneven:
            ratio = abs(own.step) / steps.median
            if own.units != steps.model.units:
                ratio *= _ratio_of_units(own, steps.model)
            if not _is_same_step(ratio):
                yield from range(start + 1, start + stretch.cells)
        start += stretch.cells


def _is_same_step(ratio: float) -> bool:
    return 1 / _SAME_STEP_WITHIN <= ratio <= _SAME_STEP_WITHIN


def _reversals(ruler: Ruler) -> list[int]:
    """Snapshots are seldom evenly spaced in redshift, so only a step that is not forward counts."""
    model = rulers.model_of(ruler)
    assert model
    directions = np.sign(np.diff(rulers.values_of(ruler, model)))
    return _judged(directions, model).gaps if np.isfinite(directions).all() else []


def _of_one_file(times: Coordinates) -> _Steps:
    if times.uneven:
        return _of_uneven(times)
    stands_still = not times.step and times.first  # all 0 is a coordinate that was never written
    return _Steps(list(range(1, times.cells)) if stands_still else [], abs(times.step), times)


@functools.lru_cache(16)  # the runs of a suite often have the same times
def _of_uneven(times: Coordinates) -> _Steps:
    return _judged(np.diff(times.values), times)


def _judged(steps: Array, model: Coordinates) -> _Steps:
    """Forward is the way that most steps go, since a redshift falls."""
    if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0):
        steps = -steps
    forward = np.sort(steps[steps > 0])
    if not len(forward):
        return _Steps([], 0, model)
    median = float(forward[(len(forward) - 1) // 2])  # the lower, so that 0, 1, 3 has a gap
    is_usual = (steps < median * _GAP_FROM) & (steps * _GAP_FROM > median)
    return _Steps((np.flatnonzero(~is_usual) + 1).tolist(), median, model)


def _ratio_of_units(one: Coordinates, other: Coordinates) -> float:
    seconds, their_seconds = seconds_in_unit(one), seconds_in_unit(other)
    if seconds and their_seconds:
        return seconds / their_seconds
    return (conversion(one, other) or (1, 0))[0]


def _interval(steps: _Steps) -> str:
    return f"{steps.median:g} {steps.model.units.partition(' since ')[0]:.40}".strip()
