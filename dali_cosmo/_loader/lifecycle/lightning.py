"""Has PyTorch Lightning load the loaders' saved states where it would forget to.

Lightning's fit loop loads them when it first sets up its data. If a module reads
`trainer.estimated_stepping_batches`, that happens before the checkpoint is restored. The states
then stay pending for ever, and a resumed epoch would repeat its batches.
"""

import sys
from types import FrameType

_CALLERS_SEARCHED = 5


def load_pending_states() -> None:
    """If Lightning's fit loop is among the callers, have it load any states that are pending.

    Call this straight from `set_epoch`, which that loop calls before each epoch. A loader is given
    no reference to the loop, so it is looked for on the stack.
    """
    frame: FrameType | None = sys._getframe(2)  # that of the caller of `set_epoch`
    for _ in range(_CALLERS_SEARCHED):
        if frame is None:
            return
        module_name = frame.f_globals.get("__name__", "")
        if module_name.endswith("loops.fit_loop"):
            fit_loop = frame.f_locals.get("self")
            # The method is private, so another release may lack it.
            load_states = getattr(fit_loop, "_load_combined_loader_states", None)
            if load_states:
                load_states()  # it does nothing unless states are pending
            return
        frame = frame.f_back
