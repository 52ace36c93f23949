"""Shares a table of boxes among threads.

tile    A part of one sample's window, with all its channels, usually sized for the CPU cache.
        (The spec's `tiles`, which are evaluation crops, are something else.)
bundle  Tiles that one thread reads together, as they share compressed chunks or adjoin in a file.
slice   One thread's task: whole bundles, read in one call of a kernel.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, c_strides, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.geometry import Axis
from dali_cosmo._formats.stored_array import RANK, StoredArray, padded
from dali_cosmo._formats.virtual import FILLS
from dali_cosmo._read.boxes import Reads, cut, in_datasets, in_sources
from dali_cosmo._read.last_check import LastCheck
from dali_cosmo._read.reader import Reader, is_converted
from dali_cosmo._read.tables import TILE

_MAPPED_TILE_BYTES = 2**19
_UNMAPPED_TILE_BYTES = 2**21  # larger, since each tile takes at least one system call
_LEAST_TILE_BYTES = 2**18
_LEAST_SLICE_BYTES = 2**20  # below this, Python's overhead outweighs the kernel's work
_WAITS_PER_SLICE = 6  # small bundles per slice on slow storage; fewer would contend for the GIL
_SLICES_PER_CHECK = 3  # with fewer to each file, they do better to check their own at once
_MOST_SLICE_BYTES_IN_PYTHON = 2**22
_LEAST_OUTPUT_RUN = 512  # bytes


class Slice(NamedTuple):
    reads: Reads
    tiles: Array  # all tiles of the batch; `reads["tile"]` indexes them
    largest_bundle: int  # in bytes
    # With the slices that share it. Without it, the slice checks its own files.
    last_check: tuple[LastCheck, list[Any]] | None = None


class Slicer:
    """Cuts a field's boxes into slices. `turned` lists the fused kernel's outputs, if any."""

    def __init__(
        self,
        field: Field,
        catalog: Catalog,
        reader: Reader,
        batch_size: int,
        turned: Sequence[Field],
    ) -> None:
        self._turned, is_turned = turned, bool(turned)
        self._field, self._reader, place = field, reader, field.table_axis
        arrays = catalog.arrays_of(field)
        holders = [holder for array in arrays for holder in array.sources or [array]]
        self._is_filtered = any(holder.filters for holder in holders)
        self.needs_python = True in [reader.needs_python(h, field.window_dtype) for h in holders]
        is_plain = not any(is_converted(holder, field.window_dtype) for holder in holders)
        self._is_whole = is_turned and field.divides_by_mean
        self._shape, self.window_strides = np.ones(RANK, np.int64), np.zeros(RANK, np.int64)
        own = [place[axis] for axis in field.window_axes]
        self._shape[own] = field.window_shape
        self.window_strides[own] = c_strides(field.window_shape, field.window_dtype.itemsize)
        self._spatial_strides = self.window_strides * (np.arange(RANK) != place["c"])

        used = sorted({run.dataset for run in field.runs})
        stored = integers([_chunks_of(array) for array in arrays]).reshape(-1, len(used), RANK)
        chunks = np.ones_like(stored)
        for at, dataset in enumerate(used):
            chunks[:, at, field.fills[dataset]] = stored[:, at]
        self._rows_per_chunk = chunks[..., place["n"]].max(1)
        self._is_chunked = any(holder.chunks for holder in holders)
        self._tile_bytes = _MAPPED_TILE_BYTES if reader.is_mapped else _UNMAPPED_TILE_BYTES
        is_in_one_piece = is_plain and reader.is_mapped and not (self._is_chunked or field.runs[1:])
        is_bounded = not is_in_one_piece and (is_turned or self._is_filtered)
        # Such data is not cut: h5py would reopen its source files and decode them for every tile.
        is_opaque = any(h.route.name == "h5py" and not h.is_self_contained for h in holders)
        cuts = self._cuts(self._axes(catalog), chunks, batch_size, is_bounded)
        self._edges = {} if self._is_whole or is_opaque else dict(cuts)

    def _axes(self, catalog: Catalog) -> list[Axis]:
        """The window's axes other than the channels, the slowest first."""
        field, frames = self._field, catalog.timeline.cells
        if not self._is_chunked:  # then cuts count from the window's first frame
            frames = frames[: field.frames[-1] + 1]
        axes = {axis.name: axis for axis in field.geometry.axes}
        axes["t"] = Axis("t", frames, len(field.frames), is_periodic=False)
        return [axes[name] for name in field.window_axes if name != "c"]

    def _cuts(
        self, axes: Sequence[Axis], chunks: Array, batch_size: int, is_bounded: bool
    ) -> Iterator[tuple[int, Array]]:
        """Where to cut windows into tiles: between chunks, and on the slowest axes first."""
        field, reader, size = self._field, self._reader, self._field.window_bytes
        threads_per_row = -(-reader.most_slices // batch_size)
        share = max(size // threads_per_row // min(2, threads_per_row), _LEAST_TILE_BYTES)
        target = min(share, self._tile_bytes) if is_bounded else share
        for axis in axes:
            place = field.table_axis[axis.name]
            step, extent = axis.cells.step, axis.cells[-1] + 1
            cells = axis.crop
            if size >= 2 * target:
                least = max(_least_thickness(each, axis.name) for each in self._turned or [field])
                cells = max(1, axis.crop * target // size, min(least, axis.crop * share // size))
            # Cut even small crops of compressed data, so that parts in one chunk can be bundled.
            if cells < axis.crop or (self._is_filtered and axis.crop < len(axis.cells)):
                grain = math.lcm(*set(chunks[..., place].ravel().tolist()))
                thickness = min(max(1, cells * step // grain) * grain, extent)
                size = size * min(axis.crop, -(-thickness // step)) // axis.crop
                yield place, np.arange(thickness, extent, thickness)

    def slices(self, reads: Reads, groups: Array) -> list[Slice]:
        """`groups` gives the catalog's group (file or match) for each row of the batch."""
        for axis, edges in self._edges.items():
            # With no chunks to respect, cut from the crop's corner, which keeps tiles alike.
            corner = reads["start"][:, axis] - reads["corner"][:, axis] * reads["step"][:, axis]
            reads = cut(reads, axis, edges, 0 if self._is_chunked else corner)
        reads, tiles = self._tiled(reads, groups[reads["row"]])
        reads = in_sources(in_datasets(reads, self._field), self._reader.mosaics)
        bundles = np.flatnonzero(tiles["begins_bundle"])
        sizes = np.add.reduceat(tiles["bytes"], bundles)
        first_boxes = reads["tile"].searchsorted(bundles)
        ends = sizes.cumsum()
        numbers = (ends - sizes) * self._count(int(ends[-1]), len(ends)) // ends[-1]
        if limit := self._reader.files_per_slice:
            files = self._reader.file_of[reads["holder"]]
            numbers += (np.diff(files, prepend=files[0]) != 0).cumsum()[first_boxes] // limit
        cuts = [0, *first_boxes[1:][numbers[1:] != numbers[:-1]].tolist(), len(reads)]
        largest = int(sizes.max())
        parts = [Slice(reads[a:b], tiles, largest) for a, b in itertools.pairwise(cuts)]
        reader = self._reader
        if not reader.is_waiting or len(reader.files_in(reads)) * _SLICES_PER_CHECK > len(parts):
            return parts
        shared = LastCheck(len(parts)), parts
        return [Slice(part.reads, tiles, largest, shared) for part in parts]

    def _count(self, total_bytes: int, bundles: int) -> int:
        if self._reader.is_waiting:
            count = max(total_bytes // _LEAST_TILE_BYTES, -(-bundles // _WAITS_PER_SLICE))
            count = min(self._reader.most_slices, count)
        else:
            work = total_bytes * (4 if self._is_filtered else 1)
            count = min(self._reader.threads, max(1, work // _LEAST_SLICE_BYTES))
        return max(count, total_bytes // _MOST_SLICE_BYTES_IN_PYTHON * self.needs_python)

    def _tiled(self, reads: Reads, group: Array) -> tuple[Reads, Array]:
        """Sort the boxes into file order, and give them with a table of their tiles."""
        field = self._field
        rows_per_chunk = self._rows_per_chunk[group]
        layer = reads["start"][:, field.table_axis["n"]] // rows_per_chunk
        block = np.zeros(len(reads), np.int64)
        for axis, edges in self._edges.items() if self._is_chunked else ():
            block = block * (len(edges) + 1) + edges.searchsorted(reads["start"][:, axis], "right")
        part = reads["row"] * field.window_bytes
        if not self._is_whole:
            part += reads["corner"] @ self._spatial_strides
        keys = np.array([part, block, layer, group])
        order = np.lexsort(keys)
        reads, keys = reads.take(order), keys[:, order]
        changes = np.ones((4, len(reads)), np.int64)
        changes[:, 1:] = keys[:, 1:] - keys[:, :-1]
        reads["tile"] = (changes[0] != 0).cumsum() - 1
        firsts = np.flatnonzero(changes[0])

        tiles, first = np.zeros(len(firsts), TILE), reads.take(firsts)
        tiles["row"] = first["row"]
        if self._is_whole:
            tiles["shape"] = self._shape
        else:
            channels = field.table_axis["c"]
            tiles["corner"], tiles["shape"] = first["corner"], first["count"]
            tiles["corner"][:, channels], tiles["shape"][:, channels] = 0, self._shape[channels]
        tiles["bytes"] = tiles["shape"].prod(1) * field.window_dtype.itemsize

        _, new_block, layers_on, new_group = changes[:, firsts]
        is_joined = (new_group == 0) & (new_block == 0)
        shares_chunks = layers_on == 0 if self._is_filtered else False
        if self._is_whole:  # uncut crops may lie in any chunks, so bundle only multi-sample chunks
            shares_chunks &= rows_per_chunk[order[firsts]] > 1
        is_next_row = False
        if not self._reader.is_mapped and not self._edges:
            rows_at_once = max(1, self._tile_bytes // field.window_bytes)
            row = first["start"][:, field.table_axis["n"]]
            is_next_row = (np.diff(row, prepend=row[0]) == 1) & (row % rows_at_once > 0)
        tiles["begins_bundle"] = ~(is_joined & (shares_chunks | is_next_row))
        return reads, tiles


def _chunks_of(array: StoredArray) -> tuple[int, ...]:
    """A virtual dataset counts as chunked like the source of its first mapping."""
    if array.mappings is None or not array.sources:
        return padded(array.chunks, 1)
    chunks = np.ones(RANK, np.int64)
    chunks[array.mappings[0, FILLS]] = padded(array.sources[0].chunks, 1)
    return (1, *chunks[1:].tolist())


def _least_thickness(field: Field, name: str) -> int:
    """The fewest cells of a tile on this axis; a thinner tile would scatter the output's writes."""
    names, fastest = field.geometry.names, field.layout.replace("c", "")[-1]
    feeding = {fastest}
    if fastest != "t":
        feeding = {names[each.sources[names.index(fastest)]] for each in field.geometry.symmetries}
    cell = field.dtype.itemsize * (len(field.picks) if field.layout.endswith("c") else 1)
    return 16 * -(-_LEAST_OUTPUT_RUN // (16 * cell)) if name in feeding else 1
