"""Cuts cutouts into patches, and sorts their boxes into the order of the files.

patch   A part of one sample's cutout, with all its channels, usually sized for the CPU's cache.
bundle  Patches that one thread reads together, as they share compressed chunks or adjoin in a file.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import RANK, Array, address_of, c_strides, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.cutout import Cutout
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, memcpy
from dali_cosmo._jit.translate import helper
from dali_cosmo._read.concurrency import Concurrency
from dali_cosmo._read.kernel.records import Hyperslab, Patch, PerAxis
from dali_cosmo._read.planning.hyperslabs import Hyperslabs, cut
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._read.supplier import is_converted

_MAPPED_PATCH_BYTES = 2**18
_UNMAPPED_PATCH_BYTES = 2**21  # larger, since each patch takes at least one system call
LEAST_PATCH_BYTES = 2**18


class PatchRule(NamedTuple):
    """What an engine asks of the patches. By default they are only copied to their places."""

    is_transformed: bool = False  # if so, those that need copying should fit the CPU's cache
    thinnest: Mapping[str, int] = {}  # the fewest cells on some axes
    is_whole: bool = False  # whether each must be a whole cutout


class _Settings(Record):
    itemsize: int
    row_axis: int
    channel_axis: int
    is_whole: int
    is_filtered: int
    rows_at_once: int  # neighbouring rows of a file that are fetched in one call
    rows_per_chunk: Numbers  # for each group
    groups: int
    shape: PerAxis


class Patcher:
    def __init__(
        self,
        cutout: Cutout,
        catalog: Catalog,
        holders: Sequence[StoredArray],
        concurrency: Concurrency,
        batch_size: int,
        rule: PatchRule,
    ) -> None:
        self._cutout, self._rule, self._place = cutout, rule, cutout.stored.table_axis
        self._is_filtered = any(holder.filters for holder in holders)
        self._is_chunked = any(holder.chunks for holder in holders)
        shape = np.ones(RANK, np.int64)
        shape[[self._place[axis] for axis in cutout.order]] = cutout.whole_shape
        self._whole_bytes = int(shape.prod()) * cutout.dtype.itemsize
        self._cell_strides = strides_of(cutout, cutout.whole_shape)
        self._cell_strides[self._place["c"]] = 0
        chunks = self._chunks(catalog)
        self._rows_per_chunk = chunks[..., self._place["n"]].max(1)
        patch_bytes = _MAPPED_PATCH_BYTES if concurrency.is_mapped else _UNMAPPED_PATCH_BYTES
        is_plain = not any(is_converted(holder, cutout.read_as) for holder in holders)
        is_spread = self._is_chunked or any(form.broadcast for form in cutout.stored.forms)
        lies_ready = is_plain and concurrency.is_mapped and not is_spread
        is_bounded = not lies_ready and (rule.is_transformed or self._is_filtered)
        threads_per_row = -(-concurrency.most_slices // batch_size)
        share = max(cutout.nbytes // threads_per_row // min(2, threads_per_row), LEAST_PATCH_BYTES)
        target = min(share, patch_bytes) if is_bounded else share
        cuts = self._cuts(chunks, share, target, max(catalog.timeline.steps))
        # Such data is not cut: h5py would reopen its source files and decode them for every patch.
        is_opaque = any(obstacle_of(each) and not each.is_self_contained for each in holders)
        self._edges = {} if rule.is_whole or is_opaque else dict(cuts)
        self._settings = _Settings.holding(
            itemsize=cutout.dtype.itemsize,
            row_axis=self._place["n"],
            channel_axis=self._place["c"],
            is_whole=rule.is_whole,
            is_filtered=self._is_filtered,
            rows_at_once=1
            if concurrency.is_mapped or self._edges
            else max(1, patch_bytes // cutout.nbytes),
            rows_per_chunk=address_of(self._rows_per_chunk),
            groups=len(chunks),
            shape=shape,
        )
        _gather.address()

    def _chunks(self, catalog: Catalog) -> Array:
        """For each group and dataset: the chunk's size on each of the cutout's axes."""
        cutout = self._cutout
        chunks = np.ones((len(cutout.stored.arrays), len(cutout.datasets), RANK), np.int64)
        if self._is_chunked:
            stored = integers([array.chunks_of_sources for array in catalog.arrays_of(cutout)])
            for at, dataset in enumerate(cutout.datasets):
                chunks[:, at, cutout.stored.fills[dataset]] = stored[at :: len(cutout.datasets)]
        return chunks

    def _cuts(
        self, chunks: Array, share: int, target: int, frame_step: int
    ) -> Iterator[tuple[int, Array]]:
        """Between chunks, and on the slowest axes first. `share` is the most for one thread."""
        cutout, size = self._cutout, self._whole_bytes
        for axis in (cutout.axes[name] for name in cutout.order.replace("c", "")):
            place, step, cells = self._place[axis.name], axis.cells.step, axis.crop
            span = (axis.taken[-1] - axis.taken[0]) * step
            span = min(span * frame_step, axis.cells[-1]) if axis.role == "time" else span
            extent = (axis.cells[-1] if self._is_chunked else span) + 1
            if size >= 2 * target:
                least = self._rule.thinnest.get(axis.name, 1)
                cells = max(1, axis.crop * target // size, min(least, axis.crop * share // size))
            # Cut even small crops of compressed data, so that parts in one chunk can be bundled.
            if cells < axis.crop or (self._is_filtered and axis.crop < len(axis.cells)):
                grain = math.lcm(*set(chunks[..., place].ravel().tolist()))
                thickness = min(max(1, cells * step // grain) * grain, extent)
                size = size * min(axis.crop, -(-thickness // step)) // axis.crop
                yield place, np.arange(thickness, extent, thickness)

    def patches(
        self, hyperslabs: Hyperslabs, groups: Array, batches: Array
    ) -> tuple[Hyperslabs, Array]:
        """The boxes, cut and sorted, and their patches. The other arguments go by the row."""
        for axis, edges in self._edges.items():
            # With no chunks to respect, cut from the crop's corner, which keeps patches alike.
            corner = (
                hyperslabs["start"][:, axis]
                - hyperslabs["corner"][:, axis] * hyperslabs["step"][:, axis]
            )
            hyperslabs = cut(hyperslabs, axis, edges, 0 if self._is_chunked else corner)
        row = hyperslabs["row"].copy()
        keys = offset, block, chunk_row, group = np.zeros((4, len(hyperslabs)), np.int64)
        offset += row * self._whole_bytes  # the same for all the boxes of a patch
        if not self._rule.is_whole:
            offset += hyperslabs["corner"] @ self._cell_strides
        for axis, edges in self._edges.items() if self._is_chunked else ():
            block[:] = block * (len(edges) + 1) + edges.searchsorted(
                hyperslabs["start"][:, axis], "right"
            )
        chunk_row += hyperslabs["start"][:, self._place["n"]] // self._rows_per_chunk[groups[row]]
        group += (batches * len(self._rows_per_chunk) + groups)[row]
        order, in_order = np.lexsort(keys), np.empty_like(hyperslabs)
        patches = np.empty(len(hyperslabs), Patch.dtype)
        tables = map(address_of, (self._settings, hyperslabs, keys, order, in_order, patches))
        return in_order, patches[: _gather(*tables, len(hyperslabs))]


def strides_of(cutout: Cutout, shape: Sequence[int]) -> Array:
    """Those of a cutout of this shape, on the axes of a box."""
    strides, places = np.zeros(RANK, np.int64), cutout.stored.table_axis
    strides[[places[axis] for axis in cutout.order]] = c_strides(shape, cutout.dtype.itemsize)
    return strides


@Kernel
def _gather(
    own: _Settings,
    hyperslabs: Hyperslab,
    keys: Numbers,
    order: Numbers,
    to: Hyperslab,
    patches: Patch,
    count: int,
) -> int:
    """Copy the boxes in this order, and give the number of patches that they begin."""
    made = first = 0  # the first box of the latest patch
    for place in range(count):
        number = order[place]
        if not made or keys[number] != keys[first]:
            _begin(patches[made], hyperslabs[number], own)
            is_bundled = made and _is_bundled(own, hyperslabs, keys, count, first, number)
            patches[made].begins_chunk_group = not is_bundled
            made, first = made + 1, number
        memcpy(to[place].at, hyperslabs[number].at, Hyperslab.dtype.itemsize)
        to[place].patch = made - 1
    return made


@helper
def _begin(patch: Patch, hyperslab: Hyperslab, own: _Settings) -> None:
    size, patch.row = own.itemsize, hyperslab.row
    for a in range(RANK):
        is_whole = own.is_whole or a == own.channel_axis
        patch.corner[a] = 0 if is_whole else hyperslab.corner[a]
        patch.shape[a] = own.shape[a] if is_whole else hyperslab.count[a]
        size *= patch.shape[a]
    patch.bytes = size


@helper
def _is_bundled(
    own: _Settings, hyperslabs: Hyperslab, keys: Numbers, count: int, one: int, other: int
) -> Any:
    """Whether the patch that the other box begins is read together with that of the first."""
    blocks, chunk_rows = Numbers(keys.at + 8 * count), Numbers(keys.at + 16 * count)
    groups = Numbers(keys.at + 24 * count)
    if blocks[one] != blocks[other] or groups[one] != groups[other]:
        return False
    # Uncut crops may lie in any chunks, so of those bundle only chunks that hold several samples.
    may_share = not own.is_whole or own.rows_per_chunk[groups[other] % own.groups] > 1
    if own.is_filtered and may_share and chunk_rows[one] == chunk_rows[other]:
        return True
    row = hyperslabs[other].start[own.row_axis]
    return row == hyperslabs[one].start[own.row_axis] + 1 and row % own.rows_at_once > 0
