"""The seam for places that hold files. A new store is one module, and a line in `stores.py`."""

from collections.abc import Iterable
from typing import IO, NamedTuple, Protocol


class Status(NamedTuple):
    size: int
    modified: int  # differs once the content does
    changed: int  # differs also after a change that keeps the content, such as chmod


class Handle(Protocol):
    """An open file, which closes with its last reference. Any thread may use it.

    The read kernel takes the first way to its bytes that there is: memory, descriptor, `read_into`.
    """

    @property
    def address(self) -> int:
        """Where the whole file lies in memory, or 0."""

    @property
    def descriptor(self) -> int:
        """For `pread`, or -1."""

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill the buffer, unless the file ends first, and give the count of bytes."""

    def status(self) -> Status:
        """Of the file that was opened. Raises OSError if a read from `address` has failed."""


class Store(Protocol):
    """Its failures are OSErrors. Those with EIO or ESTALE are tried again."""

    def absolute(self, path: str) -> str:
        """The one spelling of this path."""

    def exists(self, path: str) -> bool: ...

    def is_folder(self, path: str) -> bool: ...

    def glob(self, folder: str, pattern: str) -> Iterable[str]:
        """The paths that match, relative to the folder."""

    def status(self, path: str) -> Status: ...

    def is_slow(self, path: str) -> bool:
        """Whether each read is a round trip, so that many should be in flight."""

    def open(self, path: str, size: int, use_mmap: bool | None) -> Handle:
        """For the read kernel."""

    def as_file(self, path: str) -> IO[bytes]:
        """For a format, to read its metadata from."""
