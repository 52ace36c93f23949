"""Cuts a text file into lines of cells."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dali_cosmo._formats.files import Unreadable, require_regular_file
from dali_cosmo._formats.text_numbers import is_number

# A spreadsheet's error values, such as #N/A, begin with # too, but are not comments.
_COMMENT = re.compile(r"#(?!N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!).*")
_ROW = re.compile(r'((?:(?<![^,;\t\n])"(?:[^"]|"")*"(?![^,;\t\n])|.)*)(?:\n|\Z)')
_WORD = re.compile(r'"([^"]*)"(?!\S)|(\S+)')


class Line(NamedTuple):
    number: int
    text: str
    cells: list[str]

    def __str__(self) -> str:
        return f"line {self.number}, {self.text.strip()!r:.60}"


class Lines(NamedTuple):
    rows: list[Line]  # all that are neither blank nor comments
    comments: list[Line]
    blanks: list[int]
    separator: str | None  # None for white space
    is_csv: bool


def read_lines(path: str) -> Lines:
    require_regular_file(path)
    try:
        lines = Path(path).read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise Unreadable(f"line {line} is not UTF-8 text. Save the table as UTF-8.") from None
    is_csv = path.lower().endswith((".csv", ".tsv"))
    rows, comments, blanks = {}, {}, []
    for number, text in _whole_rows(lines) if is_csv else enumerate(lines, 1):
        if not text.strip():
            blanks.append(number)
        elif _COMMENT.match(text.strip()):
            comments[number] = text.lstrip("# \t")
        else:
            rows[number] = text if is_csv else _COMMENT.sub("", text)
    while rows and not rows[last := next(reversed(rows))].strip(',;| \t"'):
        del rows[last]  # a spreadsheet's empty rows at the end
    if not rows:
        raise Unreadable("has no rows. Name another table.")
    for number in (number for number, text in rows.items() if text.count('"') % 2):
        raise Unreadable(f"line {number} has a quotation mark that it does not close.")
    separator = _separator(list(rows.values()), is_csv)
    cut = (
        [
            Line(number, text, cells_of(text, separator or "," * is_csv))
            for number, text in each.items()
        ]
        for each in (rows, comments)
    )
    return Lines(next(cut), next(cut), blanks, separator, is_csv)


def _whole_rows(lines: list[str]) -> Iterator[tuple[int, str]]:
    """The numbered lines, joined where a quoted cell holds a line break."""
    number = 1
    for row in _ROW.finditer("\n".join(lines)):
        yield number, row[1].replace("\n", " ")
        number += row[0].count("\n")


def cells_of(text: str, separator: str | None) -> list[str]:
    if not separator:
        return [quoted or bare for quoted, bare in _WORD.findall(text)]
    try:
        [cells] = csv.reader([text], delimiter=separator, skipinitialspace=True)
    except csv.Error as error:
        raise Unreadable(f"is no table: {error}.") from None
    return [cell.strip() for cell in cells]


def _separator(rows: list[str], is_csv: bool) -> str | None:
    sample, sniffer = "\n".join(text[:4096] for text in rows[-2:]), csv.Sniffer()  # below any title
    sniffer.preferred = [";", "\t", "|"]
    # Among white space, commas that all stand between digits are decimal commas.
    if is_csv or re.search(r"\D,|,\D", sample) or not re.search(r"\S[ \t]+\S", sample):
        sniffer.preferred.append(",")
    try:
        found = sniffer.sniff(sample, "".join(sniffer.preferred)).delimiter
    except csv.Error:
        return None
    if found != "\t" or is_csv:
        return found
    # In other text, tabs may only line the columns up.
    first = next(at for at, text in enumerate(rows) if "\t" in text)
    words = (cell.split() for cell in rows[-1].split("\t"))
    has_joined = any(each[1:] and all(map(is_number, each)) for each in words)
    return None if has_joined or len({text.count("\t") for text in rows[first:]}) > 1 else found
