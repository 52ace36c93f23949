"""Finds the files that a spec's `files` and `file` entries name.

An entry is a path or a pattern. A pattern may hold glob's wildcards, and *captures* such as
`{step}`, which match as `*` does and record the text that they matched.
"""

import contextlib
import fnmatch
import os
import re
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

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
from dali_cosmo._storage.failures import Denied, NoRanges, RequestFailed
from dali_cosmo._storage.stores.registry import ask_ahead, store_of
from dali_cosmo._storage.stores.store import looks_like_pattern

# A capture, "**/", a set of characters such as [!a-z], or any one character.
_PATTERN_TOKEN = re.compile(CAPTURE_IN_PATH.pattern + r"|\*\*/|\[!?\]?[^]/]*\]|.", re.S)
_REGEX_OF_WILDCARD = {"**/": "(?:.*/)?", "*": "[^/]*"}
_REPEATED_SLASHES = re.compile(r"(?<!:)/+")  # but not those of "://"
_VARIABLE = re.compile(r"\$\{?(\w+)")
_ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")


class FileMatch(NamedTuple):
    """How one file matched an entry of `files`.

    Attributes:
        name: The file's path below the fixed folder of its pattern. The captures that the spec
            joins along stay placeholders, as in snapshot_{step}.h5, so that all the files of one
            join have the same name.
        captures: The text that each capture matched.
        folder: That fixed folder, if `name` has placeholders.
    """

    name: str
    captures: dict[str, str]
    folder: str | None = None


class SideFile(NamedTuple):
    """The `file` of a field or label, which is read along with a sample's main file.

    Attributes:
        folder: The start of its path, which is taken literally.
        pattern: The rest, in which the captures of the main file are filled in.
        captures: The names of those captures. "dir" stands for the main file's folder.
    """

    folder: str
    pattern: str
    captures: set[str]

    @classmethod
    def of(cls, entry: str | None) -> "SideFile | None":
        """Parse a `file` entry. If a file has that very name, its braces are not captures."""
        if entry is None:
            return None
        path = _without_trailing_slashes(expanded(entry))
        if is_there(path):
            return cls("", _from_working_directory(path), set())
        _require_variables_set("file", entry, path)
        folder, pattern = _split_at_existing_folder(path)
        return cls(folder, pattern, set(PLACEHOLDER.findall(pattern)))

    def beside(self, main_file: str, captures: Mapping[str, str]) -> str:
        """Return the path of the side file that pairs with this main file."""
        if not self.captures:
            return os.path.join(self.folder, self.pattern)
        values = {**captures, "dir": os.path.dirname(main_file)}
        return os.path.join(self.folder, filled(self.pattern, values))


def find_files(entries: list[str], joined: Collection[str] = ()) -> dict[str, FileMatch]:
    """Find the files of each entry in turn, and return how each one matched, by its path.

    `joined` names the captures that the spec joins along. A Zarr store counts as one file.
    """
    ask_ahead(entry for entry in entries if "://" in entry and not looks_like_pattern(entry))
    files = {}
    absolute_paths = set()
    for entry in entries:
        for path, file_match in _find_files_of_entry(entry, joined).items():
            absolute_path = store_of(path).absolute(path)
            if absolute_path in absolute_paths:
                raise SpecError(
                    f"files: {absolute_path} is named twice, so its samples would be. List it once."
                )
            absolute_paths.add(absolute_path)
            files[path] = file_match
    return files


def is_zarr(path: str) -> bool:
    """Whether the path is a folder that holds Zarr's metadata."""
    if scheme_of(path):
        return _probe_server(path) == "zarr"
    if not os.path.isdir(path):
        return False
    return any(os.path.lexists(f"{path}/{name}") for name in _ZARR_METADATA_FILES)


def is_there(path: str) -> bool:
    """Whether anything is at a local path, or a file or a Zarr store at a URL."""
    if scheme_of(path):
        return _probe_server(path) is not None
    return store_of(path).exists(path)


def _probe_server(url: str) -> Literal["file", "zarr"] | None:
    """Ask a server whether a URL is a file, a Zarr store or neither.

    Servers may refuse a request for a folder, or for a file that they lack. So a refusal is raised
    only if nothing is found.
    """
    store = store_of(url)
    if looks_like_pattern(url) and store.can_list(url):
        with contextlib.suppress(Denied):
            if not store.is_folder(url):  # which saves the requests for Zarr's metadata
                return "file" if store.exists(url) else None

    metadata_urls = [f"{url.rstrip('/')}/{name}" for name in _ZARR_METADATA_FILES]
    refusals: list[RequestFailed] = []
    for candidate in [url, *metadata_urls]:
        try:
            if store.exists(candidate):
                return "file" if candidate == url else "zarr"
        except (Denied, NoRanges) as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    return None


def _find_files_of_entry(entry: str, joined: Collection[str]) -> dict[str, FileMatch]:
    """Return the one file with this very name, or else the matches of the entry as a pattern."""
    path = expanded(entry)
    store = store_of(path)
    if scheme_of(path):
        is_one_file = is_there(path)
    else:
        is_one_file = store.exists(path) and (not store.is_folder(path) or is_zarr(path))
    path = _without_trailing_slashes(path)
    if is_one_file:
        return {_from_working_directory(path): FileMatch(os.path.basename(path), {})}

    if store.is_folder(path):
        raise DataError(f"{path} is a folder. Name the files in it, as in {path}/*.h5.")
    if not store.can_list(path):
        _require_variables_set("files", entry, path)
        if looks_like_pattern(path):
            raise DataError(f"{path}: a web server cannot list its files. Name each.")
        raise DataError(f"{path}: no such file.")

    folder, pattern = _split_at_existing_folder(path)
    matches = _match_pattern(folder, pattern, joined)
    if not matches:
        _require_variables_set("files", entry, path)
        names_in_folder = sorted(store.glob(folder, "*"), key=natural_order)
        suggestion = suggest(pattern.partition("/")[0], names_in_folder)
        raise DataError(f"{path}: no such file. In {folder}: {suggestion}")
    names = sorted(matches, key=natural_order)
    return {os.path.join(folder, name): matches[name] for name in names}


def _match_pattern(folder: str, pattern: str, joined: Collection[str]) -> dict[str, FileMatch]:
    """Return the matches of a pattern, by their paths below the folder.

    Brackets and braces may be part of a name, as in "Tvir[4, 6]-*.h5". So the pattern is read in
    up to four ways, and the first that matches any file wins.
    """
    with_literal_brackets = pattern.replace("[", "[[]")
    return (
        _match_with_literal_braces(folder, pattern)
        or _match_with_literal_braces(folder, with_literal_brackets)
        or _match_with_captures(folder, pattern, joined)
        or _match_with_captures(folder, with_literal_brackets, joined)
    )


def _match_with_literal_braces(folder: str, pattern: str) -> dict[str, FileMatch]:
    return {name: FileMatch(name, {}) for name in store_of(folder).glob(folder, pattern)}


def _match_with_captures(
    folder: str, pattern: str, joined: Collection[str]
) -> dict[str, FileMatch]:
    """List the files with `*` for each capture, then read the captures off their names."""
    regex, capture_names = _compile_pattern(pattern)
    if not capture_names:
        return {}
    joined_captures = [
        (number, capture) for number, capture in enumerate(capture_names, 1) if capture in joined
    ]
    matches = {}
    for name in store_of(folder).glob(folder, CAPTURE_IN_PATH.sub("*", pattern)):
        regex_match = regex.fullmatch(name)
        if regex_match is None:
            continue
        captures = dict(zip(capture_names, regex_match.groups(), strict=True))
        if joined_captures:
            spans = [(regex_match.span(number), capture) for number, capture in joined_captures]
            matches[name] = FileMatch(with_holes(name, spans), captures, folder)
        else:
            matches[name] = FileMatch(name, captures)
    return matches


def _compile_pattern(pattern: str) -> tuple[re.Pattern[str], list[str]]:
    """Translate a pattern to a regular expression, and name the capture of each of its groups."""
    regex_parts = []
    capture_names: list[str] = []
    for token in _PATTERN_TOKEN.finditer(pattern):
        text = token[0]
        capture = token[1]
        if capture in capture_names:  # a repeated capture must match the same text again
            first_group = capture_names.index(capture) + 1
            regex_parts.append(f"(\\{first_group})")
            capture_names.append(capture)
        elif capture is not None:
            regex_parts.append("([^/]*)")
            capture_names.append(capture)
        elif text in _REGEX_OF_WILDCARD:
            regex_parts.append(_REGEX_OF_WILDCARD[text])
        else:
            regex_parts.append(fnmatch.translate(text)[: -len(r"\Z")])
    return re.compile("".join(regex_parts)), capture_names


def _split_at_existing_folder(path: str) -> tuple[str, str]:
    """Split a pattern into its deepest folder that exists, and the rest.

    Brackets and braces in that folder's name are thus taken literally.
    """
    store = store_of(path)
    path = _REPEATED_SLASHES.sub("/", path)
    folder = os.path.dirname(path)
    while folder != os.path.dirname(folder) and not store.is_folder(folder):
        folder = os.path.dirname(folder)
    return folder, path[len(folder) :].lstrip("/")


def _require_variables_set(spec_key: str, entry: str, path: str) -> None:
    """Raise if an environment variable is left in a path that was expanded but not found."""
    _, pattern = _split_at_existing_folder(path)
    variable = _VARIABLE.search(pattern)
    if variable:
        raise SpecError(
            f"{spec_key}: {entry} needs the environment variable {variable[1]}. Set it."
        )


def _from_working_directory(path: str) -> str:
    """Return a path that no later change of the working directory affects."""
    if path.startswith("/") or scheme_of(path):
        return path
    return os.path.join(os.getcwd(), path)


def _without_trailing_slashes(path: str) -> str:
    return path.rstrip("/") or path  # the root keeps its slash
