"""Finds a split's groups of samples, with their arrays and labels, also from side files."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.scan.file_scan import Absent, Match, Request, Wanted
from dali_cosmo._catalog.scan.saved_scans import scan_files
from dali_cosmo._errors import DataError, SpecError, suggest
from dali_cosmo._formats.packing import Unpacking
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.tables.table import Selection, Table
from dali_cosmo._spec.keys import UNITS, FieldKeys, LabelKeys
from dali_cosmo._spec.paths import filled, scheme_of, with_holes
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import listed
from dali_cosmo._storage.listing import FileMatch, SideFile, is_there
from dali_cosmo._storage.stores.registry import ask_ahead
from dali_cosmo._storage.versions import FileVersion


class LabelPart(NamedTuple):
    """Some of a label's columns, as one group stores them."""

    path: str
    name: str
    values: Array
    axes: str | None  # None means that n is first, if the fields have n
    is_table: bool  # whether n is first even if the fields have no n
    has_given_axes: bool
    is_whole: bool  # whether it holds integers, though it may be float to hold a NaN
    table: Table  # as it is stored, with all its columns


class Group(NamedTuple):
    """The samples of one file, of one match of the spec's `match` in it, or of a join of those.

    A join has the path, captures and labels of its first *segment*.
    """

    path: str
    name: str  # the file's path below the fixed part of its pattern, with holes for a join
    match: str  # likewise
    captures: dict[str, str]
    fields: dict[str, list[StoredArray]]
    labels: dict[str, list[LabelPart]]
    family: str = ""  # its path, with those holes
    absent: Mapping[str, str] = {}  # why each field or label that may be absent is
    segments: Sequence["Group"] = ()  # of a join in time
    frames: Sequence[int] = ()  # in each of those

    def has(self, name: str) -> bool:
        return name not in self.absent

    def place_of(self, frame: int) -> str:
        if not self.segments:
            return f"frame {frame} of {self.path}"
        ends = np.cumsum(self.frames)
        at = int(ends.searchsorted(frame, "right"))
        own = self.segments[at]
        where = ": ".join(filter(None, [own.path, filled(own.match, own.captures)]))
        return (
            where
            if self.frames[at] == 1
            else f"frame {frame - ends[at] + self.frames[at]} of {where}"
        )


class _Need(NamedTuple):
    section: str
    name: str
    file: SideFile | None
    wanted: Wanted


def find_groups(
    schema: Schema, split: str, files: Mapping[str, FileMatch]
) -> tuple[list[Group], list[FileVersion]]:
    """The groups before any join, and the stamps of all files that were looked into."""
    needs, match = list(_needs(schema)), schema.split(split).match or schema.match
    _check_captures(schema, needs, files, match)
    at_home = tuple(dict.fromkeys(need.wanted for need in needs if not need.file))
    requests = {path: Request(match, at_home, each.captures) for path, each in files.items()}
    scans = scan_files(requests)
    matches = {path: scan.matches for path, scan in scans.items()}
    side_files = _SideFiles([need for need in needs if need.file], matches)
    place_of = {wanted: place for place, wanted in enumerate(at_home)}
    places = [None if need.file else place_of[need.wanted] for need in needs]
    regex = re.compile(match or "")
    holes = [name for name in schema.joined_captures if name in regex.groupindex]

    def group_of(path: str, found: Match) -> Group:
        arrays: dict[str, list[StoredArray]] = {name: [] for name in schema.fields}
        (name, _, folder), inner = files[path], found.path
        if holes and (hit := regex.fullmatch(inner)):
            inner = with_holes(inner, [(hit.span(each), each) for each in holes])
        family = path if folder is None else os.path.join(folder, name)
        group = Group(path, name, inner, found.captures, arrays, {}, family)
        for need, place in zip(needs, places, strict=True):
            file, value = (
                side_files.look_up(need, path, found)
                if place is None
                else (path, found.found[place])
            )
            if type(value) is Absent:
                group = group._replace(absent={**group.absent, need.name: f"{file}: {value.why}"})
                continue
            if need.section == "fields":
                group.fields[need.name].append(value)
                continue
            shown = filled(need.wanted.name, found.captures) or "the table"
            is_table = bool(need.file and not need.file.captures and not need.wanted.name)
            how = is_table, need.wanted.selection.axes is not None
            parts = (_part(file, shown, values, value, *how) for values in value.parts)
            group.labels.setdefault(need.name, []).extend(parts)
        for name, label in schema.labels.items():
            if label.capture:
                group.labels[name] = [_captured(group, c, label.has_words) for c in label.paths]
        return group

    groups = [group_of(path, found) for path in files for found in matches[path]]
    _require_distinct(groups)
    every_scan = (*scans.values(), *side_files.scans.values())
    return groups, [file_version for scan in every_scan for file_version in scan.file_versions]


def unpacking_of(keys: FieldKeys | LabelKeys) -> Unpacking:
    if not keys.is_unpacked or (isinstance(keys, LabelKeys) and keys.has_words):
        return Unpacking(False)
    return Unpacking(True, keys.unpack is True, "int" in (keys.dtype or ""))


def _part(
    file: str, shown: str, values: Array, table: Table, is_table: bool, has_given_axes: bool
) -> LabelPart:
    is_whole = table.is_whole or values.dtype.kind in "biu"
    return LabelPart(file, shown, values, table.axes, is_table, has_given_axes, is_whole, table)


def how_to_leave_out(group: Group, groups: Sequence[Group]) -> str:
    """The remedy for a group that does not fit the first one."""
    return "narrow `match`" if group.path == groups[0].path else "leave this file out of `files`"


def _needs(schema: Schema) -> Iterator[_Need]:
    def may_be_absent(keys: FieldKeys | LabelKeys) -> bool:
        is_from_first_slab = isinstance(keys, LabelKeys) and bool(schema.join.keys() - {"t"})
        return is_from_first_slab or ("t" in schema.join and not keys.is_timed)

    for name, field in schema.fields.items():
        for entry in field.entries:
            wanted = Wanted("field", entry.path, unpacking_of(field), raw=entry.raw)
            wanted = wanted._replace(may_be_absent=may_be_absent(field))
            yield _Need("fields", name, SideFile.of(entry.file), wanted)
    for name, label in schema.labels.items():
        columns = None if label.columns is None else tuple(listed(label.columns))
        for entry in () if label.capture else label.entries:
            selection = Selection(entry.axes, columns, label.has_words, label.key)
            how = entry.path, unpacking_of(label), selection, may_be_absent(label)
            wanted = Wanted("attribute" if label.attribute else "table", *how)
            yield _Need("labels", name, SideFile.of(entry.file), wanted)


def _check_captures(
    schema: Schema, needs: Sequence[_Need], files: Mapping[str, FileMatch], match: str | None
) -> None:
    """Check that each capture in use exists. Until files are found, braces may be mere names."""
    in_match, used = list(re.compile(match or "").groupindex), schema.captures_used
    for need in needs:
        names = sorted(need.file.captures - {"dir"}) if need.file else []
        used.setdefault((need.section, need.name, "file"), []).extend(names)
    for own, path in {tuple(each.captures): path for path, each in files.items()}.items():
        for name in set(own) & {"dir", *in_match}:
            other = "the sample's folder" if name == "dir" else "a capture of `match`"
            raise SpecError(f"files: {{{name}}} already stands for {other}. Rename it.")
        for name in set(own) & set(UNITS) & schema.of_fractions("by"):
            raise SpecError(f"files: `by: {name}` has a meaning of its own. Rename {{{name}}}.")
        for keys, names in used.items():
            for name in (name for name in names if name not in (*own, *in_match)):
                raise SpecError(
                    f"{'.'.join(keys)}: needs the capture {{{name}}}, which neither `match` nor "
                    f"`files` gives for {path}. {suggest(name, [*own, *in_match])}"
                )


class _SideFiles:
    """The files that fields and labels name as `file`. Each is scanned once for all groups."""

    def __init__(self, needs: Sequence[_Need], matches: Mapping[str, list[Match]]) -> None:
        self._places: dict[str, dict[Wanted, int]] = {}
        self._absent: set[str] = set()
        pairs = [(own, each) for own in matches for each in matches[own]] if needs else []
        far = [need for need in needs if scheme_of(_resolved(need, *pairs[0])[0])]
        ask_ahead({_resolved(need, *pair)[0] for need in far for pair in pairs})
        for path, match in pairs:
            for need in needs:
                file, wanted = _resolved(need, path, match)
                if file not in self._places and not is_there(file):
                    if wanted.may_be_absent:
                        self._absent.add(file)
                        continue
                    instead = ", or leave that one out of `files`" * (len(matches) > 1)
                    raise DataError(
                        f"{file}: no such file, but {need.section}.{need.name}.file pairs it with "
                        f"{path}. Add it{instead}."
                    )
                places = self._places.setdefault(file, {})
                places.setdefault(wanted, len(places))
        requests = {file: Request(None, tuple(own), {}) for file, own in self._places.items()}
        self.scans = scan_files(requests) if requests else {}

    def look_up(self, need: _Need, path: str, match: Match) -> tuple[str, Any]:
        file, wanted = _resolved(need, path, match)
        if file in self._absent:
            return file, Absent(
                f"no such file, but {need.section}.{need.name}.file pairs it with {path}."
            )
        return file, self.scans[file].matches[0].found[self._places[file][wanted]]


def _resolved(need: _Need, path: str, match: Match) -> tuple[str, Wanted]:
    assert need.file
    name = filled(need.wanted.name, match.captures)
    return need.file.beside(path, match.captures), need.wanted._replace(name=name)


def _captured(group: Group, name: str, as_word: bool) -> LabelPart:
    text = group.captures[name]
    if (value := text if as_word else as_number(text)) is None:
        raise DataError(
            f"{group.path}: capture {name} is {text!r:.60}, not a number. Capture only the digits, "
            "or list the words in `classes`."
        )
    return _part(group.path, f"capture {name}", np.array(value), Table([], ""), False, True)


def as_number(text: str) -> float | None:
    if re.fullmatch(r"[-+]?[0-9]{1,20}", text) and -(2**63) <= int(text) < 2**64:
        return int(text)
    is_number = re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text)
    return float(text) if is_number else None


def _require_distinct(groups: Sequence[Group]) -> None:
    seen: dict[object, Group] = {}
    for group in groups:
        arrays = [array for own in group.fields.values() for array in own]
        other = seen.setdefault(tuple(array.key for array in arrays), group)
        if other is not group and other.path == group.path:
            raise DataError(
                f"{group.path}: several matches of `match` lead to {arrays[0].name}, so its "
                "samples would repeat. Make `match` narrower, or use all its captures in `dataset`."
            )
        if other is not group:
            raise DataError(
                f"{other.path} and {group.path} both lead to {arrays[0].path}, so its samples "
                "would repeat. Use a capture of `files` in `file`, or name fewer files."
            )
