"""Locks on ranges of a file's bytes, by which the threads and ranks of a node share work.

They are Linux's "open file description" locks. These end when their holder is killed, and unlike
POSIX's they also keep out other threads of the same process.
"""

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Job = TypeVar("Job")

_F_OFD_SETLK = 37  # conda's Python is built without these names
_F_OFD_SETLKW = 38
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

    @classmethod
    def on_open_file(cls, file_descriptor: int) -> "RangeLocks":
        """Open the file again, since a duplicate of its descriptor would share its locks."""
        return cls(f"/proc/self/fd/{file_descriptor}")

    def try_lock(self, start: int, length: int = 1, is_shared: bool = False) -> bool:
        """False if another holder has any of these bytes. They need not exist."""
        try:
            self._set(fcntl.F_RDLCK if is_shared else fcntl.F_WRLCK, start, length)
        except (BlockingIOError, PermissionError):
            return False
        return True

    @contextlib.contextmanager
    def waiting_for(self, byte: int) -> Iterator[None]:
        """Hold one byte's lock inside the `with`, however long it takes to get."""
        self._set(fcntl.F_WRLCK, byte, 1, _F_OFD_SETLKW)
        try:
            yield
        finally:
            self._set(fcntl.F_UNLCK, byte, 1)

    def close(self) -> None:
        try:
            self._set(fcntl.F_UNLCK, 0, _TO_THE_END)  # a forked child may have the descriptor too
        finally:
            self.leave()

    def leave(self) -> None:
        """Close the file, but let a parent or child that shares the locks keep them."""
        os.close(self.file_descriptor)

    def _set(self, kind: int, start: int, length: int, command: int = _F_OFD_SETLK) -> None:
        fcntl.fcntl(self.file_descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))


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
