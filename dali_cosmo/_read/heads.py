"""The small ranges that say where others are: a shard's index, or the start of a Blosc chunk."""

import collections
import threading
from collections.abc import Sequence

from dali_cosmo._arrays import Array
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.fetch import Fetched, Fetcher, Range
from dali_cosmo._storage.versions import FileVersion

_HEAD_BYTES_KEPT = 2**26


class HeaderCache:
    """Keeps the latest."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher, self._lock, self._bytes = fetcher, threading.Lock(), 0
        self._kept: collections.OrderedDict[Range, Array] = collections.OrderedDict()

    def of(self, ranges: Sequence[Range], are_checked: Sequence[bool]) -> list[Fetched]:
        found: dict[Range, Fetched] = {
            r: own for r in ranges if (own := self._kept.get(r)) is not None
        }
        missing = {
            r: is_checked
            for r, is_checked in zip(ranges, are_checked, strict=True)
            if r not in found
        }
        for wanted, fetched in zip(missing, self._fetcher.fetch(list(missing)), strict=True):
            if not isinstance(fetched, BaseException):
                if missing[wanted] and not _passes_checksum(fetched):
                    fetched = damaged_index(wanted.file_version, "fails its CRC-32C checksum")
                else:
                    self._keep(wanted, fetched := fetched.copy())
            found[wanted] = fetched
        return [found[each] for each in ranges]

    def _keep(self, wanted: Range, fetched: Array) -> None:
        with self._lock:
            self._bytes += len(fetched) * (wanted not in self._kept)
            self._kept[wanted] = fetched
            while self._bytes > _HEAD_BYTES_KEPT:
                self._bytes -= len(self._kept.popitem(last=False)[1])


def _passes_checksum(fetched: Array) -> bool:
    import google_crc32c  # which comes with zarr-python

    found = int(google_crc32c.value(fetched[:-4].tobytes()))
    return found == int.from_bytes(fetched[-4:].tobytes(), "little")


def damaged_index(shard: FileVersion, how: str) -> Unreadable:
    return Unreadable(f"the index of the shard {shard.path} {how}. It is damaged: copy it again.")
