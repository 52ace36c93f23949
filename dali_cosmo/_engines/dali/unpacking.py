"""Unpacking as DALI's operators."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._engines.dali.steering import Steering
from dali_cosmo._engines.dali.steps import cast
from dali_cosmo._engines.packed import IS_VALID, SCALINGS, Packed
from dali_cosmo._plan.plan import Draws


class Unpacking:
    def __init__(self, packed: Packed, steering: Steering, shape: Sequence[int]) -> None:
        """`shape` is that of one number for each channel."""
        self._packed, self._shape, self._names = packed, shape, []
        for at, kind in enumerate(packed.kinds):
            # DALI compares a negative integer with a float wrongly.
            example = np.zeros(shape, np.float64 if kind in SCALINGS else np.int32)
            steering.add(f"number {at}", example, functools.partial(self._column, at))
            self._names.append(steering[f"number {at}"])

    def __call__(self, stored: Any, inputs: Mapping[str, Any], to: np.dtype[Any]) -> Any:
        node, dtype, tests = stored, self._packed.dtype, []
        for kind, name in zip(self._packed.kinds, self._names, strict=True):
            if kind in SCALINGS:
                node, dtype = SCALINGS[kind](node, inputs[name]), np.dtype("f8")
            else:
                tests.append(IS_VALID[kind](stored, inputs[name]))
        node = cast(node, dtype, to)
        # DALI has no `where`, but 0 / False is NaN.
        return node - 0.0 / functools.reduce(operator.and_, tests) if tests else node

    def _column(self, at: int, draws: Draws) -> Array:
        return self._packed.numbers(draws)[..., at].reshape(-1, *self._shape)
