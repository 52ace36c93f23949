"""Unpacks or casts values while the read kernel copies them, as `Packing.unpack` does."""

import functools
import math
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.packing import Packing
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers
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
    packing = packing or Packing()
    stored = packing.value_type(stored)
    missing_values = list(packing.missing_values_as(stored))
    if not stored.isnative or stored.name not in _STORED_TYPES or result.name not in _RESULT_TYPES:
        return None
    if len(missing_values) > _MAX_MISSING_VALUES or packing.keeps_missing:
        return None
    missing_values += [math.nan] * _MAX_MISSING_VALUES  # NaN equals no value
    return Conversion.new(
        function=_convert.address(stored=stored, result=result),
        itemsize=result.itemsize,
        scale=packing.scale,
        offset=packing.offset,
        low=packing.low,
        high=packing.high,
        fill=missing_values[0],
        missing=missing_values[1],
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
) -> None:
    """Copy values as `copy_strided` does, as value * scale + offset, or NaN where missing."""
    exact = np.result_type(stored, np.float32)  # a float that holds every stored value
    scale = conversion.scale
    offset = conversion.offset
    low = _as_type(conversion.low, exact)
    high = _as_type(conversion.high, exact)
    fill = _as_type(conversion.fill, exact)
    missing = _as_type(conversion.missing, exact)

    run_length, run_axis, planes = split_into_runs(
        shape, target_strides, result.itemsize, source_strides, stored.itemsize
    )
    for plane in range(planes):
        plane_source = source + offset_of(plane, shape, source_strides, run_axis)
        plane_target = target + offset_of(plane, shape, target_strides, run_axis)
        for run in range(shape[run_axis]):
            values = Numbers(plane_source + run * source_strides[run_axis], stored)
            results = Numbers(plane_target + run * target_strides[run_axis], result)
            for i in range(run_length):
                value = values[i].astype(exact)
                is_missing = (value < low) | (value > high) | (value == fill) | (value == missing)
                unpacked = (value.astype(np.float64) * scale + offset).astype(result)
                results[i] = where(is_missing, np.nan, unpacked)


def _as_type(number: Any, dtype: np.dtype[Any]) -> Any:
    """A record's `float` is a compiled value here, which has NumPy's `astype`."""
    return number.astype(dtype)
