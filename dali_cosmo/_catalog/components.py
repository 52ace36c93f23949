"""How the components of a vector or tensor change under a symmetry."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dali_cosmo._plan.symmetry import Symmetry


class Components(NamedTuple):
    """The channels that make up one vector, tensor or pseudoscalar."""

    channels: tuple[int, ...]  # numbered as delivered; a tensor's go row by row
    directions: str  # may include axes that are not delivered, which never turn
    rank: int
    is_pseudo: bool

    @property
    def diagonal(self) -> tuple[int, ...]:
        return self.channels[:: len(self.directions) + 1] if self.rank == 2 else ()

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
        indices = itertools.product(self.directions, repeat=self.rank)
        channel_at = dict(zip(indices, self.channels, strict=True))
        handedness = symmetry.determinant if self.is_pseudo else 1
        for index, channel in channel_at.items():
            stored_index, signs = tuple(moves[a][0] for a in index), [moves[a][1] for a in index]
            yield channel, channel_at[stored_index], handedness * math.prod(signs)
