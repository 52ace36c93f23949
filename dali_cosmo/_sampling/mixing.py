"""From a step of a mixture to the loader whose turn it is, and to that loader's batch.

Shares of 2.5 and 1.5 batches give 3 and 1 in some epochs, and 2 and 2 in the others. These counts
repeat after a fixed number of epochs, so any epoch knows at once how far each loader has come.
"""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._sampling import streams
from dali_cosmo._sampling.plan import Cursor, Schedule

_PERIOD = 1024
_STRIDE = 633  # odd, and near the golden section of the period, so that rounding evens out soon
_STEPS_AT_ONCE = 4096


class _Turns(NamedTuple):
    """Some neighbouring steps of an epoch."""

    epoch: int
    start: int
    loaders: Array  # whose turn each is
    earlier: Array  # for each loader: the batches that it has given before these


class MixingPlan(Schedule):
    is_training = True

    def __init__(self, lengths: Sequence[int], weights: Sequence[float] | None, seed: int) -> None:
        self.lengths, self._seed = lengths, seed
        sums = list(itertools.accumulate(map(Fraction, weights or lengths)))
        ends = integers([0, *(each * self.size * _PERIOD // sums[-1] for each in sums)])
        offsets = (np.arange(_PERIOD) * _STRIDE + streams.key("shares", seed) % _PERIOD) % _PERIOD
        self._counts = np.diff((ends + offsets[:, None]) // _PERIOD)  # by epoch and loader
        self._latest: _Turns | None = None

    @property
    def size(self) -> int:
        return sum(self.lengths)

    @property
    def global_batch(self) -> int:
        return 1

    def steps_from(self, position: int) -> int:
        return max(0, self.size - position)

    def draw(self, cursor: Cursor) -> tuple[int, int]:
        """The number of a loader, and how many batches it has given since the first epoch."""
        epoch, position = cursor
        turns = self._latest
        if not turns or turns.epoch != epoch or turns.start > position:
            periods, rest = divmod(epoch, _PERIOD)
            earlier = periods * self._counts.sum(0) + self._counts[:rest].sum(0)
            turns = self._turns(epoch, 0, earlier)
        while position >= turns.start + len(turns.loaders):
            counts = np.bincount(turns.loaders, minlength=len(self.lengths))
            turns = self._turns(epoch, turns.start + len(turns.loaders), turns.earlier + counts)
        self._latest = turns
        step = position - turns.start
        loader = int(turns.loaders[step])
        given = turns.earlier[loader] + np.count_nonzero(turns.loaders[:step] == loader)
        return loader, int(given)

    def _turns(self, epoch: int, start: int, earlier: Array) -> _Turns:
        steps = np.arange(start, min(start + _STEPS_AT_ONCE, self.size))
        order = streams.shuffled(streams.key("mixture", self._seed, epoch), steps, self.size)
        ends = self._counts[epoch % _PERIOD].cumsum()
        return _Turns(epoch, start, ends.searchsorted(order, "right"), earlier)
