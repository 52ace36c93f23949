"""Proposes labels: small datasets, attributes that vary, numbers in paths, and text tables."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dali_cosmo._cli.inspect.attributes import (
    attributes_varying_by_dataset,
    attributes_varying_by_file,
)
from dali_cosmo._cli.inspect.families import DatasetFamily, FileKind
from dali_cosmo._cli.inspect.guess.axes import (
    MAX_CHANNELS,
    MAX_LABEL_COLUMNS,
    Grid,
    declared_axes,
    is_coordinate,
)
from dali_cosmo._cli.inspect.guess.draft import Candidate, LeftOut, Proposal
from dali_cosmo._errors import DataError
from dali_cosmo._formats.declaration import UNKNOWN
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.registry import use_file
from dali_cosmo._formats.tables.table import ColumnSelection
from dali_cosmo._spec.values import keep_spatial_axes
from dali_cosmo._storage.stores.path import StorePath


def label_from_dataset(candidate: Candidate, main: Candidate, grid: Grid) -> Proposal | None:
    """Propose a dataset as a label, if it has a few values for each sample or frame."""
    family = candidate.family
    clues = family.traits.clues
    declared = declared_axes(family)
    if clues.is_empty_dimension:
        return None
    if is_coordinate(candidate) and declared not in ("", "n", "t", "nt"):
        return None

    if clues.origin and UNKNOWN not in declared:
        possible_axes = [declared]
        comment = f"axes from {clues.origin}"
    elif grid.leading_axes:
        # It begins with both of n and t, or else with either.
        prefixes = [grid.leading_axes, *grid.leading_axes]
        possible_axes = [prefix.ljust(family.traits.rank, "c") for prefix in prefixes]
        comment = "guess: one row per sample"
    elif _holds_parameters(candidate, main):
        possible_axes = ["c" * family.traits.rank]
        comment = "guess: a few values per sample"
    else:
        return None

    for axes in possible_axes:
        if _can_be_label(family, axes, grid):
            keys = _make_dataset_keys(candidate, axes, grid)
            return Proposal("labels", candidate.name, keys, comment, candidate.description)
    return None


def _holds_parameters(candidate: Candidate, main: Candidate) -> bool:
    """Whether it is a number or a short list, beside or above a main dataset that is one sample."""
    family = candidate.family
    parent_group = candidate.name.rpartition("/")[0]
    is_near = main.name.startswith(parent_group) or "file" in candidate.source_keys
    is_short = family.traits.rank <= 1 and math.prod(family.shape) <= MAX_CHANNELS
    return is_near and is_short and len(family.lengths) == 1


def _can_be_label(family: DatasetFamily, axes: str, grid: Grid) -> bool:
    if len(axes) != family.traits.rank or keep_spatial_axes(axes) or axes.count("c") > 1:
        return False
    if "c" in axes and family.shape[-1] > MAX_LABEL_COLUMNS:
        return False
    return grid.has_same_samples(family, axes)


def _make_dataset_keys(candidate: Candidate, axes: str, grid: Grid) -> dict[str, Any]:
    """The label's keys in the spec, with `axes` only where the default would not do."""
    keys: dict[str, Any] = dict(candidate.source_keys)
    lacks_the_sample_axis = "n" in grid.axes and "n" not in axes
    if "t" in grid.axes or lacks_the_sample_axis or "file" in keys:
        keys["axes"] = axes
    if "t" in axes:
        keys["frames"] = 0
    return keys


def labels_from_attributes(main: Candidate, kind: FileKind, left_out: LeftOut) -> list[Proposal]:
    """Propose the attributes that differ between the files or HDF5 groups that hold the samples."""
    # Only The Well's files declare components, and those list their parameters as datasets too.
    if main.family.traits.clues.has_components:
        return []
    by_dataset = []
    if not kind.is_single_array:
        by_dataset = attributes_varying_by_dataset(main.family, main.source_keys["dataset"])
    by_file = attributes_varying_by_file(kind)
    labels = []
    for path in dict.fromkeys(by_file + by_dataset):
        if "seed" in path.lower():
            left_out.add(path, "an attribute that names a random seed", warn=False)
        else:
            labels.append(Proposal("labels", path, {"attribute": path}, "guess: it varies", path))
    return labels


def labels_from_captures(captures: Sequence[str]) -> list[Proposal]:
    """Propose each number in the main dataset's path."""
    return [
        Proposal("labels", name, {"capture": name}, "guess: a number in the path", name)
        for name in dict.fromkeys(captures)
    ]


def labels_from_tables(
    table_paths: Sequence[StorePath],
    sample_files: Sequence[StorePath],
    grid: Grid,
    left_out: LeftOut,
) -> list[Proposal]:
    """Propose a text table if it alone fits the samples, by its name and by its number of rows."""
    row_counts = _find_fitting_tables(table_paths, sample_files, grid)
    labels = []
    for path in table_paths:
        if list(row_counts) != [path]:
            left_out.add(str(path), "text; a label can take a table from its `file`", warn=False)
            continue
        row_count = row_counts[path]
        sample_count = grid.size("n")
        keys: dict[str, Any] = {"file": str(path)}
        if sample_count > row_count:
            keys["repeat"] = sample_count // row_count
        comment = f"guess: {row_count:,} rows for {sample_count:,} samples"
        labels.append(Proposal("labels", "params", keys, comment, str(path)))
    return labels


def _find_fitting_tables(
    table_paths: Sequence[StorePath], sample_files: Sequence[StorePath], grid: Grid
) -> dict[StorePath, int]:
    """Count the rows of each table that fits. None does unless one dataset has all the samples."""
    if "n" not in grid.axes or len(sample_files) > 1 or len(grid.family.paths) > 1:
        return {}
    data_words = set(Path(sample_files[0].name).stem.split("_"))
    row_counts = {}
    for path in table_paths:
        # params_LH.txt may describe Maps_LH.npy, but params_CV.txt does not.
        _, *qualifiers = Path(path.name).stem.split("_")
        if not data_words.issuperset(qualifiers):
            continue
        row_count = _count_rows(path)
        if row_count > 1 and grid.size("n") % row_count == 0:
            row_counts[path] = row_count
    return row_counts


def _count_rows(path: StorePath) -> int:
    """The number of rows in a text file, or 0 if it is no table."""
    try:
        table = use_file(
            path, lambda file: file.table("", ColumnSelection(as_words=True), UnpackOptions())
        )
    except DataError:
        return 0
    return len(table.parts[0])
