"""Scans many files, reusing what an earlier start or another rank found in unchanged ones.

The files are divided into *lots*, each saved on its own, so that ranks can scan different lots.
"""

import os
import time
import zlib
from collections.abc import Mapping
from pathlib import Path

from dali_cosmo import _sharing
from dali_cosmo._catalog.scan.file_scan import Request, Scan, scan_file
from dali_cosmo._notice import Tally, slow_work
from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._storage.as_file import read_starts_ahead
from dali_cosmo._storage.stores.registry import ask_ahead

_MANY_FILES = 50
_FILES_PER_LOT = 128
_SLOW_SECONDS = 1
_SEARCH_PATHS = ("HDF5_VDS_PREFIX", "HDF5_EXTFILE_PREFIX", "HDF5_EXT_PREFIX")


def surroundings() -> list[str | None]:
    """What decides a scan, beside its request and its file."""
    return [_sharing.code_version(), *map(os.environ.get, _SEARCH_PATHS)]


def scan_files(requests: Mapping[str, Request]) -> dict[str, Scan]:
    paths = list(requests)
    # A file stays in its lot when others are added, until their number doubles.
    count = 1 << ((len(paths) - 1) // _FILES_PER_LOT).bit_length()
    members: dict[int, dict[str, Request]] = {}
    for path in paths:
        members.setdefault(zlib.crc32(os.fsencode(path)) % count, {})[path] = requests[path]
    key = paths[0], requests[paths[0]], count, surroundings()
    with slow_work("Listing the samples", len(paths) if paths[1:] else None) as tally:
        lots = [
            _Lot(_sharing.cache_path("scans", *key, number), own, tally)
            for number, own in members.items()
        ]
        _complete(
            [lot for lot in lots if lot.load()],
            len(paths) >= _MANY_FILES or bool(scheme_of(paths[0])),
        )
    scans = {path: scan for lot in lots for path, scan in lot.scans.items()}
    return {path: scans[path] for path in paths}


class _Lot:
    def __init__(
        self, saved_at: Path | None, requests: Mapping[str, Request], tally: Tally
    ) -> None:
        self.saved_at, self._requests, self._tally = saved_at, requests, tally
        self.scans: dict[str, Scan] = {}

    def load(self) -> list[str]:
        """Take the saved scans of unchanged files, and give the files still to be scanned."""
        saved = _sharing.load(self.saved_at) or {}
        far = (path for path in self._requests if scheme_of(path) and path in saved)
        ask_ahead(
            [file_version.path for path in far for file_version in saved[path][1].file_versions]
        )
        for path, (request, scan) in saved.items():
            is_wanted = path not in self.scans and self._requests.get(path) == request
            if is_wanted and all(file_version.is_current() for file_version in scan.file_versions):
                self._add(path, scan)
        return [path for path in self._requests if path not in self.scans]

    def complete(self, is_always_saved: bool) -> None:
        pending, started = self.load(), time.monotonic()
        try:
            read_starts_ahead(
                [p for p in pending if not any(w.raw for w in self._requests[p].wanted)]
            )
            for path in pending:
                self._add(path, scan_file(path, self._requests[path]))
        finally:  # so that mending one bad file among thousands does not mean starting over
            if pending and (is_always_saved or time.monotonic() - started > _SLOW_SECONDS):
                saved = {path: (self._requests[path], scan) for path, scan in self.scans.items()}
                _sharing.save(self.saved_at, saved)

    def _add(self, path: str, scan: Scan) -> None:
        self.scans[path] = scan
        self._tally.done += 1


def _complete(lots: list[_Lot], is_always_saved: bool) -> None:
    taken = []
    for lot in lots:
        with _sharing.claim(lot.saved_at) as is_ours:
            if is_ours:
                lot.complete(is_always_saved)
            else:
                taken.append(lot)
    for lot in taken:
        _sharing.wait_for(lot.saved_at)
        lot.complete(is_always_saved)
