"""Checks that no file is missing from a simulation's box that is joined along a spatial axis.

Each file holds a *segment* of the box. Segments must adjoin: by their coordinates if they have any,
and otherwise by the numbers in their files' names. The spec's top-level `gaps: ignore` turns all of
this off.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._catalog.checks.coordinates import wrap_angles
from dali_cosmo._errors import DataError
from dali_cosmo._formats.cf.units import find_conversion
from dali_cosmo._formats.declaration import Coordinates
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._storage.stores.path import StorePath

# One dataset's array in each segment, and the number of the stored axis along which they lie.
SegmentedDataset = tuple[Sequence[StoredArray], int]

_MAX_STEP_RATIO = 1.5  # to the usual step; a longer one means that a segment is missing


class JoinedBox(NamedTuple):
    """A simulation's box, as a join in space has put it together."""

    path: StorePath  # of its first segment
    # Identifies the simulation run. It is the same for all its snapshots, and for the strips of a
    # box that is still to be joined along another spatial axis.
    run: object
    numbers: Sequence[float]  # of its segments, from their names, in order
    cells: int  # along the axis of the join


def require_no_missing_segment(
    axis: str, numbers: Sequence[float], datasets: Sequence[SegmentedDataset]
) -> None:
    """Raise a `DataError` if a segment is missing between two others of one box."""
    is_settled_by_coordinates = False
    for arrays, axis_number in datasets:
        coordinates = _collect_coordinates(arrays, axis_number)
        if coordinates:
            _require_adjoining(axis, arrays, coordinates)
            is_settled_by_coordinates = True
    if datasets and not is_settled_by_coordinates:
        _require_no_missing_number(axis, numbers, datasets)


def require_same_segments(axis: str, boxes: Sequence[JoinedBox]) -> None:
    """Raise a `DataError` if a box lacks segments that another has.

    A missing first or last segment shows only in this way. Each box is compared with the first.
    """
    for box in boxes:
        first = boxes[0]
        fuller = max(first, box, key=_fullness_key)
        lesser = box if fuller is first else first
        missing_numbers = set(fuller.numbers) - set(lesser.numbers)
        if not missing_numbers:
            continue
        # Another run may number its files on from this one's, or be cut into fewer, thicker ones.
        is_numbered_apart = box.run != first.run and len(missing_numbers) == len(fuller.numbers)
        is_cut_otherwise = lesser.numbers[0] == fuller.numbers[0] and lesser.cells == fuller.cells
        if not (is_numbered_apart or is_cut_otherwise):
            raise DataError(
                f"{lesser.path}: its box has no segment {min(missing_numbers):g} on {axis}, but "
                f"that of {fuller.path} has, so one seems to be missing. Add it; or if none is, "
                "write `gaps: ignore`."
            )


def _fullness_key(box: JoinedBox) -> tuple[int, float]:
    """Rank a box higher if it has more cells, or else if its numbers begin earlier."""
    return box.cells, -box.numbers[0]


def _collect_coordinates(arrays: Sequence[StoredArray], axis_number: int) -> list[Coordinates]:
    """Collect the coordinates that each file declares. Empty if they do not place the segments."""
    by_segment = []
    for array in arrays:
        if not array.declaration or axis_number >= len(array.declaration.dimensions):
            return []
        coordinates = array.declaration.dimensions[axis_number].coordinates
        if coordinates is None:
            return []
        by_segment.append(coordinates)
    if all(coordinates.is_index for coordinates in by_segment):  # each just counts its own cells
        return []
    if not any(coordinates.step for coordinates in by_segment):  # each is one cell thick
        return []
    return by_segment


def _require_adjoining(
    axis: str, arrays: Sequence[StoredArray], by_segment: Sequence[Coordinates]
) -> None:
    """Require each segment to begin about one cell after the end of the one before it."""
    longest_step = max((coordinates.step for coordinates in by_segment), key=abs)
    for array, (previous, current) in zip(arrays[1:], itertools.pairwise(by_segment), strict=True):
        # Distances are in the previous segment's units, and then in its steps.
        # There is no conversion only for dates that cannot be related. They are taken as they are.
        factor, shift = find_conversion(current, previous) or (1, 0)
        previous_end = previous.values[-1]
        step = previous.step or longest_step  # a segment that is one cell thick has the step 0
        distance = wrap_angles(np.array(current.first * factor + shift - previous_end), previous)
        relative_cell_size = current.step * factor / step
        if not 0 < distance / step <= _MAX_STEP_RATIO * max(1, relative_cell_size):
            raise DataError(
                f"{array.path}: on {axis}, {array.name} begins at {current.first:g}, but the "
                f"segment before it runs from {previous.first:g} to {previous_end:g}. Number the "
                "files in the order of their cells, and leave none out; or write `gaps: ignore`."
            )


def _require_no_missing_number(
    axis: str, numbers: Sequence[float], datasets: Sequence[SegmentedDataset]
) -> None:
    """Require the numbers in the files' names to leave no room for another segment.

    They may be each segment's first cell, as in 0, 4, 7, or be evenly spaced. Two numbers count as
    evenly spaced only if they are consecutive.
    """
    steps = np.diff(numbers)
    for arrays, axis_number in datasets:
        thicknesses = [array.shape[axis_number] for array in arrays[:-1]]
        if np.array_equal(steps, thicknesses):
            return
    usual_step = steps.min() if len(steps) > 1 else 1
    is_too_long = steps > _MAX_STEP_RATIO * usual_step
    if is_too_long.any():
        arrays, _ = datasets[0]
        segment = int(is_too_long.argmax())
        before = arrays[segment]
        after = arrays[segment + 1]
        raise DataError(
            f"{after.path}: {after.name} follows {before.path}: {before.name}, so a segment on "
            f"{axis} seems to be missing between them. Add it; or if none is, write `gaps: ignore`."
        )
