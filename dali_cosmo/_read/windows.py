"""Reads one field's windows (its crops, as they are stored) for a batch."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dali_cosmo._arrays import Array, Slot, address_of
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._errors import DataError
from dali_cosmo._formats.files import explained
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.boxes import boxes
from dali_cosmo._read.faults import Faults
from dali_cosmo._read.kernel import Work, read_slice
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.slices import Slice, Slicer

_LARGER_THAN_CACHE = 2**21

Arrays = Mapping[str, Array]
Errors = dict[int, DataError]  # by the row of the batch


class Windows:
    def __init__(
        self,
        field: Field,
        catalog: Catalog,
        reader: Reader,
        batch_size: int,
        turned: Sequence[Field] = (),
    ) -> None:
        self.field, self._catalog, self._reader = field, catalog, reader
        self._slicer = Slicer(field, catalog, reader, batch_size, turned)
        self.slots = [Slot(field.name, field.window_shape, field.window_dtype)]  # the outputs

    def slices(self, draws: Draws) -> list[Slice]:
        groups = self._catalog.group[self._catalog.windows_of(draws.index)[0]]
        return self._slicer.slices(boxes(self.field, self._catalog, draws), groups)

    def write(self, part: Slice, draws: Draws, out: Arrays) -> Errors:
        """Write one slice's share of `out`, and give the error of each row that failed."""
        reader, shared, dtype = self._reader, part.last_check, self.field.window_dtype
        for attempt in reader.attempts(part.reads, part.tiles, dtype, True, shared is None):
            errors = self._run_kernel(attempt.work, part, draws, out)
        if attempt.faults:
            errors.update(self._errors(part, draws, attempt.faults))
        if shared and shared[0].fails_after(attempt.files):
            for each in shared[1]:  # now each checks for itself, and retries or says what is wrong
                errors |= self.write(each, draws, out)
        return errors

    def compile(self, draws: Draws) -> None:
        """Compile the kernels now, by running them on an empty table."""
        part = self.slices(draws)[0]
        self.write(
            part._replace(reads=part.reads[:0], last_check=None), draws, self._new_arrays(rows=0)
        )
        if self._slicer.needs_python or self._reader.ram or self._reader.files_per_slice:
            self._reader.read(part.reads[:0], part.tiles, self.field.window_dtype)

    def one(self, draws: Draws) -> dict[str, Array]:
        """Read a batch of one sample on the calling thread, and give it without the batch axis."""
        out = self._new_arrays(rows=1)
        for part in self.slices(draws):
            for error in self.write(part, draws, out).values():
                raise error
        return {name: array[0] for name, array in out.items()}

    def _new_arrays(self, rows: int) -> dict[str, Array]:
        return {slot.name: np.empty((rows, *slot.shape), slot.dtype) for slot in self.slots}

    def _run_kernel(self, work: Work, part: Slice, draws: Draws, arrays: Arrays) -> Errors:
        out = arrays[self.field.name]
        tiles, own, strides = work.tiles, work.reads["tile"], self._slicer.window_strides
        starts = tiles["row"][own] * out.strides[0] + tiles["corner"][own] @ strides
        tiles["address"][own], tiles["strides"][own] = address_of(out) + starts, strides
        read_slice(work, out.nbytes >= _LARGER_THAN_CACHE)
        return {}

    def _errors(self, part: Slice, draws: Draws, faults: Faults) -> Iterator[tuple[int, DataError]]:
        for number in sorted(faults, reverse=True):  # backwards, so a row's first error wins
            row, dataset, array, holder = (
                int(part.reads[key][number]) for key in ("row", "dataset", "array", "holder")
            )
            where = str(self._catalog.locate(draws.index[row], (self.field, dataset)))
            if self._catalog.arrays[holder].key != self._catalog.arrays[array].key:
                where += ", from {}: {}".format(*self._catalog.arrays[holder].key)
            yield row, DataError(f"{where}: {explained(faults[number])}")
