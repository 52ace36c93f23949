"""Scans many files, and saves the results in the user's cache folder.

A file is scanned again only if it has changed, or if something else is asked of it. The files are
divided into partitions by a hash of their paths. Each partition has a cache file and a lock of its
own, so ranks that start together scan different partitions and then load each other's results.
"""

import os
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from dali_cosmo import _sharing
from dali_cosmo._catalog.scan.file_scan import FileScan, ScanRequest, scan_file
from dali_cosmo._notice import ProgressCounter, slow_work
from dali_cosmo._storage.file_objects import prefetch_first_pages
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.registry import prefetch_statuses

_FILES_PER_PARTITION = 128  # at most, on average
# Scans are worth saving if there are many files, if they are remote, or if a partition was slow.
_MANY_FILES = 50
_SLOW_SECONDS = 1
# These tell HDF5 where to look for the files that virtual datasets and links refer to.
_HDF5_SEARCH_PATH_VARIABLES = ("HDF5_VDS_PREFIX", "HDF5_EXTFILE_PREFIX", "HDF5_EXT_PREFIX")

_SavedScans = dict[StorePath, tuple[ScanRequest, FileScan]]  # a cache file's contents


def environment_key() -> list[str | None]:
    """What decides a scan besides its request and its file: our code, and HDF5's search paths."""
    search_paths = [os.environ.get(name) for name in _HDF5_SEARCH_PATH_VARIABLES]
    return [_sharing.code_version(), *search_paths]


def scan_files(requests: Mapping[StorePath, ScanRequest]) -> dict[StorePath, FileScan]:
    """Return the scan of each path in `requests`, in the same order. There must be at least one."""
    first_path = next(iter(requests))
    # With a power of two, a file stays in its partition until the number of files doubles.
    partition_count = 1 << ((len(requests) - 1) // _FILES_PER_PARTITION).bit_length()
    requests_by_partition: dict[int, dict[StorePath, ScanRequest]] = {}
    for path, request in requests.items():
        number = zlib.crc32(os.fsencode(path.key)) % partition_count
        requests_by_partition.setdefault(number, {})[path] = request

    cache_key = (first_path, requests[first_path], partition_count, environment_key())
    always_save = len(requests) >= _MANY_FILES or first_path.store.is_on_server
    total_to_show = len(requests) if len(requests) > 1 else None
    with slow_work("Listing the samples", total_to_show) as progress:
        partitions = [
            _Partition(_sharing.cache_path("scans", *cache_key, number), its_requests, progress)
            for number, its_requests in requests_by_partition.items()
        ]
        for partition in partitions:
            partition.load_saved_scans()
        incomplete = [partition for partition in partitions if partition.unscanned_paths()]
        _complete_with_other_ranks(incomplete, always_save)

    scans: dict[StorePath, FileScan] = {}
    for partition in partitions:
        scans.update(partition.scans)
    return {path: scans[path] for path in requests}


class _Partition:
    """Some files whose scans are saved together, in one cache file."""

    def __init__(
        self,
        cache_file: Path | None,
        requests: Mapping[StorePath, ScanRequest],
        progress: ProgressCounter,
    ) -> None:
        self.cache_file = cache_file  # None if the user has no cache folder
        self.scans: dict[StorePath, FileScan] = {}
        self._requests = requests
        self._progress = progress

    def unscanned_paths(self) -> list[StorePath]:
        return [path for path in self._requests if path not in self.scans]

    def load_saved_scans(self) -> None:
        """Take each saved scan that answers the same request, and whose files have not changed."""
        saved: _SavedScans = _sharing.load(self.cache_file) or {}
        remote_paths = []
        for path in self._requests:
            if path.store.is_on_server and path in saved:
                _, scan = saved[path]
                remote_paths += [file_version.path for file_version in scan.file_versions]
        prefetch_statuses(remote_paths)  # all at once, rather than one by one in `is_current`
        for path, (request, scan) in saved.items():
            if path in self.scans or self._requests.get(path) != request:
                continue
            if all(file_version.is_current() for file_version in scan.file_versions):
                self._add(path, scan)

    def complete(self, always_save: bool) -> None:
        """Scan the files that have no scan yet, and save the partition if that is worth it."""
        self.load_saved_scans()  # another rank may have saved some in the meantime
        pending = self.unscanned_paths()
        started = time.monotonic()
        try:
            prefetch_first_pages([path for path in pending if self._has_header(path)])
            for path in pending:
                self._add(path, scan_file(path, self._requests[path]))
        finally:
            # Also after an error, so that mending one bad file among thousands does not mean
            # starting over.
            was_slow = time.monotonic() - started > _SLOW_SECONDS
            if pending and (always_save or was_slow):
                self._save()

    def _has_header(self, path: StorePath) -> bool:
        return not any(lookup.raw for lookup in self._requests[path].lookups)

    def _add(self, path: StorePath, scan: FileScan) -> None:
        self.scans[path] = scan
        self._progress.done += 1

    def _save(self) -> None:
        saved = {path: (self._requests[path], scan) for path, scan in self.scans.items()}
        _sharing.save(self.cache_file, saved)


def _complete_with_other_ranks(partitions: Sequence[_Partition], always_save: bool) -> None:
    """Scan the partitions that no other rank has locked, then wait for the rest."""
    locked_by_others = []
    for partition in partitions:
        with _sharing.claim(partition.cache_file) as is_ours:
            if is_ours:
                partition.complete(always_save)
            else:
                locked_by_others.append(partition)
    for partition in locked_by_others:
        _sharing.wait_until_unclaimed(partition.cache_file)
        partition.complete(always_save)  # scans only what the other rank did not save
