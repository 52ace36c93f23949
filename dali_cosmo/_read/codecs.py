"""Undoes the filters of one chunk, trusting no length that the file gives.

Each decoder gives the number of bytes that it wrote, or -1. Its `functions` are the addresses of
the C functions that `filters.DECODERS` lists for its filter.
"""

import functools
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats import filters
from dali_cosmo._formats.filters import Filter, c_functions
from dali_cosmo._native.jit import compile_for_call, helper
from dali_cosmo._native.memory import call, memcpy, pointer, record_at

# What `_decode` returns. A corrupt stream gives `BAD_STREAM` minus the index of its filter.
DECODED, BAD_CHECKSUM, BAD_SIZE, BAD_STREAM = 1, -10, -11, -20
_WHOLE = np.int64
_SETTINGS = [(name, _WHOLE) for name in ("itemsize", "block", "packing")]
_CODEC = np.zeros(0, [("id", _WHOLE), *_SETTINGS, ("functions", _WHOLE, 3)])
_CODEC_BYTES = _CODEC.itemsize
_LZ4_MOST = 2**31 - 1


def codec_table(applied: tuple[Filter, ...]) -> Array:
    table = np.zeros(len(applied), _CODEC.dtype)
    for codec, each in zip(table, applied, strict=True):
        functions = c_functions(each.id) or ()
        codec["id"], codec["functions"][: len(functions)] = each.id, functions
        own = each.settings[2:] if each.id == filters.BITSHUFFLE else each.settings
        codec["itemsize"], codec["block"], codec["packing"] = (*own, 0, 0, 0)[:3]
    return table


def capacity_for(chunk_bytes: int) -> int:
    """A chunk buffer's size, with room for a checksum and for data that grew when compressed."""
    return -(-(chunk_bytes * 9 // 8 + 512) // 64) * 64


@functools.cache
def decoder() -> int:
    """Compile `_decode`, and give its address."""
    return compile_for_call(_decode)


@helper
def _byte(data: Any, place: int) -> int:
    return int(np.int64(data[place]))


@helper
def _fletcher32(start: int, size: int) -> int:
    """HDF5's variant: big-endian words, and sums folded so that only all zeros give 0."""
    data = pointer(start, np.uint8)
    low = high = 0
    for first in range(0, size // 2, 4096):
        count = min(4096, size // 2 - first)
        total = weighted = 0
        for i in range(count):
            word = _byte(data, 2 * (first + i)) << 8 | _byte(data, 2 * (first + i) + 1)
            total += word
            weighted += word * (count - i)
        low, high = _fold(low + total), _fold(high + low * count + weighted)
    if size % 2:
        low = _fold(low + (_byte(data, size - 1) << 8))
        high = _fold(high + low)
    return high << 16 | low


@helper
def _fold(total: Any) -> Any:
    return (total - 1) % 65535 + 1 if total else 0


@helper
def _checksum_holds(start: int, size: int) -> bool:
    tail = pointer(start + size, np.uint8)
    stored = 0
    for i in range(4):
        stored |= _byte(tail, i) << 8 * i
    actual = _fletcher32(start, size)
    # HDF5 before 1.6.3 swapped the bytes of each half.
    return stored == actual or stored == (actual & 0x00FF00FF) << 8 | (actual >> 8) & 0x00FF00FF


@helper
def _interleave(to: int, start: int, count: int, itemsize: int) -> None:
    target, source = pointer(to, np.uint8), pointer(start, np.uint8)
    for i in range(count):
        for byte in range(itemsize):
            target[i * itemsize + byte] = source[byte * count + i]


@helper
def _unshuffle(to: int, start: int, size: int, itemsize: int) -> None:
    count = size // itemsize
    # With a constant item size, the loop vectorises.
    if itemsize == 2:
        _interleave(to, start, count, 2)
    elif itemsize == 4:
        _interleave(to, start, count, 4)
    elif itemsize == 8:
        _interleave(to, start, count, 8)
    else:
        _interleave(to, start, count, itemsize)
    memcpy(to + count * itemsize, start + count * itemsize, size - count * itemsize)


@helper
def _big_endian(start: int, size: int) -> int:
    value = 0
    for i in range(size):
        value = value << 8 | _byte(pointer(start, np.uint8), i)
    return value


@helper
def _gzip(functions: Array, start: int, size: int, to: int, capacity: int, word: int) -> int:
    inflater = call(functions[1], ())
    if not inflater:
        return -1
    failure = np.int32(call(functions[0], (inflater, start, size, to, capacity, word)))
    call(functions[2], (inflater,))
    return -1 if failure else int(pointer(word, np.int64)[0])


@helper
def _lzf(start: int, size: int, to: int, capacity: int) -> int:
    """A control byte starts either up to 32 literal bytes or a copy of earlier output."""
    source, target = pointer(start, np.uint8), pointer(to, np.uint8)
    at = done = 0
    while at < size:
        control, at = _byte(source, at), at + 1
        if control < 32:
            length = control + 1
            if at + 32 <= size and done + 32 <= capacity:  # a fixed-size copy is faster
                memcpy(to + done, start + at, 32)
            elif at + length <= size and done + length <= capacity:
                memcpy(to + done, start + at, length)
            else:
                return -1
            at += length
        else:
            length = (control >> 5) + 2
            if at + 1 + (length == 9) > size:
                return -1
            if length == 9:
                length, at = length + _byte(source, at), at + 1
            back, at = ((control & 31) << 8 | _byte(source, at)) + 1, at + 1
            if back > done or done + length > capacity:
                return -1
            if back >= 8 and done + length + 8 <= capacity:
                for i in range(done, done + length, 8):
                    memcpy(to + i, to + i - back, 8)
            else:
                for i in range(done, done + length):
                    target[i] = target[i - back]
        done += length
    return done


@helper
def _blocks(
    function: int, packing: int, start: int, size: int, to: int, capacity: int, group: int
) -> int:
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
        elif packing == filters.PACKED_BY_ZSTD:
            if call(function, (to + done, length, start + at, packed)) != length:
                return -1
        elif np.int32(call(function, (start + at, to + done, packed, length))) != length:
            return -1
        at, done = at + packed, done + length
    if at + tail > size:
        return -1
    memcpy(to + done, start + at, tail)
    return total


@helper
def _bitshuffle(
    codec: Any, start: int, size: int, to: int, capacity: int, itemsize: int, spare: int
) -> int:
    block = codec.block
    if codec.packing != filters.UNPACKED:
        unpack = codec.functions[1 if codec.packing == filters.PACKED_BY_LZ4 else 2]
        size = _blocks(unpack, codec.packing, start, size, spare, capacity, 8 * itemsize)
        if size < 0:
            return -1
        block, start = _big_endian(start + 8, 4) // itemsize, spare
    if size > capacity or size % itemsize:
        return -1
    count = size // itemsize
    # Bitshuffle allocates a block, so cap the file's block size at the data's. The result is equal.
    done = call(codec.functions[0], (start, to, count, itemsize, min(block, count + 8 & -8)))
    return size if done >= 0 else -1


@helper
def _blosc(functions: Array, start: int, size: int, to: int, capacity: int, word: int) -> int:
    if np.int32(call(functions[1], (start, size, word))):
        return -1
    return int(np.int32(call(functions[0], (start, to, capacity, 1))))


def _decode(
    codecs: int,
    count: int,
    skipped: int,
    start: int,
    size: int,
    result: int,
    expected: int,
    spares: int,
    capacity: int,
) -> int:
    """Decode `size` bytes into `result`, which has `capacity` bytes; `spares` has twice that."""
    rewrites = 0
    for place in range(count):
        is_checksum = record_at(codecs + place * _CODEC_BYTES, _CODEC).id == filters.FLETCHER32
        rewrites += not is_checksum and not skipped >> place & 1
    spare = spares + capacity
    for place in range(count - 1, -1, -1):
        codec = record_at(codecs + place * _CODEC_BYTES, _CODEC)
        if skipped >> place & 1:
            continue
        if codec.id == filters.FLETCHER32:
            size -= 4
            if size < 0 or not _checksum_holds(start, size):
                return BAD_CHECKSUM
            continue
        rewrites -= 1
        to = spares if rewrites % 2 else result
        if codec.id == filters.SHUFFLE:
            if size > capacity:
                return BAD_SIZE
            _unshuffle(to, start, size, codec.itemsize)
        elif codec.id == filters.GZIP:
            size = _gzip(codec.functions, start, size, to, capacity, spare)
        elif codec.id == filters.LZF:
            size = _lzf(start, size, to, capacity)
        elif codec.id == filters.ZSTD:
            size = call(codec.functions[0], (to, capacity, start, size))
        elif codec.id == filters.LZ4:
            size = _blocks(codec.functions[0], filters.PACKED_BY_LZ4, start, size, to, capacity, 0)
        elif codec.id == filters.BLOSC:
            size = _blosc(codec.functions, start, size, to, capacity, spare)
        else:
            size = _bitshuffle(codec, start, size, to, capacity, codec.itemsize, spare)
        if size < 0:
            return BAD_STREAM - place
        start = to
    if size != expected:
        return BAD_SIZE
    if start != result:
        memcpy(result, start, size)
    return DECODED
