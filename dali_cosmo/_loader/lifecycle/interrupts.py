"""Lets another thread notice Ctrl-C while the main thread is in C++ code that waits for it.

That is how TensorFlow waits for a batch. Python raises KeyboardInterrupt only when the main thread
comes back, but it at once writes each signal's number to its *wake-up descriptor*, if one is set
(see `signal.set_wakeup_fd`). We set a pipe as that descriptor, and the other thread polls it. We do
so only if nobody else has set one, and unset it with the last loader.
"""

import contextlib
import functools
import os
import signal
from collections.abc import Callable
from typing import NamedTuple

_NO_DESCRIPTOR = -1
_MOST_SIGNALS_READ = 4096  # each is one byte

_listeners: set[object] = set()  # a token for each call of `listen` that has not been stopped


class _Pipe(NamedTuple):
    """The descriptors of the pipe to which Python writes signals."""

    read_end: int
    write_end: int


def listen() -> Callable[[], None]:
    """Start listening for Ctrl-C, and return the function that stops it.

    A TensorFlow loader listens from its start until it is closed, and not only while it waits.
    """
    token = object()
    _listeners.add(token)
    _replace_wakeup_descriptor(_NO_DESCRIPTOR, _get_pipe().write_end)

    def stop_listening() -> None:
        _listeners.discard(token)
        if not _listeners:
            _replace_wakeup_descriptor(_get_pipe().write_end, _NO_DESCRIPTOR)

    return stop_listening


def was_interrupted() -> bool:
    """Whether Ctrl-C was pressed since the last call, unless the program handles that itself.

    This empties the pipe. So the loader also calls it before each batch, to forget an old Ctrl-C.
    """
    try:
        signal_numbers = os.read(_get_pipe().read_end, _MOST_SIGNALS_READ)
    except BlockingIOError:  # the pipe is empty
        return False
    will_python_raise = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return signal.SIGINT in signal_numbers and will_python_raise


def raise_if_interrupted() -> None:
    """End a wait for a batch after Ctrl-C. The prefetcher calls this as its `while_waiting`."""
    if was_interrupted():
        raise InterruptedError("Interrupted while waiting for a read.")


@functools.cache
def _get_pipe() -> _Pipe:
    """The process's one pipe, which is made at its first use."""
    read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    return _Pipe(read_end, write_end)


def _replace_wakeup_descriptor(old: int, new: int) -> None:
    """Change the wake-up descriptor from `old` to `new`. If it is someone else's, it stays."""
    with contextlib.suppress(ValueError):  # only the main thread may set it
        # Setting it is the only way to learn what it was.
        previous = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
        if previous not in (old, new):
            signal.set_wakeup_fd(previous)


def _stop_listening_in_child() -> None:
    """After a fork, let go of the parent's pipe, or the child's signals would reach it."""
    if _listeners:
        _replace_wakeup_descriptor(_get_pipe().write_end, _NO_DESCRIPTOR)
    _listeners.clear()
    _get_pipe.cache_clear()


os.register_at_fork(after_in_child=_stop_listening_in_child)
