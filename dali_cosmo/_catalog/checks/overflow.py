"""Which stored values of a field would arrive as infinity only because a number type is too small.

Most fields have none, whatever their files hold. For the others the host compares each value with
a range while it is in the CPU's cache, and a sample with one outside is then looked at exactly.
"""

import math
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._sampling.symmetry import Symmetry
from dali_cosmo._spec.steps import DivideByMean

_MOST_CANCELLATION = 2.0**60  # by how much a mean of either sign may be smaller than its terms


class SafeRange(NamedTuple):
    """For each delivered channel, before its steps. NaN where it depends on the sample's mean."""

    low: Array
    high: Array


def safe_range(field: Field) -> SafeRange | None:
    """None if every finite value of the stored type is safe."""
    if field.dtype.kind != "f":
        return None
    high = np.full(len(field.picks), float(np.finfo(field.dtype).max))
    low, room = -high, float(np.finfo(field.work_dtype).max)
    stored = field.cutout.value_dtype
    limits = np.finfo(stored) if stored.kind == "f" else np.iinfo(stored)
    least, most = (
        -float(limits.max) - 1 if field.components else float(limits.min),
        float(limits.max),
    )
    with np.errstate(all="ignore"):
        for step in reversed(field.steps):
            low, high = low.clip(-room, room), high.clip(-room, room)
            if not isinstance(step, DivideByMean):
                low, high = step.inputs_for(low, high)
                continue
            is_positive = step is field.steps[0] and least == 0
            largest = math.prod(field.shape) * (1 if is_positive else _MOST_CANCELLATION)
            fits = (low <= -largest * (not is_positive)).all() and (high >= largest).all()
            high = np.full_like(high, np.inf if fits else np.nan)
            low = -high
    return None if (low <= least).all() and (high >= most).all() else SafeRange(low, high)


Limits = tuple[Array, Array]  # the least and the most, for each symmetry and channel


def limits_as_stored(field: Field) -> Limits | None:
    """The safe range of each delivered channel, before a symmetry gives it its sign."""
    if (safe := safe_range(field)) is None:
        return None
    is_kept = field.channels_by_symmetry[1] > 0
    return np.where(is_kept, safe.low, -safe.high), np.where(is_kept, safe.high, -safe.low)


def can_be_guarded(field: Field) -> bool:
    """Whether the host can tell from the stored values alone, as it must for DALI's operators."""
    if (safe := safe_range(field)) is None:
        return True
    return not np.isnan(safe).any() and field.cutout.dtype.str[1:] not in ("i8", "u8")


def overflow_in(values: Array, field: Field, symmetry: Symmetry) -> str | None:
    """Words for the first value of a cutout that does not fit; None if all do."""
    picks, signs = field.channels_under(symmetry)
    stored = np.moveaxis(values, field.cutout.order.index("c"), -1)[..., picks]
    exact = rounded = stored.reshape(1, -1, len(picks)).astype(np.longdouble) * signs
    with np.errstate(all="ignore"):
        for step in field.steps:
            exact = step.apply(exact)
            rounded = step.apply(rounded).astype(field.work_dtype).astype(np.longdouble)
        delivered = rounded.astype(field.work_dtype).astype(field.dtype)
    if not (lost := np.flatnonzero(np.isfinite(exact) & ~np.isfinite(delivered))).size:
        return None
    value, result = stored.flat[lost[0]], exact.flat[lost[0]]
    fits = abs(result) <= np.finfo(field.dtype).max
    becomes = f", which `normalize` makes {np.format_float_scientific(result, 2)}" * bool(
        result != value
    )
    return (
        f"{field.name} has the value {value:g}{becomes}. "
        + (
            f"A step on the way overflows {field.work_dtype}."
            if fits
            else f"{field.dtype} cannot hold that."
        )
        + " Choose a wider `dtype`, or `scale` or `clip` the field."
    )
