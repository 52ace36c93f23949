"""Cuts cutouts into patches, and sorts their hyperslabs into the order of the files.

patch        A part of one sample's cutout, with all channels, usually sized for the CPU's cache.
chunk group  Patches that one thread reads together, since they share compressed chunks or adjoin in
             their file. So such a chunk is decoded once, and such rows are fetched in one call.
row          One sample: of the batch, but of a stored array in `chunk_row` and `rows_per_...`.
group        The catalog's: the samples of one file, or of one of the spec's `match` or `join`.

The axis "n" runs over an array's samples, and "c" over channels. A sample's cells on any other are
described by an `Axis` (see `_catalog/fields/geometry.py`).
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import MAX_NDIM, Array, address_of, c_strides, int64_array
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
from dali_cosmo._read.sources.converted import is_converted

_MAPPED_PATCH_BYTES = 2**18
_UNMAPPED_PATCH_BYTES = 2**21  # larger, since each patch takes at least one system call
MIN_PATCH_BYTES = 2**18


class PatchRule(NamedTuple):
    """What an engine (see `_engines/`) asks of the patches. By default they are only copied."""

    is_transformed: bool = False  # if so, those that need copying should fit the CPU's cache
    # The fewest cells on some axes, by name, since thinner patches would scatter the engine's
    # writes. It only guides the cuts: a patch may still be thinner.
    thinnest: Mapping[str, int] = {}
    is_whole: bool = False  # whether each must be a whole cutout, as for taking its mean
    crops_per_sample: int = 1  # in neighbouring rows


class _SortKey(Record):
    """A hyperslab's place in the order of reading. The first field counts most."""

    group: int  # of the catalog, numbered anew for each batch
    chunk_row: int  # on the sample axis
    chunk_column: int  # between which of the cuts it lies, on all other axes
    patch: int  # the same for the hyperslabs of one patch, and for no others


class _Settings(Record):
    """What the kernel `_make_patches` knows of the cutout."""

    itemsize: int
    shape: PerAxis
    sample_axis: int
    channel_axis: int
    patches_are_whole: int
    is_compressed: int
    views_fetched_together: int  # so that the bytes that their crops share are fetched once
    rows_per_fetch: int  # neighbouring samples of a file that are fetched in one call
    rows_per_chunk: Numbers  # for each group of the catalog
    num_groups: int


class Patcher:
    """Decides once where a cutout is cut, and then makes each batch's patches."""

    def __init__(
        self,
        cutout: Cutout,
        catalog: Catalog,
        arrays: Sequence[StoredArray],
        concurrency: Concurrency,
        batch_size: int,
        rule: PatchRule,
    ) -> None:
        """`arrays` has one of each kind among those that hold the cutout's bytes."""
        self._cutout = cutout
        self._rule = rule
        self._axis_index = cutout.field_datasets.hyperslab_dimension
        self._is_compressed = any(array.filters for array in arrays)
        self._is_chunked = any(array.chunks for array in arrays)

        shape = np.ones(MAX_NDIM, np.int64)
        shape[[self._axis_index[name] for name in cutout.axis_order]] = cutout.whole_shape
        self._cutout_bytes = int(shape.prod()) * cutout.dtype.itemsize
        self._strides_without_channels = strides_of(cutout, cutout.whole_shape)
        self._strides_without_channels[self._axis_index["c"]] = 0
        chunk_shapes = self._chunk_shapes(catalog)
        self._rows_per_chunk = chunk_shapes[..., self._axis_index["n"]].max(axis=1)

        usual_patch_bytes = _UNMAPPED_PATCH_BYTES
        if concurrency.is_mapped:  # the bytes mostly come from a mapped file or a cache
            usual_patch_bytes = _MAPPED_PATCH_BYTES
        thread_bytes = _bytes_per_thread(cutout, concurrency, batch_size)
        patch_bytes = thread_bytes
        if self._must_fit_cpu_cache(arrays, concurrency):
            patch_bytes = min(thread_bytes, usual_patch_bytes)

        self._edges: dict[int, Array] = {}  # the cells at which each axis is cut
        # h5py would reopen a virtual dataset's sources, and decode them, for every patch.
        is_costly_to_cut = any(obstacle_of(a) and not a.is_self_contained for a in arrays)
        if not rule.is_whole and not is_costly_to_cut:
            frame_step = max(catalog.timeline.steps)  # the largest of the spec's `frame_steps`
            self._edges = self._choose_edges(chunk_shapes, patch_bytes, thread_bytes, frame_step)

        rows_per_fetch = 1
        if not concurrency.is_mapped and not self._edges:
            rows_per_fetch = max(1, usual_patch_bytes // cutout.nbytes)
        self._settings = _Settings.new(
            itemsize=cutout.dtype.itemsize,
            shape=shape,
            sample_axis=self._axis_index["n"],
            channel_axis=self._axis_index["c"],
            patches_are_whole=rule.is_whole,
            is_compressed=self._is_compressed,
            views_fetched_together=1 if concurrency.is_mapped else rule.crops_per_sample,
            rows_per_fetch=rows_per_fetch,
            rows_per_chunk=address_of(self._rows_per_chunk),
            num_groups=len(chunk_shapes),
        )
        _make_patches.address()  # compile here, rather than on a reading thread

    def patches(
        self, hyperslabs: Hyperslabs, group_of_row: Array, batch_of_row: Array
    ) -> tuple[Hyperslabs, Array]:
        """The hyperslabs, cut and sorted, and the table of their patches."""
        for axis, edges in self._edges.items():
            origin: Any = 0
            if not self._is_chunked:  # then cut from the crop's corner, which keeps patches alike
                cells_before = hyperslabs["corner"][:, axis] * hyperslabs["step"][:, axis]
                origin = hyperslabs["start"][:, axis] - cells_before
            hyperslabs = cut(hyperslabs, axis, edges, origin)

        keys = self._sort_keys(hyperslabs, group_of_row, batch_of_row)
        order = np.lexsort((keys["patch"], keys["chunk_column"], keys["chunk_row"], keys["group"]))
        in_order = np.empty_like(hyperslabs)
        patches = np.empty(len(hyperslabs), Patch.dtype)
        num_patches = _make_patches(
            address_of(self._settings),
            address_of(hyperslabs),
            address_of(keys),
            address_of(order),
            len(hyperslabs),
            address_of(in_order),
            address_of(patches),
        )
        return in_order, patches[:num_patches]

    def _sort_keys(self, hyperslabs: Hyperslabs, group_of_row: Array, batch_of_row: Array) -> Array:
        keys = np.zeros(len(hyperslabs), _SortKey.dtype)
        rows = hyperslabs["row"].copy()
        starts = hyperslabs["start"]
        num_groups = len(self._rows_per_chunk)
        keys["group"] = (batch_of_row * num_groups + group_of_row)[rows]
        rows_per_chunk = self._rows_per_chunk[group_of_row[rows]]
        keys["chunk_row"] = starts[:, self._axis_index["n"]] // rows_per_chunk
        if self._is_chunked:
            column: Any = 0
            for axis, edges in self._edges.items():
                column = column * (len(edges) + 1) + edges.searchsorted(starts[:, axis], "right")
            keys["chunk_column"] = column
        # The patch's first byte in a batch of cutouts
        offsets = rows * self._cutout_bytes
        if not self._rule.is_whole:
            offsets += hyperslabs["corner"] @ self._strides_without_channels
        keys["patch"] = offsets
        return keys

    def _chunk_shapes(self, catalog: Catalog) -> Array:
        """For each group and dataset: the chunk's length on each of the field's axes."""
        cutout = self._cutout
        num_datasets = len(cutout.dataset_numbers)
        num_groups = len(cutout.field_datasets.array_numbers)
        shapes = np.ones((num_groups, num_datasets, MAX_NDIM), np.int64)
        if self._is_chunked:
            arrays = catalog.datasets_read_by(cutout)
            stored_shapes = int64_array([array.padded_chunks for array in arrays])
            for place, dataset in enumerate(cutout.dataset_numbers):
                field_axes = cutout.field_datasets.field_dimensions[dataset]
                shapes[:, place, field_axes] = stored_shapes[place::num_datasets]
        return shapes

    def _must_fit_cpu_cache(self, arrays: Sequence[StoredArray], concurrency: Concurrency) -> bool:
        """Whether patches are written and then read again, and not just used where they lie."""
        cutout = self._cutout
        is_any_converted = any(is_converted(array, cutout.convert_to) for array in arrays)
        layouts = cutout.field_datasets.layouts
        is_spread = self._is_chunked or any(layout.broadcast for layout in layouts)
        if concurrency.is_mapped and not is_any_converted and not is_spread:
            return False
        return self._rule.is_transformed or self._is_compressed

    def _choose_edges(
        self, chunk_shapes: Array, patch_bytes: int, thread_bytes: int, frame_step: int
    ) -> dict[int, Array]:
        """Cut between chunks, on the slowest axes first, until parts have about `patch_bytes`."""
        edges = {}
        part_bytes = self._cutout_bytes
        for name in self._cutout.axis_order.replace("c", ""):
            axis = self._cutout.axes[name]
            index = self._axis_index[name]
            step = axis.region.step

            wanted_cells = axis.sample_length
            if part_bytes >= 2 * patch_bytes:
                # The engine's least thickness holds, unless it would leave threads idle.
                cells_per_thread = axis.sample_length * thread_bytes // part_bytes
                fewest_cells = min(self._rule.thinnest.get(name, 1), cells_per_thread)
                wanted_cells = max(1, axis.sample_length * patch_bytes // part_bytes, fewest_cells)
            # Cut even small crops of compressed data, so that parts in one chunk can be grouped.
            may_share_chunks = self._is_compressed and axis.sample_length < len(axis.region)
            if wanted_cells >= axis.sample_length and not may_share_chunks:
                continue

            # Edges count stored cells: from the array's start if it is chunked, else the crop's.
            last_cell = (axis.offsets[-1] - axis.offsets[0]) * step
            if self._is_chunked:
                last_cell = axis.region[-1]
            elif axis.role == "time":
                last_cell = min(last_cell * frame_step, axis.region[-1])
            chunk_length = math.lcm(*set(chunk_shapes[..., index].ravel().tolist()))
            chunks_per_part = max(1, wanted_cells * step // chunk_length)
            thickness = min(chunks_per_part * chunk_length, last_cell + 1)
            edges[index] = np.arange(thickness, last_cell + 1, thickness)
            cells_per_part = min(axis.sample_length, math.ceil(thickness / step))
            part_bytes = part_bytes * cells_per_part // axis.sample_length
        return edges


def strides_of(cutout: Cutout, shape: Sequence[int]) -> Array:
    """The strides of a cutout of this shape, on a hyperslab's `MAX_NDIM` axes."""
    strides = np.zeros(MAX_NDIM, np.int64)
    axes = [cutout.field_datasets.hyperslab_dimension[name] for name in cutout.axis_order]
    strides[axes] = c_strides(shape, cutout.dtype.itemsize)
    return strides


def _bytes_per_thread(cutout: Cutout, concurrency: Concurrency, batch_size: int) -> int:
    """The largest patch that lets all threads work on one batch."""
    threads_per_row = math.ceil(concurrency.max_tasks / batch_size)
    patches_per_row = 1
    if threads_per_row > 1:
        patches_per_row = 2 * threads_per_row  # so that uneven ones can be balanced
    return max(cutout.nbytes // patches_per_row, MIN_PATCH_BYTES)


@Kernel
def _make_patches(
    settings: _Settings,
    hyperslabs: Hyperslab,
    keys: _SortKey,
    order: Numbers,
    count: int,
    in_order: Hyperslab,
    patches: Patch,
) -> int:
    """Copy the hyperslabs in this order, and begin a patch at each new key. Counts the patches."""
    num_patches = 0
    previous = 0  # the first hyperslab of the latest patch
    for place in range(count):
        index = order[place]
        if num_patches == 0 or keys[index].patch != keys[previous].patch:
            patch = patches[num_patches]
            _begin_patch(patch, hyperslabs[index], settings)
            patch.begins_chunk_group = num_patches == 0 or not _belong_together(
                settings, hyperslabs[previous], keys[previous], hyperslabs[index], keys[index]
            )
            num_patches += 1
            previous = index
        memcpy(in_order[place].at, hyperslabs[index].at, Hyperslab.dtype.itemsize)
        in_order[place].patch = num_patches - 1
    return num_patches


@helper
def _begin_patch(patch: Patch, hyperslab: Hyperslab, settings: _Settings) -> None:
    """Give a patch the cells of its first hyperslab, with all channels."""
    patch.row = hyperslab.row
    nbytes = settings.itemsize
    for axis in range(MAX_NDIM):
        if settings.patches_are_whole or axis == settings.channel_axis:
            patch.corner[axis] = 0
            patch.shape[axis] = settings.shape[axis]
        else:
            patch.corner[axis] = hyperslab.corner[axis]
            patch.shape[axis] = hyperslab.count[axis]
        nbytes *= patch.shape[axis]
    patch.bytes = nbytes


@helper
def _belong_together(
    settings: _Settings, first: Hyperslab, first_key: _SortKey, second: Hyperslab, key: _SortKey
) -> Any:
    """Whether the patches that two hyperslabs begin are in one chunk group."""
    if first_key.group != key.group or first_key.chunk_column != key.chunk_column:
        return False
    rows_together = settings.views_fetched_together
    if rows_together > 1 and first.row // rows_together == second.row // rows_together:
        return True
    # Uncut crops may lie in any chunks, so of those group only chunks that hold several samples.
    rows_per_chunk = settings.rows_per_chunk[key.group % settings.num_groups]
    may_share_chunks = settings.is_compressed and (
        not settings.patches_are_whole or rows_per_chunk > 1
    )
    if may_share_chunks and first_key.chunk_row == key.chunk_row:
        return True
    sample = second.start[settings.sample_axis]
    is_next_sample = sample == first.start[settings.sample_axis] + 1
    return is_next_sample and sample % settings.rows_per_fetch > 0
