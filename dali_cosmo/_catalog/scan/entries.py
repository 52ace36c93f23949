"""Lists what a spec needs from the files: one entry for each dataset, table and attribute."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from dali_cosmo._catalog.scan.file_scan import Lookup
from dali_cosmo._errors import SpecError, suggest
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.tables.table import ColumnSelection
from dali_cosmo._spec.keys import SPLIT_UNITS, FieldKeys, LabelKeys
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import as_list
from dali_cosmo._storage.listing import FileMatch, SideFile
from dali_cosmo._storage.stores.path import StorePath

_FOLDER_CAPTURE = "dir"  # in a side file's path, {dir} is the folder of the sample's own file


class SpecEntry(NamedTuple):
    """One dataset, table or attribute that a field or a label names. Each may name several."""

    section: Literal["fields", "labels"]
    name: str  # of the field or label
    side_file: SideFile | None  # the entry's `file`; None if it is in the sample's own file
    lookup: Lookup


def list_entries(schema: Schema) -> list[SpecEntry]:
    """Return the entries of all fields, then those of the labels, in the spec's order."""
    entries = []
    for name, field in schema.fields.items():
        for entry in field.entries:
            lookup = Lookup(
                kind="field",
                name=entry.path,
                unpacking=unpacking_of(field),
                may_be_absent=_may_be_absent(schema, field),
                raw=entry.raw,
            )
            side_file = SideFile.parse(entry.file, schema.storage)
            entries.append(SpecEntry("fields", name, side_file, lookup))
    for name, label in schema.labels.items():
        if label.capture:
            continue  # its value is a part of a path, so there is nothing to look up
        columns = None
        if label.columns is not None:
            columns = tuple(as_list(label.columns))
        for entry in label.entries:
            selection = ColumnSelection(
                entry.stored_axes, columns, label.has_word_classes, label.key
            )
            lookup = Lookup(
                kind="attribute" if label.attribute else "table",
                name=entry.path,
                unpacking=unpacking_of(label),
                selection=selection,
                may_be_absent=_may_be_absent(schema, label),
            )
            side_file = SideFile.parse(entry.file, schema.storage)
            entries.append(SpecEntry("labels", name, side_file, lookup))
    return entries


def unpacking_of(keys: FieldKeys | LabelKeys) -> UnpackOptions:
    """Return whether and how a field or label applies its file's scale, offset and fill value."""
    holds_words = isinstance(keys, LabelKeys) and keys.has_word_classes
    if holds_words or not keys.is_unpacked:
        return UnpackOptions(is_on=False)
    is_integer = "int" in (keys.dtype or "")
    return UnpackOptions(is_on=True, is_explicit=keys.unpack is True, keeps_missing=is_integer)


def _may_be_absent(schema: Schema, keys: FieldKeys | LabelKeys) -> bool:
    """Whether a join takes this field or label from its first file, so the rest may lack it."""
    is_joined_in_space = any(axis != "t" for axis in schema.join)
    if is_joined_in_space and isinstance(keys, LabelKeys):
        return True
    return "t" in schema.join and not keys.has_time


def check_captures(
    schema: Schema,
    entries: Sequence[SpecEntry],
    files: Mapping[StorePath, FileMatch],
    match: str | None,
) -> None:
    """Check that `files` or `match` gives each capture that the spec uses, and that none clash.

    This has to wait until the files are listed, since braces may also be a part of a real name.
    """
    match_captures = list(re.compile(match or "").groupindex)
    captures_by_key = schema.captures_used
    for entry in entries:
        if entry.side_file:
            names = sorted(entry.side_file.captures - {_FOLDER_CAPTURE})
            captures_by_key.setdefault((entry.section, entry.name, "file"), []).extend(names)

    # Files that one pattern found have the same captures, so one of them stands for all.
    example_paths = {tuple(file.captures): path for path, file in files.items()}
    for file_captures, path in example_paths.items():
        _refuse_reserved_names(schema, file_captures, match_captures)
        available = [*file_captures, *match_captures]
        for keys, names in captures_by_key.items():
            for name in names:
                if name not in available:
                    raise SpecError(
                        f"{'.'.join(keys)}: needs the capture {{{name}}}, which neither `match` "
                        f"nor `files` gives for {path}. {suggest(name, available)}"
                    )


def _refuse_reserved_names(
    schema: Schema, file_captures: Sequence[str], match_captures: Sequence[str]
) -> None:
    """Raise if a capture in `files` has a name that already means something else."""
    for name in file_captures:
        if name == _FOLDER_CAPTURE:
            raise SpecError(f"files: {{{name}}} already stands for the sample's folder. Rename it.")
        if name in match_captures:
            raise SpecError(
                f"files: {{{name}}} already stands for a capture of `match`. Rename it."
            )
    for name in file_captures:
        if name in SPLIT_UNITS and name in schema.fraction_settings("by"):
            raise SpecError(f"files: `by: {name}` has a meaning of its own. Rename {{{name}}}.")
