"""Asks h5py, once, how a dataset is stored, and decides whether we can read its bytes ourselves."""

import contextlib
import dataclasses
import math
import os
from typing import Any

import h5py
import numpy as np

from dali_cosmo._formats import libhdf5, virtual
from dali_cosmo._formats.chunk_table import list_chunks
from dali_cosmo._formats.elsewhere import locate, opened_source, other_files, source_names
from dali_cosmo._formats.files import H5PY_ERRORS, Stamp, Unreadable, find_dataset
from dali_cosmo._formats.filters import (
    BITSHUFFLE,
    BITSHUFFLE_PACKINGS,
    DECODERS,
    SHUFFLE,
    filters_of,
    load_filters,
)
from dali_cosmo._formats.stored_array import RANK, StoredArray, grid_of

_MAX_CHUNKS = 2**28
_MAX_CHUNK_BYTES = 2**30
_FEW_CHUNKS = 1024


def describe(file: h5py.File, name: str, with_chunks: bool = False) -> StoredArray:
    """`with_chunks` lists the chunks if they are few, which saves opening the file again."""
    dataset = find_dataset(file, name)
    try:
        return _describe(os.path.abspath(file.filename), name, dataset, with_chunks)
    except Unreadable as error:
        raise Unreadable(f"{name} {error}") from None


def _describe(path: str, name: str, dataset: h5py.Dataset, with_chunks: bool) -> StoredArray:
    dtype = _number_type(dataset)
    load_filters(dataset)
    stamps = tuple(map(Stamp.of, dict.fromkeys([os.path.abspath(dataset.file.filename), path])))
    obstacle = _obstacle(dataset)
    offset = 0 if obstacle or dataset.chunks or dataset.is_virtual else dataset.id.get_offset()
    if offset and offset + dataset.nbytes > stamps[0].size:
        raise Unreadable(f"ends at byte {offset + dataset.nbytes:,}, past the end of the file.")
    array = StoredArray(
        path=path,
        name=name,
        stamps=stamps,
        shape=dataset.shape,
        typestr=dtype.str,
        obstacle=obstacle,
        offset=offset,
        chunks=dataset.chunks or (),
        filters=tuple(filters_of(dataset)),
        fill=_fill_value(dataset, dtype).hex(),
        is_self_contained=len(stamps) == 1 and not (dataset.is_virtual or dataset.external),
    )
    if dataset.is_virtual and not obstacle:
        array = _with_sources(array, dataset, with_chunks)
    if array.obstacle:
        others = tuple(map(Stamp.of, dict.fromkeys(other_files(dataset))))
        return dataclasses.replace(array, other_stamps=others)
    if with_chunks and array.chunks and math.prod(array.grid) <= _FEW_CHUNKS:
        with contextlib.suppress(Unreadable, *H5PY_ERRORS):  # its first read will say why
            return dataclasses.replace(array, chunk_table=list_chunks(array, dataset))
    return array


def _with_sources(array: StoredArray, dataset: h5py.Dataset, with_chunks: bool) -> StoredArray:
    def through_h5py(what: str) -> StoredArray:
        return dataclasses.replace(array, obstacle=f"virtual dataset {what}")

    sources = {}
    for file_name, name in source_names(dataset, None):
        with opened_source(dataset, file_name, name, 0) as source:
            if source.is_virtual or source.dtype != dataset.dtype or source.ndim >= RANK:
                return through_h5py("over a virtual source, or one of another type")
            path = os.path.abspath(locate(dataset, file_name))
            found = _describe(path, name.strip("/"), source, with_chunks)
        stamps = tuple(dict.fromkeys(found.stamps + array.stamps))
        sources[file_name, name] = dataclasses.replace(found, stamps=stamps)
    mappings = virtual.plain_mappings(dataset, {key: each.shape for key, each in sources.items()})
    if mappings is None:
        return through_h5py("with selections that interleave, overlap, reshape or are unlimited")
    others = (stamp for each in sources.values() for stamp in each.stamps + each.other_stamps)
    return dataclasses.replace(
        array,
        sources=tuple(sources.values()),
        mappings=mappings,
        other_stamps=tuple(dict.fromkeys(others)),
    )


def _number_type(dataset: h5py.Dataset) -> np.dtype[Any]:
    if dataset.shape is None:
        raise Unreadable("is an empty placeholder, with no shape. Name another dataset.")
    try:
        dtype: np.dtype[Any] = dataset.dtype
    except (TypeError, ValueError) as error:
        raise Unreadable(f"has a type that NumPy lacks: {error}.") from None
    if dtype.kind not in "biuf":
        kinds = {"c": "complex numbers", "S": "strings", "O": "strings, references or ragged rows"}
        kind = "compound records" if dtype.names else kinds.get(dtype.kind, f"the type {dtype}")
        raise Unreadable(f"holds {kind}, not real numbers. Name a numeric dataset.")
    return dtype


def _fill_value(dataset: h5py.Dataset, dtype: np.dtype[Any]) -> bytes:
    undefined = dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED
    return np.array(0 if undefined else dataset.fillvalue, dtype).tobytes()


def _obstacle(dataset: h5py.Dataset) -> str | None:
    """What keeps us from reading the bytes ourselves."""
    layout = dataset.id.get_create_plist().get_layout()
    if layout == h5py.h5d.COMPACT:
        return "compact storage"
    if dataset.external:
        return "external storage"
    if dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True):
        return f"unusual number type, which HDF5 converts to {dataset.dtype.name}"
    if not dataset.size:
        return "no values"
    if dataset.ndim >= RANK:
        return f"over {RANK - 1} axes"
    if layout == h5py.h5d.VIRTUAL:
        return None
    if dataset.chunks:
        return _chunk_obstacle(dataset)
    # Behind a user block, a dataset that was never written has a small offset, not None.
    if dataset.id.get_offset() is None or dataset.id.get_storage_size() != dataset.nbytes:
        return "never written"
    return None


def _chunk_obstacle(dataset: h5py.Dataset) -> str | None:
    filters, itemsize = filters_of(dataset), dataset.dtype.itemsize
    for each in filters:
        odd_shuffle = each.id == SHUFFLE and each.settings != (itemsize,)
        odd_bitshuffle = each.id == BITSHUFFLE and not _is_plain_bitshuffle(each.settings, itemsize)
        if odd_shuffle or odd_bitshuffle or each.id not in DECODERS:
            return f"{each.name} filter"
    if len({each.id for each in filters}) < len(filters):
        return "a filter applied twice"
    if not hasattr(dataset.id, "chunk_iter"):
        return "this HDF5 cannot list chunks"
    if dataset.file.userblock_size and h5py.version.hdf5_version_tuple < (1, 14, 4):
        return "user block, which this HDF5 leaves out of chunk addresses"
    unlimited = [axis for axis, size in enumerate(dataset.maxshape) if size is None]
    if len(unlimited) == 1 and unlimited[0] > 0 and libhdf5.may_have_extensible_index(dataset):
        return "one unlimited axis that is not the first, for which HDF5 lists chunks wrongly"
    has_edges = any(size % chunk for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    if filters and has_edges and libhdf5.may_leave_edges_unfiltered(dataset):
        return "edge chunks stored unfiltered"
    if math.prod(grid_of(dataset.shape, dataset.chunks)) > _MAX_CHUNKS:
        return f"over {_MAX_CHUNKS:,} chunks"
    if math.prod(dataset.chunks) * itemsize > _MAX_CHUNK_BYTES:
        return "chunks of over 1 GiB"
    return None


def _is_plain_bitshuffle(settings: tuple[int, ...], itemsize: int) -> bool:
    _, _, element, block, packing, *_ = (*settings, 0, 0, 0, 0, 0)
    return element == itemsize and block % 8 == 0 and packing in BITSHUFFLE_PACKINGS
