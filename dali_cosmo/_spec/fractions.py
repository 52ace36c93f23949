"""Which part of the ranking a split's `fraction` takes.

All samples have one fixed ranking, and a split's part of it depends on no other split:

    0         0.1       0.2                                     0.9        1
    | val: 0.1 | calib: [0.1, 0.2] |     train: what is left     | test: 0.1 |

Users' splits rest on this arithmetic, so it must be the same in every release.
"""

from decimal import Decimal
from typing import TypeAlias

Fraction: TypeAlias = float | list[float]  # a share, or an interval
AT_THE_END = "test"


def interval_of(split: str, fraction: Fraction) -> list[float]:
    if isinstance(fraction, list):
        return fraction
    if split == AT_THE_END:
        return [complement(fraction), 1.0]
    return [0.0, fraction]


def ranks_of(split: str, fraction: Fraction, count: int) -> range:
    """The places that it takes in a ranking of `count`."""
    if isinstance(fraction, list):
        return range(edge_at(fraction[0], count), edge_at(fraction[1], count))
    size = size_of(fraction, count)
    return range(count - size, count) if split == AT_THE_END else range(size)


def size_of(share: float, count: int) -> int:
    return max(1, int(share * count + 0.5))


def edge_at(share: float, count: int) -> int:
    """Counted from the nearer end, so that [0.9, 1] is exactly as large as [0, 0.1]."""
    if share in (0, 1):
        return int(share) * count
    if share <= 0.5:
        return size_of(share, count)
    return max(count - size_of(complement(share), count), size_of(0.5, count))


def complement(share: float) -> float:
    """1 - share, in the decimals that the user typed."""
    return float(1 - Decimal(repr(share)))
