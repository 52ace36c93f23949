"""Reads the packing of an HDF5 dataset, with netCDF's default fill, and that of its sources."""

import functools
from typing import Any

import h5py
import numpy as np

from dali_cosmo._formats.cf import packing as cf_packing
from dali_cosmo._formats.hdf5.other_files import list_sources, open_source
from dali_cosmo._formats.hdf5.variables import Hdf5Variable
from dali_cosmo._formats.packing import Packing, UnpackOptions
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._storage.failures import Unreadable

# What netCDF leaves in cells that were never written. Bytes have too few values to spare one.
_NETCDF_DEFAULT_FILLS = {
    "i2": 1 - 2**15,
    "i4": 1 - 2**31,
    "i8": 2 - 2**63,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
    "f4": 15 * 2.0**119,
    "f8": 15 * 2.0**119,
}
_NETCDF_VARIABLE_ATTRIBUTES = (b"_Netcdf4Coordinates", b"_Netcdf4Dimid")


def is_netcdf(file: h5py.File) -> bool:
    """Whether the netCDF library has signed the file as its own."""
    return bool(h5py.h5a.exists(file.id, b"_NCProperties"))


def read_packing(
    variable: Hdf5Variable, in_netcdf: bool, unpacking: UnpackOptions
) -> Packing | None:
    """Read a dataset's own packing. `in_netcdf` is the answer of `is_netcdf` for its file."""
    attributes = variable.attributes
    if not unpacking.is_on or not (in_netcdf or attributes.names):
        return None
    dtype = _decode_base_type(variable.id.get_type().encode())
    is_netcdf_variable = in_netcdf or not attributes.names.isdisjoint(_NETCDF_VARIABLE_ATTRIBUTES)
    return cf_packing.read_packing(
        attributes,
        dtype,
        unpacking,
        follows_cf=is_netcdf_variable,
        get_name=lambda: _full_name(variable.id),
        get_default_fills=lambda: _default_fills(variable, dtype, is_netcdf_variable),
    )


def attach_packing(
    array: StoredArray,
    dataset_id: h5py.h5d.DatasetID,
    packing: Packing | None,
    unpacking: UnpackOptions,
) -> StoredArray:
    """Add a dataset's `packing` to its description, and to its sources the packing of each."""
    if array.is_self_contained:
        return array.replace(packing=packing) if packing else array
    source_packings = _read_source_packings(dataset_id, packing, unpacking)
    if array.needs_library_because:
        _require_same_packing(dataset_id, source_packings)
    if array.sources:
        sources = tuple(
            source.replace(packing=source_packing)
            for source, source_packing in zip(array.sources, source_packings, strict=True)
        )
        return array.replace(packing=packing, sources=sources)
    if source_packings:  # h5py reads it as one array, so it takes the packing that they share
        packing = source_packings[0]
    return array.replace(packing=packing)


def read_shared_source_packing(
    dataset_id: h5py.h5d.DatasetID, unpacking: UnpackOptions
) -> Packing | None:
    """Read the packing of a virtual dataset's sources, which must all have the same."""
    source_packings = _read_source_packings(dataset_id, None, unpacking)
    _require_same_packing(dataset_id, source_packings)
    return source_packings[0] if source_packings else None


def _read_source_packings(
    dataset_id: h5py.h5d.DatasetID, inherited: Packing | None, unpacking: UnpackOptions
) -> list[Packing | None]:
    """Read each source's packing. One that declares none takes the virtual dataset's, if any."""
    packings: list[Packing | None] = []
    dataset = h5py.Dataset(dataset_id)
    for source_name in list_sources(dataset):
        with open_source(dataset, source_name) as source:
            packing = read_packing(Hdf5Variable(source.id), is_netcdf(source.file), unpacking)
        if packing and packing.is_declared:
            packings.append(packing)
        else:
            packings.append(inherited or packing)
    return packings


def _require_same_packing(dataset_id: h5py.h5d.DatasetID, packings: list[Packing | None]) -> None:
    """Refuse sources that differ in packing. Which attributes declare it does not matter."""
    distinct = {
        packing._replace(missing_attributes=()) if packing else None for packing in packings
    }
    if len(distinct) > 1:
        raise Unreadable(
            f"{_full_name(dataset_id)} is a virtual dataset that only h5py can read, and its "
            "sources are packed in different ways. Name their files in `files`."
        )


@functools.lru_cache(64)
def _decode_base_type(encoded_type: bytes) -> np.dtype[Any]:
    """Give NumPy's type for an HDF5 type. That is slow, so it is cached by the type's encoding."""
    try:
        dtype: np.dtype[Any] = h5py.h5t.decode(encoded_type).dtype
    except (TypeError, ValueError):  # `describe.py` says what is wrong with it
        return np.dtype(object)
    return dtype.base


def _default_fills(
    variable: Hdf5Variable, dtype: np.dtype[Any], is_netcdf_variable: bool
) -> list[float]:
    """List netCDF's default fill for the type, if netCDF wrote the dataset; otherwise nothing."""
    fill = _NETCDF_DEFAULT_FILLS.get(dtype.str[1:])
    if fill is None:
        return []
    if is_netcdf_variable:
        return [fill]
    # Early versions of netCDF-4 leave no other sign than giving HDF5 this fill value.
    if b"DIMENSION_LIST" not in variable.attributes.names:
        return []
    properties = variable.id.get_create_plist()
    has_fill = properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    if not has_fill or variable.id.dtype.shape:
        return []
    stored_fill = np.zeros(1, dtype)
    properties.get_fill_value(stored_fill)
    return [fill] if stored_fill[0] == fill else []


def _full_name(dataset_id: h5py.h5d.DatasetID) -> str:
    return str(h5py.Dataset(dataset_id).name)
