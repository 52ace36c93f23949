"""The CF conventions' attributes for packed and missing values, as netCDF4-python reads them."""

import contextlib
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
    is_unsigned = dtype.kind == "i" and attributes.text(b"_Unsigned").lower() == "true"
    scale, offset = _as_typed((*scales, 1)[0]), _as_typed((*offsets, 0)[0])
    packing = Packing(scale, offset, is_unsigned=is_unsigned)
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
    wrap = 256**dtype.itemsize if is_unsigned else 0
    low, high = (end + wrap * (-math.inf < end < 0) for end in _valid_range(attributes, dtype))
    missing = [value + wrap * (value < 0) for value in fills + others if not math.isnan(value)]
    packing = packing._replace(missing=tuple(missing), low=low, high=high)
    is_declared = packing != Packing()
    if not fills:
        missing += [n + wrap * (n < 0) for n in default_fill()]
    if not is_declared and not missing:
        return None
    return packing._replace(
        missing=tuple(dict.fromkeys(missing)),
        keeps_missing=unpacking.keeps_missing,
        is_declared=is_declared,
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


def _valid_range(attributes: Attributes, dtype: np.dtype[Any]) -> list[float]:
    """Bounds that the stored type cannot hold are in other units, and do not count."""

    def held(name: bytes) -> list[float]:
        if (
            name not in attributes.names
            or (values := attributes.values(name)).dtype.kind not in "iuf"
        ):
            return []
        with np.errstate(all="ignore"):
            return list(values.tolist()) if (values.astype(dtype) == values).all() else []

    if len(both := held(b"valid_range")) == 2:
        return both
    return [(*held(b"valid_min"), -math.inf)[0], (*held(b"valid_max"), math.inf)[0]]


def _numbers(owner: Callable[[], str], attributes: Attributes, name: bytes) -> list[float]:
    if name not in attributes.names:
        return []
    if (values := attributes.values(name)).dtype.kind not in "biuf":
        raise Unreadable(
            f"the {name.decode()} of {owner()} is {values.tolist()!r:.60}, not a number. " + _REMEDY
        )
    return list(values.tolist())
