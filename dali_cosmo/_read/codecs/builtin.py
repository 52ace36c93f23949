"""The codecs that need no library: Fletcher-32, shuffle and LZF.

`chain.py` describes their parameters and results.
"""

from typing import Any

import numpy as np

from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, load, memcpy, store
from dali_cosmo._jit.translate import helper
from dali_cosmo._jit.values import where
from dali_cosmo._read.codecs.chain import FAILED, Decoder

_CHECKSUM_BYTES = 4
_FLETCHER_MODULUS = 65_535
_WORDS_BETWEEN_FOLDS = 4096

_VECTORISED_ITEMSIZES = (2, 4, 8)
_LANES = 16

_LZF_MAX_LITERALS = 32
_LZF_LONG_MATCH = 9  # the length of a match from which a further byte is added to it
_WORD_BYTES = 8


@Kernel
def fletcher32(
    _decoder: Decoder, source: int, size: int, _target: int, _capacity: int, _spare: int
) -> int:
    """Verify HDF5's Fletcher-32 checksum, which follows the data.

    Its low half is the sum of the data's big-endian 16-bit words, and its high half is the sum of
    that sum after each word.
    """
    data_size = size - _CHECKSUM_BYTES
    if data_size < 0:
        return FAILED
    data = Numbers(source, np.uint8)
    num_words = data_size // 2
    low = 0
    high = 0
    for first_word in range(0, num_words, _WORDS_BETWEEN_FOLDS):
        # A word adds to `high` once for each word from it on. In that form, the loop vectorises.
        count = min(_WORDS_BETWEEN_FOLDS, num_words - first_word)
        plain_sum = 0
        weighted_sum = 0
        for index in range(count):
            offset = 2 * (first_word + index)
            word = (data[offset] << 8) | data[offset + 1]
            plain_sum += word
            weighted_sum += word * (count - index)
        high = _fold(high + low * count + weighted_sum)
        low = _fold(low + plain_sum)
    if data_size % 2:
        low = _fold(low + (data[data_size - 1] << 8))
        high = _fold(high + low)

    checksum = (high << 16) | low
    # Before version 1.6.3, HDF5 swapped the bytes of each half.
    old_checksum = ((checksum & 0x00FF00FF) << 8) | ((checksum >> 8) & 0x00FF00FF)
    stored = Numbers(source + data_size, np.uint32)[0]
    if (stored == checksum) | (stored == old_checksum):
        return data_size
    return FAILED


def _fold(total: Any) -> Any:
    """Reduce a sum to 16 bits as HDF5 does: only 0 gives 0, and other multiples the modulus."""
    return where(total != 0, (total - 1) % _FLETCHER_MODULUS + 1, 0)


@Kernel
def shuffle(
    decoder: Decoder, source: int, size: int, target: int, capacity: int, _spare: int
) -> int:
    """Undo HDF5's shuffle, which stores every value's first byte, then every second, and so on."""
    itemsize = decoder.settings[0]
    if size > capacity or itemsize < 1:
        return FAILED
    num_values = size // itemsize

    num_done = 0
    for constant_size in _VECTORISED_ITEMSIZES:
        while itemsize == constant_size and num_done + _LANES <= num_values:
            values = _interleave(source + num_done, num_values, constant_size)
            store(target + num_done * constant_size, values)
            num_done += _LANES

    source_bytes = Numbers(source, np.uint8)
    target_bytes = Numbers(target, np.uint8)
    for byte in range(itemsize):
        for index in range(num_done, num_values):
            target_bytes[index * itemsize + byte] = source_bytes[byte * num_values + index]

    # Bytes after the last whole value were not shuffled.
    shuffled_size = num_values * itemsize
    memcpy(target + shuffled_size, source + shuffled_size, size - shuffled_size)
    return size


def _interleave(address: Any, stride: Any, itemsize: int) -> Any:
    """Load a vector of `_LANES` values, whose `itemsize` bytes lie `stride` apart."""
    if itemsize == 1:
        return load(address, np.uint8, _LANES)
    half = itemsize // 2
    low_halves = _interleave(address, stride, half)
    high_halves = _interleave(address + half * stride, stride, half)
    alternating_lanes = []
    for lane in range(_LANES):
        alternating_lanes += [lane, _LANES + lane]
    return low_halves.shuffle(alternating_lanes, high_halves).view(f"u{itemsize}")


@Kernel
def lzf(_decoder: Decoder, source: int, size: int, target: int, capacity: int, _spare: int) -> int:
    """Decompress LZF, a sequence of literal bytes and of matches that repeat earlier output.

    The bits of each begin as one of:

        000LLLLL                      L + 1 literal bytes follow
        LLLDDDDD DDDDDDDD             a match of L + 2 bytes, from D + 1 bytes back
        111DDDDD LLLLLLLL DDDDDDDD    a match of L + 9 bytes, from D + 1 bytes back
    """
    encoded = Numbers(source, np.uint8)
    num_read = 0
    num_written = 0
    while num_read < size:
        control = encoded[num_read]
        num_read += 1
        if control < _LZF_MAX_LITERALS:
            length = control + 1
            if num_read + _LZF_MAX_LITERALS <= size and num_written + _LZF_MAX_LITERALS <= capacity:
                # A copy of constant size is faster, and what follows overwrites the excess.
                memcpy(target + num_written, source + num_read, _LZF_MAX_LITERALS)
            elif num_read + length <= size and num_written + length <= capacity:
                memcpy(target + num_written, source + num_read, length)
            else:
                return FAILED
            num_read += length
        else:
            length = (control >> 5) + 2
            if length == _LZF_LONG_MATCH:
                if num_read >= size:
                    return FAILED
                length += encoded[num_read]
                num_read += 1
            if num_read >= size:
                return FAILED
            distance = (((control & 0b11111) << 8) | encoded[num_read]) + 1
            num_read += 1
            if distance > num_written or num_written + length > capacity:
                return FAILED
            _copy_match(target + num_written, distance, length, capacity - num_written)
        num_written += length
    return num_written


@helper
def _copy_match(target: int, distance: int, length: int, room: int) -> None:
    """Repeat the output from `distance` bytes back. A match may reach into its own output."""
    source = target - distance
    if distance >= _WORD_BYTES and length + _WORD_BYTES <= room:
        for offset in range(0, length, _WORD_BYTES):
            memcpy(target + offset, source + offset, _WORD_BYTES)
    else:
        for offset in range(length):
            store(target + offset, load(source + offset, np.uint8))
