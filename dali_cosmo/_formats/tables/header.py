"""Tells a table's titles and header from its rows, by where its last row has numbers.

Rows pair with samples by position, so a line that may be a faulty row counts as one, and fails.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Literal

from dali_cosmo._formats.tables.lines import TextLines, cells_of
from dali_cosmo._formats.tables.numbers import is_number
from dali_cosmo._formats.tables.table import places_named
from dali_cosmo._storage.failures import Unreadable

_MISSING = re.compile(r"#.*|n/?a|null|none|--?|\?", re.I)
_UNIT_OR_RULE = re.compile(r"[\[(].*[])]|[-=+| ]+")


def first_row(lines: TextLines, wanted: Sequence[str]) -> int:
    """How many lines stand above the rows. `wanted` are the names that the spec asks for."""
    rows = lines.rows
    model = next((row.cells for row in rows[::-1] if any(map(is_number, row.cells))), None)
    if model is None:
        return _first_row_of_words(lines, wanted)
    has_header = False
    is_named = any(_has(row.cells, wanted) for row in rows[:20])
    first = _around_a_commented_header(lines, model)
    for at, row in enumerate(rows[first:-1], first):
        kind = _kind_of(row.cells, model, wanted)
        if kind == "row" or (has_header and not _is_under_a_header(row.cells, model)):
            break
        if has_header or kind == "header" or (kind == "title" and first == at):
            first = at + 1  # whatever is above a header is a title
        # Between spaces, a title may have as many words as a header.
        is_full = sum(map(bool, row.cells)) >= sum(map(bool, model))
        is_sure = _has(row.cells, wanted) if is_named else lines.separator and is_full
        has_header |= kind == "header" and bool(is_sure)
    if lines.is_csv and not first and not header(lines, first, len(model), wanted):
        filled = [cell for cell in rows[0].cells if cell]
        is_mixed = any(map(_is_word, _above_numbers(rows[0].cells, model)))
        if is_mixed or filled == _counting(0, len(filled)):  # as pandas names columns
            raise Unreadable(f"{rows[0]}, could be a header or a row. Give each column a name.")
    return first


def _around_a_commented_header(lines: TextLines, model: Sequence[str]) -> int:
    """The titles above and the units under a header that begins with #, and so is a comment."""
    width = width_of(model)
    titles = list(itertools.takewhile(lambda row: not any(map(is_number, row.cells)), lines.rows))
    numbers = [
        line.number
        for line in lines.comments
        if width_of(line.cells) == width > 1 and all(map(_is_word, line.cells[:width]))
    ]
    last = max((n for n in numbers if n < lines.rows[len(titles)].number), default=0)
    count = sum(title.number < last for title in titles)
    while last and titles[count:] and _is_under_a_header(titles[count].cells, model):
        count += 1
    return count


def commented_rows(lines: TextLines, first: int) -> list[int]:
    """The lines under any header that would be rows but for their #."""
    model = lines.rows[first]
    width = width_of(model.cells)
    numbers = sum(map(is_number, model.cells))
    start = lines.rows[first - 1].number if first else 0
    found = []
    for number, text, cells in lines.comments:
        cells = cells if lines.is_csv else cells_of(text.partition("#")[0], lines.separator)
        values = [cell for cell in cells if not _is_word(cell)]
        is_row = len(values) >= numbers and (any(map(is_number, values)) or not numbers)
        if number > model.number:  # it may carry a remark
            is_row &= bool(numbers) or width_of(cells) == width
        else:  # titles and headers stand there too
            counts_columns = width > 1 and cells in (_counting(0, width), _counting(1, width))
            is_row &= number > start and bool(numbers) and not counts_columns
            is_row &= width_of(cells) == width or (numbers > 1 and len(values) == numbers)
        if is_row:
            found.append(number)
    return found


def _counting(start: int, count: int) -> list[str]:
    return list(map(str, range(start, start + count)))


def header(lines: TextLines, first: int, width: int, wanted: Sequence[str]) -> list[str]:
    """The names: the fullest line above the rows that fits them, and has what is wanted."""
    row, found = lines.rows[first], []
    comments = (line for line in lines.comments if line.number < row.number)
    for line in (*(c for c in comments if not any(map(is_number, c.cells))), *lines.rows[:first]):
        if len(words := cells_of(line.text, None)) == width:
            found.append(words)
        if width <= width_of(line.cells) <= len(row.cells):
            found.append(line.cells[:width])
    return max(found[::-1], key=lambda names: (_has(names, wanted), -names.count("")), default=[])


def width_of(cells: Sequence[str]) -> int:
    """Without empty cells at the end."""
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def _kind_of(
    cells: Sequence[str], model: Sequence[str], wanted: Sequence[str]
) -> Literal["row", "faulty row", "header", "title"]:
    is_aligned = len(cells) >= width_of(model)
    in_place = _above_numbers(cells, model) if is_aligned else []
    has_words = any(map(_is_word, in_place))
    if any(map(is_number, in_place)) and not has_words:
        return "row"
    words = sum(map(_is_word, cells))
    values, stray_words = sum(map(bool, cells)) - words, words - sum(map(_is_word, model))
    has_numbers = any(map(is_number, in_place)) or (values and values >= stray_words)
    if has_numbers and not _has(cells, wanted):
        return "faulty row"
    if has_words:
        return "header"
    return "faulty row" if is_aligned and words and not stray_words else "title"


def _is_under_a_header(cells: Sequence[str], model: Sequence[str]) -> bool:
    """Whether a line gives the columns' units, or underlines their names."""
    filled = [(cell, below) for cell, below in zip(cells, model, strict=False) if cell]
    if any(is_number(cell) for cell, _ in filled) or all(_MISSING.fullmatch(c) for c, _ in filled):
        return False
    has_no_name = any(map(_is_word, model)) and not any(_is_word(below) for _, below in filled)
    return has_no_name or all(_UNIT_OR_RULE.fullmatch(cell) for cell, _ in filled)


def _first_row_of_words(lines: TextLines, wanted: Sequence[str]) -> int:
    for at, row in enumerate(lines.rows):
        if _has(row.cells, wanted):
            if row is lines.rows[-1]:
                raise Unreadable("has no rows under its header. Name another table.")
            return at + 1
    if not lines.is_csv or not lines.rows[1:] or header(lines, 0, len(row.cells), wanted):
        return 0
    if not wanted:
        raise Unreadable(
            f"holds only words, so {lines.rows[0]}, could be a header or a row. Give it a header, "
            "and choose the `columns` by name."
        )
    return 1


def _above_numbers(cells: Sequence[str], model: Sequence[str]) -> list[str]:
    return [cell for cell, below in zip(cells, model, strict=False) if is_number(below)]


def _is_word(cell: str) -> bool:
    return bool(cell) and not is_number(cell) and not _MISSING.fullmatch(cell)


def _has(cells: Sequence[str], wanted: Sequence[str]) -> bool:
    return any(places_named(name, cells) for name in wanted)
