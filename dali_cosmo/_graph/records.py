"""Several of a batch's arrays as one, with a *record* for each sample, which the graph cuts apart.

Feeding each input takes Python some time, so the small arrays travel together. For TensorFlow all
do: its plugin pulls each input from a dataset of its own, and with only one, a field can never
be paired with the label of another batch.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dali_cosmo._arrays import CACHE_LINE, Array, Slot

RECORDS = "\0records"  # a key in a batch's arrays; the NUL avoids clashes with the spec's names


class Records:
    def __init__(self, slots: Sequence[Slot]) -> None:
        ends = np.cumsum(
            [0, *((slot.nbytes // CACHE_LINE + 1) * CACHE_LINE for slot in slots)]
        ).tolist()
        self.slots, self._offsets = slots, dict(zip(slots, ends, strict=False))
        self.slot = Slot(RECORDS, (ends[-1] // 8,), np.dtype(np.int64))

    def views(self, records: Array) -> dict[str, Array]:
        views, rows = {}, len(records)
        for slot in self.slots:
            shape, strides = (rows, math.prod(slot.shape)), (self.slot.nbytes, slot.dtype.itemsize)
            flat = np.ndarray(shape, slot.dtype, records, self._offsets[slot], strides)
            views[slot.name] = flat.reshape(rows, *slot.shape)
        return views

    def cut(self, records: Any, slot: Slot) -> Any:
        # DALI slices element by element, so slicing 8-byte words is fastest. The slice must also
        # come first, because the plugin gives garbage for a reinterpreted input.
        start = self._offsets[slot] // 8
        words = records[start : start - (-slot.nbytes // 8)]
        node = fn.reinterpret(words, dtype=types.to_dali_type(slot.dtype))
        if not slot.shape:
            return node[0]
        if slot.nbytes % 8:
            node = node[: math.prod(slot.shape)]
        return fn.reshape(node, shape=list(slot.shape))
