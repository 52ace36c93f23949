"""Fills entries whose channels are stored last, but in a chunk each, as h5py chooses by default.

To scatter each such chunk into the entry would write one value at a time, and every cache line once
for each channel. So the read kernel gathers a part with its channels first, and this kernel then
interleaves them in one pass.
"""

from typing import Any

import numpy as np

from dali_cosmo._arrays import MAX_NDIM
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, load, on_stack, store
from dali_cosmo._jit.translate import helper
from dali_cosmo._read.kernel.copy import offset_of, split_into_runs
from dali_cosmo._read.kernel.records import Patch, PerAxis

MOST_CHANNELS = 8
ITEMSIZES = (1, 2, 4, 8)

# For each of an array's axes: the patch's. Axis 0 stays padding, and the last comes next.
CHANNELS_FIRST = (0, *range(2, MAX_NDIM), 1)
_CHANNEL_AXIS = CHANNELS_FIRST[-1]
_VECTOR_BYTES = 16


class Interleaving(Record):
    """Where the patches of one fill go."""

    targets: Numbers  # an address for each patch, by its `row`
    strides: PerAxis  # of the entries, on the patches' axes


@Kernel
def interleave_patch(
    job: Interleaving, patch: Patch, _views_will_last: int, *, dtype: np.dtype[Any], channels: int
) -> None:
    """Write one patch to its entry. It is a `Destination.transform`."""
    if not patch.at:
        return
    shape = Numbers(on_stack(8 * MAX_NDIM))  # of one channel
    for axis in range(MAX_NDIM):
        shape[axis] = patch.shape[axis]
    shape[_CHANNEL_AXIS] = 1
    run_length, run_axis, num_planes = split_into_runs(
        shape, job.strides, channels * dtype.itemsize, patch.strides, dtype.itemsize
    )
    for plane in range(num_planes):
        source_plane = patch.address + offset_of(plane, shape, patch.strides, run_axis)
        target_plane = job.targets[patch.row] + offset_of(plane, shape, job.strides, run_axis)
        for run in range(shape[run_axis]):
            source = source_plane + run * patch.strides[run_axis]
            target = target_plane + run * job.strides[run_axis]
            _interleave_run(
                target, source, patch.strides[_CHANNEL_AXIS], run_length, dtype, channels
            )


@helper
def _interleave_run(
    target: int, source: int, channel_stride: int, length: int, dtype: np.dtype[Any], channels: int
) -> None:
    lanes = _VECTOR_BYTES // dtype.itemsize
    cell_bytes = channels * dtype.itemsize
    in_vectors = length - length % lanes
    for cell in range(0, in_vectors, lanes):
        first = source + cell * dtype.itemsize
        store(target + cell * cell_bytes, _load_interleaved(first, channel_stride, dtype, channels))
    for cell in range(in_vectors, length):
        for channel in range(channels):
            value = load(source + channel * channel_stride + cell * dtype.itemsize, dtype)
            store(target + cell * cell_bytes + channel * dtype.itemsize, value)


def _load_interleaved(address: Any, stride: Any, dtype: np.dtype[Any], channels: int) -> Any:
    """Load a vector of each channel, and give one with the channels of each cell side by side."""
    lanes = _VECTOR_BYTES // dtype.itemsize
    vectors = [load(address + channel * stride, dtype, lanes) for channel in range(channels)]
    joined_lanes = lanes
    while len(vectors) > 1:  # join them end to end, in pairs
        if len(vectors) % 2:
            vectors.append(vectors[-1])
        joined_lanes *= 2
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [first.shuffle(list(range(joined_lanes)), second) for first, second in pairs]
    order = [channel * lanes + cell for cell in range(lanes) for channel in range(channels)]
    return vectors[0].shuffle(order)
