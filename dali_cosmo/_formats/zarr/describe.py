"""From a Zarr array's metadata to where its bytes are, and whether our codecs undo them."""

import math
from typing import Any

import numpy as np

from dali_cosmo._arrays import RANK
from dali_cosmo._formats.stored_array import Filter, StoredArray
from dali_cosmo._formats.zarr.layout import ChunkFiles
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.versions import FileVersion

_CODECS = {
    **{name: name for name in ("blosc", "zstd", "zlib", "crc32c", "shuffle")},
    **{"gzip": "gzip stream", "lz4": "lz4 block"},
}
_MAX_CHUNK_BYTES = 2**30

_Codec = tuple[str, dict[str, Any]]


def described(
    root: str, name: str, own: Any, file_version: FileVersion
) -> tuple[StoredArray, list[int]]:
    """The array as if its chunks were in C order; and the order of their axes, slowest first."""
    if (whole := np.dtype(own.dtype)).kind not in "biufc":
        raise Unreadable(f"{name} holds the type {whole}, not numbers. Name a numeric array.")
    metadata, rank = own.metadata.to_dict(), own.ndim
    pair, folder = (2,) * (whole.kind == "c"), file_version.path.rpartition("/")[0]
    layout = (_of_version_2 if metadata["zarr_format"] == 2 else _of_version_3)(metadata, folder)
    files, chunks, codecs = layout
    order, dtype, filters, obstacle = list(range(rank)), np.zeros(0, whole).real.dtype, [], None
    for codec, settings in codecs:
        if codec == "transpose":
            order = [order[axis] for axis in settings["order"]]
        elif codec == "bytes":
            dtype = dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
        elif codec in _CODECS:
            filters.append(
                Filter(_CODECS[codec], (settings.get("elementsize", 4),) * (codec == "shuffle"))
            )
        else:
            obstacle = obstacle or f"{codec} codec"
    fills = np.array([0 if own.fill_value is None else own.fill_value], whole).view(
        np.zeros(0, whole).real.dtype
    )
    shape, chunks = (*own.shape, *pair), (*chunks, *pair)
    if not shape or not all(shape) or len(shape) >= RANK:
        obstacle = "no axes or no values" if len(shape) < RANK else f"over {RANK - 1} axes"
    elif fills[:1].tobytes() != fills[-1:].tobytes():
        obstacle = "a complex fill value whose parts differ"
    elif math.prod(chunks) * dtype.itemsize > _MAX_CHUNK_BYTES:
        obstacle = "chunks of over 1 GiB"
    array = StoredArray(
        path=root,
        name=name,
        file_versions=(file_version,),
        shape=shape,
        typestr=dtype.str,
        obstacle=obstacle,
        offset=0,
        is_self_contained=False,
        fill=fills[:1].astype(dtype).tobytes().hex(),
        chunks=chunks,
        filters=tuple(filters),
        chunk_files=files,
    )
    return array, [*order, *range(rank, len(shape))]


def _of_version_2(metadata: dict[str, Any], folder: str) -> tuple[ChunkFiles, Any, list[_Codec]]:
    axes = tuple(range(len(metadata["shape"])))
    given = [*(metadata.get("filters") or ()), *filter(None, [metadata.get("compressor")])]
    codecs: list[_Codec] = [("transpose", {"order": axes[::-1]})] * (metadata["order"] == "F")
    codecs += [_named({"name": f"numcodecs.{each['id']}", "configuration": each}) for each in given]
    files = ChunkFiles(f"{folder}/", metadata.get("dimension_separator") or ".", axes)
    return files, metadata["chunks"], codecs


def _of_version_3(metadata: dict[str, Any], folder: str) -> tuple[ChunkFiles, Any, list[_Codec]]:
    (keys, naming), (grid, cells) = map(
        _named, (metadata["chunk_key_encoding"], metadata["chunk_grid"])
    )
    axes, separator = tuple(range(len(metadata["shape"]))), naming.get("separator", "/")
    files = ChunkFiles(f"{folder}/" + f"c{separator}" * (keys == "default"), separator, axes)
    chunks, codecs = cells.get("chunk_shape", ()), list(map(_named, metadata["codecs"]))
    if grid != "regular" or keys not in ("default", "v2"):
        return files, metadata["shape"], [("unusual grid, or its", {})]
    (first, settings), *others = codecs
    index = [_named(each) for each in settings.get("index_codecs", ())]
    is_usual = index[:1] == [("bytes", {"endian": "little"})] and index[1:] in (
        [],
        [("crc32c", {})],
    )
    if first != "sharding_indexed" or others or not is_usual:
        return files, chunks, codecs
    inner = settings["chunk_shape"]
    files = files._replace(
        shard=tuple(whole // part for whole, part in zip(chunks, inner, strict=True)),
        index_is_last=settings.get("index_location", "end") == "end",
        index_has_checksum=len(index) > 1,
    )
    return files, inner, list(map(_named, settings["codecs"]))


def _named(given: dict[str, Any]) -> _Codec:
    """numcodecs' own checksum is another than Zarr's: it may stand before the data."""
    name, settings = given["name"], dict(given.get("configuration") or {})
    return (name if name == "numcodecs.crc32c" else name.removeprefix("numcodecs.")), settings
