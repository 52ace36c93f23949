"""Tracks where a loader's next pass starts, and which cursor a checkpoint saves.

This implements guarantees 5 and 6 of docs/api.md. A *pass* is one `for` loop over the loader. One
that is left after a single batch, as by `next(iter(loader))`, is a *peek*. It uses up no epoch,
since the other ranks may not have taken it.

A pass cannot know at its start that it will be a peek. So after one peek the next pass begins with
the same batch, and after each further one it begins one batch later. If such a pass goes on, it
gives the epoch's first batch in the place of the one that it began with. In training:

    peeks before it    the batches of a pass
    0 or 1             0 1 2 3 4
    2                  1 0 2 3 4
    3                  2 1 0 3 4
"""

from collections.abc import Iterator

from dali_cosmo._sampling.plan import Cursor, Schedule


class Progress:
    """How far a loader has come. Its passes update it."""

    def __init__(self, plan: Schedule) -> None:
        self.plan = plan
        self.generation = 0  # counts calls of `load`; passes begun before the latest are ignored
        self.peeks = 0  # since the last longer pass
        self.next_start = Cursor(0, 0)  # of the next pass
        self.checkpoint = Cursor(0, 0)  # of the batch after the last that was delivered
        self._epoch_last_set: int | None = None

    def load(self, cursor: Cursor) -> None:
        """Make the next pass start at a cursor, whatever the passes so far go on to deliver."""
        self.generation += 1
        self.peeks = 0
        self.next_start = cursor
        self.checkpoint = cursor
        self._epoch_last_set = None

    def would_repeat(self, epoch: int) -> bool:
        """Whether `set_epoch(epoch)` would repeat batches, as several passes followed the last."""
        if self._epoch_last_set is None:
            return False
        return self._epoch_last_set < epoch < self.next_start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass deliver this epoch: from its start, or from a loaded place in it."""
        if epoch == self.next_start.epoch:
            self.load(self.next_start)
        else:
            self.load(Cursor(epoch, 0))
        self._epoch_last_set = epoch


class Pass:
    """One loop over a loader: it lists the cursors to deliver, and records their delivery."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._plan = progress.plan
        self.start = progress.next_start
        self.steps = 0  # delivered so far
        if self._plan.steps_from(self.start.position) == 0:
            # A state was loaded with less than a batch to go.
            progress.load(Cursor(self.start.epoch + 1, 0))
        self._generation: int | None = progress.generation
        self._step_given_first = 0
        if self._plan.is_training:
            self._step_given_first = max(0, progress.peeks - 1)

    @property
    def _is_current(self) -> bool:
        """Whether this pass still counts towards the loader's progress."""
        return self._generation == self._progress.generation

    def disown(self) -> None:
        """Let nothing that this pass delivers count."""
        self._generation = None

    def cursors(self, epochs: int | None) -> Iterator[Cursor]:
        """Yield the cursors of the pass, for so many epochs or for ever."""
        for step, cursor in enumerate(self._plan.cursors(self.start, epochs)):
            if self._step_given_first == 0:
                yield cursor
            elif step == 0:
                yield self._plan.advance(self.start, self._step_given_first)
            elif step == self._step_given_first:
                yield self.start
            else:
                yield cursor

    def record_delivery(self) -> None:
        """Record that one more batch has reached the user."""
        self.steps += 1
        if self._is_current and self.steps == 1:
            # It counts as a peek until a second batch follows, or the pass runs to its end.
            self._progress.checkpoint = self._plan.advance(self.start, self._step_given_first + 1)
            self._progress.peeks += 1
        else:
            self.use_up_epochs()

    def use_up_epochs(self) -> None:
        """Count the epochs of the batches so far as used, so the next pass starts after them."""
        if not self._is_current or self.steps == 0:
            return
        progress = self._progress
        last_delivered = self._plan.advance(self.start, self.steps - 1)
        progress.peeks = 0
        progress.checkpoint = self._plan.advance(self.start, self.steps)
        progress.next_start = max(progress.next_start, Cursor(last_delivered.epoch + 1, 0))
