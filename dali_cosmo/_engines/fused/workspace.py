"""The working memory of the fused engine's kernels, for one thread at a time."""

from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._engines.fused.memory import KernelMemory, allocate
from dali_cosmo._engines.fused.prefetch import MAX_SPANS, PrefetchQueue, Span
from dali_cosmo._engines.fused.recipes import FieldRecipes
from dali_cosmo._engines.fused.records import (
    LinesJob,
    Output,
    OutputView,
    Subpatch,
    TransformJob,
    strip_buffer_bytes,
)
from dali_cosmo._engines.fused.strips import run_waiting_subpatch
from dali_cosmo._sampling.plan import Draws


class Workspace:
    """A `TransformJob` record and all that it points to. It is used again for batch after batch."""

    def __init__(
        self, field_recipes: Sequence[FieldRecipes], batch_size: int, rows_per_patch: int
    ) -> None:
        """`field_recipes` are those of the fields that are made from one cutout."""
        self._memory = KernelMemory()
        self._patch_buffer = np.empty(0, np.uint8)
        self._out_of_range = self._memory.copy(np.zeros((len(field_recipes), batch_size), np.int64))
        # For each packed field: its recipes, and its operands by [row, operation, parameter].
        self._packing_operands: list[tuple[FieldRecipes, Array]] = []
        outputs = self._make_outputs(field_recipes, batch_size)
        job = self._make_job(field_recipes, outputs)
        job["rows_per_patch"] = rows_per_patch
        self.job_address = address_of(job)
        # Views of the records' fields that change with each batch. Finding them takes time.
        self._output_addresses = outputs["address"]
        self._output_row_strides = outputs["row_stride"]
        self._symmetries_address = job["symmetries"]
        self._is_any_out_of_range = job["is_any_out_of_range"]

    def set_batch(self, draws: Draws, outputs: Sequence[Array]) -> None:
        """Point the job at a batch's draws, and at its array for each field."""
        self._symmetries_address[0] = address_of(draws.symmetry)
        for field_number, output in enumerate(outputs):
            self._output_addresses[field_number] = address_of(output)
            self._output_row_strides[field_number] = output.strides[0]
        for recipes, operands in self._packing_operands:
            assert recipes.packing_table
            by_channel = recipes.packing_table.operands_for(draws)
            by_parameter = by_channel[:, recipes.channel_of_parameter]
            operands[: len(draws.index)] = by_parameter.swapaxes(1, 2)

    def reserve_patch_buffer(self, nbytes: int) -> int:
        """The address of at least so many bytes, in which the read kernel can assemble patches."""
        if len(self._patch_buffer) < nbytes:
            self._patch_buffer = allocate((nbytes,), np.uint8)
        return address_of(self._patch_buffer)

    def take_out_of_range(self) -> list[list[int]]:
        """Each [field's number, row] in which a value lay outside the safe range. Clears them."""
        if not self._is_any_out_of_range[0]:
            return []
        flagged: list[list[int]] = np.argwhere(self._out_of_range).tolist()
        self._out_of_range[:] = False
        self._is_any_out_of_range[0] = False
        return flagged

    def _make_outputs(self, field_recipes: Sequence[FieldRecipes], batch_size: int) -> Array:
        """An `Output` record for each field, which lacks only the batch's address."""
        outputs = self._memory.copy(np.zeros(len(field_recipes), Output.dtype))
        for field_number, recipes in enumerate(field_recipes):
            output = outputs[field_number]
            output["recipes"] = recipes.address
            output["out_of_range"] = address_of(self._out_of_range[field_number])
            if recipes.packing_table:
                num_operations = len(recipes.packing_table.operations)
                shape = (batch_size, num_operations, len(recipes.channel_of_parameter))
                operands = self._memory.empty(shape, np.float64)
                output["packing_operands"] = address_of(operands)
                output["packing_stride"] = operands.strides[0]
                self._packing_operands.append((recipes, operands))
        return outputs

    def _make_job(self, field_recipes: Sequence[FieldRecipes], outputs: Array) -> Array:
        """The `TransformJob` record, with buffers that are large enough for any of the fields."""
        memory = self._memory
        fields = [recipes.field for recipes in field_recipes]
        itemsize = fields[0].cutout.dtype.itemsize
        most_channels = max(len(field.cutout_channels) for field in fields)
        most_steps = max(len(field.steps) for field in fields)

        spans = address_of(memory.empty((MAX_SPANS,), Span.dtype))
        empty_queue = PrefetchQueue.new(spans=spans, head=spans, tail=spans)
        lines = LinesJob.new(
            mean_factors=memory.address_of_copy(np.zeros((most_steps, 2))),
            prefetch_queue=memory.address_of_copy(empty_queue),
        )
        strip_buffer = memory.empty((strip_buffer_bytes(most_channels, itemsize),), np.uint8)
        job = TransformJob.new(
            outputs=address_of(outputs),
            num_outputs=len(outputs),
            itemsize=itemsize,
            run_waiting_subpatch=run_waiting_subpatch.address(),
            waiting=memory.address_of_copy(Subpatch.new()),
            lines=memory.address_of_copy(lines),
            strip_buffer=address_of(strip_buffer),
            free_views=address_of(memory.empty((most_channels,), OutputView.dtype)),
            used_views=address_of(memory.empty((most_channels,), OutputView.dtype)),
        )
        return memory.copy(job)
