"""Labels from small datasets, attributes that vary, numbers in paths, and text tables."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py

from dali_cosmo._cli import contents
from dali_cosmo._cli.guess.axes import (
    MOST_CHANNELS,
    MOST_LABEL_COLUMNS,
    Grid,
    declared_axes,
    is_coordinate,
)
from dali_cosmo._cli.guess.draft import LeftOut, Part, Source
from dali_cosmo._errors import DataError
from dali_cosmo._formats import text_table
from dali_cosmo._formats.dimensions import UNKNOWN
from dali_cosmo._formats.files import naming_the_file, with_file
from dali_cosmo._formats.tables import Selection
from dali_cosmo._spec.values import spatial


def from_dataset(source: Source, main: Source, grid: Grid) -> Part | None:
    entry, stated = source.entry, declared_axes(source.entry)
    if entry.form.declared.is_empty_dimension or (is_coordinate(source) and stated not in "nt"):
        return None
    if entry.form.declared.source and UNKNOWN not in stated:
        choices, comment = [stated], f"axes from {entry.form.declared.source}"
    else:
        leading = "".join(axis for axis in grid.axes if axis in "nt")
        starts = dict.fromkeys([leading, *leading])
        choices = [start + "c" * (entry.form.rank - len(start)) for start in starts]
        comment = "guess: " + ("one row per sample" if leading else "a few values per sample")
        is_near = main.name.startswith(source.name.rpartition("/")[0]) or "file" in source.place
        is_few = math.prod(entry.shape) <= MOST_CHANNELS and len(entry.lengths) == 1
        if not leading and not (is_near and is_few and entry.form.rank <= 1):
            return None
    for axes in choices:
        if len(axes) != entry.form.rank or spatial(axes) or axes.count("c") > 1:
            continue
        if grid.agrees(entry, axes) and ("c" not in axes or entry.shape[-1] <= MOST_LABEL_COLUMNS):
            keys: dict[str, Any] = dict(source.place)
            is_default = "t" not in grid.axes and ("n" in axes or "n" not in grid.axes)
            keys |= {} if is_default and "file" not in keys else {"axes": axes}
            keys |= {"frames": 0} if "t" in axes else {}
            return Part("labels", source.name, keys, comment, source.shown)
    return None


def from_attributes(main: Source, kind: contents.Kind, left_out: LeftOut) -> Iterator[Part]:
    """Those that differ between files, or between the numbered groups that hold the samples."""
    if kind.is_npy or main.entry.form.declared.has_components:  # The Well lists its parameters
        return
    steps = main.place["dataset"].split("/")

    def on_the_way(path: str, file: h5py.File) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for depth in range(1, len(steps) + 1):
            holder = file["/".join(path.split("/")[:depth])]
            found |= contents.numeric_attributes(holder, "/".join(steps[:depth]))
        return found

    examples = [with_file(f, functools.partial(on_the_way, p)) for f, p in main.entry.examples]
    for path in dict.fromkeys([*kind.varying_attributes(), *contents.varying(examples)]):
        if "seed" in path.lower():
            left_out.add(path, "an attribute that names a random seed", is_weighty=False)
        else:
            yield Part("labels", path, {"attribute": path}, "guess: it varies", path)


def from_captures(captures: Sequence[str]) -> Iterator[Part]:
    for name in dict.fromkeys(captures):
        yield Part("labels", name, {"capture": name}, "guess: a number in the path", name)


def from_tables(
    paths: Sequence[str], file: str, samples: int | None, left_out: LeftOut
) -> Iterator[Part]:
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
            yield Part("labels", "params", keys, comment, path)
        else:
            left_out.add(path, "text; a label can take a table from its `file`", is_weighty=False)


def _words(path: str) -> list[str]:
    return Path(path).stem.split("_")


def _rows_of(path: str) -> int:
    try:
        table = naming_the_file(path, lambda: text_table.read(path, Selection(as_words=True)))
    except DataError:
        return 0
    return len(table.parts[0])
