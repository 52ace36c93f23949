"""The key `raw`, which says what a file of bare numbers holds."""

from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._errors import brief, suggest

_MOST_AXES = 6
_LARGEST = 2**62


class Raw(NamedTuple):
    dtype: str
    shape: tuple[int, ...]  # the slowest axis may be -1
    order: str = "C"
    offset: int = 0
    trailer: int = 0

    @classmethod
    def of(cls, keys: dict[str, Any] | None) -> "Raw | None":
        return cls(**{**keys, "shape": tuple(keys["shape"])}) if keys else None


def checked(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not value.keys() >= {"dtype", "shape"}:
        raise ValueError(
            f"{brief(value)} needs a dtype and a shape, as in {{dtype: float32, shape: [64, 64]}}."
        )
    for key in value.keys() - Raw._fields:
        raise ValueError(f"{brief(value)} has the unknown key {key!r}. {suggest(key, Raw._fields)}")
    keys = Raw._field_defaults | {key: item for key, item in value.items() if item is not None}
    if keys["order"] not in ("C", "F"):
        raise ValueError(f"{brief(keys['order'])} is no order. Write C, or F for Fortran's.")
    for key in ("offset", "trailer"):
        if type(keys[key]) is not int or not 0 <= keys[key] < _LARGEST:
            raise ValueError(f"the {key} {brief(keys[key])} is no number of bytes. Give one.")
    keys |= {"dtype": _dtype(value["dtype"]), "shape": _shape(value["shape"], keys["order"])}
    return {key: keys[key] for key in Raw._fields if keys[key] != Raw._field_defaults.get(key)}


def _dtype(given: Any) -> str:
    try:
        if given is not None and (dtype := np.dtype(given)).kind in "biufc":
            return str(dtype.str)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError(f'{brief(given)} is no number type. Write one as NumPy does: float32, ">f8".')


def _shape(given: Any, order: str) -> list[int]:
    shape = given if isinstance(given, list) else [given]
    slowest, *others = (shape if order == "C" else shape[::-1]) or [0]
    are_sizes = all(type(size) is int and 0 < size < _LARGEST for size in others)
    if not are_sizes or type(slowest) is not int or slowest < -1 or not slowest:
        raise ValueError(
            f"{brief(given)} is no shape. List whole numbers, of which only the slowest axis, the "
            f"{'first' if order == 'C' else 'last'}, may be -1."
        )
    if len(shape) > _MOST_AXES:
        raise ValueError(f"{brief(given)} has over {_MOST_AXES} axes.")
    return shape
