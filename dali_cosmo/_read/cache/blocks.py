"""Cuts each group's samples and crops into *blocks*: sets that need the same entries.

A block is a range of corners on each axis: some rows, some first frames, some corners of crops.
Windows and crops reach past their corners, so neighbouring blocks need some entries both:

    entries   |   0   |   1   |   2   |   3   |   4   |
    block 0   corners---------|overhang
    block 1                   corners---------|overhang

Small blocks mix better, and large ones read less twice. What is chosen here decides the order of a
`shuffle_buffer`, so it may not change between releases.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._errors import SpecError, format_bytes
from dali_cosmo._read.cache.entry_shapes import USUAL_LEAST_BYTES, EntryGrid, EntryShapes
from dali_cosmo._read.cache.usage import AxisUse, DatasetUse, Usage

_FEWEST_BLOCKS = 2  # one to draw from, and one that is read ahead
_SHARE_READ_AHEAD = 0.25
_ENTRIES_IN_SMALL_BUFFER = 64  # small entries are merged only as far as leaves room for so many
_MOST_REREADING = 2  # times the data; smaller blocks are taken only if nothing larger fits
_BLOCKS_WORTH_A_REREADING = 2  # with only so many in the buffer, mixing is as bad as reading twice
_MOST_RUNS = 16
_NO_CUTS = int64_array([])


class _Cutting(NamedTuple):
    """How the groups of one layout are cut."""

    cuts: dict[str, Array]  # by the axis's name: the first corner of every range but the first
    block_bytes: int  # of the largest block's entries
    rereading: float  # the bytes of all blocks together, over those of the entries

    @property
    def num_blocks(self) -> int:
        return math.prod(len(cuts) + 1 for cuts in self.cuts.values())


class Cover:
    """Counts the entries under ranges of corners, in a group and all others of its layout."""

    def __init__(
        self, usage: Usage, datasets: Sequence[DatasetUse], shapes: EntryShapes, group: int
    ) -> None:
        self.corners = usage.corners(group)
        self._datasets = [(use, shapes.grid_of(use, group)) for use in datasets]

    def all_bytes(self) -> float:
        """The bytes of all entries that the group's samples can need."""
        _, total = self.count_bytes({name: [_NO_CUTS] for name in self.corners})
        return float(total.item())

    def working_bytes(self) -> float:
        """The bytes that must stay, for a pass in the stored order to read each entry once.

        Neighbours share entries on some first axis. A pass comes back to those only after it has
        been through all of each later axis.
        """
        options: dict[str, Sequence[Array]] = {name: [_NO_CUTS] for name in self.corners}
        for name, corners in self.corners.items():
            cuts = self.possible_cuts(name)
            options[name] = [cuts]
            if len(corners) > 1 and (name != "n" or len(cuts) + 1 < len(corners)):
                break
        largest, _ = self.count_bytes(options)
        return float(largest.item())

    def possible_cuts(self, name: str) -> Array:
        """The corners at which an entry begins, in the dataset whose entries are longest."""
        corners = self.corners[name]
        candidates = []
        for dataset, grid in self._datasets:
            for axis, edges in zip(dataset.axes, grid.edges, strict=True):
                if axis.name == name and axis.scale:
                    candidates.append((grid.entry_bytes, -(-edges // axis.scale)))
        # A small dataset costs little to read again, so its long entries do not count.
        largest = max((entry_bytes for entry_bytes, _ in candidates), default=0)
        all_cuts = [
            np.unique(cuts[(corners[0] < cuts) & (cuts <= corners[-1])])
            for entry_bytes, cuts in candidates
            if entry_bytes * _ENTRIES_IN_SMALL_BUFFER >= largest
        ]
        return min(all_cuts, key=len, default=_NO_CUTS)

    def count_bytes(self, options: dict[str, Sequence[Array]]) -> tuple[Array, Array]:
        """The bytes of the largest block, and of all blocks, for each combination of cuts.

        `options` has ways to cut each axis, and the results have a dimension for each axis.
        """
        shape = [len(ways) for ways in options.values()]
        largest = np.zeros(shape)
        total = np.zeros(shape)
        for dataset, grid in self._datasets:
            counts = [self._count_entries(dataset, grid, name, options[name]) for name in options]
            fixed_bytes = float(grid.entry_bytes * _count_fixed_entries(dataset, grid))
            largest += (
                functools.reduce(np.multiply.outer, [most for most, _ in counts]) * fixed_bytes
            )
            total += functools.reduce(np.multiply.outer, [sums for _, sums in counts]) * fixed_bytes
        return largest, total

    def _count_entries(
        self, dataset: DatasetUse, grid: EntryGrid, name: str, ways: Sequence[Array]
    ) -> tuple[Array, Array]:
        """For each way to cut an axis: the most entries under one range, and their sum."""
        corners = self.corners[name]
        most = np.ones(len(ways))
        sums = np.ones(len(ways))  # a dataset that lacks the axis stays in the buffer
        for axis, edges in zip(dataset.axes, grid.edges, strict=True):
            if axis.name != name or not axis.scale:
                continue
            for way, cuts in enumerate(ways):
                firsts = np.append(corners[0], cuts)
                lasts = np.append(cuts - 1, corners[-1])
                counts = _count_under(axis, edges, firsts, lasts, corners.step)
                most[way] = counts.max()
                sums[way] = counts.sum()
        return most, sums


def _count_fixed_entries(dataset: DatasetUse, grid: EntryGrid) -> int:
    """Multiply the entries on the axes where all samples need the same, such as the channels."""
    count = 1
    for axis, edges in zip(dataset.axes, grid.edges, strict=True):
        if not axis.scale:
            count *= len(np.unique(edges.searchsorted(axis.offsets, "right")))
    return count


def _count_under(axis: AxisUse, edges: Array, firsts: Array, lasts: Array, step: int) -> Array:
    """Count the entries on one axis that the corners from each first to its last need."""
    length = int(edges[-1])
    num_entries = len(edges) - 1

    def entry_at(cells: Array) -> Array:
        laps = np.zeros_like(cells)
        if axis.is_periodic:
            laps, cells = np.divmod(cells, length)
        return np.asarray(
            laps * num_entries + edges.searchsorted(cells.clip(0, length - 1), "right")
        )

    def count_between(offsets: Array) -> Array:
        first_entries = entry_at(firsts * axis.scale + offsets[0])
        return np.asarray(entry_at(lasts * axis.scale + offsets[-1]) - first_entries + 1)

    counts = count_between(axis.offsets).clip(max=num_entries)
    # Far-apart frames, and a region's step, may skip entries.
    runs = np.split(axis.offsets, np.flatnonzero(np.diff(axis.offsets) > np.diff(edges).max()) + 1)
    if 1 < len(runs) <= _MOST_RUNS:
        counts = np.minimum(counts, sum(count_between(run) for run in runs))
    cells_apart = int(np.gcd.reduce(np.append(np.diff(axis.offsets), step * axis.scale)))
    reach = (lasts - firsts) * axis.scale + axis.offsets[-1] - axis.offsets[0]
    return np.asarray(np.minimum(counts, reach // cells_apart + 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """A catalog's blocks, for a buffer of one size. This is `_sampling/buffered.py`'s `Blocks`."""

    catalog: Catalog
    least_entry_bytes: int
    cuttings: list[_Cutting]
    cutting_of_group: Array
    num_in_buffer: int

    @property
    def num_read_ahead(self) -> int:
        return math.ceil(self.num_in_buffer * _SHARE_READ_AHEAD)

    @property
    def num_mixed(self) -> int:
        return self.num_in_buffer - self.num_read_ahead

    @property
    def rereading(self) -> float:
        """How many times an epoch reads each entry, on average over the samples."""
        by_cutting = np.array([cutting.rereading for cutting in self.cuttings])
        weights = self.catalog.samples_per_group()
        return float(np.average(by_cutting[self.cutting_of_group], weights=weights))

    @property
    def count(self) -> int:
        """The number of blocks, including any of which the split has no sample."""
        by_cutting = np.array([cutting.num_blocks for cutting in self.cuttings])
        return int(by_cutting[self.cutting_of_group][self.catalog.samples_per_group() > 0].sum())

    def number(self, index: Array, corner: Array) -> Array:
        group, cells, _ = self.catalog.stored_corners_of(index, corner)
        numbers = group.astype(np.int64) * max(cutting.num_blocks for cutting in self.cuttings)
        cutting_numbers = self.cutting_of_group[group]
        by_cutting = cutting_numbers.argsort(kind="stable")
        for rows in np.split(by_cutting, np.flatnonzero(np.diff(cutting_numbers[by_cutting])) + 1):
            in_group = np.zeros(len(rows), np.int64)
            for name, cuts in self.cuttings[cutting_numbers[rows[0]]].cuts.items():
                if len(cuts):
                    in_group = in_group * (len(cuts) + 1) + cuts.searchsorted(
                        cells[name][rows], "right"
                    )
            numbers[rows] += in_group
        return numbers

    def describe(self) -> object:
        all_cuts = [[cuts.tolist() for cuts in cutting.cuts.values()] for cutting in self.cuttings]
        return [self.num_mixed, all_cuts, self.cutting_of_group.tolist()]


def cut_into_blocks(catalog: Catalog, buffer_bytes: int) -> Blocks:
    """Choose the blocks for a `shuffle_buffer`, or raise if it cannot hold two.

    They are for all the spec's fields, so that the option `outputs` changes no draw.
    """
    usage = Usage(catalog, catalog.fields.values())
    cutting_of_group = np.zeros(len(catalog.file_of_group), np.int64)
    for number, groups in enumerate(usage.groups_by_layout):
        cutting_of_group[groups] = number

    for least_entry_bytes in (min(USUAL_LEAST_BYTES, buffer_bytes // _ENTRIES_IN_SMALL_BUFFER), 0):
        shapes = EntryShapes(usage, least_entry_bytes)
        cuttings = [
            _choose_cutting(Cover(usage, usage.datasets, shapes, int(groups[0])), buffer_bytes)
            for groups in usage.groups_by_layout
        ]
        block_bytes = max(1, *(cutting.block_bytes for cutting in cuttings))
        num_in_buffer = buffer_bytes // block_bytes
        if num_in_buffer >= _FEWEST_BLOCKS:
            return Blocks(catalog, least_entry_bytes, cuttings, cutting_of_group, num_in_buffer)

    least = _FEWEST_BLOCKS * block_bytes
    raise SpecError(
        f"shuffle_buffer: {format_bytes(buffer_bytes)} cannot hold two blocks of samples that "
        f"share chunks, which take {format_bytes(block_bytes)} each. Give at least {least} bytes; "
        "ten times that or more mixes better."
    )


def _choose_cutting(cover: Cover, buffer_bytes: int) -> _Cutting:
    """Weigh reading again against mixing. If no block fits twice, give the smallest."""
    options = {name: _ways_to_cut(cover.possible_cuts(name)) for name in cover.corners}
    block_bytes, total_bytes = cover.count_bytes(dict(options))
    block_bytes = block_bytes.clip(min=1)
    rereading = total_bytes.clip(min=1) / max(1, total_bytes.flat[0])  # the first way cuts nothing
    num_in_buffer = buffer_bytes // block_bytes

    fits = num_in_buffer >= _FEWEST_BLOCKS
    is_thrifty = fits & (rereading <= _MOST_REREADING)
    if is_thrifty.any():
        mixing_cost = 1 + _BLOCKS_WORTH_A_REREADING / num_in_buffer.clip(min=1)
        cost = np.where(is_thrifty, rereading * mixing_cost, np.inf)
    elif fits.any():
        cost = np.where(fits, rereading, np.inf)
    else:
        cost = block_bytes
    best = np.unravel_index(cost.argmin(), cost.shape)
    cuts = {name: options[name][way] for name, way in zip(options, best, strict=True)}
    return _Cutting(cuts, int(block_bytes[best]), float(rereading[best]))


def _ways_to_cut(possible_cuts: Array) -> list[Array]:
    """Some ways to cut an axis into nearly equal ranges, from not at all to at every entry."""
    most_ranges = len(possible_cuts) + 1
    counts = []
    count = 1
    while count < most_ranges:
        counts.append(count)
        count += max(1, count // 3)
    counts.append(most_ranges)
    return [possible_cuts[np.arange(1, count) * most_ranges // count - 1] for count in counts]
