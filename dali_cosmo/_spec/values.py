"""The basic values in a spec: lists, numbers, axes' letters and slicings.

The `Annotated` types are for pydantic models. Each accepts the ways in which people write a value,
and brings it to one form. Their validators raise ValueError, to which `validation.py` adds the key.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    StrictFloat,
    StrictInt,
    WrapValidator,
)

from dali_cosmo._errors import short_repr

SPACE = "xyz"  # the letters of the spatial axes
INTEGER_LIMIT = 2**62  # every size and index is below this, so that sums of two fit an int64

_LARGEST_EXACT_FLOAT = 2**53  # up to here, a float64 holds every whole number
_UINT64_LIMIT = 2**64
_LONGEST_PATH = 4096

Slicing = int | list[int | None]  # an index, or a slice's [start, stop] or [start, stop, step]


# Axes and slicings


def keep_spatial_axes(axes: str) -> str:
    """The spatial axes among these, in the same order."""
    return "".join(axis for axis in axes if axis in SPACE)


def frames_as_range(frames: int | list[int]) -> range:
    """The frames of a window that the key `frames` selects."""
    if isinstance(frames, list):
        return range(*frames)
    return range(frames, frames + 1)


def select_cells(slicing: Slicing, extent: int) -> range:
    """The cells that a slicing selects on an axis of this length, as a Python slice would."""
    return range(extent)[_to_slice(slicing)]


def least_extent(slicing: Slicing) -> int:
    """The length of the shortest axis that holds the slicing's bounds, and a cell between them."""
    bounds = _to_slice(slicing)
    start: int = bounds.start or 0
    stop: int = bounds.stop or 0
    if start >= 0 and stop <= 0:  # they leave out cells at the two ends
        return start + abs(stop) + 1
    return max(abs(start), abs(stop))


def _to_slice(slicing: Slicing) -> slice:
    if isinstance(slicing, list):
        return slice(*slicing)
    if slicing == -1:
        return slice(-1, None)
    return slice(slicing, slicing + 1)


# Lists


def as_list(value: Any) -> Any:
    """The value if it is a list, and otherwise a list of just that value."""
    if isinstance(value, list):
        return value
    return [value]


def require_distinct(items: list[Any]) -> list[Any]:
    if len(set(items)) < len(items):
        raise ValueError(f"{short_repr(items)} holds a value twice. Give each once.")
    return items


Listed = BeforeValidator(as_list)
NotEmpty = Field(min_length=1)
Distinct = AfterValidator(require_distinct)


# Numbers


def int_if_whole(value: Any) -> Any:
    """Convert a float such as 64.0 or 1e6 to an int, and leave any other value as it is."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def is_index(value: Any) -> bool:
    """Whether it is a whole number from 0 up. True and False are not."""
    return type(value) is int and 0 <= value < INTEGER_LIMIT


def is_number(value: Any) -> bool:
    """Whether it is an int or a float. True and False are not."""
    return type(value) in (int, float)


def float_if_exact(value: Any, to_float: Callable[[Any], float]) -> float:
    """Convert to a float, unless it is a whole number that would round, such as an identifier."""
    if type(value) is int and _LARGEST_EXACT_FLOAT < abs(value) < _UINT64_LIMIT:
        return value
    return to_float(value)


def _refuse_nan(value: float) -> float:
    if math.isnan(value):
        raise ValueError("NaN compares with nothing. Give a number.")
    return value


def _require_numbers_as_bounds(bounds: Any) -> Any:
    if isinstance(bounds, list) and None in bounds:
        raise ValueError("has no number for one end. For an open end, write .inf or -.inf.")
    return bounds


def _require_bounds(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError(f"{short_repr(bounds)} is not a range. Write [lo, hi], the lower first.")
    return bounds


Index = Annotated[StrictInt, Field(ge=0, lt=INTEGER_LIMIT), BeforeValidator(int_if_whole)]
Count = Annotated[StrictInt, Field(ge=1, lt=INTEGER_LIMIT), BeforeValidator(int_if_whole)]
Indices = Annotated[list[Index], NotEmpty, Listed, Distinct]
Chance = Annotated[StrictFloat, Field(ge=0, le=1)]
Number = Annotated[
    StrictFloat,
    AfterValidator(_refuse_nan),
    WrapValidator(float_if_exact),
    PlainSerializer(lambda number: number),  # or pydantic would dump a large int as a float
]
Bounds = Annotated[  # both ends are inside
    list[Number],
    Listed,
    BeforeValidator(_require_numbers_as_bounds),
    AfterValidator(_require_bounds),
]


# Paths


def require_possible_path(path: str) -> str:
    """Return the path, or refuse it if no file system could have it."""
    if "\0" in path:
        raise ValueError(f"{short_repr(path)} holds a NUL character, which no path can. Remove it.")
    if len(path) > _LONGEST_PATH:
        raise ValueError(
            f"{short_repr(path)} has {len(path):,} characters, which no path can have."
        )
    return path
