"""What a named dimension and its coordinates declare, in netCDF or in Zarr."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.cf.packing import Attributes
from dali_cosmo._formats.declaration import (
    UNKNOWN,
    Clues,
    Coordinates,
    Declaration,
    Dimension,
    is_time,
)
from dali_cosmo._spec.dates import SECONDS_UNITS, is_packed_date, seconds_at

Auxiliary = tuple[str | None, Dimension]  # with the name of the dimension that it lies along
MOST_WORDS = 2**16
NAMING_OTHERS = (b"coordinates", b"bounds", b"climatology")  # which only describe the grid

_DIRECTED = re.compile(r"velocity|wind|ward|momentum|flux|stress|vorticity|stream|[xyz]_|_[xyz]\b")
_DEGREES = re.compile(r"deg(ree)?s?([_ ]?(e|w|n|s|east|west|north|south))?$", re.I)
_TIME_NAME = re.compile(r"times?|valid_time|sim_time", re.I)  # T may be a temperature
_LEVEL = re.compile(r"p?lev(els?)?|pressure(_level)?|isobaric\w*|depth|height|altitude", re.I)
_NUMPY_UNITS = {"W": ("days", 7), "D": ("days", 1), "m": ("minutes", 1)}
_EPOCH = re.compile(r"redshifts?|snapshots?", re.I)
_SPEED = re.compile(r"/\s*s|s\W*-1|^1?$")  # units of a speed, or none


def letter_by_attributes(own: Attributes) -> str:
    """The conventions' Z is left out: models take levels as channels."""
    if (axis := own.text(b"axis")) in ("X", "Y", "T"):
        return axis.lower()
    return "t" if is_time(own.text(b"units")) else UNKNOWN


def bare_dimension(name: str, letter: str) -> Dimension:
    """One without coordinates. WRF and ROMS tell by its name whether it counts the cells' faces."""
    if name.endswith("_stag"):
        return Dimension(name, letter, shift=-0.5)
    if name in ("xi_u", "eta_v", "xi_psi", "eta_psi"):
        return Dimension(name, letter, shift=0.5)
    return Dimension(name, letter)


def dimension_of(name: str, letter: str, stored: Array, own: Attributes) -> Dimension:
    """From its coordinates as they are stored: numbers, NumPy's times, words or rows of letters."""
    if stored.dtype.kind in "OSTU":
        return _of_words(name, letter, _words(stored))
    units = own.text(b"units").strip()
    calendar = own.text(b"calendar") if is_time(units) else ""
    values = stored.astype(np.float64)
    if stored.dtype.kind in "mM":
        values[np.isnat(stored)] = np.nan
        values, units = _in_cf_units(values, stored.dtype)
        calendar = "proleptic_gregorian" if is_time(units) else ""
    for key, operation in ((b"scale_factor", np.multiply), (b"add_offset", np.add)):
        if key in own.names and (given := own.values(key)).size and given.dtype.kind in "iuf":
            values = operation(values, given[0])
    if letter == "t" and (dates := _unpacked_dates(values, units)) is not None:
        values, (units, calendar) = dates, SECONDS_UNITS
    # A time or a latitude of 0.0, 1.0, 2.0 is a true one, but an x is as often a pixel's number.
    may_count = stored.dtype.kind in "iu" or (letter in "xyz" and name[:3].lower() != "lat")
    found = _of_numbers(name, letter, values.tobytes(), units, calendar, may_count)
    if b"c_grid_axis_shift" in own.names and own.values(b"c_grid_axis_shift").dtype.kind == "f":
        return found._replace(shift=float(own.values(b"c_grid_axis_shift")[0]))  # as in xgcm
    return found


def _unpacked_dates(values: Array, units: str) -> Array | None:
    """The seconds of times such as 2019103118, or ICON's 20191031.75."""
    if (units and "%Y" not in units) or not (values[0] > 1e7 and np.isfinite(values).all()):
        return None
    fractions, wholes = np.modf(values)
    texts = [f"{whole:.0f}" for whole in wholes.tolist()]
    if not all(map(is_packed_date, texts)):
        return None
    return np.asarray(np.array(list(map(seconds_at, texts))) + np.round(fractions * 86400))


def declaration_of(
    units: str, calendar: str, dimensions: Sequence[Dimension], auxiliaries: Sequence[Auxiliary]
) -> Declaration | None:
    """CF's attribute `coordinates` names auxiliary ones: along a dimension, or a single value."""
    if not (units or dimensions):
        return None
    if not auxiliaries:
        return Declaration(units, calendar, tuple(dimensions))
    scalars = [each for along, each in auxiliaries if along is None]
    dimensions = [
        _with_auxiliaries(own, [each for along, each in auxiliaries if along == own.name])
        for own in dimensions
    ]
    levels = tuple(each for each in scalars if is_level(each.name))
    return Declaration(units, calendar, tuple(dimensions), _time_among(scalars), levels)


def is_level(name: str) -> bool:
    return bool(_LEVEL.fullmatch(name))


def _time_among(candidates: Iterable[Dimension]) -> Dimension | None:
    """A forecast has both its start and the time for which it is valid."""
    times = [own for own in candidates if own.coordinates and (own.letter == "t" or _is_dated(own))]
    return min(times, key=lambda own: (own.name != "valid_time", own.letter != "t"), default=None)


def _is_dated(dimension: Dimension) -> bool:
    return bool(dimension.coordinates and is_time(dimension.coordinates.units))


def _with_auxiliaries(own: Dimension, auxiliaries: Sequence[Dimension]) -> Dimension:
    """One stands in for its own coordinates if it gives the same more fully: a place, or a time."""
    time = _time_among(auxiliaries)
    if own.letter in "xyz":
        places = (each for each in auxiliaries if each.letter == own.letter)
        better = next(places, None) if says_nothing(own) else None
    elif time and not _is_dated(own) and (says_nothing(own) or _is_dated(time)):
        better = time
    else:
        better = None
    coordinates = better.coordinates if better else own.coordinates
    return own._replace(coordinates=coordinates, auxiliaries=tuple(auxiliaries))


def is_time_series(path: str, units: str) -> bool:
    """Whether a dataset of one axis holds times, although no attribute makes it a coordinate."""
    return is_time(units) or bool(_TIME_NAME.fullmatch(path.rpartition("/")[2]))


def says_nothing(dimension: Dimension) -> bool:
    """Whether it has no coordinates, or only a count of its cells."""
    own = dimension.coordinates
    return not dimension.words and (own is None or own.is_index)


def _words(stored: Array) -> tuple[str, ...]:
    rows = stored.tolist() if stored.ndim == 1 else map(b"".join, stored.astype("S").tolist())
    texts = (row.decode(errors="replace") if type(row) is bytes else str(row) for row in rows)
    return tuple(text.strip() for text in texts)


@functools.lru_cache(64)
def _of_words(name: str, letter: str, words: tuple[str, ...]) -> Dimension:
    if letter == "t" and None not in (seconds := list(map(seconds_at, words))):
        return _of_numbers(name, letter, np.array(seconds).tobytes(), *SECONDS_UNITS, False)
    return Dimension(name, letter, words=words)


def _in_cf_units(counts: Array, dtype: np.dtype[Any]) -> tuple[Array, str]:
    """For datetime64 and timedelta64. Months and years differ in length, so they become days."""
    unit, multiple = np.datetime_data(dtype)
    if dtype.kind == "M" and unit in ("Y", "M"):
        return counts.astype(dtype).astype("M8[D]").astype(np.float64), "days since 1970-01-01"
    name, length = _NUMPY_UNITS.get(unit, (unit, 1))
    return counts * multiple * length, name + " since 1970-01-01" * (dtype.kind == "M")


@functools.lru_cache(64)  # so that thousands of files share one grid, also once they are saved
def _of_numbers(
    name: str, letter: str, content: bytes, units: str, calendar: str, may_count: bool
) -> Dimension:
    values = np.frombuffer(content)
    first = float(values[0])
    step, is_even = 0.0, True
    if len(values) > 1:
        with np.errstate(invalid="ignore"):
            steps = values[1:] - values[:-1]
        steps.sort()  # any NaN goes last
        step = float(steps[(len(steps) - 1) // 2])  # unlike the mean, right for 350, 355, 0, 5
        is_even = bool(steps[0] == steps[-1])
    circle = _full_turn(name, units)
    counts_cells = may_count and is_even and first in (0, 1) and step == (len(values) > 1)
    is_index = counts_cells and units in ("", "1") and not circle
    uneven = b"" if is_even else content
    coordinates = Coordinates(len(values), first, step, uneven, units, calendar, is_index, circle)
    if is_index:
        return bare_dimension(name, letter)._replace(coordinates=coordinates)
    return Dimension(name, letter, coordinates)


def _full_turn(name: str, units: str) -> float:
    if units.lower().startswith("rad"):
        return 2 * math.pi
    return 360 if _DEGREES.match(units) or (name.lower().startswith("lon") and not units) else 0


def cell_size(coordinates: Array) -> float | None:
    """Signed, or None if the cells are uneven."""
    steps = np.diff(coordinates.astype(np.float64))
    return rounded(steps.mean()) if np.ptp(steps) <= 0.01 * abs(steps.mean()) else None


def rounded(size: float) -> float:
    return float(f"{size:.3g}")


def _directions(dimension: Dimension) -> str:
    words = [word.lower() for word in dimension.words]
    return "".join(words) if sorted(words) in (["x", "y"], ["x", "y", "z"]) else ""


def clues_of(
    dimensions: Sequence[Dimension], sizes: Sequence[float | None], own: Attributes
) -> Clues:
    """For a dataset with these dimensions, and these sizes of their cells."""
    names, letters = [each.name for each in dimensions], ""
    for name, letter, *_ in dimensions:
        if _EPOCH.fullmatch(name) and not set(letters) & set("xyz"):  # last, it is a line of sight
            letter = "t"
        letters += UNKNOWN if letter in letters.replace("c", "") else letter
    spatial = [at for at, letter in enumerate(letters) if letter in "xyz"]
    is_cartesian = bool(spatial) and all(names[at].lower() in ("x", "y", "z") for at in spatial)
    is_directed = _DIRECTED.search(own.text(b"standard_name") + own.text(b"long_name"))
    may_be_speed = _SPEED.search(own.text(b"units"))
    return Clues(
        f"the dimensions ({', '.join(names)})",
        letters,
        is_cartesian,
        tuple(sizes[at] for at in spatial),
        has_direction=True if is_directed else None if may_be_speed else False,
        dimensions=tuple(names),
        directions=tuple(map(_directions, dimensions)),
    )
