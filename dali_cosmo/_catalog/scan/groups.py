"""Finds a split's groups of samples, each with its fields' datasets and its labels' values.

A group is the samples of one file. If the spec has `match`, it is those of one matching path inside
a file, such as the HDF5 group `run7`. A *capture* is a named part of either path, such as `sim` in
`files: LH_{sim}.h5`. A *side file* is one that a field or label names as its own `file`.

An *entry* is one dataset, table or attribute that a field or label names, and its *lookup* is what
a scan seeks in the file for it. A `FileMatch` is how a file's path matched `files`, whereas a
`Match` is a path inside the file, with the results of the lookups there.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.scan.entries import SpecEntry, check_captures, list_entries
from dali_cosmo._catalog.scan.file_scan import Absent, Lookup, Match, ScanRequest
from dali_cosmo._catalog.scan.saved_scans import scan_files
from dali_cosmo._catalog.scan.side_files import SideFileScans
from dali_cosmo._errors import DataError
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.tables.table import Table
from dali_cosmo._spec.paths import fill_placeholders, insert_placeholders
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import Slicing
from dali_cosmo._storage.listing import FileMatch
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion

_INTEGER = re.compile(r"[-+]?[0-9]{1,20}")
_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_INT64_MIN = -(2**63)
_UINT64_MAX = 2**64 - 1


class LabelPart(NamedTuple):
    """Some of a label's columns, as one group stores them. A label joins its parts side by side."""

    path: StorePath  # of the file
    name: str  # what messages call its dataset, attribute or capture
    values: Array
    axes: str | None  # None means that the sample axis n is first, if the fields have one
    # Whether it is from a table file that all groups share, so n is first even if no field has one.
    is_shared_table: bool
    has_given_axes: bool  # whether the spec settles its axes, rather than the file or a default
    holds_integers: bool  # whether it holds integers, even if its type is float so as to hold a NaN
    table: Table  # what it was taken from, with all its columns
    repeat: int = 1  # how often each stored row stands in `values`, to fill the second axis of `nn`


class Group(NamedTuple):
    """The samples of one file, of one match of the spec's `match` in it, or of a join of those.

    The groups that a join concatenates are its *segments*. A joined group has the path, captures
    and labels of its first segment. In `name`, `match` and `path_template`, the captures that
    `join` names stay placeholders, as in `snap_{step}.h5`, so all the segments of one join agree in
    these three.
    """

    path: StorePath  # of the file
    name: str  # the file's path below the fixed folder of its pattern in `files`
    match: str  # the path inside the file that `match` matched; empty without `match`
    captures: dict[str, str]
    fields: dict[str, list[StoredArray]]  # the datasets of each field
    labels: dict[str, list[LabelPart]]
    path_template: StorePath  # the file's full path, with those placeholders
    # The fields and labels that it lacks, each with the reason. Only a segment may lack any: those
    # that a join, in time or in space, takes from its first segment alone.
    absent: Mapping[str, str] = {}
    segments: Sequence["Group"] = ()  # only for a join in time
    segment_lengths: Sequence[int] = ()  # the number of frames in each segment
    sample_shape: tuple[int, int] | None = None  # if a field has two sample axes: their lengths
    dated_frames: Slicing | None = None  # if the region on t has dates: the frames between them

    def region_on(self, axis: str, schema: Schema) -> Slicing:
        """The stored cells or frames that the spec's `region` takes on an axis."""
        if axis == "t" and self.dated_frames is not None:
            return self.dated_frames
        region: Slicing = schema.region.get(axis, [0, None])
        return region

    def has(self, name: str) -> bool:
        """Whether it holds a field or label. A join's later segments need not hold all."""
        return name not in self.absent

    def describe(self) -> str:
        """Name its file and its match, for a message."""
        if self.match:
            return f"{self.path}: {fill_placeholders(self.match, self.captures)}"
        return str(self.path)

    def describe_frame(self, frame: int) -> str:
        """Say in which file one of its frames is stored, for a message."""
        if not self.segments:
            return f"frame {frame} of {self.path}"
        segment_ends = np.cumsum(self.segment_lengths)
        number = int(segment_ends.searchsorted(frame, "right"))
        segment = self.segments[number]
        if self.segment_lengths[number] == 1:
            return segment.describe()
        segment_start = segment_ends[number] - self.segment_lengths[number]
        return f"frame {frame - segment_start} of {segment.describe()}"


def find_groups(
    schema: Schema, split: str, files: Mapping[StorePath, FileMatch]
) -> tuple[list[Group], list[FileVersion]]:
    """Scan the files, and return their groups and the versions of all files that were opened.

    The groups are in the order of `files`, and are not joined yet.
    """
    entries = list_entries(schema)
    pattern = schema.split(split).match or schema.match  # a regex for paths inside each file
    check_captures(schema, entries, files, pattern)

    # Entries that ask for the same thing share one lookup.
    lookups = tuple(dict.fromkeys(entry.lookup for entry in entries if not entry.side_file))
    requests = {path: ScanRequest(pattern, lookups, file.captures) for path, file in files.items()}
    scans = scan_files(requests)
    side_files = SideFileScans(entries, scans)

    builder = _GroupBuilder(schema, pattern, entries, lookups, side_files)
    groups = []
    for path, file in files.items():
        for match in scans[path].matches:
            groups.append(builder.build(path, file, match))
    _require_distinct_datasets(groups)

    file_versions = []
    for scan in (*scans.values(), *side_files.scans.values()):
        file_versions += scan.file_versions
    return groups, file_versions


class _GroupBuilder:
    """Makes a `Group` of each match, by sorting the scans' results into fields and labels.

    There may be 100,000 groups, so what is the same for all of them is worked out once.
    """

    def __init__(
        self,
        schema: Schema,
        pattern: str | None,
        entries: Sequence[SpecEntry],
        lookups: Sequence[Lookup],
        side_files: SideFileScans,
    ) -> None:
        self._field_names = list(schema.fields)
        self._side_files = side_files
        self._regex = re.compile(pattern or "")
        self._joined_captures = [
            name for name in schema.joined_captures if name in self._regex.groupindex
        ]
        self._captured_labels = [
            (name, label) for name, label in schema.labels.items() if label.capture
        ]
        # Each entry, with the index of its result in a match, or None if it has a side file.
        self._entries: list[tuple[SpecEntry, int | None]] = []
        result_indices = {lookup: index for index, lookup in enumerate(lookups)}
        for entry in entries:
            if entry.side_file:
                self._entries.append((entry, None))
            else:
                self._entries.append((entry, result_indices[entry.lookup]))

    def build(self, path: StorePath, file: FileMatch, match: Match) -> Group:
        """Make the group of one match in the file at `path`."""
        fields: dict[str, list[StoredArray]] = {name: [] for name in self._field_names}
        labels: dict[str, list[LabelPart]] = {}
        absent: dict[str, str] = {}
        for entry, result_index in self._entries:
            if result_index is None:
                source_path, result = self._side_files.result_for(entry, path, match)
            else:
                source_path = path
                result = match.results[result_index]
            if type(result) is Absent:
                absent[entry.name] = f"{source_path}: {result.reason}"
            elif entry.section == "fields":
                fields[entry.name].append(result)
            else:
                parts = _parts_of_table(entry, source_path, match, result)
                labels.setdefault(entry.name, []).extend(parts)
        for name, label in self._captured_labels:
            labels[name] = [
                _part_from_capture(path, match, capture, label.has_word_classes)
                for capture in label.paths  # for such a label, these are the captures' names
            ]

        path_template = path
        if file.folder is not None:  # it is set only if `file.name` has placeholders
            path_template = file.folder / file.name
        inner_path = match.path
        if self._joined_captures:
            inner_path = self._with_placeholders(inner_path)
        return Group(
            path, file.name, inner_path, match.captures, fields, labels, path_template, absent
        )

    def _with_placeholders(self, inner_path: str) -> str:
        """Put `{name}` in place of each capture that `join` names: `step7` -> `step{s}`."""
        regex_match = self._regex.fullmatch(inner_path)
        if not regex_match:
            return inner_path
        spans = [(regex_match.span(name), name) for name in self._joined_captures]
        return insert_placeholders(inner_path, spans)


def _parts_of_table(
    entry: SpecEntry, path: StorePath, match: Match, table: Table
) -> list[LabelPart]:
    """Return the parts that a dataset, attribute or table file gives to a label."""
    lookup = entry.lookup
    side_file = entry.side_file
    name = fill_placeholders(lookup.name, match.captures) or "the table"
    # Without captures it is one file for all groups; without a name, that file is itself the table.
    is_shared_table = side_file is not None and not side_file.captures and not lookup.name
    has_given_axes = lookup.selection.axes is not None
    parts = []
    for values in table.parts:
        is_integer = table.holds_integers or _has_integer_type(values)
        part = LabelPart(
            path, name, values, table.axes, is_shared_table, has_given_axes, is_integer, table
        )
        parts.append(part)
    return parts


def _part_from_capture(path: StorePath, match: Match, capture: str, is_word: bool) -> LabelPart:
    """Return a capture's text, or the number that it spells, as a label's single value."""
    text = match.captures[capture]
    value = text if is_word else parse_number(text)
    if value is None:
        raise DataError(
            f"{path}: capture {capture} is {text!r:.60}, not a number. Capture only the digits, "
            "or list the words in `classes`."
        )
    values = np.array(value)
    return LabelPart(
        path=path,
        name=f"capture {capture}",
        values=values,
        axes="",
        is_shared_table=False,
        has_given_axes=True,
        holds_integers=_has_integer_type(values),
        table=Table([], ""),
    )


def _has_integer_type(values: Array) -> bool:
    return values.dtype.kind in "biu"


def parse_number(text: str) -> float | None:
    """Parse a decimal number, or return None. An integer that fits 64 bits stays exact."""
    if _INTEGER.fullmatch(text) and _INT64_MIN <= int(text) <= _UINT64_MAX:
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    return None


def _require_distinct_datasets(groups: Sequence[Group]) -> None:
    """Raise if two groups have all their datasets in common, since their samples would repeat."""
    group_by_datasets: dict[tuple[tuple[StorePath, str], ...], Group] = {}
    for group in groups:
        arrays = []
        for field_arrays in group.fields.values():
            arrays += field_arrays
        dataset_keys = tuple(array.key for array in arrays)
        earlier = group_by_datasets.setdefault(dataset_keys, group)
        if earlier is group:
            continue
        if earlier.path == group.path:
            raise DataError(
                f"{group.path}: several matches of `match` lead to {arrays[0].name}, so its "
                "samples would repeat. Make `match` narrower, or use all its captures in `dataset`."
            )
        raise DataError(
            f"{earlier.path} and {group.path} both lead to {arrays[0].path}, so its samples "
            "would repeat. Use a capture of `files` in `file`, or name fewer files."
        )


def remedy_for_misfit(group: Group, groups: Sequence[Group]) -> str:
    """Return the remedy that an error suggests for a group that does not fit the first one."""
    if group.path == groups[0].path:
        return "narrow `match`"
    return "leave this file out of `files`"
