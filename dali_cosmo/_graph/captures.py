"""Keeps our CUDA calls out of the way while the program captures a CUDA graph.

A capture in the default mode fails if any thread waits for the GPU or frees memory meanwhile. So
our threads use CUDA only inside `calling_cuda`, which blocks while the program is inside `paused`.
A finalizer may run on any thread at any time, and cannot block: it goes through
`run_outside_captures`, which postpones its work instead.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator


class _Gate:
    """Lets in either any number of threads that call CUDA, or one thread that pauses them all.

    A pause shuts the gate only once it is empty, since a thread inside may wait for one that has
    yet to enter: DALI's callback waits for a reading thread, which may have to pin memory.
    """

    def __init__(self) -> None:
        self.changed = threading.Condition()  # guards the next two
        self.callers: list[int] = []  # the threads inside, once for each time that they entered
        self.pauser: int | None = None  # the thread that is inside `paused`
        self.postponed_clean_ups: collections.deque[Callable[[], None]] = collections.deque()
        self.capture_detectors: list[Callable[[], bool]] = []

    def leave(self) -> None:
        with self.changed:
            self.callers.remove(threading.get_ident())
            self.changed.notify_all()


_gate = _Gate()
# The gates from before a fork. They are never released, since their clean-ups are the parent's.
_inherited_gates: list[_Gate] = []


def _replace_gate_after_fork() -> None:
    global _gate
    _inherited_gates.append(_gate)
    _gate = _Gate()


os.register_at_fork(after_in_child=_replace_gate_after_fork)


def add_capture_detector(is_capturing: Callable[[], bool]) -> None:
    """Register a framework's way to detect a capture, for those that begin without `paused`."""
    _gate.capture_detectors.append(is_capturing)


def require_unpaused() -> None:
    """Raise if this thread is inside `paused`, where it would wait for itself forever."""
    if _gate.pauser == threading.get_ident():
        raise RuntimeError("No batch can be taken inside `paused()`. Take it before, or after.")


@contextlib.contextmanager
def calling_cuda() -> Iterator[None]:
    """Wait for the end of any pause, and hold off the next while the `with` lasts."""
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
            if _gate.pauser == thread:  # it is not if Ctrl-C has ended the wait
                _gate.pauser = None
                _gate.changed.notify_all()
        run_postponed()


def run_outside_captures(clean_up: Callable[[], None]) -> None:
    """Run `clean_up` now if that is safe, and otherwise after the pause or with a later batch."""
    with _try_to_enter() as is_safe:
        if not is_safe:
            _gate.postponed_clean_ups.append(clean_up)
            return
        clean_up()
    run_postponed()


def run_postponed() -> None:
    """Run the postponed clean-ups, for as long as that is safe."""
    while _gate.postponed_clean_ups:
        with _try_to_enter() as is_safe:
            if not is_safe:
                return
            try:
                clean_up = _gate.postponed_clean_ups.popleft()
            except IndexError:  # another thread took it
                return
            clean_up()


@contextlib.contextmanager
def _try_to_enter() -> Iterator[bool]:
    """Enter the gate without waiting for a pause to end. Yields whether a clean-up may run."""
    thread = threading.get_ident()
    # If either is true, a finalizer has interrupted our code, whose locks the clean-up may need.
    is_inside = thread in _gate.callers
    holds_the_lock = _gate.changed._is_owned()  # type: ignore[attr-defined]
    with _gate.changed:
        has_entered = _gate.pauser is None and not is_inside and not holds_the_lock
        if has_entered:
            _gate.callers.append(thread)
    if not has_entered:
        yield False
        return
    try:
        yield not any(is_capturing() for is_capturing in _gate.capture_detectors)
    finally:
        _gate.leave()
