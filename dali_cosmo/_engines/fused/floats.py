"""Functions on vectors. For float32 they are a few instructions; for float64 they call libm."""

import math
from typing import Any

import numpy as np

from dali_cosmo._jit.compiler import converts_float16
from dali_cosmo._jit.translate import helper
from dali_cosmo._jit.values import call_by_name, intrinsic, vector, where

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


def _bits(x: Any) -> Any:
    return x.view(np.int32)


def _from_bits(bits: Any) -> Any:
    return bits.view(np.float32)


def _times_plus(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the processor has it."""
    return intrinsic("fmuladd", a, b, c)


def _by_libm(name: str, x: Any) -> Any:
    lanes = (x[lane] for lane in range(x.lanes))
    return vector([one.like(call_by_name(name, one.raw.type, one.raw)) for one in lanes])


def _log_of_normal(x: Any, halvings: Any = 0) -> Any:
    # x = m * 2**power, with m between sqrt(1/2) and sqrt(2); log(m) = 2 atanh(s).
    power = (_bits(x) - _ROOT_HALF_BITS) >> 23
    m = _from_bits(_bits(x) - (power << 23))
    s = (m - 1) / (m + 1)
    z = s * s
    series = _times_plus(z * z, _times_plus(z, 2 / 9, 2 / 7), _times_plus(z, 2 / 5, 2 / 3))
    twos = (power - halvings).astype(np.float32)
    return _times_plus(twos, math.log(2), _times_plus(s * z, series, s + s))


def _log_of_any(x: Any) -> Any:
    is_subnormal = x < _SMALLEST_NORMAL
    result = _log_of_normal(where(is_subnormal, x * 2.0**23, x), is_subnormal.astype(np.int32) * 23)
    result = where(x == 0, -np.inf, where(x < np.inf, result, x))
    return where(x < 0, np.nan, result)


@helper
def log(x: Any) -> Any:
    """Twice as fast if no value is zero, negative, subnormal, infinite or NaN."""
    if x.dtype == np.float64:
        return _by_libm("log", x)
    is_unusual = (_bits(x) + 2**23) < 2**24
    return _log_of_any(x) if is_unusual.any() else _log_of_normal(x)


def log1p(x: Any) -> Any:
    if x.dtype == np.float64:
        return _by_libm("log1p", x)
    rounded = x + 1
    return log(rounded) + where(abs(x) < 1, x - (rounded - 1), 0)


def expm1(x: Any) -> Any:
    if x.dtype == np.float64:
        return _by_libm("expm1", x)
    held = where(x < -20, -20, where(x > 89, 89, x))
    # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits.
    shifted = held * (1 / math.log(2)) + 1.5 * 2**23
    twos = shifted - 1.5 * 2**23
    r = held - twos * _LN2_HIGH - twos * _LN2_LOW
    tail = 1 / 120 + r * (1 / 720 + r * (1 / 5040))
    small = r + r * r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * tail)))
    half_scale = _from_bits((_bits(shifted) + 126) << 23)
    return 2 * (half_scale * small + (half_scale - 0.5))


def asinh(x: Any) -> Any:
    if x.dtype == np.float64:
        return _by_libm("asinh", x)
    size = abs(x)
    is_huge = size > 1e9  # its square could overflow; here asinh(x) = log(2x)
    near = size + size * size / (1 + intrinsic("sqrt", 1 + size * size))
    result = log1p(where(is_huge, size, near))
    return intrinsic("copysign", where(is_huge, result + math.log(2), result), x)


def float16_bits(value: Any) -> Any:
    """The bits of the nearest float16, ties to even."""
    x = value.astype(np.float32)
    if converts_float16():
        return x.astype(np.float16).view(np.uint16)
    size = abs(x)
    bits = _bits(size)
    normal = (bits - ((127 - 15) << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Floats near 0.5 are spaced as float16's subnormals are, so the sum does the rounding.
    half = where(size < 2.0**-14, _bits(size + 0.5) - 0x3F000000, normal)
    half = where(size != size, 0x7E00, where(size >= 65536, 0x7C00, half))
    return (half | ((_bits(x) >> 16) & 0x8000)).astype(np.uint16)


def from_float16_bits(half: Any) -> Any:
    if converts_float16():
        return half.view(np.float16).astype(np.float32)
    wide = half.astype(np.int32)
    size = wide & 0x7FFF
    normal = (size << 13) + ((127 - 15) << 23)
    normal = where(size >= 0x7C00, normal + ((128 - 16) << 23), normal)
    bits = where(size < 0x400, _bits(size.astype(np.float32) * 2.0**-24), normal)
    return _from_bits(bits | (wide & 0x8000) << 16)
