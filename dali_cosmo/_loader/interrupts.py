"""Lets a thread notice Ctrl-C while the main thread is in C++ code that waits for it.

Python raises KeyboardInterrupt only when the main thread comes back, but it notes each signal at
once in its wake-up descriptor. We take that descriptor only if nobody else has.
"""

import contextlib
import functools
import os
import signal


@functools.cache
def _listening_end() -> int | None:
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with contextlib.suppress(ValueError):  # not on the main thread
        earlier = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        if earlier == -1:
            return reading
        signal.set_wakeup_fd(earlier)
    os.close(reading)
    os.close(writing)
    return None


def was_interrupted() -> bool:
    """Whether Ctrl-C was pressed since the last call. The first call starts to listen."""
    descriptor = _listening_end()
    try:
        signals = b"" if descriptor is None else os.read(descriptor, 4096)
    except BlockingIOError:
        return False
    will_raise = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return signal.SIGINT in signals and will_raise


def raise_if_interrupted() -> None:
    if was_interrupted():
        raise InterruptedError("Interrupted while waiting for a read.")
