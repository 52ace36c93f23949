"""Cuts the whole region of a field into *blocks* of a bounded size, for work on every cell."""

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

Cells = tuple[int, ...]  # on each axis in space


class RegionSplit(NamedTuple):
    """How one grid is cut."""

    frames: int  # that are best read at once
    blocks: list[tuple[Cells, Cells]]  # the corner and the sizes of each


class RegionSplitter:
    """The blocks hold each frame once, however many windows it is in.

    A field that is divided by its mean has other values in each crop and window, so its blocks are
    those.
    """

    def __init__(
        self,
        catalog: Catalog,
        field: Field,
        reader: Reader,
        most_values: int,
        rule: PatchRule | None = None,
    ) -> None:
        self._rule = rule
        self.field, self._reader, self._most_values = field, reader, most_values
        self.goes_by_windows = bool(field.geometry.time) and field.divides_by_mean
        if not self.goes_by_windows:
            catalog = catalog.frame_by_frame(has_time=bool(field.geometry.time))
        # Its samples are those frames or windows, and its corners count the field's own cells.
        self.catalog = dataclasses.replace(catalog, geometry=field.geometry)
        groups = np.arange(len(catalog.file_of_group))
        extents = [np.broadcast_to(a.bounds(groups)[1], len(groups)) for a in field.geometry.space]
        grids, numbers = np.unique(np.transpose(extents), return_inverse=True, axis=0)
        self.grids: list[Cells] = list(map(tuple, grids.tolist()))
        self.grid_of: Array = numbers.ravel()[catalog.group]  # each trajectory
        self.cuttings = list(map(self._cutting, self.grids))
        self.cutouts = functools.lru_cache(256)(self._new_cutouts)

    def _new_cutouts(self, frames: int, sizes: Cells) -> CutoutReader:
        geometry = self.field.geometry
        counts = {"t": frames} | dict(zip(geometry.names, sizes, strict=True))
        axes = geometry.space if self.goes_by_windows else geometry.axes
        field = self.field.with_axes(Axis(a.name, a.cells, range(counts[a.name])) for a in axes)
        return CutoutReader(
            field.cutout, self.catalog, self._reader, self._reader.concurrency.workers, self._rule
        )

    def _cutting(self, grid: Cells) -> RegionSplit:
        sizes = self._sizes(grid)
        spans = (
            [(at, min(sizes[name], extent - at)) for at in range(0, extent, sizes[name])]
            for name, extent in zip(self.field.geometry.names, grid, strict=True)
        )
        blocks = (zip(*each, strict=True) for each in itertools.product(*spans))
        return RegionSplit(sizes["t"], [(corner, own) for corner, own in blocks])

    def _sizes(self, grid: Cells) -> dict[str, int]:
        """Whole chunks, with the slowest axes cut first."""
        geometry, cutout = self.field.geometry, self.field.cutout
        if self.field.divides_by_mean:
            return {"t": 1} | {axis.name: axis.crop - 2 * axis.pad for axis in geometry.space}
        sizes = {"t": len(geometry.time.cells) if geometry.time else 1}
        sizes |= {name: max(1, extent) for name, extent in zip(geometry.names, grid, strict=True)}
        stored = self.catalog.arrays[cutout.stored.arrays[0, 0]].chunks_of_sources
        chunks = dict(zip(cutout.stored.forms[0].axes[::-1], stored[::-1], strict=False))
        for name in cutout.order.replace("c", ""):
            layer = len(cutout.channels) * math.prod(sizes.values()) // sizes[name]
            chunk = chunks.get(name, 1)
            sizes[name] = min(sizes[name], max(1, self._most_values // (layer * chunk)) * chunk)
        return sizes
