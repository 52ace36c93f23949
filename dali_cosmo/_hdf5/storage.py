"""Asks h5py, once, how a dataset is stored, and decides by which route to read it."""

import dataclasses
import functools
import math
import os
from typing import Any, Literal, NamedTuple

import h5py
import numpy as np

from dali_cosmo._hdf5 import libhdf5
from dali_cosmo._hdf5.elsewhere import other_files
from dali_cosmo._hdf5.files import Stamp, Unreadable, find_dataset
from dali_cosmo._hdf5.filters import FLETCHER32, GZIP, SHUFFLE, filters_of, load_filters

Window = tuple[range, ...]

_MAX_CHUNKS = 2**28
_MAX_CHUNK_BYTES = 2**30


class Route(NamedTuple):
    name: Literal["contiguous", "chunked", "h5py"]
    reason: str


@dataclasses.dataclass(frozen=True)
class Storage:
    """Plain data, so that it can be saved and sent to other processes."""

    path: str
    name: str
    stamps: tuple[Stamp, ...]  # the file that holds the dataset, then `path` if that links to it
    other_stamps: tuple[Stamp, ...]  # virtual sources and external storage
    shape: tuple[int, ...]
    typestr: str
    route: Route
    offset: int
    chunks: tuple[int, ...]
    filters: tuple[int, ...]
    fill: str  # the fill value's stored bytes, in hexadecimal
    is_self_contained: bool

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Storage":
        rebuilt = {key: tuple(saved[key]) for key in ("shape", "chunks", "filters")}
        for key in ("stamps", "other_stamps"):
            rebuilt[key] = tuple(Stamp(*stamp) for stamp in saved[key])
        rebuilt["route"] = Route(*saved["route"])
        return cls(**{**saved, **rebuilt})

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def key(self) -> tuple[str, str]:
        return self.path, self.name

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.typestr)

    @functools.cached_property
    def strides(self) -> tuple[int, ...]:
        return c_strides(self.shape, self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def grid(self) -> tuple[int, ...]:
        return _grid(self.shape, self.chunks)


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def slices(window: Window) -> tuple[slice, ...]:
    return tuple(slice(cells.start, cells.stop, cells.step) for cells in window)


def _grid(shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))


def describe(file: h5py.File, name: str) -> Storage:
    dataset = find_dataset(file, name)
    try:
        return _describe(file, name, dataset)
    except Unreadable as error:
        raise Unreadable(f"{name} {error}") from None


def _describe(file: h5py.File, name: str, dataset: h5py.Dataset) -> Storage:
    dtype = _number_type(dataset)
    load_filters(dataset)
    path, home = (os.path.abspath(holder.filename) for holder in (file, dataset.file))
    stamps = tuple(map(Stamp.of, dict.fromkeys([home, path])))
    other_stamps = tuple(map(Stamp.of, dict.fromkeys(other_files(dataset))))
    route = _choose_route(dataset)
    offset = dataset.id.get_offset() if route.name == "contiguous" else 0
    if offset and offset + dataset.nbytes > stamps[0].size:
        raise Unreadable(f"ends at byte {offset + dataset.nbytes:,}, past the end of the file.")
    return Storage(
        path=path,
        name=name,
        stamps=stamps,
        other_stamps=other_stamps,
        shape=dataset.shape,
        typestr=dtype.str,
        route=route,
        offset=offset,
        chunks=dataset.chunks or (),
        filters=tuple(each.id for each in filters_of(dataset)),
        fill=_fill_value(dataset, dtype).hex(),
        is_self_contained=len(stamps) == 1 and not (dataset.is_virtual or dataset.external),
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


def _choose_route(dataset: h5py.Dataset) -> Route:
    if obstacle := _obstacle(dataset):
        return Route("h5py", obstacle)
    if not dataset.chunks:
        return Route("contiguous", "read in place")
    names = [each.name for each in filters_of(dataset)]
    return Route("chunked", f"{' + '.join(names)} undone in place" if names else "read in place")


def _obstacle(dataset: h5py.Dataset) -> str | None:
    """What keeps us from reading the bytes ourselves."""
    layout = dataset.id.get_create_plist().get_layout()
    if layout in (h5py.h5d.COMPACT, h5py.h5d.VIRTUAL):
        return "compact storage" if layout == h5py.h5d.COMPACT else "virtual dataset"
    if dataset.external:
        return "external storage"
    if dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True):
        return f"unusual number type, which HDF5 converts to {dataset.dtype.name}"
    if not dataset.size:
        return "no values"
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
        if odd_shuffle or each.id not in (GZIP, SHUFFLE, FLETCHER32):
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
    if math.prod(_grid(dataset.shape, dataset.chunks)) > _MAX_CHUNKS:
        return f"over {_MAX_CHUNKS:,} chunks"
    if math.prod(dataset.chunks) * itemsize > _MAX_CHUNK_BYTES:
        return "chunks of over 1 GiB"
    return None
