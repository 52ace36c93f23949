"""Fetches ranges of bytes into memory: neighbours in one request, and many requests at once."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._os.threads import map_concurrently
from dali_cosmo._storage.cache.block_cache import BLOCK, BlockCache
from dali_cosmo._storage.failures import CUT_SHORT, Unreadable
from dali_cosmo._storage.versions import FileVersion

GAP = 2**16  # reading through this many unwanted bytes costs less than asking again
_WIDEST_GAP = 2**19  # so does this, which is allowed before a range of a quarter of its size
_LARGE_REQUEST = 2**23


class Range(NamedTuple):
    file_version: FileVersion
    start: int
    stop: int


Fetched = Array | BaseException


class Fetcher:
    """Any thread may use it."""

    def __init__(self, is_slow: bool, cache: BlockCache | None) -> None:
        self.is_slow, self._cache = is_slow, cache
        self._coming: dict[tuple[FileVersion, int], Future[Fetched]] = {}

    def fetch(self, ranges: Sequence[Range]) -> list[Fetched]:
        """Each one's bytes, or why it failed."""
        found: dict[int, Fetched] = {
            number: Unreadable(CUT_SHORT)
            for number, (file_version, start, stop) in enumerate(ranges)
            if not 0 <= start < stop <= file_version.size
        }
        merged = list(_merged(ranges, [n for n in range(len(ranges)) if n not in found]))
        requests = [whole for whole, _ in merged]
        if self._cache:
            answers = self._through_cache(self._cache, requests)
        else:
            answers = map_concurrently(_fetched, requests, self.is_slow)
        for (whole, members), answer in zip(merged, answers, strict=True):
            for number in members:
                _, start, stop = ranges[number]
                part = slice(start - whole.start, stop - whole.start)
                found[number] = answer if isinstance(answer, BaseException) else answer[part]
        return [found[number] for number in range(len(ranges))]

    def _through_cache(self, cache: BlockCache, requests: Sequence[Range]) -> list[Fetched]:
        """While the cache has room, whole blocks are fetched, since other crops will need them."""
        keys = dict.fromkeys(key for each in requests for key in _blocks_in(each))
        blocks: dict[tuple[FileVersion, int], Fetched] = {}
        for key in keys:
            _, start, stop = _range_of(*key)
            if cache.load(*key, block := np.empty(stop - start, np.uint8)):
                blocks[key] = block
        if not cache.is_full:
            blocks |= self._new_blocks(cache, [key for key in keys if key not in blocks])
        exact = [each for each in requests if not all(key in blocks for key in _blocks_in(each))]
        answers = dict(zip(exact, map_concurrently(_fetched, exact, self.is_slow), strict=True))
        return [answers[each] if each in answers else _cut(each, blocks) for each in requests]

    def _new_blocks(
        self, cache: BlockCache, keys: Sequence[tuple[FileVersion, int]]
    ) -> dict[tuple[FileVersion, int], Fetched]:
        """Each is fetched by the first thread that needs it."""
        own: dict[tuple[FileVersion, int], Future[Fetched]] = {}
        futures = {key: self._coming.setdefault(key, own.setdefault(key, Future())) for key in keys}
        own = {key: future for key, future in own.items() if futures[key] is future}
        try:
            plain = Fetcher(self.is_slow, None).fetch([_range_of(*key) for key in own])
            for (key, future), block in zip(own.items(), plain, strict=True):
                future.set_result(block)
                if not isinstance(block, BaseException):
                    cache.save(*key, block)
        finally:
            for key, future in own.items():
                if not future.done():
                    future.set_result(InterruptedError())
                del self._coming[key]
        return {key: future.result() for key, future in futures.items()}


def _fetched(wanted: Range) -> Array:
    return wanted.file_version.fetch(wanted.start, wanted.stop)


def _merged(ranges: Sequence[Range], numbers: list[int]) -> Iterator[tuple[Range, list[int]]]:
    whole: Range | None = None
    members: list[int] = []
    for number in sorted(numbers, key=ranges.__getitem__):
        file_version, start, stop = own = ranges[number]
        gap = min(max(GAP, 4 * (stop - start)), _WIDEST_GAP)
        is_near = whole and file_version == whole.file_version and start <= whole.stop + gap
        if whole and is_near and stop <= max(whole.stop, whole.start + _LARGE_REQUEST):
            whole = Range(file_version, whole.start, max(whole.stop, stop))
        else:
            yield from [(whole, members)] if whole else ()
            whole, members = own, []
        members.append(number)
    yield from [(whole, members)] if whole else ()


def _blocks_in(wanted: Range) -> list[tuple[FileVersion, int]]:
    file_version, start, stop = wanted
    return [(file_version, number) for number in range(start // BLOCK, -(-stop // BLOCK))]


def _range_of(file_version: FileVersion, number: int) -> Range:
    return Range(file_version, number * BLOCK, min(number * BLOCK + BLOCK, file_version.size))


def _cut(wanted: Range, blocks: dict[tuple[FileVersion, int], Fetched]) -> Fetched:
    parts: list[Any] = [blocks[key] for key in _blocks_in(wanted)]
    for failure in (part for part in parts if isinstance(part, BaseException)):
        return failure
    first = wanted.start % BLOCK
    whole: Array = np.concatenate(parts) if parts[1:] else parts[0]
    return whole[first : first + wanted.stop - wanted.start]
