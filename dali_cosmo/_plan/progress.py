"""Where the next pass starts, and what a checkpoint would say: guarantees 5 and 6."""

from dali_cosmo._plan.plan import Cursor, Plan


class Progress:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.era = 0  # counts loads; only a pass begun since the latest may move the place
        self.next_start = self.checkpoint = Cursor(0, 0)

    def load(self, cursor: Cursor) -> None:
        self.era += 1
        self.next_start = self.checkpoint = cursor

    def set_epoch(self, epoch: int) -> None:
        # Only a loaded position makes the next pass start inside an epoch.
        self.load(self.next_start if epoch == self.next_start.epoch else Cursor(epoch, 0))

    def begin(self) -> Cursor:
        start = self.next_start
        if not self._plan.steps_from(start.position):  # loaded with less than a batch to go
            self.load(Cursor(start.epoch + 1, 0))
        return start

    def delivered(self, batch: Cursor, era: int) -> None:
        if era == self.era:
            self.checkpoint = self._plan.after(batch)
            self.next_start = max(self.next_start, Cursor(batch.epoch + 1, 0))
