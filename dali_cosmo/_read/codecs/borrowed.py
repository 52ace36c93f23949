"""The codecs that call a library's C functions, in the order that `table.py` lists them."""

from typing import Any

import numpy as np

from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, as_c_int, call, memcpy
from dali_cosmo._jit.translate import helper
from dali_cosmo._read.codecs.chain import Decoder

_UNPACKED, _BY_LZ4, _BY_ZSTD = 0, 2, 3  # bitshuffle's third setting
_LZ4_MOST = 2**31 - 1


@Kernel
def gzip(decoder: Decoder, start: int, size: int, to: int, capacity: int, spare: Numbers) -> Any:
    inflater = call(decoder.functions[1])
    if not inflater:
        return -1
    failure = as_c_int(call(decoder.functions[0], inflater, start, size, to, capacity, spare))
    call(decoder.functions[2], inflater)
    return -1 if failure else spare[0]


@Kernel
def zstd(decoder: Decoder, start: int, size: int, to: int, capacity: int, _spare: int) -> Any:
    return call(decoder.functions[0], to, capacity, start, size)


@Kernel
def blosc(decoder: Decoder, start: int, size: int, to: int, capacity: int, spare: int) -> Any:
    if as_c_int(call(decoder.functions[1], start, size, spare)):
        return -1
    return as_c_int(call(decoder.functions[0], start, to, capacity, 1))


@Kernel
def lz4(decoder: Decoder, start: int, size: int, to: int, capacity: int, _spare: int) -> Any:
    return _blocks(decoder.functions[0], _BY_LZ4, start, size, to, capacity, 0)


@Kernel
def lz4_block(decoder: Decoder, start: int, size: int, to: int, capacity: int, _spare: int) -> Any:
    """One block, after its decoded size."""
    if not 4 < size <= _LZ4_MOST or not 0 <= Numbers(start, np.int32)[0] <= capacity:
        return -1
    total = Numbers(start, np.int32)[0]
    done = as_c_int(call(decoder.functions[0], start + 4, to, size - 4, total))
    return done if done == total else -1


@Kernel
def crc32c(decoder: Decoder, start: int, size: int, _to: int, _capacity: int, _spare: int) -> Any:
    if size < 4:
        return -1
    found = call(decoder.functions[0], start, size - 4) & 0xFFFFFFFF
    return size - 4 if found == Numbers(start + size - 4, np.uint32)[0] else -1


@Kernel
def bitshuffle(decoder: Decoder, start: int, size: int, to: int, capacity: int, spare: int) -> Any:
    itemsize, block, packing = decoder.settings[0], decoder.settings[1], decoder.settings[2]
    if packing != _UNPACKED:
        unpack = decoder.functions[1 if packing == _BY_LZ4 else 2]
        size = _blocks(unpack, packing, start, size, spare, capacity, 8 * itemsize)
        if size < 0:
            return -1
        block, start = _big_endian(start + 8, 4) // itemsize, spare
    if size > capacity or size % itemsize:
        return -1
    count = size // itemsize
    # Bitshuffle allocates a block, so cap the file's block size at the data's. The result is equal.
    done = call(decoder.functions[0], start, to, count, itemsize, min(block, count + 8 & -8))
    return size if done >= 0 else -1


def _big_endian(start: Any, size: int) -> Any:
    return sum(Numbers(start, np.uint8)[i] << 8 * (size - 1 - i) for i in range(size))


@helper
def _blocks(
    function: int, packing: int, start: int, size: int, to: int, capacity: int, group: int
) -> Any:
    """Unpack the blocks of HDF5's LZ4 filter (`group` 0) or bitshuffle (`group`: 8 values' bytes).

    After the total size and the block size, each block comes with its compressed size. The LZ4
    filter stores incompressible blocks raw; bitshuffle stores the last values, fewer than 8, raw.
    """
    if size < 12:
        return -1
    total, block, at, done = _big_endian(start, 8), _big_endian(start + 8, 4), 12, 0
    if not 0 <= total <= capacity or block <= 0 or (group and block % group):
        return -1
    tail = total % group if group else 0
    while done < total - tail:
        if at + 4 > size:
            return -1
        packed, at = _big_endian(start + at, 4), at + 4
        length = min(block, total - tail - done)
        if packed > min(size - at, _LZ4_MOST):
            return -1
        if packed == length and not group:
            memcpy(to + done, start + at, length)
        elif packing == _BY_ZSTD:
            if call(function, to + done, length, start + at, packed) != length:
                return -1
        elif as_c_int(call(function, start + at, to + done, packed, length)) != length:
            return -1
        at, done = at + packed, done + length
    if at + tail > size:
        return -1
    memcpy(to + done, start + at, tail)
    return total
