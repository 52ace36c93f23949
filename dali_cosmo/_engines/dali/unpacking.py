"""Unpacking as DALI's operators."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, ArraySpec
from dali_cosmo._engines.dali.steering import SymmetryArguments
from dali_cosmo._engines.dali.steps import cast
from dali_cosmo._engines.packed import IS_VALID, SCALINGS, Packed
from dali_cosmo._sampling.plan import Draws


class Unpacker:
    def __init__(self, packed: Packed, steering: SymmetryArguments, shape: Sequence[int]) -> None:
        """`shape` is that of one number for each channel."""
        self._packed = packed
        # DALI compares a negative integer with a float wrongly.
        types = (np.dtype("f8" if kind in SCALINGS else "i4") for kind in packed.kinds)
        self.array_specs = [
            ArraySpec(steering[f"number {at}"], tuple(shape), own) for at, own in enumerate(types)
        ]

    def write_arguments(self, arrays: Mapping[str, Array], draws: Draws) -> None:
        numbers = self._packed.numbers(draws)
        for at, array_spec in enumerate(self.array_specs):
            arrays[array_spec.name][...] = numbers[..., at].reshape(-1, *array_spec.shape)

    def __call__(self, stored: Any, inputs: Mapping[str, Any], to: np.dtype[Any]) -> Any:
        node, dtype, tests = stored, self._packed.dtype, []
        for kind, array_spec in zip(self._packed.kinds, self.array_specs, strict=True):
            if kind in SCALINGS:
                node, dtype = SCALINGS[kind](node, inputs[array_spec.name]), np.dtype("f8")
            else:
                tests.append(IS_VALID[kind](stored, inputs[array_spec.name]))
        node = cast(node, dtype, to)
        # DALI has no `where`, but 0 / False is NaN.
        return node - 0.0 / functools.reduce(operator.and_, tests) if tests else node
