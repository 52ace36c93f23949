"""Checks that the slabs of a join adjoin: by their coordinates, or else by their numbers."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._catalog.checks.coordinates import wrapped
from dali_cosmo._errors import DataError
from dali_cosmo._formats.cf.units import conversion
from dali_cosmo._formats.declaration import Coordinates
from dali_cosmo._formats.stored_array import StoredArray

Slabs = tuple[Sequence[StoredArray], int]  # of one dataset, and the axis along which they lie
_MISSING_FROM = 1.5  # times the usual step


class Box(NamedTuple):
    """What a join in space has made of its slabs."""

    path: str  # of the first
    run: object  # the same for the snapshots of one trajectory, and for the rows of one box
    numbers: Sequence[float]  # of its slabs
    cells: int


def require_no_missing_slab(axis: str, numbers: Sequence[float], datasets: Sequence[Slabs]) -> None:
    if [own for own in datasets if _coordinates_go_on(axis, *own)] or not datasets:
        return
    # The numbers count the slabs, are evenly spaced, or give the cell at which each begins.
    steps = np.diff(numbers)
    if any(np.array_equal(steps, [a.shape[at] for a in arrays[:-1]]) for arrays, at in datasets):
        return
    usual = steps.min() if len(steps) > 1 else 1
    for at in np.flatnonzero(steps > _MISSING_FROM * usual).tolist():
        before, after = datasets[0][0][at : at + 2]
        raise DataError(
            f"{after.path}: {after.name} follows {before.path}: {before.name}, so a slab on {axis} "
            "seems to be missing between them. Add it; or if none is, write `gaps: ignore`."
        )


def require_same_slabs(axis: str, boxes: Sequence[Box]) -> None:
    """A box that lacks its first or last slab shows only beside the others."""
    for box in boxes:
        fullest = max(boxes[0], box, key=lambda each: (each.cells, -each.numbers[0]))
        other = box if fullest is boxes[0] else boxes[0]
        lacking = sorted(set(fullest.numbers) - set(other.numbers))
        is_elsewhere = box.run != boxes[0].run and len(lacking) == len(fullest.numbers)
        starts_alike = other.numbers[0] == fullest.numbers[0]
        if lacking and not is_elsewhere and not (starts_alike and other.cells == fullest.cells):
            raise DataError(
                f"{other.path}: its box has no slab {lacking[0]:g} on {axis}, but that of "
                f"{fullest.path} has, so one seems to be missing. Add it; or if none is, write "
                "`gaps: ignore`."
            )


def _coordinates_go_on(axis: str, arrays: Sequence[StoredArray], at: int) -> bool:
    """False if the files have none."""
    found = [own for array in arrays if (own := _coordinates_of(array, at))]
    if len(found) < len(arrays) or all(own.is_index for own in found):
        return False
    if not any(own.step for own in found):  # each slab is one cell thick
        return False
    usual = max((own.step for own in found), key=abs)
    for array, (before, own) in zip(arrays[1:], itertools.pairwise(found), strict=True):
        last = before.values[-1]
        factor, shift = conversion(own, before) or (1, 0)
        step = before.step or usual
        apart = wrapped(np.array(own.first * factor + shift - last), before) / step
        if not 0 < apart <= _MISSING_FROM * max(1, own.step * factor / step):
            raise DataError(
                f"{array.path}: on {axis}, {array.name} begins at {own.first:g}, but the slab "
                f"before it runs from {before.first:g} to {last:g}. Number the files in the "
                "order of their cells, and leave none out; or write `gaps: ignore`."
            )
    return True


def _coordinates_of(array: StoredArray, at: int) -> Coordinates | None:
    dimensions = array.declared.dimensions[at:] if array.declared else ()
    return dimensions[0].coordinates if dimensions else None
