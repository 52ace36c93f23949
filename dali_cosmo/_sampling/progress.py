"""Where the next pass starts, and what a checkpoint saves: guarantees 5 and 6 of docs/api.md.

A *pass* is one `for` loop over the loader. One that is left after a single batch is a *look*, and
uses up no epoch, since the other ranks may not have taken it. A pass cannot know at its start that
it will be a look. So the first two in a row begin with the same batch, and each later one begins
with the next; if that one goes on, it gives the batch that it skipped in the other's place.
"""

from collections.abc import Iterator

from dali_cosmo._sampling.plan import Cursor, Schedule


class Progress:
    def __init__(self, plan: Schedule) -> None:
        self.plan = plan
        self.era = 0  # counts calls of `load`; passes begun before the latest one are ignored
        self.looks = 0  # since the last longer pass
        self.next_start = self.checkpoint = Cursor(0, 0)
        self._last_set: int | None = None

    def load(self, cursor: Cursor) -> None:
        self.era, self.looks, self._last_set = self.era + 1, 0, None
        self.next_start = self.checkpoint = cursor

    def would_repeat(self, epoch: int) -> bool:
        """Whether `set_epoch(epoch)` would repeat batches, as several passes followed the last."""
        return self._last_set is not None and self._last_set < epoch < self.next_start.epoch

    def set_epoch(self, epoch: int) -> None:
        # Only a loaded position makes the next pass start inside an epoch.
        self.load(self.next_start if epoch == self.next_start.epoch else Cursor(epoch, 0))
        self._last_set = epoch


class Pass:
    def __init__(self, progress: Progress) -> None:
        self._progress, self._plan, self.start = progress, progress.plan, progress.next_start
        if not self._plan.steps_from(self.start.position):  # loaded with less than a batch to go
            progress.load(Cursor(self.start.epoch + 1, 0))
        self._era, self.steps = progress.era, 0
        self._skipped = max(0, progress.looks - 1) * self._plan.is_training

    @property
    def _is_current(self) -> bool:
        return self._era == self._progress.era

    def disown(self) -> None:
        """Let nothing that this pass delivers count."""
        self._era = -1

    def cursors(self, epochs: int | None) -> Iterator[Cursor]:
        for step, cursor in enumerate(self._plan.cursors(self.start, epochs)):
            if self._skipped and step in (0, self._skipped):
                cursor = self._plan.after(self.start, self._skipped - step)
            yield cursor

    def delivered(self) -> None:
        self.steps += 1
        if self._is_current and self.steps == 1:
            self._progress.checkpoint = self._plan.after(self.start, self._skipped + 1)
            self._progress.looks += 1
        else:
            self.use_up()

    def use_up(self) -> None:
        """Count the epochs of the batches so far as used."""
        if self._is_current and self.steps:
            progress, last = self._progress, self._plan.after(self.start, self.steps - 1)
            progress.looks, progress.checkpoint = 0, self._plan.after(self.start, self.steps)
            progress.next_start = max(progress.next_start, Cursor(last.epoch + 1, 0))
