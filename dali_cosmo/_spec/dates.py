"""Parses dates as they stand in a `region`, and in the names of files: 2019_10, 185001-189912."""

import datetime
import re

# What `parse_date_as_seconds` returns, as CF's attributes `units` and `calendar` would say it.
UNITS_AND_CALENDAR = "seconds since 0001-01-01", "proleptic_gregorian"

# Both have six groups, for the year, month, day, hour, minute and second. Later ones may be absent.
_SEPARATED_DATE = re.compile(r"([0-9]{4})" + r"(?:[-_./T: ]([0-9]{1,2}))?" * 5 + "Z?")
_PACKED_DATE = re.compile(r"([0-9]{4})([0-9]{2})" + r"(?:[-_T]?([0-9]{2}))?" * 4 + "Z?")

_DIGITS_IN_A_YEAR = 4
# Digits that would be a date outside the years 1800 to 2299 are taken for a step's number.
_FIRST_CENTURY = "18"
_LAST_CENTURY = "22"


def parse_date_as_seconds(text: str) -> float | None:
    """The time at which a date, or a span of two dates, begins. None if the text is neither.

    The year must come first.
    """
    start = _parse_start_of_span(text)
    if start is None:
        start = _parse_date(text)
    if start is None:
        return None
    return (start - datetime.datetime.min).total_seconds()


def spell_date(value: object) -> str | None:
    """Bring a date to the form 2019-10-01 06:00:00, in UTC. None if it is no date.

    It need not be a day of our calendar, since a model's may have a 30th of February.
    """
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    match = _SEPARATED_DATE.fullmatch(str(value))
    if match is None or not isinstance(value, str | datetime.date):
        return None
    year, month, day, hour, minute, second = _numbers_in(match)
    if not (1 <= month <= 12 and 1 <= day <= 31 and hour < 24 and minute < 60 and second < 60):
        return None
    date = f"{year:04}-{month:02}-{day:02}"
    if hour == minute == second == 0:
        return date
    return f"{date} {hour:02}:{minute:02}:{second:02}"


def is_packed_date(text: str) -> bool:
    """Whether digits such as 20191031 are a date, rather than a year or a step's number."""
    if not text.isdigit() or len(text) <= _DIGITS_IN_A_YEAR:
        return False
    century = text[:2]
    return _FIRST_CENTURY <= century <= _LAST_CENTURY and _parse_date(text) is not None


def _parse_start_of_span(text: str) -> datetime.datetime | None:
    """Parse the first of two dates of equal length, with a - or _ between them."""
    middle = len(text) // 2
    first = text[:middle]
    separator = text[middle : middle + 1]
    last = text[middle + 1 :]
    if separator in ("-", "_") and len(first) == len(last) and first <= last:
        return _parse_date(first)
    return None


def _parse_date(text: str) -> datetime.datetime | None:
    match = _SEPARATED_DATE.fullmatch(text) or _PACKED_DATE.fullmatch(text)
    if match is None:
        return None
    year, month, day, hour, minute, second = _numbers_in(match)
    try:
        return datetime.datetime(year, month, day, hour, minute, second)
    except ValueError:  # such as for month 13
        return None


def _numbers_in(date: re.Match[str]) -> list[int]:
    """The six numbers of a date. Those that it leaves out are at their least."""
    return [int(digits) for digits in (*date.groups("1")[:3], *date.groups("0")[3:])]
