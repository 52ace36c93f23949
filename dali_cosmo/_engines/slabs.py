"""Cuts a slab (one rank's part of each sample) out of a field that had to be written whole.

Usually only the slab's cells are read. But `divide_by_mean` needs the mean of the whole crop.
"""

import numpy as np

from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.engine import Arrays, Writer
from dali_cosmo._read.cutouts import RowErrors
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._sampling.plan import Draws


def cut_slab_if_needed(writer: Writer, field: Field) -> Writer:
    """Wrap a writer if it writes the whole crop of a field that delivers only a slab.

    `writer` writes `field.before_slab_cut()`. A field that needs cutting never shares its cutout,
    so the writer then writes no other field.
    """
    if field.before_slab_cut() is field:
        return writer
    return _SlabWriter(writer, field)


class _SlabWriter:
    """Has another writer write whole crops to a temporary array, and copies the slab from there."""

    def __init__(self, crop_writer: Writer, field: Field) -> None:
        assert field.slab_cells
        self._crop_writer = crop_writer
        slab = [slice(None)] * len(field.layout)
        cells = field.slab_cells.cells
        slab[field.layout.index(field.slab_cells.axis)] = slice(cells.start, cells.stop)
        self._slab = tuple(slab)

        self.cutout_reader = crop_writer.cutout_reader
        self.array_specs = [field.array_spec]
        # For one thread. It counts one crop, though a task may write several.
        self.working_bytes = crop_writer.working_bytes + crop_writer.array_specs[0].nbytes

    def write(self, task: ReadTask, draws: Draws, arrays: Arrays) -> RowErrors:
        """Write the slabs of the task's samples. No task splits a sample that needs a mean."""
        [crop_spec] = self._crop_writer.array_specs
        # It has a row for each sample of the batch, but those of other tasks take no memory,
        # since their pages are never touched.
        crops = np.empty((len(draws.index), *crop_spec.shape), crop_spec.dtype)
        # Tasks with a `SharedCheck` check together that their files have not changed, and the last
        # to end retries the failed rows of all. Those of other tasks would then land in this
        # `crops`, and never reach the batch.
        unshared_task = task._replace(shared_check=None)
        errors = self._crop_writer.write(unshared_task, draws, {crop_spec.name: crops})
        for row in set(task.hyperslabs["row"].tolist()):
            arrays[crop_spec.name][row] = crops[row][self._slab]
        return errors
