"""One part of each sample, for a model that is split in space.

A slab is cut after the symmetry, so its stored cells differ between samples. Part 0 of 2 on x:

    symmetry        none        x mirrored   x and y swapped
    stored cells    # # . .     . . # #      # # # #
    (x across)      # # . .     . . # #      . . . .
"""

from collections.abc import Sequence
from typing import NamedTuple

from dali_cosmo._sampling.symmetry import Symmetry


class Slab(NamedTuple):
    axis: str
    number: int
    parts: int

    def cells(self, crop: int) -> range:
        """As `numpy.array_split` shares them out."""
        size, longer = divmod(crop, self.parts)
        start = self.number * size + min(self.number, longer)
        return range(start, start + size + (self.number < longer))


class Band(NamedTuple):
    """Some cells of a crop on one axis, counted from the first cell of its pad."""

    axis: str
    cells: range

    def before(self, symmetry: Symmetry, names: Sequence[str], crop: int) -> "Band":
        """The stored cells that a symmetry turns into these."""
        at, cells = names.index(self.axis), self.cells
        is_mirrored = symmetry.signs[at] < 0
        stored = range(crop - cells.stop, crop - cells.start) if is_mirrored else cells
        return Band(names[symmetry.order[at]], stored)
