"""The mappings of HDF5's virtual datasets, where each is one that the read kernel can follow."""

from collections.abc import Mapping

import h5py
import numpy as np

from dali_cosmo._arrays import RANK, Array, padded
from dali_cosmo._formats.hdf5.elsewhere import names_in_mapping
from dali_cosmo._formats.virtual import (
    COUNT,
    FILLS,
    SOURCE,
    SOURCE_START,
    SOURCE_STEP,
    START,
    source_grid_of,
)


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
    return mappings if source_grid_of(mappings) else None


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
