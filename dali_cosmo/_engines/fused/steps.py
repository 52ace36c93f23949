"""The normalisation steps on a vector of values, for use inside a kernel.

`_spec/steps.py` defines what each step means. Here a step takes the values and then its
parameters, which are vectors too. `lines.py` passes three to every step, and `*_` drops those that
the step has no use for. Only `_divide_by_mean` gets two, which come from the sample's own values.

These functions run while a kernel is compiled: each operation on `x` adds an LLVM instruction.
"""

from collections.abc import Callable
from typing import Any

from dali_cosmo._engines.fused import floats
from dali_cosmo._jit.values import intrinsic, where
from dali_cosmo._spec.steps import (
    Affine,
    Asinh,
    Clip,
    DivideByMean,
    FillNan,
    Log,
    Log1p,
    Step,
    Symlog,
    YeoJohnson,
)


def _affine(x: Any, centre: Any, gain: Any, offset: Any) -> Any:
    return (x - centre) * gain + offset


def _divide_by_mean(x: Any, first_factor: Any, second_factor: Any) -> Any:
    """The product of the factors is 1 / mean, which as a single number could overflow."""
    return x * first_factor * second_factor


def _symlog(x: Any, *_: Any) -> Any:
    return intrinsic("copysign", floats.log1p(abs(x)), x)


def _yeo_johnson(x: Any, power_if_positive: Any, power_if_negative: Any, *_: Any) -> Any:
    """`YeoJohnson` has replaced a power of 0 by a tiny one, so the division is safe."""
    power = where(x >= 0, power_if_positive, power_if_negative)
    magnitude = floats.expm1(power * floats.log1p(abs(x))) / power
    return intrinsic("copysign", magnitude, x)


def _clip(x: Any, low: Any, high: Any, *_: Any) -> Any:
    """NaN stays NaN, since it fails both comparisons."""
    return where(x < low, low, where(x > high, high, x))


def _fill_nan(x: Any, fill: Any, *_: Any) -> Any:
    is_number = x == x
    return where(is_number, x, fill)


STEP_FUNCTIONS: dict[type[Step], Callable[..., Any]] = {
    Affine: _affine,
    DivideByMean: _divide_by_mean,
    Log: lambda x, *_: floats.log(x),
    Log1p: lambda x, *_: floats.log1p(x),
    Asinh: lambda x, *_: floats.asinh(x),
    Symlog: _symlog,
    YeoJohnson: _yeo_johnson,
    Clip: _clip,
    FillNan: _fill_nan,
}
