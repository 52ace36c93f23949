"""A file's size and times when it was catalogued, by which a later change is noticed."""

from typing import NamedTuple

from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.store import Status
from dali_cosmo._storage.stores import store_of


class Stamp(NamedTuple):
    path: str
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: str) -> "Stamp":
        return cls(path, *store_of(path).status(path))

    def is_current(self) -> bool:
        """Whether caches of the file may be trusted. Unlike `check`, this fails after a chmod."""
        try:
            return store_of(self.path).status(self.path) == self[1:]
        except OSError:
            return False

    def check(self, found: Status | None = None) -> None:
        """Raise if the file has changed: an open one with this status, or else that at the path."""
        try:
            found = found or store_of(self.path).status(self.path)
        except FileNotFoundError:
            raise Unreadable(f"{self.path} was deleted or moved. Put it back.") from None
        if (found.size, found.modified) != (self.size, self.modified):
            sizes = f" (it had {self.size:,} bytes, now {found.size:,})"
            raise Unreadable(
                f"{self.path} has changed since it was catalogued"
                f"{sizes * (found.size != self.size)}. Leave files alone while they are read, "
                "or build a new loader."
            )
