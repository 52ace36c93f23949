"""The interface of a place that holds files. A new store subclasses it, and joins `registry.py`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from dali_cosmo._arrays import Array


class Status(NamedTuple):
    """A file's size in bytes, and two numbers by which a change to it is noticed.

    For a local file these are its mtime and ctime in nanoseconds. For a remote one they are a hash
    of its ETag, and its Last-Modified in nanoseconds.
    """

    size: int
    modified: int  # differs once the content does
    changed: int  # differs also after a change that keeps the content, such as chmod


class Store(ABC):
    """One place that holds files, with the settings for reaching it. Thread-safe.

    There is a store for the local file system, one for each bucket, and one for each web server.
    A *key* names a file or folder in a store. Locally it is the file's path. Elsewhere it is the
    path of the file's URL, with its leading slash: "/runs/a.h5" for s3://bucket/runs/a.h5.

    A store is a value: it can be hashed and pickled, equals any other with the same settings, and
    holds no secret. Its failures are OSErrors. It raises FileNotFoundError only if there surely is
    no such file. Callers try again after EIO or ESTALE.
    """

    # Whether each question is a round trip. Unlike `is_slow`, this is known without any I/O.
    is_on_server: ClassVar[bool] = True

    @property
    @abstractmethod
    def prefix(self) -> str:
        """What users write before a key, such as "s3://bucket"."""

    @property
    def identity(self) -> str:
        """A text that differs between any two unequal stores. It names cached files.

        It must be the same in every release: where two files' URLs differ in nothing else, it is
        part of the names by whose hashes a split's `fraction` ranks them.
        """
        return self.prefix

    def __lt__(self, other: "Store") -> bool:
        return self.identity < other.identity  # so that paths in different stores can be sorted

    def os_path(self, key: str) -> str | None:
        """Return a path that the operating system can open and map, or None if there is none."""
        return None

    def canonical_key(self, key: str) -> str:
        """Return the canonical spelling of a key."""
        return key

    @abstractmethod
    def exists(self, key: str) -> bool:
        """Whether there is a file with this key. Locally, a folder counts too."""

    @abstractmethod
    def is_folder(self, key: str) -> bool:
        """Whether the key is known to be a folder."""

    @abstractmethod
    def can_list(self, key: str) -> bool:
        """Whether `glob` and `list_recursively` work here. If not, they are never called."""

    @abstractmethod
    def glob(self, folder: str, pattern: str) -> list[str]:
        """List the files and folders that match a glob pattern, relative to the folder."""

    @abstractmethod
    def list_recursively(self, folder: str) -> Mapping[str, Status]:
        """Return the status of every file in a folder, at any depth, by its whole key."""

    @abstractmethod
    def status(self, key: str) -> Status:
        """Return the current status of a file, or of a folder if the key ends in a slash.

        A folder's status changes with the names in it.
        """

    @abstractmethod
    def is_slow(self, key: str) -> bool:
        """Whether each read of this file is a round trip, so that many should be in flight."""

    @abstractmethod
    def fetch(self, key: str, start: int, stop: int) -> tuple[Array, Status]:
        """Read a range of bytes, and return it with the status of the file that it came from.

        There are fewer bytes only if the file ends before `stop`.
        """


def looks_like_pattern(path: str) -> bool:
    """Whether a path has a `*` or a capture, and so is unlikely to be the name of one file."""
    return "*" in path or "{" in path
