"""Chooses the plane of a cube that `preview` shows."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.geometry import Geometry
from dali_cosmo._errors import SpecError

_BLANK_BELOW = 0.05  # of the largest range of values in a parallel plane


class Wish(NamedTuple):
    axis: int | None = None
    cell: int | None = None


class Plane(NamedTuple):
    axis: int  # that it cuts, as stored
    cell: int  # of the crop, in the base grid

    def cell_of(self, field: Field) -> int:
        own = field.geometry.space[self.axis]
        return own.pad + self.cell * own.resolution


def parse(text: str | None, geometry: Geometry) -> Wish:
    if text is None:
        return Wish()
    if len(geometry.space) < 3:
        raise SpecError(f"--plane: samples have only the axes {geometry.names}. Leave it out.")
    found = re.fullmatch(r"([xyz])(?:=([0-9]+))?|(?!(.)\3)[xyz]{2}", text.lower().replace(" ", ""))
    if not found:
        raise SpecError(f"--plane: {text!r} is not a plane. Write z=12, z or xy.")
    axis = "xyz".index(found[1] or "xyz".translate(str.maketrans("", "", found[0])))
    if found[2] and int(found[2]) >= (size := geometry.space[axis].crop):
        raise SpecError(f"--plane: {text} lies outside the crop. Use 0 to {size - 1}.")
    return Wish(axis, int(found[2]) if found[2] else None)


def choose(asked: Wish, geometry: Geometry, colours: Mapping[Field, Array]) -> Plane | None:
    """The plane that is blank in the fewest fields; at best, the middle of the shortest axis."""
    if len(geometry.space) < 3:
        return None
    has_contrast = {
        field: [_contrast(values, axis) > _BLANK_BELOW for axis in range(3)]
        for field, values in colours.items()
    }

    def demerit(plane: Plane) -> tuple[int, int, int]:
        size = geometry.space[plane.axis].crop
        blank = sum(not own[plane.axis][plane.cell_of(f)] for f, own in has_contrast.items())
        return blank, size, abs(plane.cell - size // 2)

    allowed = (
        Plane(axis, cell)
        for axis, own in enumerate(geometry.space)
        for cell in range(own.crop)
        if asked.axis in (None, axis) and asked.cell in (None, cell)
    )
    return min(allowed, key=demerit)


def _contrast(values: Array, axis: int) -> Array:
    """The range of each plane's finite values, as a share of the largest such range."""
    within, is_finite = tuple(a for a in range(3) if a != axis), np.isfinite(values)
    high = values.max(within, where=is_finite, initial=-np.inf)
    ranges = (high - values.min(within, where=is_finite, initial=np.inf)).clip(min=0)
    return np.asarray(ranges / (ranges.max() or 1))
