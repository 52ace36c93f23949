"""Estimates the bytes that a sample reads or decodes by itself, beside those that it needs.

The ratio of the two is the *amplification*. It comes from chunks that hold more than the sample,
and, where files are not mapped, from gaps between a crop's rows that are too short to skip.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, c_strides, pad_to_rank
from dali_cosmo._read.cache.usage import (
    Corners,
    DatasetUse,
    Leaf,
    Usage,
    is_read_in_whole_chunks,
    layout_of,
)
from dali_cosmo._read.codecs.registry import part_decoder
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._sampling import randomness
from dali_cosmo._storage.fetch import GAP

_SAMPLES_TRIED = 32
_SOURCES_TRIED = 16  # of a virtual dataset
_CORNERS_TRIED = 64  # on each axis
_USUAL_BLOSC_BLOCK = 2**19  # only a chunk's own header tells


class SampleBytes(NamedTuple):
    """What an average sample takes from one dataset. Both count decoded bytes."""

    needed: float
    read: float
    example: Leaf  # the array in which most is read in vain

    @property
    def amplification(self) -> float:
        return self.read / self.needed


def estimate_sample_bytes(
    usage: Usage, dataset: DatasetUse, *, is_mapped: bool, is_tiled: bool
) -> SampleBytes | None:
    """Average over samples from all over the split. None if the dataset has no stored bytes."""
    catalog = usage.catalog
    spread = np.linspace(0, len(catalog.trajectory_group) - 1, _SAMPLES_TRIED).astype(np.int64)
    groups, counts = np.unique(catalog.trajectory_group[spread], return_counts=True)
    by_layout: dict[Hashable, SampleBytes] = {}
    estimates = []
    weights = []
    for group, count in zip(groups.tolist(), counts.tolist(), strict=True):
        leaves = list(usage.leaves(dataset, group, most=_SOURCES_TRIED))
        all_bytes = sum(leaf.array.nbytes for leaf in leaves)
        for leaf in leaves:
            layout = layout_of(leaf.array)
            if layout not in by_layout:
                by_layout[layout] = _estimate_in_leaf(
                    leaf, usage.corners(group, is_tiled), is_mapped
                )
            estimates.append(by_layout[layout])
            weights.append(count * leaf.array.nbytes / all_bytes)
    if not estimates:
        return None

    # A sample may lie in several sources, and then needs more than is in any one.
    array = catalog.arrays[dataset.array_numbers[groups[0]]]
    pairs = zip(dataset.axes, pad_to_rank(array.shape, 1), strict=True)
    cells = math.prod(min(len(axis.offsets_read), length) for axis, length in pairs)
    needed = cells * estimates[0].example.array.dtype.itemsize
    amplifications = [estimate.amplification for estimate in estimates]
    amplification = 1 + float(np.average(np.subtract(amplifications, 1), weights=weights))
    worst = max(estimates, key=lambda estimate: estimate.amplification)
    return SampleBytes(needed, needed * amplification, worst.example)


def _estimate_in_leaf(leaf: Leaf, corners: Corners, is_mapped: bool) -> SampleBytes:
    array = leaf.array
    itemsize = array.dtype.itemsize
    chunk_shape = pad_to_rank(array.chunks or array.shape, 1)
    all_offsets = []
    chunk_counts = []
    for axis, chunk_length, length in zip(
        leaf.axes, chunk_shape, pad_to_rank(array.shape, 1), strict=True
    ):
        offsets = axis.offsets_read[:length]  # a pad repeats cells, and a source may hold only some
        all_offsets.append(offsets)
        count = _count_chunks(axis.starts(corners), offsets, chunk_length)
        chunk_counts.append(min(count, math.ceil(length / chunk_length)))
    needed = itemsize * math.prod(len(offsets) for offsets in all_offsets)

    if not is_read_in_whole_chunks(array):
        if is_mapped:
            return SampleBytes(needed, needed, leaf)
        gap = GAP
        excess_per_run = 0
    elif not obstacle_of(array) and part_decoder(array.filters, array.chunk_bytes):
        gap = _USUAL_BLOSC_BLOCK
        excess_per_run = _USUAL_BLOSC_BLOCK
    else:
        return SampleBytes(needed, math.prod(chunk_counts) * array.chunk_bytes, leaf)

    # In each chunk, cells are read in runs. A run grows axis by axis until it meets a wide gap.
    run_bytes: float = itemsize
    num_runs = 1.0
    strides = c_strides(chunk_shape, itemsize)
    for offsets, count, stride in reversed(
        list(zip(all_offsets, chunk_counts, strides, strict=True))
    ):
        cells_in_chunk = len(offsets) / count
        if cells_in_chunk <= 1:
            continue
        stride *= int(offsets[-1] - offsets[0]) // (len(offsets) - 1)
        if num_runs == 1 and stride - run_bytes <= gap:
            run_bytes += (cells_in_chunk - 1) * stride
        else:
            num_runs *= cells_in_chunk
    bytes_per_chunk = min(
        num_runs * (run_bytes + excess_per_run), math.prod(chunk_shape) * itemsize
    )
    return SampleBytes(needed, max(needed, math.prod(chunk_counts) * bytes_per_chunk), leaf)


def _count_chunks(starts: range, offsets: Array, chunk_length: int) -> float:
    """The mean number of chunks that a sample touches on one axis."""
    key = randomness.make_key("amplification")
    tried = randomness.hash_counters(np.array([key], np.uint64), np.arange(_CORNERS_TRIED))
    first_cells = starts.start + (tried % np.uint64(len(starts))).astype(np.int64) * starts.step
    if np.diff(offsets).max(initial=0) <= chunk_length:  # no chunk is skipped
        last_chunks = (first_cells + offsets[-1]) // chunk_length
        first_chunks = (first_cells + offsets[0]) // chunk_length
        return float((last_chunks - first_chunks).mean() + 1)
    chunks = (first_cells[:, None] + offsets) // chunk_length
    return float(np.count_nonzero(np.diff(chunks)) / _CORNERS_TRIED + 1)
