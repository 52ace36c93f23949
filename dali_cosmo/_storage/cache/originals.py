"""Fetches the blocks that the disk cache lacks from their originals."""

import functools

from dali_cosmo._arrays import Array
from dali_cosmo._storage.stores.local import LocalFile
from dali_cosmo._storage.traffic import Counter
from dali_cosmo._storage.versions import FileVersion

_FILES_KEPT_OPEN = 32


class Originals:
    """Keeps the latest files open. Thread-safe.

    On a network file system, each opening is a round trip, and may drop what was read ahead.
    """

    def __init__(self, bytes_fetched: Counter) -> None:
        self._bytes_fetched = bytes_fetched
        self._open = functools.lru_cache(_FILES_KEPT_OPEN)(LocalFile)

    def fetch(self, original: FileVersion, start: int, stop: int) -> Array:
        os_path = original.path.os_path
        try:
            file = None if os_path is None else self._open(os_path)
            data = original.fetch(start, stop, file)
        except OSError:
            self.close()  # a stale handle does not recover
            if os_path is not None:
                original.check()  # a change is the better explanation
            raise
        self._bytes_fetched.add(len(data))
        return data

    def close(self) -> None:
        self._open.cache_clear()
