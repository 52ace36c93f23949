"""Counts the bytes of the entries that lie under ranges of corners.

An axis is divided into such ranges by *cuts*: the first corner of every range but the first.
Windows and crops reach past their corners, so neighbouring ranges need some entries both:

    entries   |   0   |   1   |   2   |   3   |   4   |
    range 0   corners---------|overhang
    range 1                   corners---------|overhang

Blocks are chosen by these counts, so they may not change between releases.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._read.cache.entry_shapes import EntryGrid
from dali_cosmo._read.cache.usage import AxisUse, Corners, DatasetUse

NO_CUTS = int64_array([])

_MUCH_SMALLER = 64  # times
_MOST_RUNS = 16

Ways = Mapping[str, Sequence[Array]]  # by the axis's name: some choices of cuts


class Covered(NamedTuple):
    """Bytes of entries. Each array has a dimension for each axis, with a value for each way."""

    largest: Array  # under one combination of ranges
    total: Array  # under all, with what they share counted again


class Cover:
    """The entries of some datasets, in a group and in all others of its layout."""

    def __init__(self, corners: Corners, datasets: Sequence[tuple[DatasetUse, EntryGrid]]) -> None:
        self.corners = corners
        self._datasets = datasets

    def all_bytes(self) -> float:
        """The bytes of all entries that the group's samples can need."""
        return self.measure({})[1]

    def measure(self, cuts: Mapping[str, Array]) -> tuple[float, float]:
        """As `measure_all`, for one way of cutting. Axes that are not named stay whole."""
        largest, total = self.measure_all(
            {name: [cuts.get(name, NO_CUTS)] for name in self.corners}
        )
        return float(largest.item()), float(total.item())

    def measure_all(self, ways: Ways) -> Covered:
        """Measure every combination of the ways to cut each axis."""
        shape = [len(choices) for choices in ways.values()]
        covered = Covered(np.zeros(shape), np.zeros(shape))
        for dataset, grid in self._datasets:
            counts = [self._count_entries(dataset, grid, name, ways[name]) for name in ways]
            fixed_bytes = float(grid.entry_bytes * _count_fixed_entries(dataset, grid))
            for nbytes, by_axis in zip(covered, zip(*counts, strict=True), strict=True):
                nbytes += functools.reduce(np.multiply.outer, by_axis) * fixed_bytes
        return covered

    def possible_cuts(self, name: str) -> Array:
        """The corners at which an entry begins, in the dataset whose entries are longest."""
        corners = self.corners[name]
        candidates = []
        for dataset, grid in self._datasets:
            for axis, edges in zip(dataset.axes, grid.edges, strict=True):
                if axis.name == name and axis.scale:
                    corners_before = -(
                        (corners.start * axis.scale - edges) // (corners.step * axis.scale)
                    )
                    is_inside = (corners_before > 0) & (corners_before < len(corners))
                    cuts = corners.start + np.unique(corners_before[is_inside]) * corners.step
                    candidates.append((grid.entry_bytes, cuts))
        # A small dataset costs little to read again, so its long entries do not count.
        largest = max((entry_bytes for entry_bytes, _ in candidates), default=0)
        all_cuts = [
            cuts for entry_bytes, cuts in candidates if entry_bytes * _MUCH_SMALLER >= largest
        ]
        return min(all_cuts, key=len, default=NO_CUTS)

    def _count_entries(
        self, dataset: DatasetUse, grid: EntryGrid, name: str, choices: Sequence[Array]
    ) -> tuple[Array, Array]:
        """For each way to cut an axis: the most entries under one range, and their sum."""
        corners = self.corners[name]
        most = np.ones(len(choices))
        sums = np.ones(len(choices))  # a dataset that lacks the axis stays in the buffer
        for axis, edges in zip(dataset.axes, grid.edges, strict=True):
            if axis.name != name or not axis.scale:
                continue
            for way, cuts in enumerate(choices):
                firsts = np.append(corners[0], cuts)
                lasts = np.append(cuts - corners.step, corners[-1])
                counts = _count_under(axis, edges, firsts, lasts, corners.step)
                most[way] = counts.max()
                sums[way] = counts.sum()
        return most, sums


class OrderedPass(NamedTuple):
    """What a pass through the stored order takes, with a buffer of some size."""

    working_bytes: float  # that must stay in it
    rereading: float  # how many times it then reads each entry


def plan_ordered_pass(
    cover: Cover, ordered_axes: str, most_bytes: float, batch_size: int = 1
) -> OrderedPass | None:
    """Find the least rereading for which no more than so many bytes must stay.

    Neighbours share entries on some first axis. The pass comes back to those only after it has been
    through all of each later axis. If that is too much, only a batch's neighbours share on it, and
    the next axis is tried. The corners on other than the `ordered_axes` come in no order. None if
    not even those fit.
    """
    all_bytes = max(1, cover.all_bytes())
    cuts: dict[str, Array] = {}
    working_bytes, total = cover.measure(cuts)
    later_visits = math.prod(len(corners) for corners in cover.corners.values())
    for name, corners in cover.corners.items():
        if name not in ordered_axes:
            break
        later_visits //= len(corners)
        step = max(1, batch_size // later_visits) * corners.step
        cuts_of_batches = np.arange(corners.start + step, corners.stop, step)
        each_corner = np.arange(corners.start + corners.step, corners.stop, corners.step)
        working_bytes, total_if_unshared = cover.measure(cuts | {name: each_corner})
        if total_if_unshared <= total:
            cuts[name] = each_corner
            continue
        working_bytes, _ = cover.measure(cuts | {name: cover.possible_cuts(name)})
        if working_bytes <= most_bytes:
            break
        cuts[name] = cuts_of_batches
        working_bytes, total = cover.measure(cuts)
    if working_bytes > most_bytes:
        return None
    return OrderedPass(working_bytes, total / all_bytes)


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
