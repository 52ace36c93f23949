"""Float functions with no calls and no branches, so that loops over them vectorise.

Numba's own `log` and `expm1` call libm one number at a time; we use them only for float64.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from dali_cosmo._arrays import Array
from dali_cosmo._native.jit import helper
from dali_cosmo._native.memory import intrinsic

_f = np.float32
_LN2_HIGH, _LN2_LOW = _f(0.693359375), _f(math.log(2) - 0.693359375)
_ROOT_HALF_BITS = int(_f(math.sqrt(0.5)).view(np.int32))
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def _bitcast(_context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], _context.get_value_type(signature.return_type))


@intrinsic
def _bits(_typing: Any, value: Any) -> Any:
    return types.int32(types.float32), _bitcast


@intrinsic
def _from_bits(_typing: Any, bits: Any) -> Any:
    return types.float32(types.int32), _bitcast


@intrinsic
def _times_plus(_typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the processor has it."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 3)
        function = builder.module.declare_intrinsic("llvm.fmuladd", [ir.FloatType()], kind)
        return builder.call(function, arguments)

    return types.float32(*[types.float32] * 3), generate


@helper
def _log_of_normal(x: Any, halvings: Any) -> Any:
    # x = m * 2**power, with m between sqrt(1/2) and sqrt(2); log(m) = 2 atanh(s).
    power = np.int32(_bits(x) - _ROOT_HALF_BITS) >> 23
    m = _from_bits(np.int32(_bits(x) - (power << 23)))
    s = (m - _f(1)) / (m + _f(1))
    z = s * s
    series = _times_plus(z * z, _times_plus(z, 2 / 9, 2 / 7), _times_plus(z, 2 / 5, 2 / 3))
    twos = _f(np.int32(power - halvings))
    return _times_plus(twos, math.log(2), _times_plus(s * z, series, s + s))


@helper
def _log32(x: Any) -> Any:
    subnormal = x < _SMALLEST_NORMAL
    result = _log_of_normal(x * _f(2.0**23) if subnormal else x, 23 if subnormal else 0)
    result = result if x < _f(np.inf) else x
    result = _f(-np.inf) if x == _f(0) else result
    return _f(np.nan) if x < _f(0) else result


@helper
def _expm1_32(x: Any) -> Any:
    held = _f(-20) if x < _f(-20) else (_f(89) if x > _f(89) else x)
    # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits.
    shifted = held * _f(1 / math.log(2)) + _f(1.5 * 2**23)
    twos = shifted - _f(1.5 * 2**23)
    r = held - twos * _LN2_HIGH - twos * _LN2_LOW
    tail = _f(1 / 120) + r * (_f(1 / 720) + r * _f(1 / 5040))
    small = r + r * r * (_f(1 / 2) + r * (_f(1 / 6) + r * (_f(1 / 24) + r * tail)))
    half_scale = _from_bits(np.int32((_bits(shifted) + 126) << 23))
    return _f(2) * (half_scale * small + (half_scale - _f(0.5)))


@helper
def log_in_place(row: Array, count: int) -> None:
    """Take logarithms, twice as fast if no value is zero, negative, subnormal, infinite or NaN."""
    if isinstance(row[0], np.float32):
        unusual = np.int32(0)
        for i in range(count):
            unusual = np.int32(unusual | (_bits(row[i]) - 2**23) | (_bits(row[i]) + 2**23))
        for i in range(count if unusual < 0 else 0):
            row[i] = _log32(row[i])
        for i in range(0 if unusual < 0 else count):
            row[i] = _log_of_normal(row[i], 0)
    else:
        for i in range(count):
            row[i] = np.log(row[i])


@helper
def log1p(x: Any) -> Any:
    if isinstance(x, np.float32):
        rounded = x + _f(1)
        lost = x - (rounded - _f(1))
        return _log32(rounded) + (lost if abs(x) < _f(1) else _f(0))
    return np.log1p(x)


@helper
def expm1(x: Any) -> Any:
    if isinstance(x, np.float32):
        return _expm1_32(x)
    return np.expm1(x)


@helper
def asinh(x: Any) -> Any:
    if isinstance(x, np.float32):
        size = abs(x)
        huge = size > _f(1e9)  # its square could overflow; here asinh(x) = log(2x)
        near = size + size * size / (_f(1) + np.sqrt(_f(1) + size * size))
        result = log1p(size if huge else near) + (_f(math.log(2)) if huge else _f(0))
        return np.copysign(result, x)
    return np.arcsinh(x)


@helper
def float16_bits(value: Any) -> Any:
    """The bits of the nearest float16, ties to even. Numba has no float16 on the CPU."""
    x = _f(value)
    size = abs(x)
    bits = _bits(size)
    normal = np.int32(bits - ((127 - 15) << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Floats near 0.5 are spaced as float16's subnormals are, so the sum does the rounding.
    subnormal = np.int32(_bits(size + _f(0.5)) - 0x3F000000)
    half = np.int32(subnormal if size < _f(2.0**-14) else normal)
    half = np.int32(0x7C00) if size >= _f(65536) else half
    half = np.int32(0x7E00) if size != size else half
    return np.uint16(half | ((_bits(x) >> 16) & 0x8000))


@helper
def from_float16_bits(half: Any) -> Any:
    size = np.int32(half & 0x7FFF)
    bias = np.int32((255 - 31) << 23 if size >= 0x7C00 else (127 - 15) << 23)
    normal = _from_bits(np.int32((size << 13) + bias))
    value = _f(size) * _f(2.0**-24) if size < 0x400 else normal
    return -value if half & 0x8000 else value
