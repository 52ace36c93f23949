"""Scans the side files: those that a field or label names as its `file`.

A side file is read along with a sample's own file, which is one of the spec's `files`. Its path may
hold captures, so `high_{sim}.h5` pairs with `low_{sim}.h5`. Without any, all samples share it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dali_cosmo._catalog.scan.entries import SpecEntry
from dali_cosmo._catalog.scan.file_scan import Absent, FileScan, Lookup, Match, ScanRequest
from dali_cosmo._catalog.scan.saved_scans import scan_files
from dali_cosmo._errors import DataError
from dali_cosmo._spec.paths import fill_placeholders
from dali_cosmo._storage.listing import path_exists
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.registry import prefetch_statuses


class SideFileScans:
    """The scans of all side files. Each is opened once, however many groups need it."""

    def __init__(
        self, entries: Sequence[SpecEntry], main_scans: Mapping[StorePath, FileScan]
    ) -> None:
        """Find and scan the side files that pair with the samples' own files, in `main_scans`."""
        self.scans: dict[StorePath, FileScan] = {}
        # For each side file: the lookups to make in it, each with the index of its result.
        self._result_indices: dict[StorePath, dict[Lookup, int]] = {}
        self._missing_files: set[StorePath] = set()
        side_entries = [entry for entry in entries if entry.side_file]
        if not side_entries:
            return

        _ask_ahead_for_remote_files(side_entries, main_scans)
        for main_path, match in _all_matches(main_scans):
            for entry in side_entries:
                self._add_lookup(entry, main_path, match, len(main_scans))
        requests = {
            path: ScanRequest(match=None, lookups=tuple(lookups), captures={})
            for path, lookups in self._result_indices.items()
        }
        if requests:
            self.scans = scan_files(requests)

    def result_for(
        self, entry: SpecEntry, main_path: StorePath, match: Match
    ) -> tuple[StorePath, Any]:
        """Return the side file that pairs with a match, and the result of the entry's lookup."""
        path, lookup = _fill_in_captures(entry, main_path, match)
        if path in self._missing_files:
            return path, Absent(_no_such_file(entry, main_path))
        [whole_file] = self.scans[path].matches
        return path, whole_file.results[self._result_indices[path][lookup]]

    def _add_lookup(
        self, entry: SpecEntry, main_path: StorePath, match: Match, main_file_count: int
    ) -> None:
        """Note what an entry needs for one match. Raises if its side file is needed but missing."""
        path, lookup = _fill_in_captures(entry, main_path, match)
        if path in self._result_indices or path_exists(path):
            indices = self._result_indices.setdefault(path, {})
            indices.setdefault(lookup, len(indices))
        elif lookup.may_be_absent:
            self._missing_files.add(path)
        else:
            remedy = "Add it"
            if main_file_count > 1:
                remedy += ", or leave that one out of `files`"
            raise DataError(f"{path}: {_no_such_file(entry, main_path)} {remedy}.")


def _all_matches(scans: Mapping[StorePath, FileScan]) -> Iterator[tuple[StorePath, Match]]:
    """Yield each match of each file, with the file's path."""
    for path, scan in scans.items():
        for match in scan.matches:
            yield path, match


def _ask_ahead_for_remote_files(
    entries: Sequence[SpecEntry], main_scans: Mapping[StorePath, FileScan]
) -> None:
    """Ask the servers about all remote side files at once, so that `path_exists` need not wait."""
    first_path, first_match = next(_all_matches(main_scans))
    remote_paths = set()
    for entry in entries:
        example_path, _ = _fill_in_captures(entry, first_path, first_match)
        if example_path.store.is_on_server:
            for main_path, match in _all_matches(main_scans):
                path, _ = _fill_in_captures(entry, main_path, match)
                remote_paths.add(path)
    prefetch_statuses(remote_paths)


def _fill_in_captures(
    entry: SpecEntry, main_path: StorePath, match: Match
) -> tuple[StorePath, Lookup]:
    """Return the path of an entry's side file for one match, and what to look up in it."""
    assert entry.side_file
    path = entry.side_file.path_for(main_path, match.captures)
    name = fill_placeholders(entry.lookup.name, match.captures)
    return path, entry.lookup._replace(name=name)


def _no_such_file(entry: SpecEntry, main_path: StorePath) -> str:
    return f"no such file, but {entry.section}.{entry.name}.file pairs it with {main_path}."
