"""What would make an evaluation misleading: leaks between splits, and cells that it never sees."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.splits.subsets import numbered_as_they_come
from dali_cosmo._catalog.splits.units import TABLE_ROW
from dali_cosmo._spec.keys import UNITS
from dali_cosmo._spec.paths import scheme_of

_CONTINUOUS_FROM = 4  # distinct values; fewer are a setting that all splits are meant to have


def hazards(catalogs: Sequence[Catalog]) -> Iterator[str]:
    yield from _overlaps(catalogs)
    by_name = {catalog.split: catalog for catalog in catalogs}
    train = by_name.pop("train", None)
    for catalog in by_name.values():
        yield from _repeated_labels(train, catalog) if train else ()
        yield from _untiled_cells(catalog)


def _overlaps(catalogs: Sequence[Catalog]) -> Iterator[str]:
    rows = {catalog.split: _rows_by_dataset(catalog) for catalog in catalogs}
    cells = {catalog.split: _cells(catalog) for catalog in catalogs}
    what = "trajectories" if catalogs[0].schema.is_timed else "samples"
    for (one, own), (other, theirs) in itertools.combinations(rows.items(), 2):
        shared = {
            key: count
            for key in own
            if key in theirs and (count := len(np.intersect1d(own[key], theirs[key])))
        }
        if shared and all(np.isin(cells[one][a], cells[other][a]).any() for a in cells[one]):
            some = f"{sum(shared.values()):,} {what}"
            yield (
                f"{one} and {other} share {'files' if catalogs[0].schema.join else some}, the "
                "first in "
                f"{next(iter(shared))[0]}. Results on one then say little about the other."
            )


def _cells(catalog: Catalog) -> dict[str, Array]:
    """The region's cells on each axis."""
    geometry = catalog.geometry
    cells = {"t": catalog.timeline.cells, **{axis.name: axis.cells for axis in geometry.space}}
    return {name: np.array(own) for name, own in {**cells, **geometry.dropped}.items()}


def _rows_by_dataset(catalog: Catalog) -> dict[tuple[str, str], Array]:
    stored, dataset = catalog.main_dataset
    arrays = (catalog.arrays[number] for number in stored.arrays[:, dataset])
    rows = [catalog.row[own] for own in catalog.trajectories_by_group()]
    return {
        (each.path if scheme_of(each.path) else os.path.realpath(each.path), each.name): own
        for array, own in zip(arrays, rows, strict=True)
        for each in array.segments()
    }


def _repeated_labels(train: Catalog, other: Catalog) -> Iterator[str]:
    schema, (own, theirs) = other.schema, map(_rows_by_dataset, (train, other))
    shares_rows = any(np.isin(own[key], theirs[key]).any() for key in own.keys() & theirs.keys())
    if shares_rows or (other.carving and other.carving.by not in (*UNITS, TABLE_ROW)):
        return
    for name, label in schema.labels.items():
        seen, held_out = train.labels[name].values, other.labels[name].values
        if label.is_timed or seen.dtype.kind != "f" or seen.shape[1:] != held_out.shape[1:]:
            continue
        both = np.concatenate([seen, held_out])
        numbers = numbered_as_they_come(both)
        is_continuous = len(np.unique(numbers)) >= _CONTINUOUS_FROM and (both != both.round()).any()
        # Equal rows get the number of the first of them.
        count = np.count_nonzero(numbers[len(seen) :] < len(seen))
        if is_continuous and count and not (label.bin or label.classes):
            what = "trajectories" if schema.is_timed else "samples"
            yield (
                f"{count:,} of the {len(held_out):,} {what} of {other.split} have the same {name} "
                "as some in train. If they come from one simulation, the results will look better "
                f"than they are. Keep such samples together with `{other.split}: {{fraction: "
                f"{schema.fractions.get(other.split, 0.2)}, by: {name}}}`."
            )


def _untiled_cells(catalog: Catalog) -> Iterator[str]:
    if catalog.schema.tiles == "cover" or catalog.schema.split(catalog.split).epoch_size:
        return
    counts = catalog.samples_per_group()
    spans = [(axis.bounds(slice(None))[1], axis.crop) for axis in catalog.geometry.space]
    tiled = math.prod((extent - extent % crop for extent, crop in spans), start=1.0 * counts)
    share = tiled.sum() / math.prod((extent for extent, _ in spans), start=1.0 * counts).sum()
    if share < 1:
        yield (
            f"The tiles of {catalog.split} leave out {100 * (1 - share):.2g}% of the cells, since "
            "the crop does not divide the box. `tiles: cover` evaluates on all of them."
        )
