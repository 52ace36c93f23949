"""What a file declares about a dataset: its units, and what its axes are."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array

UNKNOWN = "?"
_LETTERS = {
    "x": "x|lon|longitude|west_east(_stag)?|xi_(rho|u|v|psi)",  # the last are WRF's and ROMS's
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
    step: float  # the median; 0 if there is one cell
    uneven: bytes  # all of them in float64, unless `first` and `step` give them exactly
    units: str = ""
    calendar: str = ""
    is_index: bool = False  # whether they only count the cells of their file
    circle: float = 0  # of an angle: the size of a full turn

    @property
    def values(self) -> Array:
        if self.uneven:
            return np.frombuffer(self.uneven)
        return self.first + self.step * np.arange(self.cells)


class Dimension(NamedTuple):
    name: str = ""
    letter: str = UNKNOWN  # what its name or its CF attributes say that it is
    coordinates: Coordinates | None = None
    words: tuple[str, ...] = ()  # its coordinates, where they are names
    shift: float = 0  # of its values from the cells' centres, where a convention tells; in cells
    auxiliaries: tuple[Any, ...] = ()  # CF's further coordinates along it, each as a `Dimension`

    @property
    def sense(self) -> int:
        """1 if its coordinates rise, and -1 if they fall."""
        step = self.coordinates.step if self.coordinates else 0
        return (step > 0) - (step < 0)

    @property
    def seam(self) -> float | None:
        """Where a whole circle of longitudes begins, in degrees."""
        own = self.coordinates
        if self.letter != "x" or not own or own.circle != 360 or not own.step:
            return None
        surplus = own.cells - 360 / abs(own.step)
        return own.first % 360 if -0.5 < surplus < 1.5 else None  # an end may repeat


class Declaration(NamedTuple):
    """What must hold for every sample."""

    units: str = ""
    calendar: str = ""
    dimensions: tuple[Dimension, ...] = ()  # one for each axis, or none
    instant: Dimension | None = None  # a snapshot's one time, which has no axis
    levels: tuple[Dimension, ...] = ()  # likewise its one pressure level, height or depth


class Clues(NamedTuple):
    """What else `inspect --spec` can use."""

    origin: str = ""  # in words, for a comment
    axes: str = ""  # a letter for each stored axis, or UNKNOWN
    is_cartesian: bool = False
    cell_sizes: tuple[float | None, ...] = ()  # for each spatial axis; signed, or None if uneven
    periodic: str = ""
    has_components: bool = False  # whether its c axes are those of a vector or tensor
    is_staggered: bool = False  # whether its values lie off the cells' centres
    has_direction: bool | None = None  # by its CF name or units, if those tell
    is_coordinate: bool = False
    dimensions: tuple[str, ...] = ()  # their names
    directions: tuple[str, ...] = ()  # for each axis: "xyz" or the like, if it names them; or ""
    is_empty_dimension: bool = False  # netCDF stores one of these as a dataset of zeros


@functools.lru_cache(256)
def letter_by_name(name: str) -> str:
    fitting = (letter for letter, names in _LETTERS.items() if re.fullmatch(names, name, re.I))
    return next(fitting, UNKNOWN)


def is_time(units: str) -> bool:
    return " since " in units
