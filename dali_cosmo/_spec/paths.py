"""From the entries of `files` to the files themselves."""

import glob
import math
import os
import re
from pathlib import PurePath

from dali_cosmo._errors import DataError, SpecError, suggest
from dali_cosmo._machine import absolute

# Such as \d, [^/] or [0-9.+-].
_NEVER_A_SLASH = re.compile(r"\\[dw.]|\[\^/\]|\[(?:0-9|a-z|A-Z|\\[dw.]|[\w.+])+-?\]")


def natural_order(text: str) -> tuple[list[str | int], str]:
    """A sort key under which rec2 comes before rec10."""
    parts = re.split(r"([0-9]+)", text)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], text


def most_slashes(pattern: str) -> float:
    """In any text that a regular expression matches. Infinite unless that is plain to see."""
    rest = _NEVER_A_SLASH.sub("_", pattern)
    has_only_names = re.fullmatch(r"[\w()<>?:|+*{},/-]*", rest)
    may_repeat_one = "/" in rest and re.search(r"[)/][+*{]", rest)
    return rest.count("/") if has_only_names and not may_repeat_one else math.inf


def anchored(entry: str, folder: str) -> str:
    """`entry`, made independent of the working directory. `~` and `$VARS` stay as written."""
    full = expanded(entry)
    beside = str(PurePath(folder, entry))
    if os.path.lexists(beside):
        return beside
    return entry if os.path.isabs(full) or full.startswith("$") else beside


def expanded(entry: str) -> str:
    return entry if os.path.lexists(entry) else os.path.expanduser(os.path.expandvars(entry))


def find_files(entries: list[str]) -> list[str]:
    files = [path for entry in entries for path in _matches(entry)]
    seen = set()
    for path in map(absolute, files):
        if path in seen:
            raise SpecError(f"files: {path} is named twice, so its samples would be. List it once.")
        seen.add(path)
    return files


def _matches(entry: str) -> list[str]:
    path = expanded(entry)
    if os.path.isdir(path):
        raise DataError(f"{path} is a folder. Name the files in it, as in {path}/*.h5.")
    if os.path.lexists(path):
        return [os.path.join(os.getcwd(), path)]
    # Folders that exist are taken as they are, whatever brackets their names hold.
    folder = next(parent for parent in PurePath(path).parents if os.path.isdir(parent))
    pattern = PurePath(path).relative_to(folder)
    found = glob.glob(str(pattern), root_dir=folder, recursive=True)
    if not found:  # such as "Tvir[4, 6]-*.h5", whose brackets are part of the name
        found = glob.glob(str(pattern).replace("[", "[[]"), root_dir=folder, recursive=True)
    if found:
        return [os.path.join(folder, name) for name in sorted(found, key=natural_order)]
    if variable := re.search(r"\$\{?(\w+)", path):
        raise SpecError(f"files: {entry} needs the environment variable {variable[1]}. Set it.")
    beside = sorted(glob.glob("*", root_dir=folder), key=natural_order)
    raise DataError(f"{path}: no such file. In {folder}: {suggest(pattern.parts[0], beside)}")
