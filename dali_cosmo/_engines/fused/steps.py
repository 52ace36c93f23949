"""The normalisation steps, on a vector. Each takes its parameters as vectors too."""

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
    YeoJohnson,
)


def _yeo_johnson(x: Any, upper: Any, lower: Any, _: Any) -> Any:
    power = where(x >= 0, upper, lower)
    return intrinsic("copysign", floats.expm1(power * floats.log1p(abs(x))) / power, x)


STEPS: dict[type[Step], Callable[..., Any]] = {
    Affine: lambda x, centre, gain, offset: (x - centre) * gain + offset,
    DivideByMean: lambda x, one_factor, other: x * one_factor * other,
    Log: lambda x, *_: floats.log(x),
    Log1p: lambda x, *_: floats.log1p(x),
    Asinh: lambda x, *_: floats.asinh(x),
    YeoJohnson: _yeo_johnson,
    Clip: lambda x, low, high, _: where(x < low, low, where(x > high, high, x)),
    FillNan: lambda x, fill, *_: where(x == x, x, fill),
}
