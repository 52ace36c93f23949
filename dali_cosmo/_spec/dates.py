"""Dates as they stand in the names of files: 2019_10, 2019-10-01T06, 185001-189912."""

import datetime
import re

SECONDS_UNITS = "seconds since 0001-01-01", "proleptic_gregorian"  # those of `seconds_at`
_SEPARATED = re.compile(r"([0-9]{4})" + r"(?:[-_./T: ]([0-9]{1,2}))?" * 5 + "Z?")
_PACKED = re.compile(r"([0-9]{4})([0-9]{2})" + r"(?:[-_T]?([0-9]{2}))?" * 4 + "Z?")


def seconds_at(text: str) -> float | None:
    """The time at which a date, or a span of two, begins. The year must come first."""
    half = len(text) // 2
    first, last = text[:half], text[half + 1 :]
    is_span = text[half : half + 1] in ("-", "_") and len(first) == len(last) and first <= last
    start = (_date(first) if is_span else None) or _date(text)
    return (start - datetime.datetime.min).total_seconds() if start else None


def is_packed_date(text: str) -> bool:
    """Whether digits such as 20191031 are a date. Far from our time they are a step's number."""
    return text.isdigit() and "18" <= text[:2] <= "22" and len(text) > 4 and bool(_date(text))


def _date(text: str) -> datetime.datetime | None:
    if not (found := _SEPARATED.fullmatch(text) or _PACKED.fullmatch(text)):
        return None
    year, month, day = (int(each or 1) for each in found.groups()[:3])
    hour, minute, second = (int(each or 0) for each in found.groups()[3:])
    try:
        return datetime.datetime(year, month, day, hour, minute, second)
    except ValueError:
        return None
