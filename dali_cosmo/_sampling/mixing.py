"""The plan of a `Mix`: which loader gives the batch at each step, and which of its batches that is.

The loaders share an epoch's steps by their weights. Shares of 2.5 and 1.5 batches give 3 and 1 in
some epochs, and 2 and 2 in the others. These counts repeat after a fixed number of epochs, so any
epoch knows at once how far each loader has come.
"""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._sampling import randomness
from dali_cosmo._sampling.plan import Cursor, Schedule

_PERIOD = 1024  # epochs, after which the counts repeat
_STRIDE = 633  # odd, and near the golden section of the period, so that rounding evens out soon
_STEPS_PER_PAGE = 4096


class _Page(NamedTuple):
    """Consecutive steps of one epoch. They are drawn together, as an epoch may be immense."""

    epoch: int
    start: int  # the first of the steps
    loader_of_step: Array
    batches_before: Array  # for each loader: how many it has given since the first epoch began

    @property
    def stop(self) -> int:
        return self.start + len(self.loader_of_step)


class MixingPlan(Schedule):
    """Interleaves the batches of several loaders, in a seeded order. A position is one batch."""

    is_training = True

    def __init__(self, lengths: Sequence[int], weights: Sequence[float] | None, seed: int) -> None:
        """`lengths` has the number of batches in each loader's epoch: the default weights."""
        self.lengths = lengths
        self._seed = seed
        self._batch_counts = _share_steps(self.num_positions, weights or lengths, seed)
        self._latest_page: _Page | None = None

    @property
    def num_positions(self) -> int:
        return sum(self.lengths)

    @property
    def global_batch(self) -> int:
        return 1

    def steps_from(self, position: int) -> int:
        return max(0, self.num_positions - position)

    def draw(self, cursor: Cursor) -> tuple[int, int]:
        """Give the number of this step's loader, and how many batches that has given before."""
        page = self._find_page(cursor)
        self._latest_page = page
        step = cursor.position - page.start
        loader = int(page.loader_of_step[step])
        earlier_in_page = np.count_nonzero(page.loader_of_step[:step] == loader)
        return loader, int(page.batches_before[loader] + earlier_in_page)

    def count_batches_before(self, cursor: Cursor) -> Array:
        """For each loader: how many batches it has given before a cursor."""
        page = self._find_page(cursor)
        earlier_in_page = page.loader_of_step[: cursor.position - page.start]
        return page.batches_before + np.bincount(earlier_in_page, minlength=len(self.lengths))

    def _find_page(self, cursor: Cursor) -> _Page:
        """Go forward to the cursor's page, from the latest one or else from the epoch's first."""
        epoch = cursor.epoch
        position = cursor.position
        page = self._latest_page
        if page is None or page.epoch != epoch or page.start > position:
            page = self._draw_page(epoch, 0, self._batches_before_epoch(epoch))
        while position >= page.stop:
            batches_in_page = np.bincount(page.loader_of_step, minlength=len(self.lengths))
            page = self._draw_page(epoch, page.stop, page.batches_before + batches_in_page)
        return page

    def _batches_before_epoch(self, epoch: int) -> Array:
        periods, epoch_in_period = divmod(epoch, _PERIOD)
        in_whole_periods = periods * self._batch_counts.sum(axis=0)
        return np.asarray(in_whole_periods + self._batch_counts[:epoch_in_period].sum(axis=0))

    def _draw_page(self, epoch: int, start: int, batches_before: Array) -> _Page:
        """Shuffle the epoch's batches, which are numbered through one loader after another."""
        steps = np.arange(start, min(start + _STEPS_PER_PAGE, self.num_positions))
        batches = randomness.shuffled_items(
            randomness.make_key("mixture", self._seed, epoch), steps, self.num_positions
        )
        loader_ends = self._batch_counts[epoch % _PERIOD].cumsum()
        return _Page(epoch, start, loader_ends.searchsorted(batches, "right"), batches_before)


def _share_steps(num_steps: int, weights: Sequence[float], seed: int) -> Array:
    """Count each loader's batches (columns) in each epoch of the period (rows).

    The loaders' exact shares are laid end to end. Each epoch adds its own offset, of less than one
    step, to the edges between them, and rounds those down.
    """
    running_totals = list(itertools.accumulate(Fraction(weight) for weight in weights))
    # Edges and offsets are counted in units of 1 / _PERIOD steps.
    share_ends = [total * num_steps * _PERIOD // running_totals[-1] for total in running_totals]
    edges = int64_array([0, *share_ends])
    first_offset = randomness.make_key("shares", seed) % _PERIOD
    offsets = (first_offset + np.arange(_PERIOD) * _STRIDE) % _PERIOD
    rounded_edges = (edges + offsets[:, None]) // _PERIOD
    return np.diff(rounded_edges)
