"""Plans, which map a position in an epoch to one shard's samples, crops, symmetries and dropout.

A *shard* is one data-parallel rank's share of the batches. Positions count an epoch's samples over
all shards, and in one *step* every shard takes a batch. With two shards of batch size 2:

    position   0  1 | 2  3 || 4  5 | 6  7 || 8
    shard      0  0 | 1  1 || 0  0 | 1  1 || 0  (1: padding)    <- in evaluation only
    step       0           || 1           || 2

In the orders that give each shard a part of its own, they take the positions in turn instead: see
`dealing.py`.

With *views*, each position fills several neighbouring rows of its batch. A plan's `batch_size`
counts positions, not rows.
"""

import dataclasses
import functools
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._errors import SpecError
from dali_cosmo._sampling import dealing, randomness
from dali_cosmo._sampling.dealing import Deal
from dali_cosmo._sampling.focus import Focus
from dali_cosmo._sampling.grids import Grids, Span, divide_rounding_up
from dali_cosmo._sampling.visits import Visits

Shuffle = Literal["global", "shard", False]

_REPLACEMENTS_TO_TRY = 64


class Cursor(NamedTuple):
    """The place of a batch: an epoch, and the first position of the batch's step in it."""

    epoch: int
    position: int
    earlier_deals: tuple[Deal, ...] = ()  # if runs with other numbers of shards began this epoch

    @property
    def dealt_from(self) -> int:
        """The position from which the epoch has had its present number of shards."""
        return max((deal.stop for deal in self.earlier_deals), default=0)


@dataclasses.dataclass(frozen=True)
class Draws:
    """What was chosen for one shard's batch. Each array has an entry for each row."""

    index: Array  # the sample's number in its split
    corner: Array  # of the crop, in cells from the region's start; a column for each spatial axis
    symmetry: Array  # an index in `Geometry.symmetries`
    dropped: dict[str, Array]  # for each label with `dropout`: whether the row loses it
    valid: Array  # False for a row that pads evaluation's last step, or replaces a sample
    position: Array  # from which a training row's random numbers are drawn

    @classmethod
    def single(cls, index: int, corner: Sequence[int], symmetry: int = 0) -> "Draws":
        """Make the draws of a batch that holds a single sample."""
        return cls(
            index=int64_array([index]),
            corner=int64_array([corner]),
            symmetry=int64_array([symmetry]),
            dropped={},
            valid=np.ones(1, bool),
            position=np.zeros(1, np.int64),
        )

    @classmethod
    def join(cls, parts: Sequence["Draws"]) -> "Draws":
        """Put some draws end to end, as far as reading needs them: without their dropout."""
        return cls(
            index=np.concatenate([draws.index for draws in parts]),
            corner=np.concatenate([draws.corner for draws in parts]),
            symmetry=np.concatenate([draws.symmetry for draws in parts]),
            dropped={},
            valid=np.concatenate([draws.valid for draws in parts]),
            position=np.concatenate([draws.position for draws in parts]),
        )

    def take(self, rows: Array | slice) -> "Draws":
        """Give the draws of some rows. For a slice, they share their memory with these."""
        return Draws(
            self.index[rows],
            self.corner[rows],
            self.symmetry[rows],
            {name: is_dropped[rows] for name, is_dropped in self.dropped.items()},
            self.valid[rows],
            self.position[rows],
        )

    def split(self, lengths: Iterable[int]) -> list["Draws"]:
        """Cut the rows into consecutive parts of these lengths."""
        all_bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [self.take(slice(*bounds)) for bounds in all_bounds]


class Demand(NamedTuple):
    """Draws that a shard is going to read, at some of the positions from `start` to `stop`."""

    draws: Draws
    start: int
    stop: int


class Schedule(ABC):
    """Divides epochs into steps, and moves a cursor through them."""

    is_training: ClassVar[bool]

    @property
    @abstractmethod
    def num_positions(self) -> int:
        """The number of positions in an epoch."""

    @property
    @abstractmethod
    def global_batch(self) -> int:
        """The number of positions in a step, over all shards."""

    @abstractmethod
    def steps_from(self, position: int) -> int:
        """Count the batches that this shard gets from `position` to the end of the epoch."""

    def advance(self, cursor: Cursor, steps: int = 1) -> Cursor:
        """Advance a cursor by some steps, into later epochs if need be."""
        steps_remaining = self.steps_from(cursor.position)
        if steps < steps_remaining or steps == 0:
            position = cursor.position + steps * self.global_batch
            return Cursor(cursor.epoch, position, cursor.earlier_deals)
        steps_per_epoch = max(1, self.steps_from(0))
        whole_epochs, step = divmod(steps - steps_remaining, steps_per_epoch)
        return Cursor(cursor.epoch + 1 + whole_epochs, step * self.global_batch)

    def cursors(self, start: Cursor, epochs: int | None = None) -> Iterator[Cursor]:
        """Yield the cursor of each batch from `start` on, for `epochs` epochs or for ever."""
        if self.steps_from(0) == 0:
            return
        cursor = start
        if self.steps_from(start.position) == 0:
            cursor = Cursor(start.epoch + 1, 0)
        while epochs is None or cursor.epoch < start.epoch + epochs:
            yield cursor
            cursor = self.advance(cursor)


@dataclasses.dataclass(frozen=True)
class Plan(Schedule):
    """A schedule that also says what one shard's batch holds at each cursor."""

    grids: Grids
    epoch_size: int | None  # None means a position for each tile
    batch_size: int  # the positions in one shard's batch
    shard_id: int
    num_shards: int
    shuffle: Shuffle
    views: int = dataclasses.field(default=1, kw_only=True)  # the rows that each position fills

    @property
    def views_share_crop(self) -> bool:
        """Whether the rows of a position all hold the same stored cells."""
        return True

    @property
    def is_dealt_in_parts(self) -> bool:
        """Whether each shard has a part of its own. The order then depends on their number."""
        return self.shuffle == "shard"

    @functools.cached_property
    def global_batch(self) -> int:
        return self.batch_size * self.num_shards

    @functools.cached_property
    def num_positions(self) -> int:
        return self.epoch_size or self.grids.num_tiles

    def count_idle_shards(self, position: int) -> int:
        """Count the shards that get no row in the last step of a pass from this position."""
        return 0

    def draw(self, cursor: Cursor) -> Draws:
        """Choose this shard's batch at a cursor. The same cursor always gives the same draws."""
        return self._draw(cursor, self._positions_at(cursor))

    def draw_all(self, cursors: Sequence[Cursor]) -> list[Draws]:
        """As `draw` for each of some consecutive cursors, in little more than the time of one."""
        all_draws = []
        for _, of_epoch in itertools.groupby(cursors, key=operator.attrgetter("epoch")):
            steps = list(of_epoch)
            positions = [self._positions_at(cursor) for cursor in steps]
            draws = self._draw(steps[0], np.concatenate(positions))
            all_draws += draws.split(len(step) * self.views for step in positions)
        return all_draws

    def demands(self, start: Cursor, rows_per_demand: int) -> Iterator[Demand]:
        """Yield all that this shard reads in the rest of an epoch, in the order of first need."""
        cursors = self.cursors(start, epochs=1)
        steps = max(1, rows_per_demand // self.batch_size)
        while stretch := list(itertools.islice(cursors, steps)):
            positions = np.concatenate([self._positions_at(cursor) for cursor in stretch])
            stop = stretch[-1].position + self.global_batch
            yield Demand(self._draw(start, positions), stretch[0].position, stop)

    def resume(self, cursor: Cursor, saved_num_shards: int) -> Cursor:
        """Give the cursor at which this plan goes on from one of a run with so many shards."""
        if not self.is_dealt_in_parts or cursor.position == 0:
            return Cursor(cursor.epoch, cursor.position)
        if saved_num_shards == self.num_shards:
            return cursor
        deal = Deal(saved_num_shards, cursor.position)
        return cursor._replace(earlier_deals=(*cursor.earlier_deals, deal))

    @abstractmethod
    def _positions_at(self, cursor: Cursor) -> Array:
        """Give this shard's positions in the step at a cursor."""

    @abstractmethod
    def _draw(self, cursor: Cursor, positions: Array) -> Draws:
        """Make the draws at some positions of a cursor's epoch, with a row for each view."""

    @abstractmethod
    def random_seeds(self, epoch: int, draws: Draws, split: str) -> Array:
        """Give each row of a batch a uint64, from which the user's own random numbers come."""

    def _undo_deals(self, cursor: Cursor, positions: Array) -> tuple[Array, int]:
        return dealing.undo_deals(
            positions, self.num_positions, self.num_shards, cursor.earlier_deals
        )

    def stand_ins_for(self, unreadable: Draws) -> Iterator[Draws]:
        """Yield draws to try in the place of one sample's rows, with their crops and symmetries."""
        first_choice = int(unreadable.index[0])
        for index in self.choose_replacements(first_choice, _REPLACEMENTS_TO_TRY):
            if index == first_choice:
                continue
            spans = self.grids.spans_of(int64_array([index]))  # its grid may be smaller
            last_corner = np.hstack([span.num_corners for span in spans]) - 1
            yield dataclasses.replace(
                unreadable,
                index=np.full_like(unreadable.index, index),
                corner=np.minimum(unreadable.corner, last_corner),
            )

    def choose_replacements(self, unreadable: int, count: int) -> Array:
        """Choose up to `count` samples to try in the place of one that cannot be read."""
        num_samples = self.grids.num_samples
        attempts = np.arange(min(count, num_samples))
        return randomness.shuffled_items(
            randomness.make_key("stand-in", unreadable), attempts, num_samples
        )

    def _consecutive_positions(self, cursor: Cursor, rows_per_shard: int) -> Array:
        """Give this shard's positions in a step that is cut into one equal run for each shard."""
        first = cursor.position + self.shard_id * rows_per_shard
        return np.arange(rows_per_shard) + first


def _draw_corners(spans: Sequence[Span], positions: Array, *key_parts: int | str) -> Array:
    """Draw a crop's corner for each position, uniformly from those that the spans allow."""
    corners = np.zeros((len(positions), len(spans)), np.int64)
    for axis, span in enumerate(spans):
        num_corners = span.num_corners
        if isinstance(num_corners, np.ndarray) or num_corners > 1:
            key = randomness.make_key("corner", axis, *key_parts)
            corners[:, axis] = randomness.integers_below(key, positions, num_corners)
    return corners


@dataclasses.dataclass(frozen=True)
class TrainingPlan(Plan):
    """Draws samples in a seeded order, each with a random crop, symmetry and dropout.

    Every batch is full, so positions after an epoch's last whole step are left out.

    With `shuffle="shard"`, the files are lined up in a seeded order that all epochs share. Each
    shard keeps to one stretch of that line, and so to few files.
    """

    is_training = True

    seed: int
    num_symmetries: int
    dropout: dict[str, float]  # for each label that has one: the chance that a row loses it
    samples_per_file: Array
    samples_by_file: Array | None = None  # one file's after another's; None if that is 0, 1, 2, ...
    weights: Array | None = None  # for each sample; by default, its number of tiles
    focus: Focus | None = None

    def __post_init__(self) -> None:
        if self.num_positions < self.global_batch:
            with_views = f", with {self.views} views of each" if self.views > 1 else ""
            raise SpecError(
                f"batch_size: a training epoch has {self.num_positions} samples, fewer than one "
                f"global batch of {self.global_batch} ({self.batch_size} on each of "
                f"{self.num_shards} shards{with_views}). Lower `batch_size`, or raise `epoch_size`."
            )
        if self.shuffle == "shard" and self.grids.num_samples < self.num_shards:
            raise SpecError(
                f"shuffle: 'shard' cannot share {self.grids.num_samples} samples among "
                f"{self.num_shards} shards. Use 'global'."
            )

    @property
    def views_share_crop(self) -> bool:
        return not self.grids.can_move

    def steps_from(self, position: int) -> int:
        return max(0, self.num_positions - position) // self.global_batch

    def _draw(self, cursor: Cursor, positions: Array) -> Draws:
        positions, num_shards = self._undo_deals(cursor, positions)
        positions = self._reorder(cursor.epoch, positions, num_shards)
        return self._draw_at(cursor.epoch, positions, num_shards)

    def _reorder(self, epoch: int, positions: Array, num_shards: int) -> Array:
        """Give the positions whose draws are made at these. `buffered.py` overrides this."""
        return positions

    def _draw_crops(self, epoch: int, index: Array, positions: Array) -> Array:
        """Give the corner of each of these samples, which are visited at these positions."""
        spans = self.grids.spans_of(index)
        corner = _draw_corners(spans, positions, self.seed, epoch)
        if self.focus:
            corner = self.focus.aim_crops(corner, index, spans, positions, self.seed, epoch)
        return corner

    def _draw_at(self, epoch: int, positions: Array, num_shards: int) -> Draws:
        index = self._samples_at(epoch, positions, num_shards)
        if self.views > 1:
            # Further views draw as if at positions beyond the epoch's end.
            shifts = np.arange(self.views) * self.num_positions
            positions = np.add.outer(positions, shifts).ravel()
            index = index.repeat(self.views)
        corner = self._draw_crops(epoch, index, positions)
        symmetry_key = randomness.make_key("symmetry", self.seed, epoch)
        symmetry = randomness.integers_below(symmetry_key, positions, self.num_symmetries)

        dropped = {}
        for name, chance in self.dropout.items():
            dropout_key = randomness.make_key("drop", name, self.seed, epoch)
            dropped[name] = randomness.with_chance(dropout_key, positions, chance)
        return Draws(index, corner, symmetry, dropped, np.ones(len(positions), bool), positions)

    def random_seeds(self, epoch: int, draws: Draws, split: str) -> Array:
        key = randomness.make_key("map_sample", self.seed, epoch, split)
        return randomness.hash_counters(np.array([key], np.uint64), draws.position)

    def choose_replacements(self, unreadable: int, count: int) -> Array:
        if self.weights is None or self._visits is None:
            return super().choose_replacements(unreadable, count)
        # Stand-ins follow the weights too, so a sample of weight 0 is never delivered.
        key = randomness.make_key("stand-in", unreadable)
        attempts = np.arange(min(count, self.num_positions))
        visits = randomness.shuffled_items(key, attempts, self.num_positions)
        return self._samples_in_line(self._visits.samples(key, visits))

    def _positions_at(self, cursor: Cursor) -> Array:
        if not self.is_dealt_in_parts:
            return self._consecutive_positions(cursor, self.batch_size)
        first = cursor.position + self.shard_id
        return np.arange(0, self.global_batch, self.num_shards) + first

    def _samples_at(self, epoch: int, positions: Array, num_shards: int) -> Array:
        """Give the sample at each of these positions of an epoch."""
        if self._visits is None:
            # An epoch that is longer than the split goes through the samples again and again.
            places = self._shuffle(epoch, positions, self.grids.num_samples, num_shards)
        else:
            visits = self._shuffle(epoch, positions, self.num_positions, num_shards)
            places = self._visits.samples(randomness.make_key("visits", self.seed, epoch), visits)
        return self._samples_in_line(places)

    def _shuffle(self, epoch: int, positions: Array, count: int, num_shards: int) -> Array:
        """Give the item of `range(count)` that the epoch's order has at each position."""
        if self.shuffle is False:
            return positions % count
        if self.shuffle == "global":
            return randomness.shuffled_items(
                randomness.make_key("order", self.seed, epoch), positions, count
            )
        owners = dealing.owners_in_training(positions, self.num_positions, num_shards)
        turns = positions // num_shards
        items = np.empty_like(positions)
        for shard in set(owners.tolist()):  # only this one, unless the epoch was dealt anew
            part = dealing.training_part(count, shard, num_shards)
            key = randomness.make_key("shard order", self.seed, epoch, shard)
            is_owned = owners == shard
            items[is_owned] = part.start + randomness.shuffled_items(
                key, turns[is_owned], len(part)
            )
        return items

    @functools.cached_property
    def _visits(self) -> Visits | None:
        """The sharing of an epoch among the samples in line. None if all weigh the same."""
        weights = self.weights
        if weights is None:
            weights = self.grids.tiles_by_sample()
        if weights is None:
            return None
        if self.shuffle == "shard":
            weights = weights[self._samples_in_line(np.arange(len(weights)))]
        return Visits(weights, self.num_positions)

    def _samples_in_line(self, places: Array) -> Array:
        """Give the samples at these places in the line. Only "shard" reorders that line."""
        if self.shuffle != "shard":
            return places
        file_ends, shifts = self._line_of_files
        file_in_line = file_ends.searchsorted(places, "right")
        stored_places = places + shifts[file_in_line]
        if self.samples_by_file is None:
            return np.asarray(stored_places)
        return np.asarray(self.samples_by_file[stored_places])

    @functools.cached_property
    def _line_of_files(self) -> tuple[Array, Array]:
        """For each file in line: where its samples end, and the shift to their stored places."""
        num_files = len(self.samples_per_file)
        order = randomness.shuffled_items(
            randomness.make_key("files", self.seed), np.arange(num_files), num_files
        )
        ends_in_line = np.cumsum(self.samples_per_file[order])
        stored_ends = np.cumsum(self.samples_per_file)[order]
        return ends_in_line, stored_ends - ends_in_line


@dataclasses.dataclass(frozen=True)
class EvaluationPlan(Plan):
    """Goes through all tiles in order, with no dropout. No seed changes it.

    Each tile is delivered under the first `num_symmetries`: usually the identity alone. They are
    its views, and take several positions in a row if a batch cannot hold them all.

    With `shuffle="shard"`, each shard goes through one contiguous part of them.

    With an `epoch_size`, it takes that many evenly spaced samples, each with a fixed random crop.

    The last step may be short. With padding, all shards get equally many rows in it, and surplus
    rows are marked as not valid. Without padding, the step before it holds back enough positions
    for each shard to have one. Where that cannot be done, the last shards get no batch: they are
    *idle*.
    """

    is_training = False

    is_padded: bool = True
    num_symmetries: int = 1  # a multiple of `views`

    @property
    def positions_per_tile(self) -> int:
        return self.num_symmetries // self.views

    @functools.cached_property
    def num_positions(self) -> int:
        return (self.epoch_size or self.grids.num_tiles) * self.positions_per_tile

    def random_seeds(self, epoch: int, draws: Draws, split: str) -> Array:
        seeds = np.array([randomness.make_key("map_sample in evaluation", split)], np.uint64)
        for numbers in (draws.index, *draws.corner.T, draws.symmetry):
            seeds = randomness.hash_counters(seeds, numbers)
        return seeds

    def count_idle_shards(self, position: int) -> int:
        remaining = self.num_positions - position
        if self.is_padded or remaining <= 0 or self._can_hold_back(remaining):
            return 0
        rows_in_last_step = (remaining - 1) % self.global_batch + 1
        return max(0, self.num_shards - rows_in_last_step)

    def steps_from(self, position: int) -> int:
        steps: int = divide_rounding_up(max(0, self.num_positions - position), self.global_batch)
        first_idle_shard = self.num_shards - self.count_idle_shards(position)
        if self.shard_id >= first_idle_shard:
            return steps - 1
        return steps

    def advance(self, cursor: Cursor, steps: int = 1) -> Cursor:
        epoch, position, earlier_deals = super().advance(cursor, steps)
        remaining_one_step_earlier = self.num_positions - position + self.global_batch
        if steps and position and self._can_hold_back(remaining_one_step_earlier):
            position = min(position, self.num_positions - self.num_shards)
        return Cursor(epoch, position, earlier_deals)

    def _draw(self, cursor: Cursor, positions: Array) -> Draws:
        valid = positions < self.num_positions
        if self.is_dealt_in_parts:
            positions = self._places_in_line(cursor, positions)
        else:
            positions = positions.clip(max=self.num_positions - 1)  # padding repeats the last
        rows = np.add.outer(positions * self.views, np.arange(self.views)).ravel()
        places, symmetry = np.divmod(rows, self.num_symmetries)
        if self.epoch_size:
            num_tiles = self.grids.num_tiles
            # These are Python's integers, since the product may not fit into 64 bits.
            tiles = [place * num_tiles // self.epoch_size for place in places.tolist()]
            index, _ = self.grids.tiles_at(int64_array(tiles))
            corner = _draw_corners(self.grids.spans_of(index), places, "evaluation")
        else:
            index, corner = self.grids.tiles_at(places)
        valid = valid.repeat(self.views)
        return Draws(index, corner, symmetry, dropped={}, valid=valid, position=rows)

    def _places_in_line(self, cursor: Cursor, positions: Array) -> Array:
        """Give each position's place among all tiles. Padding repeats this shard's last one."""
        positions = np.where(positions < self.num_positions, positions, positions - self.num_shards)
        # A shard may have had no position at all since the epoch was last dealt.
        positions, num_shards = self._undo_deals(cursor, positions.clip(min=cursor.dealt_from))
        return dealing.places_in_line(positions, self.num_positions, num_shards)

    def _can_hold_back(self, remaining: int) -> bool:
        """Whether a step with so many positions to go leaves one for each shard in the next."""
        is_last_step = remaining <= self.global_batch
        return not self.is_padded and self.batch_size > 1 and not is_last_step

    def _shard_to_begin(self, cursor: Cursor) -> int:
        """The shard whose turn it is at a cursor. That is the first, unless rows were held back."""
        return (cursor.position - cursor.dealt_from) % self.num_shards

    def _positions_at(self, cursor: Cursor) -> Array:
        """Give this shard's positions in the step at a cursor. Padding lies past the end."""
        available = self.num_positions - cursor.position
        if self._can_hold_back(available):
            available -= self.num_shards
        rows = min(self.global_batch, available)
        if self.is_dealt_in_parts:
            if self.is_padded:
                rows = divide_rounding_up(rows, self.num_shards) * self.num_shards
            turn = (self.shard_id - self._shard_to_begin(cursor)) % self.num_shards
            return cursor.position + np.arange(turn, max(rows, turn + 1), self.num_shards)
        if self.is_padded:
            return self._consecutive_positions(cursor, divide_rounding_up(rows, self.num_shards))
        rows_per_shard, shards_with_one_more = divmod(rows, self.num_shards)
        earlier_rows = self.shard_id * rows_per_shard + min(self.shard_id, shards_with_one_more)
        num_rows = rows_per_shard
        if self.shard_id < shards_with_one_more:
            num_rows += 1
        return cursor.position + earlier_rows + np.arange(max(1, num_rows))
