"""Concatenates and compares a label's numbers without rounding them, whatever their types."""

from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array

EXACT = np.longdouble  # on Linux it holds every 64-bit integer and float exactly

# One group's values of a label: an array for each of the label's datasets or columns, in its own
# stored type, with a row for each trajectory. Side by side, they are the label's columns.
# Several parts are 2D, but a lone part may have any rank. A label with time has an axis of frames
# after the rows, until `tables.py` makes each frame a row, before the groups are concatenated.
Parts = list[Array]


def concatenate_exactly(arrays: Sequence[Array], axis: int) -> Array:
    """Concatenate arrays. NumPy alone would round 64-bit integers beside other types."""
    if len(arrays) == 1:
        return arrays[0]
    dtypes = {array.dtype for array in arrays}
    common_dtype = np.result_type(*dtypes)
    has_64_bit_integers = any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes)
    if common_dtype.kind == "f" and has_64_bit_integers:
        return np.concatenate(arrays, axis, dtype=EXACT)
    return np.concatenate(arrays, axis, dtype=common_dtype)


def concatenate_groups(parts_by_group: Sequence[Parts]) -> Array:
    """Make one array, with each group's parts side by side, and the groups below each other."""
    by_group = [concatenate_exactly(parts, axis=1) for parts in parts_by_group]
    return concatenate_exactly(by_group, axis=0)


def make_comparable(numbers: Sequence[float], values: Array) -> Array:
    """Round the spec's numbers as the values were, so that 0.1 equals a stored float32 0.1.

    The numbers are a label's `keep` or `classes`. Beside integer values, they are left unrounded.
    """
    with np.errstate(over="ignore"):
        exact = np.array([EXACT(number) for number in numbers])
        if values.dtype.kind == "f":
            return exact.astype(values.dtype)
        return exact
