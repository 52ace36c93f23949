"""The seam for places that hold files. A new store is one module, and a line in `stores.py`."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from dali_cosmo._arrays import Array


class Status(NamedTuple):
    size: int
    modified: int  # differs once the content does
    changed: int  # differs also after a change that keeps the content, such as chmod


class Store(Protocol):
    """Its failures are OSErrors, and FileNotFoundError only if there surely is no such file.

    Those with EIO or ESTALE are tried again. Any thread may use it.
    """

    def absolute(self, path: str) -> str:
        """The one spelling of this path."""

    def exists(self, path: str) -> bool: ...

    def is_folder(self, path: str) -> bool: ...

    def can_list(self, path: str) -> bool:
        """If not, `glob` and `below` are never asked."""

    def glob(self, folder: str, pattern: str) -> list[str]:
        """The files and folders that match, relative to the folder."""

    def below(self, folder: str) -> Mapping[str, Status]:
        """Every file, at any depth, by its whole path."""

    def status(self, path: str) -> Status:
        """That of a folder, whose path then ends in a slash, changes with the names in it."""

    def is_slow(self, path: str) -> bool:
        """Whether each read is a round trip, so that many should be in flight."""

    def fetch(self, path: str, start: int, stop: int) -> tuple[Array, Status]:
        """These bytes, unless the file ends first, and the status of the file that gave them."""
