"""`transform=`: the user's own operators, run after normalising and before delivery."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.data_node import DataNode

from dali_cosmo._arrays import Array, ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._errors import SpecError, brief
from dali_cosmo._graph import noise
from dali_cosmo._spec.keys import RESERVED, Dtype
from dali_cosmo._spec.values import spatial

Function = Callable[[dict[str, Any]], Mapping[str, Any]]
Chooser = Callable[[list[str]], list[str]]  # picks the outputs from the names available

_DELIVERABLE = (*get_args(Dtype), "bool")


class Wiring(NamedTuple):
    needed: list[str]  # the fields and labels that the chosen outputs depend on
    outputs: list[str]  # those of the chosen that the transform gives
    is_random: bool


def _dali_layout(layout: str) -> str:
    space = spatial(layout)
    return layout.translate(str.maketrans(space + "ct", "DHW"[-len(space) :] + "CF"))


class UsersTransform:
    def __init__(
        self,
        function: Function,
        catalog: Catalog,
        array_specs: Mapping[str, ArraySpec],
        gpu: int | None,
    ) -> None:
        self._function, self._catalog, self._slots, self._gpu = function, catalog, array_specs, gpu
        self._names = [*catalog.fields, *catalog.labels]

    def __call__(self, nodes: Mapping[str, Any]) -> dict[str, Any]:
        given = {  # unused inputs are not read; DALI prunes their placeholders
            name: nodes[name] if name in nodes else self._on_device(fn.external_source(name=name))
            for name in self._names
        }
        for name, field in self._catalog.fields.items():
            given[name] = fn.reshape(given[name], layout=_dali_layout(field.layout))
        results = self._function(given)
        if not isinstance(results, Mapping) or not results:
            raise SpecError(f"transform: returned {brief(results)}. Return a dict of DALI nodes.")
        for name, node in results.items():
            if not isinstance(name, str) or name in RESERVED:
                raise SpecError(
                    f"transform: returned the key {name!r}. Use names other than "
                    f"{', '.join(RESERVED)}."
                )
            if not isinstance(node, DataNode):
                raise SpecError(
                    f"transform: {name!r} is {brief(node)}, not a DALI node. Make it with the "
                    "operators in nvidia.dali.fn."
                )
        return {name: self._on_device(node) for name, node in results.items()}

    def wiring(self, choose: Chooser) -> Wiring:
        """This only calls the function. Building any pipeline would start CUDA."""
        noise.require_same_graph(lambda: list(self._traced()[1].values()))
        sources, results, sinks = self._traced()
        wanted = [name for name in choose(list(results)) if name in results]
        ends = [*(results[name] for name in wanted), *sinks]
        reached = set(map(id, noise.operators_behind(ends)))
        needed = [name for name, node in sources.items() if wanted and id(node.source) in reached]
        if wanted and not needed:
            raise SpecError("transform: its outputs use no field or label. Return one of them too.")
        return Wiring(needed, wanted, bool(noise.random_operators(ends)))

    def _traced(self) -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
        """The function's inputs, its results, and the nodes that it keeps for their effects."""
        with Pipeline(1, 1, self._gpu) as pipeline:
            sources = {name: fn.external_source(name=name) for name in self._names}
            results = self({name: self._on_device(node) for name, node in sources.items()})
        noise.require_made_in(pipeline, results.values())
        return sources, results, pipeline._sinks

    def try_out(self, names: Sequence[str], rows: int, must_serialize: bool) -> list[ArraySpec]:
        """Run the transform on dummy fields, reading no file, to learn these outputs' shapes."""
        catalog = self._catalog

        def example(name: str) -> Array:
            _, shape, dtype = self._slots[name]
            if name in catalog.fields:
                return np.ones((rows, *shape), dtype)
            return catalog.label(name, np.arange(rows) % len(catalog)).astype(dtype)

        def source(name: str) -> Any:
            return self._on_device(fn.external_source(lambda: example(name)))

        with Pipeline(rows, 1, self._gpu, prefetch_queue_depth=1) as pipeline:
            results = self({name: source(name) for name in self._names})
            pipeline.set_outputs(*(results[name] for name in names))
        try:
            pipeline.build()
            if must_serialize:
                _require_serializable(pipeline)
            return list(map(_slot, names, pipeline.run()))
        finally:
            pipeline._shutdown()

    def _on_device(self, node: Any) -> Any:
        return node if self._gpu is None else node.gpu()


def _require_serializable(pipeline: Pipeline) -> None:
    try:
        pipeline.serialize()
    except RuntimeError as error:
        raise SpecError(
            "transform: TensorFlow's plugin cannot run an operator that calls Python, such as "
            "fn.python_function. Use DALI's own operators."
        ) from error


def _slot(name: str, samples: Any) -> ArraySpec:
    dtype, shapes = np.dtype(types.to_numpy_type(samples.dtype)), sorted(set(samples.shape()))
    if dtype.name not in _DELIVERABLE:
        raise SpecError(
            f"transform: {name!r} is {dtype}, which cannot be delivered. Use fn.cast to make it "
            f"one of {', '.join(_DELIVERABLE)}."
        )
    if shapes[1:]:
        raise SpecError(
            f"transform: {name!r} has samples of shape {shapes[0]} and {shapes[1]} in one batch. "
            "Crop or pad them to one shape."
        )
    return ArraySpec(name, tuple(shapes[0]), dtype)
