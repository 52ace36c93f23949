"""Describes a slab: one rank's part of each sample, for a model that is split in space.

A rank is one process of a distributed job. *Delivered* means as in the batch, after the symmetry.

A slab is cut after the symmetry is applied, so the stored cells that it needs depend on the
symmetry. For part 0 of 2 on x, they are the cells marked #:

    symmetry        none        x mirrored   x and y swapped
    stored cells    # # . .     . . # #      # # # #
    (x across)      # # . .     . . # #      . . . .
"""

from collections.abc import Sequence
from typing import NamedTuple

from dali_cosmo._sampling.symmetry import Symmetry


class Slab(NamedTuple):
    """Part `number` of a sample that is cut into `parts` along one delivered axis."""

    axis: str
    number: int
    parts: int

    def cells(self, crop: int) -> range:
        """Return this part's share of `crop` cells, as `numpy.array_split` would divide them.

        Here `crop` is without the pad. `Field.in_slab` adds that to each part, as a halo.
        """
        size, longer_parts = divmod(crop, self.parts)
        start = self.number * size + min(self.number, longer_parts)
        if self.number < longer_parts:
            size += 1
        return range(start, start + size)


class SlabCells(NamedTuple):
    """The cells that a slab covers on one axis, counted from the start of the padded crop."""

    axis: str
    cells: range

    def before_symmetry(
        self, symmetry: Symmetry, axis_names: Sequence[str], crop: int
    ) -> "SlabCells":
        """Return the stored axis and cells that a symmetry moves to these delivered ones.

        Here `crop` is the axis's length with its pad, in the field's own cells.
        """
        axis_number = axis_names.index(self.axis)
        stored_axis = axis_names[symmetry.order[axis_number]]
        is_mirrored = symmetry.signs[axis_number] < 0
        if is_mirrored:
            return SlabCells(stored_axis, range(crop - self.cells.stop, crop - self.cells.start))
        return SlabCells(stored_axis, self.cells)
