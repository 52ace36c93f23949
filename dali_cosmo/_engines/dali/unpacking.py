"""Unpacks a field's packed integers with DALI's operators, as `_engines/packed.py` describes."""

import functools
import operator

import numpy as np
from nvidia.dali import fn

from dali_cosmo._arrays import ArraySpec
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.dali.arguments import internal_name
from dali_cosmo._engines.dali.arithmetic import cast
from dali_cosmo._engines.dali.channels import shape_by_channel
from dali_cosmo._engines.engine import Arrays, Node, Nodes
from dali_cosmo._engines.packed import SCALINGS, VALIDITY_TESTS, PackingTable
from dali_cosmo._sampling.plan import Draws


class Unpacker:
    """Sends each sample's operands with the batch, an array for each operation, and uses them."""

    def __init__(self, field: Field, packing_table: PackingTable) -> None:
        self._field = field
        self._packing_table = packing_table
        shape = tuple(shape_by_channel(field, num_cells=1))
        self.array_specs: list[ArraySpec] = []
        for number, operation in enumerate(packing_table.operations):
            # The tests take integers, since DALI compares a negative integer with a float wrongly.
            dtype = np.dtype("f8" if operation in SCALINGS else "i4")
            name = internal_name(field.name, f"operand {number}")
            self.array_specs.append(ArraySpec(name, shape, dtype))

    def write_arguments(self, arrays: Arrays, draws: Draws) -> None:
        """Give each row of a batch the operands of its file."""
        operands = self._packing_table.operands_for(draws)
        for number, array_spec in enumerate(self.array_specs):
            arrays[array_spec.name][...] = operands[..., number].reshape(-1, *array_spec.shape)

    def apply(self, node: Node, inputs: Nodes) -> Node:
        """Turn stored integers into values of the cutout's type, with NaN for those not valid."""
        stored = fn.reshape(node, shape=shape_by_channel(self._field, num_cells=-1))
        values = stored
        dtype = self._packing_table.stored_dtype
        test_results = []
        for operation, array_spec in zip(
            self._packing_table.operations, self.array_specs, strict=True
        ):
            operands = inputs[array_spec.name]
            if operation in SCALINGS:
                values = SCALINGS[operation](values, operands)
                dtype = array_spec.dtype
            else:
                test_results.append(VALIDITY_TESTS[operation](stored, operands))
        values = cast(values, dtype, self._field.cutout.dtype)
        if not test_results:
            return values
        is_valid = functools.reduce(operator.and_, test_results)
        # DALI has no `where`, but 0 / True is 0, and 0 / False is NaN.
        return values - 0.0 / is_valid
