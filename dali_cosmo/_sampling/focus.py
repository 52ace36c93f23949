"""Places a share of the crops so that each holds a *target*: a cell above the spec's number."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._sampling import streams
from dali_cosmo._sampling.grids import Span


class Targets(Protocol):
    def pick(self, index: Array, chances: Array) -> tuple[Array, Array]:
        """Whether each sample has a target, and the cell of one, picked by its random number."""


class Focus(NamedTuple):
    chance: float
    targets: Targets

    def moved(
        self,
        corner: Array,
        index: Array,
        spans: Sequence[Span],
        positions: Array,
        when: tuple[int, int],
    ) -> Array:
        """The corners, with some moved to any of the crops that hold a target."""
        chances = streams.below(streams.key("target", *when), positions, 2**62)
        has_one, cells = self.targets.pick(index, chances)
        aimed = np.empty_like(corner)
        for axis, (span, cell) in enumerate(zip(spans, cells.T, strict=True)):
            first, last = cell - span.crop + 1, cell
            if not span.is_periodic:
                first, last = first.clip(min=0), np.minimum(last, span.corners - 1)
            key = streams.key("corner in focus", axis, *when)
            aimed[:, axis] = (first + streams.below(key, positions, last - first + 1)) % span.extent
        is_moved = has_one & streams.with_chance(
            streams.key("focus", *when), positions, self.chance
        )
        return np.where(is_moved[:, None], aimed, corner)
