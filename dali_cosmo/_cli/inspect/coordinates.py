"""Describes a file's coordinates and units, which tell a scientist which index is which."""

import contextlib
import functools

from dali_cosmo._cli.inspect.families import FileKind, base_name
from dali_cosmo._errors import DataError
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.registry import use_file
from dali_cosmo._formats.tables.table import ColumnSelection
from dali_cosmo._storage.failures import Unreadable

_MAX_LISTED_VALUES = 16


def describe_coordinates(kind: FileKind) -> list[str]:
    """Make a line for each coordinate of a kind's first file, and one for the datasets' units.

    A file that does not name its dimensions gets none.
    """
    dimensions: set[str] = set()
    for family in kind.families:
        dimensions.update(family.traits.clues.dimensions)
    if not dimensions:
        return []
    try:
        return use_file(kind.files[0], functools.partial(_describe_file, kind, dimensions))
    except DataError:
        return []


def _describe_file(kind: FileKind, dimensions: set[str], file: Format) -> list[str]:
    lines = []
    units = []
    for family in kind.families:
        path = family.paths[0]
        clues = family.traits.clues
        is_coordinate = family.traits.rank == 1 and base_name(path) in dimensions
        with contextlib.suppress(Unreadable):  # the table of datasets says what cannot be read
            if is_coordinate and not clues.is_empty_dimension:
                lines.append(f"{path}: {_format_coordinate(file, path)}")
            elif clues.dimensions:
                declaration = file.array(path, UnpackOptions()).declaration
                if declaration and declaration.units:
                    units.append(f"{path} in {declaration.units}")
    if units:
        lines.append(f"Units: {', '.join(units)}")
    return lines


def _format_coordinate(file: Format, path: str) -> str:
    """List a coordinate's numbers or names, with its units. Of a long one, list only the ends."""
    try:
        table = file.table(path, ColumnSelection(), UnpackOptions())
    except Unreadable:
        table = file.table(path, ColumnSelection(as_words=True), UnpackOptions(is_on=False))
    values = table.parts[0].tolist()
    if len(values) > _MAX_LISTED_VALUES:
        values = [*values[:2], "...", values[-1]]
    texts = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
    units = table.declaration.units if table.declaration else ""
    return f"{', '.join(texts)} {units}".strip()
