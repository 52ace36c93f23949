"""Deals an epoch's positions to the shards, for the orders in which each has a part of its own.

Those are `shuffle="shard"` and the orders of a `shuffle_buffer`. The shards take the positions in
turn, so the batch size changes no draw. A run that resumes on another number of shards lines up
what is left of each old part, and cuts that line into new parts. So neighbours stay together:

    position          0  1  2  3 | 4  5  6  7  8  9
    two shards        a0 b0 a1 b1| a2 b2 a3 b3 a4 b4
    then three, from 4           | a2 a4 b3 a3 b2 b4     from the line a2 a3, a4 b2, b3 b4
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, int64_array


class Deal(NamedTuple):
    """An earlier run, whose shards took an epoch's positions up to `stop`."""

    num_shards: int
    stop: int


def places_in_line(positions: Array, count: int, num_shards: int) -> Array:
    """Give each position's place, if each shard takes one contiguous part of `range(count)`."""
    turn, shard = np.divmod(positions, num_shards)
    least, shards_with_one_more = divmod(count, num_shards)
    return np.asarray(shard * least + np.minimum(shard, shards_with_one_more) + turn)


def _positions_of_places(places: Array, count: int, num_shards: int) -> Array:
    """The inverse of `places_in_line`."""
    first_places = places_in_line(np.arange(num_shards), count, num_shards)
    shard = first_places.searchsorted(places, "right") - 1
    return np.asarray((places - first_places[shard]) * num_shards + shard)


def undo_deals(
    positions: Array, num_positions: int, num_shards: int, earlier_deals: Sequence[Deal]
) -> tuple[Array, int]:
    """Give what these positions were in the run that began the epoch, and its shard count."""
    for deal in reversed(earlier_deals):
        remaining = num_positions - deal.stop
        places = places_in_line(positions - deal.stop, remaining, num_shards)
        positions = deal.stop + _positions_of_places(places, remaining, deal.num_shards)
        num_shards = deal.num_shards
    return positions, num_shards


def training_part(count: int, shard: int, num_shards: int) -> range:
    """The part of `range(count)` that belongs to a shard in training."""
    return range(count * shard // num_shards, count * (shard + 1) // num_shards)


def owners_in_training(positions: Array, count: int, num_shards: int) -> Array:
    """Give the shard whose `training_part` each position draws from.

    The last turn is incomplete, and belongs to the shards whose parts are longer.
    """
    owners = positions % num_shards
    is_in_last_turn = positions >= count - count % num_shards
    if is_in_last_turn.any():
        owners[is_in_last_turn] = _shards_with_more(count, num_shards)[owners[is_in_last_turn]]
    return owners


def positions_in_training(shard: int, count: int, num_shards: int) -> Array:
    """List all the positions that `owners_in_training` gives to a shard."""
    end_of_whole_turns = count - count % num_shards
    in_last_turn = np.flatnonzero(_shards_with_more(count, num_shards) == shard)
    in_whole_turns = np.arange(shard, end_of_whole_turns, num_shards)
    return np.append(in_whole_turns, end_of_whole_turns + in_last_turn)


def _shards_with_more(count: int, num_shards: int) -> Array:
    lengths = [len(training_part(count, shard, num_shards)) for shard in range(num_shards)]
    return np.flatnonzero(int64_array(lengths) > count // num_shards)
