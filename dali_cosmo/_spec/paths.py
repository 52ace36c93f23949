"""From the entries of `files` and `file` to the files themselves."""

import collections
import fnmatch
import glob
import itertools
import math
import os
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

from dali_cosmo._errors import DataError, SpecError, suggest
from dali_cosmo._machine import absolute

PLACEHOLDER = re.compile(r"\{(\w+)\}")
CAPTURE_IN_PATH = re.compile(r"(?<!\$)\{(\w+)\}")  # ${NAME} is a variable
_GLOB_TOKEN = re.compile(CAPTURE_IN_PATH.pattern + r"|\*\*/|\[!?\]?[^]/]*\]|.", re.S)
_WILDCARDS = {"**/": "(?:.*/)?", "*": "[^/]*"}
# Parts of a regular expression that cannot match a slash, such as \d, [^/] or [0-9.+-].
_NEVER_A_SLASH = re.compile(r"\\[dw.]|\[\^/\]|\[(?:0-9|a-z|A-Z|\\[dw.]|[\w.+])+-?\]")


def natural_order(text: str) -> tuple[list[str | int], str]:
    """A sort key under which rec2 comes before rec10."""
    parts = re.split(r"([0-9]+)", text)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], text


def most_slashes(pattern: str) -> float:
    """The most slashes in any match of a regular expression; infinite if that is hard to tell."""
    rest = _NEVER_A_SLASH.sub("_", pattern)
    has_only_names = re.fullmatch(r"[\w()<>?:|+*{},/-]*", rest)
    may_repeat_one = "/" in rest and re.search(r"[)/][+*{]", rest)
    return rest.count("/") if has_only_names and not may_repeat_one else math.inf


def anchored(entry: str, folder: str) -> str:
    """`entry`, made independent of the working directory. `~` and `$VARS` stay as written."""
    if entry.startswith("{dir}") and not os.path.lexists(os.path.join(folder, "{dir}")):
        return entry
    full = expanded(entry)
    beside = str(PurePath(folder, entry))
    if os.path.lexists(beside):
        return beside
    return entry if os.path.isabs(full) or full.startswith("$") else beside


def expanded(entry: str) -> str:
    return entry if os.path.lexists(entry) else os.path.expanduser(os.path.expandvars(entry))


def filled(template: str, captures: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda hole: captures.get(hole[1], hole[0]), template)


class Found(NamedTuple):
    name: str  # the path below the fixed part of its pattern
    captures: dict[str, str]


def find_files(entries: list[str]) -> dict[str, Found]:
    files, seen = {}, set()
    for path, found in (each for entry in entries for each in _matches(entry).items()):
        if (full := absolute(path)) in seen:
            raise SpecError(f"files: {full} is named twice, so its samples would be. List it once.")
        seen.add(full)
        files[path] = found
    return files


def told_apart(names: Mapping[str, str]) -> dict[str, str]:
    """Each path's name, with as many of its folders as set it apart from the others."""
    names = dict(names)
    while True:
        counts = collections.Counter(names.values())
        shared = [path for path, name in names.items() if counts[name] > 1 and name != path]
        if not shared:
            return names
        for path in shared:
            names[path] = "/".join(path.split("/")[-2 - names[path].count("/") :])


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
        if os.path.lexists(path):
            return cls(os.getcwd(), path, set())
        _require_variables("file", entry, path)
        folder, pattern = _under_existing_folder(path)
        return cls(folder, pattern, set(PLACEHOLDER.findall(pattern)))

    def beside(self, own_file: str, captures: Mapping[str, str]) -> str:
        """The path of the side file that pairs with a sample's own file."""
        known = {**captures, "dir": os.path.dirname(own_file)} if self.captures else {}
        return os.path.join(self.folder, filled(self.pattern, known))


def _under_existing_folder(path: str) -> tuple[str, str]:
    """Split off the deepest existing folder, so brackets or braces in its name stay literal."""
    folder = next(parent for parent in PurePath(path).parents if os.path.isdir(parent))
    return str(folder), str(PurePath(path).relative_to(folder))


def _require_variables(key: str, entry: str, path: str) -> None:
    if variable := re.search(r"\$\{?(\w+)", _under_existing_folder(path)[1]):
        raise SpecError(f"{key}: {entry} needs the environment variable {variable[1]}. Set it.")


def _matches(entry: str) -> dict[str, Found]:
    path = expanded(entry)
    if os.path.isdir(path):
        raise DataError(f"{path} is a folder. Name the files in it, as in {path}/*.h5.")
    if os.path.lexists(path):
        return {os.path.join(os.getcwd(), path): Found(os.path.basename(path), {})}
    folder, pattern = _under_existing_folder(path)
    # Brackets and braces may be part of a name, as in "Tvir[4, 6]-*.h5", so try both readings.
    patterns = pattern, pattern.replace("[", "[[]")
    for search, each in itertools.product((_globbed, _captured), patterns):
        if found := search(folder, each):
            names = sorted(found, key=natural_order)
            return {os.path.join(folder, name): Found(name, found[name]) for name in names}
    _require_variables("files", entry, path)
    beside = sorted(glob.glob("*", root_dir=folder), key=natural_order)
    nearest = suggest(PurePath(pattern).parts[0], beside)
    raise DataError(f"{path}: no such file. In {folder}: {nearest}")


def _globbed(folder: str, pattern: str) -> dict[str, dict[str, str]]:
    return {name: {} for name in glob.glob(pattern, root_dir=folder, recursive=True)}


def _captured(folder: str, pattern: str) -> dict[str, dict[str, str]]:
    """The files that match, with their captures. A repeated capture must match the same text."""
    names: list[str] = []

    def as_regex(token: re.Match[str]) -> str:
        if token[1] is None:
            return _WILDCARDS.get(token[0]) or fnmatch.translate(token[0])[:-2]
        if token[1] in names:
            return f"(?:\\{names.index(token[1]) + 1})"
        names.append(token[1])
        return "([^/]*)"

    regex = re.compile(_GLOB_TOKEN.sub(as_regex, pattern))
    hits = map(
        regex.fullmatch, _globbed(folder, CAPTURE_IN_PATH.sub("*", pattern)) if names else ()
    )
    return {hit[0]: dict(zip(names, hit.groups(), strict=True)) for hit in hits if hit}
