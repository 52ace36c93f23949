"""The simplest writer."""

from dali_cosmo._arrays import Slot
from dali_cosmo._engines.engine import Arrays
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.cutouts import CutoutReader, Errors
from dali_cosmo._read.slices import Slice


class CopyingWriter:
    """Reads cutouts straight into a batch's array, whose samples have the same bytes."""

    working_bytes = 0

    def __init__(self, slot: Slot, cutouts: CutoutReader) -> None:
        self.slots, self.cutouts = [slot], cutouts

    def write(self, own: Slice, draws: Draws, arrays: Arrays) -> Errors:
        return self.cutouts.copy(own, draws, arrays[self.slots[0].name])
