"""Random numbers as pure functions of a key and a position.

The arithmetic is all here, so no library's upgrade can change the numbers that a seed gives.
Do not change it: a seed must give the same batches in every release.
"""

import hashlib
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._native.jit import helper, kernel

_u = np.uint64
_ROUNDS = 8


def key(*parts: int | str) -> np.uint64:
    """A key for one purpose, such as `key("order", seed, epoch)`."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return _u(int.from_bytes(digest, "little"))


@helper
def _hash(secret: Any, counter: Any) -> Any:
    """The `counter`-th output of the SplitMix64 generator seeded with `secret`."""
    z = secret + (_u(counter) + _u(1)) * _u(0x9E3779B97F4A7C15)
    z = (z ^ (z >> _u(30))) * _u(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> _u(27))) * _u(0x94D049BB133111EB)
    return z ^ (z >> _u(31))


@kernel
def hashed(secrets: Array, counters: Array) -> Array:
    """64 random bits for each pair of a key and a counter."""
    result = np.empty(len(counters), np.uint64)
    for i in range(len(counters)):
        result[i] = _hash(secrets[i], counters[i])
    return result


@kernel
def below(secret: np.uint64, positions: Array, bound: int) -> Array:
    """A uniform integer in [0, bound) for each position."""
    result = np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        result[i] = _hash(secret, positions[i]) % _u(bound)
    return result


@kernel
def shuffled(secret: np.uint64, positions: Array, count: int) -> Array:
    """The items at `positions` of an endless sequence of fresh permutations of range(count).

    Each permutation is a Feistel network over a power of four, reapplied until the result is
    below `count`. So no order is ever stored, and any position costs the same.
    """
    half = 4
    while 1 << 2 * half < count:
        half += 1
    mask = _u((1 << half) - 1)
    result = np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        lap = _hash(secret, positions[i] // count)
        item = _u(positions[i] % count)
        while True:
            left, right = item >> _u(half), item & mask
            for turn in range(_ROUNDS):
                left, right = right, left ^ (_hash(_hash(lap, turn), right) & mask)
            item = left << _u(half) | right
            if item < _u(count):
                break
        result[i] = item
    return result


def chosen(purpose: str, size: int, count: int) -> Array:
    """`size` distinct items of range(count), in order, the same for every seed."""
    return np.sort(shuffled(key(purpose), np.arange(size), count))
