"""From the entries of `files` and `file` to the files themselves."""

import contextlib
import fnmatch
import itertools
import os
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from dali_cosmo._errors import DataError, SpecError, suggest
from dali_cosmo._spec.paths import (
    CAPTURE_IN_PATH,
    PLACEHOLDER,
    expanded,
    filled,
    natural_order,
    scheme_of,
    with_holes,
)
from dali_cosmo._storage.failures import Denied, NoRanges
from dali_cosmo._storage.stores.registry import ask_ahead, store_of

_GLOB_TOKEN = re.compile(CAPTURE_IN_PATH.pattern + r"|\*\*/|\[!?\]?[^]/]*\]|.", re.S)
_ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_WILDCARDS = {"**/": "(?:.*/)?", "*": "[^/]*"}


class FileMatch(NamedTuple):
    name: str  # the path below the fixed part of its pattern
    captures: dict[str, str]
    folder: str | None = None  # that fixed part, if the name has holes


def find_files(entries: list[str], joined: Collection[str] = ()) -> dict[str, FileMatch]:
    """In the files' names, the captures that are `joined` stay holes, as in snapshot_{step}.h5."""
    files, seen = {}, set()
    ask_ahead(entry for entry in entries if "://" in entry and not set("*{") & set(entry))
    for path, found in (each for entry in entries for each in _matches(entry, joined).items()):
        if (full := store_of(path).absolute(path)) in seen:
            raise SpecError(f"files: {full} is named twice, so its samples would be. List it once.")
        seen.add(full)
        files[path] = found
    return files


def is_zarr(path: str) -> bool:
    if not scheme_of(path):
        return os.path.isdir(path) and any(os.path.lexists(f"{path}/{n}") for n in _ZARR_MARKERS)
    return _kind_on_a_server(path) == "zarr"


def is_there(path: str) -> bool:
    return bool(_kind_on_a_server(path)) if scheme_of(path) else store_of(path).exists(path)


def _kind_on_a_server(path: str) -> str | None:
    """A file, a Zarr store or neither. A refusal counts only if nothing else is found."""
    store, refusal = store_of(path), None
    if set("*{") & set(path) and store.can_list(path):
        with contextlib.suppress(Denied):
            if not store.is_folder(path):  # a pattern, so spare the questions for Zarr's files
                return "file" if store.exists(path) else None
    markers = [(f"{path.rstrip('/')}/{name}", "zarr") for name in _ZARR_MARKERS]
    for candidate, kind in [(path, "file"), *markers]:
        try:
            if store.exists(candidate):
                return kind
        except (Denied, NoRanges) as error:
            refusal = refusal or error
    if refusal:
        raise refusal
    return None


class SideFile(NamedTuple):
    """A *side file*: the `file` of a field or label, read along with a sample's own file."""

    folder: str
    pattern: str
    captures: set[str]

    @classmethod
    def of(cls, entry: str | None) -> "SideFile | None":
        if entry is None:
            return None
        path = expanded(entry)
        if is_there(path := path.rstrip("/") or path):
            return cls("", _anywhere(path), set())
        _require_variables("file", entry, path)
        folder, pattern = _under_existing_folder(path)
        return cls(folder, pattern, set(PLACEHOLDER.findall(pattern)))

    def beside(self, own_file: str, captures: Mapping[str, str]) -> str:
        """The path of the side file that pairs with a sample's own file."""
        known = {**captures, "dir": os.path.dirname(own_file)} if self.captures else {}
        return os.path.join(self.folder, filled(self.pattern, known))


def _under_existing_folder(path: str) -> tuple[str, str]:
    """Split off the deepest existing folder, so brackets or braces in its name stay literal."""
    store, folder = store_of(path), os.path.dirname(path := re.sub(r"(?<!:)/+", "/", path))
    while folder != os.path.dirname(folder) and not store.is_folder(folder):
        folder = os.path.dirname(folder)
    return folder, path[len(folder) :].lstrip("/")


def _anywhere(path: str) -> str:
    """A path that no later change of the working directory affects."""
    return path if scheme_of(path) or path[:1] == "/" else os.path.join(os.getcwd(), path)


def _require_variables(key: str, entry: str, path: str) -> None:
    if variable := re.search(r"\$\{?(\w+)", _under_existing_folder(path)[1]):
        raise SpecError(f"{key}: {entry} needs the environment variable {variable[1]}. Set it.")


def _matches(entry: str, joined: Collection[str]) -> dict[str, FileMatch]:
    store = store_of(path := expanded(entry))
    if scheme_of(path):
        is_one = is_there(path)
    else:
        is_one = store.exists(path) and (not store.is_folder(path) or is_zarr(path))
    path = path.rstrip("/") or path
    if is_one:
        return {_anywhere(path): FileMatch(os.path.basename(path), {})}
    if store.is_folder(path):
        raise DataError(f"{path} is a folder. Name the files in it, as in {path}/*.h5.")
    if not store.can_list(path):
        _require_variables("files", entry, path)
        is_pattern = set("*{") & set(path)
        cause = "a web server cannot list its files. Name each" if is_pattern else "no such file"
        raise DataError(f"{path}: {cause}.")
    folder, pattern = _under_existing_folder(path)
    # Brackets and braces may be part of a name, as in "Tvir[4, 6]-*.h5", so try both readings.
    patterns = pattern, pattern.replace("[", "[[]")
    for has_captures, each in itertools.product((False, True), patterns):
        if found := _captured(folder, each, joined) if has_captures else _globbed(folder, each):
            names = sorted(found, key=natural_order)
            return {os.path.join(folder, name): found[name] for name in names}
    _require_variables("files", entry, path)
    beside = sorted(store.glob(folder, "*"), key=natural_order)
    nearest = suggest(pattern.partition("/")[0], beside)
    raise DataError(f"{path}: no such file. In {folder}: {nearest}")


def _globbed(folder: str, pattern: str) -> dict[str, FileMatch]:
    return {name: FileMatch(name, {}) for name in store_of(folder).glob(folder, pattern)}


def _captured(folder: str, pattern: str, joined: Collection[str]) -> dict[str, FileMatch]:
    """The files that match, with their captures. A repeated capture must match the same text."""
    names: list[str] = []  # of each group of the regular expression

    def as_regex(token: re.Match[str]) -> str:
        if token[1] is None:
            return _WILDCARDS.get(token[0]) or fnmatch.translate(token[0])[:-2]
        names.append(token[1])
        return f"(\\{names.index(token[1]) + 1})" if token[1] in names[:-1] else "([^/]*)"

    def found(hit: re.Match[str]) -> FileMatch:
        captures = dict(zip(names, hit.groups(), strict=True))
        if not holes:
            return FileMatch(hit[0], captures)
        spans = [(hit.span(number), name) for number, name in holes]
        return FileMatch(with_holes(hit[0], spans), captures, folder)

    regex = re.compile(_GLOB_TOKEN.sub(as_regex, pattern))
    holes = [(number, name) for number, name in enumerate(names, 1) if name in joined]
    paths = store_of(folder).glob(folder, CAPTURE_IN_PATH.sub("*", pattern)) if names else ()
    return {hit[0]: found(hit) for hit in map(regex.fullmatch, paths) if hit}
