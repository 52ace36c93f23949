"""`CutoutReader`: what an engine uses to read one cutout of each sample in a batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.cutout import Cutout
from dali_cosmo._errors import DataError
from dali_cosmo._read.planning.hyperslabs import HyperslabMaker, Hyperslabs, map_to_datasets
from dali_cosmo._read.planning.patches import PatchRule, strides_of
from dali_cosmo._read.planning.tasks import TaskSplitter
from dali_cosmo._read.reader import Destination, Fault, Reader, ReadTask
from dali_cosmo._sampling.plan import Draws
from dali_cosmo._storage.failures import explain_error

RowErrors = dict[int, DataError]  # by the row of the batch

_LARGER_THAN_CPU_CACHE = 2**21  # bytes
_HYPERSLABS_AT_ONCE = 2048


class RowViews(NamedTuple):
    """How many neighbouring rows of a batch hold the same sample, and what they share."""

    rows: int = 1
    share_cutout: bool = False  # then it is read once, and the engine makes all the rows of it

    @property
    def rows_per_read(self) -> int:
        return self.rows if self.share_cutout else 1


_ONE_VIEW = RowViews()


class CutoutReader:
    """Turns a batch's draws into read tasks, reads them, and words the errors by sample."""

    def __init__(
        self,
        cutout: Cutout,
        catalog: Catalog,
        reader: Reader,
        batch_size: int = 1,
        rule: PatchRule | None = None,
        views: RowViews = _ONE_VIEW,
    ) -> None:
        self.cutout = cutout
        self.rows_per_read = views.rows_per_read
        self._catalog = catalog
        self._reader = reader
        has_frame_steps = catalog.timeline.steps != (1,)
        self._hyperslab_maker = HyperslabMaker(cutout, has_frame_steps)
        rule = (rule or PatchRule())._replace(crops_per_sample=views.rows // self.rows_per_read)
        reads_per_batch = max(1, batch_size // self.rows_per_read)
        self._splitter = TaskSplitter(cutout, catalog, reader, reads_per_batch, rule)
        # A slab's cutout has a shape for each symmetry. Any other has just one.
        num_shapes = max(1, len(cutout.slab_cells))
        shapes = [cutout.sizes(cutout.axis_order, symmetry) for symmetry in range(num_shapes)]
        self._strides = np.stack([strides_of(cutout, shape) for shape in shapes])

    def make_tasks(self, draws: Draws) -> list[ReadTask]:
        """The tasks that together read one batch."""
        return self.make_tasks_for_batches([draws])[0]

    def make_tasks_for_batches(self, batches: Sequence[Draws]) -> list[list[ReadTask]]:
        """The tasks of several batches, which takes little longer than for one."""
        draws = self._rows_to_read(Draws.join(batches))
        corners = self._catalog.stored_corners_of(draws.index, draws.corner)
        hyperslabs = self._hyperslab_maker.hyperslabs(corners, draws.symmetry)
        batch_sizes = [len(batch.index) // self.rows_per_read for batch in batches]
        return self._splitter.tasks(hyperslabs, corners.group, batch_sizes, self.rows_per_read)

    def stored_hyperslabs(self, draws: Draws) -> Iterator[Hyperslabs]:
        """Yield the cells of stored arrays that any number of draws need, some at a time."""
        rows_at_once = max(1, _HYPERSLABS_AT_ONCE // len(self.cutout.hyperslabs_needed))
        for first in range(0, len(draws.index), rows_at_once):
            rows = slice(first, first + rows_at_once)
            corners = self._catalog.stored_corners_of(draws.index[rows], draws.corner[rows])
            hyperslabs = self._hyperslab_maker.hyperslabs(corners, draws.symmetry[rows])
            hyperslabs = map_to_datasets(hyperslabs, self.cutout, corners.group)
            hyperslabs["row"] += first
            yield self._reader.virtual_sources.map_to_sources(hyperslabs)

    def read(self, task: ReadTask, draws: Draws, destination: Destination) -> RowErrors:
        """Read one task. Returns the error of each row that failed."""
        return self.read_all([task], draws, destination)

    def read_all(
        self,
        tasks: Sequence[ReadTask],
        draws: Draws,
        destination: Destination,
        before_retry: Callable[[], None] | None = None,
    ) -> RowErrors:
        """Read several tasks on the calling thread, as `Reader.read` does."""
        errors: RowErrors = {}
        for fault in self._reader.read(tasks, self.cutout.convert_to, destination, before_retry):
            if fault.row not in errors:
                errors[fault.row] = self._error_of(fault, draws)
        return errors

    def copy(self, task: ReadTask, draws: Draws, out: Array) -> RowErrors:
        """Read one task into `out`, which has a cutout in each row."""
        patch_numbers = task.hyperslabs["patch"]
        patches = task.patches[patch_numbers[0] : patch_numbers[-1] + 1]
        rows = patches["row"]
        if len(self._strides) == 1:
            strides = self._strides[0]
            offsets = patches["corner"] @ strides
        else:
            strides = self._strides[draws.symmetry[rows]]
            offsets = (patches["corner"] * strides).sum(axis=1)
        patches["address"] = address_of(out) + rows * out.strides[0] + offsets
        patches["strides"] = strides
        destination = Destination(should_stream=out.nbytes >= _LARGER_THAN_CPU_CACHE)
        return self.read(task, draws, destination)

    def read_sample(self, draws: Draws) -> Array:
        """The cutout of a batch of one sample, read on the calling thread."""
        shape = self.cutout.sizes(self.cutout.axis_order, draws.symmetry[0])
        out = np.empty((1, *shape), self.cutout.dtype)
        for task in self.make_tasks(draws):
            errors = self.copy(task, draws, out)
            if errors:
                raise errors[0]
        return np.asarray(out[0])

    def _rows_to_read(self, draws: Draws) -> Draws:
        """The first of each run of rows that share a cutout."""
        if self.rows_per_read == 1:
            return draws
        return draws.take(slice(None, None, self.rows_per_read))

    def _error_of(self, fault: Fault, draws: Draws) -> DataError:
        """Name the sample; and the array too, if that is only a source of the sample's dataset."""
        sample = self._catalog.locate(
            draws.index[fault.row], (self.cutout.field_datasets, fault.dataset)
        )
        array = self._catalog.arrays[fault.array]
        place = str(sample)
        if (str(array.path), array.dataset) != (sample.file, sample.dataset):
            place += f", from {array.path}: {array.name}"
        return DataError(f"{place}: {explain_error(fault.error)}")
