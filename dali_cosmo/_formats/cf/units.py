"""Tells whether two `units` attributes mean the same, and converts times and coordinates."""

import collections
import datetime
import functools
import re
import warnings
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.declaration import Coordinates, Declaration, is_date_units

# For each unit's symbol, the other ways in which files spell it.
_SPELLINGS = {
    "K": r"kelvins?|deg(rees?)?_?k(elvin)?|°k",
    "degC": r"celsius|deg(rees?)?_?c(elsius)?|°c",
    "m": r"met(er|re)s?",
    "km": r"kilomet(er|re)s?",
    "kg": r"kilograms?",
    "Pa": r"pascals?",
    "hPa": r"mb|mbar|millibars?|hectopascals?",
    "s": r"sec(ond)?s?",
    "min": r"min(ute)?s?",
    "h": r"(hr|hour)s?",
    "d": r"days?",
    "ms": r"milliseconds?",
    "us": r"microseconds?",
    "ns": r"nanoseconds?",
    "%": r"percent",
    "1": r"dimensionless|unitless|none|fraction",
}
_NUMBER = re.compile(r"[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?")
# One factor of a product of units, such as `m`, `/s`, `s-1`, `m^2`, `kg**-1` or `1e-3`.
_FACTOR = re.compile(
    r"""
    (?P<slash> /? ) \s*
    (?P<unit> [^\s/*.^\d-]+ | [\d.]+ (?: e[-+]?\d+ )? )
    (?: \^ | \*\* )?
    (?P<power> [-+]?\d+ )?
    [\s*.]*
    """,
    re.VERBOSE,
)

# The units of coordinates that can be converted: for each quantity, their relative sizes.
_UNIT_SIZES: dict[str, dict[str, float]] = {
    "length": {"mm": 1e-3, "cm": 1e-2, "m": 1, "km": 1e3},
    "pressure": {"Pa": 1, "hPa": 1e2, "kPa": 1e3, "dbar": 1e4, "bar": 1e5},
    "distance": {"pc": 1, "kpc": 1e3, "Mpc": 1e6, "Gpc": 1e9},
    "age": {"yr": 1, "kyr": 1e3, "Myr": 1e6, "Gyr": 1e9},
}
_NO_CONVERSION = (1, 0)

# In seconds. xarray writes these units, but cftime does not know them.
_SUBSECOND_UNITS = {"us": Fraction(1, 10**6), "ns": Fraction(1, 10**9)}
_REAL_CALENDARS = ("standard", "proleptic_gregorian", "julian")  # which name the same days
_ANY_DATE = "2000-01-01"  # makes a unit of duration into one of dates, which cftime can measure
_MICROSECOND = datetime.timedelta(microseconds=1)


class _Unit(NamedTuple):
    """A unit, by its relation to a base unit: a value v is `origin + v * size` in the base unit."""

    quantity: object  # what it measures. Units can be converted only if this is equal.
    size: Fraction
    origin: Fraction = Fraction(0)

    def conversion_to(self, other: "_Unit") -> tuple[Fraction, Fraction]:
        """Give the factor, and the shift after it, that bring a value to the other unit."""
        return self.size / other.size, (self.origin - other.origin) / other.size


def have_same_units(one: Declaration, other: Declaration) -> bool:
    """Whether two datasets have the same units, however those are spelled."""
    date_unit = _parse_date_unit(one.units, one.calendar)
    if date_unit is not None:
        return date_unit == _parse_date_unit(other.units, other.calendar)
    return _normalize(one.units) == _normalize(other.units) and one.calendar == other.calendar


def convert_times(wanted: Declaration, times: Array, given: Declaration) -> Array | None:
    """Convert dates from the `given` units to the `wanted` ones. Integers stay so if they can.

    None unless both are units of dates, in calendars that can be related.
    """
    target = _parse_date_unit(wanted.units, wanted.calendar)
    source = _parse_date_unit(given.units, given.calendar)
    if target is None or source is None or target.quantity != source.quantity:
        return None
    if times.dtype.kind not in "iuf":
        return None
    factor, shift = source.conversion_to(target)
    # A float64 would not hold a count of nanoseconds exactly.
    converted = times.astype(np.longdouble) * factor.numerator / factor.denominator
    converted += np.longdouble(shift.numerator) / shift.denominator
    stays_whole = times.dtype.kind != "f" and (converted == converted.round()).all()
    return np.asarray(converted.astype(np.int64 if stays_whole else np.float64))


def find_conversion(given: Coordinates, wanted: Coordinates) -> tuple[float, float] | None:
    """Give the factor, and the shift after it, that bring coordinates to the units of others.

    None for dates that cannot be related. Other units that we do not know count as the same.
    """
    if given.units == wanted.units and given.calendar == wanted.calendar:
        return _NO_CONVERSION
    source = _parse_unit(given.units, given.calendar)
    target = _parse_unit(wanted.units, wanted.calendar)
    if source is not None and target is not None and source.quantity == target.quantity:
        factor, shift = source.conversion_to(target)
        return float(factor), float(shift)
    if given.units and wanted.units and (is_date_units(given.units) or is_date_units(wanted.units)):
        return None
    return _NO_CONVERSION


def seconds_in_unit(coordinates: Coordinates) -> float | None:
    """Give the length of the coordinates' unit in seconds. None if it is no fixed span of time."""
    duration = coordinates.units.partition(" since ")[0]
    unit = _parse_date_unit(f"{duration} since {_ANY_DATE}", coordinates.calendar)
    if unit is None:
        return None
    return float(unit.size)


@functools.lru_cache(256)
def _parse_unit(units: str, calendar: str) -> _Unit | None:
    """Parse the units of a coordinate: dates, a duration, or one of `_UNIT_SIZES`."""
    if not units:
        return None
    if is_date_units(units):
        return _parse_date_unit(units, calendar) or _parse_uneven_date_unit(units, calendar)

    numerator, slash, denominator = units.partition("/")  # as in Mpc/h
    symbol = _symbol_of(numerator)
    for quantity, sizes in _UNIT_SIZES.items():
        if symbol in sizes:
            exact_size = Fraction(str(sizes[symbol]))  # by its text, 0.001 is exactly 1/1000
            return _Unit((quantity, slash, denominator), exact_size)

    as_dates = _parse_date_unit(f"{units} since {_ANY_DATE}", calendar="")
    if as_dates is None:
        return None
    return _Unit("duration", as_dates.size)


def _parse_uneven_date_unit(units: str, calendar: str) -> _Unit | None:
    """Parse months or years since a date. They differ in length, so equal only their like."""
    duration, _, start = units.partition(" since ")
    origin = _parse_date_unit(f"days since {start}", calendar)
    if origin is None:
        return None
    singular = duration.lower().rstrip("s")
    return _Unit(quantity=(singular, origin), size=Fraction(1))


@functools.lru_cache(256)
def _parse_date_unit(units: str, calendar: str) -> _Unit | None:
    """Parse units such as "days since 2000-01-01", if cftime can. The base unit is the second."""
    if not is_date_units(units):
        return None
    import cftime  # only here, since most data sets have one unit of time, or none

    duration, _, start = units.partition(" since ")
    symbol = _symbol_of(duration.strip())
    size_factor = Fraction(1)
    if symbol in _SUBSECOND_UNITS:
        size_factor = _SUBSECOND_UNITS[symbol]
        symbol = "s"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of years before 1
            origin, one_later = cftime.num2date(
                [0, 1], f"{symbol} since {start}", calendar.lower() or "standard"
            )
            origin_day = origin.toordinal()
    except (ValueError, TypeError, OverflowError):
        return None
    origin_seconds = ((origin_day * 24 + origin.hour) * 60 + origin.minute) * 60 + origin.second
    step_microseconds = (one_later - origin) // _MICROSECOND
    return _Unit(
        quantity="real" if origin.calendar in _REAL_CALENDARS else origin.calendar,
        size=Fraction(step_microseconds, 10**6) * size_factor,
        origin=origin_seconds + Fraction(origin.microsecond, 10**6),
    )


@functools.lru_cache(256)
def _normalize(units: str) -> dict[str, int] | str:
    """Give the power of each symbol, which is the same for m/s, m s-1 and meters s**-1.

    Units that are no such product stay a text.
    """
    units = re.sub(r"(deg(rees?)?) ", r"\1_", units, flags=re.IGNORECASE)  # "degrees C" is one unit
    units = units.replace(" per ", "/")
    # kg/(m2 s) becomes kg/m2/s.
    units = re.sub(r"/\s*\(([^()/]*)\)", lambda match: "/" + "/".join(match[1].split()), units)
    unparsed = _FACTOR.sub("", units)
    if unparsed:
        return units
    powers: collections.Counter[str] = collections.Counter()
    for factor in _FACTOR.finditer(units):
        power = int(factor["power"] or 1)
        powers[_symbol_of(factor["unit"])] += -power if factor["slash"] else power
    return {symbol: power for symbol, power in powers.items() if power and symbol != "1"}


def _symbol_of(word: str) -> str:
    """Give the usual spelling of one unit or number."""
    if _NUMBER.fullmatch(word):
        return f"{float(word):g}"
    for symbol, spellings in _SPELLINGS.items():
        if re.fullmatch(spellings, word, re.IGNORECASE):
            return symbol
    # In a short symbol, capitals have a meaning. In a longer word, they are only a style.
    if len(word) > 2 and word.isupper():
        return word.lower()
    return word
