"""Shares an epoch's visits among samples by their weights, each to within one of its share.

The visits are halved down a tree of the samples. Each half gets the whole part of its share, and
chance decides who gets a visit that is left over. With shares of 1.5, 0.5, 0.25 and 1.75:

                4
          2           2
       1     1     0     2      in one epoch
       2     0     1     1      in another

So an epoch needs no preparation, and a visit finds its sample in as many steps as the tree is deep.
One random offset for the whole epoch would be simpler, but could pick every sample's first frame.
"""

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers
from dali_cosmo._sampling.streams import one_below


class Visits:
    def __init__(self, weights: Array, size: int) -> None:
        self._bits = min(32, 62 - size.bit_length())  # of a share's fraction
        sums = np.zeros(len(weights) + 1)
        # Scaling by a power of two keeps whole numbers exact, and the sum from overflowing.
        np.ldexp(weights, -np.frexp(weights.max())[1], out=sums[1:], dtype=np.float64)
        np.cumsum(sums, out=sums)
        first_at_end = sums.searchsorted(sums[-1])
        sums *= (size << self._bits) / sums[-1]
        self._ends = np.rint(sums, out=sums).astype(np.int64).clip(max=size << self._bits)
        self._ends[first_at_end:] = size << self._bits

    def samples(self, secret: int, visits: Array) -> Array:
        """The sample of each of these visits. An epoch's are numbered in the samples' order."""
        numbers, ends = np.array(visits, np.int64), self._ends
        _find.briefly(
            secret, address_of(numbers), len(numbers), address_of(ends), len(ends) - 1, self._bits
        )
        return numbers


@Kernel
def _find(secret: int, numbers: Numbers, length: int, ends: Numbers, count: int, bits: int) -> None:
    one = 1 << bits
    for i in range(length):
        visit, start, stop, visits = numbers[i], 0, count, ends[count] >> bits
        while stop - start > 1:
            middle = (start + stop) >> 1
            left, right = ends[middle] - ends[start], ends[stop] - ends[middle]
            own, theirs = left & (one - 1), right & (one - 1)
            spare = visits - (left >> bits) - (right >> bits)
            to_left = (left >> bits) + (spare >> 1)
            if spare == 1:
                if own + theirs >= one:  # at other times there are two to spare, one for each
                    own, theirs = one - theirs, one - own
                if one_below(secret, middle, own + theirs) < own:
                    to_left += 1
            if visit < to_left:
                stop, visits = middle, to_left
            else:
                start, visit, visits = middle, visit - to_left, visits - to_left
        numbers[i] = start
