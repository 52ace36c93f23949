"""Logarithms, exponentials and float16 conversions on vectors, for use inside a kernel.

For float32, each function is a few vector instructions. For float64, it calls the C library once
for each lane. The formulas are written in the order in which they must be rounded.
"""

import math
from typing import Any

import numpy as np

from dali_cosmo._jit.compiler import converts_float16
from dali_cosmo._jit.translate import helper
from dali_cosmo._jit.values import as_value, call_by_name, intrinsic, vector, where

# A float32 has a sign bit, 8 bits of biased exponent and 23 of mantissa.
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
_BITS_OF_SMALLEST_NORMAL = 1 << _MANTISSA_BITS
_BITS_OF_HALF = int(np.float32(0.5).view(np.int32))
_BITS_OF_SQRT_HALF = int(np.float32(math.sqrt(0.5)).view(np.int32))
# Adding this to a small float32 rounds it to an integer, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS

# A float16 has a sign bit, 5 bits of biased exponent and 10 of mantissa.
_FLOAT16_SIGN = 0x8000
_FLOAT16_MAGNITUDE = 0x7FFF
_FLOAT16_INFINITY = 0x7C00
_FLOAT16_NAN = 0x7E00
_FLOAT16_BITS_OF_SMALLEST_NORMAL = 0x400
_FLOAT16_SMALLEST_NORMAL = 2.0**-14
_FLOAT16_SMALLEST_SUBNORMAL = 2.0**-24
_FLOAT16_OVERFLOW = 2**16
# How a float32's bits differ from a float16's.
_SIGN_SHIFT = 16
_MANTISSA_SHIFT = _MANTISSA_BITS - 10
_BIAS_DIFFERENCE = (_EXPONENT_BIAS - 15) << _MANTISSA_BITS

# log(2) in two parts. The first has so few digits that its product with an exponent is exact.
_LOG_2_HIGH = 0.693359375
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH

# In float32, expm1 is -1 below the first, and infinite at the second.
_EXPM1_LOWEST = -20
_EXPM1_HIGHEST = 89
_ASINH_HUGE = 1e9  # above this, asinh(x) = log(2x), and x * x could overflow


@helper
def log(x: Any) -> Any:
    """The natural logarithm. It is twice as fast if all values are positive, finite and normal."""
    if x.dtype == np.float64:
        return _call_libm("log", x)
    # One comparison finds all others, since for infinity and NaN the sum wraps to a negative int32.
    is_unusual = (_bits(x) + _BITS_OF_SMALLEST_NORMAL) < 2 * _BITS_OF_SMALLEST_NORMAL
    if is_unusual.any():
        return _log_of_any(x)
    return _log_of_normal(x)


def _log_of_normal(x: Any, doublings: Any = 0) -> Any:
    """log(x / 2**doublings), for x that is positive, finite and not subnormal."""
    # Split x into mantissa * 2**exponent, with the mantissa between sqrt(1/2) and sqrt(2).
    exponent = (_bits(x) - _BITS_OF_SQRT_HALF) >> _MANTISSA_BITS
    mantissa = _from_bits(_bits(x) - (exponent << _MANTISSA_BITS))
    # log(mantissa) = 2 atanh(s) = 2 s + s**3 (2/3 + 2/5 s**2 + 2/7 s**4 + 2/9 s**6)
    s = (mantissa - 1) / (mantissa + 1)
    s2 = s * s
    s4 = s2 * s2
    high_terms = _multiply_add(s2, 2 / 9, 2 / 7)
    low_terms = _multiply_add(s2, 2 / 5, 2 / 3)
    series = _multiply_add(s4, high_terms, low_terms)
    true_exponent = (exponent - doublings).astype(np.float32)
    log_of_mantissa = _multiply_add(s * s2, series, s + s)
    return _multiply_add(true_exponent, math.log(2), log_of_mantissa)


def _log_of_any(x: Any) -> Any:
    """log(x), also for zero and for negative, subnormal, infinite and NaN values."""
    is_subnormal = x < _SMALLEST_NORMAL
    normal = where(is_subnormal, x * 2.0**_MANTISSA_BITS, x)
    doublings = where(is_subnormal, as_value(_MANTISSA_BITS, np.int32), 0)
    result = _log_of_normal(normal, doublings)
    result = where(x < np.inf, result, x)  # infinity and NaN stay as they are
    result = where(x == 0, -np.inf, result)
    return where(x < 0, np.nan, result)


def log1p(x: Any) -> Any:
    """log(1 + x), accurate also for tiny x."""
    if x.dtype == np.float64:
        return _call_libm("log1p", x)
    rounded_sum = x + 1
    logarithm = log(rounded_sum)
    lost_digits = x - (rounded_sum - 1)
    return logarithm + where(abs(x) < 1, lost_digits, 0)


def expm1(x: Any) -> Any:
    """exp(x) - 1, accurate also for tiny x."""
    if x.dtype == np.float64:
        return _call_libm("expm1", x)
    clipped = where(x > _EXPM1_HIGHEST, _EXPM1_HIGHEST, x)
    clipped = where(x < _EXPM1_LOWEST, _EXPM1_LOWEST, clipped)
    # Split it into exponent * log(2) + rest, with a whole exponent.
    exponent_in_low_bits = clipped * (1 / math.log(2)) + _ROUNDER
    exponent = exponent_in_low_bits - _ROUNDER
    rest = clipped - exponent * _LOG_2_HIGH - exponent * _LOG_2_LOW
    # Taylor's series.
    high_terms = 1 / 120 + rest * (1 / 720 + rest * (1 / 5040))
    series = 1 / 2 + rest * (1 / 6 + rest * (1 / 24 + rest * high_terms))
    expm1_of_rest = rest + rest * rest * series
    # Work with half of 2**exponent, since the whole may overflow where the result does not.
    half_power = _from_bits((_bits(exponent_in_low_bits) + (_EXPONENT_BIAS - 1)) << _MANTISSA_BITS)
    return 2 * (half_power * expm1_of_rest + (half_power - 0.5))


def asinh(x: Any) -> Any:
    """The inverse hyperbolic sine: sign(x) log1p(|x| + x**2 / (1 + sqrt(1 + x**2)))."""
    if x.dtype == np.float64:
        return _call_libm("asinh", x)
    size = abs(x)
    is_huge = size > _ASINH_HUGE
    square = size * size
    argument = size + square / (1 + intrinsic("sqrt", 1 + square))
    result = log1p(where(is_huge, size, argument))
    result = where(is_huge, result + math.log(2), result)
    return intrinsic("copysign", result, x)


def to_float16_bits(value: Any) -> Any:
    """The bits of the nearest float16, as uint16. Ties go to the even one."""
    x = value.astype(np.float32)
    if converts_float16():
        return x.astype(np.float16).view(np.uint16)
    size = abs(x)
    bits = _bits(size)
    # Add just under half of the last bit that is kept, or exactly half if that bit is odd.
    just_under_half = (1 << (_MANTISSA_SHIFT - 1)) - 1
    last_kept_bit = (bits >> _MANTISSA_SHIFT) & 1
    normal = (bits - _BIAS_DIFFERENCE + just_under_half + last_kept_bit) >> _MANTISSA_SHIFT
    # Floats near 0.5 are spaced as float16's subnormals are, so the sum does the rounding.
    subnormal = _bits(size + 0.5) - _BITS_OF_HALF
    result = where(size < _FLOAT16_SMALLEST_NORMAL, subnormal, normal)
    result = where(size >= _FLOAT16_OVERFLOW, _FLOAT16_INFINITY, result)
    result = where(size != size, _FLOAT16_NAN, result)
    sign = (_bits(x) >> _SIGN_SHIFT) & _FLOAT16_SIGN
    return (result | sign).astype(np.uint16)


def from_float16_bits(bits: Any) -> Any:
    """The float32 that equals the float16 with these bits, which are given as uint16."""
    if converts_float16():
        return bits.view(np.float16).astype(np.float32)
    wide = bits.astype(np.int32)
    size = wide & _FLOAT16_MAGNITUDE
    normal = (size << _MANTISSA_SHIFT) + _BIAS_DIFFERENCE
    # Adding the difference again fills the exponent with ones, as infinity and NaN have it.
    result = where(size >= _FLOAT16_INFINITY, normal + _BIAS_DIFFERENCE, normal)
    subnormal = _bits(size.astype(np.float32) * _FLOAT16_SMALLEST_SUBNORMAL)
    result = where(size < _FLOAT16_BITS_OF_SMALLEST_NORMAL, subnormal, result)
    sign = (wide & _FLOAT16_SIGN) << _SIGN_SHIFT
    return _from_bits(result | sign)


def _bits(x: Any) -> Any:
    return x.view(np.int32)


def _from_bits(bits: Any) -> Any:
    return bits.view(np.float32)


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the processor has it."""
    return intrinsic("fmuladd", a, b, c)


def _call_libm(name: str, x: Any) -> Any:
    """Apply a function of the C library to each lane."""
    results = []
    for lane in range(x.lanes):
        value = x[lane]
        results.append(value.with_raw(call_by_name(name, value.raw.type, value.raw)))
    return vector(results)
