"""Asks h5py, once, how a dataset is stored, and decides whether we can read its bytes ourselves."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from dali_cosmo._arrays import RANK
from dali_cosmo._formats.hdf5 import libhdf5, virtual
from dali_cosmo._formats.hdf5.attributes import Attributes
from dali_cosmo._formats.hdf5.chunks import list_chunks
from dali_cosmo._formats.hdf5.dimensions import Dimensions
from dali_cosmo._formats.hdf5.elsewhere import locate, opened_source, other_files, source_names
from dali_cosmo._formats.hdf5.files import file_name_of, find_dataset_id
from dali_cosmo._formats.hdf5.filters import StoredFilter, filters_in, load_filters
from dali_cosmo._formats.stored_array import StoredArray, grid_of
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.stores.registry import store_of
from dali_cosmo._storage.versions import FileVersion

_MAX_CHUNKS = 2**28
_MAX_CHUNK_BYTES = 2**30
_FEW_CHUNKS = 1024
_COMPLEX_PARTS = (("r", "i"), ("re", "im"), ("real", "imag"))

StampOf = Callable[[str], FileVersion]


def describe(file: h5py.File, name: str, with_chunks: bool = False) -> StoredArray:
    """How a dataset is stored. `with_chunks` lists its chunks too, if few, to save a reopening."""
    return described(
        file_name_of(file.id), name, find_dataset_id(file, name), with_chunks, FileVersion.of
    )


def described(
    path: str, name: str, stored: h5py.h5d.DatasetID, with_chunks: bool, version_of: StampOf
) -> StoredArray:
    try:
        return _describe(path, name, stored, with_chunks, version_of)
    except Unreadable as error:
        raise Unreadable(f"{name} {error}") from None


def _describe(
    path: str, name: str, stored: h5py.h5d.DatasetID, with_chunks: bool, version_of: StampOf
) -> StoredArray:
    # Use few h5py calls, and only low-level ones: a file may have a hundred thousand datasets.
    if (shape := stored.shape) is None:
        raise Unreadable("is an empty placeholder, with no shape. Name another dataset.")
    dtype, obstacle = _number_type(stored.get_type().encode())
    shape, dtype = shape + dtype.shape, dtype.base  # an array type gives the last axes, as in h5py
    file_versions = tuple(map(version_of, dict.fromkeys([file_name_of(stored), path])))
    if not all(shape) or len(shape) >= RANK:
        obstacle = obstacle or (f"over {RANK - 1} axes" if all(shape) else "no values")
    # Only contiguous storage in the file itself has an offset. In a file with a user block, a
    # dataset that was never written reports a false one, so check the stored size too.
    offset, nbytes = 0 if obstacle else stored.get_offset(), math.prod(shape) * dtype.itemsize
    offset = offset if offset and stored.get_storage_size() == nbytes else 0
    if offset and offset + nbytes > file_versions[0].size:
        raise Unreadable(f"ends at byte {offset + nbytes:,}, past the end of the file.")
    array = StoredArray(
        path=path,
        name=name,
        file_versions=file_versions,
        shape=shape,
        typestr=dtype.str,
        obstacle=obstacle,
        offset=offset,
        is_self_contained=len(file_versions) == 1,
        fill="00" * dtype.itemsize,  # unused where every byte is written
    )
    if offset:
        return array
    return _with_storage(array, h5py.Dataset(stored, readonly=True), with_chunks, version_of)


def _with_storage(
    array: StoredArray, dataset: h5py.Dataset, with_chunks: bool, version_of: StampOf
) -> StoredArray:
    properties = dataset.id.get_create_plist()
    layout, is_external = properties.get_layout(), properties.get_external_count() > 0
    is_virtual = layout == h5py.h5d.VIRTUAL
    in_each_cell = array.shape[dataset.id.rank :]
    chunks = properties.get_chunk() + in_each_cell if layout == h5py.h5d.CHUNKED else ()
    has_own_fill = properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    filters = tuple(filters_in(properties))
    if not all(h5py.h5z.filter_avail(each.id) for each in filters):
        load_filters(dataset)
    obstacle = array.obstacle
    if layout == h5py.h5d.COMPACT or is_external:
        obstacle = "external storage" if is_external else "compact storage"
    elif in_each_cell and (is_virtual or has_own_fill):
        obstacle = "array type that is virtual, or has a fill value"
    elif chunks:
        obstacle = obstacle or _chunk_obstacle(dataset, array, chunks, filters)
    elif not is_virtual:
        obstacle = obstacle or "never written"
    array = array.but(
        obstacle=obstacle,
        chunks=chunks,
        filters=tuple(each.as_filter() for each in filters),
        fill=_fill_value(properties, array) if has_own_fill and not in_each_cell else array.fill,
        is_self_contained=array.is_self_contained and not (is_virtual or is_external),
    )
    if is_virtual and not obstacle:
        array = _with_sources(array, dataset, with_chunks, version_of)
    if array.obstacle and not array.is_self_contained:
        others = tuple(map(version_of, dict.fromkeys(other_files(dataset))))
        return array.but(other_file_versions=others)
    if with_chunks and chunks and not obstacle and math.prod(array.grid) <= _FEW_CHUNKS:
        with contextlib.suppress(Unreadable, *LIBRARY_ERRORS):  # its first read will say why
            return array.but(chunk_table=list_chunks(array, dataset))
    return array


def _with_sources(
    array: StoredArray, dataset: h5py.Dataset, with_chunks: bool, version_of: StampOf
) -> StoredArray:
    def through_h5py(what: str) -> StoredArray:
        return array.but(obstacle=f"virtual dataset {what}")

    sources = {}
    for file_name, name in source_names(dataset, None):
        with opened_source(dataset, file_name, name, 0) as source:
            if source.is_virtual or source.dtype != dataset.dtype or source.ndim >= RANK:
                return through_h5py("over a virtual source, or one of another type")
            path = store_of(found_at := locate(dataset, file_name)).absolute(found_at)
            found = _describe(path, name.strip("/"), source.id, with_chunks, version_of)
            declared = Dimensions(source.file).declared(
                found.name, source.id, Attributes(source.id)
            )
        file_versions = tuple(dict.fromkeys(found.file_versions + array.file_versions))
        sources[file_name, name] = found.but(file_versions=file_versions, declared=declared)
    mappings = virtual.plain_mappings(dataset, {key: each.shape for key, each in sources.items()})
    if mappings is None:
        return through_h5py("with selections that interleave, overlap, reshape or are unlimited")
    others = (
        file_version
        for each in sources.values()
        for file_version in each.file_versions + each.other_file_versions
    )
    return array.but(
        sources=tuple(sources.values()),
        mappings=mappings,
        other_file_versions=tuple(dict.fromkeys(others)),
    )


@functools.lru_cache(64)
def _number_type(encoded: bytes) -> tuple[np.dtype[Any], str | None]:
    """The NumPy type, and why h5py must read the data if its bits are not laid out as NumPy's."""
    stored_type = h5py.h5t.decode(encoded)
    try:
        dtype: np.dtype[Any] = stored_type.dtype
    except (TypeError, ValueError) as error:
        raise Unreadable(f"has a type that NumPy lacks: {error}.") from None
    numbers = _as_pairs(dtype.base) or dtype.base
    if numbers.base.kind not in "biuf":
        kinds = {"S": "strings", "O": "strings, references or ragged rows"}
        kind = "compound records" if dtype.names else kinds.get(dtype.kind, f"the type {dtype}")
        raise Unreadable(f"holds {kind}, not numbers. Name a numeric dataset.")
    is_usual = stored_type.equal(h5py.h5t.py_create(dtype, logical=True))
    obstacle = None if is_usual else f"unusual number type, which HDF5 converts to {dtype.base}"
    return np.dtype((numbers.base, dtype.shape + numbers.shape)), obstacle


def _as_pairs(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """A complex type as an array type of two. MATLAB and others name the parts in their own way."""
    if dtype.kind == "c":
        return np.dtype((np.zeros(0, dtype).real.dtype, 2))
    if tuple(name.lower() for name in dtype.names or ()) in _COMPLEX_PARTS and dtype.names:
        is_packed = dtype == np.dtype([(name, dtype[0]) for name in dtype.names])
        return np.dtype((dtype[0], 2)) if is_packed else None
    return None


def _fill_value(properties: h5py.h5p.PropDCID, array: StoredArray) -> str:
    properties.get_fill_value(fill := np.zeros(1, array.dtype))
    return fill.tobytes().hex()


def _chunk_obstacle(
    dataset: h5py.Dataset,
    array: StoredArray,
    chunks: tuple[int, ...],
    filters: tuple[StoredFilter, ...],
) -> str | None:
    itemsize = array.dtype.itemsize
    cell = itemsize * math.prod(array.shape[dataset.id.rank :])
    for each in filters:
        if not each.is_plain(cell):
            return f"{each.name} filter"
    if len({each.id for each in filters}) < len(filters):
        return "a filter applied twice"
    if not hasattr(dataset.id, "chunk_iter"):
        return "this HDF5 cannot list chunks"
    if h5py.version.hdf5_version_tuple < (1, 14, 4) and dataset.file.userblock_size:
        return "user block, which this HDF5 leaves out of chunk addresses"
    unlimited = [axis for axis, size in enumerate(dataset.maxshape) if size is None]
    if len(unlimited) == 1 and unlimited[0] > 0 and libhdf5.may_have_extensible_index(dataset):
        return "one unlimited axis that is not the first, for which HDF5 lists chunks wrongly"
    has_edges = any(size % chunk for size, chunk in zip(array.shape, chunks, strict=True))
    if filters and has_edges and libhdf5.may_leave_edges_unfiltered(dataset):
        return "edge chunks stored unfiltered"
    if math.prod(grid_of(array.shape, chunks)) > _MAX_CHUNKS:
        return f"over {_MAX_CHUNKS:,} chunks"
    if math.prod(chunks) * itemsize > _MAX_CHUNK_BYTES:
        return "chunks of over 1 GiB"
    return None
