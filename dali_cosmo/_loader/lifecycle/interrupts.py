"""Lets a thread notice Ctrl-C while the main thread is in C++ code that waits for it.

Python raises KeyboardInterrupt only when the main thread comes back, but it notes each signal at
once in its wake-up descriptor. We take that descriptor only if nobody else has, and give it back
with the last loader.
"""

import contextlib
import functools
import os
import signal
from collections.abc import Callable

_listeners: set[object] = set()


@functools.cache
def _pipe() -> tuple[int, int]:
    return os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)


def _swap(expected: int, new: int) -> None:
    with contextlib.suppress(ValueError):  # only the main thread may
        found = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
        if found not in (expected, new):
            signal.set_wakeup_fd(found)


def listen() -> Callable[[], None]:
    """Start listening for Ctrl-C, and return the function that stops it."""
    _listeners.add(listener := object())
    _swap(-1, _pipe()[1])

    def stop() -> None:
        _listeners.discard(listener)
        if not _listeners:
            _swap(_pipe()[1], -1)

    return stop


def _stop_in_child() -> None:
    if _listeners:  # or the child's signals would reach its parent's pipe
        _swap(_pipe()[1], -1)
    _listeners.clear()
    _pipe.cache_clear()


os.register_at_fork(after_in_child=_stop_in_child)


def was_interrupted() -> bool:
    """Whether Ctrl-C was pressed since the last call."""
    try:
        signals = os.read(_pipe()[0], 4096)
    except BlockingIOError:
        return False
    will_raise = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return signal.SIGINT in signals and will_raise


def raise_if_interrupted() -> None:
    if was_interrupted():
        raise InterruptedError("Interrupted while waiting for a read.")
