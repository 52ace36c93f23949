"""Builds the DALI pipeline, for a callback or for TensorFlow's records."""

import os
from collections import ChainMap
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from nvidia.dali import Pipeline, fn, types

from dali_cosmo._arrays import ArraySpec
from dali_cosmo._graph.lending import Lender, LendingPipeline, NextArrays
from dali_cosmo._graph.noise import NOISE, random_operators, seed_from
from dali_cosmo._graph.records import RECORDS, Records
from dali_cosmo._graph.users_transform import UsersTransform

Nodes = Mapping[str, Any]
SomePipeline = TypeVar("SomePipeline", bound=LendingPipeline)

RECORDS_INPUT = "records"
GPU_DEPTH = 2  # a GPU can copy one batch while it transforms another
_SOON_SENT_BYTES = 2**27

# DALI reuses host memory only from 32 MiB up. Smaller batches would get fresh pages every time.
os.environ.setdefault("DALI_MALLOC_POOL_THRESHOLD", "1M")


def depth_on_a_gpu(sent_bytes: int) -> int:
    """DALI's threads take a millisecond to pass a batch on. A third hides that if it matters."""
    return GPU_DEPTH + 1 if sent_bytes <= _SOON_SENT_BYTES else GPU_DEPTH


class _Inputs(Mapping[str, Any]):
    """Makes each node once, and only if the graph asks for it."""

    def __init__(self, array_specs: Sequence[ArraySpec], make: Callable[[ArraySpec], Any]) -> None:
        self._slots, self._make = {array_spec.name: array_spec for array_spec in array_specs}, make
        self._nodes: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._nodes:
            self._nodes[name] = self._make(self._slots[name])
        return self._nodes[name]

    def __contains__(self, name: object) -> bool:
        return name in self._slots

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)


class Graph(NamedTuple):
    array_specs: Sequence[ArraySpec]
    records: Records  # of the slots that travel together, as one input
    finish: Callable[[Nodes, Nodes], dict[str, Any]]  # an engine's; other inputs pass through
    transform: UsersTransform | None
    outputs: Sequence[str]
    batch_size: int
    gpu: int | None
    threads: int
    depth: int  # how many batches DALI prefetches

    @property
    def inputs(self) -> list[ArraySpec]:
        """The arrays that a batch's memory is made of."""
        together = self.records.array_specs
        alone = [array_spec for array_spec in self.array_specs if array_spec not in together]
        return [*alone, self.records.array_spec] if together else alone

    def with_callback(self, next_arrays: NextArrays, kind: type[SomePipeline]) -> SomePipeline:
        """`next_arrays` gives the `inputs`, which DALI reads in place."""
        names = [array_spec.name for array_spec in self.inputs]
        pipeline: SomePipeline = self._new(kind)
        pipeline.lender = lender = Lender(next_arrays, names, self.gpu)
        with pipeline:
            nodes = fn.external_source(lender, num_outputs=len(names), batch=True, no_copy=True)
            given = dict(zip(names, nodes, strict=True))

            def on_host_node(array_spec: ArraySpec) -> Any:
                is_alone = array_spec.name in given
                return (
                    given[array_spec.name]
                    if is_alone
                    else self.records.cut(given[RECORDS], array_spec)
                )

            on_host = _Inputs(self.array_specs, on_host_node)
            inputs = _Inputs(self.array_specs, lambda array_spec: on_host[array_spec.name].gpu())
            pipeline.set_outputs(*self._outputs(on_host if self.gpu is None else inputs, on_host))
        return pipeline

    def with_records(self, as_bits: Container[str]) -> Pipeline:
        """The outputs in `as_bits` leave as int64, since the plugin refuses float64."""
        with self._new(Pipeline) as pipeline:
            device = "cpu" if self.gpu is None else "gpu"
            node = fn.external_source(name=RECORDS_INPUT, device=device, dtype=types.INT64, ndim=1)
            inputs = _Inputs(
                self.array_specs, lambda array_spec: self.records.cut(node, array_spec)
            )
            on_host = _Inputs(self.array_specs, lambda array_spec: inputs[array_spec.name].cpu())
            nodes = self._outputs(inputs, inputs if self.gpu is None else on_host)
            pipeline.set_outputs(
                *(
                    fn.reinterpret(node, dtype=types.INT64) if name in as_bits else node
                    for name, node in zip(self.outputs, nodes, strict=True)
                )
            )
        return pipeline

    def _new(self, kind: type[Pipeline]) -> Pipeline:
        return kind(
            batch_size=self.batch_size,
            num_threads=self.threads,
            device_id=self.gpu,
            prefetch_queue_depth=self.depth,
            exec_dynamic=True,
        )

    def _outputs(self, inputs: Nodes, on_host: Nodes) -> list[Any]:
        nodes = self.finish(inputs, on_host)
        if self.transform:
            nodes = self.transform(ChainMap(nodes, inputs))  # type: ignore[arg-type]
            if NOISE.name in on_host:
                seed_from(on_host[NOISE.name], random_operators(nodes.values()))
        return [nodes[name] if name in nodes else inputs[name] for name in self.outputs]
