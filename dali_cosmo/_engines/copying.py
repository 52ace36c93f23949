"""The writer for arrays that need no transforming on the host."""

from dali_cosmo._arrays import ArraySpec
from dali_cosmo._engines.engine import Arrays
from dali_cosmo._read.cutouts import CutoutReader, RowErrors
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._sampling.plan import Draws


class CopyingWriter:
    """Reads cutouts straight into one of a batch's arrays, a cutout to each row.

    The "fused" engine uses it for a field that is delivered just as it is read, and the "dali"
    engine for the plain copies that its operators take. A row must have the cutout's bytes in the
    same order, but its shape may differ in axes of length 1.
    """

    working_bytes = 0  # it needs no temporary array

    def __init__(self, array_spec: ArraySpec, cutout_reader: CutoutReader) -> None:
        self.array_specs = [array_spec]
        self.cutout_reader = cutout_reader

    def write(self, task: ReadTask, draws: Draws, arrays: Arrays) -> RowErrors:
        output = arrays[self.array_specs[0].name]
        return self.cutout_reader.copy(task, draws, output)
