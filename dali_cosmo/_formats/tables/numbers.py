"""Numbers as tables spell them."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._storage.failures import Unreadable

_NUMBER = re.compile(
    r"[-+\u2212]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)([ed][-+\u2212]?[0-9]+)?|nan|inf(inity)?)", re.I
)
_WHOLE = re.compile(r"[-+]?[0-9]{1,20}")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_PLAIN = str.maketrans(",\u2212dD", ".-ee")  # Fortran writes 1.0D+03


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def decimal_marks(columns: Sequence[Sequence[str]], separator: str | None) -> str:
    """The marks that surely come before decimals in this table. The other may group thousands."""
    numbers = list(filter(is_number, set().union(*columns)))
    if marks := _sure_marks(numbers):
        return marks
    has_points, has_commas = (any(mark in cell for cell in numbers) for mark in ".,")
    if separator != ";":
        return "" if has_commas else "."
    # A spreadsheet that groups thousands writes smaller numbers with no mark.
    is_mixed = any(
        any(map(_WHOLE.fullmatch, column)) and any(map(_THOUSANDS.fullmatch, column))
        for column in columns
    )
    return "" if is_mixed or has_points == has_commas else "," if has_commas else "."


def _sure_marks(numbers: Iterable[str]) -> str:
    sure = " ".join(cell for cell in numbers if not _THOUSANDS.fullmatch(cell))
    return "".join(mark for mark in ".," if mark in sure)


def with_point(cell: str) -> str:
    return cell.replace(",", ".") if is_number(cell) else cell


def as_numbers(cells: Sequence[str], lines: Sequence[int], marks: str) -> Array:
    if marks == ".,":  # the table has both, so only this column can tell
        marks = _sure_marks(cells)
    for cell, line in zip(cells, lines, strict=True):
        if not is_number(cell):
            raise Unreadable(
                f"line {line}: {cell!r:.60} is not a number. Correct it, write nan for a missing "
                "value, choose other `columns`, or list the words in `classes`."
            )
        if (found := _THOUSANDS.fullmatch(cell)) and found[1] not in marks:
            raise Unreadable(
                f"line {line}: in {cell!r}, the {found[1]!r} could group thousands or come before "
                "decimals. Save the table with decimal points, and without grouping."
            )
    words = [cell.translate(_PLAIN) for cell in cells]
    if all(map(_WHOLE.fullmatch, words)):
        whole = list(map(int, words))
        for dtype, least in ((np.int64, -(2**63)), (np.uint64, 0)):
            if all(least <= each < least + 2**64 for each in whole):
                return np.array(whole, dtype)
    return np.array(words, np.float64)
