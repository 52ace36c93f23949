"""Tables in text files."""

import bisect
import re
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.packing import Unpacking
from dali_cosmo._formats.tables.header import commented_rows, first_row, header, width_of
from dali_cosmo._formats.tables.lines import Line, TextLines, read_lines
from dali_cosmo._formats.tables.numbers import as_numbers, decimal_marks, with_point
from dali_cosmo._formats.tables.table import ColumnNames, Omitted, Selection, Table, taken
from dali_cosmo._storage.failures import Unreadable


class Text(Format):
    suffixes = (".txt", ".dat", ".csv", ".tsv")

    def table(self, name: str, selection: Selection, unpacking: Unpacking) -> Table:
        return _read(self.path, selection)


def _read(path: str, selection: Selection) -> Table:
    lines = read_lines(path)
    wanted = [each for each in (*(selection.columns or ()), selection.key) if isinstance(each, str)]
    first = first_row(lines, wanted)
    names, text = _cells(lines, first, wanted)
    numbers = np.broadcast_to([[line.number] for line in lines.rows[first:]], text.shape)
    axes = "nc" if selection.axes is None else selection.axes
    if axes.startswith("c") and (axes != "c" or len(text) > 1):
        names, text, numbers = [], text.T, numbers.T
    is_by_name = all(isinstance(each, str) for each in selection.columns or [0])
    if "" in names and not is_by_name and selection.key != names.index(""):
        raise Unreadable(
            f"{lines.rows[max(0, first - 1)]}, gives column {names.index('')} no name. If that is "
            "pandas' index, choose the `columns` by the other names."
        )
    if axes == "c" and len(text) > 1:
        raise Unreadable(
            f"has {text.shape[::-1]} cells, but `axes: c` needs one row or one column."
        )
    places, key = taken(selection, names, range(text.shape[1]))
    keys = None if key is None else np.array(list(map(with_point, text[:, key].tolist())))
    marks = decimal_marks(text.T.tolist(), lines.separator)
    parts = [
        text[:, at]
        if selection.as_words
        else as_numbers(text[:, at].tolist(), numbers[:, at].tolist(), marks)
        for at in places
    ]
    omitted = _omitted(lines, first) if axes.startswith("n") else ()
    if axes in ("nt", "tn"):
        parts = [np.stack(parts, 1)]
    elif not (axes := axes.replace("c", "")):
        parts = [part.squeeze() for part in parts]
    return Table(parts, axes, keys, column_names=ColumnNames.of(selection, names), omitted=omitted)


def _omitted(lines: TextLines, first: int) -> tuple[Omitted, ...]:
    numbers = [row.number for row in lines.rows[first:]]
    header_line = lines.rows[first - 1].number if first else 0
    kinds = {number: False for number in lines.empty_rows if header_line < number < numbers[-1]}
    kinds |= dict.fromkeys(commented_rows(lines, first), True)
    return tuple(Omitted(bisect.bisect(numbers, line), line, kinds[line]) for line in sorted(kinds))


def _cells(lines: TextLines, first: int, wanted: Sequence[str]) -> tuple[list[str], Array]:
    """The columns' names, if it has any, and the cells under them."""
    rows = lines.rows[first:]
    widest = max(rows, key=lambda row: width_of(row.cells))
    width = width_of(widest.cells)
    for row in (row for row in rows if len(row.cells) < width):
        one, other = sorted([row, widest])
        raise Unreadable(f"{other}, has another number of columns than {one}.")
    names = header(lines, first, width, wanted)
    text = np.array([row.cells[:width] for row in rows], str)
    if not names and lines.separator == ",":
        _require_true_commas(lines.rows[:first], rows)
    is_used = (text != "").any(0) | (np.array(names) != "" if names else False)
    if lines.is_csv or lines.separator != "\t":  # only empty columns at the edge do not count
        is_used = is_used.cumsum() > 0
    if is_used.sum() == 1:
        for number in (n for n in lines.blanks if rows[0].number < n < rows[-1].number):
            raise Unreadable(
                f"line {number} is empty, and may be a missing value. Fill or delete it."
            )
    return [name for name, used in zip(names, is_used, strict=False) if used], text[:, is_used]


def _require_true_commas(above: Sequence[Line], rows: Sequence[Line]) -> None:
    """For a table with no name for each of its columns."""
    is_pairs = all(
        re.fullmatch(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?", r.text.strip()) for r in rows
    )
    if is_pairs or (above and width_of(above[-1].cells) > 1):
        raise Unreadable(
            f"{rows[0]}, may hold decimal commas, since no header names {len(rows[0].cells)} "
            "columns. Give each column a name, or write decimal points."
        )
