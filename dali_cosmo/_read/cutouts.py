"""Reads one kind of cutout for a batch, and words the errors by sample."""

from collections.abc import Iterator, Sequence

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.cutout import Cutout
from dali_cosmo._errors import DataError, shown
from dali_cosmo._read.faults import Faults
from dali_cosmo._read.planning.hyperslabs import HyperslabMaker
from dali_cosmo._read.planning.patches import PatchRule, strides_of
from dali_cosmo._read.planning.tasks import ReadTask, TaskSplitter
from dali_cosmo._read.reader import Destination, Reader
from dali_cosmo._sampling.plan import Draws
from dali_cosmo._storage.failures import explained

RowErrors = dict[int, DataError]  # by the row of the batch

_LARGER_THAN_CACHE = 2**21


class CutoutReader:
    def __init__(
        self,
        cutout: Cutout,
        catalog: Catalog,
        reader: Reader,
        batch_size: int = 1,
        rule: PatchRule | None = None,
    ) -> None:
        self.cutout, self._catalog, self._reader = cutout, catalog, reader
        self._boxes = HyperslabMaker(cutout, catalog.timeline.steps != (1,))
        self._slicer = TaskSplitter(cutout, catalog, reader, batch_size, rule or PatchRule())
        shapes = (cutout.sizes(cutout.order, each) for each in range(len(cutout.bands) or 1))
        self._strides = np.stack([strides_of(cutout, shape) for shape in shapes])

    def tasks(self, draws: Draws) -> list[ReadTask]:
        return self.tasks_of_each([draws])[0]

    def tasks_of_each(self, batches: Sequence[Draws]) -> list[list[ReadTask]]:
        index, corner, symmetry = map(
            np.concatenate,
            zip(*((each.index, each.corner, each.symmetry) for each in batches), strict=True),
        )
        corners = self._catalog.corners_of(index, corner)
        hyperslabs = self._boxes.hyperslabs(corners, symmetry)
        return self._slicer.tasks(hyperslabs, corners.group, [len(each.index) for each in batches])

    def read(self, own: ReadTask, draws: Draws, to: Destination) -> RowErrors:
        """Read one slice, and give the error of each row that failed."""
        shared, dtype = own.last_check, self.cutout.read_as
        attempt = self._reader.read(own.hyperslabs, own.patches, dtype, to, checks=shared is None)
        errors = dict(self._errors(own, draws, attempt.faults)) if attempt.faults else {}
        if shared and shared[0].fails_after(attempt.files):
            for each in shared[1]:  # now each checks for itself, and retries or says what is wrong
                errors |= self.read(each, draws, to)
        return errors

    def copy(self, own: ReadTask, draws: Draws, out: Array) -> RowErrors:
        """Read one slice into `out`, which has a cutout in each row."""
        numbers = own.hyperslabs["patch"]
        patches = own.patches[numbers[0] : numbers[-1] + 1]
        rows, corners, strides = patches["row"], patches["corner"], self._strides
        if len(strides) > 1:
            strides = strides[draws.symmetry[rows]]
        inside = corners @ strides[0] if len(strides) == 1 else (corners * strides).sum(1)
        starts = rows * out.strides[0] + inside
        patches["address"], patches["strides"] = address_of(out) + starts, strides
        return self.read(own, draws, Destination(out.nbytes >= _LARGER_THAN_CACHE))

    def one(self, draws: Draws) -> Array:
        """The cutout of a batch of one sample, read on the calling thread."""
        shape = self.cutout.sizes(self.cutout.order, draws.symmetry[0])
        out = np.empty((1, *shape), self.cutout.dtype)
        for own in self.tasks(draws):
            for error in self.copy(own, draws, out).values():
                raise error
        return np.asarray(out[0])

    def _errors(
        self, own: ReadTask, draws: Draws, faults: Faults
    ) -> Iterator[tuple[int, DataError]]:
        arrays = self._catalog.arrays
        for number in sorted(faults, reverse=True):  # backwards, so a row's first error wins
            row, dataset, holder = (
                int(own.hyperslabs[key][number]) for key in ("row", "dataset", "holder")
            )
            found = self._catalog.locate(draws.index[row], (self.cutout.stored, dataset))
            where = str(found)
            if (shown(arrays[holder].path), arrays[holder].dataset) != (found.file, found.dataset):
                where += ", from {}: {}".format(*arrays[holder].key)
            yield row, DataError(f"{where}: {explained(faults[number])}")
