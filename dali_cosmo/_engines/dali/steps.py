"""Shares a field's normalisation steps among DALI's operators, so as to take the fewest passes.

The steps are split into four parts, any of which may be empty:

    lookup table    the first steps of 8- and 16-bit values, all in one pass
    arithmetic      a pass for each operation
    last scaling    the affine steps at the end, which `crop_mirror_normalize` does as one
    final log       for a lone `log1p` of integers, whose + 1 is then the last scaling
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import fn, types

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.dali.arithmetic import Arithmetic, cast, count_temporary_arrays, look_up
from dali_cosmo._engines.dali.channels import shape_by_channel
from dali_cosmo._engines.engine import Node
from dali_cosmo._spec.steps import Affine, Asinh, Log, Log1p, Step

_SAFE_IN_FLOAT32 = 1e30


class Scaling(NamedTuple):
    """Arguments of `crop_mirror_normalize`, which computes `(x - mean) / std * scale`."""

    mean: Any  # a list with a number for each channel, or a node that has one for each sample
    std: Any
    scale: float


class StepOperators:
    """The operators for one field's steps, except for the `last_scaling`, which it only gives."""

    def __init__(self, field: Field, is_last_pass_free: bool) -> None:
        """`is_last_pass_free` says that `crop_mirror_normalize` runs anyway, to move channels."""
        self._field = field
        self._arithmetic = Arithmetic(field)
        self._lookup_table, steps = field.make_lookup_table()
        self._has_final_log = False

        has_integers = field.cutout.dtype.kind in "iu"
        # A table is uploaded again with each batch, so do without it where that costs no pass.
        if has_integers and self._lookup_table is not None:
            is_lone_log1p = len(field.steps) == 1 and isinstance(field.steps[0], Log1p)
            if _is_arithmetic_as_cheap(field, steps, is_last_pass_free):
                self._lookup_table = None
                steps = field.steps
            elif is_lone_log1p and is_last_pass_free and field.dtype == np.float32:
                self._lookup_table = None
                steps = [Affine(offset=1.0)]
                self._has_final_log = True
        if has_integers and self._lookup_table is None and steps and isinstance(steps[0], Log1p):
            steps = [Affine(offset=1.0), Log(), *steps[1:]]  # equal for integers, in fewer passes
        if not steps and field.components and field.dtype == np.float64:
            steps = [Affine()]  # so that the values are float64 before they get their signs
        self._arithmetic_steps, self.last_scaling = _split_off_last_scaling(steps, field)

    @property
    def has_arithmetic(self) -> bool:
        return bool(self._arithmetic_steps) or self._has_final_log

    @property
    def num_temporary_arrays(self) -> int:
        """The most arrays of a sample's size, in the working type, that are alive at once."""
        if self._arithmetic_steps:
            return max(count_temporary_arrays(step) for step in self._arithmetic_steps)
        is_table_scaled = self._lookup_table is not None and self.last_scaling is not None
        if is_table_scaled or self._has_final_log:
            return 1
        return 0

    def arguments_for_signs(self, signs: Array) -> dict[str, Array]:
        """The arguments that give a vector's components these signs, indexed [symmetry, channel].

        Signs come before the steps. If the last scaling is all there is, it takes them for free.
        """
        scaling = self.last_scaling
        if self._arithmetic_steps or scaling is None:
            return {"signs": signs}
        return {"mean": signs * scaling.mean, "std": signs * scaling.std}

    def apply_before_last_pass(self, node: Node, signs: Node | None) -> tuple[Node, np.dtype[Any]]:
        """Apply the table, the signs and the arithmetic. Returns the node and its number type."""
        field = self._field
        dtype = field.cutout.dtype
        if self._lookup_table is not None:
            key_type = types.to_dali_type(np.dtype(f"u{dtype.itemsize}"))
            keys = fn.reinterpret(node, dtype=key_type)
            has_further_steps = bool(self._arithmetic_steps) or self.last_scaling is not None
            dtype = field.work_dtype if has_further_steps else field.dtype
            node = look_up(keys, self._lookup_table.tolist(), dtype)
        if self._arithmetic_steps:
            if not self._does_first_step_cast(dtype):
                node = cast(node, dtype, field.work_dtype)
            dtype = field.work_dtype
            node = fn.reshape(node, shape=shape_by_channel(field, num_cells=-1))
        if signs is not None:
            node = node * fn.reshape(signs, shape=shape_by_channel(field, num_cells=1))
        for step in self._arithmetic_steps:
            node = self._arithmetic.apply(step, node)
        return node, dtype

    def apply_after_last_pass(self, node: Node) -> Node:
        """Apply the final log, if there is one."""
        if self._has_final_log:
            return self._arithmetic.apply(Log(), node)
        return node

    def _does_first_step_cast(self, dtype: np.dtype[Any]) -> bool:
        """Whether no cast is needed: DALI's functions turn small integers into float32 anyway."""
        is_small_integer = dtype.kind in "iu" and dtype.itemsize <= 2
        is_function = _is_dali_function(self._arithmetic_steps[0])
        return is_small_integer and is_function and self._field.work_dtype == np.float32


def _is_dali_function(step: Step) -> bool:
    """Whether a step is a single one of DALI's functions, and so takes one pass."""
    return isinstance(step, Log | Asinh)


def _is_arithmetic_as_cheap(
    field: Field, steps_after_table: Sequence[Step], is_last_pass_free: bool
) -> bool:
    """Whether the field's steps take no more passes without their lookup table than with it."""
    arithmetic_steps, last_scaling = _split_off_last_scaling(field.steps, field)
    if len(arithmetic_steps) != 1 or not _is_dali_function(arithmetic_steps[0]):
        return False
    # The function takes the table's pass. But a table could scale and convert in that pass too.
    needs_no_last_pass = field.dtype == np.float32 and last_scaling is None
    has_last_pass_anyway = is_last_pass_free or bool(steps_after_table)
    return needs_no_last_pass or has_last_pass_anyway


def _split_off_last_scaling(
    steps: Sequence[Step], field: Field
) -> tuple[list[Step], Scaling | None]:
    """Join the affine steps at the end into one scaling, if float32 can hold its numbers.

    Returns the steps before them and that scaling, or else all steps and None.
    """
    earlier_steps = list(steps)
    # The steps that have been taken off make x * gain + offset.
    gain = np.ones(len(field.cutout_channels))
    offset = np.zeros(len(field.cutout_channels))
    with np.errstate(all="ignore"):
        while earlier_steps and isinstance(earlier_steps[-1], Affine):
            step_centre, step_gain, step_offset = earlier_steps.pop().parameters
            offset = offset + gain * (step_offset - step_centre * step_gain)
            gain = gain * step_gain
        mean = -offset / gain
        std = gain[0] / gain
        magnitudes = np.abs([mean, offset, gain, 1 / gain, std, 1 / std])
        fits_float32 = (magnitudes < _SAFE_IN_FLOAT32).all()
    ends_with_affine = len(earlier_steps) < len(steps)
    has_only_signs = bool(field.components) and not steps
    if (ends_with_affine or has_only_signs) and fits_float32 and field.work_dtype == np.float32:
        return earlier_steps, Scaling(mean.tolist(), std.tolist(), float(gain[0]))
    return list(steps), None
