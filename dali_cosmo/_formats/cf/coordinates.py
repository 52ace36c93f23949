"""Makes a `Dimension` from its stored coordinates: numbers, dates or words."""

import functools
import math
import re
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.cf.attributes import Attributes, as_text
from dali_cosmo._formats.declaration import DEGREES_IN_CIRCLE, Coordinates, Dimension, is_date_units
from dali_cosmo._spec.dates import UNITS_AND_CALENDAR, is_packed_date, parse_date_as_seconds

TEXT_KINDS = "OSTU"  # NumPy's kinds of type that may hold words
_MAX_WORDS = 2**16

_DEGREES = re.compile(r"deg(ree)?s?([_ ]?(e|w|n|s|east|west|north|south))?$", re.IGNORECASE)
_TIME_NAME = re.compile(r"times?|valid_time|sim_time", re.IGNORECASE)  # T may be a temperature
_LEVEL_NAME = re.compile(
    r"p?lev(els?)?|pressure(_level)?|isobaric\w*|depth|height|altitude", re.IGNORECASE
)
_ROMS_FACE_DIMENSIONS = ("xi_u", "eta_v", "xi_psi", "eta_psi")

# The units of NumPy's times that CF spells otherwise, each as a number of CF's units.
_CF_UNITS_OF_NUMPY = {"W": ("days", 7), "D": ("days", 1), "m": ("minutes", 1)}
_SINCE_NUMPY_EPOCH = " since 1970-01-01"
_SMALLEST_DIGIT_DATE = 1e7  # YYYYMMDD has eight digits
_SECONDS_PER_DAY = 86400


def is_level(name: str) -> bool:
    """Whether a coordinate of this name is a pressure level, a height or a depth."""
    return bool(_LEVEL_NAME.fullmatch(name))


def is_time_series(path: str, units: str) -> bool:
    """Whether a dataset of one axis holds times, although no attribute makes it a coordinate."""
    name = path.rpartition("/")[2]
    return is_date_units(units) or bool(_TIME_NAME.fullmatch(name))


def can_be_words(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Whether a dataset of text can name a dimension's cells. netCDF may store rows of letters."""
    is_list_of_words = len(shape) == 1 or (len(shape) == 2 and dtype == "S1")
    return is_list_of_words and shape[0] <= _MAX_WORDS


def bare_dimension(name: str, letter: str) -> Dimension:
    """Make a dimension without coordinates.

    WRF and ROMS tell by its name whether it counts the cells' faces, and not their centres.
    """
    if name.endswith("_stag"):
        return Dimension(name, letter, shift=-0.5)
    if name in _ROMS_FACE_DIMENSIONS:
        return Dimension(name, letter, shift=0.5)
    return Dimension(name, letter)


def make_dimension(name: str, letter: str, stored: Array, attributes: Attributes) -> Dimension:
    """Make a dimension from the stored values and the attributes of its coordinate variable."""
    if stored.dtype.kind in TEXT_KINDS:
        return _dimension_of_words(name, letter, _decode_words(stored))

    if stored.dtype.kind in "mM":
        values, units = _convert_numpy_times(stored)
        calendar = "proleptic_gregorian" if is_date_units(units) else ""
    else:
        values = stored.astype(np.float64)
        units, calendar = attributes.units_and_calendar()
    values = _apply_scale_and_offset(values, attributes)
    if letter == "t":
        seconds = _parse_digit_dates(values, units)
        if seconds is not None:
            values = seconds
            units, calendar = UNITS_AND_CALENDAR

    # A time or a latitude of 0.0, 1.0, 2.0 is a true one, but an x is as often a pixel's number.
    is_latitude = name.lower().startswith("lat")
    may_be_index = stored.dtype.kind in "iu" or (letter in "xyz" and not is_latitude)
    dimension = _dimension_of_numbers(name, letter, values.tobytes(), units, calendar, may_be_index)

    if b"c_grid_axis_shift" in attributes.names:  # xgcm's mark of a staggered grid
        shift = attributes.values(b"c_grid_axis_shift")
        if shift.dtype.kind == "f":
            return dimension._replace(shift=float(shift[0]))
    return dimension


def _decode_words(stored: Array) -> tuple[str, ...]:
    if stored.ndim == 1:
        words = stored.tolist()
    else:
        words = [b"".join(letters) for letters in stored.astype("S").tolist()]
    return tuple(as_text(word).strip() for word in words)


def _convert_numpy_times(stored: Array) -> tuple[Array, str]:
    """Convert datetime64 or timedelta64 to float64 and CF's units. NaT becomes NaN."""
    counts = stored.astype(np.float64)
    counts[np.isnat(stored)] = np.nan
    is_date = stored.dtype.kind == "M"
    numpy_unit, multiple = np.datetime_data(stored.dtype)
    if is_date and numpy_unit in ("Y", "M"):  # these differ in length, so they become days
        days = counts.astype(stored.dtype).astype("M8[D]")
        return days.astype(np.float64), "days" + _SINCE_NUMPY_EPOCH
    units, factor = _CF_UNITS_OF_NUMPY.get(numpy_unit, (numpy_unit, 1))
    if is_date:
        units += _SINCE_NUMPY_EPOCH
    return counts * multiple * factor, units


def _apply_scale_and_offset(values: Array, attributes: Attributes) -> Array:
    """Unpack coordinates. Unlike for a field, an attribute that is no number is passed over."""
    for name, apply in ((b"scale_factor", np.multiply), (b"add_offset", np.add)):
        if name in attributes.names:
            numbers = attributes.values(name)
            if numbers.size and numbers.dtype.kind in "iuf":
                values = apply(values, numbers[0])
    return values


def _parse_digit_dates(values: Array, units: str) -> Array | None:
    """Convert dates that are written as digits to seconds. None if these are no such dates.

    They look like 2019103118, or like ICON's 20191031.75, whose fraction is that of a day.
    """
    if units and "%Y" not in units:
        return None
    if not (values[0] > _SMALLEST_DIGIT_DATE and np.isfinite(values).all()):
        return None
    day_fractions, whole_numbers = np.modf(values)
    texts = [f"{number:.0f}" for number in whole_numbers.tolist()]
    if not all(map(is_packed_date, texts)):
        return None
    seconds = np.array([parse_date_as_seconds(text) for text in texts])
    return np.asarray(seconds + np.round(day_fractions * _SECONDS_PER_DAY))


# This and the next are cached so that thousands of files share one grid, also once they are saved.
@functools.lru_cache(64)
def _dimension_of_words(name: str, letter: str, words: tuple[str, ...]) -> Dimension:
    """Make a dimension whose cells have names. Times that all parse as dates become numbers."""
    if letter == "t":
        seconds = [parse_date_as_seconds(word) for word in words]
        if None not in seconds:
            units, calendar = UNITS_AND_CALENDAR
            content = np.array(seconds).tobytes()
            return _dimension_of_numbers(name, letter, content, units, calendar, False)
    return Dimension(name, letter, names=words)


@functools.lru_cache(64)
def _dimension_of_numbers(
    name: str, letter: str, content: bytes, units: str, calendar: str, may_be_index: bool
) -> Dimension:
    """Make a dimension from float64 coordinates, which come as bytes so that they can be hashed."""
    values = np.frombuffer(content)
    first = float(values[0])
    step, is_even = _measure_steps(values)
    circle = _full_circle(name, units)

    counts_cells = is_even and first in (0, 1) and (len(values) == 1 or step == 1)
    is_index = may_be_index and counts_cells and units in ("", "1") and not circle
    coordinates = Coordinates(
        cells=len(values),
        first=first,
        step=step,
        uneven=b"" if is_even else content,
        units=units,
        calendar=calendar,
        is_index=is_index,
        full_circle=circle,
    )
    if is_index:
        return bare_dimension(name, letter)._replace(coordinates=coordinates)
    return Dimension(name, letter, coordinates)


def _measure_steps(values: Array) -> tuple[float, bool]:
    """Give the median step between the values, and whether all steps are exactly equal.

    Unlike the mean, the median is right for longitudes such as 350, 355, 0, 5.
    """
    if len(values) == 1:
        return 0.0, True
    with np.errstate(invalid="ignore"):
        steps = values[1:] - values[:-1]
    steps.sort()  # any NaN goes last
    median = float(steps[(len(steps) - 1) // 2])
    return median, bool(steps[0] == steps[-1])


def _full_circle(name: str, units: str) -> float:
    """Give the size of a full circle in a coordinate's units, or 0 if it is no angle."""
    if units.lower().startswith("rad"):
        return 2 * math.pi
    is_bare_longitude = name.lower().startswith("lon") and not units
    if _DEGREES.match(units) or is_bare_longitude:
        return DEGREES_IN_CIRCLE
    return 0
