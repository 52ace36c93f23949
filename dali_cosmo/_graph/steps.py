"""The normalisation steps as DALI's operators."""

from typing import Any

import numpy as np
from nvidia.dali import fn, math, types

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.field import Field
from dali_cosmo._spec.steps import Affine, Asinh, DivideByMean, Log, Log1p, Step


def normalize(node: Any, field: Field, signs: Any) -> Any:
    """From the window's number type to the delivered one. `signs` are those of turned vectors."""
    dtype, steps = field.window_dtype, list(field.steps)
    if steps and dtype.kind in "iu" and isinstance(steps[0], Log1p):
        steps[:1] = Affine(offset=1.0), Log()  # the same for whole numbers, in fewer operators
    if steps or field.vectors:
        node, dtype = _cast(node, dtype, field.work_dtype), field.work_dtype
    if field.vectors:
        node = node * signs
    for step in steps:
        node = _apply(step, node, field)
    return _cast(node, dtype, field.dtype)


def along_channels(field: Field, count: int) -> tuple[int, ...]:
    return tuple(count if axis == "c" else 1 for axis in field.full_layout)


def _apply(step: Step, node: Any, field: Field) -> Any:
    def constant(numbers: Array) -> Any:
        values = numbers.astype(field.work_dtype).reshape(along_channels(field, numbers.size))
        if values.dtype == np.float32:
            return types.Constant(values, device=node.device)
        # DALI rounds constants to float32, so these travel as their bits.
        bits = types.Constant(values.view(np.int32), device=node.device)
        return fn.reinterpret(bits, dtype=types.FLOAT64)

    if isinstance(step, Affine):
        centre, gain, offset = step.numbers
        node = node - constant(centre) if centre.any() else node
        node = node * constant(gain) if (gain != 1).any() else node
        return node + constant(offset) if offset.any() else node
    if isinstance(step, DivideByMean):  # DALI's reductions take no float64
        return node / fn.reductions.mean(_cast(node, field.work_dtype, np.dtype(np.float32)))
    if function := {Log: math.log, Log1p: _log1p, Asinh: math.asinh}.get(type(step)):
        return function(node)
    return _yeo_johnson(node, *map(constant, step.numbers))


def _log1p(node: Any) -> Any:
    # DALI has no log1p. Adding 1 rounds away the digits of small values: put them back.
    small = math.clamp(node, -0.5, 1.0)
    return math.log(node + 1.0) + (small - ((small + 1.0) - 1.0))


def _yeo_johnson(node: Any, upper: Any, lower: Any) -> Any:
    above, below = node >= 0.0, node < 0.0
    exponent = (above * upper + below * lower) * _log1p(math.fabs(node))
    expm1 = math.tanh(exponent * 0.5) * (math.exp(exponent) + 1.0)
    return expm1 / (above * upper - below * lower)


def _cast(node: Any, dtype: np.dtype[Any], to: np.dtype[Any]) -> Any:
    return node if dtype == to else fn.cast(node, dtype=types.to_dali_type(to))
