"""Chooses the plane through a 3-D sample that `preview` shows."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.geometry import Geometry
from dali_cosmo._errors import SpecError

_AXES = "xyz"
_MAX_BLANK_CONTRAST = 0.05  # as a share of the largest range of values in a parallel plane


class PlaneRequest(NamedTuple):
    """What `--plane` fixes. None leaves the choice to `choose_plane`."""

    axis: int | None = None
    cell: int | None = None


class Plane(NamedTuple):
    """A plane through a crop: the axis that it cuts, and the cell at which it cuts it."""

    axis: int
    cell: int

    def in_cells_of(self, field: Field) -> "Plane":
        """Convert from the crop's cells at resolution 1 to a field's own, which include its pad."""
        field_axis = field.geometry.space[self.axis]
        return Plane(self.axis, field_axis.pad + self.cell * field_axis.resolution)


def parse_plane(text: str | None, geometry: Geometry) -> PlaneRequest:
    """Parse `--plane`: "z=12" or "z" names the axis to cut, and "xy" the two to show."""
    if text is None:
        return PlaneRequest()
    if len(geometry.space) < len(_AXES):
        raise SpecError(
            f"--plane: samples have only the axes {geometry.space_names}. Leave it out."
        )

    compact = text.lower().replace(" ", "")
    if re.fullmatch("[xyz]{2}", compact) and compact[0] != compact[1]:
        [cut_axis] = set(_AXES) - set(compact)
        return PlaneRequest(_AXES.index(cut_axis))

    match = re.fullmatch("(?P<axis>[xyz])(=(?P<cell>[0-9]+))?", compact)
    if not match:
        raise SpecError(f"--plane: {text!r} is not a plane. Write z=12, z or xy.")
    axis = _AXES.index(match["axis"])
    if match["cell"] is None:
        return PlaneRequest(axis)
    cell = int(match["cell"])
    crop = geometry.space[axis].sample_length
    if cell >= crop:
        raise SpecError(f"--plane: {text} lies outside the crop. Use 0 to {crop - 1}.")
    return PlaneRequest(axis, cell)


def choose_plane(
    request: PlaneRequest, geometry: Geometry, plotted_values: Mapping[Field, Array]
) -> Plane | None:
    """Of the planes that the request allows, choose the one that is blank in the fewest fields.

    A tie goes to the shortest axis, and then to the cell nearest its middle. A sample with fewer
    than three axes is shown whole, and gets None.
    """
    if len(geometry.space) < len(_AXES):
        return None
    is_blank: dict[tuple[Field, int], Array] = {}
    for field, values in plotted_values.items():
        for axis in range(len(_AXES)):
            is_blank[field, axis] = ~(_contrast_by_plane(values, axis) > _MAX_BLANK_CONTRAST)

    def drawbacks(plane: Plane) -> tuple[int, int, int]:
        blank_fields = [
            field
            for field in plotted_values
            if is_blank[field, plane.axis][plane.in_cells_of(field).cell]
        ]
        axis_length = geometry.space[plane.axis].sample_length
        return len(blank_fields), axis_length, abs(plane.cell - axis_length // 2)

    allowed_planes = []
    for axis in range(len(_AXES)):
        for cell in range(geometry.space[axis].sample_length):
            if request.axis in (None, axis) and request.cell in (None, cell):
                allowed_planes.append(Plane(axis, cell))
    return min(allowed_planes, key=drawbacks)


def _contrast_by_plane(values: Array, axis: int) -> Array:
    """For each plane that cuts `axis`: the range of its finite values, over the largest range."""
    in_plane_axes = tuple(other for other in range(values.ndim) if other != axis)
    is_finite = np.isfinite(values)
    highest = values.max(in_plane_axes, where=is_finite, initial=-np.inf)
    lowest = values.min(in_plane_axes, where=is_finite, initial=np.inf)
    ranges = (highest - lowest).clip(min=0)
    return np.asarray(ranges / (ranges.max() or 1))
