"""From the numbers that a file stores to the values that they stand for."""

import math
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array

_OTHER_SIGN = str.maketrans("iu", "ui")


class Unpacking(NamedTuple):
    """What a spec asks for."""

    is_on: bool = True
    is_explicit: bool = False
    keeps_missing: bool = False  # an integer cannot be NaN


class Packing(NamedTuple):
    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[float, ...] = ()  # stored values that mean "missing"
    low: float = -math.inf  # as do those outside this range
    high: float = math.inf
    swaps_sign: bool = False  # whether a signed type holds unsigned values, or the reverse
    keeps_missing: bool = False  # whether missing values stay as stored, or become NaN
    is_declared: bool = True  # False if it is only netCDF's default fill
    named_by: tuple[str, ...] = ()  # the attributes that say what is missing

    def type_of(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(stored.str.translate(_OTHER_SIGN)) if self.swaps_sign else stored

    def missing_in(self, stored: np.dtype[Any]) -> list[float]:
        """A float64 attribute may stand for its nearest float32."""
        with np.errstate(over="ignore"):
            return [stored.type(each) if stored.kind == "f" else each for each in self.missing]

    def is_missing(self, values: Array) -> Array:
        found = (values < self.low) | (values > self.high)
        for value in self.missing_in(values.dtype):
            found |= values == value
        return np.asarray(found)

    def unpacked(self, stored: Array, is_decimal: bool = False) -> Array:
        """The physical values, in a float type that holds whole ones exactly.

        `is_decimal` spends time on more digits, so that 3 x 0.1 rounds to 0.3.
        """
        values = stored.view(self.type_of(stored.dtype))
        exact = np.longdouble if is_decimal or values.dtype.str[1:] in ("i8", "u8") else np.float64
        is_missing = self.is_missing(values)
        scale, offset = (exact(repr(number)) for number in self[:2])
        with np.errstate(all="ignore"):
            result = np.multiply(values, scale, dtype=exact) + offset
        return np.where(is_missing, values if self.keeps_missing else np.nan, result)
