"""The CF conventions' attributes for packed and missing values."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.packing import Packing, Unpacking
from dali_cosmo._storage.failures import Unreadable

ATTRIBUTES = (
    *(b"scale_factor", b"add_offset", b"_FillValue", b"missing_value"),
    *(b"valid_range", b"valid_min", b"valid_max", b"_Unsigned"),
)
_OTHER_SIGN = (("i", "true"), ("u", "false"))  # a type's kind, and its `_Unsigned`
_EVERYTHING = -math.inf, math.inf
_REMEDY = "Write `unpack: false` to get the stored numbers."


class Attributes(Protocol):
    names: set[bytes]

    def values(self, name: bytes) -> Array:
        """As a flat array, which is empty if there is no such attribute."""

    def text(self, name: bytes) -> str: ...


def packing_of(
    name: Callable[[], str],
    dtype: np.dtype[Any],
    attributes: Attributes,
    unpacking: Unpacking,
    follows_them: bool,
    default_fill: Callable[[], list[float]] = list,
) -> Packing | None:
    """`follows_them` if the file is known to follow the conventions."""
    scales, offsets = (_numbers(name, attributes, key) for key in ATTRIBUTES[:2])
    if len(scales) > 1 or len(offsets) > 1 or not all(map(math.isfinite, scales + offsets)):
        raise Unreadable(
            f"{name()} has scale_factor {scales} and add_offset {offsets}, but each must be "
            f"one finite number. {_REMEDY}"
        )
    swaps_sign = (dtype.kind, attributes.text(b"_Unsigned").lower()) in _OTHER_SIGN
    scale, offset = _as_typed((*scales, 1)[0]), _as_typed((*offsets, 0)[0])
    packing = Packing(scale, offset, swaps_sign=swaps_sign)
    is_alone = not follows_them and attributes.names & set(ATTRIBUTES) == {b"scale_factor"}
    if is_alone and dtype.kind == "f" and packing.scale != 1 and not unpacking.is_explicit:
        raise Unreadable(
            f"{name()} has scale_factor {scale:g}, which may be the universe's, since "
            "it holds floats and nothing else says that it is packed. Write `unpack: false` to "
            "get the stored numbers, or `unpack: true` to multiply them by it."
        )
    if dtype.kind not in "biuf" or (unpacking.keeps_missing and packing[:2] == (1, 0)):
        return None if packing == Packing() else packing
    fills, others = (_missing(attributes, key) for key in ATTRIBUTES[2:4])
    meant = functools.partial(_as_meant, packing.type_of(dtype) if swaps_sign else None)
    low, high = _valid_range(attributes, dtype, packing, meant)
    missing = [meant(value) for value in fills + others if not math.isnan(value)]
    packing = packing._replace(missing=tuple(missing), low=low, high=high)
    is_declared = packing != Packing()
    if not fills:
        missing += map(meant, default_fill())
    if not is_declared and not missing:
        return None
    return packing._replace(
        missing=tuple(dict.fromkeys(missing)),
        keeps_missing=unpacking.keeps_missing,
        is_declared=is_declared,
        named_by=tuple(key.decode() for key in ATTRIBUTES[2:7] if key in attributes.names),
    )


def _as_typed(number: float) -> float:
    """0.01 for the float32 that is nearest to it, so that 100 unpacks to 1."""
    short = float(f"{number:.6g}")
    return short if abs(short) < 1e38 and float(np.float32(short)) == number else float(number)


def _missing(attributes: Attributes, name: bytes) -> list[float]:
    """Text such as "N/A" matches no stored number."""
    if name not in attributes.names:
        return []
    values = attributes.values(name)
    with contextlib.suppress(ValueError, TypeError):
        return list((values if values.dtype.kind in "biuf" else values.astype(float)).tolist())
    return []


def _as_meant(swapped: np.dtype[Any] | None, value: float) -> float:
    """An attribute has the stored type, so its bits are read with the other sign too."""
    if swapped is None or math.isinf(value):
        return value
    limits = np.iinfo(swapped)
    if value < limits.min:
        return value + (1 << limits.bits)
    return value - (1 << limits.bits) if value > limits.max else value


def _valid_range(
    attributes: Attributes, dtype: np.dtype[Any], packing: Packing, meant: Callable[[float], float]
) -> tuple[float, float]:
    """In stored numbers. A range that is in other units does not count."""

    def given(name: bytes) -> Array:
        values = attributes.values(name) if name in attributes.names else np.empty(0)
        return values if values.dtype.kind in "iuf" else np.empty(0)

    def held(bound: Array, default: float) -> float:
        """A bound that the stored type cannot hold is in other units."""
        with np.errstate(all="ignore"):
            is_held = bound.size and (bound.astype(dtype) == bound).all()
        return meant(bound.tolist()[0]) if is_held else default

    both = given(b"valid_range")
    ends = [both[:1], both[1:]] if len(both) == 2 else [given(b"valid_min"), given(b"valid_max")]
    types = [end.dtype for end in ends if end.size]
    is_scaled = packing[:2] != (1, 0)
    # Tools that unpack a variable leave the range of its short integers behind.
    is_left_over = any(own.kind in "iu" and own.itemsize <= 2 for own in types)
    if not types or (dtype.kind == "f" and not is_scaled and is_left_over):
        return _EVERYTHING
    as_stored = held(ends[0], -math.inf), held(ends[1], math.inf)
    if len(both) == 2 and math.inf in map(abs, as_stored):
        as_stored = _EVERYTHING
    is_physical = dtype.kind in "iu" and is_scaled and any(own.kind == "f" for own in types)
    if not is_physical or not packing.scale:
        return as_stored
    # NCEP and ROMS give floats in physical units. Others merely type packed bounds as floats, so
    # go by the reading that leaves more values valid.
    typed = (*ends[0].tolist(), -math.inf)[0], (*ends[1].tolist(), math.inf)[0]
    low, high = sorted((end - packing.offset) / packing.scale for end in typed)
    limits = np.iinfo(packing.type_of(dtype))

    def width(bounds: tuple[float, float]) -> float:
        return min(bounds[1], limits.max) - max(bounds[0], limits.min)

    return _EVERYTHING if width((low, high)) >= width(typed) else as_stored


def _numbers(owner: Callable[[], str], attributes: Attributes, name: bytes) -> list[float]:
    if name not in attributes.names:
        return []
    if (values := attributes.values(name)).dtype.kind not in "biuf":
        raise Unreadable(
            f"the {name.decode()} of {owner()} is {values.tolist()!r:.60}, not a number. " + _REMEDY
        )
    return list(values.tolist())
