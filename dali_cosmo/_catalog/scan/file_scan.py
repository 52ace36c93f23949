"""Looks into one file, for the arrays and label values that are wanted from it."""

import functools
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from dali_cosmo._errors import suggest
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.formats import look_into
from dali_cosmo._formats.packing import Unpacking
from dali_cosmo._formats.raw import Bare, described
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.tables.table import Selection, Table
from dali_cosmo._spec.paths import filled, most_slashes, natural_order
from dali_cosmo._spec.raw import Raw
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable, explained
from dali_cosmo._storage.versions import FileVersion


class Wanted(NamedTuple):
    kind: Literal["field", "table", "attribute"]
    name: str  # with {captures}; empty where the file is one array or table
    unpacking: Unpacking
    selection: Selection = Selection()
    may_be_absent: bool = False  # as what is static may, in the later files of a join
    raw: Raw | None = None


class Absent(NamedTuple):
    why: str


class Request(NamedTuple):
    """What to look for in a file. With the file itself, this decides the result of a scan."""

    match: str | None
    wanted: tuple[Wanted, ...]
    captures: dict[str, str]  # from the file's path


class Match(NamedTuple):
    path: str  # what `match` matched
    captures: dict[str, str]
    found: list[Any]  # a `StoredArray`, a `Table` or `Absent` for each thing wanted


class Scan(NamedTuple):
    file_versions: list[FileVersion]
    matches: list[Match]  # without `match`, the whole file is one match


def scan_file(path: str, request: Request) -> Scan:
    must_have_paths = any(wanted.name for wanted in request.wanted)
    is_bare = not request.match and all(wanted.raw for wanted in request.wanted)
    scan = functools.partial(_scan, request)
    return look_into(path, scan, must_have_paths, Bare if is_bare else None)


def _scan(request: Request, file: Format) -> Scan:
    matches = _matches(file, request, request.match) if request.match else None
    matches = matches or [_match(file, request, "", {})]
    for file_version in file.file_versions.values():
        file_version.check()  # HDF5 reads zeros from a file that was cut short
    return Scan(list(file.file_versions.values()), matches)


def _matches(file: Format, request: Request, pattern: str) -> list[Match]:
    # Look into each match as it is found, while its metadata is still cached.
    hits = filter(None, map(re.compile(pattern).fullmatch, file.paths(most_slashes(pattern))))
    found = {hit[0]: _match(file, request, hit[0], hit.groupdict("")) for hit in hits}
    if not found:
        near = suggest(pattern, sorted(file.paths(), key=natural_order))
        raise Unreadable(f"`match` {pattern!r} matches no whole path. {near}")
    return [found[path] for path in sorted(found, key=natural_order)]


def _match(file: Format, request: Request, path: str, own: Mapping[str, str]) -> Match:
    captures = {**request.captures, **own}
    found = [_if_there(file, filled(each.name, captures), each) for each in request.wanted]
    return Match(path, captures, found)


def _if_there(file: Format, name: str, wanted: Wanted) -> StoredArray | Table | Absent:
    try:
        return _look_up(file, name, wanted)
    except Unreadable as error:
        if wanted.may_be_absent:
            return Absent(explained(error))
        raise


def _look_up(file: Format, name: str, wanted: Wanted) -> StoredArray | Table:
    found: StoredArray | Table
    try:
        if wanted.raw:
            return described(file.file_versions[file.path], wanted.raw)
        if wanted.kind == "attribute":
            return file.attribute(name, wanted.selection)
        if wanted.kind == "table":
            found = file.table(name, wanted.selection, wanted.unpacking)
        else:
            found = file.array(name, wanted.unpacking)
    except LIBRARY_ERRORS as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise Unreadable(f"{name} {explained(error)}".lstrip()) from None
    if name and not file.has_paths:
        raise Unreadable(f"is not HDF5, so it has no dataset {name!r}. Drop `dataset`.")
    return found
