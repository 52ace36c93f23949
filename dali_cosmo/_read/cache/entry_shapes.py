"""Chooses the shape of an array's *entries*: the parts of it that are kept in RAM, or not, as one.

An entry is some whole chunks, decoded and in C order. It spans the axes that each sample needs
whole, so that a sample lies in it as in a plain array. For maps of 256 x 256 cells:

    chunk   (94, 16, 16)
    entry   (94, 256, 256)

Blocks are made of entries, so these rules decide the order of a `shuffle_buffer`. A seed must give
the same batches in every release, so they may not change, nor follow constants that are tuned.
"""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import MAX_NDIM, Array, c_strides, pad_to_rank
from dali_cosmo._formats import virtual
from dali_cosmo._formats.stored_array import StoredArray, chunk_grid_of
from dali_cosmo._read.cache.usage import AxisUse, Corners, DatasetUse, Leaf, Usage, layout_of

Shape = tuple[int, ...]  # padded in front to `MAX_NDIM` axes

USUAL_LEAST_BYTES = 2**18  # of an entry, so that reads are long, and entries few

_LARGEST_PLAIN_CHUNK = 2**22  # a larger one with no filter is treated as a contiguous array
_SHORT_STRIDE = 2**18  # a read would go through many of the gaps in these, rather than skip them
_SAMPLE_BYTES_IN_ENTRY = 2**20  # from here on, a sample is read no faster for lying in one piece
_ENTRIES_PER_CROP = 4  # on each axis of a contiguous array; longer ones overhang a block too far
_NEARLY_ALL = 0.75
_FASTEST_FIRST = range(MAX_NDIM - 1, -1, -1)
_MOST_ENTRIES_ON_AXIS = 2**27


class EntryGrid(NamedTuple):
    """Where a dataset's entries begin. A virtual one has those of all its sources."""

    edges: list[Array]  # for each axis: the first cell of each entry, and then the axis's length
    entry_bytes: int  # of the largest


class _AxisNeeds(NamedTuple):
    """What decides the length of an entry on one axis."""

    unit: int  # a chunk's length, of which the entry's is a multiple
    longest: int  # beyond this, entries would hold cells that no sample needs
    reach: int  # from a sample's first cell through its last
    is_needed_whole: bool  # by each sample


class EntryShapes:
    """The shapes of the entries of a usage's arrays."""

    def __init__(self, usage: Usage, least_bytes: int = USUAL_LEAST_BYTES) -> None:
        self._usage = usage
        self._least_bytes = least_bytes
        self._grids: dict[tuple[int, int], EntryGrid] = {}

    def by_array(self, datasets: Iterable[DatasetUse]) -> dict[int, Shape]:
        """The shape for each array that holds bytes of these datasets, by the array's number."""
        shapes: dict[int, Shape] = {}
        for dataset in datasets:
            for groups in self._usage.groups_by_layout:
                group = int(groups[0])
                shifts = dataset.array_numbers[groups] - dataset.array_numbers[group]
                for leaves, shape in self._shapes_in(dataset, group):
                    numbers = np.add.outer([leaf.number for leaf in leaves], shifts)
                    shapes.update(dict.fromkeys(numbers.ravel().tolist(), shape))
        return shapes

    def grid_of(self, dataset: DatasetUse, group: int) -> EntryGrid:
        key = (id(dataset), group)
        if key not in self._grids:
            shapes = {}
            entry_bytes = 0
            for leaves, shape in self._shapes_in(dataset, group):
                shapes[layout_of(leaves[0].array)] = shape
                entry_bytes = max(entry_bytes, math.prod(shape) * leaves[0].array.dtype.itemsize)
            array = self._usage.catalog.arrays[dataset.array_numbers[group]]
            self._grids[key] = EntryGrid(_edges_of(array, shapes), entry_bytes)
        return self._grids[key]

    def _shapes_in(self, dataset: DatasetUse, group: int) -> list[tuple[list[Leaf], Shape]]:
        """Give each set of the dataset's leaves that are stored alike, with its entries' shape."""
        alike: dict[Hashable, list[Leaf]] = {}
        for leaf in self._usage.leaves(dataset, group):
            alike.setdefault((layout_of(leaf.array), *map(id, leaf.axes)), []).append(leaf)
        corners = self._usage.corners(group)
        return [
            (leaves, _choose_shape(leaves[0], corners, self._least_bytes))
            for leaves in alike.values()
        ]


def unit_of(array: StoredArray) -> Shape:
    """The least that is worth reading by itself: a chunk, or one cell of a contiguous array."""
    is_encoded = array.filters or array.needs_library_because
    if not array.chunks or (array.chunk_bytes > _LARGEST_PLAIN_CHUNK and not is_encoded):
        return (1,) * MAX_NDIM
    return pad_to_rank([min(pair) for pair in zip(array.chunks, array.shape, strict=True)], 1)


class _GrowingShape:
    """An entry's shape, which begins as one unit. Each method makes it longer for one reason."""

    def __init__(self, leaf: Leaf, corners: Corners) -> None:
        array = leaf.array
        self.shape = list(unit_of(array))
        self._itemsize = array.dtype.itemsize
        self._lengths = pad_to_rank(array.shape, 1)
        self._stored_chunk = pad_to_rank(array.chunks or array.shape, 1)
        self._needs = [
            _needs_on_axis(use, use.starts(corners), unit, length)
            for use, unit, length in zip(leaf.axes, self.shape, self._lengths, strict=True)
        ]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self._itemsize

    def fit_reads_of_plain_array(self) -> None:
        """Take in the axes that a read goes through anyway, and a part of a crop on the others."""
        strides = c_strides(self._stored_chunk, self._itemsize)
        is_read_through = False
        for axis, needs in enumerate(self._needs):
            if is_read_through:
                self.shape[axis] = min(self._lengths[axis], self._stored_chunk[axis])
            elif not needs.is_needed_whole:
                self._grow(axis, needs.reach // _ENTRIES_PER_CROP)
            is_read_through |= needs.reach > 1 and strides[axis] <= _SHORT_STRIDE

    def span_whole_axes(self) -> None:
        """Grow along the axes that each sample needs whole, until it lies in large pieces."""
        for axis in _FASTEST_FIRST:
            if self._needs[axis].is_needed_whole:
                pairs = zip(self.shape, self._needs, strict=True)
                cells = math.prod(min(length, needs.reach) for length, needs in pairs)
                factor = math.ceil(_SAMPLE_BYTES_IN_ENTRY / (cells * self._itemsize))
                self._grow(axis, self.shape[axis] * factor)

    def grow_to(self, least_bytes: int) -> None:
        """Grow to about this size: evenly along the axes that a sample spans, then the others."""
        spanned = [axis for axis in _FASTEST_FIRST if self._needs[axis].reach > 1]
        while spanned and 2 * self.nbytes <= least_bytes:
            axis = min(spanned, key=lambda axis: self.shape[axis] / self._needs[axis].reach)
            length_before = self.shape[axis]
            self._grow(axis, 2 * length_before)
            if self.shape[axis] == length_before:
                spanned.remove(axis)
        for axis in _FASTEST_FIRST:
            self._grow(axis, self.shape[axis] * (least_bytes // self.nbytes))

    def _grow(self, axis: int, wanted: int) -> None:
        needs = self._needs[axis]
        length = _even_length(min(wanted, needs.longest), needs.unit, self._lengths[axis])
        self.shape[axis] = max(self.shape[axis], length)


def _choose_shape(leaf: Leaf, corners: Corners, least_bytes: int) -> Shape:
    entry = _GrowingShape(leaf, corners)
    if math.prod(entry.shape) == 1:
        entry.fit_reads_of_plain_array()
    entry.span_whole_axes()
    entry.grow_to(least_bytes)
    return tuple(entry.shape)


def _needs_on_axis(use: AxisUse, starts: range, unit: int, length: int) -> _AxisNeeds:
    reach = int(use.offsets[-1] - use.offsets[0]) + 1
    skips_units = int(np.diff(use.offsets).max(initial=0)) > unit
    is_needed_whole = not skips_units and reach + unit - 1 >= _NEARLY_ALL * length
    if len(starts) > 1:  # what one sample skips, others need
        skips_units = starts.step > unit and (skips_units or starts.step > reach)

    cells_in_use = starts[-1] - starts[0] + reach
    if skips_units:
        longest = unit
    elif cells_in_use + unit - 1 >= _NEARLY_ALL * length:
        longest = length
    else:
        longest = max(unit, cells_in_use // _ENTRIES_PER_CROP)
    return _AxisNeeds(unit, longest, reach, is_needed_whole)


def _even_length(wanted: int, unit: int, length: int) -> int:
    """About `wanted` cells in whole units, such that the last entry is not much the shortest."""
    num_units = math.ceil(length / unit)
    num_entries = math.ceil(num_units / max(1, math.ceil(wanted / unit)))
    return min(length, math.ceil(num_units / num_entries) * unit)


def _edges_of(array: StoredArray, shapes: dict[Hashable, Shape]) -> list[Array]:
    """For each axis: the cells at which an entry begins or ends. `shapes` goes by layout."""
    lengths = pad_to_rank(array.shape, 1)
    if array.mappings is None:
        entry_shape = shapes.get(layout_of(array), [max(1, length) for length in lengths])
        if max(chunk_grid_of(lengths, entry_shape)) > _MOST_ENTRIES_ON_AXIS:
            raise OverflowError(f"{array.name} in {array.path} has too many chunks")
        pairs = zip(lengths, entry_shape, strict=True)
        return [np.append(np.arange(0, length, step), length) for length, step in pairs]

    starts = array.mappings[:, virtual.START].T
    edges = [[np.append(cells, (0, length))] for cells, length in zip(starts, lengths, strict=True)]
    edges_by_layout: dict[Hashable, list[Array]] = {}
    for mapping in array.mappings.tolist():
        source = array.sources[mapping[virtual.SOURCE][0]]
        layout = layout_of(source)
        if layout not in edges_by_layout:
            edges_by_layout[layout] = _edges_of(source, shapes)
        for source_axis, source_edges in enumerate(edges_by_layout[layout]):
            if len(source_edges) > 2:  # more than its two ends
                axis = mapping[virtual.TARGET_AXIS][source_axis]
                cells_taken = source_edges - mapping[virtual.SOURCE_START][source_axis]
                cells = -(-cells_taken // mapping[virtual.SOURCE_STEP][source_axis])
                cells = cells.clip(0, mapping[virtual.COUNT][axis])
                edges[axis].append(mapping[virtual.START][axis] + cells)
    return [np.unique(np.concatenate(cells)) for cells in edges]
