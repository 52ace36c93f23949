"""The key `fraction`, and which part of the samples' ranking it gives to a split.

All samples have one fixed ranking, and a split's part of it depends on no other split. A plain
number, or *share*, takes the ranking's start, or its end for "test". An *interval* takes that part:

    0         0.1       0.2                                     0.9        1
    | val: 0.1 | calib: [0.1, 0.2] |     train: what is left     | test: 0.1 |

Users' splits rest on this arithmetic, so it must be the same in every release.
"""

from decimal import Decimal
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from dali_cosmo._errors import short_repr
from dali_cosmo._spec.values import is_number

Fraction: TypeAlias = float | list[float]  # a share, or an interval
SPLIT_AT_THE_END = "test"  # the one split whose share is taken from the ranking's end


def interval_of(split: str, fraction: Fraction) -> list[float]:
    """The part of the ranking that a split takes, as [start, stop] between 0 and 1."""
    if isinstance(fraction, list):
        return fraction
    if split == SPLIT_AT_THE_END:
        return [_complement(fraction), 1.0]
    return [0.0, fraction]


def places_in_ranking(split: str, fraction: Fraction, count: int) -> range:
    """The places that a split takes in a ranking of `count` items."""
    if isinstance(fraction, list):
        start, stop = fraction
        return range(interval_edge(start, count), interval_edge(stop, count))
    size = size_of_share(fraction, count)
    if split == SPLIT_AT_THE_END:
        return range(count - size, count)
    return range(size)


def size_of_share(share: float, count: int) -> int:
    """How many of `count` items a share is: at least one, with halves rounded up."""
    return max(1, int(share * count + 0.5))


def interval_edge(share: float, count: int) -> int:
    """The place in a ranking of `count` items at which an interval starts or stops.

    It is counted from the nearer end, so that [0.9, 1] is exactly as large as [0, 0.1].
    """
    if share == 0:
        return 0
    if share == 1:
        return count
    if share <= 0.5:
        return size_of_share(share, count)
    from_the_end = count - size_of_share(_complement(share), count)
    middle = size_of_share(0.5, count)
    return max(from_the_end, middle)  # or rounding could put it before a smaller share's edge


def _complement(share: float) -> float:
    """1 - share, in the decimals that the user typed."""
    return float(1 - Decimal(repr(share)))


def _parse_fraction(value: Any) -> Fraction:
    if type(value) is float and 0 < value < 1:
        return value
    if isinstance(value, list) and len(value) == 2:
        start, stop = value
        if is_number(start) and is_number(stop) and 0 <= start < stop <= 1:
            return [float(start), float(stop)]
    raise ValueError(
        f"{short_repr(value)} is no share of the samples. Write a number between 0 and 1, as 0.1, "
        "or an interval, as [0.2, 0.4], without quotes."
    )


ShareOrInterval = Annotated[Any, BeforeValidator(_parse_fraction)]
