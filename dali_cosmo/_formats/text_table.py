"""Tables in text files. Rows pair with samples by position, so none is ever skipped on a guess."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.files import Unreadable, require_regular_file
from dali_cosmo._formats.tables import Column, Selection, Table, places_of

# A spreadsheet's error values, such as #N/A, begin with # too, but are not comments.
_COMMENT = re.compile(r"#(?!N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!).*")
_WHOLE = re.compile(r"[-+]?[0-9]{1,20}")
_NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|nan|inf(inity)?)", re.I)


class _Cells(NamedTuple):
    names: list[str]
    text: Array
    lines: Array  # the number of each cell's line
    first_line: int  # the first line that is not a comment


def is_text(path: str) -> bool:
    return path.lower().endswith((".txt", ".dat", ".csv"))


def read(path: str, selection: Selection) -> Table:
    names, text, lines, header = _cells(path, selection.columns or ())
    axes = "nc" if selection.axes is None else selection.axes
    if axes.startswith("c") and (axes != "c" or len(text) > 1):
        names, text, lines = [], text.T, lines.T
    if "" in names and not set(selection.columns or [0]) <= set(names):
        raise Unreadable(
            f"line {header}, the header {','.join(names)!r:.60}, gives column {names.index('')} no "
            "name. If that is pandas' index, choose the `columns` by the other names. If the line "
            "is a title, begin it with #."
        )
    if axes == "c" and len(text) > 1:
        raise Unreadable(
            f"has {text.shape[::-1]} cells, but `axes: c` needs one row or one column."
        )
    places = places_of(selection.columns, names, text.shape[1])
    parts = [
        text[:, at] if selection.as_words else _numbers(text[:, at], lines[:, at]) for at in places
    ]
    if axes in ("nt", "tn"):
        return Table([np.stack(parts, 1)], axes)
    axes = axes.replace("c", "")
    return Table([part if axes else part.squeeze() for part in parts], axes)


def _cells(path: str, wanted: Sequence[Column]) -> _Cells:
    require_regular_file(path)
    try:
        lines = Path(path).read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise Unreadable(f"line {line} is not UTF-8 text. Save the table as UTF-8.") from None
    is_csv = path.lower().endswith(".csv")
    rows, comment = _rows(lines, is_csv)
    text, numbers = _split(rows, "," if is_csv else None), np.array(list(rows))
    names = [name.strip() for name in comment.lstrip("# \t").split("," if is_csv else None)]
    names = names if comment and len(names) == text.shape[1] else []
    if is_csv:
        names, text, numbers = _under_header(names, text, numbers, wanted)
    else:
        _require_filled_between_tabs(rows)
    if text.shape[1] == 1:
        for line in range(numbers[0] if len(numbers) else 0, max(rows)):
            if not lines[line - 1].strip():
                raise Unreadable(
                    f"line {line} is empty, and may be a missing value. Fill or delete it."
                )
    return _Cells(names, text, np.broadcast_to(numbers[:, None], text.shape), min(rows))


def _rows(lines: list[str], is_csv: bool) -> tuple[dict[int, str], str]:
    """The lines that hold cells, by their numbers; and the last comment above them."""
    rows: dict[int, str] = {}
    comment = ""
    for number, line in enumerate(lines, 1):
        if _COMMENT.match(line.strip()):
            comment = comment if rows else line
        elif (content := line if is_csv else _COMMENT.sub("", line)).strip():
            rows[number] = content
    while rows and not rows[last := next(reversed(rows))].strip(', \t"'):
        del rows[last]  # a spreadsheet's empty rows at the end
    if not rows:
        raise Unreadable("has no rows. Name another table.")
    return rows, comment


def _split(rows: dict[int, str], delimiter: str | None) -> Array:
    first = current = next(iter(rows))

    def tracked() -> Iterator[str]:
        nonlocal current
        for current, line in rows.items():
            if line.count('"') % 2:
                raise Unreadable(f"line {current} has a quotation mark that it does not close.")
            yield line

    try:
        text = np.loadtxt(tracked(), object, None, delimiter, quotechar='"', ndmin=2)
    except ValueError:
        raise Unreadable(
            f"line {current}, {rows[current]!r:.60}, has another number of columns than line "
            f"{first}, {rows[first]!r:.60}. Separate them with "
            + ("commas." if delimiter else "white space, and begin other lines with #.")
        ) from None
    if len(text) != len(rows):
        raise Unreadable("has a quotation that runs over several lines. Keep each row on one.")
    return np.char.strip(text.astype(str))


def _under_header(
    commented: list[str], text: Array, lines: Array, wanted: Sequence[Column]
) -> tuple[list[str], Array, Array]:
    """The names, cells and lines of a CSV file. `np.savetxt` writes its header as a comment."""
    names = text[0].tolist()
    is_data = any(map(_NUMBER.fullmatch, names)) or (text[1:] == text[0])[:, text[0] != ""].any()
    # With no number below it, only a wanted name shows that the first line is a header.
    is_unproven = not {*wanted} & {*names} and not any(map(_NUMBER.fullmatch, text[1:].ravel()))
    if (is_data or is_unproven) and commented and not any(map(_NUMBER.fullmatch, commented)):
        return commented, text, lines
    if is_data:
        raise Unreadable(
            f"line {lines[0]}, {','.join(names)!r:.60}, holds values, or comes again below, but a "
            ".csv file begins with one header. Give each column a name there."
        )
    if len(names) == 1 and re.search("[;\t]", names[0]):
        raise Unreadable(f"line {lines[0]}, {names[0]!r:.60}, has no commas. Separate with those.")
    if is_unproven and len(text) > 1 and not any(isinstance(each, str) for each in wanted):
        raise Unreadable(
            f"holds only words, so line {lines[0]}, {','.join(names)!r:.60}, could be a header or "
            "a row. Give it a header, and choose the `columns` by name."
        )
    width = np.flatnonzero((text != "").any(0))[-1] + 1  # without empty columns at the end
    return names[:width], text[1:, :width], lines[1:]


def _require_filled_between_tabs(rows: dict[int, str]) -> None:
    """Refuse empty cells, if every row has as many tabs. Otherwise tabs only align columns."""
    cells = {number: line.split("\t") for number, line in rows.items()}
    gaps = {number: [not cell.strip() for cell in own] for number, own in cells.items()}
    first = next(iter(gaps.values()))
    if all(len(own) == len(first) for own in gaps.values()):
        for number in (number for number, own in gaps.items() if own != first):
            raise Unreadable(
                f"line {number}, {rows[number]!r:.60}, has empty cells between its tabs in other "
                f"columns than line {min(rows)}. Fill them, with nan if need be."
            )


def _numbers(cells: Array, lines: Array) -> Array:
    words = cells.tolist()
    for word, line in zip(words, lines, strict=True):
        if not _NUMBER.fullmatch(word):
            raise Unreadable(
                f"line {line}: {word!r:.60} is not a number. Correct it, begin the line with # if "
                "it is a title, choose other `columns`, or list the words in `classes`."
            )
    if all(map(_WHOLE.fullmatch, words)):
        whole = list(map(int, words))
        for dtype, least in ((np.int64, -(2**63)), (np.uint64, 0)):
            if all(least <= each < least + 2**64 for each in whole):
                return np.array(whole, dtype)
    return cells.astype(np.float64)
