"""Works on the text of a spec's paths: their variables, placeholders, order and base folder."""

import collections
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath

PLACEHOLDER = re.compile(r"\{(\w+)\}")
CAPTURE_IN_PATH = re.compile(r"(?<!\$)\{(\w+)\}")  # ${NAME} is an environment variable

_SCHEME = re.compile(r"([a-z][a-z0-9+]*)://")
# An absolute path with no repeated or trailing slash, and no part that begins with a dot.
_NORMALIZED_PATH = re.compile(r"(/[^/.][^/]*)+")
_DIGITS = re.compile(r"([0-9]+)")

# These three examine the text of a user's regular expression.
# Pieces that cannot match a slash, such as \d, [^/] or [0-9.+-].
_NEVER_A_SLASH = re.compile(r"\\[dw.]|\[\^/\]|\[(?:0-9|a-z|A-Z|\\[dw.]|[\w.+])+-?\]")
_ONLY_LITERALS_AND_GROUPS = re.compile(r"[\w()<>?:|+*{},/-]*")
_REPEATED_GROUP_OR_SLASH = re.compile(r"[)/][+*{]")


def scheme_of(path: str) -> str:
    """Return "s3" for s3://bucket/a.h5, and "" for a local path."""
    if "://" not in path:  # much quicker than the regular expression
        return ""
    match = _SCHEME.match(path)
    return match[1] if match else ""


def expand_path(entry: str) -> str:
    """Expand `~` and `$VARIABLES` in a path, unless a file has that very name."""
    may_expand = entry.startswith("~") or "$" in entry
    if not may_expand or os.path.lexists(entry):
        return entry
    return os.path.expanduser(os.path.expandvars(entry))


def anchor_path(entry: str, folder: str) -> str:
    """Put a relative path under `folder`, so that it does not depend on the working directory.

    `~` and `$VARIABLES` stay as they are written, to be expanded wherever the spec is used.
    """
    if scheme_of(entry):
        return entry
    if entry.startswith("{dir}") and not os.path.lexists(os.path.join(folder, "{dir}")):
        return entry  # it is relative to the sample's main file
    if _NORMALIZED_PATH.fullmatch(entry):
        return entry  # without asking the file system, since a spec may list thousands
    under_folder = str(PurePath(folder, entry))
    if os.path.lexists(under_folder):
        return under_folder
    expansion = expand_path(entry)
    begins_with_unset_variable = expansion.startswith("$")
    if os.path.isabs(expansion) or scheme_of(expansion) or begins_with_unset_variable:
        return entry
    return under_folder


def fill_placeholders(template: str, captures: Mapping[str, str]) -> str:
    """Replace each `{name}` by that capture's text. Other placeholders stay as they are."""
    return PLACEHOLDER.sub(lambda match: captures.get(match[1], match[0]), template)


def insert_placeholders(text: str, spans: Sequence[tuple[tuple[int, int], str]]) -> str:
    """Replace each span of the text by the placeholder `{name}`: the inverse of `filled`.

    Each item of `spans` is ((start, stop), name). A negative start is skipped: `re` gives that
    for a group that took no part in the match.
    """
    # From right to left, so that the spans still to be replaced do not move.
    for (start, stop), name in sorted(spans, reverse=True):
        if start >= 0:
            text = f"{text[:start]}{{{name}}}{text[stop:]}"
    return text


def natural_sort_key(text: str) -> tuple[list[str | int], str]:
    """Return a sort key under which rec2 comes before rec10.

    The text itself breaks ties, such as that between rec2 and rec02.
    """
    parts: list[str | int] = _DIGITS.split(text)
    for index in range(1, len(parts), 2):  # every second part is a run of digits
        parts[index] = int(parts[index])
    return parts, text


def disambiguate_names(names: Mapping[str, str]) -> dict[str, str]:
    """Lengthen names by their parent folders until no two paths have the same name.

    `names` maps each path to its last parts. If /x/a/1.h5 and /x/b/1.h5 are both named 1.h5, they
    become a/1.h5 and b/1.h5.
    """
    names = dict(names)
    while True:
        counts = collections.Counter(names.values())
        ambiguous = [path for path, name in names.items() if counts[name] > 1 and name != path]
        if not ambiguous:
            return names
        for path in ambiguous:
            parts_in_name = names[path].count("/") + 1
            longer_tail = path.split("/")[-(parts_in_name + 1) :]
            names[path] = "/".join(longer_tail)


def max_slashes_in_match(pattern: str) -> float:
    """Return an upper bound on the slashes in any match of a regular expression.

    That is how deep a search of an HDF5 file's groups must go. It is infinite for any pattern in
    which a wildcard might match a slash, or a slash might be repeated.
    """
    simplified = _NEVER_A_SLASH.sub("_", pattern)
    if not _ONLY_LITERALS_AND_GROUPS.fullmatch(simplified):
        return math.inf
    if "/" in simplified and _REPEATED_GROUP_OR_SLASH.search(simplified):
        return math.inf
    return simplified.count("/")
