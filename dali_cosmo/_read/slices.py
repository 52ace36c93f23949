"""Shares a table of boxes among threads.

patch   A part of one sample's cutout, with all its channels, usually sized for the CPU's cache.
bundle  Patches that one thread reads together, as they share compressed chunks or adjoin in a file.
slice   One thread's task: whole bundles, read in one call of a kernel.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import RANK, Array, c_strides, integers, padded
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.cutout import Cutout
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.virtual import FILLS
from dali_cosmo._read.boxes import Boxes, cut, in_datasets, in_sources
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.records import Patch
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._read.supplier import is_converted, needs_python
from dali_cosmo._storage.last_check import LastCheck

_MAPPED_PATCH_BYTES = 2**19
_UNMAPPED_PATCH_BYTES = 2**21  # larger, since each patch takes at least one system call
_LEAST_PATCH_BYTES = 2**18
_LEAST_SLICE_BYTES = 2**20  # below this, Python's overhead outweighs the kernel's work
_WAITS_PER_SLICE = 6  # small bundles per slice on slow storage; fewer would contend for the GIL
_SLICES_PER_CHECK = 3  # with fewer to each file, they do better to check their own at once
_MOST_SLICE_BYTES_IN_PYTHON = 2**22


class Slice(NamedTuple):
    boxes: Boxes
    patches: Array  # all patches of the batch; `boxes["patch"]` indexes them
    largest_bundle: int  # in bytes
    # With the slices that share it. Without it, the slice checks its own files.
    last_check: tuple[LastCheck, list[Any]] | None = None


class PatchRule(NamedTuple):
    """What an engine asks of the patches. By default they are only copied to their places."""

    is_finished: bool = False  # if so, those that need copying should fit the CPU's cache
    thinnest: Mapping[str, int] = {}  # the fewest cells on some axes
    is_whole: bool = False  # whether each must be a whole cutout


class Slicer:
    def __init__(
        self, cutout: Cutout, catalog: Catalog, reader: Reader, batch_size: int, rule: PatchRule
    ) -> None:
        self._cutout, self._reader, self._pace, self._rule = cutout, reader, reader.pace, rule
        self._place = place = cutout.stored.table_axis
        holders = catalog.holders_of(cutout)
        self._is_filtered = any(holder.filters for holder in holders)
        self._is_chunked = any(holder.chunks for holder in holders)
        self._needs_python = True in [needs_python(holder, cutout.dtype) for holder in holders]
        self._shape, self.strides = np.ones(RANK, np.int64), np.zeros(RANK, np.int64)
        own = [place[axis] for axis in cutout.order]
        self._shape[own] = cutout.shape
        self.strides[own] = c_strides(cutout.shape, cutout.dtype.itemsize)
        self._cell_strides = self.strides * (np.arange(RANK) != place["c"])
        chunks = np.ones((len(cutout.stored.arrays), len(cutout.datasets), RANK), np.int64)
        if self._is_chunked:
            stored = integers(list(map(_chunks_of, catalog.arrays_of(cutout)))).reshape(
                chunks.shape
            )
            for at, dataset in enumerate(cutout.datasets):
                chunks[:, at, cutout.stored.fills[dataset]] = stored[:, at]
        self._rows_per_chunk = chunks[..., place["n"]].max(1)
        self._patch_bytes = _MAPPED_PATCH_BYTES if self._pace.is_mapped else _UNMAPPED_PATCH_BYTES
        is_plain = not any(is_converted(holder, cutout.dtype) for holder in holders)
        lies_ready = is_plain and self._pace.is_mapped and not (self._is_chunked or cutout.runs[1:])
        is_bounded = not lies_ready and (rule.is_finished or self._is_filtered)
        # Such data is not cut: h5py would reopen its source files and decode them for every patch.
        is_opaque = any(obstacle_of(each) and not each.is_self_contained for each in holders)
        cuts = self._cuts(chunks, batch_size, is_bounded)
        self._edges = {} if rule.is_whole or is_opaque else dict(cuts)

    def _cuts(
        self, chunks: Array, batch_size: int, is_bounded: bool
    ) -> Iterator[tuple[int, Array]]:
        """Where to cut cutouts into patches: between chunks, and on the slowest axes first."""
        cutout, size = self._cutout, self._cutout.nbytes
        threads_per_row = -(-self._pace.most_slices // batch_size)
        share = max(size // threads_per_row // min(2, threads_per_row), _LEAST_PATCH_BYTES)
        target = min(share, self._patch_bytes) if is_bounded else share
        for axis in (cutout.axes[name] for name in cutout.order.replace("c", "")):
            place, step = self._place[axis.name], axis.cells.step
            # With no chunks to respect, cuts count from the cutout's corner.
            span = (axis.taken[-1] - axis.taken[0]) * step
            extent = (axis.cells[-1] if self._is_chunked else span) + 1
            cells = axis.crop
            if size >= 2 * target:
                least = self._rule.thinnest.get(axis.name, 1)
                cells = max(1, axis.crop * target // size, min(least, axis.crop * share // size))
            # Cut even small crops of compressed data, so that parts in one chunk can be bundled.
            if cells < axis.crop or (self._is_filtered and axis.crop < len(axis.cells)):
                grain = math.lcm(*set(chunks[..., place].ravel().tolist()))
                thickness = min(max(1, cells * step // grain) * grain, extent)
                size = size * min(axis.crop, -(-thickness // step)) // axis.crop
                yield place, np.arange(thickness, extent, thickness)

    def slices(self, boxes: Boxes, groups: Array) -> list[Slice]:
        """`groups` gives the catalog's group (file or match) for each row of the batch."""
        for axis, edges in self._edges.items():
            # With no chunks to respect, cut from the crop's corner, which keeps patches alike.
            corner = boxes["start"][:, axis] - boxes["corner"][:, axis] * boxes["step"][:, axis]
            boxes = cut(boxes, axis, edges, 0 if self._is_chunked else corner)
        boxes, patches = self._in_patches(boxes, groups[boxes["row"]])
        boxes = in_sources(in_datasets(boxes, self._cutout), self._reader.mosaics)
        bundles = np.flatnonzero(patches["begins_bundle"])
        sizes = np.add.reduceat(patches["bytes"], bundles)
        first_boxes = boxes["patch"].searchsorted(bundles)
        ends = sizes.cumsum()
        numbers = (ends - sizes) * self._count(int(ends[-1]), len(ends)) // ends[-1]
        if limit := self._pace.files_per_slice:
            files = self._pace.file_of[boxes["holder"]]
            numbers += (np.diff(files, prepend=files[0]) != 0).cumsum()[first_boxes] // limit
        cuts = [0, *first_boxes[1:][numbers[1:] != numbers[:-1]].tolist(), len(boxes)]
        largest = int(sizes.max())
        slices = [Slice(boxes[a:b], patches, largest) for a, b in itertools.pairwise(cuts)]
        files = set(self._pace.file_of[boxes["holder"]].tolist()) if self._pace.is_waiting else ()
        if not files or len(files) * _SLICES_PER_CHECK > len(slices):
            return slices
        shared = LastCheck(len(slices)), slices
        return [Slice(own.boxes, patches, largest, shared) for own in slices]

    def _count(self, total_bytes: int, bundles: int) -> int:
        if self._pace.is_waiting:
            count = max(total_bytes // _LEAST_PATCH_BYTES, -(-bundles // _WAITS_PER_SLICE))
            count = min(self._pace.most_slices, count)
        else:
            work = total_bytes * (4 if self._is_filtered else 1)
            count = min(self._pace.threads, max(1, work // _LEAST_SLICE_BYTES))
        return max(count, total_bytes // _MOST_SLICE_BYTES_IN_PYTHON * self._needs_python)

    def _in_patches(self, boxes: Boxes, group: Array) -> tuple[Boxes, Array]:
        """Sort the boxes into file order, and give them with a table of their patches."""
        cutout = self._cutout
        rows_per_chunk = self._rows_per_chunk[group]
        layer = boxes["start"][:, self._place["n"]] // rows_per_chunk
        block = np.zeros(len(boxes), np.int64)
        for axis, edges in self._edges.items() if self._is_chunked else ():
            block = block * (len(edges) + 1) + edges.searchsorted(boxes["start"][:, axis], "right")
        offset = boxes["row"] * cutout.nbytes
        if not self._rule.is_whole:
            offset += boxes["corner"] @ self._cell_strides
        keys = np.array([offset, block, layer, group])
        order = np.lexsort(keys)
        boxes, keys = boxes.take(order), keys[:, order]
        changes = np.ones((4, len(boxes)), np.int64)
        changes[:, 1:] = keys[:, 1:] - keys[:, :-1]
        boxes["patch"] = (changes[0] != 0).cumsum() - 1
        firsts = np.flatnonzero(changes[0])

        patches, first = np.zeros(len(firsts), Patch.dtype), boxes.take(firsts)
        patches["row"] = first["row"]
        if self._rule.is_whole:
            patches["shape"] = self._shape
        else:
            channels = self._place["c"]
            patches["corner"], patches["shape"] = first["corner"], first["count"]
            patches["corner"][:, channels], patches["shape"][:, channels] = 0, self._shape[channels]
        patches["bytes"] = patches["shape"].prod(1) * cutout.dtype.itemsize

        _, new_block, layers_on, new_group = changes[:, firsts]
        is_joined = (new_group == 0) & (new_block == 0)
        shares_chunks = layers_on == 0 if self._is_filtered else False
        if (
            self._rule.is_whole
        ):  # uncut crops may lie in any chunks, so bundle only multi-sample chunks
            shares_chunks &= rows_per_chunk[order[firsts]] > 1
        is_next_row = False
        if not self._pace.is_mapped and not self._edges:
            rows_at_once = max(1, self._patch_bytes // cutout.nbytes)
            row = first["start"][:, self._place["n"]]
            is_next_row = (np.diff(row, prepend=row[0]) == 1) & (row % rows_at_once > 0)
        patches["begins_bundle"] = ~(is_joined & (shares_chunks | is_next_row))
        return boxes, patches


def _chunks_of(array: StoredArray) -> tuple[int, ...]:
    """A virtual dataset counts as chunked like the source of its first mapping."""
    if array.mappings is None or not array.sources:
        return padded(array.chunks, 1)
    chunks = np.ones(RANK, np.int64)
    chunks[array.mappings[0, FILLS]] = padded(array.sources[0].chunks, 1)
    return (1, *chunks[1:].tolist())
