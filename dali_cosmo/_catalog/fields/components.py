"""How the components of a vector or tensor change under a symmetry."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dali_cosmo._sampling.symmetry import Symmetry


class Components(NamedTuple):
    """The channels that make up one vector, tensor, spin-2 pair or pseudoscalar."""

    channels: tuple[int, ...]  # numbered as delivered; a tensor's go row by row
    directions: str  # may include axes that are not delivered, which never turn
    rank: int
    is_pseudo: bool

    @property
    def is_spin2(self) -> bool:
        """Whether its two channels (a, b) stand for the tensor [[a, b], [b, -a]]."""
        return self.rank == 2 and len(self.channels) == 2

    @property
    def diagonal(self) -> tuple[int, ...]:
        """The channels that hold a tensor's trace."""
        has_trace = self.rank == 2 and not self.is_spin2
        return self.channels[:: len(self.directions) + 1] if has_trace else ()

    def turned(
        self, symmetry: Symmetry, axes: str, senses: Mapping[str, int]
    ) -> Iterator[tuple[int, int, int]]:
        """Yield (channel, the channel it is taken from, sign). `symmetry` acts on `axes`.

        A component is positive where its coordinate rises, which `senses` may say is backwards.
        """
        moves = {axis: (axis, 1) for axis in self.directions}
        for axis, stored_axis, sign in zip(axes, *symmetry, strict=True):
            moves[axis] = (
                axes[stored_axis],
                sign * senses.get(axis, 1) * senses.get(axes[stored_axis], 1),
            )
        entries = self._entries()
        handedness = symmetry.determinant if self.is_pseudo else 1
        for index, channel in zip(entries, self.channels, strict=False):
            taken, sign = entries[tuple(moves[axis][0] for axis in index)]
            yield channel, taken, sign * handedness * math.prod(moves[axis][1] for axis in index)

    def _entries(self) -> dict[tuple[str, ...], tuple[int, int]]:
        """For each index, such as ("x", "y"): the channel that holds it, and with which sign."""
        held = [(channel, 1) for channel in self.channels]
        if self.is_spin2:
            plus, cross = self.channels
            held += [(cross, 1), (plus, -1)]
        indices = itertools.product(self.directions, repeat=self.rank)
        return dict(zip(indices, held, strict=True))
