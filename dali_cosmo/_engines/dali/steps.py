"""The normalisation steps as DALI's operators. Each arithmetic operator is a pass over the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, math, types

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._spec.steps import (
    Affine,
    Asinh,
    Clip,
    DivideByMean,
    FillNan,
    Log,
    Log1p,
    Step,
    YeoJohnson,
)

_SAFE_IN_FLOAT32 = 1e30
_ARRAYS_ALIVE = {Log1p: 2, YeoJohnson: 4}  # a step's temporary arrays; other steps have one


class Steps:
    """A field's steps in parts: a lookup table, arithmetic, a `last` scaling, and one function.

    `last` holds arguments for `crop_mirror_normalize`, or nothing.
    """

    def __init__(self, field: Field, has_free_pass: bool) -> None:
        """`has_free_pass` says that `crop_mirror_normalize` runs anyway."""
        self._field, self._dtype = field, field.work_dtype
        self._table, given = field.tabulated()
        steps, self._after_last = list(given), None
        is_whole, is_single = field.cutout.dtype.kind in "iu", field.dtype == np.float32
        # A table is uploaded again with each batch, so do without it where that costs no pass.
        if self._table is not None and is_whole:
            middle, last = _with_last_scaling(list(field.steps), field)
            if _is_one_function(middle) and (has_free_pass or steps or (is_single and not last)):
                self._table, steps = None, list(field.steps)
            elif has_free_pass and is_single and list(map(type, field.steps)) == [Log1p]:
                self._table, steps, self._after_last = None, [Affine(offset=1.0)], Log()
        if self._table is None and is_whole and steps and isinstance(steps[0], Log1p):
            steps[:1] = Affine(offset=1.0), Log()  # equal for integers, in fewer passes
        steps = steps or [Affine()] * bool(field.components and field.dtype == np.float64)
        self._middle, self.last = _with_last_scaling(steps, field)
        self.has_arithmetic = bool(self._middle or self._after_last)
        alive = (_ARRAYS_ALIVE.get(type(step), 1) for step in self._middle)
        has_more = self._after_last or (self._table is not None and self.last)
        self.arrays_alive = max(alive, default=int(bool(has_more)))

    def steering(self, signs: Array) -> dict[str, Array]:
        """The operator arguments, a row for each symmetry, that give the channels these signs."""
        if self._middle or not self.last:
            return {"signs": signs}
        return {key: signs * self.last[key] for key in ("mean", "std")}

    def before_last(self, node: Any, signs: Any) -> tuple[Any, np.dtype[Any]]:
        """Apply all steps but the last scaling to a cutout. Gives the node and its number type."""
        field, dtype = self._field, self._field.cutout.dtype
        if self._table is not None:
            keys = fn.reinterpret(node, dtype=types.to_dali_type(np.dtype(f"u{dtype.itemsize}")))
            dtype = self._dtype if self._middle or self.last else field.dtype
            node = _looked_up(keys, self._table.tolist(), dtype)
        if self._middle:
            # A function casts whole numbers to float32 itself.
            casts = (
                dtype.kind in "iu" and dtype.itemsize <= 2 and _is_one_function(self._middle[:1])
            )
            is_cast = casts and self._dtype == np.float32
            node, dtype = node if is_cast else cast(node, dtype, self._dtype), self._dtype
            node = fn.reshape(node, shape=self.along_channels(len(field.picks), -1))
        if signs is not None:
            node = node * fn.reshape(signs, shape=self.along_channels(len(field.picks), 1))
        for step in self._middle:
            node = self._apply(step, node)
        return node, dtype

    def after_last(self, node: Any) -> Any:
        return self._apply(self._after_last, node) if self._after_last else node

    def along_channels(self, channels: int, cells: int) -> list[int]:
        return [cells, channels] if self._field.cutout.order.endswith("c") else [channels, cells]

    def _constant(self, numbers: Any, beside: Any) -> Any:
        shape = self.along_channels(np.size(numbers), 1)
        values = np.asarray(numbers, self._dtype).reshape(shape)
        if values.dtype == np.float32:
            return types.Constant(values, device=beside.device)
        # DALI rounds constants to float32, so these travel as their bits.
        bits = types.Constant(values.view(np.int32), device=beside.device)
        return fn.reinterpret(bits, dtype=types.FLOAT64)

    def _apply(self, step: Step, node: Any) -> Any:
        if isinstance(step, Affine):
            centre, gain, offset = step.numbers
            node = node - self._constant(centre, node) if centre.any() else node
            node = node * self._constant(gain, node) if (gain != 1).any() else node
            return node + self._constant(offset, node) if offset.any() else node
        if isinstance(step, DivideByMean):
            return self._divided_by_mean(node)
        if isinstance(step, Clip):
            # On a GPU `clamp` turns NaN into a bound. These pass on their second argument's NaN.
            low, high = (self._constant(end, node) for end in step.numbers)
            return math.min(high, math.max(low, node))
        if isinstance(step, FillNan):  # clamp(fill, x, x) is x, or `fill` where x is NaN
            return math.clamp(self._constant(step.numbers[0], node), node, node)
        if function := {Log: math.log, Log1p: self._log1p, Asinh: math.asinh}.get(type(step)):
            return function(node)
        return self._yeo_johnson(node, *step.numbers)

    def _divided_by_mean(self, node: Any) -> Any:
        """DALI adds up in float32, so the values are first divided by the largest of them."""
        own, whole = (types.to_dali_type(np.dtype(f"{k}{self._dtype.itemsize}")) for k in "fi")
        # Positive floats are ordered as their bits are, and reductions take no float64.
        largest = fn.reductions.max(fn.reinterpret(math.fabs(node), dtype=whole), keep_dims=True)
        node = node / fn.reinterpret(largest, dtype=own)
        if self._dtype == np.float32:
            return node / fn.reductions.mean(node)
        # For float64, scale the values to int64, which DALI adds up exactly.
        count = int(np.prod(self._field.shape))
        node = node * 2.0 ** (62 - count.bit_length())
        total = fn.cast(fn.reductions.sum(fn.cast(node, dtype=whole)), dtype=own)
        return node / (total / self._constant(count, node))

    def _log1p(self, node: Any) -> Any:
        """DALI has no log1p. Adding 1 rounds away the digits of small values: put them back."""
        rounded, most = node + 1.0, float(np.finfo(self._dtype).epsneg)
        # With its arguments in this order, `clamp` also removes the NaN from infinite values.
        return math.log(rounded) + math.clamp(-most, node - (rounded - 1.0), most)

    def _yeo_johnson(self, node: Any, upper: Array, lower: Array) -> Any:
        """Compute expm1(p log1p|x|) / (sign(x) p), though DALI has no expm1 and no `where`."""
        is_negative = fn.reinterpret(node < 0.0, dtype=types.UINT8)
        sign = _looked_up(is_negative, [1.0, -1.0], np.dtype("f4"))
        logarithm, reach = self._log1p(math.fabs(node)), float(np.max([upper, lower]))

        def signed_power(far: Any, share: float) -> Any:
            ends = (self._constant(power * share, node) for power in (-lower, upper))
            return math.clamp(far, *ends)  # -lower < upper, since the powers add up to 2

        if reach <= 2:
            divisor = signed_power(sign, 0.5)
            half = logarithm * (divisor * sign)
            return math.sinh(half) * math.exp(half) / divisor
        # Here one power is negative, so sinh * exp could be infinity times zero.
        divisor = signed_power(sign * (2 * reach), 1)
        whole = logarithm * (divisor * sign)
        return math.tanh(whole * 0.5) * (math.exp(whole) + 1.0) / divisor


def _is_one_function(steps: Sequence[Step]) -> bool:
    return len(steps) == 1 and isinstance(steps[0], Log | Asinh)


def _with_last_scaling(steps: list[Step], field: Field) -> tuple[list[Step], dict[str, Any]]:
    """Split off the trailing affine steps as a single scaling, if float32 can hold its numbers."""
    kept, gain, offset = list(steps), np.ones(len(field.picks)), np.zeros(len(field.picks))
    with np.errstate(all="ignore"):
        while kept and isinstance(kept[-1], Affine):
            own_centre, own_gain, own_offset = kept.pop().numbers
            gain, offset = gain * own_gain, offset + gain * (own_offset - own_centre * own_gain)
        mean, std = -offset / gain, gain[0] / gain
        is_safe = (np.abs([mean, offset, gain, 1 / gain, std, 1 / std]) < _SAFE_IN_FLOAT32).all()
    has_work = len(kept) < len(steps) or (field.components and not steps)
    if not has_work or not is_safe or field.work_dtype != np.float32:
        return steps, {}
    return kept, {"mean": mean.tolist(), "std": std.tolist(), "scale": float(gain[0])}


def _looked_up(keys: Any, table: Sequence[float], dtype: np.dtype[Any]) -> Any:
    every_key = list(range(len(table)))
    return fn.lookup_table(keys, keys=every_key, values=table, dtype=types.to_dali_type(dtype))


def cast(node: Any, dtype: np.dtype[Any], to: np.dtype[Any]) -> Any:
    return node if dtype == to else fn.cast(node, dtype=types.to_dali_type(to))
