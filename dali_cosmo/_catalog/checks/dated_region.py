"""Finds each group's frames between the dates of a `region` on t. The end is left out.

A frame's date is its time coordinate, in a field or else in a label. Where the files have none, it
comes from the captures of a `join`.
"""

import datetime
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.checks.alignment import SampleDataset, iterate_sample_datasets
from dali_cosmo._catalog.checks.coordinates import convert_values, describe_cell, find_reference
from dali_cosmo._catalog.scan.groups import Group
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._formats.cf.units import find_conversion
from dali_cosmo._formats.declaration import Coordinates, is_date_units
from dali_cosmo._spec.dates import parse_date_as_seconds
from dali_cosmo._spec.schema import Schema

_ROUNDING = 1e-14  # of a time that was converted to other units, relative to its value


class _Times(NamedTuple):
    """The times of a group's frames, and of the region's two ends, in one unit."""

    frames: Array
    start: float
    stop: float
    first_frame: str  # in words, for a message


def find_dated_frames(schema: Schema, groups: Sequence[Group]) -> Sequence[Group]:
    """Give the joined groups with their `dated_frames`, if the region on t has dates."""
    if not schema.has_dated_region:
        return groups
    region = schema.region["t"]
    dated_groups = []
    examples = []
    has_frames = False
    for group, datasets in zip(groups, iterate_sample_datasets(schema, groups), strict=True):
        times = _read_coordinates(region, datasets) or _read_captures(schema, group)
        if times is None:
            raise SpecError(
                f"region.t: {region} are dates, but {group.describe()} declares none for each of "
                "its frames. That takes a time coordinate in units such as 'days since "
                "2000-01-01', or a `join` whose captures are dates. Count frames instead."
            )
        start, stop = _find_frames_between(times, group)
        has_frames |= start < stop
        examples.append(times.first_frame)
        dated_groups.append(group._replace(dated_frames=[start, stop, *region[2:]]))
    if not has_frames:
        raise SpecError(
            f"region.t: no frame lies in {region}. At the first, {examples[0]}. Give other dates."
        )
    return dated_groups


def _find_frames_between(times: _Times, group: Group) -> tuple[int, int]:
    [inside] = np.nonzero((times.start <= times.frames) & (times.frames < times.stop))
    if len(inside) == 0:
        return 0, 0
    jumps = np.flatnonzero(np.diff(inside) > 1)
    if len(jumps):
        raise DataError(
            f"region.t: {group.describe_frame(int(inside[jumps[0]]) + 1)} lies outside the dates, "
            "between frames that lie inside. Put the frames in order, or count frames instead."
        )
    return int(inside[0]), int(inside[-1]) + 1


# From a time coordinate


def _read_coordinates(region: Sequence[str], datasets: Sequence[SampleDataset]) -> _Times | None:
    """Take the times of the first dataset that has a date for every frame."""
    for dataset in sorted(datasets, key=lambda dataset: not dataset.is_compared):
        coordinate = dataset.coordinates.get("t", ())
        reference = find_reference(coordinate)
        if reference is None or not is_date_units(reference.units):
            continue
        frames = convert_values(coordinate, reference)
        if np.isnan(frames).any():
            continue
        start = _to_units(region[0], reference, frames) if region[0] else -np.inf
        stop = _to_units(region[1], reference, frames) if region[1] else np.inf
        return _Times(frames, start, stop, describe_cell(coordinate, 0))
    return None


def _to_units(date: str, reference: Coordinates, frames: Array) -> float:
    """Give the least stored time that stands for this date, allowing for rounding."""
    conversion = find_conversion(reference._replace(units=f"seconds since {date}"), reference)
    if conversion is None:
        raise SpecError(
            f"region.t: {date} cannot be put in {reference.units!r} of the "
            f"{reference.calendar or 'standard'} calendar. Give a day that it has, or count frames."
        )
    _, time = conversion
    may_be_float32 = np.array_equal(frames.astype(np.float32), frames)
    spacing = float(np.spacing(np.float32(abs(time))))
    if may_be_float32 and spacing < np.abs(np.diff(frames)).min(initial=np.inf):
        time = min(time, float(np.float32(time)))
    return time - abs(time) * _ROUNDING


# From the captures of a join


def _read_captures(schema: Schema, group: Group) -> _Times | None:
    """Give each frame its file's date. A file of several frames must lie on one side of an end."""
    captures = schema.joined_by.get("t")
    if not captures:
        return None
    texts = ["-".join(segment.captures[name] for name in captures) for segment in group.segments]
    dates = [parse_date_as_seconds(text) for text in texts]
    if None in dates:
        return None
    file_starts = np.array(dates)

    bounds = []
    for date, open_end in zip(schema.region["t"], (-np.inf, np.inf), strict=False):
        time = parse_date_as_seconds(date) if date else open_end
        if time is None:
            raise SpecError(f"region.t: there is no {date}. Give a day of the calendar.")
        if date:
            _require_between_files(date, time, file_starts, group)
        bounds.append(time)
    start, stop = bounds
    frames = file_starts.repeat(group.segment_lengths)
    return _Times(frames, start, stop, f"{group.describe()} has the date {texts[0]}")


def _require_between_files(date: str, time: float, file_starts: Array, group: Group) -> None:
    number = int(file_starts.searchsorted(time, "right")) - 1  # of the last file to begin by then
    if number < 0 or file_starts[number] == time or group.segment_lengths[number] <= 1:
        return
    if number == len(file_starts) - 1 and _is_after_last_file(time, file_starts):
        return
    raise SpecError(
        f"region.t: {date} may lie among the {group.segment_lengths[number]} frames of "
        f"{group.segments[number].describe()}, which have no dates of their own. Give the date at "
        "which a file begins, or null for the end."
    )


def _is_after_last_file(time: float, file_starts: Array) -> bool:
    """Whether a further file would have begun by this time, if the last is like the others."""
    if len(file_starts) < 2:
        return False
    durations = np.diff(file_starts)
    date = datetime.datetime.min + datetime.timedelta(seconds=time)
    if date.day == 1:  # months and years differ in length
        return bool(time >= file_starts[-1] + durations.min())
    return bool(time >= file_starts[-1] + durations.max())
