"""Unpacks or casts values while the read kernel copies them, as `Packing.unpack` does."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.packing import Packing
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, load, store
from dali_cosmo._jit.values import where
from dali_cosmo._read.kernel.copy import offset_of, split_into_runs
from dali_cosmo._read.kernel.records import Conversion

_STORED_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64")
_RESULT_TYPES = ("float32", "float64")
_MAX_MISSING_VALUES = 2


@functools.lru_cache(4096)
def kernel_conversion(
    packing: Packing | None, stored: np.dtype[Any], result: np.dtype[Any]
) -> Array | None:
    """The `Conversion` record from one type to another. None for a rare one, which NumPy does."""
    is_swapped = not stored.isnative
    stored = stored.newbyteorder("=")
    if packing is None and is_swapped and stored == result:
        bits = np.dtype(f"u{stored.itemsize}")  # so that types of one size share a kernel
        function = _convert.address(stored=bits, result=bits, is_swapped=True)
        return Conversion.new(function=function, itemsize=result.itemsize)

    packing = packing or Packing()
    stored = packing.value_type(stored)  # a signed type may hold unsigned values, or the reverse
    missing_values = list(packing.missing_values_as(stored))
    if stored.name not in _STORED_TYPES or result.name not in _RESULT_TYPES:
        return None
    if len(missing_values) > _MAX_MISSING_VALUES or packing.keeps_missing:
        return None
    missing_values += [math.nan] * _MAX_MISSING_VALUES  # NaN equals no value
    return Conversion.new(
        function=_convert.address(stored=stored, result=result, is_swapped=is_swapped),
        itemsize=result.itemsize,
        scale=packing.scale,
        offset=packing.offset,
        low=packing.low,
        high=packing.high,
        first_missing=missing_values[0],
        second_missing=missing_values[1],
    )


@Kernel
def _convert(
    target: int,
    target_strides: Numbers,
    source: int,
    source_strides: Numbers,
    shape: Numbers,
    conversion: Conversion,
    *,
    stored: np.dtype[Any],
    result: np.dtype[Any],
    is_swapped: bool,
) -> None:
    """Copy values as `copy_strided` does, as value * scale + offset, or NaN where missing.

    It is compiled for each pair of `stored` and `result`, and for a stored byte order that
    `is_swapped` or not. A `result` that is no float gets just the bits. `copy.py` explains runs and
    planes.

    Unlike `GatheredValues.convert`, it reports no overflow. A cutout's type is chosen to hold its
    values (see `_catalog/fields/fitting.py`).
    """
    operands = _load_operands(conversion, stored)

    # A run is contiguous, and the runs of one plane follow each other along `outer_axis`.
    run_length, outer_axis, num_planes = split_into_runs(
        shape, target_strides, result.itemsize, source_strides, stored.itemsize
    )
    for plane in range(num_planes):
        plane_source = source + offset_of(plane, shape, source_strides, outer_axis)
        plane_target = target + offset_of(plane, shape, target_strides, outer_axis)
        for run in range(shape[outer_axis]):
            run_source = plane_source + run * source_strides[outer_axis]
            run_target = plane_target + run * target_strides[outer_axis]
            for i in range(run_length):
                value = _load_value(run_source + i * stored.itemsize, stored, is_swapped)
                store(run_target + i * result.itemsize, _unpack(value, operands, result))


class _Operands(NamedTuple):
    """A `Conversion`'s numbers. All but the first two have a type that holds every stored value."""

    scale: Any
    offset: Any
    low: Any
    high: Any
    first_missing: Any
    second_missing: Any


def _load_operands(conversion: Any, stored: np.dtype[Any]) -> _Operands:
    exact_type = np.result_type(stored, np.float32)
    return _Operands(
        scale=conversion.scale,
        offset=conversion.offset,
        low=conversion.low.astype(exact_type),
        high=conversion.high.astype(exact_type),
        first_missing=conversion.first_missing.astype(exact_type),
        second_missing=conversion.second_missing.astype(exact_type),
    )


def _load_value(address: Any, stored: np.dtype[Any], is_swapped: bool) -> Any:
    value = load(address, stored)
    if is_swapped:
        return value.byteswap()
    return value


def _unpack(stored_value: Any, operands: _Operands, result: np.dtype[Any]) -> Any:
    if result.kind != "f":
        return stored_value
    value = stored_value.astype(operands.low.dtype)
    is_outside = (value < operands.low) | (value > operands.high)
    is_missing = is_outside | (value == operands.first_missing) | (value == operands.second_missing)
    unpacked = (value.astype(np.float64) * operands.scale + operands.offset).astype(result)
    return where(is_missing, np.nan, unpacked)
