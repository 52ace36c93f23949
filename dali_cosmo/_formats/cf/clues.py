"""Draws clues for `inspect --spec` from a variable's dimensions and CF attributes."""

import re
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.cf.attributes import Attributes
from dali_cosmo._formats.declaration import UNKNOWN, Clues, Dimension

DEFAULT_CELL_SIZE = 1  # where there are no coordinates to tell
_STEP_TOLERANCE = 0.01  # cells count as even if their sizes differ by no more than this share

_DIRECTED_NAME = re.compile(
    r"velocity|wind|ward|momentum|flux|stress|vorticity|stream|[xyz]_|_[xyz]\b"
)
_SPEED_OR_NO_UNITS = re.compile(r"/\s*s|s\W*-1|^1?$")
_EPOCH_NAME = re.compile(r"redshifts?|snapshots?", re.IGNORECASE)


def clues_of_variable(
    dimensions: Sequence[Dimension], cell_sizes: Sequence[float | None], attributes: Attributes
) -> Clues:
    """Give the clues of a variable that has these dimensions, with a cell size for each."""
    names = tuple(dimension.name for dimension in dimensions)
    letters = _guess_axes(dimensions)
    spatial_axes = [axis for axis, letter in enumerate(letters) if letter in "xyz"]
    spatial_names = {names[axis].lower() for axis in spatial_axes}
    return Clues(
        origin=f"the dimensions ({', '.join(names)})",
        axes=letters,
        is_cartesian=bool(spatial_names) and spatial_names <= {"x", "y", "z"},
        cell_sizes=tuple(cell_sizes[axis] for axis in spatial_axes),
        has_direction=_has_direction(attributes),
        dimensions=names,
        directions=tuple(_named_directions(dimension) for dimension in dimensions),
    )


def clues_of_coordinate(letter: str, is_empty: bool = False) -> Clues:
    """Give the clues of a coordinate variable, whose dimension has this letter."""
    return Clues("the dimension's name", letter, is_coordinate=True, is_empty_dimension=is_empty)


def measure_cell_size(coordinates: Array) -> float | None:
    """Give the signed distance between coordinates, or None if it is uneven."""
    steps = np.diff(coordinates.astype(np.float64))
    if np.ptp(steps) <= _STEP_TOLERANCE * abs(steps.mean()):
        return round_cell_size(steps.mean())
    return None


def round_cell_size(size: float) -> float:
    """Round to three digits, so that axes with the same spacing compare equal."""
    return float(f"{size:.3g}")


def _guess_axes(dimensions: Sequence[Dimension]) -> str:
    """Give each dimension a letter. Only c may come more than once."""
    letters = ""
    for dimension in dimensions:
        letter = dimension.letter
        # Before the spatial axes, a redshift is a time. After them it is a line of sight.
        follows_space = any(earlier in "xyz" for earlier in letters)
        if _EPOCH_NAME.fullmatch(dimension.name) and not follows_space:
            letter = "t"
        if letter != "c" and letter in letters:
            letter = UNKNOWN
        letters += letter
    return letters


def _has_direction(attributes: Attributes) -> bool | None:
    """Whether the quantity points somewhere, by its names and units. None if they do not tell."""
    if _DIRECTED_NAME.search(attributes.text(b"standard_name") + attributes.text(b"long_name")):
        return True
    if _SPEED_OR_NO_UNITS.search(attributes.text(b"units")):
        return None
    return False


def _named_directions(dimension: Dimension) -> str:
    """Give "xyz" or the like if the dimension's cells are named after directions, or else ""."""
    words = [word.lower() for word in dimension.names]
    if sorted(words) in (["x", "y"], ["x", "y", "z"]):
        return "".join(words)
    return ""
