"""From a position in an epoch to this shard's samples, crops, symmetries and dropout.

Positions count an epoch's samples over all shards. With two shards of batch size 2:

    position   0  1 | 2  3 || 4  5 | 6  7 || 8
    shard      0  0 | 1  1 || 0  0 | 1  1 || 0  (1: padding)    <- in evaluation only
    step       0           || 1           || 2
"""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._errors import SpecError
from dali_cosmo._plan import streams

Shuffle = Literal["global", "shard", False]


class Cursor(NamedTuple):
    epoch: int
    position: int


class Span(NamedTuple):
    """Where a crop can lie on one axis. Its *tiles* are the side-by-side crops of evaluation."""

    extent: int
    crop: int
    is_periodic: bool
    is_covered: bool = False  # whether the tiles cover every cell; the last is moved back to fit

    @property
    def corners(self) -> int:
        return self.extent if self.is_periodic else self.extent - self.crop + 1

    @property
    def tiles(self) -> int:
        return -(-self.extent // self.crop) if self.is_covered else self.extent // self.crop

    def corners_of(self, tiles: Array) -> Array:
        margin = 0 if self.is_covered else self.extent % self.crop // 2
        return np.asarray(np.minimum(tiles * self.crop + margin, self.extent - self.crop))


@dataclasses.dataclass(frozen=True)
class Draws:
    """What was chosen for one shard's batch, with a row for each sample."""

    index: Array
    corner: Array  # in cells of the region, a column per axis
    symmetry: Array  # an index in `Geometry.symmetries`
    dropped: dict[str, Array]
    valid: Array

    @classmethod
    def one(cls, index: int, corner: Sequence[int], symmetry: int = 0) -> "Draws":
        return cls(
            integers([index]), integers([corner]), integers([symmetry]), {}, np.ones(1, bool)
        )


@dataclasses.dataclass(frozen=True)
class Plan(ABC):
    num_samples: int
    spans: tuple[Span, ...]
    epoch_size: int | None
    batch_size: int
    shard_id: int
    num_shards: int

    @functools.cached_property
    def global_batch(self) -> int:
        return self.batch_size * self.num_shards

    @functools.cached_property
    def tiles(self) -> int:
        return math.prod(span.tiles for span in self.spans)

    @functools.cached_property
    def size(self) -> int:
        return self.epoch_size or self.num_samples * self.tiles

    def idle_shards(self, position: int) -> int:
        """How many shards get no row in the last step of a pass from this position."""
        return 0

    @abstractmethod
    def steps_from(self, position: int) -> int:
        """How many batches an epoch has from this position on."""

    @abstractmethod
    def draw(self, cursor: Cursor) -> Draws: ...

    def after(self, cursor: Cursor, steps: int = 1) -> Cursor:
        left = self.steps_from(cursor.position)
        if steps < left or steps == 0:
            return Cursor(cursor.epoch, cursor.position + steps * self.global_batch)
        epochs, steps = divmod(steps - left, self.steps_from(0) or 1)
        return Cursor(cursor.epoch + 1 + epochs, steps * self.global_batch)

    def cursors(self, start: Cursor, epochs: int | None = None) -> Iterator[Cursor]:
        """The cursor of each batch from `start` on, for `epochs` epochs or for ever."""
        cursor = start if self.steps_from(start.position) else Cursor(start.epoch + 1, 0)
        while self.steps_from(0) and (epochs is None or cursor.epoch < start.epoch + epochs):
            yield cursor
            cursor = self.after(cursor)

    def _own_positions(self, cursor: Cursor, count: int) -> Array:
        return np.arange(count) + (cursor.position + self.shard_id * count)

    def _random_corners(self, positions: Array, *purpose: int | str) -> Array:
        corners = np.zeros((len(positions), len(self.spans)), np.int64)
        for axis, span in enumerate(self.spans):
            if span.corners > 1:
                key = streams.key("corner", axis, *purpose)
                corners[:, axis] = streams.below(key, positions, span.corners)
        return corners


@dataclasses.dataclass(frozen=True)
class TrainingPlan(Plan):
    seed: int
    num_symmetries: int
    dropout: dict[str, float]
    shuffle: Shuffle
    runs: Array  # the number of samples in each file, which `shuffle="shard"` keeps together

    def __post_init__(self) -> None:
        if self.size < self.global_batch:
            raise SpecError(
                f"batch_size: a training epoch has {self.size} samples, fewer than one global "
                f"batch of {self.global_batch} ({self.batch_size} on each of {self.num_shards} "
                "shards). Lower `batch_size`, or raise `epoch_size`."
            )
        if self.shuffle == "shard" and self.num_samples < self.num_shards:
            raise SpecError(
                f"shuffle: 'shard' cannot share {self.num_samples} samples among {self.num_shards} "
                "shards. Use 'global'."
            )

    def steps_from(self, position: int) -> int:
        return max(0, self.size - position) // self.global_batch

    def draw(self, cursor: Cursor) -> Draws:
        positions = self._own_positions(cursor, self.batch_size)
        if self.shuffle == "shard":  # shards take positions in turn, so batch_size changes no draw
            positions = np.arange(0, self.global_batch, self.num_shards)
            positions += cursor.position + self.shard_id
        when = self.seed, cursor.epoch
        return Draws(
            index=self._samples(cursor, positions),
            corner=self._random_corners(positions, *when),
            symmetry=streams.below(streams.key("symmetry", *when), positions, self.num_symmetries),
            dropped={
                name: streams.below(streams.key("drop", name, *when), positions, 2**53) < p * 2**53
                for name, p in self.dropout.items()
            },
            valid=np.ones(self.batch_size, bool),
        )

    def _samples(self, cursor: Cursor, positions: Array) -> Array:
        if self.shuffle is False:
            return positions % self.num_samples
        if self.shuffle == "global":
            key = streams.key("order", self.seed, cursor.epoch)
            return streams.shuffled(key, positions, self.num_samples)
        start, stop = (self.num_samples * (self.shard_id + i) // self.num_shards for i in (0, 1))
        key = streams.key("shard order", self.seed, cursor.epoch, self.shard_id)
        places = start + streams.shuffled(key, positions // self.num_shards, stop - start)
        ends, shifts = self._reordered_runs
        return np.asarray(places + shifts[ends.searchsorted(places, "right")])

    @functools.cached_property
    def _reordered_runs(self) -> tuple[Array, Array]:
        """With the files in a seeded order: where each ends, and the shift to its stored place."""
        count = len(self.runs)
        order = streams.shuffled(streams.key("files", self.seed), np.arange(count), count)
        ends = np.cumsum(self.runs[order])
        return ends, np.cumsum(self.runs)[order] - ends


@dataclasses.dataclass(frozen=True)
class EvaluationPlan(Plan):
    """Without padding, the last step takes rows from the one before until each shard has one."""

    is_padded: bool = True

    def idle_shards(self, position: int) -> int:
        if self.is_padded or not (left := max(0, self.size - position)):
            return 0
        return 0 if self._borrows(left) else max(0, self.num_shards - self._in_last_step(left))

    def steps_from(self, position: int) -> int:
        is_idle = self.shard_id >= self.num_shards - self.idle_shards(position)
        return -(-max(0, self.size - position) // self.global_batch) - is_idle

    def after(self, cursor: Cursor, steps: int = 1) -> Cursor:
        epoch, position = super().after(cursor, steps)
        if steps and position and self._borrows(self.size - position + self.global_batch):
            position = min(position, self.size - self.num_shards)
        return Cursor(epoch, position)

    def _in_last_step(self, left: int) -> int:
        return (left - 1) % self.global_batch + 1

    def _borrows(self, left: int) -> bool:
        return not self.is_padded and self.batch_size > 1 and left > self.global_batch

    def _positions(self, cursor: Cursor) -> Array:
        left = self.size - cursor.position
        rows = min(self.global_batch, left - self.num_shards * self._borrows(left))
        if self.is_padded:
            return self._own_positions(cursor, -(-rows // self.num_shards))
        each, longer = divmod(rows, self.num_shards)
        first = cursor.position + self.shard_id * each + min(self.shard_id, longer)
        return first + np.arange(max(1, each + (self.shard_id < longer)))

    def draw(self, cursor: Cursor) -> Draws:
        positions = self._positions(cursor)
        valid = positions < self.size
        positions = positions.clip(max=self.size - 1)
        if self.epoch_size:
            index = np.array([p * self.num_samples // self.size for p in positions.tolist()])
            corner = self._random_corners(positions, "evaluation")
        else:
            index, tile = np.divmod(positions, self.tiles)
            places = np.unravel_index(tile, [span.tiles for span in self.spans])
            corner = np.stack(list(map(Span.corners_of, self.spans, places)), axis=1)
        return Draws(index, corner, np.zeros_like(index), {}, valid)
