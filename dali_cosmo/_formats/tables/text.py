"""The `Format` of tables in text files, such as CSV."""

import bisect
import re
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.tables.header import (
    find_column_names,
    find_commented_rows,
    find_first_row,
)
from dali_cosmo._formats.tables.lines import Line, TextLines, read_lines, width_of
from dali_cosmo._formats.tables.numbers import find_decimal_marks, parse_numbers, with_decimal_point
from dali_cosmo._formats.tables.table import (
    ColumnNames,
    ColumnSelection,
    OmittedLine,
    Table,
    locate_columns,
)
from dali_cosmo._storage.failures import Unreadable

_NUMBER_WITH_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")


class Text(Format):
    """A text file, which is one table. By default each row is a sample, and each column a value."""

    suffixes = (".txt", ".dat", ".csv", ".tsv")

    def table(self, name: str, selection: ColumnSelection, unpacking: UnpackOptions) -> Table:
        lines = read_lines(self.path)
        spec_columns = [*(selection.columns or ()), selection.key]
        wanted_names = [column for column in spec_columns if isinstance(column, str)]
        first_row = find_first_row(lines, wanted_names)
        names, cells = _read_cells(lines, first_row, wanted_names)
        row_numbers = [[row.number] for row in lines.rows[first_row:]]
        line_numbers = np.broadcast_to(row_numbers, cells.shape)  # of each cell, for errors

        axes = "nc" if selection.axes is None else selection.axes
        # With c first, the label's columns are the file's rows. A lone row needs no transposing.
        is_lone_row = axes == "c" and len(cells) == 1
        if axes.startswith("c") and not is_lone_row:
            names = []
            cells = cells.T
            line_numbers = line_numbers.T
        if "" in names and not selection.is_by_name and selection.key != names.index(""):
            header_line = lines.rows[max(0, first_row - 1)]
            raise Unreadable(
                f"{header_line}, gives column {names.index('')} no name. If that is "
                "pandas' index, choose the `columns` by the other names."
            )
        if axes == "c" and len(cells) > 1:
            raise Unreadable(
                f"has {cells.shape[::-1]} cells, but `axes: c` needs one row or one column."
            )

        positions, key_position = locate_columns(selection, names, cells.shape[1])
        keys = None
        if key_position is not None:
            keys = np.array([with_decimal_point(key) for key in cells[:, key_position].tolist()])
        if selection.as_words:
            parts = [cells[:, position] for position in positions]
        else:
            parts = _parse_columns(cells, line_numbers, positions, lines.separator)
        omitted = _list_omitted_lines(lines, first_row) if axes.startswith("n") else ()

        if axes in ("nt", "tn"):  # the columns are an axis of one value, not separate values
            parts = [np.stack(parts, 1)]
        else:
            axes = axes.replace("c", "")
            if not axes:
                parts = [part.squeeze() for part in parts]
        column_names = ColumnNames.of(selection, names)
        return Table(parts, axes, keys, column_names=column_names, omitted=omitted)


def _read_cells(
    lines: TextLines, first_row: int, wanted_names: Sequence[str]
) -> tuple[list[str], Array]:
    """Give the columns' names, if the table has any, and the cells under them as a 2-D array."""
    rows = lines.rows[first_row:]
    widest = max(rows, key=lambda row: width_of(row.cells))
    width = width_of(widest.cells)
    for row in rows:
        if len(row.cells) < width:
            earlier, later = sorted([row, widest])
            raise Unreadable(f"{later}, has another number of columns than {earlier}.")
    names = find_column_names(lines, first_row, width, wanted_names)
    cells = np.array([row.cells[:width] for row in rows], str)
    if not names and lines.separator == ",":
        _refuse_possible_decimal_commas(lines.rows[:first_row], rows)

    is_used = (cells != "").any(axis=0)
    if names:
        is_used |= np.array(names) != ""
    # Tabs outside a CSV file may only line the columns up, so any empty column is dropped there.
    # Otherwise only those at the left edge are.
    if lines.is_csv or lines.separator != "\t":
        is_used = np.logical_or.accumulate(is_used)
    if is_used.sum() == 1:
        _refuse_blank_lines(lines, rows)
    used_names = [name for name, used in zip(names, is_used, strict=False) if used]
    return used_names, cells[:, is_used]


def _refuse_possible_decimal_commas(above: Sequence[Line], rows: Sequence[Line]) -> None:
    """In a table whose commas divide it into unnamed columns, refuse any that may be decimal."""
    each_row_is_one_number = all(
        _NUMBER_WITH_DECIMAL_COMMA.fullmatch(row.text.strip()) for row in rows
    )
    has_header_of_other_width = bool(above) and width_of(above[-1].cells) > 1
    if each_row_is_one_number or has_header_of_other_width:
        raise Unreadable(
            f"{rows[0]}, may hold decimal commas, since no header names {len(rows[0].cells)} "
            "columns. Give each column a name, or write decimal points."
        )


def _refuse_blank_lines(lines: TextLines, rows: Sequence[Line]) -> None:
    """In a table of one column, refuse a blank line among the rows: it looks like an empty cell."""
    for number in lines.blanks:
        if rows[0].number < number < rows[-1].number:
            raise Unreadable(
                f"line {number} is empty, and may be a missing value. Fill or delete it."
            )


def _parse_columns(
    cells: Array, line_numbers: Array, positions: Sequence[int], separator: str | None
) -> list[Array]:
    """Parse the columns at these positions. The other columns help to tell the decimal mark."""
    columns = cells.T.tolist()
    decimal_marks = find_decimal_marks(columns, separator)
    return [
        parse_numbers(columns[position], line_numbers[:, position].tolist(), decimal_marks)
        for position in positions
    ]


def _list_omitted_lines(lines: TextLines, first_row: int) -> tuple[OmittedLine, ...]:
    """List the empty and the commented rows, which may shift the others against their samples."""
    row_numbers = [row.number for row in lines.rows[first_row:]]
    header_number = lines.number_above(first_row)
    empty = {number for number in lines.empty_rows if header_number < number < row_numbers[-1]}
    commented = set(find_commented_rows(lines, first_row))
    return tuple(
        OmittedLine(
            row=bisect.bisect(row_numbers, number), line=number, is_comment=number in commented
        )
        for number in sorted(empty | commented)
    )
