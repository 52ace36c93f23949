"""Finds the gaps in each run's time axis, so that no window of frames spans one.

A *run* is a group's series of frames. A *gap* is a step in time that is not about the median step
of its whole run: frames are missing or repeated there, or time goes back.

The times are the run's coordinates on t, in any unit. Where those do not tell how far two files of
a join are apart, the numbers or dates in the files' names do.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.checks.alignment import SampleDataset
from dali_cosmo._catalog.checks.coordinates import (
    AxisCoordinate,
    are_identical,
    convert_values,
    find_reference,
    is_index,
)
from dali_cosmo._catalog.scan.groups import Group
from dali_cosmo._catalog.scan.joins import has_dates, positions_in_join
from dali_cosmo._errors import DataError
from dali_cosmo._formats.cf.coordinates import is_time_series
from dali_cosmo._formats.cf.units import find_conversion, seconds_in_unit
from dali_cosmo._formats.declaration import Coordinates, Declaration
from dali_cosmo._spec.dates import UNITS_AND_CALENDAR
from dali_cosmo._spec.schema import Schema

_GAP_RATIO = 1.5  # a step this many times longer or shorter than the median is a gap
_SAME_STEP_RATIO = 1.2  # the most by which runs' steps may differ; months differ by up to 1.11
_UNEVEN_BY_DESIGN = re.compile(r"redshifts?|z|a|(scale|expansion)_?factor", re.I)
_FILE_NAMES = "the files' names"  # as a source of times


class _Spacing(NamedTuple):
    """How a series of times is spaced."""

    gaps: list[int]  # the frames that follow a gap, counted from the start of the series
    median_step: float  # 0 if time stands still, and so tells nothing
    reference: Coordinates  # has the units of that step


class _Series(NamedTuple):
    """Consecutive frames of a run whose times can be related to each other."""

    first_frame: int
    num_frames: int
    spacing: _Spacing


class GapFinder:
    """Finds the gaps of one run after another, and requires all runs to have the same time step."""

    def __init__(self, schema: Schema) -> None:
        self._time_captures = schema.joined_by.get("t", [])
        # For each source of times, such as a dataset: the first run that had a step.
        self._first_runs: dict[object, tuple[_Spacing, Group]] = {}

    def find(self, group: Group, datasets: Sequence[SampleDataset]) -> list[int]:
        """Find the stored frames of a group that follow a gap. They may repeat, in any order."""
        gaps: list[int] = []
        is_whole_run_timed = False
        for dataset, times, reference in _iterate_time_coordinates(group, datasets):
            if _UNEVEN_BY_DESIGN.fullmatch(times[0].dimension.name):
                gaps += _find_reversals(times, reference)
                continue
            for first_frame, num_frames, spacing in _split_into_series(times, reference):
                gaps += [first_frame + gap for gap in spacing.gaps]
                if spacing.median_step and num_frames == sum(group.segment_lengths):
                    is_whole_run_timed = True
                source = (dataset.key, dataset.number, bool(spacing.reference.units))
                self._require_usual_step(source, spacing, group)

        if not group.segments:
            for label_name, spacing in _measure_time_labels(group):
                gaps += spacing.gaps
                self._require_usual_step(label_name, spacing, group)
        elif not is_whole_run_timed:
            gaps += self._find_gaps_between_files(group)
        return gaps

    def _find_gaps_between_files(self, group: Group) -> list[int]:
        """Find the gaps of a join from the numbers or dates in its files' names."""
        numbers = np.array(positions_in_join(group.segments, self._time_captures), np.longdouble)
        steps = np.diff(numbers).astype(np.float64)
        if has_dates(group.segments, self._time_captures):
            reference = _make_reference(*UNITS_AND_CALENDAR)
        else:
            reference = _make_reference(units="", calendar="")

        # A name may count the files, or give the time of its file's first frame.
        # We believe whichever reading leaves fewer gaps.
        per_file = _measure_steps(steps, reference)
        per_frame = _measure_steps(steps / np.maximum(group.segment_lengths[:-1], 1), reference)
        spacing = min(per_file, per_frame, key=lambda reading: len(reading.gaps))

        if reference.units and max(group.segment_lengths) == 1:  # a mere number gives no lead time
            self._require_usual_step(_FILE_NAMES, spacing, group)
        file_ends = np.cumsum(group.segment_lengths).tolist()
        return [file_ends[file_after_gap - 1] for file_after_gap in spacing.gaps]

    def _require_usual_step(self, source: object, spacing: _Spacing, group: Group) -> None:
        """Compare a run's step with that of the first run whose times had the same source."""
        if not spacing.median_step:
            return
        first_spacing, first_group = self._first_runs.setdefault(source, (spacing, group))
        if not _is_same_step(spacing.median_step, spacing.reference, first_spacing):
            raise DataError(
                f"{group.path}: its frames are {_describe_step(spacing)} apart, but those of "
                f"{first_group.path} are {_describe_step(first_spacing)} apart, so windows would "
                "mix lead times. Leave one out of `files`, or write `gaps: ignore` to allow that."
            )


def _iterate_time_coordinates(
    group: Group, datasets: Sequence[SampleDataset]
) -> Iterator[tuple[SampleDataset, AxisCoordinate, Coordinates]]:
    """Yield the datasets whose times can show a gap, each with its times and their reference."""
    previous_times: AxisCoordinate = ()
    for dataset in datasets:
        times = dataset.coordinates.get("t", ())
        reference = find_reference(times)
        if reference is None:
            continue
        if group.segments and is_index(times):  # each file counts its frames anew
            continue
        if not are_identical(times, previous_times):
            previous_times = times
            yield dataset, times, reference


def _measure_time_labels(group: Group) -> Iterator[tuple[str, _Spacing]]:
    """Measure the labels that hold each trajectory's own times, and yield them with their names.

    The trajectories of a group share their gaps, so a gap in one counts for all.
    """
    for name, parts in group.labels.items():
        for part in parts:
            if part.axes not in ("nt", "tn") or part.values.ndim != 2:
                continue
            declared = part.table.declaration or Declaration()
            if not is_time_series(part.name, declared.units):
                continue
            times = part.values if part.axes == "nt" else part.values.T
            reference = _make_reference(declared.units, declared.calendar)
            steps_by_trajectory = np.diff(times.astype(np.float64))
            for steps in np.unique(steps_by_trajectory, axis=0):
                yield name, _measure_steps(steps, reference)


def _split_into_series(times: AxisCoordinate, reference: Coordinates) -> Iterator[_Series]:
    """Yield the whole run as one series if its files' times can be related, or else each file."""
    if len(times) == 1:
        yield _Series(0, reference.cells, _measure_file(reference))
    elif all(
        part.numbers and find_conversion(part.numbers, reference) for part in times if part.cells
    ):
        values = convert_values(times, reference)
        spacing = _measure_steps(np.diff(values), reference)
        gaps = spacing.gaps + _find_frames_at_another_step(times, spacing)
        yield _Series(0, len(values), spacing._replace(gaps=gaps))
    else:
        first_frame = 0
        for part in times:
            if part.numbers:
                yield _Series(first_frame, part.cells, _measure_file(part.numbers))
            first_frame += part.cells


def _find_frames_at_another_step(times: AxisCoordinate, run_spacing: _Spacing) -> list[int]:
    """Find the frames inside files whose own regular step is not the run's.

    A file at 3 hours among files at 4 is too near the median for `_GAP_RATIO` to catch it.
    """
    if not run_spacing.median_step:
        return []
    frames: list[int] = []
    first_frame = 0
    for part in times:
        numbers = part.numbers
        if (
            numbers
            and not numbers.uneven
            and part.cells > 2  # a single step is not yet a regular one
            and not _is_same_step(abs(numbers.step), numbers, run_spacing)
        ):
            frames += range(first_frame + 1, first_frame + part.cells)
        first_frame += part.cells
    return frames


def _find_reversals(times: AxisCoordinate, reference: Coordinates) -> list[int]:
    """Find the frames that follow a step that is not forward.

    Snapshots are seldom evenly spaced in redshift, so there only such a step counts as a gap.
    """
    directions = np.sign(np.diff(convert_values(times, reference)))
    if not np.isfinite(directions).all():
        return []
    return _measure_steps(directions, reference).gaps


def _measure_file(times: Coordinates) -> _Spacing:
    """Measure the times of one file."""
    if times.uneven:
        return _measure_uneven_file(times)
    # Times that are all 0 were never written, and tell nothing.
    stands_still = times.step == 0 and times.first != 0
    gaps = list(range(1, times.cells)) if stands_still else []
    return _Spacing(gaps, abs(times.step), times)


@functools.lru_cache(16)  # the runs of a suite often have the same times
def _measure_uneven_file(times: Coordinates) -> _Spacing:
    return _measure_steps(np.diff(times.values), times)


def _measure_steps(steps: Array, reference: Coordinates) -> _Spacing:
    """Find the median of the steps between frames, and the steps that are far from it."""
    # Forward is the way that most steps go, since a redshift falls.
    if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0):
        steps = -steps
    forward_steps = np.sort(steps[steps > 0])
    if len(forward_steps) == 0:
        return _Spacing(gaps=[], median_step=0, reference=reference)
    # Of two middle steps take the shorter, so that the times 0, 1, 3 have a gap.
    median = float(forward_steps[(len(forward_steps) - 1) // 2])
    is_usual = (steps < median * _GAP_RATIO) & (steps * _GAP_RATIO > median)
    frames_after_gaps = np.flatnonzero(~is_usual) + 1
    return _Spacing(frames_after_gaps.tolist(), median, reference)


def _is_same_step(step: float, reference: Coordinates, usual: _Spacing) -> bool:
    """Whether a step, in the units of `reference`, is about the median step of `usual`."""
    ratio = step / usual.median_step
    if reference.units != usual.reference.units:
        ratio *= _compute_unit_ratio(reference, usual.reference)
    return 1 / _SAME_STEP_RATIO <= ratio <= _SAME_STEP_RATIO


def _compute_unit_ratio(given: Coordinates, wanted: Coordinates) -> float:
    """Compute how many of the wanted units make one given unit. Gives 1 if that is not known."""
    given_seconds = seconds_in_unit(given)
    wanted_seconds = seconds_in_unit(wanted)
    if given_seconds and wanted_seconds:
        return given_seconds / wanted_seconds
    factor, _ = find_conversion(given, wanted) or (1, 0)
    return factor


def _make_reference(units: str, calendar: str) -> Coordinates:
    """Make coordinates without cells, which only carry units."""
    return Coordinates(cells=0, first=0, step=0, uneven=b"", units=units, calendar=calendar)


def _describe_step(spacing: _Spacing) -> str:
    """Word the median step for a message, as in "6 hours"."""
    unit, _, _ = spacing.reference.units.partition(" since ")
    return f"{spacing.median_step:g} {unit:.40}".strip()
