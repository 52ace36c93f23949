"""Finds the files that a spec's `files` and `file` entries name.

An entry is a path or a pattern. A pattern may hold glob's wildcards, and *captures* such as
`{step}`, which match as `*` does and record the text that they matched.
"""

import contextlib
import fnmatch
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from dali_cosmo._errors import DataError, SpecError, suggest
from dali_cosmo._spec.paths import (
    CAPTURE_IN_PATH,
    PLACEHOLDER,
    fill_placeholders,
    insert_placeholders,
    natural_sort_key,
)
from dali_cosmo._spec.schema import StorageKeys
from dali_cosmo._storage.failures import Denied, NoRanges, RequestFailed
from dali_cosmo._storage.stores.local import LOCAL
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.registry import parse_path, prefetch_statuses
from dali_cosmo._storage.stores.store import looks_like_pattern

# A capture, "**/", a set of characters such as [!a-z], or any one character.
_PATTERN_TOKEN = re.compile(CAPTURE_IN_PATH.pattern + r"|\*\*/|\[!?\]?[^]/]*\]|.", re.S)
_REGEX_OF_WILDCARD = {"**/": "(?:.*/)?", "*": "[^/]*"}
_REPEATED_SLASHES = re.compile(r"(?<!:)/+")  # after a colon, two may be a part of the name
_VARIABLE = re.compile(r"\$\{?(\w+)")
_ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")
_NO_FOLDER = StorePath(LOCAL, "")  # where a relative pattern starts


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
    folder: StorePath | None = None


class SideFile(NamedTuple):
    """The `file` of a field or label, which is read along with a sample's main file.

    Attributes:
        folder: The start of its path, which is taken literally. Without `pattern`, all of it.
        pattern: The rest, in which the captures of the main file are filled in.
        captures: The names of those captures. "dir" stands for the main file's folder.
    """

    folder: StorePath
    pattern: str
    captures: set[str]

    @classmethod
    def parse(cls, entry: str | None, storage: StorageKeys) -> "SideFile | None":
        """Parse a `file` entry. If a file has that very name, its braces are not captures."""
        if entry is None:
            return None
        path = parse_path(entry, storage).without_trailing_slashes()
        if path_exists(path):
            return cls(_from_working_directory(path), "", set())
        _require_variables_set("file", entry, path)
        folder, pattern = _split_at_existing_folder(path)
        return cls(folder, pattern, set(PLACEHOLDER.findall(pattern)))

    def path_for(self, main_file: StorePath, captures: Mapping[str, str]) -> StorePath:
        """Return the path of the side file that pairs with this main file."""
        if not self.pattern:
            return self.folder
        if not self.captures:
            return self.folder / self.pattern
        if "dir" not in self.captures:
            return self.folder / fill_placeholders(self.pattern, captures)
        rest = fill_placeholders(self.pattern, {**captures, "dir": main_file.parent.key})
        if self.folder == _NO_FOLDER and self.pattern.startswith("{dir}"):
            return StorePath(main_file.store, rest)  # though the entry looked like a local path
        return self.folder / rest


def find_files(
    entries: Sequence[str], storage: StorageKeys, joined: Collection[str] = ()
) -> dict[StorePath, FileMatch]:
    """Find the files of each entry in turn, and return how each one matched, by its path.

    `joined` names the captures that the spec joins along. A Zarr store counts as one file.
    """
    entry_paths = [parse_path(entry, storage) for entry in entries]
    prefetch_statuses(path for path in entry_paths if not looks_like_pattern(path.key))
    files = {}
    absolute_paths = set()
    for entry, entry_path in zip(entries, entry_paths, strict=True):
        for path, file_match in _find_files_of_entry(entry, entry_path, joined):
            absolute_path = path.absolute()
            if absolute_path in absolute_paths:
                raise SpecError(
                    f"files: {absolute_path} is named twice, so its samples would be. List it once."
                )
            absolute_paths.add(absolute_path)
            files[path] = file_match
    return files


def is_zarr(path: StorePath) -> bool:
    """Whether the path is a folder that holds Zarr's metadata."""
    if path.os_path is None:
        return _probe_server(path) == "zarr"
    if not path.is_folder():
        return False
    return any((path / name).exists() for name in _ZARR_METADATA_FILES)


def path_exists(path: StorePath) -> bool:
    """Whether anything is at a local path, or a file or a Zarr store at a URL."""
    if path.os_path is None:
        return _probe_server(path) is not None
    return path.exists()


def _probe_server(path: StorePath) -> Literal["file", "zarr"] | None:
    """Ask a server whether a path is a file, a Zarr store or neither.

    Servers may refuse a request for a folder, or for a file that they lack. So a refusal is raised
    only if nothing is found.
    """
    if looks_like_pattern(path.key) and path.can_list():
        with contextlib.suppress(Denied):
            if not path.is_folder():  # which saves the requests for Zarr's metadata
                return "file" if path.exists() else None

    folder = path.without_trailing_slashes()
    metadata_paths = [folder / name for name in _ZARR_METADATA_FILES]
    refusals: list[RequestFailed] = []
    for candidate in [path, *metadata_paths]:
        try:
            if candidate.exists():
                return "file" if candidate == path else "zarr"
        except (Denied, NoRanges) as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    return None


def _find_files_of_entry(
    entry: str, path: StorePath, joined: Collection[str]
) -> Iterator[tuple[StorePath, FileMatch]]:
    """Yield the one file with this very name, or else the matches of the entry as a pattern."""
    if path.os_path is None:
        is_one_file = path_exists(path)
    else:
        is_one_file = path.exists() and (not path.is_folder() or is_zarr(path))
    path = path.without_trailing_slashes()
    if is_one_file:
        name = str(path).rpartition("/")[2]  # a Zarr store that fills a bucket has the bucket's
        yield _from_working_directory(path), FileMatch(name, {})
        return

    if path.is_folder():
        raise DataError(f"{path} is a folder. Name the files in it, as in {path}/*.h5.")
    if not path.can_list():
        _require_variables_set("files", entry, path)
        if looks_like_pattern(str(path)):
            raise DataError(f"{path}: a web server cannot list its files. Name each.")
        raise DataError(f"{path}: no such file.")

    folder, pattern = _split_at_existing_folder(path)
    matches = _match_pattern(folder, pattern, joined)
    if not matches:
        _require_variables_set("files", entry, path)
        names_in_folder = sorted(folder.glob("*"), key=natural_sort_key)
        suggestion = suggest(pattern.partition("/")[0], names_in_folder)
        raise DataError(f"{path}: no such file. In {folder}: {suggestion}")
    store, key_prefix = folder / ""  # to join each of 100,000 names with `/` would be slower
    for name in sorted(matches, key=natural_sort_key):
        yield StorePath(store, key_prefix + name), matches[name]


def _match_pattern(
    folder: StorePath, pattern: str, joined: Collection[str]
) -> dict[str, FileMatch]:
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


def _match_with_literal_braces(folder: StorePath, pattern: str) -> dict[str, FileMatch]:
    return {name: FileMatch(name, {}) for name in folder.glob(pattern)}


def _match_with_captures(
    folder: StorePath, pattern: str, joined: Collection[str]
) -> dict[str, FileMatch]:
    """List the files with `*` for each capture, then read the captures off their names."""
    regex, capture_names = _compile_pattern(pattern)
    if not capture_names:
        return {}
    joined_captures = [
        (number, capture) for number, capture in enumerate(capture_names, 1) if capture in joined
    ]
    matches = {}
    for name in folder.glob(CAPTURE_IN_PATH.sub("*", pattern)):
        regex_match = regex.fullmatch(name)
        if regex_match is None:
            continue
        captures = dict(zip(capture_names, regex_match.groups(), strict=True))
        if joined_captures:
            spans = [(regex_match.span(number), capture) for number, capture in joined_captures]
            matches[name] = FileMatch(insert_placeholders(name, spans), captures, folder)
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


def _split_at_existing_folder(path: StorePath) -> tuple[StorePath, str]:
    """Split a pattern into its deepest folder that exists, and the rest.

    Brackets and braces in that folder's name are thus taken literally.
    """
    key = _REPEATED_SLASHES.sub("/", path.key)
    folder = StorePath(path.store, key).parent
    while folder != folder.parent and not folder.is_folder():
        folder = folder.parent
    return folder, key[len(folder.key) :].lstrip("/")


def _require_variables_set(spec_key: str, entry: str, path: StorePath) -> None:
    """Raise if an environment variable is left in a path that was expanded but not found."""
    _, pattern = _split_at_existing_folder(path)
    variable = _VARIABLE.search(pattern)
    if variable:
        raise SpecError(
            f"{spec_key}: {entry} needs the environment variable {variable[1]}. Set it."
        )


def _from_working_directory(path: StorePath) -> StorePath:
    """Return a path that no later change of the working directory affects."""
    if path.key.startswith("/") or path.store is not LOCAL:
        return path
    return StorePath(LOCAL, os.getcwd()) / path.key
