"""Guesses fields, labels and axes from the shapes and names of datasets."""

import math
import re
from typing import Any

from dali_cosmo._cli.contents import Entry, Kind
from dali_cosmo._errors import DataError
from dali_cosmo._formats.stored_array import WHOLE_FILE
from dali_cosmo._spec.conflicts import RESERVED
from dali_cosmo._spec.paths import PLACEHOLDER

_MOST_CHANNELS = 16
_MOST_LABEL_COLUMNS = 32
_MOST_ENTRIES = 8
_CROP_FROM_CELLS = 2**26


def _size(entry: Entry) -> int:
    return math.prod(entry.shape) * len(entry.paths)


def _readable(kind: Kind) -> list[Entry]:
    """The largest first."""
    entries = (entry for entry in kind.entries if entry.form.read_path != "none" and _size(entry))
    entries = (entry for entry in entries if not PLACEHOLDER.search(entry.name))
    return sorted(entries, key=_size, reverse=True)


def _fields(kind: Kind) -> list[Entry]:
    return [entry for entry in _readable(kind) if 1 <= entry.form.rank <= 5]


def guess_keys(kind: Kind) -> tuple[dict[str, Any], dict[tuple[str, ...], str]]:
    """The spec's keys, and a note on each guess."""
    if not (candidates := _fields(kind)):
        raise DataError(
            f"{kind.files[0]} has no numeric dataset of 1 to 5 axes to make a field of."
        )
    main = candidates[0]
    numbers = main.numbers
    related = [entry for entry in _readable(kind) if entry.numbers == numbers]
    has_rows = _has_rows(main, related)
    keys: dict[str, Any] = {}
    notes: dict[tuple[str, ...], str] = {}
    if main.paths[1:]:
        keys["match"] = _filled(main, r"(?P<{}>[0-9.]+)", re.escape)
        notes["match",] = f"guess: {len(main.paths)} groups of samples"
    sections = {
        "fields": _guess_fields(main, related, has_rows),
        "labels": _guess_labels(main, related, has_rows, kind.varying_attributes()),
    }
    taken = set(RESERVED)
    for section, guesses in sections.items():
        for path, part, note in guesses[:_MOST_ENTRIES]:
            name = _new_name(path, taken)
            keys.setdefault(section, {})[name], notes[section, name] = part, f"guess: {note}"
    extents = _extents(main, has_rows)
    if math.prod(extents) >= _CROP_FROM_CELLS:
        keys["crop"], notes["crop",] = min(128, *extents), "guess: a whole sample is very large"
    return keys, notes


def _is_label_of(entry: Entry, main: Entry) -> bool:
    is_small = entry.form.rank in (1, 2) and math.prod(entry.shape[1:]) <= _MOST_LABEL_COLUMNS
    return entry is not main and is_small and entry.lengths == main.lengths


def _has_rows(main: Entry, related: list[Entry]) -> bool:
    shape = main.shape
    if len(shape) == 5 or (len(shape) > 1 and len(main.lengths) > 1):
        return True
    labels = [entry for entry in related if _is_label_of(entry, main)]
    if len(shape) == 1 or shape[0] == shape[1]:  # beside a cube, one column may be coordinates
        return len(shape) > 2 and any(label.form.rank == 2 for label in labels)
    return bool(labels) or (len(shape) == 4 and shape[0] > _MOST_CHANNELS)


def _axes(entry: Entry, has_rows: bool) -> str:
    sizes = entry.shape[has_rows:]
    space = "xyz"[: len(sizes) - 1]
    end = min(sizes[0], sizes[-1])
    stands_out = len(sizes) > 2 and end <= _MOST_CHANNELS and end < sorted(sizes)[1]
    if len(sizes) == 4 or stands_out:
        return "n" * has_rows + (space + "c" if sizes[-1] == end else "c" + space)
    return "n" * has_rows + "xyz"[: len(sizes)]


def _extents(entry: Entry, has_rows: bool) -> list[int]:
    if not 1 <= entry.form.rank - has_rows <= 4:
        return []
    axes = zip(_axes(entry, has_rows), entry.shape, strict=True)
    return [size for axis, size in axes if axis in "xyz"]


Guess = tuple[str, dict[str, Any], str]


def _guess_fields(main: Entry, related: list[Entry], has_rows: bool) -> list[Guess]:
    alike = {
        _filled(entry, "{{{}}}"): entry
        for entry in related
        if _extents(entry, has_rows) == _extents(main, has_rows)
        and (entry.lengths == main.lengths or not has_rows)
    }
    guesses: list[Guess] = []
    while alike:
        path, entry = next(iter(alike.items()))
        axes = _axes(entry, has_rows)
        field: dict[str, Any] = {"dataset": path, "axes": axes}
        note = f"axes, for the shape {entry.shape}"
        components = [path[:-1] + axis for axis in "xyz" if axis in axes]
        if (
            "c" not in axes
            and components[1:]
            and components[0] == path
            and alike.keys() >= {*components}
        ):
            field |= {"dataset": components, "vectors": [list(range(len(components)))]}
            path, note = path[:-1], f"{note}; a vector, by the names"
        elif "int" in entry.form.dtype and re.search("mask|label", path.lower()):
            field["dtype"], note = "int64", f"{note}; a mask, by the name"
        for used in components if "vectors" in field else [path]:
            del alike[used]
        if path == WHOLE_FILE:
            path, field = "x", {"axes": axes}
        guesses.append((path, field, note))
    return guesses


def _guess_labels(
    main: Entry, related: list[Entry], has_rows: bool, attributes: list[str]
) -> list[Guess]:
    def fits(entry: Entry) -> bool:
        if has_rows:
            return _is_label_of(entry, main)
        is_small = math.prod(entry.shape) <= _MOST_CHANNELS and len(entry.lengths) == 1
        is_near = main.name.startswith(entry.name.rpartition("/")[0])
        return is_small and is_near and entry.form.rank <= 1 and entry is not main

    note = "one row per sample" if has_rows else "a few values per sample"
    paths = [_filled(entry, "{{{}}}") for entry in related if fits(entry)]
    attributes = [path for path in attributes if "seed" not in path.lower()]
    return [
        *((path, {"attribute": path}, "it differs between files") for path in attributes),
        *((path, {"dataset": path}, note) for path in paths),
        *((name, {"capture": name}, "a number in the path") for name in _captures(main)),
    ]


def _captures(entry: Entry) -> list[str]:
    return [f"number{count + 1}" for count in range(entry.parts.count(None))]


def _filled(entry: Entry, hole: str, quote: Any = str) -> str:
    names = iter(_captures(entry))
    return "".join(hole.format(next(names)) if p is None else quote(p) for p in entry.parts)


def _new_name(path: str, taken: set[str]) -> str:
    name = re.sub(r"\W", "_", re.sub(r"\{\w+\}", "", path.rpartition("/")[2])).strip("_") or "data"
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def weight(kind: Kind) -> int:
    """How many values the main dataset has, over all files."""
    return len(kind.files) * max(map(_size, _fields(kind)), default=0)
