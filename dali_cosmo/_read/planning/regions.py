"""Cuts the whole region of a field into subvolumes of a bounded size, for work on every cell."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.geometry import Axis
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.planning.patches import PatchRule
from dali_cosmo._read.reader import Reader

Cells = tuple[int, ...]  # a number for each axis in space

_CUTOUT_READERS_KEPT = 256


class RegionSplit(NamedTuple):
    """How a grid of one shape is cut."""

    frames_per_read: int  # how many are best read at once
    subvolumes: list[tuple[Cells, Cells]]  # the corner and the shape of each


class RegionSplitter:
    """Covers a field with subvolumes that hold each frame once, however many windows it is in.

    A field that is divided by its mean has other values in each crop and window, so its subvolumes
    are those crops and windows.

    catalog             Its samples are the frames or windows, and its corners count the field's
                        own cells.
    grid_shapes         The shapes that the region has, which may differ between files.
    grid_of_trajectory  An index into `grid_shapes`, and into `splits`.
    cutout_reader       For a number of frames and a subvolume's shape: what reads those.
    """

    def __init__(
        self,
        catalog: Catalog,
        field: Field,
        reader: Reader,
        max_values: int,
        rule: PatchRule | None = None,
    ) -> None:
        self.field = field
        self._reader = reader
        self._max_values = max_values
        self._rule = rule
        has_time = bool(field.geometry.time)
        self.reads_whole_windows = has_time and field.divides_by_mean
        if not self.reads_whole_windows:
            catalog = catalog.frame_by_frame(has_time=has_time)
        self.catalog = dataclasses.replace(catalog, geometry=field.geometry)

        groups = np.arange(len(catalog.file_of_group))
        lengths = []
        for axis in field.geometry.space:
            _, length = axis.region_start_and_length(groups)
            lengths.append(np.broadcast_to(length, len(groups)))
        grids, grid_of_group = np.unique(np.transpose(lengths), return_inverse=True, axis=0)
        self.grid_shapes: list[Cells] = [tuple(grid) for grid in grids.tolist()]
        self.grid_of_trajectory: Array = grid_of_group.ravel()[catalog.trajectory_group]
        self.splits = [self._split(grid) for grid in self.grid_shapes]
        self.cutout_reader = functools.lru_cache(_CUTOUT_READERS_KEPT)(self._new_cutout_reader)

    def _new_cutout_reader(self, frames: int, shape: Cells) -> CutoutReader:
        geometry = self.field.geometry
        lengths = dict(zip(geometry.space_names, shape, strict=True))
        lengths["t"] = frames
        resized_axes = geometry.axes
        if self.reads_whole_windows:
            resized_axes = geometry.space
        field = self.field.with_axes(
            Axis(axis.name, axis.region, range(lengths[axis.name])) for axis in resized_axes
        )
        # Each worker reads subvolumes of its own, as if they were the rows of one batch.
        batch_size = self._reader.concurrency.workers
        return CutoutReader(field.cutout, self.catalog, self._reader, batch_size, self._rule)

    def _split(self, grid: Cells) -> RegionSplit:
        lengths = self._subvolume_lengths(grid)
        full_shape = [lengths[name] for name in self.field.geometry.space_names]
        starts = [range(0, size, length) for size, length in zip(grid, full_shape, strict=True)]
        subvolumes = []
        for corner in itertools.product(*starts):
            axes = zip(corner, full_shape, grid, strict=True)
            shape = tuple(min(length, size - start) for start, length, size in axes)
            subvolumes.append((corner, shape))
        return RegionSplit(lengths["t"], subvolumes)

    def _subvolume_lengths(self, grid: Cells) -> dict[str, int]:
        """By the axis's name. They are whole chunks, and the slowest axes are cut first."""
        geometry = self.field.geometry
        cutout = self.field.cutout
        lengths = {"t": 1}
        if self.field.divides_by_mean:
            for axis in geometry.space:
                lengths[axis.name] = axis.sample_length - 2 * axis.pad
            return lengths

        if geometry.time:
            lengths["t"] = len(geometry.time.region)
        for name, size in zip(geometry.space_names, grid, strict=True):
            lengths[name] = max(1, size)
        first_array = self.catalog.arrays[cutout.field_datasets.array_numbers[0, 0]]
        stored_axes = cutout.field_datasets.layouts[0].axes
        # From the end, since the chunk's shape is padded in front.
        chunk_lengths = dict(zip(stored_axes[::-1], first_array.padded_chunks[::-1], strict=False))
        for name in cutout.axis_order.replace("c", ""):
            values_per_plane = len(cutout.channels) * math.prod(lengths.values()) // lengths[name]
            chunk_length = chunk_lengths.get(name, 1)
            num_chunks = max(1, self._max_values // (values_per_plane * chunk_length))
            lengths[name] = min(lengths[name], num_chunks * chunk_length)
        return lengths
