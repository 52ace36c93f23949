"""Fetches ranges of bytes into memory: neighbours in one request, and many requests at once."""

import collections
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dali_cosmo._arrays import Array
from dali_cosmo._os.threads import map_concurrently
from dali_cosmo._storage.failures import CUT_SHORT, Unreadable
from dali_cosmo._storage.traffic import Counter
from dali_cosmo._storage.versions import FileVersion

GAP = 2**16  # reading through this many unwanted bytes costs less than asking again
_GAP_PER_WANTED_BYTE = 4  # a long range may follow a wider gap
_WIDEST_GAP = 2**19
_LARGE_REQUEST = 2**23
_HEADER_BYTES_KEPT = 2**26


class Range(NamedTuple):
    """Some bytes of one version of a file."""

    version: FileVersion
    start: int
    stop: int

    def is_inside_file(self) -> bool:
        return 0 <= self.start < self.stop <= self.version.size

    def fetch(self) -> Array:
        return self.version.fetch(self.start, self.stop)


Fetched = Array | BaseException  # a range's bytes, or why there are none


class Fetcher:
    """Fetches ranges from any store. Thread-safe."""

    def __init__(self, is_slow: bool, bytes_fetched: Counter) -> None:
        """On storage that `is_slow`, requests are made at the same time, on other threads."""
        self._is_slow = is_slow
        self._bytes_fetched = bytes_fetched

    def fetch(
        self, ranges: Sequence[Range], missed: set[FileVersion] | None = None
    ) -> list[Fetched]:
        """Each range's bytes. The files for which any come from storage are added to `missed`."""
        requests, request_of_range = _merge_neighbours(ranges)
        self._bytes_fetched.add(sum(request.stop - request.start for request in requests))
        if missed is not None:
            missed.update(request.version for request in requests)
        answers = map_concurrently(Range.fetch, requests, self._is_slow)
        return _cut_answers(ranges, requests, request_of_range, answers)


def _merge_neighbours(ranges: Sequence[Range]) -> tuple[list[Range], list[int | None]]:
    """The requests that cover the ranges, and each range's one. None for one outside its file."""
    requests: list[Range] = []
    request_of_range: list[int | None] = [None] * len(ranges)
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        wanted = ranges[index]
        if not wanted.is_inside_file():
            continue
        if requests and _may_extend(requests[-1], wanted):
            version, start, stop = requests[-1]
            requests[-1] = Range(version, start, max(stop, wanted.stop))
        else:
            requests.append(wanted)
        request_of_range[index] = len(requests) - 1
    return requests, request_of_range


def _cut_answers(
    ranges: Sequence[Range],
    requests: Sequence[Range],
    request_of_range: Sequence[int | None],
    answers: Sequence[Fetched],
) -> list[Fetched]:
    """Each range's part of the answer to its request."""
    parts: list[Fetched] = []
    for wanted, number in zip(ranges, request_of_range, strict=True):
        if number is None:
            parts.append(Unreadable(CUT_SHORT))
            continue
        answer = answers[number]
        if not isinstance(answer, BaseException):
            offset = requests[number].start
            answer = answer[wanted.start - offset : wanted.stop - offset]
        parts.append(answer)
    return parts


def _may_extend(request: Range, wanted: Range) -> bool:
    if wanted.version != request.version:
        return False
    allowed_gap = min(max(GAP, _GAP_PER_WANTED_BYTE * (wanted.stop - wanted.start)), _WIDEST_GAP)
    is_near = wanted.start <= request.stop + allowed_gap
    return is_near and wanted.stop <= max(request.stop, request.start + _LARGE_REQUEST)


class HeaderCache:
    """A 64 MiB FIFO cache of shard indexes and Blosc headers. Thread-safe."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._headers: collections.OrderedDict[Range, Array] = collections.OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def fetch(
        self, ranges: Sequence[Range], validate: Callable[[Range, Array], Fetched] | None = None
    ) -> list[Fetched]:
        """`validate` sees each header once, and gives it back or else an error."""
        headers: dict[Range, Fetched] = {}
        missing = []
        for key in dict.fromkeys(ranges):
            kept = self._headers.get(key)
            if kept is None:
                missing.append(key)
            else:
                headers[key] = kept
        for key, header in zip(missing, self._fetcher.fetch(missing), strict=True):
            if validate and not isinstance(header, BaseException):
                header = validate(key, header)
            if not isinstance(header, BaseException):
                header = header.copy()  # or it would hold all of a merged request
                self._keep(key, header)
            headers[key] = header
        return [headers[key] for key in ranges]

    def _keep(self, key: Range, header: Array) -> None:
        with self._lock:
            if key in self._headers:
                return
            self._headers[key] = header
            self._nbytes += len(header)
            while self._nbytes > _HEADER_BYTES_KEPT:
                _, oldest = self._headers.popitem(last=False)
                self._nbytes -= len(oldest)
