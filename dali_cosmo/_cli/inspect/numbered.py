"""Finds the pattern in paths that differ only in their numbers, such as `w_-1.5` and `w_1e-3`."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Sequence

Column = tuple[str, ...]  # the number that each path has in one place

# Splitting by it gives texts and numbers in turn, with a text at both ends.
_NUMBER = re.compile(r"(-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")
_LAST_WORD = re.compile(r"([A-Za-z]+)[^A-Za-z/]*$")


def without_numbers(path: str) -> tuple[str, ...]:
    """The texts between a path's numbers, which are equal for paths that differ only in those."""
    return tuple(_NUMBER.split(path)[::2])


def as_placeholders(names: Iterable[str]) -> list[str]:
    """Put each capture's name in braces, as a spec's paths have it."""
    return [f"{{{name}}}" for name in names]


class NumberedPaths:
    """Paths that differ only in their numbers, as fixed texts with varying numbers between them.

    For `run1/z0.5/v2` and `run2/z1.0/v2`:

        texts    ["run", "/z", "/v2"]
        columns  [("1", "2"), ("0.5", "1.0")]
        rows     {("1", "0.5"), ("2", "1.0")}
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self.texts = [""]
        self.columns: list[Column] = []
        split_paths = [_NUMBER.split(path) for path in paths]
        for parts in zip(*split_paths, strict=True):
            if len(set(parts)) == 1:
                self.texts[-1] += parts[0]
            else:
                self._add_column(parts)
        self.rows: frozenset[tuple[str, ...]] = frozenset([()])
        if self.columns:
            self.rows = frozenset(zip(*self.columns, strict=True))

    def _add_column(self, numbers: Column) -> None:
        # In `run-1` and `run-2` the dash is no minus sign, but in `w_-1` and `w_-2` it is.
        all_have_dash = all(number.startswith("-") for number in numbers)
        if all_have_dash and not self.texts[-1].endswith(("_", "=")):
            self.texts[-1] += "-"
            numbers = tuple(number.removeprefix("-") for number in numbers)
        self.columns.append(numbers)
        self.texts.append("")

    @property
    def glob(self) -> str:
        """The path with a * for each varying number."""
        return "*".join(self.texts)

    def name_captures(self, reserved: Collection[str]) -> list[str]:
        """Name each column after the word before it. Equal columns get the same name."""
        names: dict[Column, str] = {}
        for text, column in zip(self.texts, self.columns, strict=False):
            if column in names:
                continue
            word = _LAST_WORD.search(text)
            name = word[1] if word else "number"
            while name in names.values() or name in reserved:
                name += "_"
            names[column] = name
        return [names[column] for column in self.columns]

    def fill(self, replacements: Sequence[str], escape: Callable[[str], str] = str) -> str:
        """Write the path with a replacement for each column, and `escape` applied to its texts."""
        path = escape(self.texts[0])
        for replacement, text in zip(replacements, self.texts[1:], strict=True):
            path += replacement + escape(text)
        return path

    def template_from(self, leader: "NumberedPaths", captures: Sequence[str]) -> str | None:
        """Write the path with the captures of other paths, such as `run{run}/labels`.

        `captures` names the leader's columns. The result is None unless filling in the leader's
        numbers gives exactly these paths.
        """
        choices_by_column = [leader._columns_with(set(column)) for column in self.columns]
        for chosen in itertools.product(*choices_by_column):
            if leader._rows_of(chosen) == self.rows:
                return self.fill(as_placeholders(captures[position] for position in chosen))
        return None

    def _columns_with(self, numbers: set[str]) -> list[int]:
        """The positions of the columns that hold just these numbers."""
        return [position for position, column in enumerate(self.columns) if set(column) == numbers]

    def _rows_of(self, positions: Sequence[int]) -> set[tuple[str, ...]]:
        """The distinct rows, if only the columns at these positions are kept."""
        rows = set()
        for row in self.rows:
            rows.add(tuple(row[position] for position in positions))
        return rows
