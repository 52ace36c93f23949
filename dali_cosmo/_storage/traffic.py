"""Counts the bytes that a reader moves, for a loader's `stats`."""

import threading


class Counter:
    """A total to which any thread may add."""

    def __init__(self) -> None:
        self.total = 0
        self._lock = threading.Lock()

    def add(self, amount: int) -> None:
        with self._lock:
            self.total += amount


class Traffic:
    """What Python has counted for one reader. The read kernel counts its own part."""

    def __init__(self) -> None:
        self.bytes_fetched = Counter()  # from storage, and not from a cache
        self.bytes_decoded = Counter()
        self.values_read = Counter()  # for batches; only a reader with a cache counts these two
        self.values_from_caches = Counter()
