"""Virtual datasets in which each mapping fills one box from evenly spaced cells of a source."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.elsewhere import names_in_mapping
from dali_cosmo._formats.stored_array import RANK, padded

# A mapping is these rows of `RANK` integers: the number of its source; its box in the virtual
# dataset; and for each axis of the source the first cell, the step, and the axis that it fills.
SOURCE, START, COUNT, SOURCE_START, SOURCE_STEP, FILLS = range(6)
_MAX_MOSAIC = 2**22


class Mosaic(NamedTuple):
    """The virtual dataset, cut on each axis wherever a mapping begins or ends."""

    edges: list[Array]
    mapping: Array  # the mapping that fills each part between the edges, or -1 for none


def mosaic_of(mappings: Array) -> Mosaic | None:
    """Find which mapping fills each part. None if mappings overlap, or make too many parts."""
    starts, stops = mappings[:, START], mappings[:, START] + mappings[:, COUNT]
    edges = [np.union1d(starts[:, axis], stops[:, axis]) for axis in range(RANK)]
    edges = [each[each > 0] for each in edges]
    edges[0] = edges[0][:0]
    shape = [len(each) + 1 for each in edges]
    if math.prod(shape) > _MAX_MOSAIC:
        return None
    mosaic = Mosaic(edges, np.full(shape, -1, np.int32))
    firsts, lasts = (
        np.transpose([each.searchsorted(cells[:, a], "right") for a, each in enumerate(edges)])
        for cells in (starts, stops - 1)
    )
    for number, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        parts = mosaic.mapping[tuple(map(slice, first, last + 1))]
        if parts.max() >= 0:
            return None
        parts[...] = number
    return mosaic


def plain_mappings(
    dataset: h5py.Dataset, source_shapes: Mapping[tuple[str, str], tuple[int, ...]]
) -> Array | None:
    """The dataset's mappings, or None if HDF5 must resolve them."""
    properties = dataset.id.get_create_plist()
    numbers = {names: number for number, names in enumerate(source_shapes)}
    mappings = np.zeros((properties.get_virtual_count(), 6, RANK), np.int64)
    for place, mapping in enumerate(mappings):
        names = names_in_mapping(properties, place)
        box = _selected(properties.get_virtual_vspace(place), dataset.shape)
        if not names or not box or any(len(cells) > 1 and cells.step > 1 for cells in box):
            return None
        source = _selected(properties.get_virtual_srcspace(place), source_shapes[names]) or []
        axes, source_axes = ([a for a, c in enumerate(b) if len(c) > 1] for b in (box, source))
        if not source or [len(box[a]) for a in axes] != [len(source[a]) for a in source_axes]:
            return None
        mapping[SOURCE], mapping[FILLS, source_axes] = numbers[names], axes
        mapping[[START, COUNT]] = np.transpose([(cells.start, len(cells)) for cells in box])
        mapping[[SOURCE_START, SOURCE_STEP]] = np.transpose([(c.start, c.step) for c in source])
    return mappings if mosaic_of(mappings) else None


def transposing(shape: tuple[int, ...], order: Sequence[int]) -> Array:
    """The one mapping of an array whose source has the same axes in this order."""
    mappings = np.zeros((1, 6, RANK), np.int64)
    mappings[0, COUNT], mappings[0, SOURCE_STEP] = padded(shape, 1), 1
    mappings[0, FILLS] = padded([RANK - len(shape) + axis for axis in order], 0)
    return mappings


def _selected(space: h5py.h5s.SpaceID, shape: tuple[int, ...]) -> list[range] | None:
    """The cells on each of the `RANK` axes, if they are evenly spaced and inside the shape."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return list(map(range, padded(shape, 1))) if all(shape) else None
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    slabs = list(zip(*space.get_regular_hyperslab(), strict=True))
    if len(slabs) != len(shape):
        return None
    selected = [range(1)] * (RANK - len(shape))
    for (start, stride, count, block), size in zip(slabs, shape, strict=True):
        stop = start + (count - 1) * stride + block
        if stop > size or not (block == 1 or count == 1 or block == stride):
            return None
        selected.append(range(start, stop, stride if block == 1 < count else 1))
    return selected
