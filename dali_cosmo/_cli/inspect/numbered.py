"""Paths that differ only in their numbers, such as `w_-1.5/map` and `w_1e-3/map`."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence

NUMBER = re.compile(r"(-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")


def without_numbers(path: str) -> tuple[str, ...]:
    return tuple(NUMBER.split(path)[::2])


class Numbered:
    """The paths as fixed `texts`, and between each two a column of the numbers that vary."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.texts = [""]
        self.columns: list[tuple[str, ...]] = []
        for column in zip(*map(NUMBER.split, paths), strict=True):
            if len(set(column)) == 1:
                self.texts[-1] += column[0]
                continue
            # In run-1 and run-2 the dash is no minus.
            if all(each[0] == "-" for each in column) and not self.texts[-1].endswith(("_", "=")):
                self.texts[-1], column = self.texts[-1] + "-", tuple(each[1:] for each in column)
            self.columns.append(column)
            self.texts.append("")
        self.rows = frozenset(zip(*self.columns, strict=True)) if self.columns else frozenset([()])

    def __str__(self) -> str:
        return "*".join(self.texts)

    def captures(self, taken: Iterable[str] = ()) -> list[str]:
        """A name for each column, from the word before it. Equal columns get the same name."""
        names: dict[tuple[str, ...], str] = {}
        for text, column in zip(self.texts, self.columns, strict=False):
            word = re.search(r"([A-Za-z]+)[^A-Za-z/]*$", text)
            name = word[1] if word else "number"
            while name in (*names.values(), *taken):
                name += "_"
            names.setdefault(column, name)
        return [names[column] for column in self.columns]

    def joined(self, holes: Sequence[str], quote: Callable[[str], str] = str) -> str:
        """The path, with these texts in place of the numbers."""
        pairs = zip(self.texts, [*holes, ""], strict=True)
        return "".join(quote(text) + hole for text, hole in pairs)

    def template(self, leader: "Numbered", captures: Sequence[str]) -> str | None:
        """The path with the leader's `{captures}`, if those give every one of these paths."""
        alike = (
            [at for at, theirs in enumerate(leader.columns) if set(theirs) == set(own)]
            for own in self.columns
        )
        for places in itertools.product(*alike):
            if {tuple(row[at] for at in places) for row in leader.rows} == self.rows:
                return self.joined([f"{{{captures[at]}}}" for at in places])
        return None
