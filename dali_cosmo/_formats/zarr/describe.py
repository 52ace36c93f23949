"""Describes a Zarr array from its metadata: where its chunks are, and how they are encoded."""

import math
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import MAX_NDIM
from dali_cosmo._formats.stored_array import MAX_CHUNK_BYTES, Filter, StoredArray, real_type
from dali_cosmo._formats.zarr.decoding import DEFAULT_SHUFFLE_BYTES, list_version_2_codecs
from dali_cosmo._formats.zarr.layout import ChunkFiles
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion

# The read kernel's name for each codec that it can undo, by Zarr's name. Its plain "gzip" and "lz4"
# are HDF5's filters, which frame their bytes in other ways.
_KERNEL_CODECS = {
    "blosc": "blosc",
    "crc32c": "crc32c",
    "gzip": "gzip stream",
    "lz4": "lz4 block",
    "shuffle": "shuffle",
    "zlib": "zlib",
    "zstd": "zstd",
}


class _Extension(NamedTuple):
    """A codec, a chunk grid or a chunk key encoding, as Zarr 3's metadata gives each."""

    name: str
    settings: dict[str, Any]


# The encodings of a shard's index that the read kernel can follow.
_LITTLE_ENDIAN = _Extension("bytes", {"endian": "little"})
_PLAIN_INDEX = [_LITTLE_ENDIAN]
_INDEX_WITH_CHECKSUM = [_LITTLE_ENDIAN, _Extension("crc32c", {})]


class _Chunking(NamedTuple):
    """How an array is cut up and encoded, in the same terms for both versions of Zarr."""

    files: ChunkFiles
    chunks: tuple[int, ...]  # the shape of one; in a sharded array, of one inside a shard
    codecs: list[_Extension]  # those of one chunk, in the order in which the writer applied them
    obstacle: str | None = None


class _Encoding(NamedTuple):
    """What a chunk's codecs amount to."""

    axis_order: list[int]  # of the values in a chunk, the slowest axis first
    dtype: np.dtype[Any]  # in the stored byte order
    filters: tuple[Filter, ...]
    obstacle: str | None


def describe_array(
    root: StorePath, name: str, array: Any, metadata_version: FileVersion
) -> tuple[StoredArray, list[int]]:
    """Describe one of zarr-python's arrays, in the store at `root`.

    Returns the description as if its chunks were in C order, and the true order of their axes for
    `StoredArray.with_axis_order`.
    """
    value_type = np.dtype(array.dtype)
    if value_type.kind not in "biufc":
        raise Unreadable(f"{name} holds the type {value_type}, not numbers. Name a numeric array.")
    metadata = array.metadata.to_dict()
    folder = metadata_version.path.key.rpartition("/")[0]
    if metadata["zarr_format"] == 2:
        chunking = _read_version_2_chunking(metadata, folder)
    else:
        chunking = _read_version_3_chunking(metadata, folder)
    encoding = _interpret_codecs(chunking.codecs, array.ndim, real_type(value_type))

    shape = tuple(array.shape)
    chunks = chunking.chunks
    axis_order = encoding.axis_order
    if value_type.kind == "c":  # a last axis holds the real and the imaginary part
        axis_order = [*axis_order, len(shape)]
        shape = (*shape, 2)
        chunks = (*chunks, 2)

    fill_value = 0 if array.fill_value is None else array.fill_value
    fill_parts = np.array([fill_value], value_type).view(real_type(value_type))
    if len(shape) >= MAX_NDIM:
        obstacle: str | None = f"over {MAX_NDIM - 1} axes"
    elif not shape or not all(shape):
        obstacle = "no axes or no values"
    elif fill_parts[:1].tobytes() != fill_parts[-1:].tobytes():
        obstacle = "a complex fill value whose parts differ"
    elif math.prod(chunks) * encoding.dtype.itemsize > MAX_CHUNK_BYTES:
        obstacle = "chunks of over 1 GiB"
    else:
        obstacle = chunking.obstacle or encoding.obstacle

    description = StoredArray(
        path=root,
        name=name,
        file_versions=(metadata_version,),
        shape=shape,
        typestr=encoding.dtype.str,
        needs_library_because=obstacle,
        offset=0,
        is_self_contained=False,
        fill_hex=fill_parts[:1].astype(encoding.dtype).tobytes().hex(),
        chunks=chunks,
        filters=encoding.filters,
        chunk_files=chunking.files,
    )
    return description, axis_order


def _interpret_codecs(codecs: list[_Extension], ndim: int, dtype: np.dtype[Any]) -> _Encoding:
    """Sort codecs into an order of axes, a byte order, and the filters that the kernel undoes."""
    axis_order = list(range(ndim))
    filters = []
    obstacle = None
    for name, settings in codecs:
        if name == "transpose":
            axis_order = [axis_order[axis] for axis in settings["order"]]
        elif name == "bytes":
            dtype = dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
        elif name == "shuffle":
            element_bytes = settings.get("elementsize", DEFAULT_SHUFFLE_BYTES)
            filters.append(Filter(_KERNEL_CODECS[name], (element_bytes,)))
        elif name in _KERNEL_CODECS:
            filters.append(Filter(_KERNEL_CODECS[name]))
        elif obstacle is None:
            obstacle = f"{name} codec"
    return _Encoding(axis_order, dtype, tuple(filters), obstacle)


def _read_version_2_chunking(metadata: dict[str, Any], folder: str) -> _Chunking:
    axes = tuple(range(len(metadata["shape"])))
    codecs = []
    if metadata["order"] == "F":
        codecs.append(_Extension("transpose", {"order": axes[::-1]}))
    for codec in list_version_2_codecs(metadata):
        codecs.append(
            _parse_extension({"name": f"numcodecs.{codec['id']}", "configuration": codec})
        )
    separator = metadata.get("dimension_separator") or "."
    files = ChunkFiles(f"{folder}/", separator, axes)
    return _Chunking(files, tuple(metadata["chunks"]), codecs)


def _read_version_3_chunking(metadata: dict[str, Any], folder: str) -> _Chunking:
    key_encoding = _parse_extension(metadata["chunk_key_encoding"])
    separator = key_encoding.settings.get("separator", "/")
    key_prefix = f"{folder}/"
    if key_encoding.name == "default":
        key_prefix += f"c{separator}"
    axes = tuple(range(len(metadata["shape"])))
    files = ChunkFiles(key_prefix, separator, axes)

    grid = _parse_extension(metadata["chunk_grid"])
    if grid.name != "regular" or key_encoding.name not in ("default", "v2"):
        return _Chunking(files, tuple(metadata["shape"]), [], "unusual grid, or its codec")
    chunks = tuple(grid.settings.get("chunk_shape", ()))
    codecs = [_parse_extension(codec) for codec in metadata["codecs"]]
    return _look_inside_shards(_Chunking(files, chunks, codecs))


def _look_inside_shards(outer: _Chunking) -> _Chunking:
    """If each file is a shard that the kernel can follow, give the chunking inside the shards.

    Any other sharding stays among the codecs, where it becomes an obstacle.
    """
    if [codec.name for codec in outer.codecs] != ["sharding_indexed"]:
        return outer
    settings = outer.codecs[0].settings
    index_codecs = [_parse_extension(codec) for codec in settings.get("index_codecs", ())]
    if index_codecs not in (_PLAIN_INDEX, _INDEX_WITH_CHECKSUM):
        return outer
    chunks = tuple(settings["chunk_shape"])
    files = outer.files._replace(
        shard=tuple(shard // chunk for shard, chunk in zip(outer.chunks, chunks, strict=True)),
        index_is_last=settings.get("index_location", "end") == "end",
        index_has_checksum=index_codecs == _INDEX_WITH_CHECKSUM,
    )
    return _Chunking(files, chunks, [_parse_extension(codec) for codec in settings["codecs"]])


def _parse_extension(entry: dict[str, Any]) -> _Extension:
    """Read an entry of the metadata. A codec from numcodecs gets its plain name."""
    name = entry["name"]
    # numcodecs' own checksum is another than Zarr's: it may stand before the data.
    if name != "numcodecs.crc32c":
        name = name.removeprefix("numcodecs.")
    return _Extension(name, dict(entry.get("configuration") or {}))
