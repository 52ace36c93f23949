"""Locks on ranges of a file's bytes, by which the threads and ranks of a node share work.

They are Linux's "open file description" locks. These end when their holder is killed, and unlike
POSIX's they also keep out other threads of the same process. A holder may be suspended for good, as
by Ctrl-Z, so nothing here waits without a limit.
"""

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from dali_cosmo._os import forks

Job = TypeVar("Job")

_F_OFD_GETLK = 36  # conda's Python is built without these names
_F_OFD_SETLK = 37
_FLOCK = struct.Struct("hhqqi4x")  # the lock's type, whence, start, length and process
_TO_THE_END = 0  # as a length

_FIRST_PAUSE_SECONDS = 0.0002
_PAUSE_GROWTH = 1.25
_LONGEST_PAUSE_SECONDS = 0.05


class RangeLocks:
    """One holder of locks on a file. Close it to release them all."""

    def __init__(self, path: str | os.PathLike[str], create: bool = False) -> None:
        flags = os.O_RDWR
        if create:
            flags |= os.O_CREAT
        self.file_descriptor = os.open(path, flags, 0o600)
        forks.keep_from_children(self.file_descriptor)

    @classmethod
    def on_open_file(cls, file_descriptor: int) -> "RangeLocks":
        """Open the file again, since a duplicate of its descriptor would share its locks."""
        return cls(f"/proc/self/fd/{file_descriptor}")

    def try_lock(self, start: int, length: int = 1, is_shared: bool = False) -> bool:
        """False if another holder has any of these bytes. They need not exist."""
        try:
            self._call(_F_OFD_SETLK, fcntl.F_RDLCK if is_shared else fcntl.F_WRLCK, start, length)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def is_held_by_another(self, byte: int) -> bool:
        kind, *_ = _FLOCK.unpack(self._call(_F_OFD_GETLK, fcntl.F_WRLCK, byte, 1))
        return bool(kind != fcntl.F_UNLCK)

    @contextlib.contextmanager
    def holding(self, byte: int, patience_seconds: float) -> Iterator[None]:
        """Hold one byte's lock inside the `with`. Raises TimeoutError if it stays another's."""
        if work_or_wait([byte], lambda _: [] if self.try_lock(byte) else [byte], patience_seconds):
            raise TimeoutError("a process that seems to be suspended holds its lock")
        try:
            yield
        finally:
            self._call(_F_OFD_SETLK, fcntl.F_UNLCK, byte, 1)

    def close(self) -> None:
        try:  # a child that is just starting another program may have the descriptor too
            self._call(_F_OFD_SETLK, fcntl.F_UNLCK, 0, _TO_THE_END)
        finally:
            forks.close(self.file_descriptor)

    def _call(self, command: int, kind: int, start: int, length: int) -> bytes:
        request = _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
        return fcntl.fcntl(self.file_descriptor, command, request)


def work_or_wait(
    jobs: Iterable[Job], try_jobs: Callable[[list[Job]], list[Job]], patience_seconds: float
) -> list[Job]:
    """Call `try_jobs`, which returns the jobs that are left, until none is.

    It does some of those whose locks it can get. The others' holders may be stopped for good, so
    after so long without progress the jobs that are still left are returned.
    """
    remaining = list(jobs)
    pause = _FIRST_PAUSE_SECONDS
    last_progress = time.monotonic()
    while remaining:
        count_before = len(remaining)
        remaining = try_jobs(remaining)
        if len(remaining) < count_before:
            pause = _FIRST_PAUSE_SECONDS
            last_progress = time.monotonic()
        elif time.monotonic() - last_progress >= patience_seconds:
            break
        else:
            time.sleep(pause)
            pause = min(_PAUSE_GROWTH * pause, _LONGEST_PAUSE_SECONDS)
    return remaining
