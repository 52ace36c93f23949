"""Unpacks or casts values while the read kernel copies them, as `Packing.unpacked` does."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._formats.stored_array import RANK, Packing
from dali_cosmo._native.jit import compile_for_call, helper
from dali_cosmo._native.memory import offset_of, pointer, record_at

CONVERSION = np.zeros(
    0,
    [
        *((name, np.int64) for name in ("function", "itemsize")),
        *((name, np.float64) for name in ("scale", "offset", "low", "high", "fill", "missing")),
    ],
)
_STORED = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64")


class Conversion(NamedTuple):
    record: Array
    address: int


@functools.lru_cache(4096)
def conversion(
    packing: Packing | None, stored: np.dtype[Any], to: np.dtype[Any]
) -> Conversion | None:
    """How the kernel gets the type `to` from an array. None where that is left to NumPy."""
    packing = packing or Packing()
    stored = packing.type_of(stored)
    missing = [*packing.missing_in(stored), math.nan, math.nan]
    if not stored.isnative or stored.name not in _STORED or to.name not in ("float32", "float64"):
        return None
    if missing[4:] or packing.keeps_missing:
        return None
    function = _compiled(stored.name, to.name)
    numbers = packing.scale, packing.offset, packing.low, packing.high, *missing[:2]
    record = np.array([(function, to.itemsize, *numbers)], CONVERSION.dtype)
    return Conversion(record, address_of(record))


@helper
def _unpacked(value: Any, numbers: Any) -> Any:
    scale, offset, low, high, fill, missing = numbers
    is_missing = (value < low) | (value > high) | (value == fill) | (value == missing)
    return np.nan if is_missing else np.float64(value) * scale + offset


@functools.cache
def _compiled(stored: str, result: str) -> int:
    stored_type, result_type = np.dtype(stored).type, np.dtype(result).type
    exact = np.result_type(stored, np.float32).type
    size, to_size = np.dtype(stored).itemsize, np.dtype(result).itemsize

    def convert(
        address: int, to: int, to_strides: int, start: int, strides: int, shape: int
    ) -> int:
        how, counts = record_at(address, CONVERSION), pointer(shape, np.int64)
        by, to_by = pointer(strides, np.int64), pointer(to_strides, np.int64)
        bounds = exact(how.low), exact(how.high), exact(how.fill), exact(how.missing)
        numbers = (how.scale, how.offset, *bounds)
        run, axis, planes = 1, RANK - 1, 1
        while axis and (
            counts[axis] == 1 or (by[axis], to_by[axis]) == (run * size, run * to_size)
        ):
            run, axis = run * counts[axis], axis - 1
        for outer in range(axis):
            planes *= counts[outer]
        for plane in range(planes):
            source = start + offset_of(plane, counts, by, axis)
            target = to + offset_of(plane, counts, to_by, axis)
            for line in range(counts[axis]):
                values = pointer(source + line * by[axis], stored_type)
                results = pointer(target + line * to_by[axis], result_type)
                for i in range(run):
                    results[i] = _unpacked(exact(values[i]), numbers)
        return 1

    convert.__qualname__ = f"convert_{stored}_{result}"  # a compiled symbol is looked up by name
    return compile_for_call(convert)
