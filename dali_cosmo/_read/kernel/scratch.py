"""The working memory of the read kernel. Pages that a thread never uses cost nothing."""

import numpy as np

from dali_cosmo._arrays import address_of, aligned_bytes
from dali_cosmo._read.codecs.blosc import Window
from dali_cosmo._read.kernel.copy import copy_strided
from dali_cosmo._read.kernel.records import (
    MAX_FETCH,
    MAX_PIECES,
    ChannelView,
    ChunkSelection,
    Scratch,
)

_KEPT_BYTES = 2**22  # decoded chunks are kept, as later batches may need other parts of them
_MAX_KEPT = 1021


class ScratchMemory:
    def __init__(self, capacity: int) -> None:
        slots = 1 + min(max(1, _KEPT_BYTES // capacity), _MAX_KEPT)
        self._arrays = {
            "pieces": np.empty(MAX_PIECES, ChunkSelection.dtype),
            "order": np.empty((MAX_PIECES, 2), np.int64),
            "channel_views": np.empty(MAX_PIECES, ChannelView.dtype),
            "fetched": aligned_bytes(max(MAX_FETCH, 2 * capacity)),
            "decoded": aligned_bytes((2 + slots) * capacity),
            "kept": np.zeros((slots, 2), np.int64),
        }
        self._blocks = aligned_bytes(capacity)
        self._arrays["window"] = Window.holding(bytes=address_of(self._blocks), array=-1)
        self.record = Scratch.holding(
            **{name: address_of(array) for name, array in self._arrays.items()},
            fetched_bytes=len(self._arrays["fetched"]),
            capacity=capacity,
            num_kept=slots,
            copy_strided=copy_strided.address(),
        )
        self.address, self.waits = address_of(self.record), self.record["waits"]
        self.permits = self.record["permits"]
