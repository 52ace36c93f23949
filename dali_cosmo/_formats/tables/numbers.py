"""Parses numbers as tables spell them: with a decimal point or comma, or Fortran's exponent.

A number such as 1,234 or 1.234 is *ambiguous*: its mark may come before decimals, or group
thousands. It is accepted only where the rest of the table shows that the mark is a decimal one.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._storage.failures import Unreadable

# \u2212 is the typographic minus sign.
_NUMBER = re.compile(
    r"[-+\u2212]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)([ed][-+\u2212]?[0-9]+)?|nan|inf(inity)?)",
    re.IGNORECASE,
)
_INTEGER = re.compile(r"[-+]?[0-9]{1,20}")
_AMBIGUOUS = re.compile(r"[-+\u2212]?[1-9][0-9]{0,2}(?P<mark>[.,])[0-9]{3}")
_TO_PYTHON_SPELLING = str.maketrans(",\u2212dD", ".-ee")  # Fortran writes 1.0D+03
_BOTH_MARKS = ".,"


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def count_numbers(cells: Iterable[str]) -> int:
    return sum(map(is_number, cells))


def has_number(cells: Iterable[str]) -> bool:
    return any(map(is_number, cells))


def with_decimal_point(cell: str) -> str:
    """Write a number's decimal comma as a point. Any other text stays as it is."""
    if is_number(cell):
        return cell.replace(",", ".")
    return cell


def find_decimal_marks(columns: Sequence[Sequence[str]], separator: str | None) -> str:
    """Give the marks that surely come before decimals in this table: ".", ",", both or neither."""
    distinct_cells: set[str] = set().union(*columns)
    numbers = [cell for cell in distinct_cells if is_number(cell)]
    marks = _marks_in_unambiguous(numbers)
    if marks:
        return marks

    # Every number that has a mark is ambiguous.
    has_points = any("." in number for number in numbers)
    has_commas = any("," in number for number in numbers)
    if separator != ";":
        return "" if has_commas else "."
    # Semicolons come from a spreadsheet in a language that may use either mark for either purpose.
    if has_points == has_commas or any(map(_may_group_thousands, columns)):
        return ""
    return "," if has_commas else "."


def _marks_in_unambiguous(numbers: Iterable[str]) -> str:
    text = " ".join(number for number in numbers if not _AMBIGUOUS.fullmatch(number))
    return "".join(mark for mark in _BOTH_MARKS if mark in text)


def _may_group_thousands(column: Sequence[str]) -> bool:
    """A spreadsheet that groups thousands writes the smaller numbers of a column with no mark."""
    return any(map(_INTEGER.fullmatch, column)) and any(map(_AMBIGUOUS.fullmatch, column))


def parse_numbers(cells: Sequence[str], line_numbers: Sequence[int], decimal_marks: str) -> Array:
    """Parse a column: as 64-bit integers if all its cells are such, and otherwise as float64."""
    if decimal_marks == _BOTH_MARKS:  # the table has both, so only this column can tell
        decimal_marks = _marks_in_unambiguous(cells)
    for cell, line_number in zip(cells, line_numbers, strict=True):
        if not is_number(cell):
            raise Unreadable(
                f"line {line_number}: {cell!r:.60} is not a number. Correct it, write nan for a "
                "missing value, choose other `columns`, or list the words in `classes`."
            )
        ambiguous = _AMBIGUOUS.fullmatch(cell)
        if ambiguous and ambiguous["mark"] not in decimal_marks:
            raise Unreadable(
                f"line {line_number}: in {cell!r}, the {ambiguous['mark']!r} could group thousands "
                "or come before decimals. Save the table with decimal points, and without grouping."
            )

    texts = [cell.translate(_TO_PYTHON_SPELLING) for cell in cells]
    if all(map(_INTEGER.fullmatch, texts)):
        integers = [int(text) for text in texts]
        for dtype in (np.int64, np.uint64):
            limits = np.iinfo(dtype)
            if limits.min <= min(integers) and max(integers) <= limits.max:
                return np.array(integers, dtype)
    return np.array(texts, np.float64)
