"""Works out how the components of a vector or tensor change when a symmetry is applied.

Mirroring x flips the sign of a vector's x component. Swapping x and y swaps those two components.
A tensor does the same on each of its indices.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dali_cosmo._sampling.symmetry import Symmetry


class Components(NamedTuple):
    """The channels of a field that make up one vector, tensor, spin-2 pair or pseudoscalar."""

    channels: tuple[int, ...]  # among the field's delivered channels; a tensor's go row by row
    # The axes that it has components along. The sample may lack one, as a 2D slice of a 3D velocity
    # lacks z. No symmetry mirrors or swaps that axis.
    directions: str
    rank: int  # the number of indices: 0 for a scalar, 1 for a vector, 2 for a tensor
    is_pseudo: bool  # whether a reflection flips its sign once more, as for a magnetic field

    @property
    def is_spin2(self) -> bool:
        """Whether it is two channels (a, b), like shear, that stand for [[a, b], [b, -a]]."""
        return self.rank == 2 and len(self.channels) == 2

    @property
    def diagonal(self) -> tuple[int, ...]:
        """The channels whose sum is a tensor's trace. Empty for anything else."""
        if self.rank != 2 or self.is_spin2:
            return ()
        return self.channels[:: len(self.directions) + 1]

    def sources_under(
        self, symmetry: Symmetry, axes: str, coordinate_signs: Mapping[str, int]
    ) -> Iterator[tuple[int, int, int]]:
        """Yield (channel, the channel whose values it takes, their sign) for each channel.

        `axes` names the axes that the symmetry acts on. A component is positive in the direction
        in which its coordinate rises. `coordinate_signs` is -1 for an axis that is stored the
        other way round, such as latitudes from north to south.
        """
        source_axis = {axis: axis for axis in self.directions}
        axis_sign = dict.fromkeys(self.directions, 1)
        # Delivered axis `a` is stored axis `order[a]`, mirrored where `signs[a]` is -1.
        for axis, source_number, sign in zip(axes, symmetry.order, symmetry.signs, strict=True):
            source = axes[source_number]
            source_axis[axis] = source
            # The last two factors cancel, unless a rising axis is swapped with a falling one.
            axis_sign[axis] = sign * coordinate_signs.get(axis, 1) * coordinate_signs.get(source, 1)

        elements = self._elements()
        # A spin-2 pair has four elements, of which only the first two are channels.
        for index, channel in zip(elements, self.channels, strict=False):
            source_index = tuple(source_axis[axis] for axis in index)
            source_channel, sign = elements[source_index]
            for axis in index:
                sign *= axis_sign[axis]
            if self.is_pseudo:
                sign *= symmetry.determinant
            yield channel, source_channel, sign

    def _elements(self) -> dict[tuple[str, ...], tuple[int, int]]:
        """Map each index, such as ("x", "y"), to the channel that holds it and its sign there."""
        signed_channels = [(channel, 1) for channel in self.channels]
        if self.is_spin2:
            plus, cross = self.channels
            signed_channels += [(cross, 1), (plus, -1)]  # the second row, [b, -a]
        indices = itertools.product(self.directions, repeat=self.rank)
        return dict(zip(indices, signed_channels, strict=True))
