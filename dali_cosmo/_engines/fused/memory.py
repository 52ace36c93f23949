"""Allocates the memory that the fused engine's kernels use, and keeps it alive."""

import math
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, address_of, aligned_bytes


def allocate(shape: tuple[int, ...], dtype: Any) -> Array:
    """Like `np.empty`, but the array begins at a cache line.

    The kernels' records, tables and buffers all come from here, though a batch's arrays do not.
    `tests/fuzz/fused.py` replaces this module's `aligned_bytes`, to put guard pages around them.
    """
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    array: Array = aligned_bytes(nbytes).view(dtype)
    return array.reshape(shape)


class KernelMemory:
    """Owns arrays that records point to. An address alone would not keep an array alive."""

    def __init__(self) -> None:
        self._arrays: list[Array] = []

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """A new array that lives as long as this object."""
        array = allocate(shape, dtype)
        self._arrays.append(array)
        return array

    def copy(self, values: Array) -> Array:
        """A C-contiguous copy that lives as long as this object."""
        array = self.empty(values.shape, values.dtype)
        array[...] = values
        return array

    def address_of_copy(self, values: Array) -> int:
        """For values that Python will not look at again."""
        return address_of(self.copy(values))
