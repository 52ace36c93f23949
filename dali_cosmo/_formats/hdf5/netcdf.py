"""netCDF's attributes for packed and missing values, read as netCDF4-python reads them."""

import contextlib
import functools
import math
from typing import Any

import h5py
import numpy as np

from dali_cosmo._formats.hdf5.attributes import Attributes
from dali_cosmo._formats.hdf5.elsewhere import opened_source, source_names
from dali_cosmo._formats.packing import Packing, Unpacking
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._storage.failures import Unreadable

ATTRIBUTES = (
    *(b"scale_factor", b"add_offset", b"_FillValue", b"missing_value"),
    *(b"valid_range", b"valid_min", b"valid_max", b"_Unsigned"),
)
_DEFAULT_FILLS = {
    **{"i2": -32767, "i4": 1 - 2**31, "i8": 2 - 2**63},
    **{"u2": 65535, "u4": 2**32 - 1, "u8": 2**64 - 2},
    **dict.fromkeys(["f4", "f8"], 15 * 2.0**119),
}
_OF_NETCDF = {b"_Netcdf4Coordinates", b"_Netcdf4Dimid"}
_OF_PACKING = {*ATTRIBUTES, *_OF_NETCDF}
_REMEDY = "Write `unpack: false` to get the stored numbers."


def is_netcdf(file: h5py.h5f.FileID) -> bool:
    return bool(h5py.h5a.exists(file, b"_NCProperties"))


def with_packing(
    array: StoredArray, stored: h5py.h5d.DatasetID, own: Packing | None, unpacking: Unpacking
) -> StoredArray:
    """The array with its packing. A virtual dataset's applies to its sources that have none."""
    if array.is_self_contained:
        return array.but(packing=own) if own else array
    of_sources = _of_sources(stored, own, unpacking)
    if array.obstacle:
        _require_alike(stored, of_sources)
    if not array.sources:
        return array.but(packing=next(iter(of_sources), own))
    pairs = zip(array.sources, of_sources, strict=True)
    sources = tuple(source.but(packing=packing) for source, packing in pairs)
    return array.but(packing=own, sources=sources)


def of_virtual_label(stored: h5py.h5d.DatasetID, unpacking: Unpacking) -> Packing | None:
    """The packing of a dataset's sources, if it has any."""
    _require_alike(stored, of_sources := _of_sources(stored, None, unpacking))
    return next(iter(of_sources), None)


def _of_sources(
    stored: h5py.h5d.DatasetID, own: Packing | None, unpacking: Unpacking
) -> list[Packing | None]:
    dataset, found = h5py.Dataset(stored), []
    for file_name, name in source_names(dataset, None):
        with opened_source(dataset, file_name, name, 0) as source:
            in_netcdf = is_netcdf(source.file.id)
            theirs = packing_of(source.id, Attributes(source.id), in_netcdf, unpacking)
        found.append(theirs if theirs and theirs.is_declared else own or theirs)
    return found


def _require_alike(stored: h5py.h5d.DatasetID, of_sources: list[Packing | None]) -> None:
    if len(set(of_sources)) > 1:
        raise Unreadable(
            f"{_name(stored)} is a virtual dataset that only h5py can read, and its sources are "
            "packed in different ways. Name their files in `files`."
        )


def packing_of(
    stored: h5py.h5d.DatasetID, attributes: Attributes, in_netcdf: bool, unpacking: Unpacking
) -> Packing | None:
    if not unpacking.is_on or not (in_netcdf or attributes.names):
        return None
    dtype = _base_type(stored.get_type().encode())
    scales, offsets = (_numbers(stored, attributes, name) for name in ATTRIBUTES[:2])
    if len(scales) > 1 or len(offsets) > 1 or not all(map(math.isfinite, scales + offsets)):
        raise Unreadable(
            f"{_name(stored)} has scale_factor {scales} and add_offset {offsets}, but each must be "
            f"one finite number. {_REMEDY}"
        )
    is_unsigned = dtype.kind == "i" and attributes.text(b"_Unsigned").lower() == "true"
    scale, offset = _as_typed((*scales, 1)[0]), _as_typed((*offsets, 0)[0])
    packing = Packing(scale, offset, is_unsigned=is_unsigned)
    is_alone = not in_netcdf and attributes.names & _OF_PACKING == {b"scale_factor"}
    if is_alone and dtype.kind == "f" and packing.scale != 1 and not unpacking.is_explicit:
        raise Unreadable(
            f"{_name(stored)} has scale_factor {scale:g}, which may be the universe's, since "
            "it holds floats and nothing else says that it is packed. Write `unpack: false` to "
            "get the stored numbers, or `unpack: true` to multiply them by it."
        )
    if dtype.kind not in "biuf" or (unpacking.keeps_missing and packing[:2] == (1, 0)):
        return None if packing == Packing() else packing
    fills, others = (_missing(attributes, name) for name in ATTRIBUTES[2:4])
    wrap = 256**dtype.itemsize if is_unsigned else 0
    low, high = (end + wrap * (-math.inf < end < 0) for end in _valid_range(attributes, dtype))
    missing = [value + wrap * (value < 0) for value in fills + others if not math.isnan(value)]
    packing = packing._replace(missing=tuple(missing), low=low, high=high)
    is_declared = packing != Packing()
    if not fills:
        missing += [n + wrap * (n < 0) for n in _default_fill(stored, dtype, attributes, in_netcdf)]
    if not is_declared and not missing:
        return None
    return packing._replace(
        missing=tuple(dict.fromkeys(missing)),
        keeps_missing=unpacking.keeps_missing,
        is_declared=is_declared,
    )


@functools.lru_cache(64)
def _base_type(encoded: bytes) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = h5py.h5t.decode(encoded).dtype
    except (TypeError, ValueError):  # `describe` says what is wrong with it
        return np.dtype(object)
    return dtype.base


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


def _default_fill(
    stored: h5py.h5d.DatasetID, dtype: np.dtype[Any], attributes: Attributes, in_netcdf: bool
) -> list[float]:
    """What netCDF leaves in unwritten cells. Bytes have too few values to spare one."""
    in_netcdf = in_netcdf or bool(attributes.names & _OF_NETCDF)
    fill = _DEFAULT_FILLS.get(dtype.str[1:])
    if fill is None or not (in_netcdf or b"DIMENSION_LIST" in attributes.names):
        return []
    if in_netcdf:
        return [fill]
    # Early versions of netCDF-4 leave no other sign than giving HDF5 this fill value.
    properties, own = stored.get_create_plist(), np.zeros(1, dtype)
    if (
        properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
        and not stored.dtype.shape
    ):
        properties.get_fill_value(own)
    return [fill] if own[0] == fill else []


def _numbers(stored: h5py.h5d.DatasetID, attributes: Attributes, name: bytes) -> list[float]:
    if name not in attributes.names:
        return []
    if (values := attributes.values(name)).dtype.kind not in "biuf":
        raise Unreadable(
            f"the {name.decode()} of {_name(stored)} is {values.tolist()!r:.60}, not a number. "
            + _REMEDY
        )
    return list(values.tolist())


def _name(stored: h5py.h5d.DatasetID) -> str:
    return str(h5py.Dataset(stored).name)
