"""Shares an epoch's visits among samples by their weights, each to within one of its exact share.

The visits are divided down a binary tree of the samples. Each half gets the whole part of its
share, and chance decides which gets a visit that is left over. With shares of 1.5, 0.5, 0.25 and
1.75:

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
from dali_cosmo._sampling.randomness import integer_below

# Shares are fixed-point numbers in an int64.
_TOTAL_BITS = 62
_MOST_FRACTION_BITS = 32


class Visits:
    """Maps each of an epoch's visits to a sample, in proportion to the samples' weights."""

    def __init__(self, weights: Array, num_visits: int) -> None:
        self._fraction_bits = min(_MOST_FRACTION_BITS, _TOTAL_BITS - num_visits.bit_length())
        self._edges = _lay_out_shares(weights, num_visits << self._fraction_bits)

    def samples(self, stream_key: int, visits: Array) -> Array:
        """Give the sample of each of these visits, in the epoch whose key is `stream_key`.

        An epoch's visits are numbered in the samples' order, so shuffling them is up to the caller.
        """
        numbers = np.array(visits, np.int64)
        num_samples = len(self._edges) - 1
        _find_samples_in_place.call_keeping_gil(
            stream_key,
            address_of(numbers),
            len(numbers),
            address_of(self._edges),
            num_samples,
            self._fraction_bits,
        )
        return numbers


def _lay_out_shares(weights: Array, total: int) -> Array:
    """Divide 0 to `total` by the weights: sample i gets from `edges[i]` to `edges[i + 1]`."""
    # This works in place, since there may be very many samples.
    sums = np.zeros(len(weights) + 1)
    # Scaling by a power of two keeps whole numbers exact, and the sum from overflowing.
    _, largest_exponent = np.frexp(weights.max())
    np.ldexp(weights, -largest_exponent, out=sums[1:], dtype=np.float64)
    np.cumsum(sums, out=sums)
    first_at_total = sums.searchsorted(sums[-1])
    sums *= total / sums[-1]
    np.rint(sums, out=sums)
    edges = sums.astype(np.int64).clip(max=total)
    # Despite rounding, the shares must add up, and final samples of weight 0 must get none.
    edges[first_at_total:] = total
    return edges


@Kernel
def _find_samples_in_place(
    stream_key: int,
    numbers: Numbers,
    length: int,
    edges: Numbers,
    num_samples: int,
    fraction_bits: int,
) -> None:
    """Replace each visit in `numbers` by its sample, by going down the tree."""
    whole_visit = 1 << fraction_bits
    for i in range(length):
        # The samples from `start` to `stop` get `num_visits`, among which ours is number `visit`.
        start = 0
        stop = num_samples
        num_visits = edges[num_samples] >> fraction_bits
        visit = numbers[i]
        while stop - start > 1:
            middle = (start + stop) >> 1
            lower_share = edges[middle] - edges[start]
            upper_share = edges[stop] - edges[middle]
            lower_visits = lower_share >> fraction_bits
            spare_visits = num_visits - lower_visits - (upper_share >> fraction_bits)
            lower_visits += spare_visits >> 1  # of two spare visits, each half gets one
            if spare_visits == 1:
                lower_fraction = lower_share & (whole_visit - 1)
                upper_fraction = upper_share & (whole_visit - 1)
                lower_odds = lower_fraction
                upper_odds = upper_fraction
                if lower_fraction + upper_fraction >= whole_visit:
                    # Other epochs have two to spare, so the draw is for the half that goes without.
                    lower_odds = whole_visit - upper_fraction
                    upper_odds = whole_visit - lower_fraction
                if integer_below(stream_key, middle, lower_odds + upper_odds) < lower_odds:
                    lower_visits += 1
            if visit < lower_visits:
                stop = middle
                num_visits = lower_visits
            else:
                start = middle
                num_visits -= lower_visits
                visit -= lower_visits
        numbers[i] = start
