"""The codecs that the read kernel undoes. A new one is a kernel, and an entry here."""

import ctypes
import functools
import importlib
import os
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.stored_array import Filter
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._read.codecs import blosc, borrowed, own
from dali_cosmo._read.codecs.chain import Decoder

_SMALL_CHUNK = 2**18


class Codec(NamedTuple):
    decode: Kernel
    library: str = ""  # a module in C, or one of hdf5plugin's filters
    functions: str = ""
    only_checks: bool = False
    damage: str = ""  # what is wrong with a chunk that it fails on
    decode_part: Kernel | None = None


def _inflating(kind: str) -> Codec:
    functions = f"{kind}_decompress", "alloc_decompressor", "free_decompressor"
    return Codec(borrowed.gzip, "deflate._deflate", " ".join(f"libdeflate_{f}" for f in functions))


CODECS = {
    "shuffle": Codec(own.shuffle, damage="has the wrong size"),
    "fletcher32": Codec(own.fletcher32, only_checks=True, damage="fails its Fletcher-32 checksum"),
    "lzf": Codec(own.lzf),
    "gzip": _inflating("zlib"),  # as HDF5 calls it
    "zlib": _inflating("zlib"),
    "gzip stream": _inflating("gzip"),
    "crc32c": Codec(
        borrowed.crc32c, "google_crc32c._crc32c", "crc32c_value", True, "fails its CRC-32C checksum"
    ),
    "zstd": Codec(borrowed.zstd, "libh5zstd.so", "ZSTD_decompress"),
    "lz4": Codec(borrowed.lz4, "libh5lz4.so", "LZ4_decompress_safe"),
    "lz4 block": Codec(borrowed.lz4_block, "libh5lz4.so", "LZ4_decompress_safe"),
    "blosc": Codec(
        borrowed.blosc,
        "libh5blosc.so",
        "blosc_decompress_ctx blosc_cbuffer_validate blosc_getitem",
        decode_part=blosc.decode_part,
    ),
    "bitshuffle": Codec(
        borrowed.bitshuffle,
        "libh5bshuf.so",
        "bshuf_bitunshuffle LZ4_decompress_safe ZSTD_decompress",
    ),
}


@functools.cache
def c_functions(name: str) -> tuple[int, ...] | None:
    """The addresses of a codec's functions, or None if an installed library lacks one."""
    _, library, functions, *_ = CODECS[name]
    if not library:
        return ()
    try:
        if library.endswith(".so"):
            path = os.path.join(importlib.import_module("hdf5plugin").PLUGIN_PATH, library)
        else:
            path = str(importlib.import_module(library).__file__)
        found = (getattr(ctypes.CDLL(path), each) for each in functions.split())
        return tuple(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in found)
    except (ImportError, OSError, AttributeError):
        return None


def part_decoder(filters: tuple[Filter, ...], chunk_bytes: int) -> int:
    """The address of a kernel that decodes parts of such chunks, or 0, as for small ones."""
    kernel = (
        len(filters) == 1 and chunk_bytes > _SMALL_CHUNK and CODECS[filters[0].name].decode_part
    )
    return kernel.address() if kernel else 0


@functools.lru_cache(256)
def decoders_for(filters: tuple[Filter, ...]) -> Array:
    """The `Decoder` records of an array's filters. This compiles their codecs."""
    decoders = np.zeros(len(filters), Decoder.dtype)
    for decoder, (name, settings) in zip(decoders, filters, strict=True):
        decoder["decode"], decoder["only_checks"] = (
            CODECS[name].decode.address(),
            CODECS[name].only_checks,
        )
        decoder["settings"] = (*settings, 0, 0, 0)[:3]
        decoder["functions"] = (*(c_functions(name) or ()), 0, 0, 0)[:3]
    return decoders
