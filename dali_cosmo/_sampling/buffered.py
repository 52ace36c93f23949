"""The order of a `shuffle_buffer`, which visits what shares chunks close together.

It only reorders the draws of the plain plan. So samples are visited just as evenly, and each crop
is just as likely. A *block* is a set of draws that share chunks. The blocks are lined up at random,
and each has a *life*, over which its visits are spread. With three that mix:

    block 0   ------
    block 1   ---------
    block 2   ------------
    block 3         ---------------
    block 4            ------------
    block 5               ---------
              position ->

The first and last lives differ in length, so that as many blocks mix at an epoch's ends as in its
middle. A seed must give the same batches in every release, so this arithmetic may not change.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._sampling import dealing, randomness
from dali_cosmo._sampling.grids import divide_rounding_up
from dali_cosmo._sampling.plan import Cursor, Demand, TrainingPlan

# An order takes memory for each visit. So an epoch with several times this many, and several times
# the tiles, is ordered in *rounds*. Each of those reads the blocks anew.
_LEAST_VISITS_PER_ROUND = 2**22
_VISITS_AT_ONCE = 2**16
_VISITS_PER_LOT = 2**11
_FEW_SAMPLES = 128
_ORDERS_KEPT = 3  # threads may be on both sides of the border between two
_DEMANDS_READ_AHEAD = 8


class Blocks(Protocol):
    """Divides draws into blocks. `_read/cache/blocks.py` does so by the files' chunks."""

    @property
    def num_mixed(self) -> int:
        """How many blocks are drawn from at a time."""

    @property
    def num_read_ahead(self) -> int:
        """How many more the buffer has room for."""

    def number(self, index: Array, corner: Array) -> Array:
        """Give the number of the block of each of these samples and crops."""

    def describe(self) -> object:
        """Plain data that differ whenever the order would."""


class _Part(NamedTuple):
    """One shard's part of one round."""

    epoch: int
    num_shards: int
    shard: int
    round: int


class _Order(NamedTuple):
    """A part's visits, in the order in which its shard makes them."""

    plain_positions: Array  # at which the plain plan has the same draws
    blocks: Array  # numbered in the order in which they enter the buffer


@dataclasses.dataclass(frozen=True, kw_only=True)
class BufferedPlan(TrainingPlan):
    """A training plan in which each shard draws from only a few blocks at a time.

    With `shuffle="global"` all blocks are lined up anew in each epoch, and each shard takes an
    equal stretch of their visits. With "shard", each lines up the blocks of its own samples.
    """

    blocks: Blocks
    _orders: dict[_Part, _Order] = dataclasses.field(default_factory=dict, init=False)

    @property
    def is_dealt_in_parts(self) -> bool:
        return True

    def demands(self, start: Cursor, rows_per_demand: int) -> Iterator[Demand]:
        """Yield a few blocks at a time, as they enter the buffer."""
        blocks_per_demand = max(1, self.blocks.num_read_ahead // _DEMANDS_READ_AHEAD)
        position = start.position + self.shard_id
        end = start.position + self.steps_from(start.position) * self.global_batch
        while position < end:
            stop = min(end, position + self._round_length(self.num_shards))
            positions = np.arange(position, stop, self.num_shards)
            original, num_shards = self._undo_deals(start, positions)
            part, run, turns = next(self._split_by_part(start.epoch, original, num_shards))
            order = self._order_of(part)
            groups = _group_equal(order.blocks[turns] // blocks_per_demand)
            for some_groups in _in_lots(groups):
                # Of very many visits, some are enough to tell which chunks they need.
                tried = [
                    visits[:: divide_rounding_up(len(visits), _VISITS_AT_ONCE)]
                    for visits in some_groups
                ]
                plain_positions = order.plain_positions[turns[np.concatenate(tried)]]
                all_draws = self._draw_at(start.epoch, plain_positions, num_shards)
                draws_by_group = all_draws.split(len(visits) * self.views for visits in tried)
                for visits, draws in zip(some_groups, draws_by_group, strict=True):
                    yield Demand(draws, int(positions[visits[0]]), int(positions[visits[-1]]) + 1)
            position += run.stop * self.num_shards

    def _reorder(self, epoch: int, positions: Array, num_shards: int) -> Array:
        plain_positions = np.empty_like(positions)
        for part, run, turns in self._split_by_part(epoch, positions, num_shards):
            plain_positions[run] = self._order_of(part).plain_positions[turns]
        return plain_positions

    def _shuffle(self, epoch: int, positions: Array, count: int, num_shards: int) -> Array:
        """Mix all whole laps through a few samples at once, as a permutation for each is slow."""
        if self.shuffle == "shard" or count >= _FEW_SAMPLES:
            return super()._shuffle(epoch, positions, count, num_shards)
        end_of_laps = self.num_positions - self.num_positions % count
        is_in_laps = positions < end_of_laps
        key = randomness.make_key("laps", self.seed, epoch)
        items = np.empty_like(positions)
        items[is_in_laps] = (
            randomness.shuffled_items(key, positions[is_in_laps], end_of_laps) % count
        )
        items[~is_in_laps] = super()._shuffle(epoch, positions[~is_in_laps], count, num_shards)
        return items

    def _round_length(self, num_shards: int) -> int:
        """The positions in each round but the last: a multiple of the number of shards."""
        least = max(_LEAST_VISITS_PER_ROUND, self.grids.num_tiles)
        num_rounds = max(1, self.num_positions // least)
        turns: int = divide_rounding_up(self.num_positions, num_rounds * num_shards)
        return turns * num_shards

    def _split_by_part(
        self, epoch: int, positions: Array, num_shards: int
    ) -> Iterator[tuple[_Part, slice, Array]]:
        """Yield each run of positions that lie in one part, with their places in its order."""
        rounds, positions_in_round = np.divmod(positions, self._round_length(num_shards))
        shards = dealing.owners_in_training(positions, self.num_positions, num_shards)
        changes = (rounds[1:] != rounds[:-1]) | (shards[1:] != shards[:-1])
        first = 0
        for stop in [*(changes.nonzero()[0] + 1).tolist(), len(positions)]:
            part = _Part(epoch, num_shards, int(shards[first]), int(rounds[first]))
            yield part, slice(first, stop), positions_in_round[first:stop] // num_shards
            first = stop

    def _order_of(self, part: _Part) -> _Order:
        order = self._orders.get(part)
        if order is None:
            order = self._make_order(part)
            self._orders[part] = order
            for old_part in list(self._orders)[:-_ORDERS_KEPT]:
                self._orders.pop(old_part, None)
        return order

    def _make_order(self, part: _Part) -> _Order:
        round_length = self._round_length(part.num_shards)
        first = part.round * round_length
        count = min(round_length, self.num_positions - first)
        if self.shuffle == "shard":
            positions = first + dealing.positions_in_training(part.shard, count, part.num_shards)
            keys = self._block_keys(part, positions)
        else:
            keys = self._block_keys(part, np.arange(first, first + count))
            stretch = dealing.training_part(count, part.shard, part.num_shards)
            positions = _select_by_rank(keys, stretch)
            keys = keys[positions]
            positions += first

        by_block = keys.argsort(kind="stable")
        _, visits_per_block = np.unique(keys, return_counts=True)
        blocks = np.arange(len(visits_per_block), dtype=np.int32).repeat(visits_per_block)
        time_key = randomness.make_key("time in buffer", self.seed, *part)
        times = _draw_times(visits_per_block, blocks, self.blocks.num_mixed, time_key)
        by_time = times.argsort(kind="stable")
        return _Order(positions[by_block[by_time]], blocks[by_time])

    def _block_keys(self, part: _Part, positions: Array) -> Array:
        """For each plain position, a random number that only the visits of its block have."""
        stream_key = randomness.make_key("blocks", self.seed, part.epoch, part.round)
        keys = np.empty(len(positions), np.uint64)
        for first in range(0, len(positions), _VISITS_AT_ONCE):
            some = slice(first, first + _VISITS_AT_ONCE)
            index = self._samples_at(part.epoch, positions[some], part.num_shards)
            corner = self._draw_crops(part.epoch, index, positions[some])
            numbers = self.blocks.number(index, corner)
            keys[some] = randomness.hash_counters(np.array([stream_key], np.uint64), numbers)
        return keys


def _select_by_rank(keys: Array, ranks: range) -> Array:
    """The indices, in rising order, of the keys that a stable sort would put at these ranks."""
    if len(ranks) == len(keys):
        return np.arange(len(keys))
    if not ranks:
        return np.arange(0)
    ends = [ranks[0], ranks[-1]]
    lowest, highest = np.partition(keys, ends)[ends]
    is_selected = (lowest <= keys) & (keys <= highest)
    # The blocks at both ends are shared with the neighbouring shards.
    before = ranks.start - np.count_nonzero(keys < lowest)
    is_selected[np.flatnonzero(keys == lowest)[:before]] = False
    through = ranks.stop - np.count_nonzero(keys < highest)
    is_selected[np.flatnonzero(keys == highest)[through:]] = False
    return np.flatnonzero(is_selected)


def _draw_times(visits_per_block: Array, blocks: Array, num_mixed: int, stream_key: int) -> Array:
    """Draw a time in its block's life for each visit. They are sorted by their `blocks`.

    Time is counted in visits. Each visit has an equal stretch of the life, and any time in that.
    """
    num_blocks = len(visits_per_block)
    num_mixed = min(num_mixed, num_blocks)
    visits_through = visits_per_block.cumsum()
    # At swap i, block i leaves and block i + num_mixed enters.
    swaps = visits_through[(num_mixed - 1) // 2 :][: num_blocks - num_mixed]
    births = np.append(np.zeros(num_mixed), swaps)
    deaths = np.append(swaps, np.full(num_mixed, len(blocks)))

    visits = np.arange(len(blocks))
    times = randomness.fractions(stream_key, visits)
    times += visits - (visits_through - visits_per_block)[blocks]
    times *= ((deaths - births) / visits_per_block)[blocks]
    times += births[blocks]
    return times


def _group_equal(values: Array) -> list[Array]:
    """The indices of each distinct value, in the order of their first occurrence."""
    by_value = values.argsort(kind="stable")
    groups = np.split(by_value, np.flatnonzero(np.diff(values[by_value])) + 1)
    return sorted(groups, key=lambda indices: indices[0])


def _in_lots(groups: list[Array]) -> Iterator[list[Array]]:
    """Yield small groups several at a time, since drawing costs mostly its number of calls."""
    lot: list[Array] = []
    num_visits = 0
    for visits in groups:
        lot.append(visits)
        num_visits += len(visits)
        if num_visits >= _VISITS_PER_LOT:
            yield lot
            lot = []
            num_visits = 0
    if lot:
        yield lot
