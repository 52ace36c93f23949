"""Each normalisation step as DALI's arithmetic operators, every one of which is a pass over memory.

`_spec/steps.py` defines what the steps mean. DALI lacks `where`, `log1p`, `expm1` and a test for
NaN, so several are written in roundabout ways. Its `clamp` takes (value, low, high), and some of
these ways pass the sample as a bound on purpose.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali import math as dali_math

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.dali.channels import shape_by_channel
from dali_cosmo._engines.engine import Node
from dali_cosmo._spec.steps import (
    Affine,
    Asinh,
    Clip,
    DivideByMean,
    FillNan,
    Log,
    Log1p,
    Step,
    Symlog,
    YeoJohnson,
)

_TEMPORARY_ARRAYS = {Log1p: 2, Symlog: 3, YeoJohnson: 4}  # other steps have one
_SAFE_INT64_BITS = 62


def cast(node: Node, dtype: np.dtype[Any], new_dtype: np.dtype[Any]) -> Node:
    """Convert a node whose type is `dtype`, unless it has the new type already."""
    if dtype == new_dtype:
        return node
    return fn.cast(node, dtype=types.to_dali_type(new_dtype))


def look_up(keys: Node, table: Sequence[float], dtype: np.dtype[Any]) -> Node:
    """`table[keys]`, in this type."""
    all_keys = list(range(len(table)))
    return fn.lookup_table(keys, keys=all_keys, values=table, dtype=types.to_dali_type(dtype))


def _sign_of(node: Node) -> Node:
    """-1 where a value is negative, and else 1, as float32."""
    is_negative = fn.reinterpret(node < 0.0, dtype=types.UINT8)
    return look_up(is_negative, [1.0, -1.0], np.dtype(np.float32))


def count_temporary_arrays(step: Step) -> int:
    """The most arrays of a sample's size that a step has alive at once, to estimate memory."""
    return _TEMPORARY_ARRAYS.get(type(step), 1)


class Arithmetic:
    """Applies steps to one field's samples, which have its working type and `shape_by_channel`.

    That shape is 2-D: [cells, channels] or [channels, cells].
    """

    def __init__(self, field: Field) -> None:
        self._field = field
        self._dtype = field.work_dtype

    def apply(self, step: Step, node: Node) -> Node:
        """Add one step's operators to the graph."""
        match step:
            case Affine():
                return self._affine(node, *step.parameters)
            case DivideByMean():
                return self._divide_by_mean(node)
            case Clip():
                return self._clip(node, *step.parameters)
            case FillNan():
                return self._fill_nan(node, *step.parameters)
            case Log():
                return dali_math.log(node)
            case Log1p():
                return self._log1p(node)
            case Asinh():
                return dali_math.asinh(node)
            case Symlog():
                return self._log1p(dali_math.fabs(node)) * _sign_of(node)
            case YeoJohnson():
                return self._yeo_johnson(node, *step.parameters)
        raise TypeError(f"The dali engine has no operators for {type(step).__name__}.")

    def _constant(self, numbers: Any, node: Node) -> Node:
        """A constant that broadcasts to `node`, from one number or from one for each channel."""
        values = np.asarray(numbers, self._dtype)
        if values.size == 1:
            values = values.reshape(1, 1)
        else:
            values = values.reshape(shape_by_channel(self._field, num_cells=1))
        if self._dtype == np.float32:
            return types.Constant(values, device=node.device)
        # DALI rounds constants to float32, so these travel as their bits.
        bits = types.Constant(values.view(np.int32), device=node.device)
        return fn.reinterpret(bits, dtype=types.FLOAT64)

    def _affine(self, node: Node, centre: Array, gain: Array, offset: Array) -> Node:
        """(x - centre) * gain + offset, without the passes that would change nothing."""
        if centre.any():
            node = node - self._constant(centre, node)
        if (gain != 1).any():
            node = node * self._constant(gain, node)
        if offset.any():
            node = node + self._constant(offset, node)
        return node

    def _clip(self, node: Node, low: Array, high: Array) -> Node:
        """On a GPU, `clamp` turns NaN into a bound. `min` and `max` keep it, if it comes second."""
        low_node = self._constant(low, node)
        high_node = self._constant(high, node)
        return dali_math.min(high_node, dali_math.max(low_node, node))

    def _fill_nan(self, node: Node, fill: Array) -> Node:
        """`clamp(fill, x, x)` is x, or `fill` where x is NaN: it ignores bounds that are NaN."""
        return dali_math.clamp(self._constant(fill, node), node, node)

    def _divide_by_mean(self, node: Node) -> Node:
        """DALI adds up in float32, which could overflow, so divide by the largest value first."""
        float_type = types.to_dali_type(self._dtype)
        integer_type = types.to_dali_type(np.dtype(f"i{self._dtype.itemsize}"))
        # Reductions take no float64, but positive floats are ordered as their bits are.
        bits = fn.reinterpret(dali_math.fabs(node), dtype=integer_type)
        largest_bits = fn.reductions.max(bits, keep_dims=True)
        node = node / fn.reinterpret(largest_bits, dtype=float_type)
        if self._dtype == np.float32:
            return node / fn.reductions.mean(node)
        # For float64, scale the values up to int64, which DALI adds up exactly.
        count = math.prod(self._field.shape)
        node = node * 2.0 ** (_SAFE_INT64_BITS - count.bit_length())
        integer_total = fn.reductions.sum(fn.cast(node, dtype=integer_type))
        total = fn.cast(integer_total, dtype=float_type)
        return node / (total / self._constant(count, node))

    def _log1p(self, node: Node) -> Node:
        """log(1 + x). Adding 1 rounds away the digits of small values, so they are put back."""
        rounded_sum = node + 1.0
        logarithm = dali_math.log(rounded_sum)
        lost_digits = node - (rounded_sum - 1.0)
        most_lost = float(np.finfo(self._dtype).epsneg)
        # The true correction is lost_digits / (1 + x). Dividing matters only for large x, where
        # the correction is negligible, so it is just limited to `most_lost`.
        # With its arguments in this order, `clamp` also removes the NaN that infinite values give.
        return logarithm + dali_math.clamp(-most_lost, lost_digits, most_lost)

    def _yeo_johnson(self, node: Node, positive_power: Array, negative_power: Array) -> Node:
        """expm1(p log1p|x|) / (sign(x) p), where the power p is the one for the sign of x.

        The two powers add up to 2, so -negative_power < positive_power. Clamping a number beyond
        both to that range therefore gives sign(x) p, with no `where`.
        """
        sign = _sign_of(node)
        logarithm = self._log1p(dali_math.fabs(node))
        largest_power = float(np.max([positive_power, negative_power]))
        if largest_power <= 2:
            # expm1(y) = 2 sinh(y / 2) exp(y / 2)
            # Half of either power is at most 1, so `sign` itself reaches both bounds.
            low = self._constant(-negative_power / 2, node)
            high = self._constant(positive_power / 2, node)
            half_signed_power = dali_math.clamp(sign, low, high)
            half_y = logarithm * (half_signed_power * sign)
            return dali_math.sinh(half_y) * dali_math.exp(half_y) / half_signed_power
        # One power is negative, so sinh * exp could be infinity times zero. Use instead
        # expm1(y) = tanh(y / 2) (exp(y) + 1)
        beyond_both = sign * (2 * largest_power)
        low = self._constant(-negative_power, node)
        high = self._constant(positive_power, node)
        signed_power = dali_math.clamp(beyond_both, low, high)
        y = logarithm * (signed_power * sign)
        return dali_math.tanh(y * 0.5) * (dali_math.exp(y) + 1.0) / signed_power
