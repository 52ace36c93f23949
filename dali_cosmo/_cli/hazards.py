"""Likely mistakes that show in a catalogue, before any sample is read."""

import itertools
import os
from collections.abc import Iterator, Sequence

import h5py
import numpy as np

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import FieldForm
from dali_cosmo._hdf5.files import with_file
from dali_cosmo._hdf5.storage import Storage
from dali_cosmo._native.memory import Array

_WASTEFUL_FROM = 4
_PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value")


def overlaps(catalogs: Sequence[Catalog]) -> Iterator[str]:
    rows = {catalog.split: _rows_by_dataset(catalog) for catalog in catalogs}
    for (one, own), (other, theirs) in itertools.combinations(rows.items(), 2):
        shared = {
            key: count
            for key in own
            if key in theirs and (count := len(np.intersect1d(own[key], theirs[key])))
        }
        if shared:
            yield (
                f"{one} and {other} share {sum(shared.values()):,} samples, the first in "
                f"{next(iter(shared))[0]}. Results on one then say little about the other."
            )


def _rows_by_dataset(catalog: Catalog) -> dict[tuple[str, str], Array]:
    cuts = catalog.members.searchsorted(catalog.group_starts)
    found = {}
    for number, group in enumerate(catalog.groups):
        storage = next(iter(group.fields.values()))[0]
        members = catalog.members[cuts[number] : cuts[number + 1]]
        found[os.path.realpath(storage.path), storage.name] = members - catalog.group_starts[number]
    return found


def in_storage(catalog: Catalog) -> Iterator[str]:
    for name, form in catalog.fields.items():
        used = sorted({run.dataset for run in form.runs})
        distinct = {
            (dataset, storage.chunks, storage.filters, storage.route): storage
            for group in reversed(catalog.groups)
            for dataset in used
            for storage in [group.fields[name][dataset]]
        }
        for (dataset, *_), storage in distinct.items():
            where = f"{name}: {storage.name} in {storage.path}"
            if (waste := _read_over_needed(catalog, form, dataset, storage)) >= _WASTEFUL_FROM:
                yield (
                    f"{where} has chunks of {storage.chunks}, so about {waste:.0f} times the bytes "
                    "needed are read. Use cache='ram', or rechunk it with h5repack."
                )
            if packing := _packing_attributes(storage):
                yield (
                    f"{where} has {packing}, which the loader does not apply. Add `scale` or "
                    "`standardize` steps for packed values; fill values arrive as numbers."
                )


def _read_over_needed(catalog: Catalog, form: FieldForm, dataset: int, storage: Storage) -> float:
    if not storage.chunks:
        return 1
    channels = [channel for run in form.runs if run.dataset == dataset for channel in run.channels]
    windows = {"n": np.zeros((1, 1), int), "c": np.array([channels])}  # a row per possible corner
    windows |= {name: np.array([[at]]) for name, at in catalog.geometry.dropped.items()}
    for axis in catalog.geometry.axes:
        corners = np.arange(min(len(axis.cells) - axis.crop + 1, 256))
        windows[axis.name] = np.array(axis.cells)[corners[:, None] + np.arange(axis.crop)]
    # An unfiltered chunk is read only from the first cell needed to the last.
    ratio, is_read_whole = 1.0, bool(storage.filters)
    for name, chunk in zip(form.stored_axes, storage.chunks, strict=True):
        cells = windows[name]
        if is_read_whole:
            touched = 1 + np.count_nonzero(np.diff(cells // chunk)) / len(cells)
            ratio *= touched * chunk / cells.shape[1]
        is_read_whole |= min(chunk, cells.shape[1]) > 1
    return ratio


def _packing_attributes(storage: Storage) -> str:
    def look(file: h5py.File) -> str:
        attributes = file[storage.name].attrs
        return ", ".join(f"{key} = {attributes[key]}" for key in _PACKING if key in attributes)

    return with_file(storage.path, look)
