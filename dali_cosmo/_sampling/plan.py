"""From a position in an epoch to this shard's samples, crops, symmetries and dropout.

Positions count an epoch's samples over all shards. With two shards of batch size 2:

    position   0  1 | 2  3 || 4  5 | 6  7 || 8
    shard      0  0 | 1  1 || 0  0 | 1  1 || 0  (1: padding)    <- in evaluation only
    step       0           || 1           || 2
"""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._errors import SpecError
from dali_cosmo._sampling import streams
from dali_cosmo._sampling.focus import Focus
from dali_cosmo._sampling.grids import Grids, Span
from dali_cosmo._sampling.visits import Visits

Shuffle = Literal["global", "shard", False]


class Cursor(NamedTuple):
    epoch: int
    position: int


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


class Schedule(ABC):
    """The cursors of one epoch after another."""

    is_training: ClassVar[bool]

    @property
    @abstractmethod
    def size(self) -> int:
        """The positions in an epoch."""

    @property
    @abstractmethod
    def global_batch(self) -> int:
        """The positions in a step."""

    @abstractmethod
    def steps_from(self, position: int) -> int:
        """How many batches an epoch has from this position on."""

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


@dataclasses.dataclass(frozen=True)
class Plan(Schedule):
    grids: Grids
    epoch_size: int | None
    batch_size: int
    shard_id: int
    num_shards: int

    @functools.cached_property
    def global_batch(self) -> int:
        return self.batch_size * self.num_shards

    @functools.cached_property
    def size(self) -> int:
        return self.epoch_size or self.grids.num_tiles

    def idle_shards(self, position: int) -> int:
        """How many shards get no row in the last step of a pass from this position."""
        return 0

    @abstractmethod
    def draw(self, cursor: Cursor) -> Draws: ...

    def stand_ins(self, unreadable: int, count: int) -> Array:
        """Samples to try in the place of one."""
        samples = self.grids.num_samples
        tries = np.arange(min(count, samples))
        return streams.shuffled(streams.key("stand-in", unreadable), tries, samples)

    def _own_positions(self, cursor: Cursor, count: int) -> Array:
        return np.arange(count) + (cursor.position + self.shard_id * count)


def _random_corners(spans: Sequence[Span], positions: Array, *purpose: int | str) -> Array:
    corners = np.zeros((len(positions), len(spans)), np.int64)
    for axis, span in enumerate(spans):
        if isinstance(count := span.corners, np.ndarray) or count > 1:
            corners[:, axis] = streams.below(
                streams.key("corner", axis, *purpose), positions, count
            )
    return corners


@dataclasses.dataclass(frozen=True)
class TrainingPlan(Plan):
    is_training = True

    seed: int
    num_symmetries: int
    dropout: dict[str, float]
    shuffle: Shuffle
    runs: Array  # the number of samples in each file, which `shuffle="shard"` keeps together
    by_file: Array | None = None  # the samples of those runs, if they are not numbered in turn
    weights: Array | None = None  # for each sample; by default, its number of tiles
    focus: Focus | None = None

    def __post_init__(self) -> None:
        if self.size < self.global_batch:
            raise SpecError(
                f"batch_size: a training epoch has {self.size} samples, fewer than one global "
                f"batch of {self.global_batch} ({self.batch_size} on each of {self.num_shards} "
                "shards). Lower `batch_size`, or raise `epoch_size`."
            )
        if self.shuffle == "shard" and (samples := self.grids.num_samples) < self.num_shards:
            raise SpecError(
                f"shuffle: 'shard' cannot share {samples} samples among {self.num_shards} "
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
        index = self._samples(cursor.epoch, positions)
        corner = _random_corners(spans := self.grids.spans_of(index), positions, *when)
        return Draws(
            index=index,
            corner=self.focus.moved(corner, index, spans, positions, when)
            if self.focus
            else corner,
            symmetry=streams.below(streams.key("symmetry", *when), positions, self.num_symmetries),
            dropped={
                name: streams.with_chance(streams.key("drop", name, *when), positions, chance)
                for name, chance in self.dropout.items()
            },
            valid=np.ones(self.batch_size, bool),
        )

    def stand_ins(self, unreadable: int, count: int) -> Array:
        if self.weights is None or not self._visits:
            return super().stand_ins(unreadable, count)
        key = streams.key("stand-in", unreadable)
        visits = streams.shuffled(key, np.arange(min(count, self.size)), self.size)
        return self._as_stored(self._visits.samples(key, visits))

    def _samples(self, epoch: int, positions: Array) -> Array:
        """What is shuffled is the samples, again and again; or with weights, the epoch's visits."""
        count = self.size if self._visits else self.grids.num_samples
        if self.shuffle is False:
            places = positions % count
        elif self.shuffle == "global":
            places = streams.shuffled(streams.key("order", self.seed, epoch), positions, count)
        else:
            start, stop = (count * (self.shard_id + i) // self.num_shards for i in (0, 1))
            key = streams.key("shard order", self.seed, epoch, self.shard_id)
            places = start + streams.shuffled(key, positions // self.num_shards, stop - start)
        if self._visits:
            places = self._visits.samples(streams.key("visits", self.seed, epoch), places)
        return self._as_stored(places)

    @functools.cached_property
    def _visits(self) -> Visits | None:
        weights = self.grids.tiles_by_sample() if self.weights is None else self.weights
        if weights is not None and self.shuffle == "shard":
            weights = weights[self._as_stored(np.arange(len(weights)))]
        return None if weights is None else Visits(weights, self.size)

    def _as_stored(self, places: Array) -> Array:
        if self.shuffle != "shard":
            return places
        ends, shifts = self._reordered_runs
        places = places + shifts[ends.searchsorted(places, "right")]
        return np.asarray(places if self.by_file is None else self.by_file[places])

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

    is_training = False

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
            tiles = integers([p * self.grids.num_tiles // self.size for p in positions.tolist()])
            index, _ = self.grids.tiles_at(tiles)
            corner = _random_corners(self.grids.spans_of(index), positions, "evaluation")
        else:
            index, corner = self.grids.tiles_at(positions)
        return Draws(index, corner, np.zeros_like(index), {}, valid)
