"""Fetches ranges through the disk cache, and keeps there the blocks that they touch."""

import contextlib
import math
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._storage.cache.disk_cache import BLOCK_BYTES, DiskCache, block_range
from dali_cosmo._storage.fetch import Fetched, Fetcher, Range
from dali_cosmo._storage.versions import FileVersion

_BlockKey = tuple[FileVersion, int]


class CachingFetcher(Fetcher):
    """While the cache has room it fetches whole blocks, since other crops will need them.

    After that it fetches exactly what the cache lacks. Thread-safe.
    """

    def __init__(self, is_slow: bool, cache: DiskCache) -> None:
        super().__init__(is_slow)
        self._cache = cache
        self._uncached = Fetcher(is_slow)
        self._is_full = False
        self._in_flight: dict[_BlockKey, Future[Fetched]] = {}

    def _fetch_requests(self, requests: Sequence[Range]) -> list[Fetched]:
        needed: dict[_BlockKey, None] = {}
        for request in requests:
            needed |= dict.fromkeys(_blocks_under(request))

        blocks: dict[_BlockKey, Fetched] = {}
        for key in needed:
            data = self._load(key)
            if data is not None:
                blocks[key] = data
        if not self._is_full:
            blocks |= self._fetch_blocks([key for key in needed if key not in blocks])

        uncached = [r for r in requests if not all(key in blocks for key in _blocks_under(r))]
        answers = dict(zip(uncached, super()._fetch_requests(uncached), strict=True))
        for request in requests:
            if request not in answers:
                answers[request] = _assemble(request, blocks)
        return [answers[request] for request in requests]

    def _fetch_blocks(self, keys: Sequence[_BlockKey]) -> dict[_BlockKey, Fetched]:
        """Fetch and save blocks. For those that another thread is fetching, wait instead."""
        futures: dict[_BlockKey, Future[Fetched]] = {}
        ours = []
        try:
            for key in keys:
                new_future: Future[Fetched] = Future()
                futures[key] = self._in_flight.setdefault(key, new_future)
                if futures[key] is new_future:
                    ours.append(key)
            answers = self._uncached.fetch([block_range(*key) for key in ours])
            for key, answer in zip(ours, answers, strict=True):
                futures[key].set_result(answer)
                if not isinstance(answer, BaseException):
                    self._save(key, answer)
        finally:
            for key in ours:
                if not futures[key].done():  # we were interrupted, and others must not wait on
                    futures[key].set_result(InterruptedError())
                del self._in_flight[key]
        return {key: future.result() for key, future in futures.items()}

    def _load(self, key: _BlockKey) -> Array | None:
        original, block = key
        with contextlib.suppress(OSError), self._cache.open(original, create=False) as copy:
            return copy.read_block(block)
        return None

    def _save(self, key: _BlockKey, data: Array) -> None:
        if self._is_full:
            return
        original, block = key
        try:
            with self._cache.open(original, create=True) as copy:
                copy.reserve_block(block)
                copy.write_block(block, data)
        except OSError as error:
            self._is_full = True
            self._cache.quota.warn_once(original.path, error)


def _blocks_under(wanted: Range) -> list[_BlockKey]:
    blocks = range(wanted.start // BLOCK_BYTES, math.ceil(wanted.stop / BLOCK_BYTES))
    return [(wanted.version, block) for block in blocks]


def _assemble(wanted: Range, blocks: dict[_BlockKey, Fetched]) -> Fetched:
    """A range's bytes, from the blocks under it."""
    parts = []
    for key in _blocks_under(wanted):
        part = blocks[key]
        if isinstance(part, BaseException):
            return part
        parts.append(part)
    joined = parts[0]
    if len(parts) > 1:
        joined = np.concatenate(parts)
    start = wanted.start % BLOCK_BYTES
    return joined[start : start + wanted.stop - wanted.start]
