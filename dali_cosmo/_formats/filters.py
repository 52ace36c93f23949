"""HDF5's filters: their names, the plugins that some need, and the C functions that undo them."""

import contextlib
import ctypes
import functools
import importlib
import os
from typing import NamedTuple

import h5py

from dali_cosmo._formats.files import Unreadable

GZIP, SHUFFLE, FLETCHER32 = 1, 2, 3
LZF, BLOSC, LZ4, BITSHUFFLE, ZSTD = 32000, 32001, 32004, 32008, 32015
BITSHUFFLE_PACKINGS = UNPACKED, PACKED_BY_LZ4, PACKED_BY_ZSTD = 0, 2, 3
_NAMES = {
    GZIP: "gzip", SHUFFLE: "shuffle", FLETCHER32: "fletcher32", 4: "szip", 5: "n-bit",
    6: "scale-offset", 307: "bzip2", LZF: "lzf", BLOSC: "blosc", LZ4: "lz4",
    BITSHUFFLE: "bitshuffle", 32013: "zfp", ZSTD: "zstd", 32026: "blosc2",
}  # fmt: skip

# For each filter that `_read/codecs.py` undoes: the library and the C functions that it calls.
DECODERS: dict[int, tuple[str, ...]] = {
    SHUFFLE: (),
    FLETCHER32: (),
    LZF: (),
    GZIP: (
        "deflate",
        "libdeflate_zlib_decompress",
        "libdeflate_alloc_decompressor",
        "libdeflate_free_decompressor",
    ),
    ZSTD: ("libh5zstd.so", "ZSTD_decompress"),
    LZ4: ("libh5lz4.so", "LZ4_decompress_safe"),
    BLOSC: ("libh5blosc.so", "blosc_decompress_ctx", "blosc_cbuffer_validate"),
    BITSHUFFLE: ("libh5bshuf.so", "bshuf_bitunshuffle", "LZ4_decompress_safe", "ZSTD_decompress"),
}


class Filter(NamedTuple):
    id: int
    name: str
    settings: tuple[int, ...]


def filters_of(dataset: h5py.Dataset) -> list[Filter]:
    """The dataset's filters, in the order applied. `dataset.compression` misses plugins."""
    return filters_in(dataset.id.get_create_plist())


def filters_in(properties: h5py.h5p.PropDCID) -> list[Filter]:
    stored = (properties.get_filter(place) for place in range(properties.get_nfilters()))
    return [
        Filter(code, _NAMES.get(code) or name.decode(errors="replace") or "unnamed", settings)
        for code, _, settings, name in stored
    ]


def load_filters(dataset: h5py.Dataset) -> None:
    def missing() -> list[Filter]:
        return [each for each in filters_of(dataset) if not h5py.h5z.filter_avail(each.id)]

    if missing():
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")
    for each in missing():
        try:  # a writer that lacked an optional filter skipped it, and then so can we
            dataset[(slice(1),) * dataset.ndim]
        except OSError:
            raise Unreadable(
                f"needs the HDF5 filter {each.name} (id {each.id}). Run `pip install hdf5plugin`; "
                "if that lacks it, put the filter's own plugin on HDF5_PLUGIN_PATH."
            ) from None


@functools.cache
def c_functions(filter_id: int) -> tuple[int, ...] | None:
    """The addresses of a filter's functions, or None if an installed library lacks one."""
    if not DECODERS[filter_id]:
        return ()
    name, *functions = DECODERS[filter_id]
    try:
        if name == "deflate":
            path = importlib.import_module("deflate._deflate").__file__
        else:
            path = os.path.join(importlib.import_module("hdf5plugin").PLUGIN_PATH, name)
        library = ctypes.CDLL(path)
        return tuple(
            ctypes.cast(getattr(library, f), ctypes.c_void_p).value or 0 for f in functions
        )
    except (ImportError, OSError, AttributeError):
        return None
