"""Asks h5py, once, how a dataset is stored, and decides whether the read kernel can decode it.

A file may have a hundred thousand datasets. So a contiguous one is described with few calls, and
only with h5py's low-level ones.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from dali_cosmo._arrays import MAX_NDIM
from dali_cosmo._formats.hdf5 import libhdf5
from dali_cosmo._formats.hdf5.chunks import list_chunks
from dali_cosmo._formats.hdf5.files import path_of
from dali_cosmo._formats.hdf5.filters import StoredFilter, list_filters, load_filters
from dali_cosmo._formats.hdf5.links import find_dataset_id
from dali_cosmo._formats.hdf5.other_files import (
    list_other_files,
    list_sources,
    locate_source_file,
    open_source,
)
from dali_cosmo._formats.hdf5.variables import Hdf5Declarations, Hdf5Variable
from dali_cosmo._formats.hdf5.virtual import read_mappings
from dali_cosmo._formats.stored_array import MAX_CHUNK_BYTES, StoredArray, chunk_grid_of, real_type
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion

_MAX_CHUNKS = 2**28
_MAX_CHUNKS_LISTED_AT_ONCE = 1024
# What h5py, MATLAB and others call the two fields of a complex number.
_COMPLEX_FIELD_NAMES = (("r", "i"), ("re", "im"), ("real", "imag"))

VersionOf = Callable[[StorePath], FileVersion]  # gives a file's version, and may record it


def describe_by_name(file: h5py.File, name: str, with_chunks: bool = False) -> StoredArray:
    """Describe the dataset of this name, as `describe_dataset` does, given only its file."""
    path = path_of(file.id)
    return describe_dataset(path, name, find_dataset_id(file, name), FileVersion.of, with_chunks)


def describe_dataset(
    path: StorePath,
    name: str,
    dataset_id: h5py.h5d.DatasetID,
    version_of: VersionOf,
    with_chunks: bool,
) -> StoredArray:
    """Describe how a dataset is stored, which was opened as `name` in the file at `path`.

    `with_chunks` lists its chunks too if they are few, which saves opening the file again.
    """
    try:
        return _describe(path, name, dataset_id, version_of, with_chunks)
    except Unreadable as error:
        raise Unreadable(f"{name} {error}") from None


def _describe(
    path: StorePath,
    name: str,
    dataset_id: h5py.h5d.DatasetID,
    version_of: VersionOf,
    with_chunks: bool,
) -> StoredArray:
    shape = dataset_id.shape
    if shape is None:
        raise Unreadable("is an empty placeholder, with no shape. Name another dataset.")
    cell_type, obstacle = _decode_number_type(dataset_id.get_type().encode())
    shape += cell_type.shape  # an array type gives the last axes, as in h5py
    dtype = cell_type.base
    if obstacle is None and not all(shape):
        obstacle = "no values"
    elif obstacle is None and len(shape) >= MAX_NDIM:
        obstacle = f"over {MAX_NDIM - 1} axes"

    holding_path = path_of(dataset_id)  # another file, if `name` is an external link
    file_versions: tuple[FileVersion, ...] = (version_of(holding_path),)
    if holding_path != path:
        file_versions += (version_of(path),)

    offset = 0
    if obstacle is None:
        nbytes = math.prod(shape) * dtype.itemsize
        offset = _find_contiguous_offset(dataset_id, nbytes, file_versions[0].size)
    array = StoredArray(
        path=path,
        name=name,
        file_versions=file_versions,
        shape=shape,
        typestr=dtype.str,
        needs_library_because=obstacle,
        offset=offset,
        is_self_contained=holding_path == path,
        fill_hex="00" * dtype.itemsize,  # unused where every byte is written
    )
    if offset:
        return array

    dataset = h5py.Dataset(dataset_id, readonly=True)
    array, is_virtual = _add_layout(array, dataset)
    if is_virtual and not array.needs_library_because:
        return _add_sources(array, dataset, version_of, with_chunks)
    if array.needs_library_because:
        return _add_other_files(array, dataset, version_of)
    if with_chunks and math.prod(array.chunk_grid) <= _MAX_CHUNKS_LISTED_AT_ONCE:
        with contextlib.suppress(Unreadable, *LIBRARY_ERRORS):  # its first read will say why
            return array.replace(chunk_table=list_chunks(array, dataset))
    return array


def _find_contiguous_offset(dataset_id: h5py.h5d.DatasetID, nbytes: int, file_size: int) -> int:
    """Find where a dataset's bytes begin, if they lie together in its file. Otherwise give 0."""
    offset: int | None = dataset_id.get_offset()
    # In a file with a user block, a dataset that was never written reports a false offset.
    if not offset or dataset_id.get_storage_size() != nbytes:
        return 0
    if offset + nbytes > file_size:
        raise Unreadable(f"ends at byte {offset + nbytes:,}, past the end of the file.")
    return offset


def _add_layout(array: StoredArray, dataset: h5py.Dataset) -> tuple[StoredArray, bool]:
    """Add the chunks, filters and fill value of a dataset that is not plainly contiguous.

    Also tells whether it is virtual. If it is neither that nor chunked, it gets an obstacle.
    """
    properties = dataset.id.get_create_plist()
    layout = properties.get_layout()
    is_virtual = layout == h5py.h5d.VIRTUAL
    is_external = properties.get_external_count() > 0
    has_fill = properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    cell_shape = array.shape[dataset.id.rank :]  # of an array type or a complex one
    chunks: tuple[int, ...] = ()
    if layout == h5py.h5d.CHUNKED:
        chunks = properties.get_chunk() + cell_shape
    filters = list_filters(properties)
    if not all(h5py.h5z.filter_avail(stored.id) for stored in filters):
        load_filters(dataset)

    obstacle: str | None
    if is_external:
        obstacle = "external storage"
    elif layout == h5py.h5d.COMPACT:
        obstacle = "compact storage"
    elif cell_shape and (is_virtual or has_fill):
        obstacle = "array type that is virtual, or has a fill value"
    elif array.needs_library_because or is_virtual:
        obstacle = array.needs_library_because
    elif chunks:
        obstacle = _find_chunk_obstacle(dataset, array, chunks, filters)
    else:
        obstacle = "never written"

    fill = array.fill_hex
    if has_fill and not cell_shape:
        fill_value = np.zeros(1, array.dtype)
        properties.get_fill_value(fill_value)
        fill = fill_value.tobytes().hex()
    array = array.replace(
        needs_library_because=obstacle,
        chunks=chunks,
        filters=tuple(stored.as_filter() for stored in filters),
        fill_hex=fill,
        is_self_contained=array.is_self_contained and not is_virtual and not is_external,
    )
    return array, is_virtual


def _find_chunk_obstacle(
    dataset: h5py.Dataset, array: StoredArray, chunks: tuple[int, ...], filters: list[StoredFilter]
) -> str | None:
    """Say why the read kernel cannot find or decode a dataset's chunks, if it cannot."""
    itemsize = array.dtype.itemsize
    cell_bytes = itemsize * math.prod(array.shape[dataset.id.rank :])
    for stored in filters:
        if not stored.matches_codec(cell_bytes):
            return f"{stored.name} filter"
    if len({stored.id for stored in filters}) < len(filters):
        return "a filter applied twice"

    if not hasattr(dataset.id, "chunk_iter"):
        return "this HDF5 cannot list chunks"
    if h5py.version.hdf5_version_tuple < (1, 14, 4) and dataset.file.userblock_size:
        return "user block, which this HDF5 leaves out of chunk addresses"
    unlimited_axes = [axis for axis, size in enumerate(dataset.maxshape) if size is None]
    grows_on_later_axis = len(unlimited_axes) == 1 and unlimited_axes[0] > 0
    if grows_on_later_axis and libhdf5.may_have_extensible_index(dataset):
        return "one unlimited axis that is not the first, for which HDF5 lists chunks wrongly"
    has_partial_chunks = any(size % chunk for size, chunk in zip(array.shape, chunks, strict=True))
    if filters and has_partial_chunks and libhdf5.may_leave_edges_unfiltered(dataset):
        return "edge chunks stored unfiltered"

    if math.prod(chunk_grid_of(array.shape, chunks)) > _MAX_CHUNKS:
        return f"over {_MAX_CHUNKS:,} chunks"
    if math.prod(chunks) * itemsize > MAX_CHUNK_BYTES:
        return "chunks of over 1 GiB"
    return None


def _add_sources(
    array: StoredArray, dataset: h5py.Dataset, version_of: VersionOf, with_chunks: bool
) -> StoredArray:
    """Add a virtual dataset's sources and mappings, or an obstacle if only HDF5 can follow them."""

    def leave_to_h5py(reason: str) -> StoredArray:
        return _add_other_files(
            array.replace(needs_library_because=f"virtual dataset {reason}"), dataset, version_of
        )

    sources = {}
    for source_name in list_sources(dataset):
        name = source_name.dataset.strip("/")
        with open_source(dataset, source_name) as opened:
            if opened.is_virtual or opened.dtype != dataset.dtype or opened.ndim >= MAX_NDIM:
                return leave_to_h5py("over a virtual source, or one of another type")
            path = locate_source_file(dataset, source_name.file).absolute()
            source = _describe(path, name, opened.id, version_of, with_chunks)
            declared = Hdf5Declarations(opened.file).read_declaration(name, Hdf5Variable(opened.id))
        # The virtual dataset's files count among those that link to the source.
        file_versions = tuple(dict.fromkeys(source.file_versions + array.file_versions))
        sources[source_name] = source.replace(file_versions=file_versions, declaration=declared)

    mappings = read_mappings(dataset, {name: source.shape for name, source in sources.items()})
    if mappings is None:
        return leave_to_h5py("with selections that interleave, overlap, reshape or are unlimited")
    source_versions: list[FileVersion] = []
    for source in sources.values():
        source_versions += source.file_versions + source.other_file_versions
    return array.replace(
        sources=tuple(sources.values()),
        mappings=mappings,
        other_file_versions=tuple(dict.fromkeys(source_versions)),
    )


def _add_other_files(
    array: StoredArray, dataset: h5py.Dataset, version_of: VersionOf
) -> StoredArray:
    """For a dataset that h5py reads: add the versions of any other files that it will read."""
    if array.is_self_contained:
        return array
    paths = dict.fromkeys(list_other_files(dataset))
    return array.replace(other_file_versions=tuple(version_of(path) for path in paths))


@functools.lru_cache(64)
def _decode_number_type(encoded_type: bytes) -> tuple[np.dtype[Any], str | None]:
    """Give NumPy's type for one cell, and an obstacle if the stored bits are laid out otherwise.

    A complex number is given as an array type of two floats. Converting a type is slow, so this
    is cached by the type's encoding.
    """
    stored_type = h5py.h5t.decode(encoded_type)
    try:
        dtype: np.dtype[Any] = stored_type.dtype
    except (TypeError, ValueError) as error:
        raise Unreadable(f"has a type that NumPy lacks: {error}.") from None
    number_type = _complex_as_pair(dtype.base)
    if number_type.base.kind not in "biuf":
        raise Unreadable(f"holds {_name_contents(dtype)}, not numbers. Name a numeric dataset.")
    cell_type = np.dtype((number_type.base, dtype.shape + number_type.shape))
    if not stored_type.equal(h5py.h5t.py_create(dtype, logical=True)):
        return cell_type, f"unusual number type, which HDF5 converts to {dtype.base}"
    return cell_type, None


def _complex_as_pair(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Turn a complex type, or a record that is one, into an array type of two. Others stay."""
    if dtype.kind == "c":
        return np.dtype((real_type(dtype), 2))
    names = dtype.names or ()
    if tuple(name.lower() for name in names) in _COMPLEX_FIELD_NAMES:
        part_type = dtype[0]
        two_equal_parts_without_padding = np.dtype([(name, part_type) for name in names])
        if dtype == two_equal_parts_without_padding:
            return np.dtype((part_type, 2))
    return dtype


def _name_contents(dtype: np.dtype[Any]) -> str:
    """Say in words what a type holds that is not a number."""
    if dtype.names:
        return "compound records"
    if dtype.kind == "S":
        return "strings"
    if dtype.kind == "O":
        return "strings, references or ragged rows"
    return f"the type {dtype}"
