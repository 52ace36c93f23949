"""Checks that the slabs of a join adjoin: by their coordinates, or else by their numbers."""

import itertools
from collections.abc import Sequence

import numpy as np

from dali_cosmo._errors import DataError
from dali_cosmo._formats.declaration import GAP_FROM, Period
from dali_cosmo._formats.stored_array import StoredArray

Slabs = tuple[Sequence[StoredArray], int]  # of one dataset, and the axis along which they lie


def require_no_missing_slab(axis: str, numbers: Sequence[float], datasets: Sequence[Slabs]) -> None:
    if [own for own in datasets if _coordinates_go_on(axis, *own)] or not datasets:
        return
    # The numbers count the slabs, are evenly spaced, or give the cell at which each begins.
    steps = np.diff(numbers)
    if any(np.array_equal(steps, [a.shape[at] for a in arrays[:-1]]) for arrays, at in datasets):
        return
    usual = steps.min() if len(steps) > 1 else 1
    for at in np.flatnonzero(steps > GAP_FROM * usual).tolist():
        before, after = datasets[0][0][at : at + 2]
        raise DataError(
            f"{after.path}: {after.name} follows {before.path}: {before.name}, so a slab on {axis} "
            "seems to be missing between them. Add it; or if none is, write `gaps: ignore`."
        )


def _coordinates_go_on(axis: str, arrays: Sequence[StoredArray], at: int) -> bool:
    """False if the files have none."""
    periods = [own for array in arrays if (own := _period_of(array, at))]
    if len(periods) < len(arrays):
        return False
    for array, (before, own) in zip(arrays[1:], itertools.pairwise(periods), strict=True):
        steps = (own.first - before.last + np.array([0, 360, -360])) / before.step  # a longitude
        if not ((steps > 0) & (steps <= GAP_FROM * max(1, own.step / before.step))).any():
            raise DataError(
                f"{array.path}: on {axis}, {array.name} begins at {own.first:g}, but the slab "
                f"before it runs from {before.first:g} to {before.last:g}. Number the files in the "
                "order of their cells, and leave none out; or write `gaps: ignore`."
            )
    return True


def _period_of(array: StoredArray, at: int) -> Period | None:
    dimensions = array.declared.dimensions[at:] if array.declared else ()
    period = dimensions[0].period if dimensions else None
    return period if period and period.step else None
