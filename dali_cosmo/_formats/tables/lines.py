"""Cuts a text file into lines of cells."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from dali_cosmo._formats.tables.numbers import is_number
from dali_cosmo._storage.as_file import as_file
from dali_cosmo._storage.failures import Unreadable

# A spreadsheet's error values, such as #N/A, begin with # too, but are not comments.
_COMMENT = re.compile(r"#(?!N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!).*")
_QUOTED_OR_COMMENT = re.compile(rf'("[^"]*")|{_COMMENT.pattern}')
_ROW = re.compile(r'((?:(?<![^,;\t\n])"(?:[^"]|"")*"(?![^,;\t\n])|.)*)(?:\n|\Z)')
_WORD = re.compile(r'"([^"]*)"(?!\S)|(\S+)')


class Line(NamedTuple):
    number: int
    text: str
    cells: list[str]

    def __str__(self) -> str:
        return f"line {self.number}, {self.text.strip()!r:.60}"


class TextLines(NamedTuple):
    rows: list[Line]  # all that are neither blank nor comments
    comments: list[Line]
    blanks: list[int]
    empty_rows: list[int]  # the lines of only separators, as a spreadsheet leaves
    separator: str | None  # None for white space
    is_csv: bool


def read_lines(path: str) -> TextLines:
    try:
        with io.TextIOWrapper(as_file(path), "utf-8-sig") as file:
            lines = file.read().split("\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise Unreadable(f"line {line} is not UTF-8 text. Save the table as UTF-8.") from None
    is_csv = path.lower().endswith((".csv", ".tsv"))
    rows, uncut, comments, blanks, empty_rows = {}, {}, {}, [], []
    for number, text in _whole_rows(lines):
        if text.startswith("```"):
            raise Unreadable(f"line {number}: ``` belongs to Markdown. Delete the line.")
        if not text.strip(',;| \t"'):
            blanks.append(number)
            empty_rows += [number] * bool(text.strip(" "))
        elif _COMMENT.match(text.strip()):
            comments[number] = text.lstrip("# \t")
        else:
            uncut[number] = text
            rows[number] = text if is_csv else _without_comment(text)
    if not rows:
        raise Unreadable("has no rows. Name another table.")
    for number in (number for number, text in rows.items() if text.count('"') % 2):
        raise Unreadable(f"line {number} has a quotation mark that it does not close.")
    # A header may hold a name such as #Name, so where it is cut it says nothing of the tabs.
    cut_short = {number for number, text in rows.items() if text != uncut[number]}
    headers = {n for n in cut_short if not any(map(is_number, rows[n].split()))}
    tabs = {text.count("\t") for number, text in rows.items() if number not in headers}
    if not is_csv and len(tabs - {0}) > 1:  # they only line the columns up
        rows = {number: re.sub("\t+", "\t", text.strip()) for number, text in rows.items()}
    separator = _separator(list(rows.values()), is_csv)
    cells = {number: cells_of(text, separator) for number, text in rows.items()}
    width = max(len(list(filter(None, own))) for own in cells.values())
    for number in cut_short:
        # A # that leaves too few cells begins one, as in the header `Om #Name s8`.
        whole = cells_of(uncut[number], separator)
        is_narrow = len(list(filter(None, cells[number]))) < width == len(whole)
        if is_narrow and (separator or number in headers) and re.search(r"#\S", uncut[number]):
            rows[number] = uncut[number]
            cells[number] = whole
    return TextLines(
        [Line(number, text, cells[number]) for number, text in rows.items()],
        [Line(number, text, cells_of(text, separator)) for number, text in comments.items()],
        blanks,
        empty_rows,
        separator,
        is_csv,
    )


def _without_comment(text: str) -> str:
    return _QUOTED_OR_COMMENT.sub(lambda found: found[1] or "", text) if "#" in text else text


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
    """What the library finds in a sample of the lines, unless white space gives more numbers."""
    sniffer, last = csv.Sniffer(), rows[-1]
    sniffer.preferred = [";", "\t", "|"]
    # Among white space, commas that all stand between digits are decimal commas.
    if is_csv or re.search(r"\D,|,\D", last) or not last.split()[1:]:
        sniffer.preferred.append(",")
    sample, found = [text[:4096] for text in (*rows[:10], *rows[10:][-5:])], None
    for titles in range(max(1, len(sample) - 1)):
        with contextlib.suppress(csv.Error):
            found = sniffer.sniff("\n".join(sample[titles:]), "".join(sniffer.preferred)).delimiter
            break
    if found is None:
        return "," if is_csv and _numbers_in(last, None) < 2 else None
    if is_csv:
        return found
    if found != "\t":
        return found if _numbers_in(last, found) >= _numbers_in(last, None) else None
    # Names between tabs may hold spaces, as in "run 1", but tabs may also be mixed with spaces.
    has_joined = any(sum(map(is_number, cell.split(" "))) > 1 for cell in last.split("\t"))
    lacks_tabs = any("\t" not in text and _numbers_in(text, None) > 1 for text in rows)
    return None if has_joined or lacks_tabs else found


def _numbers_in(text: str, separator: str | None) -> int:
    return sum(map(is_number, cells_of(text, separator)))
