"""The codecs that need no library: Fletcher-32, shuffle and LZF."""

from typing import Any

import numpy as np

from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, load, memcpy, store
from dali_cosmo._jit.translate import helper
from dali_cosmo._jit.values import where
from dali_cosmo._read.codecs.chain import Decoder

_LANES = 16


def _fold(total: Any) -> Any:
    return where(total != 0, (total - 1) % 65535 + 1, 0)


@Kernel
def fletcher32(_: Decoder, start: int, stored_size: int, _to: int, _room: int, _spare: int) -> int:
    """HDF5's variant: big-endian words, and sums folded so that only all zeros give 0."""
    data, size = Numbers(start, np.uint8), stored_size - 4
    if size < 0:
        return -1
    low = high = 0
    for first in range(0, size // 2, 4096):
        count = min(4096, size // 2 - first)
        total = weighted = 0
        for i in range(count):
            word = data[2 * (first + i)] << 8 | data[2 * (first + i) + 1]
            total += word
            weighted += word * (count - i)
        low, high = _fold(low + total), _fold(high + low * count + weighted)
    if size % 2:
        low = _fold(low + (data[size - 1] << 8))
        high = _fold(high + low)
    stored, actual = Numbers(start + size, np.uint32)[0], high << 16 | low
    swapped = (actual & 0x00FF00FF) << 8 | (actual >> 8) & 0x00FF00FF  # as before HDF5 1.6.3
    return size if (stored == actual) | (stored == swapped) else -1


def _interleaved(start: Any, stride: Any, planes: int) -> Any:
    """`_LANES` values, with one byte from each plane."""
    if planes == 1:
        return load(start, np.uint8, _LANES)
    half = planes // 2
    low, high = (_interleaved(start + at * stride, stride, half) for at in (0, half))
    return low.shuffled([i // 2 + i % 2 * _LANES for i in range(2 * _LANES)], high).view(
        f"u{planes}"
    )


@Kernel
def shuffle(decoder: Decoder, start: int, size: int, to: int, capacity: int, _spare: int) -> int:
    itemsize = decoder.settings[0]
    if size > capacity or itemsize < 1:
        return -1
    count, done = size // itemsize, 0
    for usual in (2, 4, 8):
        while itemsize == usual and done + _LANES <= count:
            store(to + done * usual, _interleaved(start + done, count, usual))
            done += _LANES
    target, given = Numbers(to, np.uint8), Numbers(start, np.uint8)
    for byte in range(itemsize):
        for i in range(done, count):
            target[i * itemsize + byte] = given[byte * count + i]
    memcpy(to + count * itemsize, start + count * itemsize, size - count * itemsize)
    return size


@helper
def _repeat_earlier(to: int, back: int, length: int, room: int) -> None:
    if back >= 8 and length + 8 <= room:
        for i in range(0, length, 8):
            memcpy(to + i, to + i - back, 8)
    else:
        target = Numbers(to, np.uint8)
        for i in range(length):
            target[i] = target[i - back]


@Kernel
def lzf(_: Decoder, start: int, size: int, to: int, capacity: int, _spare: int) -> int:
    """A control byte starts either up to 32 literal bytes or a copy of earlier output."""
    given = Numbers(start, np.uint8)
    at = done = 0
    while at < size:
        control, at = given[at], at + 1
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
                length, at = length + given[at], at + 1
            back, at = ((control & 31) << 8 | given[at]) + 1, at + 1
            if back > done or done + length > capacity:
                return -1
            _repeat_earlier(to + done, back, length, capacity - done)
        done += length
    return done
