"""The types of the keys that name axes, or give a size or a slicing for each.

An axis is a letter: n for samples, t for time, c for channels, and x, y and z for space. A stored
tensor has cc, for its two axes of components, and samples may lie on two axes, nn.
"""

import datetime
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from dali_cosmo._errors import short_repr
from dali_cosmo._spec.dates import spell_date
from dali_cosmo._spec.values import INTEGER_LIMIT, SPACE, as_list, int_if_whole, is_index

FIELD_AXES = "nntcc" + SPACE  # those that a field's dataset may store
LABEL_AXES = "nntcc"
_DELIVERED_AXES = "tc" + SPACE
_REGION_AXES = SPACE + "t"

_WIDEST_PAD = 2**20
_NOT_AN_AXIS = "?"  # stands for a value that is not even text
# Axes that people name where they do not belong, with what to tell them.
_WHY_NOT_ALLOWED = {
    "n": "the batch axis always comes first. Drop it.",
    "t": "time is never flipped, permuted, wrapped or cropped. Drop it; `frames` cuts windows in "
    "time.",
}


# Letters


def parse_axes(value: Any, allowed: str) -> str:
    """Bring "XYZ" or [x, y, z] to "xyz". Where `allowed` has cc and nn, those may be single."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "".join(value)
    axes = _to_lowercase(value)

    unknown = set(axes) - set(allowed)
    if unknown and unknown <= _WHY_NOT_ALLOWED.keys():
        axis = min(unknown)
        raise ValueError(f"{short_repr(value)} has {axis}, but {_WHY_NOT_ALLOWED[axis]}")

    if "cc" in allowed:
        once_each = axes.replace("cc", "c", 1).replace("nn", "n", 1)
        exception = ", or cc for a tensor's two axes, or nn for two axes of samples"
    else:
        once_each = axes
        exception = ""
    if unknown or len(set(once_each)) < len(once_each):
        letters = ", ".join(dict.fromkeys(allowed))
        raise ValueError(
            f"{short_repr(value)} is not a row of axes. Use each of {letters} at most "
            f"once{exception}."
        )
    return axes


def _parse_axis_set(value: Any) -> str:
    """Parse spatial axes whose order means nothing, and sort them."""
    return "".join(sorted(parse_axes(value, SPACE)))


def _parse_one_axis(value: Any, allowed: str) -> str:
    axis = _to_lowercase(value)
    if axis == "t" and "t" not in allowed:
        raise ValueError(f"has t, but {_WHY_NOT_ALLOWED['t']}")
    if len(axis) != 1 or axis not in allowed:
        choices = f"{', '.join(allowed[:-1])} or {allowed[-1]}"
        raise ValueError(f"{short_repr(value)} is not a spatial axis. Use {choices}.")
    return axis


def _to_lowercase(value: Any) -> str:
    if isinstance(value, str):
        return value.lower()
    return _NOT_AN_AXIS


def _require_one_key_per_axis(value: Any) -> Any:
    """Refuse a mapping that has both x and X."""
    if isinstance(value, dict):
        axes = {str(key).lower() for key in value}
        if len(axes) < len(value):
            raise ValueError(f"an axis is given twice in {short_repr(list(value))}. Keep one.")
    return value


FieldAxes = Annotated[str, BeforeValidator(lambda value: parse_axes(value, FIELD_AXES))]
LabelAxes = Annotated[str, BeforeValidator(lambda value: parse_axes(value, LABEL_AXES))]
Layout = Annotated[str, BeforeValidator(lambda value: parse_axes(value, _DELIVERED_AXES))]
AxisSet = Annotated[str, BeforeValidator(_parse_axis_set)]
_RegionAxis = Annotated[str, BeforeValidator(lambda value: _parse_one_axis(value, _REGION_AXES))]
_OneKeyPerAxis = BeforeValidator(_require_one_key_per_axis)


# Slicings: `region`, `frames` and a `select`'s `range`


def _parse_slicing(value: Any) -> Any:
    """Bring a slicing to an index, [start, stop] or [start, stop, step]. Only stop stays None."""
    items = [int_if_whole(item) for item in as_list(value)]
    if len(items) == 1 and _is_bound(items[0]):
        return items[0]
    are_bounds = all(item is None or _is_bound(item) for item in items)
    if len(items) not in (2, 3) or not are_bounds:
        raise ValueError(
            f"{short_repr(value)} is no part of an axis. Write [start, stop], [start, stop, step] "
            "or an index, in whole numbers that count cells or frames from 0."
        )

    bounds = slice(*items)
    start = bounds.start or 0
    step = 1 if bounds.step is None else bounds.step
    if _is_always_empty(start, bounds.stop) or step < 1:
        message = f"{value} is empty. Make stop greater than start, and step at least 1."
        if bounds.stop == 0:
            message += " For the end, write null."
        raise ValueError(message)
    if step == 1:
        return [start, bounds.stop]
    return [start, bounds.stop, step]


def _is_bound(value: Any) -> bool:
    return type(value) is int and abs(value) < INTEGER_LIMIT


def _is_always_empty(start: int, stop: int | None) -> bool:
    """Whether the slice selects nothing, however long the axis."""
    if stop is None:
        return False
    count_from_the_same_end = (start < 0) == (stop < 0)
    return stop == 0 or (count_from_the_same_end and start >= stop)


def has_dates(region: Any) -> bool:
    """Whether a region on one axis is given in dates, rather than in frames or cells."""
    return any(isinstance(bound, str | datetime.date) for bound in as_list(region))


def _parse_dates(value: Any) -> list[Any]:
    """Parse [start, stop] or [start, stop, step], with dates or None, and a step in frames."""
    items = as_list(value)
    bounds = items[:2]
    steps = [int_if_whole(step) for step in items[2:] if step not in (None, 1)]
    dates = [spell_date(bound) for bound in bounds]
    are_dates = all(date or bound is None for date, bound in zip(dates, bounds, strict=True))
    are_steps = all(is_index(step) and step > 0 for step in steps)
    if len(items) not in (2, 3) or not are_dates or not are_steps:
        raise ValueError(
            f"{short_repr(value)} is no part of an axis. Write [start, stop] in whole numbers, or "
            'on t in dates, as ["2019-01-01", "2020-01-01"], where either may be null.'
        )
    start, stop = dates
    if start and stop and start >= stop:
        raise ValueError(f"{dates} is empty, since the end is left out. Make the end later.")
    return [*dates, *steps]


def _parse_region_on_axis(value: Any) -> Any:
    if has_dates(value):
        return _parse_dates(value)
    return _parse_slicing(value)


def _require_dates_only_in_time(region: dict[str, Any]) -> dict[str, Any]:
    for axis, cells in region.items():
        if axis != "t" and has_dates(cells):
            raise ValueError(f"{cells} on {axis} are dates. Count its cells, without quotes.")
    return region


def _parse_range(value: Any) -> Any:
    slicing = _parse_slicing(value)
    if not isinstance(slicing, list):
        raise ValueError(f"{short_repr(value)} is not a range. Write [start, stop].")
    return slicing


def _parse_frames(value: Any) -> Any:
    """Parse a slicing of a window. A window has no end to count from, so no bound is negative."""
    slicing = _parse_slicing(value)
    if not all(is_index(bound) for bound in as_list(slicing)):
        raise ValueError(f"{value} must count from a window's first frame, which is 0.")
    if isinstance(slicing, list) and len(slicing) == 3:
        start, stop, step = slicing
        if stop < step:  # such as [0, 1, 2], which was surely meant as a list of frames
            raise ValueError(
                f"{slicing} would be [start, stop, step], which is frame {start} alone. For "
                f"several frames write [start, stop], as in [{start}, {step + 1}]."
            )
    return slicing


_Cells = Annotated[Any, BeforeValidator(_parse_region_on_axis)]  # a `Slicing`, or dates
Region = Annotated[
    dict[_RegionAxis, _Cells], _OneKeyPerAxis, AfterValidator(_require_dates_only_in_time)
]
Range = Annotated[list[int | None], BeforeValidator(_parse_range)]
Frames = Annotated[int | list[int], BeforeValidator(_parse_frames)]


# Sizes: `crop`, `pad` and `periodic`


def _parse_size(value: Any, example: str, least: int, most: int) -> int:
    """Parse a number of cells. `example` shows how to write the key."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    size = int_if_whole(value)
    if not is_index(size) or size < least:
        raise ValueError(f"{short_repr(size)} is not a size. Write {example}.")
    if size > most:
        raise ValueError(f"{size:,} is over the limit of {most:,} cells. Lower it.")
    return int(size)


def _parse_sizes(value: Any, example: str, least: int = 1, most: int = INTEGER_LIMIT) -> Any:
    """Parse one size for all the spatial axes, or a mapping from axes to sizes."""
    if not isinstance(value, dict):
        return _parse_size(value, example, least, most)
    _require_one_key_per_axis(value)
    sizes = {}
    for key, size in value.items():
        axis = _parse_one_axis(key, SPACE)
        sizes[axis] = _parse_size(size, example, least, most)
    return sizes


def _parse_crop(value: Any) -> Any:
    return _parse_sizes(value, example="64, or {x: 64, y: 32}")


def _parse_pad(value: Any) -> Any:
    """Parse sizes as for `crop`, or a list with one for each delivered axis."""

    def parse(sizes: Any) -> Any:
        return _parse_sizes(sizes, example="3, or {x: 3, y: 0}", least=0, most=_WIDEST_PAD)

    if isinstance(value, list) and len(value) > 1:
        return [parse(size) for size in value]
    return parse(value)


def _parse_periodic(value: Any) -> str | dict[str, int | None]:
    """Parse the periodic axes, or a mapping from each to the cells after which it repeats.

    A period of None is the whole axis. If all are None, the result is just the axes.
    """
    if not isinstance(value, dict):
        return _parse_axis_set(value)
    _require_one_key_per_axis(value)
    axes = sorted(_parse_one_axis(key, SPACE) for key in value)
    given = {key: period for key, period in value.items() if period is not None}
    periods = _parse_sizes(given, example="{x: 360}, or {x: 360, y: null} if all of y repeats")
    if not periods:
        return "".join(axes)
    return {axis: periods.get(axis) for axis in axes}


Crop = Annotated[int | dict[str, int], BeforeValidator(_parse_crop)]
Pad = Annotated[int | list[int] | dict[str, int], BeforeValidator(_parse_pad)]
Periodic = Annotated[Any, BeforeValidator(_parse_periodic)]


# `join`


def _parse_captures(value: Any) -> str | list[str]:
    """Parse a capture's name, or a list of several that make a date."""
    if not isinstance(value, list) or not value:
        return _parse_capture(value)
    if len(value) == 1:
        return _parse_capture(value[0])
    return [_parse_capture(name) for name in value]


def _parse_capture(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w+|\{\w+\}", value):
        raise ValueError(
            f"{short_repr(value)} is not the name of a capture. Write it as in {{t: step}}."
        )
    return value.strip("{}")


_Captures = Annotated[Any, BeforeValidator(_parse_captures)]
Join = Annotated[dict[_RegionAxis, _Captures], _OneKeyPerAxis]
