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
    stored = packing.value_type(stored)  # a signed type may hold unsigned values, or the reverse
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
) -> None:
    """Copy values as `copy_strided` does, as value * scale + offset, or NaN where missing.

    It is compiled for each pair of `stored` and `result`. `copy.py` explains runs and planes.

    Unlike `GatheredValues.convert`, it reports no overflow. A cutout's type is chosen to hold its
    values (see `_catalog/fields/fitting.py`).
    """
    exact_type = np.result_type(stored, np.float32)  # a float that holds every stored value
    scale = conversion.scale
    offset = conversion.offset
    low = _as_type(conversion.low, exact_type)
    high = _as_type(conversion.high, exact_type)
    first_missing = _as_type(conversion.first_missing, exact_type)
    second_missing = _as_type(conversion.second_missing, exact_type)

    # A run is contiguous, and the runs of one plane follow each other along `outer_axis`.
    run_length, outer_axis, num_planes = split_into_runs(
        shape, target_strides, result.itemsize, source_strides, stored.itemsize
    )
    for plane in range(num_planes):
        plane_source = source + offset_of(plane, shape, source_strides, outer_axis)
        plane_target = target + offset_of(plane, shape, target_strides, outer_axis)
        for run in range(shape[outer_axis]):
            values = Numbers(plane_source + run * source_strides[outer_axis], stored)
            results = Numbers(plane_target + run * target_strides[outer_axis], result)
            for i in range(run_length):
                value = values[i].astype(exact_type)
                is_outside = (value < low) | (value > high)
                is_missing = is_outside | (value == first_missing) | (value == second_missing)
                unpacked = (value.astype(np.float64) * scale + offset).astype(result)
                results[i] = where(is_missing, np.nan, unpacked)


def _as_type(number: Any, dtype: np.dtype[Any]) -> Any:
    """Cast a record's field. To mypy that is a `float`, but in a kernel it has `astype`."""
    return number.astype(dtype)
