"""`inspect --spec`: a first spec, guessed from shapes and names."""

import contextlib
import math
import os
import re
from collections.abc import Iterable
from typing import Any

from dali_cosmo._catalog.catalog import build_catalog
from dali_cosmo._cli.contents import Entry, Kind
from dali_cosmo._cli.terminal import counted, printable, show_json
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._spec.paths import find_files
from dali_cosmo._spec.schema import RESERVED
from dali_cosmo._spec.spec import schema_of
from dali_cosmo._spec.yaml_file import to_yaml

_MOST_CHANNELS = 16
_MOST_LABEL_COLUMNS = 32
_MOST_ENTRIES = 8
_CROP_FROM_CELLS = 2**26
_HINTS = """\
# Next: `dali-cosmo check`, `stats` and `preview` on this file. Keys that you may want:
# splits: {val: {fraction: 0.2, by: %s}}
# symmetry: {flip: %s}  # only axes whose direction has no meaning"""


def show(kinds: list[Kind], as_json: bool) -> None:
    kind = max(kinds, key=lambda each: len(each.files) * max(map(_size, _fields(each)), default=0))
    keys, notes = _guess(kind)
    if others := sum(len(each.files) for each in kinds) - len(kind.files):
        notes["files",] = f"left out: {counted(others, 'file')} with other datasets"
    build_catalog(schema_of(keys), "train")
    if as_json:
        show_json(keys)
        return
    for key, value in keys.items():
        if key in ("fields", "labels"):
            print(f"{key}:")
            for name, part in value.items():
                print(f"  {_line(name, part, notes[key, name])}")
        else:
            print(_line(key, value, notes.get((key,))))
    axes = next(iter(keys["fields"].values()))["axes"]
    unit = "group" if "match" in keys else "sample"
    print(_HINTS % (unit, re.sub("[nc]", "", axes)[:2]))


def _line(key: str, value: Any, note: str | None) -> str:
    text = to_yaml({key: value}, on_one_line=True).strip()[1:-1]
    return text + (f"  # {printable(note)}" if note else "")


def _size(entry: Entry) -> int:
    return math.prod(entry.shape) * len(entry.paths)


def _readable(kind: Kind) -> list[Entry]:
    """The largest first."""
    entries = (entry for entry in kind.entries if entry.form.read_path != "none" and _size(entry))
    return sorted(entries, key=_size, reverse=True)


def _fields(kind: Kind) -> list[Entry]:
    return [entry for entry in _readable(kind) if 1 <= entry.form.rank <= 5]


def _guess(kind: Kind) -> tuple[dict[str, Any], dict[tuple[str, ...], str]]:
    """The spec's keys, and a note on each guess."""
    if not _fields(kind):
        raise DataError(
            f"{kind.files[0]} has no numeric dataset of 1 to 5 axes to make a field of."
        )
    main = _fields(kind)[0]
    related = [entry for entry in _readable(kind) if entry.numbers == main.numbers]
    has_rows = _has_rows(main, related)
    keys: dict[str, Any] = {"files": _shortest_form(kind.files)}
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
    if len(shape) == 1 or shape[0] == shape[1]:
        return False
    has_labels = any(_is_label_of(entry, main) for entry in related)
    return has_labels or (len(shape) == 4 and shape[0] > _MOST_CHANNELS)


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


def _shortest_form(files: list[str]) -> str | list[str]:
    if len(files) == 1:
        return files[0]
    for pattern in _patterns(files):
        with contextlib.suppress(DataError, SpecError):
            if find_files([pattern]) == files:
                return pattern
    return files


def _patterns(files: list[str]) -> Iterable[str]:
    stem, suffix = os.path.splitext(os.path.basename(files[0]))
    return (
        os.path.join(os.path.commonpath(files), below, f"{start}*{suffix}")
        for below in ("", "**")
        for start in (re.sub("[0-9]+$", "", stem), "")
    )
