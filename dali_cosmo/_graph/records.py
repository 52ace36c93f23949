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

from dali_cosmo._arrays import CACHE_LINE, Array, ArraySpec

RECORDS = "\0records"  # a key in a batch's arrays; the NUL avoids clashes with the spec's names


class Records:
    def __init__(self, array_specs: Sequence[ArraySpec]) -> None:
        ends = np.cumsum(
            [0, *((array_spec.nbytes // CACHE_LINE + 1) * CACHE_LINE for array_spec in array_specs)]
        ).tolist()
        self.array_specs, self._offsets = array_specs, dict(zip(array_specs, ends, strict=False))
        self.array_spec = ArraySpec(RECORDS, (ends[-1] // 8,), np.dtype(np.int64))

    def views(self, records: Array) -> dict[str, Array]:
        views, rows = {}, len(records)
        for array_spec in self.array_specs:
            shape, strides = (
                (rows, math.prod(array_spec.shape)),
                (self.array_spec.nbytes, array_spec.dtype.itemsize),
            )
            flat = np.ndarray(shape, array_spec.dtype, records, self._offsets[array_spec], strides)
            views[array_spec.name] = flat.reshape(rows, *array_spec.shape)
        return views

    def cut(self, records: Any, array_spec: ArraySpec) -> Any:
        # DALI slices element by element, so slicing 8-byte words is fastest. The slice must also
        # come first, because the plugin gives garbage for a reinterpreted input.
        start = self._offsets[array_spec] // 8
        words = records[start : start - (-array_spec.nbytes // 8)]
        node = fn.reinterpret(words, dtype=types.to_dali_type(array_spec.dtype))
        if not array_spec.shape:
            return node[0]
        if array_spec.nbytes % 8:
            node = node[: math.prod(array_spec.shape)]
        return fn.reshape(node, shape=list(array_spec.shape))
