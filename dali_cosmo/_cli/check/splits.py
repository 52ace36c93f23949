"""Warns of what makes an evaluation misleading: leaks between splits, and cells it never sees."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.splits.subsets import number_by_first_occurrence
from dali_cosmo._catalog.splits.units import FIRST_SAMPLE_AXIS, TABLE_ROW
from dali_cosmo._spec.keys import SPLIT_UNITS
from dali_cosmo._storage.stores.local import LOCAL
from dali_cosmo._storage.stores.path import StorePath


class _Taken(NamedTuple):
    """The stored rows and frames that a split takes from a dataset, or from a join of several."""

    rows: Array
    frames: Array


RowsByDataset = dict[tuple[StorePath, str], _Taken]  # by the file's path and the dataset's name

_MIN_CONTINUOUS_VALUES = 4  # fewer distinct values are a setting that all splits are meant to have
_SUGGESTED_FRACTION = 0.2


def check_splits(catalogs: Sequence[Catalog]) -> Iterator[str]:
    """Warn of overlaps between any two splits, and of flaws in each split but `train`."""
    rows = {catalog.split: _rows_by_dataset(catalog) for catalog in catalogs}
    for first, second in itertools.combinations(catalogs, 2):
        yield from _check_overlap(first, second, rows)

    held_out = {catalog.split: catalog for catalog in catalogs}
    train = held_out.pop("train", None)
    for catalog in held_out.values():
        # Where rows are shared, labels are bound to repeat.
        if train and not _count_shared_rows(rows["train"], rows[catalog.split]):
            yield from _check_repeated_labels(train, catalog)
        yield from _check_tiles(catalog)


def _rows_by_dataset(catalog: Catalog) -> RowsByDataset:
    """The stored rows that a split takes from each file's main dataset."""
    datasets, dataset = catalog.main_dataset
    array_numbers = datasets.array_numbers[:, dataset]
    rows_by_dataset = {}
    for group, trajectories in enumerate(catalog.trajectories_by_group()):
        frames = catalog.timeline.stored_frame(group, np.arange(catalog.timeline.lengths[group]))
        taken = _Taken(catalog.trajectory_row[trajectories], frames)
        for segment in catalog.arrays[array_numbers[group]].segments():
            path = segment.path
            if path.os_path is not None:
                path = StorePath(LOCAL, os.path.realpath(path.os_path))
            rows_by_dataset[path, segment.name] = taken
    return rows_by_dataset


def _count_shared_rows(
    first: RowsByDataset, second: RowsByDataset
) -> dict[tuple[StorePath, str], int]:
    """For each dataset in which two splits have rows in common, the number of those."""
    counts = {}
    for dataset, taken in first.items():
        if dataset in second:
            count = len(np.intersect1d(taken.rows, second[dataset].rows))
            if count:
                counts[dataset] = count
    return counts


def _check_overlap(
    first: Catalog, second: Catalog, rows: dict[str, RowsByDataset]
) -> Iterator[str]:
    """Warn if two splits take some of the same cells from the same rows."""
    first_rows = rows[first.split]
    second_rows = rows[second.split]
    shared_counts = {}
    for dataset, count in _count_shared_rows(first_rows, second_rows).items():
        if np.isin(first_rows[dataset].frames, second_rows[dataset].frames).any():
            shared_counts[dataset] = count
    if not shared_counts or not _regions_overlap(first, second):
        return
    if first.schema.join:
        shared = "files"
    else:
        shared = f"{sum(shared_counts.values()):,} {_noun_for_rows(first)}"
    first_path, _ = next(iter(shared_counts))
    yield (
        f"{first.split} and {second.split} share {shared}, the first in {first_path}. Results on "
        "one then say little about the other."
    )


def _regions_overlap(first: Catalog, second: Catalog) -> bool:
    first_cells = _region_cells(first)
    second_cells = _region_cells(second)
    return all(np.isin(first_cells[axis], second_cells[axis]).any() for axis in first_cells)


def _region_cells(catalog: Catalog) -> dict[str, Array]:
    """The stored cells of the split's region, on each axis in space."""
    cells = {}
    for axis in catalog.geometry.space:
        cells[axis.name] = np.array(axis.region)
    for name, cell in catalog.geometry.fixed_cells.items():
        cells[name] = np.array(cell)
    return cells


def _noun_for_rows(catalog: Catalog) -> str:
    return "trajectories" if catalog.schema.is_timed else "samples"


def _check_repeated_labels(train: Catalog, held_out: Catalog) -> Iterator[str]:
    """Warn of continuous parameters that occur in both splits, as those of one simulation do."""
    plain_units = (*SPLIT_UNITS, TABLE_ROW, FIRST_SAMPLE_AXIS)
    if held_out.split_ranks and held_out.split_ranks.by not in plain_units:
        return  # the spec already keeps samples together by a label or capture of its choice
    schema = held_out.schema
    for name, label in schema.labels.items():
        if label.has_time or label.bin or label.classes:
            continue
        held_out_values = held_out.labels[name].values
        count = _count_repeated_parameters(train.labels[name].values, held_out_values)
        if count:
            split = held_out.split
            fraction = schema.fractions.get(split, _SUGGESTED_FRACTION)
            yield (
                f"{count:,} of the {len(held_out_values):,} {_noun_for_rows(held_out)} of {split} "
                f"have the same {name} as some in train. If they come from one simulation, the "
                "results will look better than they are. Keep such samples together with "
                f"`{split}: {{fraction: {fraction}, by: {name}}}`."
            )


def _count_repeated_parameters(train_values: Array, held_out_values: Array) -> int:
    """Count the held-out rows that equal a training row. A label that is not continuous gets 0."""
    if train_values.dtype.kind != "f" or train_values.shape[1:] != held_out_values.shape[1:]:
        return 0
    values = np.concatenate([train_values, held_out_values])
    # Equal rows get the number of the first of them.
    first_occurrences = number_by_first_occurrence(values)
    has_many_values = len(np.unique(first_occurrences)) >= _MIN_CONTINUOUS_VALUES
    has_fractions = (values != values.round()).any()
    if not (has_many_values and has_fractions):
        return 0
    train_count = len(train_values)
    return int(np.count_nonzero(first_occurrences[train_count:] < train_count))


def _check_tiles(catalog: Catalog) -> Iterator[str]:
    """Warn if evaluation's tiles leave out cells at the edges of the region."""
    if catalog.schema.tiles == "cover" or catalog.schema.split(catalog.split).epoch_size:
        return
    # These two count the cells of each group.
    all_cells = catalog.samples_per_group().astype(np.float64)
    tiled_cells = all_cells.copy()
    every_group = slice(None)
    for axis in catalog.geometry.space:
        _, extents = axis.region_start_and_length(every_group)
        all_cells *= extents
        tiled_cells *= extents - extents % axis.sample_length
    tiled_share = tiled_cells.sum() / all_cells.sum()
    if tiled_share < 1:
        yield (
            f"The tiles of {catalog.split} leave out {100 * (1 - tiled_share):.2g}% of the cells, "
            "since the crop does not divide the box. `tiles: cover` evaluates on all of them."
        )
