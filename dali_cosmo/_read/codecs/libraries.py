"""The codecs that call a library's C functions.

`chain.py` describes their parameters and results. Each finds its functions in `decoder.functions`,
in the order in which `registry.py` names them. The addresses `source`, `target` and `spare` hold
the encoded bytes, the decoded bytes, and anything temporary.
"""

from typing import Any

import numpy as np

from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, as_c_int, call, memcpy, on_stack
from dali_cosmo._jit.translate import helper
from dali_cosmo._read.codecs.chain import FAILED, SPARE_ROOM, Decoder

# The values of bitshuffle's setting for compression.
_UNCOMPRESSED = 0
_LZ4 = 2
_ZSTD = 3
_BITSHUFFLE_UNIT = 8  # it transposes the bits of this many values at a time

_MAX_LZ4_BYTES = 2**31 - 1  # its sizes are C ints
_SIZE_BYTES = 4  # of a size that precedes a block
_CHECKSUM_BYTES = 4

# The header of HDF5's LZ4 and bitshuffle filters: the decoded size of the chunk, then of a block.
_TOTAL_SIZE_BYTES = 8
_HEADER_BYTES = _TOTAL_SIZE_BYTES + _SIZE_BYTES

# Offsets in the header that precedes a member of a zip file, which two texts follow.
_ZIP_FLAGS = 6
_ZIP_CHECKSUM = 14
_ZIP_TEXT_LENGTHS = 26
_ZIP_HEADER_BYTES = 30
_ZIP_HAS_CHECKSUM_LAST = 0x8  # among the flags


@Kernel
def deflate(
    decoder: Decoder, source: int, size: int, target: int, capacity: int, spare: int
) -> Any:
    """Decompress a zlib or gzip stream with libdeflate."""
    return _inflate(decoder, source, size, target, capacity)


@Kernel
def zip_member(
    decoder: Decoder, source: int, size: int, target: int, capacity: int, spare: int
) -> Any:
    """Decompress a zip file's member, from its header on, and verify it.

    The settings are the bytes to drop at its start, and the bytes after those.
    """
    dropped_bytes = decoder.settings[0]
    kept_bytes = decoder.settings[1]
    fits_spare = 0 <= dropped_bytes <= SPARE_ROOM and 0 <= kept_bytes <= capacity
    if size < _ZIP_HEADER_BYTES or not fits_spare:
        return FAILED
    text_lengths = Numbers(source + _ZIP_TEXT_LENGTHS, np.uint16)
    start = _ZIP_HEADER_BYTES + text_lengths[0] + text_lengths[1]
    if start > size:
        return FAILED
    member_bytes = dropped_bytes + kept_bytes
    if _inflate(decoder, source + start, size - start, spare, member_bytes) != member_bytes:
        return FAILED

    checksum_address = source + _ZIP_CHECKSUM
    if Numbers(source + _ZIP_FLAGS, np.uint16)[0] & _ZIP_HAS_CHECKSUM_LAST:
        checksum_address = source + size - _CHECKSUM_BYTES
    compute_checksum = decoder.functions[3]
    checksum = call(compute_checksum, 0, spare, member_bytes) & 0xFFFFFFFF  # it returns a uint32
    if checksum != Numbers(checksum_address, np.uint32)[0]:
        return FAILED
    memcpy(target, spare + dropped_bytes, kept_bytes)
    return kept_bytes


@helper
def _inflate(decoder: Decoder, source: int, size: int, target: int, capacity: int) -> Any:
    """Call one of libdeflate's functions. Returns the decoded size, or `FAILED`."""
    decompress = decoder.functions[0]
    allocate_decompressor = decoder.functions[1]
    free_decompressor = decoder.functions[2]

    decompressor = call(allocate_decompressor)
    if not decompressor:
        return FAILED
    decoded_size = Numbers(on_stack(8))  # an output parameter
    error = as_c_int(call(decompress, decompressor, source, size, target, capacity, decoded_size))
    call(free_decompressor, decompressor)
    if error:
        return FAILED
    return decoded_size[0]


@Kernel
def zstd(decoder: Decoder, source: int, size: int, target: int, capacity: int, _spare: int) -> Any:
    """Decompress Zstandard, whose error codes are negative as an int64."""
    decompress = decoder.functions[0]
    return call(decompress, target, capacity, source, size)


@Kernel
def blosc(decoder: Decoder, source: int, size: int, target: int, capacity: int, spare: int) -> Any:
    """Decompress a whole Blosc chunk, after checking the header, whose sizes Blosc trusts."""
    decompress = decoder.functions[0]
    validate = decoder.functions[1]
    if as_c_int(call(validate, source, size, spare)) != 0:  # it puts the decoded size in `spare`
        return FAILED
    num_threads = 1
    return as_c_int(call(decompress, source, target, capacity, num_threads))


@Kernel
def lz4(decoder: Decoder, source: int, size: int, target: int, capacity: int, _spare: int) -> Any:
    """Decompress the blocks of HDF5's LZ4 filter."""
    decompress = decoder.functions[0]
    return _decompress_blocks(decompress, _LZ4, source, size, target, capacity, unit_bytes=0)


@Kernel
def lz4_block(
    decoder: Decoder, source: int, size: int, target: int, capacity: int, _spare: int
) -> Any:
    """Decompress numcodecs' LZ4: one block, after its decoded size."""
    decompress = decoder.functions[0]
    if not _SIZE_BYTES < size <= _MAX_LZ4_BYTES:
        return FAILED
    decoded_size = Numbers(source, np.int32)[0]
    if not 0 <= decoded_size <= capacity:
        return FAILED
    block = source + _SIZE_BYTES
    if as_c_int(call(decompress, block, target, size - _SIZE_BYTES, decoded_size)) != decoded_size:
        return FAILED
    return decoded_size


@Kernel
def crc32c(
    decoder: Decoder, source: int, size: int, _target: int, _capacity: int, _spare: int
) -> Any:
    """Verify Zarr's CRC-32C checksum, which follows the data."""
    compute_checksum = decoder.functions[0]
    if size < _CHECKSUM_BYTES:
        return FAILED
    data_size = size - _CHECKSUM_BYTES
    checksum = call(compute_checksum, source, data_size) & 0xFFFFFFFF  # it returns a uint32
    if checksum != Numbers(source + data_size, np.uint32)[0]:
        return FAILED
    return data_size


@Kernel
def bitshuffle(
    decoder: Decoder, source: int, size: int, target: int, capacity: int, spare: int
) -> Any:
    """Undo the bitshuffle filter: decompress its blocks if need be, then transpose the bits."""
    unshuffle = decoder.functions[0]
    itemsize = decoder.settings[0]
    block_length = decoder.settings[1]  # in values; 0 means the library's default
    compression = decoder.settings[2]
    if itemsize < 1:
        return FAILED

    if compression != _UNCOMPRESSED:
        decompress = decoder.functions[1] if compression == _LZ4 else decoder.functions[2]
        unit_bytes = _BITSHUFFLE_UNIT * itemsize
        size = _decompress_blocks(
            decompress, compression, source, size, spare, capacity, unit_bytes
        )
        if size < 0:
            return FAILED
        block_length = _read_block_size(source) // itemsize
        source = spare

    if size > capacity or size % itemsize:
        return FAILED
    num_values = size // itemsize
    # Bitshuffle allocates a block, of any size that a damaged file claims. So cap that at the
    # data's size, which decodes to the same values.
    sufficient_length = (num_values // _BITSHUFFLE_UNIT + 1) * _BITSHUFFLE_UNIT
    block_length = min(block_length, sufficient_length)
    if call(unshuffle, source, target, num_values, itemsize, block_length) < 0:
        return FAILED
    return size


@helper
def _decompress_blocks(
    decompress: int,
    compression: int,
    source: int,
    size: int,
    target: int,
    capacity: int,
    unit_bytes: int,
) -> Any:
    """Decompress the blocks of HDF5's LZ4 or bitshuffle filter. Returns their size, or `FAILED`.

    After the header, each block follows its compressed size. The two filters differ in what they
    store raw:

    - LZ4, for which `unit_bytes` is 0: a block that did not get smaller.
    - Bitshuffle: the last values, if they are too few for a unit of `unit_bytes`.
    """
    if size < _HEADER_BYTES:
        return FAILED
    total_size = _read_big_endian(source, _TOTAL_SIZE_BYTES)
    block_size = _read_block_size(source)
    if not 0 <= total_size <= capacity or block_size <= 0:
        return FAILED
    is_bitshuffle = unit_bytes != 0
    raw_tail_size = 0
    if is_bitshuffle:
        if block_size % unit_bytes:
            return FAILED
        raw_tail_size = total_size % unit_bytes
    size_of_blocks = total_size - raw_tail_size

    num_read = _HEADER_BYTES
    num_written = 0
    while num_written < size_of_blocks:
        if num_read + _SIZE_BYTES > size:
            return FAILED
        stored_size = _read_big_endian(source + num_read, _SIZE_BYTES)
        num_read += _SIZE_BYTES
        if stored_size > min(size - num_read, _MAX_LZ4_BYTES):
            return FAILED
        stored = source + num_read
        decoded = target + num_written
        decoded_size = min(block_size, size_of_blocks - num_written)
        if stored_size == decoded_size and not is_bitshuffle:
            memcpy(decoded, stored, decoded_size)
        elif compression == _ZSTD:
            if call(decompress, decoded, decoded_size, stored, stored_size) != decoded_size:
                return FAILED
        elif as_c_int(call(decompress, stored, decoded, stored_size, decoded_size)) != decoded_size:
            return FAILED
        num_read += stored_size
        num_written += decoded_size

    if num_read + raw_tail_size > size:
        return FAILED
    memcpy(target + num_written, source + num_read, raw_tail_size)
    return total_size


def _read_block_size(header: Any) -> Any:
    return _read_big_endian(header + _TOTAL_SIZE_BYTES, _SIZE_BYTES)


def _read_big_endian(address: Any, num_bytes: int) -> Any:
    stored_bytes = Numbers(address, np.uint8)
    number = stored_bytes[0]
    for index in range(1, num_bytes):
        number = (number << 8) | stored_bytes[index]
    return number
