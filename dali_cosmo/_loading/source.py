"""The external-source callback, which lends the feed's buffers to DALI."""

import collections
import weakref
from collections.abc import Sequence
from typing import Any

from nvidia.dali import Pipeline
from nvidia.dali.tensors import TensorListCPU

from dali_cosmo._engines import cuda
from dali_cosmo._engines.graph import Graph
from dali_cosmo._feed.feed import Batch, Stream


class Source:
    def __init__(self, graph: Graph, stream: Stream) -> None:
        self._graph, self._stream = graph, stream
        self._lent: collections.deque[Batch] = collections.deque()

    def build_pipeline(self) -> Pipeline:
        pipeline = self._graph.with_callback(self)
        self._pipeline = weakref.ref(pipeline)
        return pipeline

    def __call__(self) -> Sequence[Any]:
        # DALI reads a buffer in place until it has returned that batch; it counts those it has not.
        pipeline: Any = self._pipeline()
        while len(self._lent) > pipeline._batches_to_consume:
            self._lent.popleft().release()
        batch = self.next_batch()
        self._lent.append(batch)
        arrays = [batch.arrays[slot.name] for slot in self._graph.packing.slots]
        if self._graph.gpu is None:
            return arrays
        with cuda.current(self._graph.gpu):
            return [TensorListCPU(array, "", is_pinned=True) for array in arrays]

    def next_batch(self) -> Batch:
        batch = self._stream.next()
        if batch is None:
            raise StopIteration
        return batch

    def close(self) -> None:
        """Call only when DALI has stopped."""
        self._stream.close()
        while self._lent:
            self._lent.popleft().release()
