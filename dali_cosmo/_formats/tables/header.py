"""Tells a table's titles and header from its rows.

A table may begin with titles, then a header that names the columns, then lines of units or rules.
Each line is compared with a *model row*: the last one that has a number, which is surely data.
A cell is a number, a word, or a mark for a missing value.

Rows pair with samples by position, so to drop one would shift all labels. A line that may be a
faulty row therefore counts as a row, and fails when it is parsed.
"""

import enum
import re
from collections.abc import Sequence

from dali_cosmo._formats.tables.lines import TextLines, count_filled, split_cells, width_of
from dali_cosmo._formats.tables.numbers import count_numbers, has_number, is_number
from dali_cosmo._formats.tables.table import find_columns_named
from dali_cosmo._storage.failures import Unreadable

_MISSING_MARK = re.compile(r"#.*|n/?a|null|none|--?|\?", re.IGNORECASE)
_UNIT_OR_RULE = re.compile(r"[\[(].*[])]|[-=+| ]+")  # [Mpc], (K) or -----
_MAX_LINES_TO_HEADER = 20


class _Kind(enum.Enum):
    """What a line looks like, beside the model row."""

    ROW = enum.auto()
    FAULTY_ROW = enum.auto()  # unless a header follows it, which makes it a title
    HEADER = enum.auto()
    TITLE = enum.auto()


def find_first_row(lines: TextLines, wanted_names: Sequence[str]) -> int:
    """Find the index in `lines.rows` at which the data begin.

    `wanted_names` are the names of columns that the spec asks for.
    """
    rows = lines.rows
    model = next((row.cells for row in reversed(rows) if has_number(row.cells)), None)
    if model is None:
        return _find_first_row_of_words(lines, wanted_names)

    header_has_wanted_name = any(
        _has_wanted_name(row.cells, wanted_names) for row in rows[:_MAX_LINES_TO_HEADER]
    )
    is_past_header = False
    first_row = _count_lines_around_commented_header(lines, model)
    for index in range(first_row, len(rows) - 1):  # the last line is always a row
        cells = rows[index].cells
        kind = _classify_line(cells, model, wanted_names)
        if kind is _Kind.ROW:
            break
        if is_past_header:
            if not _is_units_or_rule(cells, model):
                break
            first_row = index + 1
        elif kind is _Kind.HEADER:
            first_row = index + 1  # whatever is above a header is a title
            if header_has_wanted_name:
                is_past_header = _has_wanted_name(cells, wanted_names)
            elif lines.separator:  # between spaces, a title may have as many words as a header
                is_past_header = count_filled(cells) >= count_filled(model)
        elif kind is _Kind.TITLE and index == first_row:
            first_row = index + 1

    if (
        lines.is_csv
        and first_row == 0
        and not find_column_names(lines, 0, len(model), wanted_names)
    ):
        _refuse_possible_header(lines, model)
    return first_row


def find_column_names(
    lines: TextLines, first_row: int, width: int, wanted_names: Sequence[str]
) -> list[str]:
    """Find the names of the `width` columns in a line or a comment above the rows, if any fits.

    The best has a wanted name; failing that the fewest empty cells; failing that it is the last.
    """
    row = lines.rows[first_row]
    comments_above = [
        line for line in lines.comments if line.number < row.number and not has_number(line.cells)
    ]
    candidates = []
    for line in comments_above + lines.rows[:first_row]:
        words = split_cells(line.text, None)  # a header may use spaces where the rows do not
        if len(words) == width:
            candidates.append(words)
        if width <= width_of(line.cells) <= len(row.cells):
            candidates.append(line.cells[:width])

    def merit(names: list[str]) -> tuple[bool, int]:
        return _has_wanted_name(names, wanted_names), -names.count("")

    return max(reversed(candidates), key=merit, default=[])


def find_commented_rows(lines: TextLines, first_row: int) -> list[int]:
    """Give the numbers of the lines under any header that would be rows but for their #."""
    row = lines.rows[first_row]
    width = width_of(row.cells)
    numbers_in_row = count_numbers(row.cells)
    header_number = lines.number_above(first_row)
    line_numbers = []
    for comment in lines.comments:
        cells = comment.cells
        if not lines.is_csv:  # a second # begins a remark
            cells = split_cells(comment.text.partition("#")[0], lines.separator)
        values = [cell for cell in cells if not _is_word(cell)]
        has_width = width_of(cells) == width
        has_enough_numbers = len(values) >= numbers_in_row and has_number(values)

        if comment.number > row.number:
            # It may carry a remark after its numbers. Of a row of words, only the width tells.
            is_row = has_enough_numbers if numbers_in_row else has_width
        elif comment.number > header_number and numbers_in_row:
            # Titles and headers stand above the first row too, so it must fit more closely.
            counts_columns = width > 1 and cells in (_count_from(0, width), _count_from(1, width))
            has_same_numbers = numbers_in_row > 1 and len(values) == numbers_in_row
            is_row = has_enough_numbers and not counts_columns and (has_width or has_same_numbers)
        else:
            is_row = False
        if is_row:
            line_numbers.append(comment.number)
    return line_numbers


def _find_first_row_of_words(lines: TextLines, wanted_names: Sequence[str]) -> int:
    """Find where the data begin in a table without numbers, whose header looks like its rows."""
    rows = lines.rows
    for index, row in enumerate(rows):
        if _has_wanted_name(row.cells, wanted_names):
            if row is rows[-1]:
                raise Unreadable("has no rows under its header. Name another table.")
            return index + 1
    if not lines.is_csv or len(rows) == 1:
        return 0
    if find_column_names(lines, 0, len(rows[-1].cells), wanted_names):  # in a comment
        return 0
    if not wanted_names:
        raise Unreadable(
            f"holds only words, so {rows[0]}, could be a header or a row. Give it a header, "
            "and choose the `columns` by name."
        )
    return 1  # so that the error lists the names that it has


def _count_lines_around_commented_header(lines: TextLines, model: Sequence[str]) -> int:
    """Count the titles above, and the units under, a header that begins with #.

    Such a header is among the comments, and not in `lines.rows`. Without one, the count is 0.
    """
    rows = lines.rows
    first_numeric = next(index for index, row in enumerate(rows) if has_number(row.cells))
    width = width_of(model)
    header_number = None
    for comment in lines.comments:
        is_above_numbers = comment.number < rows[first_numeric].number
        has_width = width > 1 and width_of(comment.cells) == width
        if is_above_numbers and has_width and all(map(_is_word, comment.cells[:width])):
            header_number = comment.number
    if header_number is None:
        return 0

    count = 0
    while count < first_numeric:
        row = rows[count]
        if row.number > header_number and not _is_units_or_rule(row.cells, model):
            break
        count += 1
    return count


def _refuse_possible_header(lines: TextLines, model: Sequence[str]) -> None:
    """In a CSV file that seems to have no header, refuse a first row that may be one."""
    first = lines.rows[0]
    has_word_for_number = any(map(_is_word, _cells_above_numbers(first.cells, model)))
    filled = [cell for cell in first.cells if cell]
    counts_columns = filled == _count_from(0, len(filled))  # as pandas names them
    if has_word_for_number or counts_columns:
        raise Unreadable(f"{first}, could be a header or a row. Give each column a name.")


def _classify_line(
    cells: Sequence[str], model: Sequence[str], wanted_names: Sequence[str]
) -> _Kind:
    """Tell what a line is, mainly by what it has where the model row has numbers."""
    is_wide_enough = len(cells) >= width_of(model)
    above_numbers = _cells_above_numbers(cells, model) if is_wide_enough else []
    has_number_in_place = has_number(above_numbers)
    has_word_for_number = any(map(_is_word, above_numbers))
    if has_number_in_place and not has_word_for_number:
        return _Kind.ROW

    words = _count_words(cells)
    values = count_filled(cells) - words
    surplus_words = words - _count_words(model)
    is_mostly_values = values > 0 and values >= surplus_words
    if (has_number_in_place or is_mostly_values) and not _has_wanted_name(cells, wanted_names):
        return _Kind.FAULTY_ROW
    if has_word_for_number:
        return _Kind.HEADER
    if is_wide_enough and words > 0 and surplus_words == 0:  # a row that lacks all its numbers
        return _Kind.FAULTY_ROW
    return _Kind.TITLE


def _is_units_or_rule(cells: Sequence[str], model: Sequence[str]) -> bool:
    """Whether a line under the header gives the columns' units, or underlines their names."""
    columns = [column for column, cell in enumerate(cells[: len(model)]) if cell]
    filled = [cells[column] for column in columns]
    if has_number(filled) or all(map(_MISSING_MARK.fullmatch, filled)):
        return False
    if all(map(_UNIT_OR_RULE.fullmatch, filled)):
        return True
    # Bare units look like any words. But they leave the columns empty in which a row has words.
    fills_word_column = any(_is_word(model[column]) for column in columns)
    return _count_words(model) > 0 and not fills_word_column


def _cells_above_numbers(cells: Sequence[str], model: Sequence[str]) -> list[str]:
    """Pick the cells of the columns in which the model row has numbers."""
    return [cell for cell, below in zip(cells, model, strict=False) if is_number(below)]


def _is_word(cell: str) -> bool:
    return bool(cell) and not is_number(cell) and not _MISSING_MARK.fullmatch(cell)


def _count_words(cells: Sequence[str]) -> int:
    return sum(map(_is_word, cells))


def _has_wanted_name(cells: Sequence[str], wanted_names: Sequence[str]) -> bool:
    return any(find_columns_named(name, cells) for name in wanted_names)


def _count_from(start: int, count: int) -> list[str]:
    """Give the cells of a line that numbers the columns."""
    return [str(number) for number in range(start, start + count)]
