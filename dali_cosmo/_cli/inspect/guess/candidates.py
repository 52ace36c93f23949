"""Chooses the main dataset, and finds the others that each of its samples can use."""

import collections
import os
import re
from collections.abc import Iterator, Sequence

from dali_cosmo._cli.inspect.guess.axes import MOST_CHANNELS, declared_axes, is_coordinate
from dali_cosmo._cli.inspect.guess.draft import Candidate, LeftOut
from dali_cosmo._cli.inspect.numbered import without_numbers
from dali_cosmo._cli.inspect.survey import Family, Kind
from dali_cosmo._spec.keys import UNITS
from dali_cosmo._spec.paths import PLACEHOLDER
from dali_cosmo._spec.values import spatial

_PARTICLES = re.compile(r"(^|/)(PartType[0-9*]|particles)/")  # Gadget's and openPMD's groups
_LARGE = 1000  # values


def why_unusable(family: Family) -> str | None:
    if family.traits.read_path == "none":
        return family.traits.reason
    if family.traits.clues.is_empty_dimension:
        return "a netCDF dimension with no values"
    if family.traits.rank > len("ntxyzcc"):
        return "more axes than a field can have"
    if not family.size:
        return "empty"
    if _PARTICLES.search(family.name):
        return "particles, not a grid"
    return "braces in the name would be a capture" if PLACEHOLDER.search(family.name) else None


def is_large(family: Family) -> bool:
    return family.size >= _LARGE * sum(map(len, family.files_of.values()))


def main_of(kind: Kind) -> tuple[tuple[bool, bool, int], Family] | None:
    """The dataset whose shape holds the most values, and how good a choice it is.

    Datasets on cells' faces, with one more cell on an axis, count for those on the centres.
    """
    families = [
        family
        for family in kind.families
        if family.traits.rank and not why_unusable(family)
        if not is_coordinate(Candidate(family, {"dataset": family.name}, family.name, family.name))
    ]
    totals: collections.Counter[tuple[tuple[int, ...], object]] = collections.Counter()
    for family in families:
        totals[family.shape, family.numbered.rows] += family.size

    def merit(family: Family) -> tuple[bool, bool, int]:
        values = sum(
            size
            for (shape, rows), size in totals.items()
            if rows == family.numbered.rows
            and (shape == family.shape or on_faces(shape, family.shape))
        )
        return bool(spatial(declared_axes(family))), family.traits.rank > 1, values

    return max(((merit(e), e) for e in families), key=lambda each: each[0], default=None)


def on_faces(shape: Sequence[int], centres: Sequence[int]) -> bool:
    more = [own - theirs for own, theirs in zip(shape, centres, strict=False)]
    has_cells = all(size > 4 for size, extra in zip(centres, more, strict=False) if extra)
    return len(shape) == len(centres) and set(more) <= {0, 1} and any(more) and has_cells


class Matching:
    """The numbers in the main dataset's path, as captures that fill the paths of the others."""

    def __init__(self, main: Family, taken: Sequence[str]) -> None:
        self._own = main.numbered
        self.captures = self._own.captures(taken=[*UNITS, "dir", *taken])

    def regex(self, kind: Kind, main: Family) -> str:
        """It lists the numbers if a dataset of another shape would match too."""
        columns = self._own.columns
        broad = self._with(["[0-9]+" if "".join(c).isdigit() else "[0-9.eE+-]+" for c in columns])
        others = (path for family in kind.families if family is not main for path in family.paths)
        if not any(map(re.compile(broad).fullmatch, others)):
            return broad
        return self._with(["|".join(map(re.escape, dict.fromkeys(c))) for c in columns])

    def candidates(
        self, kind: Kind, file: str | None, shown: str, left: LeftOut
    ) -> Iterator[Candidate]:
        """`file` is the template for a kind of files that pair with the main ones."""
        in_series = {without_numbers(e.paths[0]) for e in kind.families if e.numbered.columns}
        for whole in kind.families:
            if reason := why_unusable(whole):
                left.add(whole.name, reason, is_large(whole))
                continue
            if self.captures and not whole.paths[1:] and without_numbers(whole.name) in in_series:
                left.add(whole.name, "of another shape than those named like it")
                continue
            apart = [whole] if self._template(whole) else whole.by_own_name()
            if len(apart) > MOST_CHANNELS or not all(map(self._template, apart)):
                left.add(whole.name, "numbered in another way than the samples", is_large(whole))
                continue
            for family in apart:
                path = self._template(family) or ""
                place = {"file": file} if file else {}
                if kind.is_bare:
                    yield Candidate(family, place, os.path.splitext(shown)[0], shown)
                else:
                    where = f"{family.name} in {shown}" if file else family.name
                    yield Candidate(family, {**place, "dataset": path}, path, where)

    def _template(self, family: Family) -> str | None:
        return family.numbered.template(self._own, self.captures)

    def _with(self, patterns: Sequence[str]) -> str:
        holes = [
            f"(?P={name})" if name in self.captures[:place] else f"(?P<{name}>{pattern})"
            for place, (name, pattern) in enumerate(zip(self.captures, patterns, strict=True))
        ]
        return self._own.joined(holes, re.escape)
