"""Fetches ranges through the disk cache, and keeps there the blocks that they touch."""

from collections.abc import Iterable, Sequence

from dali_cosmo._storage.cache.copy import Copy, blocks_under
from dali_cosmo._storage.cache.disk_cache import DiskCache, Wanted
from dali_cosmo._storage.fetch import Fetched, Fetcher, Range
from dali_cosmo._storage.traffic import Counter
from dali_cosmo._storage.versions import FileVersion


class CachingFetcher(Fetcher):
    """While the cache has room it fetches whole blocks, since other crops will need them.

    After that it fetches only the ranges that the cache lacks. Thread-safe.
    """

    def __init__(self, is_slow: bool, bytes_fetched: Counter, cache: DiskCache) -> None:
        super().__init__(is_slow, bytes_fetched)
        self._cache = cache

    def fetch(
        self, ranges: Sequence[Range], missed: set[FileVersion] | None = None
    ) -> list[Fetched]:
        obtained = self._cache.obtain(blocks_of_ranges(self._cache, ranges))
        if missed is not None:
            missed.update(copy.original for copy in obtained.were_fetched)

        answers: dict[Range, Fetched] = {}
        for wanted in filter(Range.is_inside_file, ranges):
            copy = self._cache.copy_of(wanted.version)
            data = copy.read(wanted.start, wanted.stop)
            if data is not None:
                answers[wanted] = data
            elif copy in obtained.errors:
                answers[wanted] = obtained.errors[copy]
        uncached = [wanted for wanted in ranges if wanted not in answers]
        answers.update(zip(uncached, super().fetch(uncached, missed), strict=True))
        return [answers[wanted] for wanted in ranges]


def blocks_of_ranges(cache: DiskCache, ranges: Iterable[Range]) -> Wanted:
    """The blocks under those of the ranges that lie inside their files."""
    blocks: dict[Copy, set[int]] = {}
    for version, start, stop in filter(Range.is_inside_file, ranges):
        under = blocks_under(start, stop)
        blocks.setdefault(cache.copy_of(version), set()).update(range(under.start, under.stop))
    return {copy: sorted(numbers) for copy, numbers in blocks.items()}
