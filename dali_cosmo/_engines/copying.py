"""The simplest writer."""

from dali_cosmo._arrays import ArraySpec
from dali_cosmo._engines.engine import Arrays
from dali_cosmo._read.cutouts import CutoutReader, RowErrors
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._sampling.plan import Draws


class CopyingWriter:
    """Reads cutouts straight into a batch's array, whose samples have the same bytes."""

    working_bytes = 0

    def __init__(self, array_spec: ArraySpec, cutouts: CutoutReader) -> None:
        self.array_specs, self.cutouts = [array_spec], cutouts

    def write(self, own: ReadTask, draws: Draws, arrays: Arrays) -> RowErrors:
        return self.cutouts.copy(own, draws, arrays[self.array_specs[0].name])
