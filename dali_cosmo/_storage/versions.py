"""A file's size and times when it was catalogued, by which a later change is noticed."""

from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._storage.failures import CUT_SHORT, Denied, RequestFailed, Unreadable
from dali_cosmo._storage.stores.registry import store_of
from dali_cosmo._storage.stores.store import Status

_ABSENT = -1


class FileVersion(NamedTuple):
    path: str
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: str) -> "FileVersion":
        return cls(path, *store_of(path).status(path))

    @classmethod
    def of_absent(cls, path: str) -> "FileVersion":
        """For a file whose absence counts, as that of a Zarr store's chunk does."""
        return cls(path, _ABSENT, 0, 0)

    def fetch(self, start: int, stop: int) -> Array:
        """Exactly these bytes, of the file as it was catalogued."""
        if not 0 <= start <= stop <= self.size:
            raise Unreadable(CUT_SHORT)
        if start == stop:
            return np.empty(0, np.uint8)
        try:
            found, status = store_of(self.path).fetch(self.path, start, stop)
        except OSError as error:
            if not isinstance(error, RequestFailed) or "416" in str(error):
                self.check()  # it may be gone, or shorter
            raise
        self.check(status)
        if len(found) != stop - start:
            raise Unreadable(CUT_SHORT)
        return found

    def is_current(self) -> bool:
        """Whether caches of the file may be trusted. Unlike `check`, this fails after a chmod."""
        try:
            return store_of(self.path).status(self.path) == self[1:]
        except RequestFailed as error:
            if isinstance(error, Denied) and self.size == _ABSENT:
                return True
            raise
        except OSError:
            return self.size == _ABSENT

    def check(self, found: Status | None = None) -> None:
        """Raise if the file has changed: an open one with this status, or else that at the path."""
        try:
            found = found or store_of(self.path).status(self.path)
        except (FileNotFoundError, NotADirectoryError, Denied) as error:
            if self.size == _ABSENT:
                return
            if isinstance(error, Denied):
                raise
            raise Unreadable(f"{self.path} was deleted or moved. Put it back.") from None
        if (found.size, found.modified) != (self.size, self.modified):
            sizes = f" (it had {self.size:,} bytes, now {found.size:,})"
            raise Unreadable(
                f"{self.path} has changed since it was catalogued"
                f"{sizes * (found.size != self.size >= 0)}. Leave files alone while they are read, "
                "or build a new loader."
            )
