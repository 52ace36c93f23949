"""Labels from small datasets, attributes that vary, numbers in paths, and text tables."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dali_cosmo._cli.inspect import survey
from dali_cosmo._cli.inspect.guess.axes import (
    MOST_CHANNELS,
    MOST_LABEL_COLUMNS,
    Grid,
    declared_axes,
    is_coordinate,
)
from dali_cosmo._cli.inspect.guess.draft import Candidate, LeftOut, Proposal
from dali_cosmo._errors import DataError
from dali_cosmo._formats.declaration import UNKNOWN
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.formats import look_into
from dali_cosmo._formats.packing import Unpacking
from dali_cosmo._formats.tables.table import Selection
from dali_cosmo._spec.values import spatial


def from_dataset(candidate: Candidate, main: Candidate, grid: Grid) -> Proposal | None:
    family, stated = candidate.family, declared_axes(candidate.family)
    if family.traits.clues.is_empty_dimension or (is_coordinate(candidate) and stated not in "nt"):
        return None
    if family.traits.clues.origin and UNKNOWN not in stated:
        choices, comment = [stated], f"axes from {family.traits.clues.origin}"
    else:
        leading = "".join(axis for axis in grid.axes if axis in "nt")
        starts = dict.fromkeys([leading, *leading])
        choices = [start + "c" * (family.traits.rank - len(start)) for start in starts]
        comment = "guess: " + ("one row per sample" if leading else "a few values per sample")
        is_near = (
            main.name.startswith(candidate.name.rpartition("/")[0]) or "file" in candidate.place
        )
        is_few = math.prod(family.shape) <= MOST_CHANNELS and len(family.lengths) == 1
        if not leading and not (is_near and is_few and family.traits.rank <= 1):
            return None
    for axes in choices:
        if len(axes) != family.traits.rank or spatial(axes) or axes.count("c") > 1:
            continue
        if grid.agrees(family, axes) and (
            "c" not in axes or family.shape[-1] <= MOST_LABEL_COLUMNS
        ):
            keys: dict[str, Any] = dict(candidate.place)
            is_default = "t" not in grid.axes and ("n" in axes or "n" not in grid.axes)
            keys |= {} if is_default and "file" not in keys else {"axes": axes}
            keys |= {"frames": 0} if "t" in axes else {}
            return Proposal("labels", candidate.name, keys, comment, candidate.shown)
    return None


def from_attributes(main: Candidate, kind: survey.Kind, left_out: LeftOut) -> Iterator[Proposal]:
    """Those that differ between files, or between the numbered groups that hold the samples."""
    if kind.is_bare or main.family.traits.clues.has_components:  # The Well lists its parameters
        return
    steps = main.place["dataset"].split("/")

    def on_the_way(path: str, file: Format) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for depth in range(1, len(steps) + 1):
            holder = "/".join(path.split("/")[:depth])
            found |= survey.numeric_attributes(file, holder, "/".join(steps[:depth]))
        return found

    examples = [look_into(f, functools.partial(on_the_way, p)) for f, p in main.family.examples]
    for path in dict.fromkeys([*kind.varying_attributes(), *survey.varying(examples)]):
        if "seed" in path.lower():
            left_out.add(path, "an attribute that names a random seed", is_weighty=False)
        else:
            yield Proposal("labels", path, {"attribute": path}, "guess: it varies", path)


def from_captures(captures: Sequence[str]) -> Iterator[Proposal]:
    for name in dict.fromkeys(captures):
        yield Proposal("labels", name, {"capture": name}, "guess: a number in the path", name)


def from_tables(
    paths: Sequence[str], file: str, samples: int | None, left_out: LeftOut
) -> Iterator[Proposal]:
    """A table is used if it alone fits the only file, by its name and by its number of rows."""
    # params_LH.txt may describe Maps_LH.npy, but params_CV.txt does not.
    named = [path for path in paths if samples and set(_words(path)[1:]) <= set(_words(file))]
    rows = {path: _rows_of(path) for path in named}
    fitting = [path for path in named if samples and rows[path] > 1 and not samples % rows[path]]
    for path in paths:
        if samples and fitting == [path]:
            repeat = samples // rows[path]
            keys = {"file": path, **({"repeat": repeat} if repeat > 1 else {})}
            comment = f"guess: {rows[path]:,} rows for {samples:,} samples"
            yield Proposal("labels", "params", keys, comment, path)
        else:
            left_out.add(path, "text; a label can take a table from its `file`", is_weighty=False)


def _words(path: str) -> list[str]:
    return Path(path).stem.split("_")


def _rows_of(path: str) -> int:
    try:
        table = look_into(path, lambda file: file.table("", Selection(as_words=True), Unpacking()))
    except DataError:
        return 0
    return len(table.parts[0])
