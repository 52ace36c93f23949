"""Keeps our CUDA calls out of the way while the program captures a CUDA graph.

A capture in the default mode fails if any thread waits for the GPU or frees memory meanwhile. So
our threads use CUDA only inside `calling_cuda`, which `paused` shuts. A finalizer may run on any
thread at any time, and cannot wait: `outside_captures` postpones its work instead.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator


class _Gate:
    """Lets in any number of threads that call CUDA, or one that pauses them all.

    A pause shuts it only once it is empty, since a thread inside may wait for one that has yet to
    enter: DALI's callback waits for a reading thread, which may have to pin memory.
    """

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.callers: list[int] = []  # the threads inside, once for each time that they entered
        self.pauser: int | None = None
        self.postponed: collections.deque[Callable[[], None]] = collections.deque()
        self.capture_tests: list[Callable[[], bool]] = []

    def leave(self) -> None:
        with self.changed:
            self.callers.remove(threading.get_ident())
            self.changed.notify_all()


_gate = _Gate()
_of_the_parent: list[_Gate] = []  # never released, since the work in them is another process's


def _open_a_new_gate() -> None:
    global _gate
    _of_the_parent.append(_gate)
    _gate = _Gate()


os.register_at_fork(after_in_child=_open_a_new_gate)


def look_out_for(is_capturing: Callable[[], bool]) -> None:
    """Take a framework's way to tell of a capture, for those that begin without `paused`."""
    _gate.capture_tests.append(is_capturing)


def require_unpaused() -> None:
    if _gate.pauser == threading.get_ident():
        raise RuntimeError("No batch can be taken inside `paused()`. Take it before, or after.")


@contextlib.contextmanager
def calling_cuda() -> Iterator[None]:
    """Wait for the end of any pause, and hold off the next."""
    require_unpaused()
    with _gate.changed:
        _gate.changed.wait_for(lambda: _gate.pauser is None)
        _gate.callers.append(threading.get_ident())
    try:
        yield
    finally:
        _gate.leave()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Wait until none of our threads calls CUDA, and keep it so. Pauses may nest."""
    thread = threading.get_ident()
    if _gate.pauser == thread:
        yield
        return
    try:
        with _gate.changed:
            _gate.changed.wait_for(lambda: _gate.pauser is None and not _gate.callers)
            _gate.pauser = thread
        yield
    finally:
        with _gate.changed:
            if _gate.pauser == thread:  # Ctrl-C may have ended the wait
                _gate.pauser = None
                _gate.changed.notify_all()
        catch_up()


def outside_captures(clean_up: Callable[[], None]) -> None:
    """Run it now if that is safe, and otherwise after the pause or with a later batch."""
    with _entered_if_safe() as is_safe:
        if not is_safe:
            _gate.postponed.append(clean_up)
            return
        clean_up()
    catch_up()


def catch_up() -> None:
    """Run what was postponed, if that is safe now."""
    while _gate.postponed:
        with _entered_if_safe() as is_safe:
            if not is_safe:
                return
            try:
                clean_up = _gate.postponed.popleft()
            except IndexError:  # another thread took it
                return
            clean_up()


@contextlib.contextmanager
def _entered_if_safe() -> Iterator[bool]:
    thread = threading.get_ident()
    # If so, a finalizer has interrupted our own code, whose locks the clean-up may need.
    is_reentering = thread in _gate.callers or _gate.changed._is_owned()  # type: ignore[attr-defined]
    with _gate.changed:
        may_enter = _gate.pauser is None and not is_reentering
        if may_enter:
            _gate.callers.append(thread)
    try:
        yield may_enter and not any(is_capturing() for is_capturing in _gate.capture_tests)
    finally:
        if may_enter:
            _gate.leave()
