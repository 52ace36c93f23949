"""Scans one file: describes the datasets of fields, and reads the values of labels.

A field's values are never read here. The result is plain data, so it can be pickled.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from dali_cosmo._errors import suggest
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.raw import RawFormat, describe_raw
from dali_cosmo._formats.registry import use_file
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.tables.table import ColumnSelection, Table
from dali_cosmo._spec.paths import fill_placeholders, max_slashes_in_match, natural_sort_key
from dali_cosmo._spec.raw import Raw
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable, explain_error
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion


class Lookup(NamedTuple):
    """One thing to find in a file: a field's dataset, or a label's table or attribute."""

    kind: Literal["field", "table", "attribute"]
    name: str  # its path in the file, with {captures}; empty if the file is one array or table
    unpacking: UnpackOptions
    selection: ColumnSelection = ColumnSelection()  # which of a label's values to read
    may_be_absent: bool = False  # true for what only the first file of a join needs to hold
    raw: Raw | None = None  # the shape and type that the spec gives for a file without a header


class Absent(NamedTuple):
    """The result of a lookup that found nothing, and was allowed to."""

    reason: str  # the text of the error, should it turn out to be needed after all


class ScanRequest(NamedTuple):
    """What to look for in a file. This and the file's contents decide the result of a scan."""

    match: str | None  # the spec's `match`: a regular expression for paths inside the file
    lookups: tuple[Lookup, ...]  # made once for each path that matches
    captures: dict[str, str]  # what the pattern in `files` captured from the file's own path


class Match(NamedTuple):
    """One path inside a file that the spec's `match` matched, and what was looked up for it."""

    path: str
    captures: dict[str, str]  # from the file's path and from this one
    results: list[Any]  # for each lookup: a `StoredArray`, a `Table` or `Absent`


class FileScan(NamedTuple):
    """Everything that was found in one file."""

    file_versions: list[FileVersion]  # of the file, and of the others that its links led to
    matches: list[Match]  # without `match`, the whole file is one match, with an empty path


def scan_file(path: StorePath, request: ScanRequest) -> FileScan:
    """Open a file and make the request's lookups. Any failure is a `DataError` that names it."""
    names_datasets = any(lookup.name for lookup in request.lookups)
    file_format = None  # it is detected from the file
    if not request.match and all(lookup.raw for lookup in request.lookups):
        file_format = RawFormat
    scan = functools.partial(_scan_open_file, request)
    return use_file(path, scan, names_datasets, file_format)


def _scan_open_file(request: ScanRequest, file: Format) -> FileScan:
    if request.match:
        matches = _scan_matches(file, request, request.match)
    else:
        matches = [_scan_match(file, request, "", {})]
    file_versions = list(file.file_versions.values())
    for file_version in file_versions:
        file_version.check()  # HDF5 reads zeros, with no error, from a file that was cut short
    return FileScan(file_versions, matches)


def _scan_matches(file: Format, request: ScanRequest, pattern: str) -> list[Match]:
    """Make the lookups for each path that matches `pattern`. The result is in natural order."""
    regex = re.compile(pattern)
    matches = {}
    for path in file.list_paths(max_slashes_in_match(pattern)):
        regex_match = regex.fullmatch(path)
        if regex_match:
            # Look into it at once, while its metadata is still in the library's cache.
            matches[path] = _scan_match(file, request, path, regex_match.groupdict(""))
    if not matches:
        suggestion = suggest(pattern, sorted(file.list_paths(), key=natural_sort_key))
        raise Unreadable(f"`match` {pattern!r} matches no whole path. {suggestion}")
    return [matches[path] for path in sorted(matches, key=natural_sort_key)]


def _scan_match(
    file: Format, request: ScanRequest, path: str, match_captures: Mapping[str, str]
) -> Match:
    """Make each lookup, with the captures of one match filled into its name."""
    captures = {**request.captures, **match_captures}
    results: list[StoredArray | Table | Absent] = []
    for lookup in request.lookups:
        try:
            results.append(_look_up(file, fill_placeholders(lookup.name, captures), lookup))
        except Unreadable as error:
            if not lookup.may_be_absent:
                raise
            results.append(Absent(explain_error(error)))
    return Match(path, captures, results)


def _look_up(file: Format, name: str, lookup: Lookup) -> StoredArray | Table:
    """Describe a field's dataset, or read a label's values. Raises `Unreadable` if it cannot."""
    result: StoredArray | Table
    try:
        if lookup.raw:
            return describe_raw(file.file_versions[file.path], lookup.raw)
        if lookup.kind == "attribute":
            return file.attribute(name, lookup.selection)
        if lookup.kind == "table":
            result = file.table(name, lookup.selection, lookup.unpacking)
        else:
            result = file.array(name, lookup.unpacking)
    except LIBRARY_ERRORS as error:
        if isinstance(error, OSError) and error.errno:
            raise  # the system's error may be transient, and then the scan is tried again
        raise Unreadable(f"{name} {explain_error(error)}".lstrip()) from None
    if name and not file.has_paths:
        raise Unreadable(f"has no named datasets, so no {name!r}. Drop `dataset`.")
    return result
