"""Builds the DALI pipeline: its inputs, the engine's operators, and the user's `transform`.

A *node* is DALI's stand-in for a batch of arrays while a pipeline is being defined.
"""

import os
from collections import ChainMap
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from nvidia.dali import Pipeline, fn, types

from dali_cosmo._arrays import ArraySpec
from dali_cosmo._graph.lending import Lender, LendingPipeline, NextArrays
from dali_cosmo._graph.noise import NOISE, find_random_operators, seed_operators
from dali_cosmo._graph.records import RECORDS, Records
from dali_cosmo._graph.user_transform import UserTransform

Nodes = Mapping[str, Any]  # by the name of the array
SomePipeline = TypeVar("SomePipeline", bound=LendingPipeline)

RECORDS_INPUT = "records"  # the name of the external source that TensorFlow's plugin feeds
GPU_DEPTH = 2  # a GPU can copy one batch while it transforms another
_QUICKLY_SENT_BYTES = 128 * 2**20

# DALI reuses host memory only from 32 MiB up. Smaller batches would get fresh pages every time.
os.environ.setdefault("DALI_MALLOC_POOL_THRESHOLD", "1M")


def gpu_prefetch_depth(sent_bytes: int) -> int:
    """How many batches of this size DALI should prefetch on a GPU.

    DALI's threads take a millisecond to pass a batch on. That matters for a batch that is quickly
    sent, and one more in the queue hides it.
    """
    if sent_bytes <= _QUICKLY_SENT_BYTES:
        return GPU_DEPTH + 1
    return GPU_DEPTH


class _LazyNodes(Mapping[str, Any]):
    """A node for each of a batch's arrays, which is made once, and only if it is asked for."""

    def __init__(
        self, array_specs: Sequence[ArraySpec], make_node: Callable[[ArraySpec], Any]
    ) -> None:
        self._array_specs = {spec.name: spec for spec in array_specs}
        self._make_node = make_node
        self._nodes: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._nodes:
            self._nodes[name] = self._make_node(self._array_specs[name])
        return self._nodes[name]

    def __contains__(self, name: object) -> bool:
        return name in self._array_specs  # Mapping's own would make the node

    def __iter__(self) -> Iterator[str]:
        return iter(self._array_specs)

    def __len__(self) -> int:
        return len(self._array_specs)


class Graph(NamedTuple):
    """The description of a loader's DALI pipeline, from which any number can be built."""

    array_specs: Sequence[ArraySpec]  # all the arrays that the host writes for a batch
    records: Records  # those of them that are packed into one input
    # Takes the arrays' nodes on the pipeline's device, and the same on the host. Returns the nodes
    # that the engine computes; any other array passes through as it is.
    add_engine_operators: Callable[[Nodes, Nodes], dict[str, Any]]
    transform: UserTransform | None
    outputs: Sequence[str]
    batch_size: int
    gpu: int | None  # None for the CPU
    threads: int
    prefetch_depth: int  # how many batches DALI prefetches

    @property
    def inputs(self) -> list[ArraySpec]:
        """The arrays that are allocated for a batch: the separate ones, and then the records."""
        packed = self.records.array_specs
        inputs = [spec for spec in self.array_specs if spec not in packed]
        if packed:
            inputs.append(self.records.array_spec)
        return inputs

    def define_with_callback(
        self, next_arrays: NextArrays, kind: type[SomePipeline]
    ) -> SomePipeline:
        """Define a pipeline that calls `next_arrays` for its `inputs`, and reads them in place."""
        names = [spec.name for spec in self.inputs]
        lender = Lender(next_arrays, names, self.gpu)
        pipeline: SomePipeline = self._new_pipeline(kind)
        pipeline.lender = lender
        with pipeline:
            nodes = fn.external_source(lender, num_outputs=len(names), batch=True, no_copy=True)
            sources = dict(zip(names, nodes, strict=True))

            def make_host_node(spec: ArraySpec) -> Any:
                if spec.name in sources:
                    return sources[spec.name]
                return self.records.unpack_node(sources[RECORDS], spec)

            on_host = _LazyNodes(self.array_specs, make_host_node)
            if self.gpu is None:
                on_device = on_host
            else:
                on_device = _LazyNodes(self.array_specs, lambda spec: on_host[spec.name].gpu())
            pipeline.set_outputs(*self._add_operators(on_device, on_host))
        return pipeline

    def define_for_tensorflow(self, as_bits: Container[str]) -> Pipeline:
        """Define a pipeline for TensorFlow's plugin, which feeds it all the arrays as records.

        The plugin refuses float64, so the outputs named in `as_bits` are reinterpreted as int64.
        """
        device = "cpu" if self.gpu is None else "gpu"
        with self._new_pipeline(Pipeline) as pipeline:
            source = fn.external_source(
                name=RECORDS_INPUT, device=device, dtype=types.INT64, ndim=1
            )
            on_device = _LazyNodes(
                self.array_specs, lambda spec: self.records.unpack_node(source, spec)
            )
            if self.gpu is None:
                on_host = on_device
            else:
                on_host = _LazyNodes(self.array_specs, lambda spec: on_device[spec.name].cpu())

            nodes = self._add_operators(on_device, on_host)
            for position, name in enumerate(self.outputs):
                if name in as_bits:
                    nodes[position] = fn.reinterpret(nodes[position], dtype=types.INT64)
            pipeline.set_outputs(*nodes)
        return pipeline

    def _new_pipeline(self, pipeline_class: type[Pipeline]) -> Pipeline:
        return pipeline_class(
            batch_size=self.batch_size,
            num_threads=self.threads,
            device_id=self.gpu,
            prefetch_queue_depth=self.prefetch_depth,
            exec_dynamic=True,
        )

    def _add_operators(self, on_device: Nodes, on_host: Nodes) -> list[Any]:
        """Add the engine's operators and then the user's, and return the nodes of `outputs`."""
        computed = self.add_engine_operators(on_device, on_host)
        if self.transform:
            computed = self.transform(_overlay(computed, on_device))
            if NOISE.name in on_host:
                seed_operators(on_host[NOISE.name], find_random_operators(computed.values()))
        available = _overlay(computed, on_device)
        return [available[name] for name in self.outputs]


def _overlay(computed: dict[str, Any], inputs: Nodes) -> Nodes:
    """The computed nodes, and the inputs for any other names, which stay lazy."""
    return ChainMap(computed, inputs)  # type: ignore[arg-type]  # it is never written to
