"""Random numbers and permutations, as pure functions of a key and a position.

A key names a stream of random numbers, and any position in it can be computed without the earlier
ones. The arithmetic is all here, so no library's upgrade can change the numbers that a seed gives.
Do not change it, nor the words that callers make keys from: a seed must give the same batches in
every release.
"""

import functools
import hashlib
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, on_stack
from dali_cosmo._jit.values import as_value

_KEY_BYTES = 8
_FLOAT64_STEPS = 2**53  # the evenly spaced numbers in [0, 1) that a float64 holds exactly
_FEISTEL_ROUNDS = range(8)  # a kernel unrolls its loops over this
_FEWEST_HALF_BITS = 4


@functools.lru_cache(256)
def make_key(*parts: int | str) -> int:
    """Make the 64-bit key of the stream for one purpose, such as `key("order", seed, epoch)`."""
    text = "/".join(map(str, parts))
    digest = hashlib.blake2b(text.encode(), digest_size=_KEY_BYTES).digest()
    return int.from_bytes(digest, "little")


def hash_counters(keys: Array, counters: Array) -> Array:
    """Give 64 random bits for each pair of a uint64 key and a counter."""
    return np.asarray(_splitmix64(keys, counters.astype(np.uint64)))


def integers_below(stream_key: int, positions: Array, bound: int | Array) -> Array:
    """Give a uniform integer in [0, bound) for each position, which may have a bound of its own."""
    if isinstance(bound, np.ndarray):
        bits = hash_counters(np.array([stream_key], np.uint64), positions)
        return np.asarray(bits % bound.astype(np.uint64), np.int64)
    return _run_on_copy(_below_in_place, stream_key, positions, bound)


def integer_below(stream_key: Any, position: Any, bound: Any) -> Any:
    """Inside a kernel, give the integer that `below` gives for one position."""
    bits = _splitmix64(_as_uint64(stream_key), _as_uint64(position))
    return (bits % _as_uint64(bound)).view(np.int64)


def with_chance(stream_key: int, positions: Array, chance: float) -> Array:
    """Give a boolean for each position, which is True with that probability."""
    return integers_below(stream_key, positions, _FLOAT64_STEPS) < chance * _FLOAT64_STEPS


def fractions(stream_key: int, positions: Array) -> Array:
    """Give a uniform float64 in [0, 1) for each position."""
    return integers_below(stream_key, positions, _FLOAT64_STEPS) / _FLOAT64_STEPS


def shuffled_items(stream_key: int, positions: Array, count: int) -> Array:
    """Give the items at `positions` of an endless sequence of fresh permutations of range(count).

    No order is ever stored, and any position costs the same.
    """
    return _run_on_copy(_shuffle_in_place, stream_key, positions, count)


def choose_subset(purpose: str, size: int, count: int) -> Array:
    """Choose `size` distinct items of range(count), in rising order. No seed changes them."""
    return np.sort(shuffled_items(make_key(purpose), np.arange(size), count))


def _splitmix64(seed: Any, counter: Any) -> Any:
    """Give output number `counter` of the SplitMix64 generator that starts from `seed`.

    Both are uint64: NumPy arrays, or values in a kernel. The constants are the generator's own.
    """
    bits = seed + (counter + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _as_uint64(number: Any) -> Any:
    """Inside a kernel, reinterpret an integer's bits as unsigned."""
    return as_value(number).view(np.uint64)


def _run_on_copy(kernel: Kernel, stream_key: int, positions: Array, bound: int) -> Array:
    """Run a kernel that overwrites positions with its results, and leave the caller's intact."""
    numbers = np.array(positions, np.int64)
    kernel.call_keeping_gil(stream_key, address_of(numbers), len(numbers), int(bound))
    return numbers


@Kernel
def _below_in_place(stream_key: int, numbers: Numbers, length: int, bound: int) -> None:
    """Replace each position in `numbers` by its random integer below `bound`."""
    for i in range(length):
        numbers[i] = integer_below(stream_key, numbers[i], bound)


@Kernel
def _shuffle_in_place(stream_key: int, numbers: Numbers, length: int, count: int) -> None:
    """Replace each position in `numbers` by the item of range(count) that stands there.

    Each *lap* of `count` positions has its own permutation. That is a Feistel network, which
    permutes the integers below a power of four. It is applied again until the result is below
    `count`, which is known as cycle walking.
    """
    if count == 1:  # which would take the longest walks
        for i in range(length):
            numbers[i] = 0
        return
    half_bits = _FEWEST_HALF_BITS
    while 1 << (2 * half_bits) < count:
        half_bits += 1
    half_shift = _as_uint64(half_bits)
    half_mask = _as_uint64((1 << half_bits) - 1)

    round_keys = Numbers(on_stack(_KEY_BYTES * len(_FEISTEL_ROUNDS)))
    lap_of_round_keys = -1
    for i in range(length):
        lap, position_in_lap = divmod(numbers[i], count)
        if lap != lap_of_round_keys:
            lap_of_round_keys = lap
            lap_key = _splitmix64(_as_uint64(stream_key), _as_uint64(lap))
            for round_number in _FEISTEL_ROUNDS:
                round_key = _splitmix64(lap_key, _as_uint64(round_number))
                round_keys[round_number] = round_key.view(np.int64)

        item = _as_uint64(position_in_lap)
        while True:
            high_half = item >> half_shift
            low_half = item & half_mask
            for round_number in _FEISTEL_ROUNDS:
                noise = _splitmix64(_as_uint64(round_keys[round_number]), low_half)
                new_low_half = high_half ^ (noise & half_mask)
                high_half = low_half
                low_half = new_low_half
            item = (high_half << half_shift) | low_half
            if item < _as_uint64(count):
                break
        numbers[i] = item.view(np.int64)
