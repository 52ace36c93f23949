"""Warns of chunks so large that reading a sample takes many times the bytes that it needs."""

from collections.abc import Iterator

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.cutout import Cutout
from dali_cosmo._catalog.fields.geometry import Axis
from dali_cosmo._catalog.fields.overlap import share_cutouts
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.routes import route_of

_MIN_WASTEFUL_RATIO = 4
_MAX_CORNERS_TRIED = 256  # on each axis


def check_chunk_waste(catalog: Catalog) -> Iterator[str]:
    """Warn of the dataset with the most wasteful chunks, if any are wasteful."""
    ratios: dict[str, float] = {}  # by a description of the dataset
    for fields in share_cutouts(list(catalog.fields.values()), catalog):
        # These fields are read together, as one cutout.
        cutout = fields[0].cutout
        field_names = " and ".join(field.name for field in fields)
        for dataset, array in _distinct_arrays(catalog, cutout):
            ratio = _estimate_read_amplification(cutout, dataset, array)
            if ratio >= _MIN_WASTEFUL_RATIO:
                chunking = f"{array.name} in {array.path} has chunks of {array.chunks}"
                ratios[f"{field_names}: {chunking}"] = ratio
    if not ratios:
        return
    worst = max(ratios, key=lambda description: ratios[description])
    warning = f"{worst}, so about {ratios[worst]:.0f} times the bytes needed are read."
    if len(ratios) > 1:
        warning += " Other datasets have wasteful chunks too."
    yield f"{warning} If loading is slow, give the loader cache='ram', or store smaller chunks."


def _distinct_arrays(catalog: Catalog, cutout: Cutout) -> list[tuple[int, StoredArray]]:
    """For each way in which a dataset of the cutout is stored: its number, and the first array."""
    datasets = cutout.dataset_numbers
    arrays = {}
    # Going backwards, the first file's array is the one that stays.
    for array_numbers in cutout.field_datasets.array_numbers[::-1]:
        for dataset in datasets:
            for array in reversed(catalog.arrays[array_numbers[dataset]].segments()):
                storage = (dataset, array.chunks, array.filters, route_of(array))
                arrays[storage] = (dataset, array)
    return list(arrays.values())


def _estimate_read_amplification(cutout: Cutout, dataset: int, array: StoredArray) -> float:
    """The bytes read for a sample over the bytes that it needs, averaged over the crops."""
    if not array.chunks:
        return 1
    axes = cutout.field_datasets.layouts[dataset].axes
    if len(axes) != len(array.shape):  # a snapshot, which gets its t from a `join`
        axes = axes.replace("t", "")
    needed_by_axis = _needed_cells(cutout, dataset, axes)

    # A filtered chunk is read whole. An unfiltered one is read from the first cell needed to the
    # last, which takes in all of every axis after the first on which it gives several cells.
    is_read_whole = bool(array.filters)
    ratio = 1.0
    for needed, chunk_length in zip(needed_by_axis, array.chunks, strict=True):
        corner_count, needed_count = needed.shape
        if is_read_whole:
            boundaries_crossed = np.count_nonzero(np.diff(needed // chunk_length))
            mean_chunk_count = 1 + boundaries_crossed / corner_count
            ratio *= mean_chunk_count * chunk_length / needed_count
        if chunk_length > 1 and needed_count > 1:
            is_read_whole = True
    return ratio


def _needed_cells(cutout: Cutout, dataset: int, axes: str) -> list[Array]:
    """For each of `axes`: the stored cells that a sample needs, with a row per possible corner."""
    layout = cutout.field_datasets.layouts[dataset]
    channels = [channel for source, channel in cutout.channels if source == dataset]
    # A dataset has up to two channel axes, and its channels are numbered row by row.
    rows_and_columns = np.divmod(channels, layout.row_length)
    channel_cells = iter(rows_and_columns[-layout.axes.count("c") :])

    needed_by_axis = []
    for name in axes:
        if name == "c":
            needed = np.unique(next(channel_cells))[None]
        elif name == "n" or name in layout.broadcast:
            needed = np.array([[0]])
        elif name in cutout.axes:
            needed = _cells_by_corner(cutout.axes[name])
        else:
            needed = np.array([[cutout.fixed_cells[name]]])
        needed_by_axis.append(needed)
    return needed_by_axis


def _cells_by_corner(axis: Axis) -> Array:
    """The stored cells of a crop or window on this axis, with a row for each place it may begin."""
    offsets = np.array(axis.offsets[: len(axis.region)])
    if axis.pad:
        offsets -= axis.offsets[0]
    corners = np.arange(0, len(axis.region) - offsets[-1], axis.resolution)[:_MAX_CORNERS_TRIED]
    return np.asarray(axis.region.start + (corners[:, None] + offsets) * axis.region.step)
