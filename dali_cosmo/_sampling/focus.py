"""Aims a share of training's crops, so that each holds a cell above the spec's `focus.above`.

Such a cell is a *target*. `_read/focus/` finds the targets.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._sampling import randomness
from dali_cosmo._sampling.grids import Span

_PICK_BOUND = 2**62  # of the random numbers that pick among a sample's targets


class Targets(Protocol):
    """The targets of a split's samples."""

    def pick(self, index: Array, random_numbers: Array, /) -> tuple[Array, Array]:
        """Pick a target in each of these samples, by that sample's random number.

        Returns whether each sample has any, and the picked cells, with a column for each axis.
        """


class Focus(NamedTuple):
    """The chance that a crop is aimed, and the targets that it can be aimed at."""

    chance: float
    targets: Targets

    def aim_crops(
        self,
        corner: Array,
        index: Array,
        spans: Sequence[Span],
        positions: Array,
        seed: int,
        epoch: int,
    ) -> Array:
        """Replace some of a batch's corners by those of crops that hold a target.

        Every crop that holds the picked target is as likely. A sample without targets keeps its
        corner.
        """
        random_numbers = randomness.integers_below(
            randomness.make_key("target", seed, epoch), positions, _PICK_BOUND
        )
        has_target, target_cells = self.targets.pick(index, random_numbers)

        aimed_corner = np.empty_like(corner)
        for axis, span in enumerate(spans):
            last_corner = target_cells[:, axis]
            first_corner = last_corner - span.crop + 1
            if not span.is_periodic:
                first_corner = first_corner.clip(min=0)
                last_corner = np.minimum(last_corner, span.num_corners - 1)
            key = randomness.make_key("corner in focus", axis, seed, epoch)
            offset = randomness.integers_below(key, positions, last_corner - first_corner + 1)
            aimed_corner[:, axis] = (first_corner + offset) % span.extent

        is_chosen = randomness.with_chance(
            randomness.make_key("focus", seed, epoch), positions, self.chance
        )
        is_aimed = has_target & is_chosen
        return np.where(is_aimed[:, None], aimed_corner, corner)
