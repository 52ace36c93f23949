"""Reads the states of 0.2.0 and before, when `fraction` and `rows` chose in other ways.

Fractions then took the ranking in the order of their names, and `rows` were sorted.
"""

import itertools
import re
from collections.abc import Iterator, Mapping

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.splits.subsets import Carving, ranks_left
from dali_cosmo._errors import brief
from dali_cosmo._loader.lifecycle.facts import (
    CHOSEN_BY_NAME,
    RANKS_TAKEN,
    SPLIT_BY,
    as_bounds,
    as_fact,
    order_of_rows,
)
from dali_cosmo._sampling.state import Facts, Remedies
from dali_cosmo._spec.fractions import Fraction, edge_at, size_of

_SHARES = "splits"  # the old fact: each fraction's share and `by`
_MOST_GUESSES = 20_000


def migrated(
    catalog: Catalog, rows: Mapping[str, list[int]], today: Facts, saved: Facts
) -> tuple[Facts, Remedies]:
    """`rows` are those of each `select` that the split uses, by its key."""
    remedies: Remedies = {}
    if catalog.carving and _SHARES in saved:
        remedies |= _migrate_fractions(catalog, catalog.carving, today, saved)
    for key, own in rows.items():
        if key in saved and order_of_rows(key) not in saved:
            remedies |= _migrate_rows(key, own, today, saved)
    return saved, remedies


def _migrate_fractions(catalog: Catalog, carving: Carving, today: Facts, saved: Facts) -> Remedies:
    is_named = CHOSEN_BY_NAME in saved
    has_same_samples = is_named and saved[CHOSEN_BY_NAME] == today.get(CHOSEN_BY_NAME)
    found = _old_shares(catalog.schema.fractions, carving, saved[_SHARES])
    if not (has_same_samples or found):
        return {}
    del saved[_SHARES]
    saved[SPLIT_BY] = today[SPLIT_BY]
    saved[RANKS_TAKEN] = today[RANKS_TAKEN]
    if has_same_samples or not found:
        return {}
    shares, by = found
    if by != carving.by:  # until that is mended, the length of the old ranking is not known
        saved[SPLIT_BY] = as_fact(by)
        return {}
    parts = _old_parts(shares, carving.units, is_named)
    if catalog.split in parts:
        own = [parts[catalog.split]]
    else:
        own = ranks_left(parts.values(), carving.units)
    saved[RANKS_TAKEN] = as_fact(as_bounds(own))
    keys = [
        f"`fraction: {[_share_at(edge, carving.units) for edge in (part.start, part.stop)]}` "
        f"in splits.{name}"
        for name, part in parts.items()
    ]
    return {(RANKS_TAKEN, saved[RANKS_TAKEN]): " and ".join(keys)}


def _old_shares(
    fractions: Mapping[str, Fraction], carving: Carving, fact: str
) -> tuple[dict[str, float], str] | None:
    """The shares and the `by` that give this fact. A long fact is a hash, so they are tried out."""
    choices = [list(_shares_like(own, carving.units)) for own in fractions.values()]
    for guess in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        shares = dict(zip(fractions, guess, strict=True))
        for by in (carving.by, "sample"):
            if as_fact({name: [share, by] for name, share in shares.items()}) == fact:
                return shares, by
    return None


def _shares_like(fraction: Fraction, count: int) -> Iterator[float]:
    if not isinstance(fraction, list):
        yield fraction
        return
    width = fraction[1] - fraction[0]
    size = edge_at(fraction[1], count) - edge_at(fraction[0], count)
    rounded = (round(width, digits) for digits in (12, 4, 3, 2, 1))
    percents = (percent / 100 for percent in range(1, 100))
    yield from dict.fromkeys([*rounded, *(p for p in percents if size_of(p, count) == size)])


def _old_parts(shares: Mapping[str, float], count: int, is_named: bool) -> dict[str, range]:
    """Train lay after the first; with `identity: order`, after all."""
    sizes = {name: size_of(share, count) for name, share in sorted(shares.items())}
    parts, start = {}, 0
    for name, size in sizes.items():
        parts[name] = range(start, start + size)
        start += size
        if is_named and len(parts) == 1:
            start += count - sum(sizes.values())
    return parts


def _share_at(edge: int, count: int) -> float:
    """The shortest number that cuts the ranking there."""
    shares = (round(edge / count, digits) for digits in range(17))
    return next((share for share in shares if edge_at(share, count) == edge), edge / count)


def _migrate_rows(key: str, rows: list[int], today: Facts, saved: Facts) -> Remedies:
    if rows != sorted(rows):
        remedy = f"`rows: {brief(sorted(rows))}` in {key}, which is the same list sorted"
        return {(order_of_rows(key), None): remedy}
    saved[order_of_rows(key)] = today[order_of_rows(key)]
    # Of a long list only the first rows and a hash were saved, and sorting changes the hash.
    # Other facts still compare how many rows each file gives.
    shown, is_cut, _ = saved[key].partition("...")
    old_rows = list(map(int, re.findall(r"([0-9]+)[,\]]", shown)))
    if old_rows and (set(old_rows) <= set(rows) if is_cut else sorted(old_rows) == rows):
        saved[key] = today[key]
    return {}
