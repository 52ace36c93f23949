"""Likely mistakes that show in a catalogue, before any sample is read."""

import itertools
import os
from collections.abc import Iterator, Sequence

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.overlap import overlapping, union
from dali_cosmo._formats import packing
from dali_cosmo._formats.files import with_file
from dali_cosmo._formats.stored_array import WHOLE_FILE, StoredArray

_WASTEFUL_FROM = 4


def overlaps(catalogs: Sequence[Catalog]) -> Iterator[str]:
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
            yield (
                f"{one} and {other} share {sum(shared.values()):,} {what}, the first in "
                f"{next(iter(shared))[0]}. Results on one then say little about the other."
            )


def _cells(catalog: Catalog) -> dict[str, Array]:
    """Those of the region, on each axis."""
    geometry = catalog.geometry
    cells = {"t": catalog.timeline.cells, **{axis.name: axis.cells for axis in geometry.axes}}
    return {name: np.array(own) for name, own in {**cells, **geometry.dropped}.items()}


def _rows_by_dataset(catalog: Catalog) -> dict[tuple[str, str], Array]:
    field, dataset = catalog.main_dataset
    arrays = (catalog.arrays[number] for number in field.arrays[:, dataset])
    rows = np.split(catalog.row, catalog.trajectories_per_group().cumsum()[:-1])
    return {(os.path.realpath(a.path), a.name): own for a, own in zip(arrays, rows, strict=True)}


def in_storage(catalog: Catalog) -> Iterator[str]:
    for together in overlapping(list(catalog.fields.values()), catalog):
        field, name = union(together)[0], " and ".join(each.name for each in together)
        used = sorted({run.dataset for run in field.runs})
        distinct = {
            (dataset, array.chunks, array.filters, array.route): array
            for numbers in field.arrays[::-1]
            for dataset in used
            for array in [catalog.arrays[numbers[dataset]]]
        }
        for (dataset, *_), array in distinct.items():
            where = f"{name}: {array.name} in {array.path}"
            if (waste := _read_over_needed(catalog, field, dataset, array)) >= _WASTEFUL_FROM:
                yield (
                    f"{where} has chunks of {array.chunks}, so about {waste:.0f} times the bytes "
                    "needed are read. Use cache='ram', or rechunk it with h5repack."
                )
            is_unpacked = catalog.schema.fields[together[0].name].unpack
            if not is_unpacked and (attributes := _packing_attributes(array)):
                yield (
                    f"{where} has {attributes}, so packed and missing values arrive as they are "
                    "stored. Add `unpack: true`, which applies each file's own."
                )


def _read_over_needed(catalog: Catalog, field: Field, dataset: int, array: StoredArray) -> float:
    if not array.chunks:
        return 1
    channels = [channel for run in field.runs if run.dataset == dataset for channel in run.channels]
    form, time = field.forms[dataset], catalog.timeline.cells
    # A row per possible corner.
    windows = {"n": np.zeros((1, 1), int)}
    firsts = np.arange(min(catalog.timeline.windows.max(), 256))
    windows["t"] = time.start + np.add.outer(firsts, field.frames) * time.step
    windows |= {name: np.array([[at]]) for name, at in field.geometry.dropped.items()}
    for axis in field.geometry.axes:
        crop = min(axis.crop, len(axis.cells))
        corners = np.arange(0, len(axis.cells) - crop + 1, axis.resolution)[:256]
        windows[axis.name] = np.array(axis.cells)[corners[:, None] + np.arange(crop)]
    # An unfiltered chunk is read only from the first cell needed to the last.
    ratio, is_read_whole = 1.0, bool(array.filters)
    on_c_axes = np.divmod(channels, form.row_length)[-form.axes.count("c") :]
    channel_windows = (np.unique(each)[None] for each in on_c_axes)
    windows |= dict.fromkeys(form.broadcast, windows["n"])
    for name, chunk in zip(form.axes, array.chunks, strict=True):
        cells = next(channel_windows) if name == "c" else windows[name]
        if is_read_whole:
            touched = 1 + np.count_nonzero(np.diff(cells // chunk)) / len(cells)
            ratio *= touched * chunk / cells.shape[1]
        is_read_whole |= min(chunk, cells.shape[1]) > 1
    return ratio


def _packing_attributes(array: StoredArray) -> str:
    def look(file: h5py.File) -> str:
        attributes = file[array.name].attrs
        return ", ".join(
            f"{key} = {attributes[key]}" for key in packing.ATTRIBUTES if key in attributes
        )

    return "" if array.name == WHOLE_FILE else with_file(array.path, look)
