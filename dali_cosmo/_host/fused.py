"""Runs the fused kernel for fields that share one read of the same cells."""

import collections
import contextlib
from collections.abc import Container, Sequence

import numpy as np

from dali_cosmo._arrays import Array, Slot, address_of, aligned_bytes, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.overflow import overflow_in, safe_range
from dali_cosmo._catalog.overlap import union
from dali_cosmo._errors import DataError
from dali_cosmo._host import recipes
from dali_cosmo._host.kernel import read_and_transform
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.kernel import Work
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.slices import Slice
from dali_cosmo._read.windows import Arrays, Errors, Windows


class FusedFields(Windows):
    """Writes finished samples, except that fields in `for_dali` are left as windows for DALI."""

    def __init__(
        self,
        fields: Sequence[Field],
        catalog: Catalog,
        reader: Reader,
        batch_size: int,
        for_dali: Container[str] = (),
    ) -> None:
        window, members = union([recipes.as_copied(f) if f.name in for_dali else f for f in fields])
        super().__init__(window, catalog, reader, batch_size, members)
        self.slots = [Slot(field.name, field.shape, field.dtype) for field in members]
        self._recipes = [
            recipes.to_copy(member, window, safe_range(field))
            if field.name in for_dali
            else recipes.to_finish(member, window)
            for member, field in zip(members, fields, strict=True)
        ]
        # For DALI, more than the crop may be read.
        self._delivered = [catalog.fields[f.name] if f.name in for_dali else f for f in fields]
        self._records = np.stack([each.records for each in self._recipes])
        self._buffers: collections.deque[Array] = collections.deque()

    def _run_kernel(self, work: Work, part: Slice, draws: Draws, arrays: Arrays) -> Errors:
        buffer = np.empty(0, np.uint8)
        with contextlib.suppress(IndexError):
            buffer = self._buffers.pop()
        if len(buffer) < part.largest_bundle:
            buffer = aligned_bytes(part.largest_bundle)
        outs = (arrays[slot.name] for slot in self.slots)
        places = integers([(address_of(out), out.strides[0]) for out in outs])
        suspects = np.zeros((len(self.slots), len(draws.index)), bool)
        arguments = self._records, draws.symmetry, places, address_of(buffer), suspects
        found = np.argwhere(suspects).tolist() if read_and_transform(work, *arguments) else ()
        self._buffers.append(buffer)
        errors = ((row, self._overflow(self._delivered[at], draws, row)) for at, row in found)
        return {row: error for row, error in errors if error}

    def _overflow(self, field: Field, draws: Draws, row: int) -> DataError | None:
        one = Draws.one(draws.index[row], draws.corner[row])
        try:
            window = Windows(field, self._catalog, self._reader, 1).one(one)[field.name]
        except DataError as error:
            return error
        cause = overflow_in(window, field, field.geometry.symmetries[draws.symmetry[row]])
        where = self._catalog.locate(draws.index[row], self._catalog.main_dataset_of([field]))
        return DataError(f"{where}: {cause}") if cause else None
