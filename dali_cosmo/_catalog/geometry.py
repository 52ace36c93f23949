"""The region, the crop and the symmetries, fitted to the stored extents."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from dali_cosmo._catalog.shapes import Shapes
from dali_cosmo._errors import SpecError
from dali_cosmo._plan.symmetry import Symmetry, generate_symmetries
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import within


class Axis(NamedTuple):
    """A spatial axis that is delivered."""

    name: str
    cells: range  # the stored cells of the region
    crop: int  # the crop's size, including the pad on both sides
    is_periodic: bool
    is_shifted: bool = False  # whether a crop may begin anywhere, and wrap around
    resolution: int = 1
    pad: int = 0

    def refined(self, resolution: int, pad: int) -> "Axis":
        cells = range(self.cells.start * resolution, self.cells.stop * resolution, self.cells.step)
        crop = self.crop * resolution + 2 * pad
        return self._replace(cells=cells, crop=crop, resolution=resolution, pad=pad)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The catalogue's geometry counts cells at resolution 1; a field's counts its own cells."""

    axes: tuple[Axis, ...]  # in x, y, z order
    extents: dict[str, int]  # the length of every stored spatial axis
    dropped: dict[str, int]
    symmetries: tuple[Symmetry, ...]
    senses: Mapping[str, int]  # -1 for an axis along which the files' coordinates fall

    @property
    def names(self) -> str:
        return "".join(axis.name for axis in self.axes)

    def refined(self, resolution: int, pads: Mapping[str, int]) -> "Geometry":
        return Geometry(
            tuple(axis.refined(resolution, pads[axis.name]) for axis in self.axes),
            {name: extent * resolution for name, extent in self.extents.items()},
            {name: index * resolution for name, index in self.dropped.items()},
            self.symmetries,
            self.senses,
        )


def fit_geometry(schema: Schema, split: str, shapes: Shapes, senses: Mapping[str, int]) -> Geometry:
    regions = {name: region for name, region in schema.region.items() if name != "t"}
    own = schema.split(split).region
    axes = tuple(
        _fit_axis(schema, name, shapes.extents[name], name in own) for name in schema.space
    )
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
        {name: min(extents) for name, extents in shapes.extents.items()},
        {a: at % min(shapes.extents[a]) for a, at in regions.items() if isinstance(at, int)},
        generate_symmetries(schema.space, symmetry.flip, symmetry.permute, symmetry.proper),
        senses,
    )


def _fit_axis(schema: Schema, name: str, extents: Collection[int], is_of_split: bool) -> Axis:
    region, extent = schema.region.get(name), max(extents)
    cells = within(region or [0, None], extent)
    crop = (schema.crop.get(name) if isinstance(schema.crop, dict) else schema.crop) or len(cells)
    if crop > len(cells):
        raise SpecError(
            f"crop: {crop} does not fit on {name}, which has {len(cells)} cells"
            f"{' in the region' if region else ''}. Crop to {len(cells)} or fewer."
        )
    is_whole = len(cells) * cells.step == extent == min(extents)
    # A split that takes a part of a periodic box has edges.
    if name in schema.periodic and not is_whole and not is_of_split:
        raise SpecError(
            f"periodic: {name} can wrap around only if the region holds all its {extent} cells, at "
            f"a step that divides them, but region.{name} is {region}. Drop one of the two."
        )
    # Without a crop there is nothing to shift.
    is_cropped = name in schema.crop if isinstance(schema.crop, dict) else schema.crop is not None
    is_periodic = name in schema.periodic and is_whole
    return Axis(name, cells, crop, is_periodic, is_periodic and is_cropped)
