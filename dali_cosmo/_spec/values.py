"""The kinds of value that spec keys take, each brought to one form."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    StrictFloat,
    StrictInt,
    ValidationInfo,
    WrapValidator,
)

from dali_cosmo._errors import brief, suggest
from dali_cosmo._spec import raw, weights
from dali_cosmo._spec.number_files import with_numbers_read
from dali_cosmo._spec.steps import parse_step

SPACE = "xyz"
Slicing = int | list[int | None]  # an index, or a slice's bounds
_LARGEST = 2**62
_WIDEST_PAD = 2**20
_LONGEST_PATH = 4096
_MISPLACED = {
    "n": "the batch axis always comes first. Drop it.",
    "t": "time is never turned, wrapped or cropped. Drop it; `frames` cuts windows in time.",
}


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def spatial(axes: str) -> str:
    return "".join(axis for axis in axes if axis in SPACE)


def as_range(frames: int | list[int]) -> range:
    return range(*frames) if isinstance(frames, list) else range(frames, frames + 1)


def within(slicing: Slicing, extent: int) -> range:
    """The cells that a slicing selects of `extent`, as a Python slice would."""
    bounds = slicing if isinstance(slicing, list) else [slicing, slicing + 1 or None]
    return range(extent)[slice(*bounds)]


def reach(slicing: Slicing) -> int:
    """The least extent that holds the slicing's bounds, and a cell between them."""
    start, stop, *_ = slicing if isinstance(slicing, list) else [slicing, slicing + 1 or None]
    from_both_ends = (start or 0) >= 0 >= (stop or 0)
    ends = abs(start or 0), abs(stop or 0)
    return sum(ends) + 1 if from_both_ends else max(ends)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _not_nan(value: float) -> float:
    if math.isnan(value):
        raise ValueError("NaN compares with nothing. Give a number.")
    return value


def _exact(value: Any, as_float: Callable[[Any], float]) -> float:
    """The value as a float, unless it is a whole number that would round, such as an identifier."""
    return value if type(value) is int and 2**53 < abs(value) < 2**64 else as_float(value)


def _letters(allowed: str) -> Callable[[Any], str]:
    """A validator for a string of axes. If `allowed` has `cc`, both `c` and `cc` are accepted."""

    def check(value: Any) -> str:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = "".join(value)
        letters = value.lower() if isinstance(value, str) else "?"
        strays = set(letters) - set(allowed)
        if strays and strays <= _MISPLACED.keys():
            raise ValueError(f"{brief(value)} has {min(strays)}, but {_MISPLACED[min(strays)]}")
        single = letters.replace("cc", "c", allowed.count("cc"))
        if strays or len(set(single)) < len(single):
            raise ValueError(
                f"{brief(value)} is not a row of axes. Use each of "
                f"{', '.join(dict.fromkeys(allowed))} at most once"
                + (", or cc for a tensor's two axes." if "cc" in allowed else ".")
            )
        return letters

    return check


def _one_axis(allowed: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        letter = value.lower() if isinstance(value, str) else "?"
        if letter == "t" and "t" not in allowed:
            raise ValueError(f"has t, but {_MISPLACED['t']}")
        if letter not in tuple(allowed):
            choices = f"{', '.join(allowed[:-1])} or {allowed[-1]}"
            raise ValueError(f"{brief(value)} is not a spatial axis. Use {choices}.")
        return letter

    return check


def _one_key_per_axis(value: Any) -> Any:
    if isinstance(value, dict) and len({str(key).lower() for key in value}) < len(value):
        raise ValueError(f"an axis is given twice in {brief(list(value))}. Keep one.")
    return value


def possible_path(path: str) -> str:
    if "\0" in path:
        raise ValueError(f"{brief(path)} holds a NUL character, which no path can. Remove it.")
    if len(path) > _LONGEST_PATH:
        raise ValueError(f"{brief(path)} has {len(path):,} characters, which no path can have.")
    return path


def _inner_paths(value: Any) -> str | list[str]:
    """One path inside a file, or a list of them, without a leading slash."""
    paths = listed(value)
    if not paths or not all(isinstance(path, str) and path.strip("/") for path in paths):
        raise ValueError(f"{brief(value)} is not a path or a list of paths. Put numbers in quotes.")
    paths = ["/".join(filter(None, possible_path(path).split("/"))) for path in paths]
    return paths if isinstance(value, list) else str(paths[0])


def _file(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(
            f"{brief(value)} is not one path. Put one with braces in quotes; to join several "
            "files, write `dataset: [{file: a.npy}, {file: b.npy}]`."
        )
    return possible_path(value)


def _datasets(allowed_axes: str, **others: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A validator like `_inner_paths`, but an entry of a list may be a mapping."""
    checks = {
        "dataset": _inner_paths,
        "axes": _letters(allowed_axes),
        "file": _file,
        "align": _alignment,
        **others,
    }

    def entry(given: Any) -> Any:
        if not isinstance(given, dict):
            return _inner_paths([given])[0]
        for key in given.keys() - checks.keys():
            raise ValueError(f"{brief(given)} has the unknown key {key!r}. {suggest(key, checks)}")
        if isinstance(given.get("dataset"), list):
            raise ValueError(f"{brief(given)} needs one path as its `dataset`. Give each an entry.")
        return {key: checks[key](item) for key, item in given.items() if item is not None}

    def check(value: Any) -> Any:
        if isinstance(value, dict):
            raise ValueError(f"{brief(value)} is not a path. Put a mapping in a list: [{{...}}].")
        return list(map(entry, value)) if isinstance(value, list) and value else _inner_paths(value)

    return check


def _regex(value: str) -> str:
    value = value.removeprefix("/")
    try:
        re.compile(value)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{brief(value)} is not a regular expression: {error}.") from None
    return value


def _is_index(value: Any) -> bool:
    return type(value) is int and 0 <= value < _LARGEST


def _slicing(value: Any) -> Any:
    items = [_whole(item) for item in listed(value)]
    given = [item for item in items if item is not None or not items[1:]]
    if not 1 <= len(items) <= 3 or not all(type(i) is int and abs(i) < _LARGEST for i in given):
        raise ValueError(
            f"{brief(value)} is no part of an axis. Write [start, stop], [start, stop, step] or an "
            "index, in whole numbers that count cells or frames from 0."
        )
    if len(items) == 1:
        return items[0]
    start, stop, step = items[0] or 0, items[1], (*items, None)[2]
    is_backwards = stop is not None and (stop == 0 or (start >= stop and (stop > 0 or start < 0)))
    if is_backwards or (step is not None and step < 1):
        raise ValueError(
            f"{value} is empty. Make stop greater than start, and step at least 1."
            + " For the end, write null." * (stop == 0)
        )
    return [start, stop] if step in (1, None) else [start, stop, step]


def _bounds(value: Any) -> Any:
    if not isinstance(slicing := _slicing(value), list):
        raise ValueError(f"{brief(value)} is not a range. Write [start, stop].")
    return slicing


def _frames(value: Any) -> Any:
    slicing = _slicing(value)
    if not all(map(_is_index, listed(slicing))):
        raise ValueError(f"{value} must count from a window's first frame, which is 0.")
    if isinstance(slicing, list) and slicing[2:] and slicing[1] < slicing[2]:
        raise ValueError(
            f"{slicing} would be [start, stop, step], which is frame {slicing[0]} alone. For "
            f"several frames write [start, stop], as in [{slicing[0]}, {slicing[2] + 1}]."
        )
    return slicing


def _per_axis(least: int, example: str, most: int = _LARGEST) -> Callable[[Any], Any]:
    def size(given: Any) -> int:
        given = _whole(given[0] if isinstance(given, list) and len(given) == 1 else given)
        if not _is_index(given) or given < least:
            raise ValueError(f"{brief(given)} is not a size. Write {example}.")
        if given > most:
            raise ValueError(f"{given:,} is over the limit of {most:,} cells. Lower it.")
        return int(given)

    def check(value: Any) -> int | dict[str, int]:
        if isinstance(value, dict):
            axis = _one_axis(SPACE)
            return {axis(name): size(item) for name, item in _one_key_per_axis(value).items()}
        return size(value)

    return check


def _pad(value: Any) -> Any:
    check = _per_axis(0, "3, or {x: 3, y: 0}", _WIDEST_PAD)
    return list(map(check, value)) if isinstance(value, list) and value[1:] else check(value)


def _columns(value: Any) -> Any:
    columns = [_whole(column) for column in listed(value)]
    if not columns or not all(_is_index(c) or (isinstance(c, str) and c) for c in columns):
        raise ValueError(f"{brief(value)} is not a list of columns. Give names, or numbers from 0.")
    return columns if isinstance(value, list) else columns[0]


def _column(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError(f"{brief(value)} is not one column. Give a name, or a number from 0.")
    return _columns(value)


def _row(value: Any) -> Any:
    if not (_is_index(value) or isinstance(value, str)):
        raise ValueError(f'{brief(value)} is not a row. Write a capture in quotes, as "{{sim}}".')
    return value


def _captures(value: Any) -> str | list[str]:
    names = list(map(_capture, listed(value) or [value]))
    return names if names[1:] else names[0]


def _capture(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w+|\{\w+\}", value):
        raise ValueError(
            f"{brief(value)} is not the name of a capture. Write it as in {{t: step}}."
        )
    return value.strip("{}")


def _endpoint(value: str) -> str:
    if not re.fullmatch(r"https?://[^/@?#\s]+(/[^@?#\s]*)?", value):
        raise ValueError(
            f"{brief(value)} is not a server's address, with no password or query. Write it as "
            "https://host or http://host:port."
        )
    return value.rstrip("/")


def _words_or(value: Any, as_numbers: Callable[[Any], Any]) -> Any:
    words = [item for item in listed(value) if isinstance(item, str)]
    if words and len(words) < len(listed(value)):
        raise ValueError(f"{brief(value)} mixes words with other values. Put each word in quotes.")
    return _distinct(words) if words else as_numbers(value)


def _step(entry: Any, info: ValidationInfo) -> Any:
    entry = with_numbers_read(entry, (info.context or {}).get("folder", ""))
    try:
        parse_step(entry)
    except OverflowError:
        raise ValueError(f"{brief(entry)} holds a number too large for a float.") from None
    return entry


def _list_of_lists(value: Any) -> Any:
    value = listed(value)
    return value if all(isinstance(item, list) for item in value) else [value]


def _distinct(items: list[Any]) -> list[Any]:
    if len(set(items)) < len(items):
        raise ValueError(f"{brief(items)} holds a value twice. Give each once.")
    return items


def _fraction(value: Any) -> float | list[float]:
    if type(value) is float and 0 < value < 1:
        return value
    is_pair = isinstance(value, list) and [type(end) in (int, float) for end in value] == [True] * 2
    if is_pair and 0 <= value[0] < value[1] <= 1:
        return [float(end) for end in value]
    raise ValueError(
        f"{brief(value)} is no share of the samples. Write a number between 0 and 1, as 0.1, or "
        "an interval, as [0.2, 0.4], without quotes."
    )


def _periodic(value: Any) -> str | dict[str, int | None]:
    """Some axes; or the cells after which each repeats, with None for all that it has."""
    if not isinstance(value, dict):
        return "".join(sorted(_letters(SPACE)(value)))
    axes = "".join(sorted(map(_one_axis(SPACE), _one_key_per_axis(value))))
    given = {axis: length for axis, length in value.items() if length is not None}
    lengths: Any = _per_axis(1, "{x: 360}, or {x: 360, y: null} if all of y repeats")(given)
    return {axis: lengths.get(axis) for axis in axes} if lengths else axes


def _alignment(value: Any) -> str:
    if value != "position":
        raise ValueError(f"{brief(value)} is no way to align. Write `align: position`, or drop it.")
    return "position"


def _bin_origin(value: Any) -> float | str:
    if value != "group_min" and not (type(value) in (int, float) and abs(value) < _LARGEST):
        raise ValueError(f"{brief(value)} is not an origin. Write a number, or group_min.")
    return value if isinstance(value, str) else _exact(value, float)


Listed = BeforeValidator(listed)
NotEmpty = Field(min_length=1)
Distinct = AfterValidator(_distinct)
PerAxis = BeforeValidator(_one_key_per_axis)
Index = Annotated[StrictInt, Field(ge=0, lt=_LARGEST), BeforeValidator(_whole)]
Count = Annotated[StrictInt, Field(ge=1, lt=_LARGEST), BeforeValidator(_whole)]
Indices = Annotated[list[Index], NotEmpty, Listed, Distinct]
Number = Annotated[
    StrictFloat,
    AfterValidator(_not_nan),
    WrapValidator(_exact),
    PlainSerializer(lambda number: number),
]
Files = Annotated[list[Annotated[str, NotEmpty, AfterValidator(possible_path)]], NotEmpty, Listed]
Regex = Annotated[str, AfterValidator(_regex)]
InnerPaths = Annotated[str | list[str], BeforeValidator(_inner_paths)]
FieldDatasets = Annotated[Any, BeforeValidator(_datasets("ntcc" + SPACE, raw=raw.checked))]
LabelDatasets = Annotated[Any, BeforeValidator(_datasets("ntcc"))]
StoredAxes = Annotated[str, BeforeValidator(_letters("ntcc" + SPACE))]
LabelAxes = Annotated[str, BeforeValidator(_letters("ntcc"))]
DeliveredAxes = Annotated[str, BeforeValidator(_letters("tc" + SPACE))]
AxisSet = Annotated[
    str, BeforeValidator(_letters(SPACE)), AfterValidator(lambda axes: "".join(sorted(axes)))
]
RegionAxis = Annotated[str, BeforeValidator(_one_axis(SPACE + "t"))]
Cells = Annotated[Slicing, BeforeValidator(_slicing)]
Bounds = Annotated[list[int | None], BeforeValidator(_bounds)]
Frames = Annotated[int | list[int], BeforeValidator(_frames)]
Crop = Annotated[int | dict[str, int], BeforeValidator(_per_axis(1, "64, or {x: 64, y: 32}"))]
Pad = Annotated[int | list[int] | dict[str, int], BeforeValidator(_pad)]
Region = Annotated[dict[RegionAxis, Cells], PerAxis]
File = Annotated[str, BeforeValidator(_file)]
Columns = Annotated[Any, BeforeValidator(_columns)]
Column = Annotated[Any, BeforeValidator(_column)]
Row = Annotated[Any, BeforeValidator(_row)]
Classes = Annotated[
    list[Number], NotEmpty, Listed, Distinct, WrapValidator(_words_or), PlainSerializer(list)
]
Steps = Annotated[list[Annotated[Any, AfterValidator(_step)]], Listed]
ChannelLists = Annotated[list[list[Index]], BeforeValidator(_list_of_lists)]
BinOrigin = Annotated[Any, BeforeValidator(_bin_origin)]
Chance = Annotated[StrictFloat, Field(ge=0, le=1)]
Join = Annotated[dict[RegionAxis, Annotated[Any, BeforeValidator(_captures)]], PerAxis]
FrameSteps = Annotated[list[Count], NotEmpty, Listed, Distinct]
Weights = Annotated[Any, BeforeValidator(weights.checked)]
Raw = Annotated[Any, BeforeValidator(raw.checked)]
Fraction = Annotated[Any, BeforeValidator(_fraction)]
Periodic = Annotated[Any, BeforeValidator(_periodic)]
Alignment = Annotated[str, BeforeValidator(_alignment)]
Endpoint = Annotated[str, AfterValidator(_endpoint)]
