"""How the components of a vector or tensor change under a symmetry."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from dali_cosmo._plan.symmetry import Symmetry


class Components(NamedTuple):
    """The channels that make up one vector or tensor."""

    channels: tuple[int, ...]  # numbered as delivered; a tensor's go row by row
    directions: str  # may include axes that are not delivered, which never turn
    rank: int
    is_pseudo: bool

    @property
    def diagonal(self) -> tuple[int, ...]:
        return self.channels[:: len(self.directions) + 1] if self.rank == 2 else ()

    def turned(self, symmetry: Symmetry, axes: str) -> Iterator[tuple[int, int, int]]:
        """Yield (channel, the channel it is taken from, sign). `symmetry` acts on `axes`."""
        moves = {axis: (axis, 1) for axis in self.directions}
        moves |= {a: (axes[source], sign) for a, source, sign in zip(axes, *symmetry, strict=True)}
        indices = itertools.product(self.directions, repeat=self.rank)
        channel_at = dict(zip(indices, self.channels, strict=True))
        handedness = symmetry.determinant if self.is_pseudo else 1
        for index, channel in channel_at.items():
            sources, signs = zip(*(moves[axis] for axis in index), strict=True)
            yield channel, channel_at[sources], handedness * math.prod(signs)
