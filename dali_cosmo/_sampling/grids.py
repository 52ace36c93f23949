"""Where crops can lie in each sample. A sample's *tiles* are evaluation's side-by-side crops."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, integers


class Span(NamedTuple):
    """Where a crop can lie on one axis."""

    extent: Any  # a number; or an array of them, and then so is all that follows from it
    crop: int
    is_periodic: bool
    is_covered: bool = False  # whether the tiles cover every cell; the last is moved back to fit

    @property
    def corners(self) -> Any:
        return self.extent if self.is_periodic else self.extent - self.crop + 1

    @property
    def tiles(self) -> Any:
        return -(-self.extent // self.crop) if self.is_covered else self.extent // self.crop

    def corners_of(self, tiles: Array) -> Array:
        margin = 0 if self.is_covered else self.extent % self.crop // 2
        return np.asarray(np.minimum(tiles * self.crop + margin, self.extent - self.crop))


@dataclasses.dataclass(frozen=True, eq=False)
class Grids:
    """The samples, in runs that each have one grid."""

    counts: Array  # the samples in each run
    spans: tuple[Span, ...]  # an extent that differs between the runs is an array

    @classmethod
    def alike(cls, samples: int, spans: Sequence[Span]) -> "Grids":
        return cls(integers([samples]), tuple(spans))

    @functools.cached_property
    def num_samples(self) -> int:
        return int(self.counts.sum())

    @functools.cached_property
    def num_tiles(self) -> int:
        return int(self.counts @ self._tiles)

    @property
    def can_move(self) -> bool:
        """Whether a crop has more than one place in some sample."""
        return any(np.any(span.corners > 1) for span in self.spans)

    def tiles_by_sample(self) -> Array | None:
        """None if all have as many."""
        return self._tiles.repeat(self.counts) if np.ptp(self._tiles) else None

    def spans_of(self, index: Array) -> Sequence[Span]:
        """With the extents of these samples."""
        if len(self.counts) == 1:
            return self.spans
        run = self._firsts[0].searchsorted(index, "right") - 1
        return [s._replace(extent=s.extent[run]) if np.ndim(s.extent) else s for s in self.spans]

    def tiles_at(self, numbers: Array) -> tuple[Array, Array]:
        """The sample and the corner of each of these tiles, which are numbered right through."""
        first_samples, first_tiles = self._firsts
        run = first_tiles.searchsorted(numbers, "right") - 1
        index, tile = np.divmod(numbers - first_tiles[run], self._tiles[run])
        index += first_samples[run]
        corner = np.empty((len(index), len(self.spans)), np.int64)
        for axis, span in reversed(list(enumerate(self.spans_of(index)))):
            tile, place = np.divmod(tile, span.tiles)
            corner[:, axis] = span.corners_of(place)
        return index, corner

    @functools.cached_property
    def _tiles(self) -> Array:
        return np.broadcast_to(math.prod(span.tiles for span in self.spans), self.counts.shape)

    @functools.cached_property
    def _firsts(self) -> Array:
        """Each run's first sample, and its first tile."""
        sizes = np.stack([self.counts, self.counts * self._tiles])
        return np.asarray(sizes.cumsum(1) - sizes)
