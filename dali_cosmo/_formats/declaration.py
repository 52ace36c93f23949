"""What a file declares about a dataset: its units, and what its axes are.

An axis is known by the letter that a spec's `axes` has for it: x, y, z, t, n for samples, or c for
channels.
"""

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array

UNKNOWN = "?"  # the letter of an axis whose role the file does not tell
DEGREES_IN_CIRCLE = 360

# The names that dimensions commonly have. The last two of x and of y are WRF's and ROMS's.
_NAMES_BY_LETTER = {
    "x": "x|lon|longitude|west_east(_stag)?|xi_(rho|u|v|psi)",
    "y": "y|lat|latitude|south_north(_stag)?|eta_(rho|u|v|psi)",
    "z": "z",
    "t": "t|time|valid_time|times|sim_time",
    "n": "n|samples?|members?|ensemble|reali[sz]ations?|number|batch|runs?|sims?|simulations?",
    "c": "c|channels?|components?|variables?",
}


class Coordinates(NamedTuple):
    """The numbers along a dimension. Evenly spaced ones take no room, however many they are."""

    cells: int
    first: float
    step: float  # the median step; 0 if there is one cell
    uneven: bytes  # all the numbers in float64; empty if `first` and `step` give them exactly
    units: str = ""
    calendar: str = ""
    is_index: bool = False  # whether they only count the cells of their file, from 0 or 1
    full_circle: float = 0  # if they are angles: a full circle, in their units

    @property
    def values(self) -> Array:
        """All the numbers, in float64."""
        if self.uneven:
            return np.frombuffer(self.uneven)
        return self.first + self.step * np.arange(self.cells)


class Dimension(NamedTuple):
    """What a file declares about one axis of a dataset."""

    name: str = ""
    letter: str = UNKNOWN  # what its name or its CF attributes say that it is
    coordinates: Coordinates | None = None
    names: tuple[str, ...] = ()  # its coordinates, where they are names and not numbers
    shift: float = 0  # on a staggered grid: how far values lie from the cells' centres, in cells
    auxiliaries: tuple[Any, ...] = ()  # CF's auxiliary coordinates along it, each a `Dimension`

    @property
    def direction(self) -> int:
        """1 if its coordinates rise, -1 if they fall, and 0 if that is not known."""
        if self.coordinates is None:
            return 0
        if self.coordinates.step > 0:
            return 1
        if self.coordinates.step < 0:
            return -1
        return 0

    @property
    def first_longitude(self) -> float | None:
        """The longitude at which it begins, in degrees. None unless it goes around the globe."""
        longitudes = self.coordinates
        if self.letter != "x" or longitudes is None:
            return None
        if longitudes.full_circle != DEGREES_IN_CIRCLE or not longitudes.step:
            return None
        # There is one cell too many where the last meridian repeats the first.
        surplus_cells = longitudes.cells - DEGREES_IN_CIRCLE / abs(longitudes.step)
        if -0.5 < surplus_cells < 1.5:
            return longitudes.first % DEGREES_IN_CIRCLE
        return None


class Declaration(NamedTuple):
    """A dataset's units and dimensions, which the catalog compares between samples and fields."""

    units: str = ""
    calendar: str = ""
    dimensions: tuple[Dimension, ...] = ()  # one for each axis, or none at all
    instant: Dimension | None = None  # a snapshot's one time, which has no axis
    levels: tuple[Dimension, ...] = ()  # likewise its one pressure level, height or depth


class Clues(NamedTuple):
    """What a file tells about a dataset that helps `inspect --spec` to guess a spec."""

    origin: str = ""  # where the clues come from, in words, for a comment in the spec
    axes: str = ""  # a letter for each stored axis, or UNKNOWN
    is_cartesian: bool = False
    cell_sizes: tuple[float | None, ...] = ()  # for each spatial axis; signed, or None if uneven
    periodic: str = ""  # the letters of the periodic axes
    has_components: bool = False  # whether its c axes are those of a vector or tensor
    is_staggered: bool = False  # whether its values lie off the cells' centres
    has_direction: bool | None = None  # by its CF name or units; None if those do not tell
    is_coordinate: bool = False  # whether it only describes the grid of other datasets
    dimensions: tuple[str, ...] = ()  # their names
    directions: tuple[str, ...] = ()  # for each axis: "xyz" or the like, if it names them; or ""
    is_empty_dimension: bool = False  # netCDF stores a dimension without coordinates as zeros


@functools.lru_cache(256)
def letter_by_name(name: str) -> str:
    """Give the axis letter that a dimension's name suggests, or UNKNOWN."""
    for letter, names in _NAMES_BY_LETTER.items():
        if re.fullmatch(names, name, re.IGNORECASE):
            return letter
    return UNKNOWN


def is_date_units(units: str) -> bool:
    """Whether these are CF's units for dates, such as "days since 2000-01-01"."""
    return " since " in units
