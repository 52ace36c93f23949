"""Virtual datasets, in which each mapping fills one box from evenly spaced cells of a source.

HDF5 has its own. Arrays in Fortran order, and those that a `join` makes, are described likewise.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import RANK, Array, padded

# A mapping is these rows of `RANK` integers: the number of its source; its box in the virtual
# dataset; and for each axis of the source the first cell, the step, and the axis that it fills.
SOURCE, START, COUNT, SOURCE_START, SOURCE_STEP, FILLS = range(6)
_MAX_GRID_PARTS = 2**22


class SourceGrid(NamedTuple):
    """The virtual dataset, cut on each axis wherever a mapping begins or ends."""

    edges: list[Array]
    mapping: Array  # the mapping that fills each part between the edges, or -1 for none


def source_grid_of(mappings: Array) -> SourceGrid | None:
    """Find which mapping fills each part. None if mappings overlap, or make too many parts."""
    starts, stops = mappings[:, START], mappings[:, START] + mappings[:, COUNT]
    edges = [np.union1d(starts[:, axis], stops[:, axis]) for axis in range(RANK)]
    edges = [each[each > 0] for each in edges]
    edges[0] = edges[0][:0]
    shape = [len(each) + 1 for each in edges]
    if math.prod(shape) > _MAX_GRID_PARTS:
        return None
    mosaic = SourceGrid(edges, np.full(shape, -1, np.int32))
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


def source_grid_along(mappings: Array, axis: int) -> SourceGrid:
    """That of mappings which follow each other on one of the `RANK` axes, and fill all."""
    edges = [mappings[:0, START, 0]] * RANK
    edges[axis] = mappings[1:, START, axis]
    return SourceGrid(edges, np.arange(len(mappings)).reshape([len(each) + 1 for each in edges]))


def joining(shape: Sequence[int], axis: int, sizes: Array, is_new: bool) -> Array:
    """The mappings of sources that have these sizes on an axis. If it `is_new`, they lack it."""
    mappings, first = np.zeros((len(sizes), 6, RANK), np.int64), RANK - len(shape)
    kept = [first + each for each in range(len(shape)) if each != axis or not is_new]
    mappings[:, SOURCE, 0] = np.arange(len(sizes))
    mappings[:, COUNT], mappings[:, SOURCE_STEP] = padded(shape, 1), 1
    mappings[:, FILLS] = padded(kept, 0)
    mappings[:, START, first + axis], mappings[:, COUNT, first + axis] = (
        sizes.cumsum() - sizes,
        sizes,
    )
    return mappings


def transposing(shape: tuple[int, ...], order: Sequence[int]) -> Array:
    """The one mapping of an array whose source has the same axes in this order."""
    mappings = np.zeros((1, 6, RANK), np.int64)
    mappings[0, COUNT], mappings[0, SOURCE_STEP] = padded(shape, 1), 1
    mappings[0, FILLS] = padded([RANK - len(shape) + axis for axis in order], 0)
    return mappings
