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
from dali_cosmo._formats.declaration import Coordinates, Declaration, is_time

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
_OF_A_SECOND = {"us": Fraction(1, 10**6), "ns": Fraction(1, 10**9)}
_FACTOR = re.compile(r"(/?)\s*([^\s/*.^\d-]+|[\d.]+(?:e[-+]?\d+)?)(?:\^|\*\*)?([-+]?\d+)?[\s*.]*")
_LENGTHS = {"mm": 1e-3, "cm": 1e-2, "m": 1, "km": 1e3}
_PRESSURES = {"Pa": 1, "hPa": 1e2, "kPa": 1e3, "dbar": 1e4, "bar": 1e5}
_DISTANCES = {"pc": 1, "kpc": 1e3, "Mpc": 1e6, "Gpc": 1e9}
_AGES = {"yr": 1, "kyr": 1e3, "Myr": 1e6, "Gyr": 1e9}
_REAL_CALENDARS = ("standard", "proleptic_gregorian", "julian")  # which name the same days
_MICROSECOND = datetime.timedelta(microseconds=1)


class Measure(NamedTuple):
    """A value v in some units is `origin + v * size` in those that all of its kind share."""

    kind: object
    size: Fraction
    origin: Fraction = Fraction(0)


def are_same(one: Declaration, other: Declaration) -> bool:
    if is_time(one.units) and (clock := _clock(*one[:2])):
        return clock == _clock(*other[:2])
    return (_factors(one.units), one.calendar) == (_factors(other.units), other.calendar)


def times_in(wanted: Declaration, times: Array, given: Declaration) -> Array | None:
    """The times in other units; None unless both are times that can be related."""
    new, old = _clock(*wanted[:2]), _clock(*given[:2])
    if not new or not old or new.kind != old.kind or times.dtype.kind not in "iuf":
        return None
    factor = old.size / new.size
    shift = (old.origin - new.origin) / new.size
    exact = times.astype(np.longdouble) * factor.numerator / factor.denominator
    exact += np.longdouble(shift.numerator) / shift.denominator
    is_whole = times.dtype.kind != "f" and (exact == exact.round()).all()
    return np.asarray(exact.astype(np.int64 if is_whole else np.float64))


def conversion(given: Coordinates, wanted: Coordinates) -> tuple[float, float] | None:
    """The factor and then the shift that bring coordinates to the units of others.

    None for dates that cannot be related. Other units that we do not know count as the same.
    """
    if (given.units, given.calendar) == (wanted.units, wanted.calendar):
        return 1, 0
    old = _measure(given.units, given.calendar)
    new = _measure(wanted.units, wanted.calendar)
    if old and new and old.kind == new.kind:
        return float(old.size / new.size), float((old.origin - new.origin) / new.size)
    if given.units and wanted.units and (is_time(given.units) or is_time(wanted.units)):
        return None
    return 1, 0


def seconds_in_unit(coordinates: Coordinates) -> float | None:
    unit = coordinates.units.partition(" since ")[0]
    clock = _clock(f"{unit} since 2000-01-01", coordinates.calendar)
    return float(clock.size) if clock else None


@functools.lru_cache(256)
def _measure(units: str, calendar: str) -> Measure | None:
    if not units:
        return None
    if is_time(units):
        # Months and years differ in length, so they compare only with others from the same date.
        unit, _, start = units.partition(" since ")
        origin = _clock(f"days since {start}", calendar)
        uneven = origin and Measure((unit.lower().rstrip("s"), origin), Fraction(1))
        return _clock(units, calendar) or uneven
    symbol, slash, below = units.partition("/")  # as in Mpc/h
    for kind, sizes in enumerate([_LENGTHS, _PRESSURES, _DISTANCES, _AGES]):
        if _symbol(symbol) in sizes:
            return Measure((kind, slash, below), Fraction(str(sizes[_symbol(symbol)])))
    clock = _clock(f"{units} since 2000-01-01", "")
    return clock and Measure("duration", clock.size)


def _symbol(word: str) -> str:
    known = (symbol for symbol, ways in _SPELLINGS.items() if re.fullmatch(ways, word, re.I))
    if re.fullmatch(r"[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?", word):
        return f"{float(word):g}"
    return next(known, word.lower() if word[2:] and word.isupper() else word)


@functools.lru_cache(256)
def _factors(units: str) -> object:
    """The same for m/s, m s-1 and meters s**-1."""
    units = re.sub(r"(?i)(deg(rees?)?) ", r"\1_", units).replace(" per ", "/")
    units = re.sub(r"/\s*\(([^()/]*)\)", lambda below: "/" + "/".join(below[1].split()), units)
    if _FACTOR.sub("", units):
        return units
    powers: collections.Counter[str] = collections.Counter()
    for slash, word, power in _FACTOR.findall(units):
        powers[_symbol(word)] += int(power or 1) * (-1 if slash else 1)
    return {symbol: power for symbol, power in powers.items() if power and symbol != "1"}


@functools.lru_cache(256)
def _clock(units: str, calendar: str) -> Measure | None:
    """In seconds. None unless cftime takes these for units of time."""
    if not is_time(units):
        return None
    import cftime  # only here, since most data sets have one unit of time, or none

    unit, _, start = units.partition(" since ")
    unit = _symbol(unit.strip())
    share = _OF_A_SECOND.get(unit)  # xarray writes these, but cftime does not know them
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of years before 1
            first, second = cftime.num2date(
                [0, 1], f"{'s' if share else unit} since {start}", calendar.lower() or "standard"
            )
            days = first.toordinal()
    except (ValueError, TypeError, OverflowError):
        return None
    seconds = ((days * 24 + first.hour) * 60 + first.minute) * 60 + first.second
    return Measure(
        kind="real" if first.calendar in _REAL_CALENDARS else first.calendar,
        size=Fraction((second - first) // _MICROSECOND, 10**6) * (share or 1),
        origin=seconds + Fraction(first.microsecond, 10**6),
    )
