"""Says where crops can lie in each sample, and numbers the tiles.

A sample's *tiles* are the side-by-side crops that evaluation takes from it.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, int64_array


def divide_rounding_up(dividend: Any, divisor: int) -> Any:
    """Divide an integer, or an array of them, and round towards plus infinity."""
    return -(-dividend // divisor)


class Span(NamedTuple):
    """Where a crop can lie on one spatial axis.

    If `extent` is an array, for samples of unequal size, then `corners` and `tiles` are arrays too.
    """

    extent: Any  # the number of cells on the axis
    crop: int  # the number of cells in a crop
    is_periodic: bool  # whether a crop may begin at any cell, and wrap around
    is_covered: bool = False  # whether the tiles cover every cell; the last is moved back to fit

    @property
    def num_corners(self) -> Any:
        """The number of cells at which a crop can begin."""
        if self.is_periodic:
            return self.extent
        return self.extent - self.crop + 1

    @property
    def num_tiles(self) -> Any:
        """The number of tiles along the axis."""
        if self.is_covered:
            return divide_rounding_up(self.extent, self.crop)
        return self.extent // self.crop

    def corners_of_tiles(self, tiles: Array) -> Array:
        """Give the first cell of each of these tiles. Tiles that leave cells out are centred."""
        corners = tiles * self.crop
        if not self.is_covered:
            cells_left_out = self.extent % self.crop
            corners = corners + cells_left_out // 2
        return np.asarray(np.minimum(corners, self.extent - self.crop))


@dataclasses.dataclass(frozen=True, eq=False)
class Grids:
    """The sizes of all samples, kept as *runs* of consecutive samples that have one size."""

    samples_per_run: Array
    spans: tuple[Span, ...]  # one for each axis; an extent that differs between runs is an array

    @classmethod
    def alike(cls, num_samples: int, spans: Sequence[Span]) -> "Grids":
        """Make the grids of samples that all have the same size."""
        return cls(int64_array([num_samples]), tuple(spans))

    @functools.cached_property
    def num_samples(self) -> int:
        return int(self.samples_per_run.sum())

    @functools.cached_property
    def num_tiles(self) -> int:
        return int(self.samples_per_run @ self._tiles_per_sample)

    @property
    def can_move(self) -> bool:
        """Whether a crop has more than one place in some sample."""
        return any(np.any(span.num_corners > 1) for span in self.spans)

    def tiles_by_sample(self) -> Array | None:
        """Give each sample's number of tiles, or None if all samples have equally many."""
        if np.ptp(self._tiles_per_sample) == 0:
            return None
        return self._tiles_per_sample.repeat(self.samples_per_run)

    def spans_of(self, index: Array) -> Sequence[Span]:
        """Give the spans of these samples. Extents that differ have an entry for each sample."""
        if len(self.samples_per_run) == 1:
            return self.spans
        run = self._first_samples.searchsorted(index, "right") - 1
        spans = []
        for span in self.spans:
            if np.ndim(span.extent):
                span = span._replace(extent=span.extent[run])
            spans.append(span)
        return spans

    def tiles_at(self, tile_numbers: Array) -> tuple[Array, Array]:
        """Give the sample and the corner of each of these tiles.

        Tiles are numbered through one sample after another, and in C order within a sample.
        """
        run = self._first_tiles.searchsorted(tile_numbers, "right") - 1
        tile_in_run = tile_numbers - self._first_tiles[run]
        sample_in_run, tile_in_sample = np.divmod(tile_in_run, self._tiles_per_sample[run])
        index = self._first_samples[run] + sample_in_run

        spans = self.spans_of(index)
        corner = np.empty((len(index), len(spans)), np.int64)
        for axis in reversed(range(len(spans))):
            tile_in_sample, tile_on_axis = np.divmod(tile_in_sample, spans[axis].num_tiles)
            corner[:, axis] = spans[axis].corners_of_tiles(tile_on_axis)
        return index, corner

    @functools.cached_property
    def _tiles_per_sample(self) -> Array:
        """For each run, the number of tiles in one of its samples."""
        tiles = math.prod(span.num_tiles for span in self.spans)
        return np.broadcast_to(tiles, self.samples_per_run.shape)

    @functools.cached_property
    def _first_samples(self) -> Array:
        """For each run, the number of its first sample."""
        return np.asarray(self.samples_per_run.cumsum() - self.samples_per_run)

    @functools.cached_property
    def _first_tiles(self) -> Array:
        """For each run, the number of its first tile."""
        tiles_per_run = self.samples_per_run * self._tiles_per_sample
        return np.asarray(tiles_per_run.cumsum() - tiles_per_run)
