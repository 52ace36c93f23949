"""Has Lightning load the loaders' states where it would forget to.

It loads them when it first sets up its data. If a module reads `estimated_stepping_batches`, that
is before the checkpoint is restored, and the states stay pending for ever.
"""

import sys
from types import FrameType

_CALLS_SEARCHED = 5


def load_pending_states() -> None:
    """Call this from `set_epoch`, which Lightning's fit loop calls before each epoch."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_CALLS_SEARCHED):
        if frame is None:
            return
        if frame.f_globals.get("__name__", "").endswith("loops.fit_loop"):
            # It does nothing unless states are pending.
            if load := getattr(frame.f_locals.get("self"), "_load_combined_loader_states", None):
                load()
            return
        frame = frame.f_back
