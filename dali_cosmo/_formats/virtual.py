"""The mappings of virtual arrays: each fills one hyperslab from evenly spaced cells of a source.

HDF5's virtual datasets are described this way, and so are joins, arrays in Fortran order, and
arrays of which two axes are merged.

An array's mappings are one int64 array of shape (mappings, 6, `MAX_NDIM`). The constants below name
its six rows. Like all shapes that the read kernel sees, a row is padded in front to `MAX_NDIM`
axes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import MAX_NDIM, Array, pad_to_rank

SOURCE = 0  # the number of the source, in the row's first entry
START = 1  # for each axis of the virtual array: the hyperslab's first cell
COUNT = 2  # and its number of cells
SOURCE_START = 3  # for each axis of the source: the first cell that is taken
SOURCE_STEP = 4  # the step between the cells
TARGET_AXIS = 5  # and the axis of the virtual array that they run along
_ROWS = 6

_NO_MAPPING = -1
_MAX_GRID_PARTS = 2**22


def empty_mappings(count: int) -> Array:
    """Make room for this many mappings, filled with zeros."""
    return np.zeros((count, _ROWS, MAX_NDIM), np.int64)


def join_mappings(shape: Sequence[int], axis: int, sizes: Array, is_new: bool) -> Array:
    """Make the mappings that join whole sources along an axis, into an array of this shape.

    `sizes` are the sources' lengths on that axis. If it `is_new`, the sources lack it, and are
    stacked.
    """
    padding = MAX_NDIM - len(shape)
    filled_axes = list(range(padding, MAX_NDIM))
    if is_new:
        del filled_axes[axis]
    mappings = empty_mappings(len(sizes))
    mappings[:, SOURCE, 0] = np.arange(len(sizes))
    mappings[:, START, padding + axis] = sizes.cumsum() - sizes
    mappings[:, COUNT] = pad_to_rank(shape, 1)
    mappings[:, COUNT, padding + axis] = sizes
    mappings[:, SOURCE_STEP] = 1
    mappings[:, TARGET_AXIS] = pad_to_rank(filled_axes, 0)
    return mappings


def transpose_mapping(shape: tuple[int, ...], order: Sequence[int]) -> Array:
    """Make the one mapping of an array whose source has the same axes in this order."""
    padding = MAX_NDIM - len(shape)
    mappings = empty_mappings(1)
    mappings[0, COUNT] = pad_to_rank(shape, 1)
    mappings[0, SOURCE_STEP] = 1
    mappings[0, TARGET_AXIS] = pad_to_rank([padding + axis for axis in order], 0)
    return mappings


def merge_mappings(source_shape: Sequence[int], axis: int) -> Array:
    """Make the mappings that number a source's `axis` and the next row by row, as one axis."""
    outer_length, inner_length = source_shape[axis : axis + 2]
    shape_of_row = [*source_shape[:axis], *source_shape[axis + 1 :]]
    mappings = join_mappings(shape_of_row, axis, np.full(outer_length, inner_length), is_new=False)
    filled_axes = list(range(MAX_NDIM - len(shape_of_row), MAX_NDIM))
    filled_axes.insert(axis, 0)  # on the outer axis, each mapping takes one cell
    mappings[:, SOURCE] = 0
    mappings[:, SOURCE_START, axis - len(source_shape)] = np.arange(outer_length)
    mappings[:, TARGET_AXIS] = pad_to_rank(filled_axes, 0)
    return mappings


def concatenation_axis(
    mappings: Array, ndim: int, source_shapes: Sequence[tuple[int, ...]]
) -> int | None:
    """Find the axis along which the mappings lay whole sources end to end, if they do.

    There is one mapping for each source, and the virtual array has `ndim` axes.
    """
    if any(len(shape) != ndim for shape in source_shapes):
        return None
    starts = mappings[:, START, -ndim:]
    counts = mappings[:, COUNT, -ndim:]
    if not np.array_equal(counts, source_shapes):
        return None
    shifted_axes = np.flatnonzero(starts.any(axis=0)).tolist()
    if len(shifted_axes) > 1:
        return None
    axis: int = shifted_axes[0] if shifted_axes else 0
    lengths = counts[:, axis]
    if not np.array_equal(starts[:, axis], lengths.cumsum() - lengths):
        return None
    return axis


class SourceGrid(NamedTuple):
    """A virtual array, cut into parts wherever a mapping begins or ends on an axis.

    It tells which mapping fills a cell by one binary search on each axis.
    """

    # For each of the `MAX_NDIM` axes: the first cell of every part but the first
    edges: list[Array]
    mapping: Array  # for each part: the number of the mapping that fills it, or -1 for none


def make_source_grid(mappings: Array) -> SourceGrid | None:
    """Make the grid of any mappings. None if they overlap, or make too many parts."""
    starts = mappings[:, START]
    stops = starts + mappings[:, COUNT]
    edges = [np.empty(0, np.int64)]  # axis 0 is padding, and is never cut
    for axis in range(1, MAX_NDIM):
        bounds = np.union1d(starts[:, axis], stops[:, axis])
        edges.append(bounds[bounds > 0])
    grid_shape = _count_parts(edges)
    if math.prod(grid_shape) > _MAX_GRID_PARTS:
        return None

    mapping_of_part = np.full(grid_shape, _NO_MAPPING, np.int32)
    first_parts = _find_parts(edges, starts)
    end_parts = _find_parts(edges, stops - 1) + 1
    for number, (first, end) in enumerate(zip(first_parts, end_parts, strict=True)):
        covered = mapping_of_part[tuple(map(slice, first, end))]
        if covered.max() != _NO_MAPPING:
            return None
        covered[...] = number
    return SourceGrid(edges, mapping_of_part)


def make_join_grid(mappings: Array, axis: int) -> SourceGrid:
    """Make the grid of mappings that follow each other on one of the `MAX_NDIM` axes."""
    edges: list[Array] = [np.empty(0, np.int64)] * MAX_NDIM
    edges[axis] = mappings[1:, START, axis]
    mapping_of_part = np.arange(len(mappings)).reshape(_count_parts(edges))
    return SourceGrid(edges, mapping_of_part)


def _count_parts(edges: Sequence[Array]) -> list[int]:
    return [len(axis_edges) + 1 for axis_edges in edges]


def _find_parts(edges: Sequence[Array], cells: Array) -> Array:
    """For each row of `cells`, find the position in the grid of the part that holds that cell."""
    by_axis = [edges[axis].searchsorted(cells[:, axis], "right") for axis in range(MAX_NDIM)]
    return np.transpose(by_axis)
