"""The key `raw`, which describes a file of bare numbers."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BeforeValidator

from dali_cosmo._errors import short_repr
from dali_cosmo._spec.validation import require_known_keys
from dali_cosmo._spec.values import as_list, is_index

_MOST_AXES = 6
_NUMERIC_KINDS = "biufc"  # NumPy's letters for bool, signed, unsigned, float and complex


class Raw(NamedTuple):
    """The layout of the one array in a file that has no header to describe it."""

    dtype: str
    shape: tuple[int, ...]  # the slowest axis may be -1, for as many as the file holds
    order: str = "C"
    offset: int = 0  # bytes before the array
    trailer: int = 0  # bytes after it
    gap: int = 0  # bytes between the planes of the slowest axis

    @classmethod
    def from_keys(cls, keys: dict[str, Any]) -> "Raw":
        """Make one from the mapping that `parse_raw` returns."""
        return cls(**keys)._replace(shape=tuple(keys["shape"]))

    def to_keys(self) -> dict[str, Any]:
        """The mapping for it. Saved states hold this, so it has a `gap` only if there is one."""
        keys = self._asdict()
        if not self.gap:
            del keys["gap"]
        return keys


def parse_raw(value: Any) -> dict[str, Any]:
    """Check the key's mapping, and return it without the entries that are at their defaults."""
    if not isinstance(value, dict) or "dtype" not in value or "shape" not in value:
        raise ValueError(
            f"{short_repr(value)} needs a dtype and a shape, as in "
            f"{{dtype: float32, shape: [64, 64]}}."
        )
    require_known_keys(value, Raw._fields)
    defaults = Raw._field_defaults
    keys = defaults | {key: item for key, item in value.items() if item is not None}

    if keys["order"] not in ("C", "F"):
        raise ValueError(f"{short_repr(keys['order'])} is no order. Write C, or F for Fortran's.")
    for key in ("offset", "trailer", "gap"):
        if not is_index(keys[key]):
            raise ValueError(f"the {key} {short_repr(keys[key])} is no number of bytes. Give one.")
    keys["dtype"] = _parse_dtype(value["dtype"])
    keys["shape"] = _parse_shape(value["shape"], keys["order"])
    return {key: keys[key] for key in Raw._fields if keys[key] != defaults.get(key)}


def _parse_dtype(value: Any) -> str:
    """Bring a number type to NumPy's spelling with a byte order, such as "<f4"."""
    refusal = f'{short_repr(value)} is no number type. Write one as NumPy does: float32, ">f8".'
    if value is None:  # which NumPy would take for float64
        raise ValueError(refusal)
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise ValueError(refusal) from None
    if dtype.kind not in _NUMERIC_KINDS:
        raise ValueError(refusal)
    return str(dtype.str)


def _parse_shape(value: Any, order: str) -> list[int]:
    shape: list[Any] = as_list(value)
    if order == "C":
        slowest_first = shape
        slowest_axis = "first"
    else:
        slowest_first = shape[::-1]
        slowest_axis = "last"
    if not _is_shape(slowest_first):
        raise ValueError(
            f"{short_repr(value)} is no shape. List whole numbers, of which only the slowest axis, "
            f"the {slowest_axis}, may be -1."
        )
    if len(shape) > _MOST_AXES:
        raise ValueError(f"{short_repr(value)} has over {_MOST_AXES} axes.")
    return shape


def _is_shape(slowest_first: list[Any]) -> bool:
    if not slowest_first:
        return False
    slowest, *others = slowest_first
    is_slowest_valid = type(slowest) is int and (slowest > 0 or slowest == -1)
    return is_slowest_valid and all(is_index(length) and length > 0 for length in others)


RawKeys = Annotated[Any, BeforeValidator(parse_raw)]
