"""Packs several of a batch's arrays into one, which the DALI graph then cuts apart.

The packed array has a row, or *record*, for each sample:

    sample 0   | label ... | symmetry ... | origin ... |
    sample 1   | label ... | symmetry ... | origin ... |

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

# A record is made of these. DALI slices element by element, so the widest type is the fastest.
_WORD = np.dtype(np.int64)


class Records:
    """The layout of a record. Each array's part begins at a multiple of a cache line."""

    def __init__(self, array_specs: Sequence[ArraySpec]) -> None:
        self.array_specs = array_specs  # the arrays that are packed
        self._byte_offsets: dict[ArraySpec, int] = {}
        record_bytes = 0
        for spec in array_specs:
            self._byte_offsets[spec] = record_bytes
            cache_lines = spec.nbytes // CACHE_LINE + 1
            record_bytes += cache_lines * CACHE_LINE
        # The one array that holds them.
        self.array_spec = ArraySpec(RECORDS, (record_bytes // _WORD.itemsize,), _WORD)

    def views(self, records: Array) -> dict[str, Array]:
        """View each packed array inside a batch's records, so that the host can write it."""
        rows = len(records)
        record_bytes = self.array_spec.nbytes
        views = {}
        for spec in self.array_specs:
            flat = np.ndarray(
                shape=(rows, math.prod(spec.shape)),
                dtype=spec.dtype,
                buffer=records,
                offset=self._byte_offsets[spec],
                strides=(record_bytes, spec.dtype.itemsize),
            )
            views[spec.name] = flat.reshape(rows, *spec.shape)
        return views

    def unpack_node(self, records: Any, spec: ArraySpec) -> Any:
        """Add the DALI operators that cut one array out of the node `records`."""
        first_word = self._byte_offsets[spec] // _WORD.itemsize
        word_count = math.ceil(spec.nbytes / _WORD.itemsize)
        # The slice must come first, because TensorFlow's plugin gives garbage for an input that is
        # reinterpreted as it is.
        words = records[first_word : first_word + word_count]
        values = fn.reinterpret(words, dtype=types.to_dali_type(spec.dtype))
        if not spec.shape:
            return values[0]
        if spec.nbytes % _WORD.itemsize:  # the last word is only partly filled
            values = values[: math.prod(spec.shape)]
        return fn.reshape(values, shape=list(spec.shape))
