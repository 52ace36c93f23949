"""The path of a file or folder in any store."""

import os
from typing import NamedTuple

from dali_cosmo._arrays import Array
from dali_cosmo._storage.stores.store import Status, Store


class StorePath(NamedTuple):
    """A store, with its settings, and a key in it. It is immutable, hashable and picklable.

    It prints as the user wrote it, less any password or query. That text is for messages only:
    paths in stores with different settings print alike, so caches are named by `identity`.

    It is a tuple because a catalog may hold 100,000 of them as keys of dicts, and a tuple is
    hashed and compared without running any Python. It has no `__fspath__`, with which
    `os.path.dirname(path)` would silently drop the store: see `os_path`.
    """

    store: Store
    key: str

    def __str__(self) -> str:
        return self.store.prefix + self.key

    def __repr__(self) -> str:
        return repr(str(self))

    @property
    def identity(self) -> str:
        """A text that differs between any two unequal paths, and is the same in every process."""
        return self.store.identity + self.key

    @property
    def os_path(self) -> str | None:
        """A path that the operating system can open and map, or None if there is none."""
        return self.store.os_path(self.key)

    @property
    def name(self) -> str:
        """The part after the last slash."""
        return os.path.basename(self.key)

    @property
    def parent(self) -> "StorePath":
        """The folder that holds this path. The root of a store is its own parent."""
        folder = os.path.dirname(self.key)
        if folder == "/" and self.store.prefix:
            folder = ""  # the root of a bucket is written s3://bucket
        return StorePath(self.store, folder)

    def __truediv__(self, relative_path: str) -> "StorePath":
        """Return the path of something in this folder. `folder / ""` ends in a slash."""
        folder = self.key
        if not folder and self.store.prefix:
            folder = "/"
        return StorePath(self.store, os.path.join(folder, relative_path))

    def absolute(self) -> "StorePath":
        """Return the canonical spelling. That is this very object if it can be, to save memory."""
        key = self.store.canonical_key(self.key)
        if key == self.key:
            return self
        return StorePath(self.store, key)

    def without_trailing_slashes(self) -> "StorePath":
        key = self.key.rstrip("/")
        is_local_root = not key and not self.store.prefix  # which is nothing but its slash
        if key == self.key or is_local_root:
            return self
        return StorePath(self.store, key)

    # `Store` explains the rest.

    def exists(self) -> bool:
        return self.store.exists(self.key)

    def is_folder(self) -> bool:
        return self.store.is_folder(self.key)

    def can_list(self) -> bool:
        return self.store.can_list(self.key)

    def glob(self, pattern: str) -> list[str]:
        return self.store.glob(self.key, pattern)

    def is_slow(self) -> bool:
        return self.store.is_slow(self.key)

    def status(self) -> Status:
        return self.store.status(self.key)

    def fetch(self, start: int, stop: int) -> tuple[Array, Status]:
        # That is `LocalStore.fetch` in `local.py`, or its like in `buckets.py` or `web.py`.
        return self.store.fetch(self.key, start, stop)
