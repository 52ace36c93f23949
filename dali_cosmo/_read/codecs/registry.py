"""The filters that the read kernel can undo. A new one needs a kernel, and an entry in `CODECS`."""

import ctypes
import functools
import importlib
import os
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.stored_array import Filter
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._read.codecs import blosc, builtin, libraries
from dali_cosmo._read.codecs.chain import MAX_FUNCTIONS, MAX_SETTINGS, Decoder

_SMALL_CHUNK = 2**18  # bytes; a chunk up to this size is always decoded whole


class Codec(NamedTuple):
    """The kernel that undoes a filter, and what it needs."""

    decode: Kernel
    library: str = ""  # the name of an extension module, or the file name of an hdf5plugin filter
    functions: tuple[str, ...] = ()  # in that library
    is_checksum: bool = False
    damage: str = ""  # what an error says of a chunk that fails, if not "is not a whole ... stream"
    decode_part: Kernel | None = None  # decodes a range of a large chunk, as in `blosc.py`


_LIBDEFLATE = "deflate._deflate"
_LIBDEFLATE_SETUP = ("libdeflate_alloc_decompressor", "libdeflate_free_decompressor")


def _libdeflate_codec(decompress: str) -> Codec:
    return Codec(libraries.deflate, _LIBDEFLATE, (decompress, *_LIBDEFLATE_SETUP))


CODECS = {
    "shuffle": Codec(builtin.shuffle, damage="has the wrong size"),
    "fletcher32": Codec(
        builtin.fletcher32, is_checksum=True, damage="fails its Fletcher-32 checksum"
    ),
    "lzf": Codec(builtin.lzf),
    "gzip": _libdeflate_codec("libdeflate_zlib_decompress"),  # HDF5's name for a zlib stream
    "zlib": _libdeflate_codec("libdeflate_zlib_decompress"),
    "gzip stream": _libdeflate_codec("libdeflate_gzip_decompress"),  # Zarr's gzip
    "zip member": Codec(
        libraries.zip_member,
        _LIBDEFLATE,
        ("libdeflate_deflate_decompress", *_LIBDEFLATE_SETUP, "libdeflate_crc32"),
        damage="is not a whole deflate stream, or fails its CRC-32 checksum",
    ),
    "crc32c": Codec(
        libraries.crc32c,
        "google_crc32c._crc32c",
        ("crc32c_value",),
        is_checksum=True,
        damage="fails its CRC-32C checksum",
    ),
    "zstd": Codec(libraries.zstd, "libh5zstd.so", ("ZSTD_decompress",)),
    "lz4": Codec(libraries.lz4, "libh5lz4.so", ("LZ4_decompress_safe",)),
    "lz4 block": Codec(libraries.lz4_block, "libh5lz4.so", ("LZ4_decompress_safe",)),
    "blosc": Codec(
        libraries.blosc,
        "libh5blosc.so",
        ("blosc_decompress_ctx", "blosc_cbuffer_validate", "blosc_getitem"),
        decode_part=blosc.decode_part,
    ),
    "bitshuffle": Codec(
        libraries.bitshuffle,
        "libh5bshuf.so",
        ("bshuf_bitunshuffle", "LZ4_decompress_safe", "ZSTD_decompress"),
    ),
}


@functools.cache
def find_c_functions(name: str) -> tuple[int, ...] | None:
    """The addresses of a codec's C functions, or None if its library is missing or lacks one."""
    codec = CODECS[name]
    if not codec.library:
        return ()
    try:
        library = ctypes.CDLL(_library_path(codec.library))
        functions = [getattr(library, function_name) for function_name in codec.functions]
    except (ImportError, OSError, AttributeError):
        return None
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


def _library_path(library: str) -> str:
    if library.endswith(".so"):
        return os.path.join(importlib.import_module("hdf5plugin").PLUGIN_PATH, library)
    return str(importlib.import_module(library).__file__)


def part_decoder(filters: tuple[Filter, ...], chunk_bytes: int) -> int:
    """The address of a kernel that decodes parts of such chunks, or 0 if they are decoded whole."""
    if len(filters) != 1 or chunk_bytes <= _SMALL_CHUNK:
        return 0
    kernel = CODECS[filters[0].name].decode_part
    if kernel is None:
        return 0
    return kernel.address()


@functools.lru_cache(256)
def decoders_for(filters: tuple[Filter, ...]) -> Array:
    """The `Decoder` records of an array's filters, in their order. This compiles their codecs.

    The codecs' C functions must have been found. If not, `routes.obstacle_of` has sent the array to
    its format's library.
    """
    decoders = np.zeros(len(filters), Decoder.dtype)
    for index, (name, settings) in enumerate(filters):
        codec = CODECS[name]
        decoders[index : index + 1] = Decoder.new(
            kernel=codec.decode.address(),
            is_checksum=codec.is_checksum,
            settings=_pad_with_zeros(settings, MAX_SETTINGS),
            functions=_pad_with_zeros(find_c_functions(name) or (), MAX_FUNCTIONS),
        )
    return decoders


def _pad_with_zeros(numbers: tuple[int, ...], length: int) -> tuple[int, ...]:
    """Exactly `length` numbers: further ones, which no codec uses, are dropped."""
    return (numbers + (0,) * length)[:length]
