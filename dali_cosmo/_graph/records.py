"""A batch as one int64 array with a record per sample, which the graph cuts apart.

TensorFlow's plugin pulls each input from a dataset of its own. With only one input, a field can
never meet the label of another batch.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dali_cosmo._arrays import LINE, Array, Slot

RECORDS = "\0records"  # among a batch's arrays; the NUL keeps it apart from the spec's names
_LARGE = 2**18


def _whole_lines(size: int) -> int:
    return (size // LINE + 1) * LINE


def _dominant(slots: Sequence[Slot]) -> Slot | None:
    """A large slot that is at least as large as the others together."""
    *others, largest = sorted(slots, key=lambda slot: slot.nbytes)
    rest = sum(_whole_lines(slot.nbytes) for slot in others)
    return largest if largest.nbytes >= max(rest, _LARGE) and not largest.nbytes % LINE else None


class Records:
    """Where the slots lie in a record.

    DALI's CPU slice moves one element at a time, but it takes a whole frame out of a sequence with
    memcpy. So with `as_frames`, a dominant slot is a record's first frame and the others begin its
    second, whose remaining pages are never touched.
    """

    def __init__(self, slots: Sequence[Slot], as_frames: bool) -> None:
        self._slots = slots
        self._framed = framed = _dominant(slots) if as_frames else None
        self._offsets = {framed.name: 0} if framed else {}
        end = framed.nbytes if framed else 0
        for slot in (slot for slot in slots if slot is not framed):
            self._offsets[slot.name] = end
            end += _whole_lines(slot.nbytes)
        self._frame_words = (framed.nbytes if framed else end) // 8
        self.slot = Slot(RECORDS, (2 if framed else 1, self._frame_words), np.dtype(np.int64))

    def views(self, records: Array) -> dict[str, Array]:
        views, rows = {}, len(records)
        for slot in self._slots:
            shape, strides = (rows, math.prod(slot.shape)), (self.slot.nbytes, slot.dtype.itemsize)
            flat = np.ndarray(shape, slot.dtype, records, self._offsets[slot.name], strides)
            views[slot.name] = flat.reshape(rows, *slot.shape)
        return views

    def cut(self, records: Any, slot: Slot) -> Any:
        # DALI slices element by element, so in 8-byte words where it can. The slice also comes
        # first because the plugin gives garbage for a reinterpreted input.
        frame, start = divmod(self._offsets[slot.name] // 8, self._frame_words)
        if slot is self._framed:
            words = fn.element_extract(records, element_map=[frame])
        else:
            words = records[frame, start : start - (-slot.nbytes // 8)]
        node = fn.reinterpret(words, dtype=types.to_dali_type(slot.dtype))
        if not slot.shape:
            return node[0]
        if slot.nbytes % 8:
            node = node[: math.prod(slot.shape)]
        return fn.reshape(node, shape=list(slot.shape))
