"""The arrays of a batch, in memory that is used again and again."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._native.memory import LINE, Array, aligned_bytes

_LARGE = 2**18

Allocator = Callable[[int], Array]


class Slot(NamedTuple):
    """One array of a batch; the shape is that of one sample."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _whole_lines(size: int) -> int:
    return (size // LINE + 1) * LINE


def _dominant(slots: Sequence[Slot]) -> Slot | None:
    """A large slot that is at least as large as the others together."""
    *others, largest = sorted(slots, key=lambda slot: slot.nbytes)
    rest = sum(_whole_lines(slot.nbytes) for slot in others)
    return largest if largest.nbytes >= max(rest, _LARGE) and not largest.nbytes % LINE else None


class Packing:
    """Lays slots out in one buffer: each as a contiguous array, or with a record per sample.

    DALI's CPU slice moves one element at a time, but it takes a whole frame out of a sequence with
    memcpy. So with `as_frames`, a dominant slot is a record's first frame and the others begin its
    second, whose remaining pages are never touched.
    """

    def __init__(
        self, slots: Sequence[Slot], batch_size: int, as_records: bool, as_frames: bool = False
    ) -> None:
        self.slots, self.batch_size, self.as_records = slots, batch_size, as_records
        self.framed = framed = _dominant(slots) if as_records and as_frames else None
        self.offsets = {framed.name: 0} if framed else {}
        per_slot, records = (1, batch_size) if as_records else (batch_size, 1)
        end = framed.nbytes if framed else 0
        for slot in (slot for slot in slots if slot is not framed):
            self.offsets[slot.name] = end
            end += _whole_lines(slot.nbytes * per_slot)
        self.frame_bytes = framed.nbytes if framed else end
        self._record_bytes = 2 * framed.nbytes if framed else end
        self.used_bytes, self.nbytes = records * end, records * self._record_bytes

    def arrays(self, buffer: Array, rows: int) -> dict[str, Array]:
        arrays = {}
        for slot in self.slots:
            stride = self._record_bytes if self.as_records else slot.nbytes
            at = self.offsets[slot.name]
            flat = np.ndarray(
                (rows, math.prod(slot.shape)), slot.dtype, buffer, at, (stride, slot.dtype.itemsize)
            )
            arrays[slot.name] = flat.reshape(rows, *slot.shape)
        return arrays

    def records(self, buffer: Array, rows: int) -> Array:
        return (
            buffer[: rows * self._record_bytes]
            .view(np.int64)
            .reshape(rows, -1, self.frame_bytes // 8)
        )


class Pool:
    """Buffers of one size. Fresh memory costs a page fault for every page; these do not."""

    def __init__(self, size: int, allocate: Allocator = aligned_bytes) -> None:
        self._size, self._allocate = size, allocate
        self._free: collections.deque[Array] = collections.deque()

    def take(self) -> Array:
        try:
            return self._free.pop()
        except IndexError:
            return self._allocate(self._size)

    def give_back(self, buffer: Array) -> None:
        self._free.append(buffer)

    def close(self) -> None:
        self._free = collections.deque(maxlen=0)
