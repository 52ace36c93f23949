"""NumPy arrays, and where their bytes are."""

import collections
import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

CACHE_LINE = 64  # bytes in a cache line
# Shapes and boxes are padded in front to this many axes, so that one kernel serves all arrays.
# An array may have at most RANK - 1 of its own, so axis 0 always has length 1.
RANK = 8

_WORD_AT = ctypes.c_size_t.from_address


class ArraySpec(NamedTuple):
    """The name, shape and type of one array in a batch. The shape is that of one sample."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Ticket(weakref.ref[Any]):
    """Its owner keeps it. When the owner is gone, it is appended to a queue, with what it holds.

    Unlike `__del__`, that runs no Python code, which would swallow a Ctrl-C.
    """

    held: Any

    @classmethod
    def holding(cls, held: object, owner: object, queue: "collections.deque[Ticket]") -> "Ticket":
        ticket = cls(owner, queue.append)
        ticket.held = held
        return ticket


def address_of(array: Array) -> int:
    """As `PyArray_DATA` in NumPy's C interface. `array.ctypes.data` takes ten times as long."""
    return _WORD_AT(id(array) + object.__basicsize__).value


def aligned_bytes(size: int) -> Array:
    raw = np.empty(size + CACHE_LINE, np.uint8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + size]


def padded(values: Sequence[int], filler: int) -> tuple[int, ...]:
    """The values, with `filler` in front to make one for each of the `RANK` axes."""
    return (filler,) * (RANK - len(values)) + tuple(values)


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def runs_of(array: Array) -> tuple[Array, int]:
    """The offsets of its contiguous parts from its first value, in C order, and their bytes."""
    axes, size = list(zip(array.shape, array.strides, strict=True)), array.itemsize
    while axes and (axes[-1][0] == 1 or axes[-1][1] == size):
        size *= axes.pop()[0]
    offsets = np.zeros(1, np.int64)
    for count, stride in axes:
        offsets = np.add.outer(offsets, np.arange(count) * stride).ravel()
    return offsets, size


def integers(values: Any) -> Array:
    return np.array(values, np.int64)


def as_numpy(values: Any) -> Array:
    """Convert any framework's tensor, on any device, to NumPy, which has no bfloat16."""
    is_bfloat16 = "bfloat16" in str(getattr(values, "dtype", ""))
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if is_bfloat16 else values
    return np.asarray(values).astype(np.float32, copy=False) if is_bfloat16 else np.asarray(values)
