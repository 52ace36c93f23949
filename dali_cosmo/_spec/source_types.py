"""The types of the keys that say where values are stored: servers, files, datasets and cells."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from dali_cosmo._errors import short_repr
from dali_cosmo._spec.axis_types import FIELD_AXES, LABEL_AXES, parse_axes
from dali_cosmo._spec.raw import parse_raw
from dali_cosmo._spec.validation import require_known_keys
from dali_cosmo._spec.values import (
    Listed,
    NotEmpty,
    as_list,
    int_if_whole,
    is_index,
    require_possible_path,
)

_Parsers = Mapping[str, Callable[[Any], Any]]  # for each key of a mapping


# Servers and files


def _parse_endpoint(value: str) -> str:
    if not re.fullmatch(r"https?://[^/@?#\s]+(/[^@?#\s]*)?", value):
        raise ValueError(
            f"{short_repr(value)} is not a server's address, with no password or query. Write it "
            "as https://host or http://host:port."
        )
    return value.rstrip("/")


def _parse_file(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(
            f"{short_repr(value)} is not one path. Put one with braces in quotes; to join several "
            "files, write `dataset: [{file: a.npy}, {file: b.npy}]`."
        )
    return require_possible_path(value)


Endpoint = Annotated[str, AfterValidator(_parse_endpoint)]
File = Annotated[str, BeforeValidator(_parse_file)]
_PathOrGlob = Annotated[str, NotEmpty, AfterValidator(require_possible_path)]
Files = Annotated[list[_PathOrGlob], NotEmpty, Listed]


# Paths inside a file


def _parse_match(value: str) -> str:
    """Check a regular expression for paths inside a file, which have no leading slash."""
    pattern = value.removeprefix("/")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{short_repr(pattern)} is not a regular expression: {error}.") from None
    return pattern


def _parse_inner_paths(value: Any) -> str | list[str]:
    """Parse one path inside a file, or a list of them."""
    paths = as_list(value)
    if not paths or not all(isinstance(path, str) and path.strip("/") for path in paths):
        raise ValueError(
            f"{short_repr(value)} is not a path or a list of paths. Put numbers in quotes."
        )
    if isinstance(value, list):
        return [_tidy_slashes(path) for path in paths]
    return _tidy_slashes(value)


def _tidy_slashes(path: str) -> str:
    """Drop leading, trailing and doubled slashes."""
    names = require_possible_path(path).split("/")
    return "/".join(name for name in names if name)


def _parse_alignment(value: Any) -> str:
    if value != "position":
        raise ValueError(
            f"{short_repr(value)} is no way to align. Write `align: position`, or drop it."
        )
    return "position"


def _parse_datasets(value: Any, entry_parsers: _Parsers) -> Any:
    """Parse the key `dataset`: a path, or a list whose entries are paths or mappings."""
    if isinstance(value, dict):
        raise ValueError(f"{short_repr(value)} is not a path. Put a mapping in a list: [{{...}}].")
    if isinstance(value, list) and value:
        return [_parse_entry(entry, entry_parsers) for entry in value]
    return _parse_dataset(value)


def _parse_dataset(value: Any) -> str:
    """Parse one dataset's path, or the number of an HDU in a FITS file."""
    if is_index(value):
        return str(value)
    return _parse_inner_paths([value])[0]  # in a list, so that a nested list is refused


def _parse_entry(entry: Any, parsers: _Parsers) -> Any:
    """Parse one entry of a `dataset` list. A mapping loses the keys whose value is None."""
    if not isinstance(entry, dict):
        return _parse_dataset(entry)
    require_known_keys(entry, parsers)
    if isinstance(entry.get("dataset"), list):
        raise ValueError(
            f"{short_repr(entry)} needs one path as its `dataset`. Give each an entry."
        )
    return {key: parsers[key](value) for key, value in entry.items() if value is not None}


_LABEL_ENTRY: _Parsers = {
    "dataset": _parse_dataset,
    "axes": lambda value: parse_axes(value, LABEL_AXES),
    "file": _parse_file,
    "align": _parse_alignment,
}
_FIELD_ENTRY: _Parsers = {
    **_LABEL_ENTRY,
    "axes": lambda value: parse_axes(value, FIELD_AXES),
    "raw": parse_raw,
}

Match = Annotated[str, AfterValidator(_parse_match)]
InnerPaths = Annotated[str | list[str], BeforeValidator(_parse_inner_paths)]
Alignment = Annotated[str, BeforeValidator(_parse_alignment)]
FieldDatasets = Annotated[Any, BeforeValidator(lambda value: _parse_datasets(value, _FIELD_ENTRY))]
LabelDatasets = Annotated[Any, BeforeValidator(lambda value: _parse_datasets(value, _LABEL_ENTRY))]


# Columns and rows of a table


def _parse_columns(value: Any) -> Any:
    """Parse a column's name or number, or a list of them."""
    columns = [int_if_whole(column) for column in as_list(value)]
    if not columns or not all(_is_column(column) for column in columns):
        raise ValueError(
            f"{short_repr(value)} is not a list of columns. Give names, or numbers from 0."
        )
    if isinstance(value, list):
        return columns
    return columns[0]


def _is_column(value: Any) -> bool:
    is_name = isinstance(value, str) and value != ""
    return is_name or is_index(value)


def _parse_one_column(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError(f"{short_repr(value)} is not one column. Give a name, or a number from 0.")
    return _parse_columns(value)


def _parse_row(value: Any) -> Any:
    if not is_index(value) and not isinstance(value, str):
        raise ValueError(
            f'{short_repr(value)} is not a row. Write a capture in quotes, as "{{sim}}".'
        )
    return value


Columns = Annotated[Any, BeforeValidator(_parse_columns)]
Column = Annotated[Any, BeforeValidator(_parse_one_column)]
Row = Annotated[Any, BeforeValidator(_parse_row)]
