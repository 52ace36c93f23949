"""The one rule for gaps: a step in time that is not about the median step of its whole run.

The times are a run's coordinates on t, in any unit. Where those do not tell how far two files of
a join are apart, the numbers or dates in their names do.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog import rulers
from dali_cosmo._catalog.alignment import Member
from dali_cosmo._catalog.groups import Group
from dali_cosmo._catalog.joins import has_dates, numbers_of
from dali_cosmo._catalog.rulers import Ruler
from dali_cosmo._errors import DataError
from dali_cosmo._formats.declaration import Coordinates
from dali_cosmo._formats.measures import conversion, seconds_in_unit
from dali_cosmo._spec.dates import SECONDS_UNITS
from dali_cosmo._spec.schema import Schema

_GAP_FROM = 1.5  # times longer or shorter than the median step
_SAME_STEP_WITHIN = 1.2  # between runs; months differ by up to 1.11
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
            if rulers.is_index(ruler) or rulers.are_alike(ruler, latest):
                continue
            latest = ruler
            for start, steps, frames in _series(ruler):
                found += (start + gap for gap in steps.gaps)
                spans_files |= bool(steps.median) and frames == sum(group.frames)
                self._require_usual_step(member[:2], steps, group)
        if group.segments and not spans_files:
            steps = self._by_names(group)
            found += np.cumsum(group.frames)[np.array(steps.gaps, int) - 1].tolist()
            if steps.model.units and max(group.frames) == 1:  # a mere number gives no lead time
                self._require_usual_step(_NAMES, steps, group)
        return found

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
        if not 1 / _SAME_STEP_WITHIN <= ratio <= _SAME_STEP_WITHIN:
            raise DataError(
                f"{group.path}: its frames are {_interval(steps)} apart, but those of "
                f"{first_group.path} are {_interval(first)} apart, so windows would mix lead "
                "times. Give each its own loader, or write `gaps: ignore` to allow that."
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
        yield 0, _judged(np.diff(times), model), len(times)
        return
    start = 0
    for stretch in ruler:
        if stretch.coordinates:
            yield start, _of_one_file(stretch.coordinates), stretch.cells
        start += stretch.cells


def _of_one_file(times: Coordinates) -> _Steps:
    return _of_uneven(times) if times.uneven else _Steps([], abs(times.step), times)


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
    is_usual = (steps <= median * _GAP_FROM) & (steps >= median / _GAP_FROM)
    return _Steps((np.flatnonzero(~is_usual) + 1).tolist(), median, model)


def _ratio_of_units(one: Coordinates, other: Coordinates) -> float:
    seconds, their_seconds = seconds_in_unit(one), seconds_in_unit(other)
    if seconds and their_seconds:
        return seconds / their_seconds
    return (conversion(one, other) or (1, 0))[0]


def _interval(steps: _Steps) -> str:
    return f"{steps.median:g} {steps.model.units.partition(' since ')[0]:.40}".strip()
