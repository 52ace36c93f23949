"""Unpacks or casts values while the read kernel copies them, as `Packing.unpacked` does."""

import functools
import math
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.packing import Packing
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers
from dali_cosmo._jit.values import where
from dali_cosmo._read.kernel.copy import as_runs, offset_of
from dali_cosmo._read.kernel.records import Conversion

_STORED = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64")


@functools.lru_cache(4096)
def conversion(packing: Packing | None, stored: np.dtype[Any], to: np.dtype[Any]) -> Array | None:
    """The record by which the kernel gets the type `to`. None where that is left to NumPy."""
    packing = packing or Packing()
    stored = packing.type_of(stored)
    missing = [*packing.missing_in(stored), math.nan, math.nan]
    if not stored.isnative or stored.name not in _STORED or to.name not in ("float32", "float64"):
        return None
    if missing[4:] or packing.keeps_missing:
        return None
    function = _convert.address(stored=stored, result=to)
    numbers = packing.scale, packing.offset, packing.low, packing.high, *missing[:2]
    return np.array([(function, to.itemsize, *numbers)], Conversion.dtype)


@Kernel
def _convert(
    to: int,
    to_strides: Numbers,
    start: int,
    strides: Numbers,
    shape: Numbers,
    how: Conversion,
    *,
    stored: np.dtype[Any],
    result: np.dtype[Any],
) -> None:
    exact = np.result_type(stored, np.float32)
    scale, offset, low, high, fill, missing = _numbers_of(how, exact)
    run, axis, planes = as_runs(shape, to_strides, result.itemsize, strides, stored.itemsize)
    for plane in range(planes):
        read_at = start + offset_of(plane, shape, strides, axis)
        target = to + offset_of(plane, shape, to_strides, axis)
        for line in range(shape[axis]):
            values = Numbers(read_at + line * strides[axis], stored)
            results = Numbers(target + line * to_strides[axis], result)
            for i in range(run):
                x = values[i].astype(exact)
                is_missing = (x < low) | (x > high) | (x == fill) | (x == missing)
                unpacked = (x.astype(np.float64) * scale + offset).astype(result)
                results[i] = where(is_missing, np.nan, unpacked)


def _numbers_of(how: Any, exact: np.dtype[Any]) -> tuple[Any, ...]:
    bounds = how.low, how.high, how.fill, how.missing
    return how.scale, how.offset, *(each.astype(exact) for each in bounds)
