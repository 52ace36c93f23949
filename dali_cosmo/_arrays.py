"""Helpers for NumPy arrays: their addresses, strides and lifetimes, and conversion to them."""

import collections
import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

CACHE_LINE = 64  # bytes in a line of the CPU's cache
# Shapes and hyperslabs are padded in front to this many axes, so that one kernel serves all arrays.
# An array may have at most MAX_NDIM - 1 of its own, so axis 0 always has length 1.
MAX_NDIM = 8

_pointer_at = ctypes.c_size_t.from_address


class ArraySpec(NamedTuple):
    """The name, shape and type of one array in a batch. The shape is that of one sample."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        """The bytes of one sample."""
        return math.prod(self.shape) * self.dtype.itemsize


class ReturnTicket(weakref.ref[Any]):
    """A weak reference that carries a payload, and joins a queue when its owner is destroyed.

    That is how memory comes back to us once the user has dropped the last tensor on it. The owner
    must keep the ticket as an attribute. Unlike `__del__`, the return runs no Python code, which
    would swallow a Ctrl-C.
    """

    payload: Any

    @classmethod
    def attach(
        cls, held: object, owner: object, queue: "collections.deque[ReturnTicket]"
    ) -> "ReturnTicket":
        """Make a ticket that brings `held` to `queue` when `owner` is destroyed."""
        ticket = cls(owner, queue.append)
        ticket.payload = held
        return ticket


def address_of(array: Array) -> int:
    """The address of the array's first value.

    Like `PyArray_DATA` in NumPy's C interface, it reads the pointer that follows the object's
    header. `array.ctypes.data` takes ten times as long.
    """
    return _pointer_at(id(array) + object.__basicsize__).value


def aligned_bytes(size: int) -> Array:
    """Allocate uninitialised bytes that begin at the start of a cache line."""
    oversized = np.empty(size + CACHE_LINE, np.uint8)
    start = -address_of(oversized) % CACHE_LINE
    return oversized[start : start + size]


def pad_to_rank(values: Sequence[int], filler: int) -> tuple[int, ...]:
    """The values, with `filler` in front to make one for each of the `MAX_NDIM` axes."""
    return (filler,) * (MAX_NDIM - len(values)) + tuple(values)


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """The strides, in bytes, of a C-contiguous array."""
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def contiguous_runs(array: Array) -> tuple[Array, int]:
    """Split a strided array into contiguous runs of equal length.

    Returns each run's offset in bytes from the first value, in C order, and the bytes in a run.
    """
    outer_axes = list(zip(array.shape, array.strides, strict=True))
    run_bytes = array.itemsize
    while outer_axes:
        length, stride = outer_axes[-1]
        if length != 1 and stride != run_bytes:
            break
        run_bytes *= length
        outer_axes.pop()

    offsets = np.zeros(1, np.int64)
    for length, stride in outer_axes:
        offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
    return offsets, run_bytes


def int64_array(values: Any) -> Array:
    """Copy the values into an int64 array, which is the type of the kernels' tables."""
    return np.array(values, np.int64)


def as_numpy(values: Any) -> Array:
    """Convert any framework's tensor, on any device, to NumPy. bfloat16 becomes float32."""
    if isinstance(values, np.ndarray | np.generic) and values.dtype.kind in "biuf":
        return np.asarray(values)  # at once, since it is slow to name a type
    is_bfloat16 = "bfloat16" in str(getattr(values, "dtype", ""))
    if hasattr(values, "detach"):  # PyTorch's
        values = values.detach().cpu()
        if is_bfloat16:
            values = values.float()
    array = np.asarray(values)
    if is_bfloat16:
        return array.astype(np.float32, copy=False)
    return array
