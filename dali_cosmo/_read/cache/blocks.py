"""Cuts each group's samples and crops into *blocks*: sets that need the same entries.

A block is a range of corners on each axis: some rows, some first frames, some corners of crops.
Small blocks mix better, and large ones read less twice, where they overhang (see `cover.py`). What
is chosen here decides the order of a `shuffle_buffer`, so it may not change between releases.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._errors import SpecError, format_bytes
from dali_cosmo._read.cache.cover import NO_CUTS, Cover
from dali_cosmo._read.cache.entry_shapes import USUAL_LEAST_BYTES, EntryShapes
from dali_cosmo._read.cache.usage import DatasetUse, Usage

_FEWEST_BLOCKS = 2  # one to draw from, and one that is read ahead
_SHARE_READ_AHEAD = 0.25
_ENTRIES_IN_SMALL_BUFFER = 64  # small entries are merged only as far as leaves room for so many
_MOST_REREADING = 2  # times the data; smaller blocks are taken only if nothing larger fits
_BLOCKS_WORTH_A_REREADING = 2  # with only so many in the buffer, mixing is as bad as reading twice


class _Cutting(NamedTuple):
    """How the groups of one layout are cut."""

    cuts: dict[str, Array]  # by the axis's name
    num_in_buffer: int  # of the largest blocks
    least_buffer_bytes: int
    rereading: float  # the bytes of all blocks together, over those of the entries
    own_bytes: float  # of all the entries of one group
    common_bytes: float  # of those that all groups share

    @property
    def num_blocks(self) -> int:
        return math.prod(len(cuts) + 1 for cuts in self.cuts.values())


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """A catalog's blocks, for a buffer of one size. This is `_sampling/buffered.py`'s `Blocks`."""

    catalog: Catalog
    least_entry_bytes: int
    cuttings: list[_Cutting]
    cutting_of_group: Array
    count: int  # including any blocks of which the split has no sample
    num_mixed: int
    num_read_ahead: int
    rereading: float  # how many times an epoch reads each entry

    def number(self, index: Array, corner: Array) -> Array:
        group, cells, _ = self.catalog.stored_corners_of(index, corner)
        numbers = group.astype(np.int64) * max(cutting.num_blocks for cutting in self.cuttings)
        cutting_numbers = self.cutting_of_group[group]
        by_cutting = cutting_numbers.argsort(kind="stable")
        for rows in np.split(by_cutting, np.flatnonzero(np.diff(cutting_numbers[by_cutting])) + 1):
            in_group = np.zeros(len(rows), np.int64)
            for name, cuts in self.cuttings[cutting_numbers[rows[0]]].cuts.items():
                if len(cuts):
                    in_group *= len(cuts) + 1
                    in_group += cuts.searchsorted(cells[name][rows], "right")
            numbers[rows] += in_group
        return numbers

    def describe(self) -> object:
        all_cuts = [[cuts.tolist() for cuts in cutting.cuts.values()] for cutting in self.cuttings]
        return [self.num_mixed, all_cuts, self.cutting_of_group.tolist()]


def cut_into_blocks(
    catalog: Catalog, buffer_bytes: int, keeps_samples_whole: bool = False
) -> Blocks:
    """Choose the blocks for a `shuffle_buffer`, or raise if it cannot hold two.

    They are for all the spec's fields, so that the option `outputs` changes no draw.
    """
    usage = Usage(catalog, catalog.fields.values())
    axes_to_cut = "nt" if keeps_samples_whole else "ntxyz"
    for least_entry_bytes in (min(USUAL_LEAST_BYTES, buffer_bytes // _ENTRIES_IN_SMALL_BUFFER), 0):
        shapes = EntryShapes(usage, least_entry_bytes)
        try:
            cuttings = [
                _choose_cutting(usage, shapes, int(groups[0]), buffer_bytes, axes_to_cut)
                for groups in usage.groups_by_layout
            ]
        except OverflowError as error:
            raise SpecError(f"shuffle_buffer: {error}. Leave it out.") from None
        if min(cutting.num_in_buffer for cutting in cuttings) >= _FEWEST_BLOCKS:
            return _make_blocks(usage, least_entry_bytes, cuttings, buffer_bytes)

    least = max(cutting.least_buffer_bytes for cutting in cuttings)
    reason = " With `views`, a block holds whole samples." if keeps_samples_whole else ""
    raise SpecError(
        f"shuffle_buffer: {format_bytes(buffer_bytes)} cannot hold two blocks of samples that "
        f"share chunks.{reason} Give at least {least} bytes ({format_bytes(least)}); to mix "
        "samples that are stored in order, 32 times that."
    )


def _make_blocks(
    usage: Usage, least_entry_bytes: int, cuttings: list[_Cutting], buffer_bytes: int
) -> Blocks:
    cutting_of_group = np.zeros(len(usage.catalog.file_of_group), np.int64)
    count = 0
    all_bytes = max(cutting.common_bytes for cutting in cuttings)
    bytes_reread = 0.0
    for number, groups in enumerate(usage.groups_by_layout):
        cutting = cuttings[number]
        cutting_of_group[groups] = number
        count += len(groups) * cutting.num_blocks
        all_bytes += len(groups) * cutting.own_bytes
        bytes_reread += len(groups) * cutting.own_bytes * (cutting.rereading - 1)

    num_in_buffer = min(cutting.num_in_buffer for cutting in cuttings)
    num_read_ahead = math.ceil(num_in_buffer * _SHARE_READ_AHEAD)
    num_mixed = min(count, num_in_buffer - num_read_ahead)
    if all_bytes <= buffer_bytes:
        num_mixed = count
        bytes_reread = 0
    return Blocks(
        catalog=usage.catalog,
        least_entry_bytes=least_entry_bytes,
        cuttings=cuttings,
        cutting_of_group=cutting_of_group,
        count=count,
        num_mixed=num_mixed,
        num_read_ahead=min(count, num_read_ahead),
        rereading=1 + bytes_reread / max(1, all_bytes),
    )


def _choose_cutting(
    usage: Usage, shapes: EntryShapes, group: int, buffer_bytes: int, axes_to_cut: str
) -> _Cutting:
    """Weigh reading again against mixing. If no block fits twice, give the smallest."""
    corners = usage.corners(group)
    datasets = [(dataset, shapes.grid_of(dataset, group)) for dataset in usage.datasets]
    common = [pair for pair in datasets if _is_common(pair[0])]
    if len(common) == len(datasets):
        common = []
    common_cover = Cover(corners, common)
    own_cover = Cover(corners, [pair for pair in datasets if not common or not _is_common(pair[0])])

    ways = {name: [NO_CUTS] for name in corners}
    for name in corners.keys() & axes_to_cut:
        ways[name] = _ways_to_cut(own_cover.possible_cuts(name))
    own_bytes, total_bytes = (nbytes.clip(min=1) for nbytes in own_cover.measure_all(ways))
    rereading = total_bytes / total_bytes.flat[0]  # the first way cuts nothing
    # Either each block has its part of what is common, or all of that stays.
    common_bytes = common_cover.all_bytes()
    block_bytes = own_bytes + common_cover.measure_all(ways).largest
    num_in_buffer = np.maximum(
        buffer_bytes // block_bytes, (buffer_bytes - common_bytes) // own_bytes
    )
    least_bytes = np.minimum(
        _FEWEST_BLOCKS * block_bytes, _FEWEST_BLOCKS * own_bytes + common_bytes
    )

    fits = num_in_buffer >= _FEWEST_BLOCKS
    is_thrifty = fits & (rereading <= _MOST_REREADING)
    if is_thrifty.any():
        mixing_cost = 1 + _BLOCKS_WORTH_A_REREADING / num_in_buffer.clip(min=1)
        cost = np.where(is_thrifty, rereading * mixing_cost, np.inf)
    elif fits.any():
        cost = np.where(fits, rereading, np.inf)
    else:
        cost = least_bytes
    best = np.unravel_index(cost.argmin(), cost.shape)
    return _Cutting(
        cuts={name: ways[name][way] for name, way in zip(ways, best, strict=True)},
        num_in_buffer=int(num_in_buffer[best]),
        least_buffer_bytes=int(least_bytes[best]),
        rereading=float(rereading[best]),
        own_bytes=float(total_bytes.flat[0]),
        common_bytes=common_bytes,
    )


def _is_common(dataset: DatasetUse) -> bool:
    """Whether all samples have the same values there, as for a mask in a file of its own."""
    has_rows_or_frames = any(axis.name in ("n", "t") for axis in dataset.axes)
    return not has_rows_or_frames and np.ptp(dataset.array_numbers) == 0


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
