"""Packing: how the numbers that a file stores stand for physical values, or for missing ones."""

import math
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array

_SWAP_SIGNED_AND_UNSIGNED = str.maketrans("iu", "ui")


class UnpackOptions(NamedTuple):
    """What a spec asks to be done about a dataset's packing."""

    is_on: bool = True  # False to get the stored numbers
    is_explicit: bool = False  # whether the spec says `unpack: true`, rather than nothing
    keeps_missing: bool = False  # True where integers are delivered, which cannot be NaN


class Packing(NamedTuple):
    """A dataset's packing: a stored number x stands for `x * scale + offset`, unless missing."""

    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[float, ...] = ()  # stored numbers that mean "missing"
    low: float = -math.inf  # stored numbers below this are missing too
    high: float = math.inf  # as are those above this
    swaps_sign: bool = False  # whether a signed type holds unsigned values, or the reverse
    keeps_missing: bool = False  # whether missing values stay as stored, rather than become NaN
    is_declared: bool = True  # False if no attribute declares it: it is netCDF's default fill
    missing_attributes: tuple[str, ...] = ()  # the attributes that say what is missing

    @property
    def is_scaled(self) -> bool:
        """Whether unpacking changes the values that are not missing."""
        return self.scale != 1 or self.offset != 0

    def value_type(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        """Give the type as which the bits of the stored type are to be read."""
        if self.swaps_sign:
            return np.dtype(stored.str.translate(_SWAP_SIGNED_AND_UNSIGNED))
        return stored

    def missing_values_as(self, stored: np.dtype[Any]) -> list[float]:
        """List the missing values as they are in this type.

        A float64 attribute of a float32 dataset stands for its nearest float32.
        """
        if stored.kind != "f":
            return list(self.missing)
        with np.errstate(over="ignore"):
            return [stored.type(value) for value in self.missing]

    def is_missing(self, values: Array) -> Array:
        """Mark the missing ones among stored values, which must have the type from `value_type`."""
        is_missing = (values < self.low) | (values > self.high)
        for missing_value in self.missing_values_as(values.dtype):
            is_missing |= values == missing_value
        return np.asarray(is_missing)

    def unpack(self, stored: Array, is_decimal: bool = False) -> Array:
        """Compute the physical values, in a float type that holds every stored integer exactly.

        `is_decimal` spends time on more digits, so that 3 x 0.1 rounds to 0.3.
        """
        values = stored.view(self.value_type(stored.dtype))
        is_64_bit_integer = values.dtype.kind in "iu" and values.dtype.itemsize == 8
        float_type = np.longdouble if is_decimal or is_64_bit_integer else np.float64
        # By way of its text, 0.1 becomes the nearest long double, not a widened float64.
        scale = float_type(repr(self.scale))
        offset = float_type(repr(self.offset))
        with np.errstate(all="ignore"):
            physical = np.multiply(values, scale, dtype=float_type) + offset
        if self.keeps_missing:
            return np.where(self.is_missing(values), values, physical)
        return np.where(self.is_missing(values), np.nan, physical)
