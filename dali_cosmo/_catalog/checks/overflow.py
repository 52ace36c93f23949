"""Finds which stored values would arrive as infinity only because a number type is too small.

Most fields have none, whatever their files hold. For the others, `compute_safe_range` works back
through the `normalize` steps, which are monotone, from the delivered type to the stored values that
are safe. Our CPU kernel compares each value with that range while it copies or transforms it. Only
a sample with a value outside is then computed exactly, by `describe_overflow`.
"""

import math
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._sampling.symmetry import Symmetry
from dali_cosmo._spec.steps import DivideByMean

_MOST_CANCELLATION = 2.0**60  # by how much a mean of either sign may be smaller than its terms

# A `SafeRange` for values as they are stored: the least and the greatest safe value, each with a
# row for each symmetry and a column for each delivered channel.
Limits = tuple[Array, Array]


class SafeRange(NamedTuple):
    """For each delivered channel, the values that can go into its steps without an overflow.

    The bounds are NaN where they depend on the sample's mean.
    """

    low: Array
    high: Array


def compute_safe_range(field: Field) -> SafeRange | None:
    """Compute a field's safe values. Gives None if every finite value of the stored type is."""
    if field.dtype.kind != "f":
        return None
    least_stored, greatest_stored = _find_stored_extremes(field)
    greatest_in_steps = float(np.finfo(field.work_dtype).max)
    high = np.full(len(field.cutout_channels), float(np.finfo(field.dtype).max))
    low = -high
    with np.errstate(all="ignore"):
        for step in reversed(field.steps):
            # A step's result must also fit the type that the steps are computed in.
            low = low.clip(-greatest_in_steps, greatest_in_steps)
            high = high.clip(-greatest_in_steps, greatest_in_steps)
            if isinstance(step, DivideByMean):
                is_unsigned = step is field.steps[0] and least_stored == 0
                low, high = _undo_division_by_mean(low, high, math.prod(field.shape), is_unsigned)
            else:
                low, high = step.input_range(low, high)
    if (low <= least_stored).all() and (high >= greatest_stored).all():
        return None
    return SafeRange(low, high)


def compute_stored_limits(field: Field) -> Limits | None:
    """Give the safe range of each delivered channel, before a symmetry changes its sign."""
    safe = compute_safe_range(field)
    if safe is None:
        return None
    _, signs = field.channels_by_symmetry
    keeps_sign = signs > 0
    return np.where(keeps_sign, safe.low, -safe.high), np.where(keeps_sign, safe.high, -safe.low)


def shows_overflow_as_stored(field: Field) -> bool:
    """Whether comparing each stored value with fixed limits finds all of a field's overflows.

    DALI's operators check nothing themselves, so they get a field only if this holds. Otherwise the
    CPU kernel transforms it.
    """
    safe = compute_safe_range(field)
    if safe is None:
        return True
    depends_on_mean = np.isnan(safe).any()
    stored = field.cutout.dtype
    # Values are compared with the limits as floats, and float64 rounds these.
    has_64_bit_integers = stored.kind in "iu" and stored.itemsize == 8
    return not depends_on_mean and not has_64_bit_integers


def describe_overflow(values: Array, field: Field, symmetry: Symmetry) -> str | None:
    """Word an error for the first value of a cutout that overflows. Gives None if all fit.

    The steps are computed twice, exactly and as an engine rounds them. A value overflows if only
    the rounded result is not finite.
    """
    channels, signs = field.channels_under(symmetry)
    stored = np.moveaxis(values, field.cutout.axis_order.index("c"), -1)[..., channels]
    exact = stored.reshape(1, -1, len(channels)).astype(np.longdouble) * signs
    rounded = exact
    with np.errstate(all="ignore"):
        for step in field.steps:
            exact = step.apply(exact)
            rounded = step.apply(rounded).astype(field.work_dtype).astype(np.longdouble)
        delivered = rounded.astype(field.work_dtype).astype(field.dtype)
    overflows = np.flatnonzero(np.isfinite(exact) & ~np.isfinite(delivered))
    if len(overflows) == 0:
        return None

    value = stored.flat[overflows[0]]
    result = exact.flat[overflows[0]]
    finding = f"{field.name} has the value {value:g}"
    if result != value:
        finding += f", which `normalize` makes {np.format_float_scientific(result, 2)}"
    if abs(result) <= np.finfo(field.dtype).max:
        cause = f"A step on the way overflows {field.work_dtype}."
    else:
        cause = f"{field.dtype} cannot hold that."
    return f"{finding}. {cause} Choose a wider `dtype`, or `scale` or `clip` the field."


def _find_stored_extremes(field: Field) -> tuple[float, float]:
    """Find the least and the greatest value that can go into a field's first step."""
    dtype = field.cutout.value_dtype
    extremes = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    greatest = float(extremes.max)
    if field.components:  # a symmetry can negate the components of a vector or tensor
        return -greatest - 1, greatest  # a signed integer type reaches one further below 0
    return float(extremes.min), greatest


def _undo_division_by_mean(
    low: Array, high: Array, num_values: int, is_unsigned: bool
) -> tuple[Array, Array]:
    """Give the safe inputs of `divide_by_mean`, whose results are safe from `low` to `high`.

    If every possible result is safe, so is every input. Otherwise the bounds are NaN.
    """
    if is_unsigned:  # no value is greater than the sum of all
        greatest_result = float(num_values)
        least_result = 0.0
    else:
        greatest_result = num_values * _MOST_CANCELLATION
        least_result = -greatest_result
    always_fits = (low <= least_result).all() and (high >= greatest_result).all()
    bound = np.full_like(high, np.inf if always_fits else np.nan)
    return -bound, bound
