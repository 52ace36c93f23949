"""Translates the mappings of an HDF5 virtual dataset into those that the read kernel follows."""

from collections.abc import Mapping

import h5py

from dali_cosmo._arrays import MAX_NDIM, Array, pad_to_rank
from dali_cosmo._formats import virtual
from dali_cosmo._formats.hdf5.other_files import SourceName, source_of_mapping


def read_mappings(
    dataset: h5py.Dataset, source_shapes: Mapping[SourceName, tuple[int, ...]]
) -> Array | None:
    """Read the dataset's mappings, or give None if only HDF5 can resolve them.

    Each must fill a hyperslab without gaps, from evenly spaced cells of the same shape, and none
    may overlap another. The sources are numbered in the order of `source_shapes`.
    """
    properties = dataset.id.get_create_plist()
    source_numbers = {name: number for number, name in enumerate(source_shapes)}
    mappings = virtual.empty_mappings(properties.get_virtual_count())
    for index, mapping in enumerate(mappings):
        source_name = source_of_mapping(properties, index)
        if source_name is None:
            return None
        target = _selected_cells(properties.get_virtual_vspace(index), dataset.shape)
        if target is None or any(len(run) > 1 and run.step > 1 for run in target):
            return None
        source = _selected_cells(properties.get_virtual_srcspace(index), source_shapes[source_name])
        if source is None:
            return None

        # Axes of one cell may come and go. The others must pair up, in order.
        target_axes = _long_axes(target)
        source_axes = _long_axes(source)
        target_lengths = [len(target[axis]) for axis in target_axes]
        source_lengths = [len(source[axis]) for axis in source_axes]
        if target_lengths != source_lengths:
            return None

        mapping[virtual.SOURCE] = source_numbers[source_name]
        mapping[virtual.START] = [run.start for run in target]
        mapping[virtual.COUNT] = [len(run) for run in target]
        mapping[virtual.SOURCE_START] = [run.start for run in source]
        mapping[virtual.SOURCE_STEP] = [run.step for run in source]
        mapping[virtual.TARGET_AXIS, source_axes] = target_axes
    if virtual.make_source_grid(mappings) is None:
        return None
    return mappings


def _long_axes(cells: list[range]) -> list[int]:
    """List the axes on which more than one cell is selected."""
    return [axis for axis, run in enumerate(cells) if len(run) > 1]


def _selected_cells(space: h5py.h5s.SpaceID, shape: tuple[int, ...]) -> list[range] | None:
    """Give a selection as a range on each of the `MAX_NDIM` axes.

    None unless its cells are evenly spaced and inside the shape.
    """
    select_type = space.get_select_type()
    if select_type == h5py.h5s.SEL_ALL:
        if not all(shape):
            return None
        return [range(size) for size in pad_to_rank(shape, 1)]
    if select_type != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    # On each axis, HDF5 selects `count` blocks of `block` cells, which begin `stride` apart.
    starts, strides, counts, blocks = space.get_regular_hyperslab()
    if len(starts) != len(shape):
        return None
    cells = [range(1)] * (MAX_NDIM - len(shape))
    for start, stride, count, block, size in zip(
        starts, strides, counts, blocks, shape, strict=True
    ):
        stop = start + (count - 1) * stride + block
        if stop > size:
            return None
        if block == 1 and count > 1:
            cells.append(range(start, stop, stride))
        elif block in (1, stride) or count == 1:
            cells.append(range(start, stop))
        else:
            return None
    return cells
