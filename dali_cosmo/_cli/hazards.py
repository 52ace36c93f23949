"""Likely mistakes in how fields are stored: wasteful chunks and unlike grids."""

from collections.abc import Iterator

import numpy as np

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.overlap import overlapping, union
from dali_cosmo._formats.stored_array import StoredArray

_WASTEFUL_FROM = 4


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
    yield from _unlike_grids(catalog)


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


def _unlike_grids(catalog: Catalog) -> Iterator[str]:
    """A `region` allows unequal extents, and so hides a wrong `resolution`."""
    for axis in catalog.schema.region.keys() - {"t"}:
        extents = {
            size / catalog.schema.fields[field.name].resolution: (field.name, size)
            for field in catalog.fields.values()
            for form, number in zip(field.forms, field.arrays[0], strict=True)
            if axis in form.axes
            if (size := catalog.arrays[number].shape[form.axes.index(axis)]) > 1
        }
        if extents and max(extents) >= 1.5 * min(extents):
            (coarse, few), (fine, many) = extents[min(extents)], extents[max(extents)]
            yield (
                f"{fine} has {many} cells on {axis} and {coarse} has {few}, which their "
                "`resolution` does not explain. If they span the same box, the region takes "
                "different places from them."
            )
            return
