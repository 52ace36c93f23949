"""The region, the crop and the symmetries, fitted to the stored extents."""

import dataclasses
from typing import NamedTuple

from dali_cosmo._errors import SpecError
from dali_cosmo._plan.symmetry import Symmetry, generate_symmetries
from dali_cosmo._spec.schema import Schema


class Axis(NamedTuple):
    """A delivered axis."""

    name: str
    cells: range  # the stored cells of the region
    crop: int
    is_periodic: bool


@dataclasses.dataclass(frozen=True)
class Geometry:
    axes: tuple[Axis, ...]  # in x, y, z order
    extents: dict[str, int]  # of every stored spatial axis
    dropped: dict[str, int]
    symmetries: tuple[Symmetry, ...]

    @property
    def names(self) -> str:
        return "".join(axis.name for axis in self.axes)


def fit_geometry(schema: Schema, extents: dict[str, int], dataset: str) -> Geometry:
    regions = {name: region for name, region in schema.region.items() if name != "t"}
    for name, region in regions.items():
        if (region + 1 if isinstance(region, int) else region[1]) > extents[name]:
            raise SpecError(
                f"region.{name}: {region} reaches past the end of {dataset}, which has "
                f"{extents[name]} cells on {name}. Keep the region within them."
            )
    axes = tuple(_fit_axis(schema, name, extents[name]) for name in schema.space)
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
        {name: index for name, index in regions.items() if isinstance(index, int)},
        generate_symmetries(schema.space, symmetry.flip, symmetry.permute, symmetry.proper),
    )


def _fit_axis(schema: Schema, name: str, extent: int) -> Axis:
    region = schema.region.get(name)
    cells = range(*region) if isinstance(region, list) else range(extent)
    crop = (schema.crop.get(name) if isinstance(schema.crop, dict) else schema.crop) or len(cells)
    if crop > len(cells):
        raise SpecError(
            f"crop: {crop} does not fit on {name}, which has {len(cells)} cells"
            f"{' in the region' if region else ''}. Crop to {len(cells)} or fewer."
        )
    if name in schema.periodic and len(cells) * cells.step != extent:
        raise SpecError(
            f"periodic: {name} can wrap around only if the region holds all its {extent} cells, at "
            f"a step that divides them, but region.{name} is {region}. Drop one of the two."
        )
    # Without a crop there is nothing to shift.
    is_cropped = name in schema.crop if isinstance(schema.crop, dict) else schema.crop is not None
    return Axis(name, cells, crop, name in schema.periodic and is_cropped)
