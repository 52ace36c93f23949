"""The paths that a spec holds: their captures, their order and the folder that they begin in."""

import collections
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath

PLACEHOLDER = re.compile(r"\{(\w+)\}")
CAPTURE_IN_PATH = re.compile(r"(?<!\$)\{(\w+)\}")  # ${NAME} is a variable
_TIDY_PATH = re.compile(r"(/[^/.][^/]*)+")
# Pieces of a regular expression that cannot match a slash, such as \d, [^/] or [0-9.+-].
_NEVER_A_SLASH = re.compile(r"\\[dw.]|\[\^/\]|\[(?:0-9|a-z|A-Z|\\[dw.]|[\w.+])+-?\]")


def scheme_of(path: str) -> str:
    """`s3` for s3://bucket/a.h5; empty for a local path."""
    found = "://" in path and re.match(r"([a-z][a-z0-9]*)(\+[a-z2-7]+)?://", path)
    return found[1] if found else ""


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
    if scheme_of(entry):
        return entry
    if entry.startswith("{dir}") and not os.path.lexists(os.path.join(folder, "{dir}")):
        return entry
    if _TIDY_PATH.fullmatch(entry):  # a spec may list thousands
        return entry
    full = expanded(entry)
    beside = str(PurePath(folder, entry))
    if os.path.lexists(beside):
        return beside
    return entry if os.path.isabs(full) or full.startswith("$") or scheme_of(full) else beside


def expanded(entry: str) -> str:
    is_literal = not re.match(r"~|.*\$", entry, re.S) or os.path.lexists(entry)
    return entry if is_literal else os.path.expanduser(os.path.expandvars(entry))


def filled(template: str, captures: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda hole: captures.get(hole[1], hole[0]), template)


def with_holes(text: str, spans: Sequence[tuple[tuple[int, int], str]]) -> str:
    """The text with `{name}` in place of each span."""
    for (start, stop), name in sorted(spans, reverse=True) if spans[1:] else spans:
        text = text if start < 0 else f"{text[:start]}{{{name}}}{text[stop:]}"
    return text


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
