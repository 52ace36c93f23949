"""Random numbers as pure functions of a key and a position.

The arithmetic is all here, so no library's upgrade can change the numbers that a seed gives.
Do not change it: a seed must give the same batches in every release.
"""

import functools
import hashlib
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, on_stack
from dali_cosmo._jit.values import as_value

_ROUNDS = range(8)


@functools.lru_cache(256)
def key(*parts: int | str) -> int:
    """A key for one purpose, such as `key("order", seed, epoch)`."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _hash(secret: Any, counter: Any) -> Any:
    """The `counter`-th output of the SplitMix64 generator seeded with `secret`."""
    z = secret + (counter + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def _unsigned(number: Any) -> Any:
    return as_value(number).view(np.uint64)


def hashed(secrets: Array, counters: Array) -> Array:
    """64 random bits for each pair of a key and a counter."""
    return np.asarray(_hash(secrets, counters.astype(np.uint64)))


def below(secret: int, positions: Array, bound: int | Array) -> Array:
    """A uniform integer in [0, bound) for each position, which may have a bound of its own."""
    if isinstance(bound, np.ndarray):
        bits = hashed(np.array([secret], np.uint64), positions)
        return np.asarray(bits % bound.astype(np.uint64), np.int64)
    return _in_place(_below, secret, positions, bound)


def one_below(secret: Any, position: Any, bound: Any) -> Any:
    """As `below`, in a kernel."""
    return (_hash(_unsigned(secret), _unsigned(position)) % _unsigned(bound)).view(np.int64)


def with_chance(secret: int, positions: Array, chance: float) -> Array:
    return below(secret, positions, 2**53) < chance * 2**53


def shuffled(secret: int, positions: Array, count: int) -> Array:
    """The items at `positions` of an endless sequence of fresh permutations of range(count).

    Each permutation is a Feistel network over a power of four, reapplied until the result is
    below `count`. So no order is ever stored, and any position costs the same.
    """
    return _in_place(_shuffled, secret, positions, count)


def _in_place(kernel: Kernel, secret: int, positions: Array, bound: int) -> Array:
    numbers = np.array(positions, np.int64)
    kernel.briefly(secret, address_of(numbers), len(numbers), int(bound))
    return numbers


@Kernel
def _below(secret: int, numbers: Numbers, length: int, bound: int) -> None:
    for i in range(length):
        numbers[i] = one_below(secret, numbers[i], bound)


@Kernel
def _shuffled(secret: int, numbers: Numbers, length: int, count: int) -> None:
    bits = 4
    while 1 << 2 * bits < count:
        bits += 1
    half, mask = _unsigned(bits), _unsigned((1 << bits) - 1)
    round_keys, latest_lap = Numbers(on_stack(8 * len(_ROUNDS))), -1
    for i in range(length):
        lap, place = divmod(numbers[i], count)
        if lap != latest_lap:
            latest_lap, lap_key = lap, _hash(_unsigned(secret), _unsigned(lap))
            for turn in _ROUNDS:
                round_keys[turn] = _hash(lap_key, _unsigned(turn)).view(np.int64)
        item = _unsigned(place)
        while True:
            left, right = item >> half, item & mask
            for turn in _ROUNDS:
                left, right = right, left ^ (_hash(_unsigned(round_keys[turn]), right) & mask)
            item = left << half | right
            if item < _unsigned(count):
                break
        numbers[i] = item.view(np.int64)


def chosen(purpose: str, size: int, count: int) -> Array:
    """`size` distinct items of range(count), in order, the same for every seed."""
    return np.sort(shuffled(key(purpose), np.arange(size), count))
