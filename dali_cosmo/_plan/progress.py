"""Where the next pass starts, and what a checkpoint saves: guarantees 5 and 6 of docs/api.md.

A *pass* is one `for` loop over the loader.
"""

from dali_cosmo._plan.plan import Cursor, Plan


class Progress:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.era = 0  # counts calls of `load`; passes begun before the latest one are ignored
        self.next_start = self.checkpoint = Cursor(0, 0)
        self._last_set: int | None = None

    def load(self, cursor: Cursor) -> None:
        self.era, self._last_set = self.era + 1, None
        self.next_start = self.checkpoint = cursor

    def would_repeat(self, epoch: int) -> bool:
        """Whether `set_epoch(epoch)` would repeat batches, as several passes followed the last."""
        return self._last_set is not None and self._last_set < epoch < self.next_start.epoch

    def set_epoch(self, epoch: int) -> None:
        # Only a loaded position makes the next pass start inside an epoch.
        self.load(self.next_start if epoch == self.next_start.epoch else Cursor(epoch, 0))
        self._last_set = epoch

    def begin(self) -> Cursor:
        start = self.next_start
        if not self._plan.steps_from(start.position):  # loaded with less than a batch to go
            self.load(Cursor(start.epoch + 1, 0))
        return start

    def delivered(self, batch: Cursor, era: int) -> None:
        if era == self.era:
            self.checkpoint = self._plan.after(batch)
            self.next_start = max(self.next_start, Cursor(batch.epoch + 1, 0))
