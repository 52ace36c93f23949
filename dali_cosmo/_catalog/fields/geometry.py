"""The region, the crop and the symmetries, fitted to the stored extents."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.checks.shapes import Shapes
from dali_cosmo._errors import SpecError
from dali_cosmo._sampling.symmetry import Symmetry, generate_symmetries
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import SPACE, within


@dataclasses.dataclass(frozen=True, eq=False)
class Extents:
    """Each group's cells on an axis where grids are unequal, at resolution 1."""

    starts: Array
    lengths: Array


class Axis(NamedTuple):
    """An axis along which samples are cut out, in space or in time."""

    name: str
    cells: range  # the stored cells of the region; of unequal grids, those that span them all
    taken: Sequence[int]  # those of a sample, counted from its corner; with the pad
    is_periodic: bool = False
    is_shifted: bool = False  # whether a crop may begin anywhere, and wrap around
    resolution: int = 1
    pad: int = 0
    follows_corner: bool = True  # if not, `taken` counts from the start of the region
    unequal: Extents | None = None

    @property
    def role(self) -> Literal["space", "time"]:
        """Only axes in space are cropped at random, wrapped and turned."""
        return "space" if self.name in SPACE else "time"

    @property
    def crop(self) -> int:
        return len(self.taken)

    def bounds(self, groups: Any) -> tuple[Any, Any]:
        """The region's first cell and its number of cells; for each group, if they differ."""
        if (own := self.unequal) is None:
            return self.cells.start, len(self.cells)
        return own.starts[groups] * self.resolution, own.lengths[groups] * self.resolution

    def of_group(self, group: int) -> "Axis":
        (start, length), step = map(int, self.bounds(group)), self.cells.step
        return self._replace(cells=range(start, start + length * step, step), unequal=None)

    @property
    def fewest_cells(self) -> int:
        return int(np.min(self.bounds(slice(None))[1]))

    def refined(self, resolution: int, pad: int) -> "Axis":
        cells = range(self.cells.start * resolution, self.cells.stop * resolution, self.cells.step)
        taken = range(-pad, self.crop * resolution + pad)
        return self._replace(cells=cells, taken=taken, resolution=resolution, pad=pad)

    def uncropped(self) -> "Axis":
        """With the whole region, and its pad."""
        taken = range(-self.pad, len(self.cells) + self.pad)
        return self._replace(taken=taken, follows_corner=False)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The catalogue's geometry counts cells at resolution 1; a field's counts its own cells."""

    axes: tuple[Axis, ...]  # in t, x, y, z order
    extents: dict[str, int]  # the least length of every stored spatial axis
    dropped: dict[str, int]
    symmetries: tuple[Symmetry, ...]
    senses: Mapping[str, int]  # -1 for an axis along which the files' coordinates fall

    @functools.cached_property
    def space(self) -> tuple[Axis, ...]:
        """The axes that crops and symmetries count."""
        return tuple(axis for axis in self.axes if axis.role == "space")

    @property
    def names(self) -> str:
        return "".join(axis.name for axis in self.space)

    @property
    def time(self) -> Axis | None:
        return next((axis for axis in self.axes if axis.role == "time"), None)

    def refined(
        self, resolution: int, pads: Mapping[str, int], others: Iterable[Axis]
    ) -> "Geometry":
        """A field's geometry, in which `others` take the place of the axes outside space."""
        return Geometry(
            (*others, *(axis.refined(resolution, pads[axis.name]) for axis in self.space)),
            {name: extent * resolution for name, extent in self.extents.items()},
            {name: index * resolution for name, index in self.dropped.items()},
            self.symmetries,
            self.senses,
        )


def fit_geometry(schema: Schema, split: str, shapes: Shapes, senses: Mapping[str, int]) -> Geometry:
    regions = {name: region for name, region in schema.region.items() if name in SPACE}
    own = schema.split(split).region
    axes = tuple(_fit_axis(schema, name, shapes, name in own) for name in schema.space)
    extents = {name: min(shapes.extents(name)) for name in schema.stored_space}
    symmetry = schema.symmetry
    swapped = {a.name: (a.crop, a.cells.step) for a in axes if a.name in symmetry.permute}
    if len(set(swapped.values())) > 1:
        sizes = ", ".join(f"{a} has {size} cells at step {by}" for a, (size, by) in swapped.items())
        raise SpecError(
            f"symmetry.permute: {symmetry.permute!r} needs axes of equal size and step, but "
            f"{sizes}. Crop them alike, or permute fewer."
        )
    return Geometry(
        axes,
        extents,
        {a: at % extents[a] for a, at in regions.items() if isinstance(at, int)},
        generate_symmetries(schema.space, symmetry.flip, symmetry.permute, symmetry.proper),
        senses,
    )


def _fit_axis(schema: Schema, name: str, shapes: Shapes, is_of_split: bool) -> Axis:
    region, extents = schema.region.get(name), [grid[name] for grid in shapes.grids]
    by_grid = [within(region or [0, None], max(own)) for own in extents]
    cells, most = by_grid[0], max(map(len, by_grid))
    if (crop := schema.crop_on(name) or most) > most:
        raise SpecError(
            f"crop: {crop} does not fit on {name}, which has {most} cells"
            f"{' in the region' if region else ''}. Crop to {most} or fewer."
        )
    pairs = zip(by_grid, extents, strict=True)
    cut = [max(own) for each, own in pairs if not len(each) * each.step == max(own) == min(own)]
    # A split that takes a part of a periodic box has edges.
    if name in schema.periodic_axes and cut and not is_of_split:
        raise SpecError(
            f"periodic: {name} can wrap around only if the region holds all its {max(cut)} cells, "
            f"at a step that divides them, but region.{name} is {region}. Drop one of the two."
        )
    is_periodic, unequal = name in schema.periodic_axes and not cut, None
    if any(each != cells for each in by_grid):
        starts, lengths = integers([(each.start, len(each)) for each in by_grid]).T
        unequal = Extents(starts[shapes.grid_of_group], lengths[shapes.grid_of_group])
        cells = range(int(starts.min()), max(each.stop for each in by_grid), cells.step)
    is_shifted = is_periodic and bool(schema.crop_on(name))  # without a crop, nothing shifts
    return Axis(name, cells, range(crop), is_periodic, is_shifted, unequal=unequal)
