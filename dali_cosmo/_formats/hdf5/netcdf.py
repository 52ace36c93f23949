"""The packing of an HDF5 dataset: netCDF's default fill, and the sources of a virtual one."""

import functools
from typing import Any

import h5py
import numpy as np

from dali_cosmo._formats.cf import packing as conventions
from dali_cosmo._formats.hdf5.attributes import Attributes
from dali_cosmo._formats.hdf5.elsewhere import opened_source, source_names
from dali_cosmo._formats.packing import Packing, Unpacking
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._storage.failures import Unreadable

_DEFAULT_FILLS = {
    **{"i2": -32767, "i4": 1 - 2**31, "i8": 2 - 2**63},
    **{"u2": 65535, "u4": 2**32 - 1, "u8": 2**64 - 2},
    **dict.fromkeys(["f4", "f8"], 15 * 2.0**119),
}
_OF_NETCDF = {b"_Netcdf4Coordinates", b"_Netcdf4Dimid"}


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
    if len({own and own._replace(named_by=()) for own in of_sources}) > 1:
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
    follows_them = in_netcdf or bool(attributes.names & _OF_NETCDF)
    fill = functools.partial(_default_fill, stored, dtype, attributes, follows_them)
    name = functools.partial(_name, stored)
    return conventions.packing_of(name, dtype, attributes, unpacking, follows_them, fill)


@functools.lru_cache(64)
def _base_type(encoded: bytes) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = h5py.h5t.decode(encoded).dtype
    except (TypeError, ValueError):  # `describe` says what is wrong with it
        return np.dtype(object)
    return dtype.base


def _default_fill(
    stored: h5py.h5d.DatasetID, dtype: np.dtype[Any], attributes: Attributes, in_netcdf: bool
) -> list[float]:
    """What netCDF leaves in unwritten cells. Bytes have too few values to spare one."""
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


def _name(stored: h5py.h5d.DatasetID) -> str:
    return str(h5py.Dataset(stored).name)
