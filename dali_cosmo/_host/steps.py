"""The normalisation steps for the fused engine. Each rewrites a buffer of values in place."""

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._host import floats
from dali_cosmo._native.jit import helper
from dali_cosmo._native.memory import pointer, start_of
from dali_cosmo._spec.steps import (
    Affine,
    Asinh,
    Clip,
    DivideByMean,
    FillNan,
    Log,
    Log1p,
    Step,
    YeoJohnson,
)

_AFFINE, BY_MEAN, _LOG, _LOG1P, _ASINH, _YEO_JOHNSON, _CLIP, _FILL_NAN, GUARD = range(9)
CODES: dict[type[Step], int] = {
    Affine: _AFFINE,
    DivideByMean: BY_MEAN,  # 1 / the sample's mean, as two factors since one could overflow
    Log: _LOG,
    Log1p: _LOG1P,
    Asinh: _ASINH,
    YeoJohnson: _YEO_JOHNSON,
    Clip: _CLIP,
    FillNan: _FILL_NAN,
}


@helper
def run_on_row(row: Array, count: int, period: int, code: int, numbers: Array, step: int) -> None:
    """Apply one step. `numbers[step]` has three rows of parameters, reused each `period` values."""
    if code == _LOG:
        floats.log_in_place(row, count)
    elif code == _LOG1P:
        for i in range(count):
            row[i] = floats.log1p(row[i])
    elif code == _ASINH:
        for i in range(count):
            row[i] = floats.asinh(row[i])
    else:
        for first in range(0, count, period):
            x = pointer(start_of(row) + first * row.itemsize, row)
            if code == _AFFINE:
                for i in range(period):
                    x[i] = (x[i] - numbers[step, 0, i]) * numbers[step, 1, i] + numbers[step, 2, i]
            elif code == BY_MEAN:
                for i in range(period):
                    x[i] = x[i] * numbers[step, 0, i] * numbers[step, 1, i]
            elif code == _CLIP:
                for i in range(period):
                    low, high = numbers[step, 0, i], numbers[step, 1, i]
                    x[i] = low if x[i] < low else high if x[i] > high else x[i]
            elif code == _FILL_NAN:
                for i in range(period):
                    x[i] = x[i] if x[i] == x[i] else numbers[step, 0, i]
            else:
                for i in range(period):
                    upper, lower = numbers[step, 0, i], numbers[step, 1, i]
                    power = upper if x[i] >= 0 else lower
                    x[i] = np.copysign(floats.expm1(power * floats.log1p(abs(x[i]))) / power, x[i])


@helper
def has_strays(row: Array, count: int, period: int, numbers: Array, step: int) -> bool:
    """The step `GUARD`, which changes nothing: whether a value lies outside its two bounds.

    Its third number is a size that is safe in all channels, which is quicker to test.
    """
    is_large, is_outside, safe = False, False, numbers[step, 2, 0]
    for i in range(count):
        is_large |= abs(row[i]) > safe
    for first in range(0, count if is_large else 0, period):
        x = pointer(start_of(row) + first * row.itemsize, row)
        for i in range(period):
            is_outside |= (x[i] < numbers[step, 0, i]) | (x[i] > numbers[step, 1, i])
    return is_outside
