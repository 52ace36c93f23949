"""Points the hyperslabs of virtual arrays at their sources, for all such arrays at once.

Those are HDF5's virtual datasets, the spec's joins, and arrays that are not stored in C order.

Each virtual array has a `SourceGrid`: edges that cut it into parts, each from one mapping. To look
up thousands of arrays in a few NumPy calls, they are laid end to end on every axis, so that one
sorted list holds the edges of them all:

    array 0     array 1        all other arrays
    |--+--+--| |---+-----|    |
    origin 0   origin 1       the last origin
"""

from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import MAX_NDIM, Array, int64_array, pad_to_rank
from dali_cosmo._formats import virtual
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.planning.hyperslabs import Hyperslabs, cut

_NO_MAPPING = -1
# The grid for all arrays that are not virtual. It comes last, so their cells lie beyond every edge.
_PLAIN_GRID = virtual.SourceGrid([int64_array([])] * MAX_NDIM, np.full([1] * MAX_NDIM, _NO_MAPPING))


class VirtualSourceMap:
    """Maps cells of virtual arrays to the arrays that store them."""

    def __init__(self, arrays: Sequence[StoredArray]) -> None:
        """`arrays` is in depth-first order: each virtual array is followed by its sources."""
        grids = _source_grids(arrays)
        sources, self._depth = _find_sources(arrays, list(grids))
        if not grids:
            return  # with a depth of 0, nothing below is used

        numbers = list(grids)
        all_grids = [*grids.values(), _PLAIN_GRID]
        self._grid_of_array = np.full(len(arrays), len(grids))
        self._grid_of_array[numbers] = np.arange(len(grids))

        shapes = int64_array([pad_to_rank(arrays[number].shape, 1) for number in numbers])
        # An array's last edge may lie just past its last cell, hence the 1.
        self._origins = np.vstack([np.zeros(MAX_NDIM, np.int64), (shapes + 1).cumsum(axis=0)])
        grid_shapes = int64_array([grid.mapping.shape for grid in all_grids])
        edge_counts = grid_shapes - 1
        self._edges: dict[int, Array] = {}  # only of the axes that have any
        for axis in np.flatnonzero(edge_counts.any(axis=0)).tolist():
            edges = np.concatenate([grid.edges[axis] for grid in all_grids])
            self._edges[axis] = edges + self._origins[:, axis].repeat(edge_counts[:, axis])

        # A cell's part is its grid's base, plus on each axis the edges below it times a stride.
        # Those include the edges of all earlier grids, which the base therefore takes off.
        part_counts = grid_shapes.prod(axis=1)
        self._strides = part_counts[:, None] // grid_shapes.cumprod(axis=1)
        earlier_edges = (_sums_before(edge_counts) * self._strides).sum(axis=1)
        self._bases = _sums_before(part_counts) - earlier_edges
        self._mapping_of_part = np.concatenate([grid.mapping.ravel() for grid in all_grids])

        # All mappings in one table (see `_formats/virtual.py`). A grid's begin at `_first_mapping`.
        tables = [_mappings_of(arrays[number]) for number in numbers]
        mapping_counts = [len(table) for table in tables] + [0]  # the plain grid has none
        self._first_mapping = _sums_before(int64_array(mapping_counts))
        self._mappings = tables[0]
        if len(tables) > 1:
            self._mappings = np.concatenate(tables)
        source_arrays = [
            sources[number][table[:, virtual.SOURCE, 0]]
            for number, table in zip(numbers, tables, strict=True)
        ]
        self._array_of_mapping = np.concatenate(source_arrays)

    def map_to_sources(self, hyperslabs: Hyperslabs) -> Hyperslabs:
        """The same cells in the same order. The table that is given may be changed.

        Cells with no source stay in their virtual array, and the kernel gives them its fill value.
        """
        for _ in range(self._depth):
            hyperslabs = self._one_level_down(hyperslabs)
        return hyperslabs

    def _one_level_down(self, hyperslabs: Hyperslabs) -> Hyperslabs:
        """Cut the hyperslabs at their grids' edges, and move each part to its direct source."""
        for axis, edges in self._edges.items():
            origins = self._origins[self._grid_of_array[hyperslabs["array"]], axis]
            # In an array's own cells, the edges lie at `edges - origins`.
            hyperslabs = cut(hyperslabs, axis, edges, origin=-origins)

        grid = self._grid_of_array[hyperslabs["array"]]
        part = self._bases[grid]
        for axis, edges in self._edges.items():
            first_cells = hyperslabs["start"][:, axis] + self._origins[grid, axis]
            part += edges.searchsorted(first_cells, "right") * self._strides[grid, axis]
        mapping_in_grid = self._mapping_of_part[part]
        has_source = mapping_in_grid != _NO_MAPPING
        mapping_numbers = (mapping_in_grid + self._first_mapping[grid])[has_source]

        moved = self._through_mappings(hyperslabs[has_source], mapping_numbers)
        if len(moved) == len(hyperslabs):
            return moved
        hyperslabs[has_source] = moved
        return hyperslabs

    def _through_mappings(self, hyperslabs: Hyperslabs, mapping_numbers: Array) -> Hyperslabs:
        """Move each hyperslab, in place, to the source of the mapping that it lies in."""
        mapping = self._mappings[mapping_numbers].swapaxes(0, 1)  # (property, hyperslab, axis)
        # For `take`: the flat index of the virtual axis that each of the source's axes fills
        virtual_axes = mapping[virtual.TARGET_AXIS] + MAX_NDIM * np.arange(len(hyperslabs))[:, None]
        source_step = mapping[virtual.SOURCE_STEP]
        start_in_mapping = (hyperslabs["start"] - mapping[virtual.START]).take(virtual_axes)
        hyperslabs["array"] = self._array_of_mapping[mapping_numbers]
        hyperslabs["start"] = mapping[virtual.SOURCE_START] + start_in_mapping * source_step
        hyperslabs["step"] = hyperslabs["step"].take(virtual_axes) * source_step
        hyperslabs["count"] = hyperslabs["count"].take(virtual_axes)
        hyperslabs["cutout_axis"] = hyperslabs["cutout_axis"].take(virtual_axes)
        return hyperslabs


def _source_grids(arrays: Sequence[StoredArray]) -> dict[int, virtual.SourceGrid]:
    """The grid of each virtual array, by its number.

    One whose mappings overlap, or make too many parts, has no grid and is left to h5py.
    """
    grids = {}
    for number, array in enumerate(arrays):
        if array.mappings is None:
            continue
        axis = array.merged_axis if array.join_axis is None else array.join_axis
        if axis is None:
            grid = virtual.make_source_grid(array.mappings)
        else:
            axis_from_end = axis - len(array.shape)  # since grids are padded in front
            grid = virtual.make_join_grid(array.mappings, axis_from_end)
        if grid:
            grids[number] = grid
    return grids


def _find_sources(
    arrays: Sequence[StoredArray], virtual_numbers: Sequence[int]
) -> tuple[dict[int, Array], int]:
    """The numbers of each virtual array's sources, and how deep virtual arrays are nested."""
    sources = {}
    depths = np.zeros(len(arrays), np.int64)
    tree_sizes = np.ones(len(arrays), np.int64)  # each array with all the sources below it
    for number in reversed(virtual_numbers):  # so that its sources are done before each
        children = number + 1 + np.arange(len(arrays[number].sources))
        if (tree_sizes[children] > 1).any():  # then they do not follow each other directly
            for place in range(1, len(children)):
                children[place] = children[place - 1] + tree_sizes[children[place - 1]]
        sources[number] = children
        tree_sizes[number] += tree_sizes[children].sum()
        depths[number] = 1 + depths[children].max(initial=0)
    return sources, int(depths.max(initial=0))


def _mappings_of(array: StoredArray) -> Array:
    assert array.mappings is not None
    return array.mappings


def _sums_before(counts: Array) -> Array:
    """For each row: the sum of the rows before it."""
    return np.asarray(counts.cumsum(axis=0) - counts)
