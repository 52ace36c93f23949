"""Cuts a text file into lines, finds its separator, and cuts the lines into cells."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dali_cosmo._formats.tables.numbers import count_numbers, has_number
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.file_objects import open_binary
from dali_cosmo._storage.stores.path import StorePath

# A spreadsheet's error values, such as #N/A, begin with # too, but are not comments.
_COMMENT = re.compile(r"#(?!N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!).*")
_QUOTED_OR_COMMENT = re.compile(rf'(?P<quoted>"[^"]*")|{_COMMENT.pattern}')
# A whole cell in quotation marks, between separators or line ends. "" stands for one mark.
_QUOTED_CELL = r'(?<![^,;\t\n])"(?:[^"]|"")*"(?![^,;\t\n])'
_LOGICAL_LINE = re.compile(rf"(?P<text>(?:{_QUOTED_CELL}|.)*)(?:\n|\Z)")
_QUOTED_OR_BARE_WORD = re.compile(r'"([^"]*)"(?!\S)|(\S+)')
_COMMA_BESIDE_NON_DIGIT = re.compile(r"\D,|,\D")
_NO_CONTENT = ',;| \t"'  # a line of only these is blank

# The separator is guessed from the first and the last few lines, and from the start of each.
_SAMPLE_FIRST_LINES = 10
_SAMPLE_LAST_LINES = 5
_SAMPLE_LINE_LENGTH = 4096


class Line(NamedTuple):
    """A line of the file. As a string, it is how an error quotes it."""

    number: int  # from 1, as in an editor
    text: str
    cells: list[str]

    def __str__(self) -> str:
        return f"line {self.number}, {self.text.strip()!r:.60}"


class TextLines(NamedTuple):
    """The lines of a file, by their kind."""

    rows: list[Line]  # all that are neither blank nor comments, so titles and headers too
    comments: list[Line]  # without their #
    blanks: list[int]  # the numbers of the lines without content
    empty_rows: list[int]  # of those, the ones that have separators, as a spreadsheet leaves them
    separator: str | None  # None for white space
    is_csv: bool  # whether the file's name says that it has a separator

    def number_above(self, row: int) -> int:
        """Give the line number of the row before this one, or 0 for the first."""
        if row == 0:
            return 0
        return self.rows[row - 1].number


def read_lines(path: StorePath) -> TextLines:
    """Read a table's lines and cut them into cells. It must have at least one row."""
    is_csv = path.key.lower().endswith((".csv", ".tsv"))
    row_texts = {}  # by line number, like the comments
    comment_texts = {}
    blanks = []
    empty_rows = []
    for number, text in _split_logical_lines(_read_text(path)):
        if text.startswith("```"):
            raise Unreadable(f"line {number}: ``` belongs to Markdown. Delete the line.")
        if not text.strip(_NO_CONTENT):
            blanks.append(number)
            if text.strip(" "):
                empty_rows.append(number)
        elif _COMMENT.match(text.strip()):
            comment_texts[number] = text.lstrip("# \t")
        else:
            row_texts[number] = text
    if not row_texts:
        raise Unreadable("has no rows. Name another table.")

    rows, separator = _cut_rows(row_texts, is_csv)
    comments = [
        Line(number, text, split_cells(text, separator)) for number, text in comment_texts.items()
    ]
    return TextLines(rows, comments, blanks, empty_rows, separator, is_csv)


def split_cells(text: str, separator: str | None) -> list[str]:
    """Cut a line at a separator, or with None at white space. Quotation marks protect a cell."""
    if not separator:
        return [quoted or bare for quoted, bare in _QUOTED_OR_BARE_WORD.findall(text)]
    try:
        [cells] = csv.reader([text], delimiter=separator, skipinitialspace=True)
    except csv.Error as error:
        raise Unreadable(f"is no table: {error}.") from None
    return [cell.strip() for cell in cells]


def width_of(cells: Sequence[str]) -> int:
    """Count the cells, without any empty ones at the end."""
    width = len(cells)
    while width and not cells[width - 1]:
        width -= 1
    return width


def count_filled(cells: Sequence[str]) -> int:
    """Count the cells that are not empty."""
    return len(cells) - cells.count("")


def _read_text(path: StorePath) -> str:
    try:
        with io.TextIOWrapper(open_binary(path), "utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise Unreadable(f"line {number} is not UTF-8 text. Save the table as UTF-8.") from None


def _split_logical_lines(content: str) -> Iterator[tuple[int, str]]:
    """Give each line with its number. A line break inside a quoted cell becomes a space."""
    number = 1
    for line in _LOGICAL_LINE.finditer(content):
        yield number, line["text"].replace("\n", " ")
        number += line[0].count("\n")


def _cut_rows(whole_texts: dict[int, str], is_csv: bool) -> tuple[list[Line], str | None]:
    """Drop the comments at the ends of rows, find the separator, and cut the rows into cells."""
    texts = whole_texts
    if not is_csv:  # in CSV, a # inside a row is an ordinary character
        texts = {number: _strip_comment(text) for number, text in whole_texts.items()}
    for number, text in texts.items():
        if text.count('"') % 2:
            raise Unreadable(f"line {number} has a quotation mark that it does not close.")
    shortened = {number for number, text in texts.items() if text != whole_texts[number]}
    # What looked like a comment in a header may be a name, such as #Name.
    shortened_headers = {number for number in shortened if not has_number(texts[number].split())}

    # If rows differ in their number of tabs, the tabs only line the columns up.
    tab_counts = {
        text.count("\t") for number, text in texts.items() if number not in shortened_headers
    }
    if not is_csv and len(tab_counts - {0}) > 1:
        texts = {number: re.sub("\t+", "\t", text.strip()) for number, text in texts.items()}

    separator = _guess_separator(list(texts.values()), is_csv)
    rows = {
        number: Line(number, text, split_cells(text, separator)) for number, text in texts.items()
    }

    # A # that left a row with too few cells began a cell, as in the header `Om #Name s8`.
    width = max(count_filled(row.cells) for row in rows.values())
    for number in shortened:
        whole_text = whole_texts[number]
        whole_cells = split_cells(whole_text, separator)
        fits_only_whole = count_filled(rows[number].cells) < width == len(whole_cells)
        may_hold_names = separator is not None or number in shortened_headers
        if fits_only_whole and may_hold_names and re.search(r"#\S", whole_text):
            rows[number] = Line(number, whole_text, whole_cells)
    return list(rows.values()), separator


def _strip_comment(text: str) -> str:
    """Cut off a comment at the end of a line. A # inside quotation marks begins none."""
    if "#" not in text:
        return text
    return _QUOTED_OR_COMMENT.sub(lambda match: match["quoted"] or "", text)


def _guess_separator(texts: list[str], is_csv: bool) -> str | None:
    """Take the separator that `csv` finds, unless white space, which is None, fits better."""
    last_row = texts[-1]
    candidates = [";", "\t", "|"]
    # Among white space, commas that all stand between digits are decimal commas.
    if is_csv or _COMMA_BESIDE_NON_DIGIT.search(last_row) or len(last_row.split()) < 2:
        candidates.append(",")
    separator = _sniff_separator(texts, candidates)

    if separator is None:
        if is_csv and _count_numbers_in(last_row, None) < 2:
            return ","
        return None
    if is_csv:
        return separator
    if separator == "\t":
        # Names between tabs may hold spaces, as in "run 1", but tabs may also be mixed with spaces.
        has_spaced_numbers = any(
            count_numbers(cell.split(" ")) > 1 for cell in last_row.split("\t")
        )
        has_row_without_tabs = any(
            "\t" not in text and _count_numbers_in(text, None) > 1 for text in texts
        )
        if has_spaced_numbers or has_row_without_tabs:
            return None
    elif _count_numbers_in(last_row, separator) < _count_numbers_in(last_row, None):
        return None
    return separator


def _sniff_separator(texts: list[str], candidates: list[str]) -> str | None:
    """Ask `csv.Sniffer` about a sample of the lines. Titles confuse it, so skip more and more."""
    sniffer = csv.Sniffer()
    sniffer.preferred = candidates
    first_lines = texts[:_SAMPLE_FIRST_LINES]
    last_lines = texts[_SAMPLE_FIRST_LINES:][-_SAMPLE_LAST_LINES:]
    sample = [text[:_SAMPLE_LINE_LENGTH] for text in first_lines + last_lines]
    for skipped in range(max(1, len(sample) - 1)):
        try:
            return sniffer.sniff("\n".join(sample[skipped:]), "".join(candidates)).delimiter
        except csv.Error:
            continue
    return None


def _count_numbers_in(text: str, separator: str | None) -> int:
    return count_numbers(split_cells(text, separator))
