"""Likely mistakes in how fields are stored: wasteful chunks, unlike grids and mixed-up axes."""

from collections.abc import Iterator

import numpy as np

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.overlap import overlapping
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.routes import route_of
from dali_cosmo._spec.values import SPACE

_WASTEFUL_FROM = 4


def in_storage(catalog: Catalog) -> Iterator[str]:
    wasteful: dict[str, float] = {}
    for together in overlapping(list(catalog.fields.values()), catalog):
        field, name = together[0], " and ".join(each.name for each in together)
        used = field.cutout.datasets
        distinct = {
            (dataset, array.chunks, array.filters, route_of(array)): array
            for numbers in field.cutout.stored.arrays[::-1]
            for dataset in used
            for array in catalog.arrays[numbers[dataset]].segments()[::-1]
        }
        for (dataset, *_), array in distinct.items():
            if (waste := _read_over_needed(catalog, field, dataset, array)) >= _WASTEFUL_FROM:
                wasteful[f"{name}: {array.name} in {array.path} has chunks of {array.chunks}"] = (
                    waste
                )
    if wasteful:
        worst = max(wasteful, key=wasteful.__getitem__)
        yield (
            f"{worst}, so about {wasteful[worst]:.0f} times the bytes needed are read."
            + " Other datasets have wasteful chunks too." * (len(wasteful) > 1)
            + " If loading is slow, give the loader cache='ram', or store smaller chunks."
        )
    yield from _unlike_grids(catalog)
    yield from _mixed_up_axes(catalog)


def _read_over_needed(catalog: Catalog, field: Field, dataset: int, array: StoredArray) -> float:
    if not array.chunks:
        return 1
    channels = [
        channel for run in field.cutout.runs if run.dataset == dataset for channel in run.channels
    ]
    form = field.cutout.stored.forms[dataset]
    # A row per possible corner.
    cells_on = {"n": np.zeros((1, 1), int)}
    cells_on |= {name: np.array([[at]]) for name, at in field.cutout.dropped.items()}
    for name, axis in field.cutout.axes.items():
        taken = np.array(axis.taken[: len(axis.cells)]) - axis.taken[0] * bool(axis.pad)
        corners = np.arange(0, len(axis.cells) - taken[-1], axis.resolution)[:256]
        cells_on[name] = axis.cells.start + (corners[:, None] + taken) * axis.cells.step
    # An unfiltered chunk is read only from the first cell needed to the last.
    ratio, is_read_whole = 1.0, bool(array.filters)
    on_c_axes = np.divmod(channels, form.row_length)[-form.axes.count("c") :]
    channel_cells = (np.unique(each)[None] for each in on_c_axes)
    cells_on |= dict.fromkeys(form.broadcast, cells_on["n"])
    axes = form.axes if len(form.axes) == len(array.shape) else form.axes.replace("t", "")
    for name, chunk in zip(axes, array.chunks, strict=True):
        cells = next(channel_cells) if name == "c" else cells_on[name]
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
            for form, number in zip(
                field.cutout.stored.forms, field.cutout.stored.arrays[0], strict=True
            )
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


def _mixed_up_axes(catalog: Catalog) -> Iterator[str]:
    """A letter that a file gives to one dimension, and the spec to another."""
    for field in catalog.fields.values():
        given = catalog.schema.fields[field.name].dataset_axes
        for axes, number in zip(given, field.cutout.stored.arrays[0], strict=True):
            array = catalog.arrays[number].segments()[0]
            dimensions = array.declared.dimensions if array.declared else ()
            letters = "".join(each.letter for each in dimensions)
            # A forecast's start is `time` but n, and its lead time is t.
            moved = (own for own, a in zip(letters, axes, strict=False) if a not in (own, "n"))
            sure = [own for own in "t" + SPACE if own in axes and letters.count(own) == 1]
            if own := next((own for own in moved if own in sure), None):
                names = [each.name for each in dimensions]
                yield (
                    f"{field.name}: {array.name} has the dimensions ({', '.join(names)}), so "
                    f"`axes: {axes}` makes {names[axes.index(own)]} the axis {own}, and not "
                    f"{names[letters.index(own)]}. Write the letters in the stored order."
                )
                return
