"""Tells whether two `units` attributes mean the same, and converts between CF's units of time."""

import collections
import datetime
import functools
import re
from fractions import Fraction

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.declaration import Declaration, is_time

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
_SECONDS = {"d": 86400, "h": 3600, "min": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_FACTOR = re.compile(r"(/?)\s*([^\s/*.^\d-]+|[\d.]+(?:e[-+]?\d+)?)(?:\^|\*\*)?([-+]?\d+)?[\s*.]*")
_SINCE = re.compile(
    r"(\w+) since (\d+)-(\d+)-(\d+)(?:[T ]+(\d+)(?::(\d+)(?::(\d+(?:\.\d*)?))?)?)?"
    r"\s*(?:Z|UTC|[-+]0+:?0*)?"
)
_MONTHS = {
    **dict.fromkeys(["noleap", "365_day"], (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)),
    **dict.fromkeys(["all_leap", "366_day"], (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)),
    "360_day": (30,) * 12,
}


def are_same(one: Declaration, other: Declaration) -> bool:
    if is_time(one.units) and (clock := _clock(*one[:2])):
        return clock == _clock(*other[:2])
    return (_factors(one.units), one.calendar) == (_factors(other.units), other.calendar)


def times_in(wanted: Declaration, times: Array, given: Declaration) -> Array | None:
    """The times in other units; None unless both are times that can be related."""
    new, old = _clock(*wanted[:2]), _clock(*given[:2])
    if not new or not old or new[0] != old[0] or times.dtype.kind not in "iuf":
        return None
    factor, shift = old[1] / new[1], (old[2] - new[2]) / new[1]
    exact = times.astype(np.longdouble) * factor.numerator / factor.denominator
    exact += np.longdouble(shift.numerator) / shift.denominator
    is_whole = times.dtype.kind != "f" and (exact == exact.round()).all()
    return np.asarray(exact.astype(np.int64 if is_whole else np.float64))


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
def _clock(units: str, calendar: str) -> tuple[object, Fraction, Fraction] | None:
    """The calendar, the seconds in one unit, and those at which the count begins."""
    if not (found := _SINCE.fullmatch(units)) or _symbol(found[1]) not in _SECONDS:
        return None
    year, month, day = map(int, found.groups()[1:4])
    hours, minutes, seconds = (Fraction(part or 0) for part in found.groups()[4:])
    calendar = calendar.lower()
    # The standard calendar is the Julian one up to 1582.
    is_modern = calendar in ("", "standard", "gregorian") and year > 1582
    if months := _MONTHS.get(calendar):
        days = year * sum(months) + sum(months[: month - 1]) + day
    elif is_modern or calendar == "proleptic_gregorian":
        try:
            days = datetime.date(year, month, day).toordinal()
        except ValueError:
            return None
    else:
        return None
    start = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return months, Fraction(str(_SECONDS[_symbol(found[1])])), start
