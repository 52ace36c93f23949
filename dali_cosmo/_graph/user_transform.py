"""Checks and calls the option `transform`: the user's own DALI operators, after normalising."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.data_node import DataNode

from dali_cosmo._arrays import Array, ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._errors import SpecError, short_repr
from dali_cosmo._graph import noise
from dali_cosmo._spec.keys import DELIVERABLE_DTYPES, RESERVED_NAMES
from dali_cosmo._spec.values import keep_spatial_axes

TransformFunction = Callable[
    [dict[str, Any]], Mapping[str, Any]
]  # the user's: from nodes to nodes, by name
ChooseOutputs = Callable[
    [list[str]], list[str]
]  # picks the loader's outputs from the names on offer


class Wiring(NamedTuple):
    """What a transform needs and gives, for the outputs that were chosen."""

    inputs: list[str]  # the fields and labels that those outputs depend on
    outputs: list[str]  # those of them that the transform returns
    is_random: bool


class _Trace(NamedTuple):
    """The nodes of one call of the user's function."""

    inputs: dict[str, Any]
    results: dict[str, Any]
    sinks: list[Any]  # the nodes that DALI keeps for their side effects


class UserTransform:
    """The user's function, with the checks of what it returns.

    The function only adds operators to a graph, so we may call it freely: to learn what it needs
    (`trace_wiring`) and what it gives (`try_out`), and for each pipeline that is built
    (`__call__`).
    """

    def __init__(
        self,
        function: TransformFunction,
        catalog: Catalog,
        array_specs: Mapping[str, ArraySpec],
        gpu: int | None,
        mapped: Mapping[str, Array] | None = None,
    ) -> None:
        """`mapped` has an example of each result of `map_sample`. Those are then its inputs."""
        self._function = function
        self._catalog = catalog
        self._array_specs = array_specs
        self._gpu = gpu
        self._mapped = mapped
        self._input_names = list(mapped or [*catalog.fields, *catalog.labels])

    def __call__(self, nodes: Mapping[str, Any]) -> dict[str, Any]:
        """Add the user's operators to the current pipeline, and return their results."""
        sample = {}
        for name in self._input_names:
            if name in nodes:
                sample[name] = nodes[name]
            else:  # no output needs it, so it is not read, and DALI prunes this placeholder
                sample[name] = self._to_device(fn.external_source(name=name))
        for name, field in self._catalog.fields.items():
            if name in sample and len(self._array_specs[name].shape) == len(field.layout):
                sample[name] = fn.reshape(sample[name], layout=_to_dali_layout(field.layout))
        results = self._function(sample)
        _require_named_nodes(results)
        return {name: self._to_device(node) for name, node in results.items()}

    def trace_wiring(self, choose: ChooseOutputs) -> Wiring:
        """Find the fields and labels that must be read for the chosen outputs.

        This builds no pipeline, since that would start CUDA.
        """
        noise.require_same_graph(lambda: list(self._trace().results.values()))
        trace = self._trace()
        outputs = [name for name in choose(list(trace.results)) if name in trace.results]
        final_nodes = [trace.results[name] for name in outputs] + trace.sinks

        inputs = []
        if outputs:
            used_operators = {id(operator) for operator in noise.find_operators(final_nodes)}
            for name, node in trace.inputs.items():
                if id(node.source) in used_operators:
                    inputs.append(name)
            if not inputs:
                raise SpecError(
                    "transform: its outputs use no field or label. Return one of them too."
                )
        is_random = bool(noise.find_random_operators(final_nodes))
        return Wiring(inputs, outputs, is_random)

    def try_out(self, names: Sequence[str], rows: int, must_serialize: bool) -> list[ArraySpec]:
        """Run the transform on a made-up batch, to learn the shapes and types of these outputs."""
        with Pipeline(rows, num_threads=1, device_id=self._gpu, prefetch_queue_depth=1) as pipeline:
            inputs = {name: self._add_example_source(name, rows) for name in self._input_names}
            results = self(inputs)
            pipeline.set_outputs(*[results[name] for name in names])
        try:
            pipeline.build()
            if must_serialize:
                _require_serializable(pipeline)
            outputs = zip(names, pipeline.run(), strict=True)
            return [_describe_output(name, samples) for name, samples in outputs]
        finally:
            pipeline._shutdown()

    def _trace(self) -> _Trace:
        """Call the function on placeholders, in a pipeline that is never built."""
        with Pipeline(batch_size=1, num_threads=1, device_id=self._gpu) as pipeline:
            inputs = {name: fn.external_source(name=name) for name in self._input_names}
            results = self({name: self._to_device(node) for name, node in inputs.items()})
        noise.require_made_in(pipeline, results.values())
        return _Trace(inputs, results, list(pipeline._sinks))

    def _add_example_source(self, name: str, rows: int) -> Any:
        """Add a node that gives ones for a field, or a label's real values. It reads no file."""

        def make_example() -> Array:
            spec = self._array_specs[name]
            if self._mapped:
                return np.ascontiguousarray(np.stack([self._mapped[name]] * rows))
            if name in self._catalog.fields:
                return np.ones((rows, *spec.shape), spec.dtype)
            samples = np.arange(rows) % len(self._catalog)
            return self._catalog.label(name, samples).astype(spec.dtype)

        return self._to_device(fn.external_source(make_example))

    def _to_device(self, node: Any) -> Any:
        if self._gpu is None:
            return node
        return node.gpu()


def _to_dali_layout(layout: str) -> str:
    """Write a field's layout in DALI's letters: "tczyx" is "FCDHW", and "xyc" is "HWC"."""
    spatial_axes = keep_spatial_axes(layout)
    spatial_letters = "DHW"[-len(spatial_axes) :]
    letters = dict(zip(spatial_axes, spatial_letters, strict=True))
    letters["c"] = "C"
    letters["t"] = "F"
    return "".join(letters[axis] for axis in layout)


def _require_named_nodes(results: object) -> None:
    """Refuse what the function returned, unless it is DALI nodes under names that are free."""
    if not isinstance(results, Mapping) or not results:
        raise SpecError(f"transform: returned {short_repr(results)}. Return a dict of DALI nodes.")
    for name, node in results.items():
        if not isinstance(name, str) or name in RESERVED_NAMES:
            raise SpecError(
                f"transform: returned the key {name!r}. Use names other than "
                f"{', '.join(RESERVED_NAMES)}."
            )
        if not isinstance(node, DataNode):
            raise SpecError(
                f"transform: {name!r} is {short_repr(node)}, not a DALI node. Make it with the "
                "operators in nvidia.dali.fn."
            )


def _require_serializable(pipeline: Pipeline) -> None:
    try:
        pipeline.serialize()
    except RuntimeError as error:
        raise SpecError(
            "transform: TensorFlow's plugin cannot run an operator that calls Python, such as "
            "fn.python_function. Use DALI's own operators."
        ) from error


def _describe_output(name: str, samples: Any) -> ArraySpec:
    """The shape and type of an output's samples. Refuses those that cannot form one tensor."""
    dtype = np.dtype(types.to_numpy_type(samples.dtype))
    if dtype.name not in DELIVERABLE_DTYPES:
        raise SpecError(
            f"transform: {name!r} is {dtype}, which cannot be delivered. Use fn.cast to make it "
            f"one of {', '.join(DELIVERABLE_DTYPES)}."
        )
    shapes = sorted(set(samples.shape()))
    if len(shapes) > 1:
        raise SpecError(
            f"transform: {name!r} has samples of shape {shapes[0]} and {shapes[1]} in one batch. "
            "Crop or pad them to one shape."
        )
    return ArraySpec(name, tuple(shapes[0]), dtype)
