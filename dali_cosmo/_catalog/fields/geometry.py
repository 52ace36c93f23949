"""Says which stored cells make a sample: the region, the crop, the pad and the symmetries.

On each axis, the spec's `region` selects some of the stored cells, as a slice would. A sample is a
crop of those, which begins at a *corner*. A field may add a pad on both sides of the crop:

    stored    . . . . . . . . . . . .
    region        # # # # # # # # #
    crop              c c c c
    with pad        p c c c c p

The region and the crop count the cells of the *base grid*. A field with `resolution: 2` has two
cells for each of those, on each spatial axis. On t, the corner is the first frame of a window.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._catalog.checks.shapes import Shapes
from dali_cosmo._errors import SpecError
from dali_cosmo._sampling.symmetry import Symmetry, generate_symmetries
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import SPACE, select_cells


@dataclasses.dataclass(frozen=True, eq=False)
class GroupRegions:
    """Each group's region on an axis where the groups' grids differ, on the base grid."""

    starts: Array
    lengths: Array


class Axis(NamedTuple):
    """An axis in space or time, and the cells that a sample takes on it."""

    name: str  # t, x, y or z
    region: range  # the stored cells of the region; if grids differ, a range that spans them all
    offsets: Sequence[int]  # the region's cells in a sample, from its corner; a pad starts below 0
    is_periodic: bool = False  # whether a pad wraps around, rather than repeating the edge
    crop_may_wrap: bool = False  # whether a crop may begin at any cell, and wrap around
    resolution: int = 1
    pad: int = 0  # on each side
    # False only after `uncropped`. Then `offsets` counts from the start of the region.
    follows_corner: bool = True
    group_regions: GroupRegions | None = None  # set if the region differs between groups

    @property
    def role(self) -> Literal["space", "time"]:
        """Space or time. Only space is cropped at random, wraps around, or has symmetries."""
        return "space" if self.name in SPACE else "time"

    @property
    def sample_length(self) -> int:
        """The number of cells in a sample, including the pad."""
        return len(self.offsets)

    def region_start_and_length(self, groups: Any) -> tuple[Any, Any]:
        """Return the region's first stored cell, and its number of cells.

        They are plain integers if all groups agree. Otherwise they are those of `groups`, which
        may be any NumPy index.
        """
        regions = self.group_regions
        if regions is None:
            return self.region.start, len(self.region)
        return regions.starts[groups] * self.resolution, regions.lengths[groups] * self.resolution

    @property
    def fewest_cells(self) -> int:
        """The length of the region in the group where it is shortest."""
        _, lengths = self.region_start_and_length(slice(None))
        return int(np.min(lengths))

    def of_group(self, group: int) -> "Axis":
        """Return the axis with the region of just one group."""
        start, length = self.region_start_and_length(group)
        step = self.region.step
        cells = range(int(start), int(start + length * step), step)
        return self._replace(region=cells, group_regions=None)

    def for_field(self, resolution: int, pad: int) -> "Axis":
        """Convert an axis of the base grid to a field's own cells, and add the field's pad."""
        # The step needs no scaling: the spec refuses a `resolution` beside a step in space.
        cells = range(
            self.region.start * resolution, self.region.stop * resolution, self.region.step
        )
        offsets = range(-pad, self.sample_length * resolution + pad)
        return self._replace(region=cells, offsets=offsets, resolution=resolution, pad=pad)

    def uncropped(self) -> "Axis":
        """Return the axis with the whole region, and its pad, in each sample.

        This serves to read whole samples, and the DALI engine where it crops only after reading.
        """
        offsets = range(-self.pad, len(self.region) + self.pad)
        return self._replace(offsets=offsets, follows_corner=False)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The axes of a sample, and the symmetries that may be applied to it.

    The catalog's geometry has only the spatial axes, on the base grid. A field's geometry counts
    that field's own cells, and has its pad and its time axis.
    """

    axes: tuple[Axis, ...]  # in the order t, x, y, z
    extents: dict[str, int]  # for every stored spatial axis: its least length in any group
    fixed_cells: dict[str, int]  # the stored axes that `region` fixes at one cell, and that cell
    symmetries: tuple[Symmetry, ...]  # the identity is the first
    coordinate_signs: Mapping[str, int]  # -1 for an axis along which the files' coordinates fall

    @functools.cached_property
    def space(self) -> tuple[Axis, ...]:
        """The spatial axes. Corners and symmetries have an entry for each, in this order."""
        return tuple(axis for axis in self.axes if axis.role == "space")

    @property
    def space_names(self) -> str:
        """The letters of the spatial axes."""
        return "".join(axis.name for axis in self.space)

    @property
    def time(self) -> Axis | None:
        """The time axis, if there is one."""
        for axis in self.axes:
            if axis.role == "time":
                return axis
        return None

    def for_field(
        self, resolution: int, pads: Mapping[str, int], time_axis: Axis | None
    ) -> "Geometry":
        """Convert the catalog's geometry to that of a field."""
        axes = [axis.for_field(resolution, pads[axis.name]) for axis in self.space]
        if time_axis is not None:
            axes.insert(0, time_axis)
        return dataclasses.replace(
            self,
            axes=tuple(axes),
            extents={name: extent * resolution for name, extent in self.extents.items()},
            fixed_cells={name: cell * resolution for name, cell in self.fixed_cells.items()},
        )


def fit_geometry(
    schema: Schema, split: str, shapes: Shapes, coordinate_signs: Mapping[str, int]
) -> Geometry:
    """Make the catalog's geometry from the spec and the stored shapes, or raise if they clash."""
    axes = tuple(_fit_axis(schema, split, name, shapes) for name in schema.space)
    extents = {name: min(shapes.extents(name)) for name in schema.stored_space}
    fixed_cells = {}
    for name, region in schema.region.items():
        if name in SPACE and isinstance(region, int):
            fixed_cells[name] = region % extents[name]  # a negative index counts from the end
    keys = schema.symmetry
    _require_permutable(axes, keys.permute)
    symmetries = generate_symmetries(schema.space, keys.flip, keys.permute, keys.proper)
    return Geometry(axes, extents, fixed_cells, symmetries, coordinate_signs)


def _require_permutable(axes: Sequence[Axis], permute: str) -> None:
    """Raise unless the axes that a symmetry may swap have the same crop and the same step."""
    swapped = [axis for axis in axes if axis.name in permute]
    if len({(axis.sample_length, axis.region.step) for axis in swapped}) > 1:
        sizes = ", ".join(
            f"{axis.name} has {axis.sample_length} cells at step {axis.region.step}"
            for axis in swapped
        )
        raise SpecError(
            f"symmetry.permute: {permute!r} needs axes of equal size and step, but {sizes}. Crop "
            "them alike, or permute fewer."
        )


def _fit_axis(schema: Schema, split: str, name: str, shapes: Shapes) -> Axis:
    """Apply the region and the crop to one spatial axis of every distinct grid in the files."""
    region = schema.region.get(name)
    # The keys of `grid[name]` are the lengths of that grid's datasets, on the base grid.
    cells_by_grid = [select_cells(region or [0, None], max(grid[name])) for grid in shapes.grids]
    most_cells = max(len(cells) for cells in cells_by_grid)
    given_crop = schema.crop_on(name)
    crop = given_crop or most_cells
    if crop > most_cells:
        in_region = " in the region" if region else ""
        raise SpecError(
            f"crop: {crop} does not fit on {name}, which has {most_cells} cells{in_region}. Crop "
            f"to {most_cells} or fewer."
        )
    is_periodic = _wraps_around(schema, split, name, shapes, cells_by_grid)

    cells = cells_by_grid[0]
    group_regions = None
    if any(grid_cells != cells for grid_cells in cells_by_grid):
        starts = int64_array([grid_cells.start for grid_cells in cells_by_grid])
        lengths = int64_array([len(grid_cells) for grid_cells in cells_by_grid])
        group_regions = GroupRegions(starts[shapes.grid_of_group], lengths[shapes.grid_of_group])
        last_stop = max(grid_cells.stop for grid_cells in cells_by_grid)
        cells = range(int(starts.min()), last_stop, cells.step)
    return Axis(
        name=name,
        region=cells,
        offsets=range(crop),
        is_periodic=is_periodic,
        crop_may_wrap=is_periodic and bool(given_crop),  # without a crop, nothing shifts
        group_regions=group_regions,
    )


def _wraps_around(
    schema: Schema, split: str, name: str, shapes: Shapes, cells_by_grid: Sequence[range]
) -> bool:
    """Whether an axis is `periodic`, and its region spans the whole box in every dataset.

    Raises if the top-level `region` contradicts `periodic`.
    """
    if name not in schema.periodic_axes:
        return False
    extents_not_spanned = []
    for cells, grid in zip(cells_by_grid, shapes.grids, strict=True):
        extents = grid[name]  # several, if the grid's datasets differ outside the region
        if any(extent != len(cells) * cells.step for extent in extents):
            extents_not_spanned.append(max(extents))
    if not extents_not_spanned:
        return True
    if name in schema.split(split).region:
        return False  # a split may take a part of a periodic box, and that part has edges
    raise SpecError(
        f"periodic: {name} can wrap around only if the region holds all its "
        f"{max(extents_not_spanned)} cells, at a step that divides them, but region.{name} is "
        f"{schema.region.get(name)}. Drop one of the two."
    )
