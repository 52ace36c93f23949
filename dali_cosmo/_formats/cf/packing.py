"""Reads a dataset's `Packing` from CF's attributes for packed and missing values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.cf.attributes import Attributes
from dali_cosmo._formats.packing import Packing, UnpackOptions
from dali_cosmo._storage.failures import Unreadable

RANGE_ATTRIBUTES = (b"valid_range", b"valid_min", b"valid_max")
_MISSING_ATTRIBUTES = (b"_FillValue", b"missing_value", *RANGE_ATTRIBUTES)
PACKING_ATTRIBUTES = frozenset([b"scale_factor", b"add_offset", b"_Unsigned", *_MISSING_ATTRIBUTES])

# The kinds of type, each with the `_Unsigned` which says that it holds the other kind.
_CONTRADICTED_SIGNS = (("i", "true"), ("u", "false"))
_NO_PACKING = Packing()
_UNBOUNDED = (-math.inf, math.inf)
_FLOAT32_LIMIT = 1e38  # a little below the largest float32
_REMEDY = "Write `unpack: false` to get the stored numbers."


def read_packing(
    attributes: Attributes,
    dtype: np.dtype[Any],
    unpacking: UnpackOptions,
    *,
    follows_cf: bool,
    get_name: Callable[[], str],
    get_default_fills: Callable[[], list[float]] = list,
) -> Packing | None:
    """Read the packing of a dataset of this type. None if its numbers are to be taken as they are.

    `follows_cf` says that the file is known to follow the conventions. `get_name` gives the
    dataset's name for an error, and `get_default_fills` what is missing if there is no
    `_FillValue`. These are functions because they may be slow, and are seldom needed.
    """
    scale, offset = _read_scale_and_offset(attributes, get_name)
    swaps_sign = (dtype.kind, attributes.text(b"_Unsigned").lower()) in _CONTRADICTED_SIGNS
    packing = Packing(scale, offset, swaps_sign=swaps_sign)

    # In cosmology, an attribute `scale_factor` more often gives the expansion of the universe.
    has_only_scale = not follows_cf and attributes.names & PACKING_ATTRIBUTES == {b"scale_factor"}
    if has_only_scale and dtype.kind == "f" and scale != 1 and not unpacking.is_explicit:
        raise Unreadable(
            f"{get_name()} has scale_factor {scale:g}, which may be the universe's, since "
            "it holds floats and nothing else says that it is packed. Write `unpack: false` to "
            "get the stored numbers, or `unpack: true` to multiply them by it."
        )
    missing_values_stay = unpacking.keeps_missing and not packing.is_scaled
    if dtype.kind not in "biuf" or missing_values_stay:
        return None if packing == _NO_PACKING else packing

    fills = _read_missing_values(attributes, b"_FillValue")
    listed = fills + _read_missing_values(attributes, b"missing_value")
    missing = [_with_true_sign(value, dtype, packing) for value in listed if not math.isnan(value)]
    low, high = _read_valid_range(attributes, dtype, packing)
    packing = packing._replace(missing=tuple(missing), low=low, high=high)
    is_declared = packing != _NO_PACKING
    if not fills:
        missing += [_with_true_sign(value, dtype, packing) for value in get_default_fills()]
    if not is_declared and not missing:
        return None
    return packing._replace(
        missing=tuple(dict.fromkeys(missing)),
        keeps_missing=unpacking.keeps_missing,
        is_declared=is_declared,
        missing_attributes=tuple(
            name.decode() for name in _MISSING_ATTRIBUTES if name in attributes.names
        ),
    )


def _read_scale_and_offset(
    attributes: Attributes, get_name: Callable[[], str]
) -> tuple[float, float]:
    scales = _read_numbers(attributes, b"scale_factor", get_name)
    offsets = _read_numbers(attributes, b"add_offset", get_name)
    if len(scales) > 1 or len(offsets) > 1 or not all(map(math.isfinite, scales + offsets)):
        raise Unreadable(
            f"{get_name()} has scale_factor {scales} and add_offset {offsets}, but each must be "
            f"one finite number. {_REMEDY}"
        )
    scale = _shorten_float32(scales[0]) if scales else 1.0
    offset = _shorten_float32(offsets[0]) if offsets else 0.0
    return scale, offset


def _read_numbers(attributes: Attributes, name: bytes, get_name: Callable[[], str]) -> list[float]:
    """Read an attribute that must hold numbers, if it is there."""
    if name not in attributes.names:
        return []
    values = attributes.values(name)
    if values.dtype.kind not in "biuf":
        raise Unreadable(
            f"the {name.decode()} of {get_name()} is {values.tolist()!r:.60}, not a number. "
            f"{_REMEDY}"
        )
    return list(values.tolist())


def _shorten_float32(number: float) -> float:
    """Give 0.01 for the float32 that is nearest to 0.01, so that 100 unpacks to exactly 1."""
    short = float(f"{number:.6g}")
    if abs(short) < _FLOAT32_LIMIT and float(np.float32(short)) == number:
        return short
    return float(number)


def _read_missing_values(attributes: Attributes, name: bytes) -> list[float]:
    """Read an attribute that lists missing values, as numbers or as their text."""
    if name not in attributes.names:
        return []
    values = attributes.values(name)
    if values.dtype.kind not in "biuf":
        try:
            values = values.astype(float)
        except (ValueError, TypeError):  # text such as "N/A" matches no stored number
            return []
    return list(values.tolist())


def _with_true_sign(value: float, dtype: np.dtype[Any], packing: Packing) -> float:
    """Apply `_Unsigned` to an attribute's value, which has the same stored type as the dataset."""
    if not packing.swaps_sign or math.isinf(value):
        return value
    limits = np.iinfo(packing.value_type(dtype))
    modulus = 1 << limits.bits
    if value < limits.min:
        return value + modulus
    if value > limits.max:
        return value - modulus
    return value


def _read_valid_range(
    attributes: Attributes, dtype: np.dtype[Any], packing: Packing
) -> tuple[float, float]:
    """Read the lowest and highest valid stored number. A range in other units does not count."""
    if attributes.names.isdisjoint(RANGE_ATTRIBUTES):
        return _UNBOUNDED
    valid_range = _read_bounds(attributes, b"valid_range")
    is_pair = len(valid_range) == 2
    # Each bound stays an array, which keeps its type, and is empty if the bound is not given.
    if is_pair:
        lower = valid_range[:1]
        upper = valid_range[1:]
    else:
        lower = _read_bounds(attributes, b"valid_min")
        upper = _read_bounds(attributes, b"valid_max")
    bound_types = [bound.dtype for bound in (lower, upper) if bound.size]
    if not bound_types:
        return _UNBOUNDED

    # Tools that unpack a variable leave the range of its short integers behind.
    has_short_bound = any(bound.kind in "iu" and bound.itemsize <= 2 for bound in bound_types)
    if dtype.kind == "f" and not packing.is_scaled and has_short_bound:
        return _UNBOUNDED

    low = _as_stored_bound(lower, dtype, packing, default=-math.inf)
    high = _as_stored_bound(upper, dtype, packing, default=math.inf)
    if is_pair and (math.isinf(low) or math.isinf(high)):  # the two share their units
        return _UNBOUNDED

    has_float_bound = any(bound.kind == "f" for bound in bound_types)
    is_scaled_integer = dtype.kind in "iu" and packing.is_scaled and packing.scale != 0
    if is_scaled_integer and has_float_bound and _is_physical_range(lower, upper, dtype, packing):
        return _UNBOUNDED
    return low, high


def _read_bounds(attributes: Attributes, name: bytes) -> Array:
    """Read an attribute of the valid range. It is empty unless it holds numbers."""
    values = attributes.values(name)
    if values.dtype.kind not in "iuf":
        return np.empty(0)
    return values


def _as_stored_bound(bound: Array, dtype: np.dtype[Any], packing: Packing, default: float) -> float:
    """Take a bound as a stored number. One that the stored type cannot hold is in other units."""
    if not bound.size:
        return default
    with np.errstate(all="ignore"):
        fits_type = (bound.astype(dtype) == bound).all()
    if not fits_type:
        return default
    return _with_true_sign(bound.tolist()[0], dtype, packing)


def _is_physical_range(lower: Array, upper: Array, dtype: np.dtype[Any], packing: Packing) -> bool:
    """Whether the float bounds of packed integers are in physical units, not in stored numbers.

    NCEP and ROMS give them in physical units. Others merely type stored numbers as floats. So this
    goes by the reading that leaves more values valid.
    """
    limits = np.iinfo(packing.value_type(dtype))

    def width_within_type(low: float, high: float) -> float:
        return min(high, limits.max) - max(low, limits.min)

    low = lower.tolist()[0] if lower.size else -math.inf
    high = upper.tolist()[0] if upper.size else math.inf
    # A negative scale swaps the two.
    packed_low, packed_high = sorted((end - packing.offset) / packing.scale for end in (low, high))
    return width_within_type(packed_low, packed_high) >= width_within_type(low, high)
