"""On slow storage a file's check is a round trip, so of a batch's slices only the last makes it."""

import collections
from collections.abc import Iterable

from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.open_files import OpenFile


class LastCheck:
    """Shared by the slices of one field in one batch, if they read the same few files."""

    def __init__(self, slices: int) -> None:
        self._others = collections.deque(range(slices - 1))  # its `pop` needs no lock
        self._files: set[OpenFile] = set()

    def fails_after(self, files: Iterable[OpenFile]) -> bool:
        """Note that a slice has read these files. The last slice checks them all."""
        self._files.update(files)
        try:
            self._others.pop()
        except IndexError:
            return not all(map(_passes, self._files))
        return False


def _passes(file: OpenFile) -> bool:
    try:
        file.check()
    except (Unreadable, OSError):
        return False
    return True
