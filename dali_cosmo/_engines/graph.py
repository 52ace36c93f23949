"""Builds the DALI pipeline around the engines, for a callback or for TensorFlow's records."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nvidia.dali import Pipeline, fn, types

from dali_cosmo._engines.fused import FusedField
from dali_cosmo._engines.operators import OperatorField, dali_type
from dali_cosmo._feed.buffers import Packing, Slot

RECORDS = "records"

# DALI reuses host memory only from 32 MiB up. Smaller batches would get fresh pages every time.
os.environ.setdefault("DALI_MALLOC_POOL_THRESHOLD", "1M")

Engine = FusedField | OperatorField


class _Inputs(Mapping[str, Any]):
    """Makes each node once, and only if the graph asks for it."""

    def __init__(self, slots: Sequence[Slot], make: Callable[[Slot], Any]) -> None:
        self._slots, self._make = {slot.name: slot for slot in slots}, make
        self._nodes: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._nodes:
            self._nodes[name] = self._make(self._slots[name])
        return self._nodes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)


class Graph(NamedTuple):
    packing: Packing
    engines: Mapping[str, Engine]
    outputs: Sequence[str]
    gpu: int | None
    threads: int

    @property
    def depth(self) -> int:
        """Batches that DALI works on ahead. A GPU can copy one while it transforms another."""
        return 1 if self.gpu is None else 2

    def with_callback(self, callback: Callable[[], Sequence[Any]]) -> Pipeline:
        """`callback` gives an array for each slot, which DALI reads in place."""
        slots = self.packing.slots
        with self._new_pipeline() as pipeline:
            nodes = fn.external_source(callback, num_outputs=len(slots), batch=True, no_copy=True)
            on_host = {slot.name: node for slot, node in zip(slots, nodes, strict=True)}
            inputs = _Inputs(slots, lambda slot: on_host[slot.name].gpu())
            self._set_outputs(pipeline, on_host if self.gpu is None else inputs, on_host)
        return pipeline

    def with_records(self) -> Pipeline:
        """One int64 input, with a record per sample, which the graph cuts into the slots.

        TensorFlow's plugin pulls each input from a dataset of its own. With only one, a field
        can never meet the label of another batch.
        """
        slots = self.packing.slots
        with self._new_pipeline() as pipeline:
            device = "cpu" if self.gpu is None else "gpu"
            records = fn.external_source(name=RECORDS, device=device, dtype=types.INT64, ndim=2)
            inputs = _Inputs(slots, lambda slot: self._cut(records, slot))
            on_host = _Inputs(slots, lambda slot: inputs[slot.name].cpu())
            self._set_outputs(pipeline, inputs, inputs if self.gpu is None else on_host)
        return pipeline

    def _cut(self, records: Any, slot: Slot) -> Any:
        # DALI slices element by element, so in 8-byte words where it can. The slice also comes
        # first because the plugin gives garbage for a reinterpreted input.
        frame, start = divmod(self.packing.offsets[slot.name] // 8, self.packing.frame_bytes // 8)
        if slot is self.packing.framed:
            words = fn.element_extract(records, element_map=[frame])
        else:
            words = records[frame, start : start - (-slot.nbytes // 8)]
        node = fn.reinterpret(words, dtype=dali_type(slot.dtype))
        if not slot.shape:
            return node[0]
        if slot.nbytes % 8:
            node = node[: math.prod(slot.shape)]
        return fn.reshape(node, shape=list(slot.shape))

    def _new_pipeline(self) -> Pipeline:
        return Pipeline(
            batch_size=self.packing.batch_size,
            num_threads=self.threads,
            device_id=self.gpu,
            prefetch_queue_depth=self.depth,
            exec_dynamic=True,
        )

    def _set_outputs(
        self, pipeline: Pipeline, inputs: Mapping[str, Any], on_host: Mapping[str, Any]
    ) -> None:
        pipeline.set_outputs(
            *(
                self.engines[name].graph(inputs, on_host) if name in self.engines else inputs[name]
                for name in self.outputs
            )
        )
