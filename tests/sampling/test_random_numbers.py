"""The random numbers that a key gives never change, since every seed's batches rest on them."""

import numpy as np
import pytest

from dali_cosmo._sampling import randomness


def splitmix64(seed, counter):
    bits = (seed + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB % 2**64
    return bits ^ (bits >> 31)


def shuffle_one(key, position, count):
    """Walk a Feistel network of 8 rounds, in Python's own integers."""
    half_size = 16
    while half_size**2 < count:
        half_size *= 2
    lap, item = divmod(position, count)
    round_keys = [splitmix64(splitmix64(key, lap), number) for number in range(8)]
    while True:
        high, low = divmod(item, half_size)
        for round_key in round_keys:
            new_low = high ^ (splitmix64(round_key, low) % half_size)
            high = low
            low = new_low
        item = high * half_size + low
        if item < count:
            return item


@pytest.mark.parametrize("bound", [2**62, np.full(3, 2**62)], ids=["one bound", "a bound each"])
def test_the_generator_is_splitmix64(bound):
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # for the seed 0
    numbers = randomness.integers_below(np.uint64(0), np.arange(3), bound)
    assert numbers.tolist() == [number % 2**62 for number in published]


@pytest.mark.parametrize("count", [1, 7, 256, 257, 10**12])
def test_the_shuffle_is_the_same_feistel_network_in_every_release(count):
    key = randomness.make_key("order", 3, 0)
    positions = [0, 1, count - 1, count, 5 * count + 2]
    expected = [shuffle_one(key, position, count) for position in positions]
    assert randomness.shuffled_items(key, np.array(positions), count).tolist() == expected
