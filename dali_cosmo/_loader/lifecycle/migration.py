"""Converts the facts in a state from release 0.2.0 or before (see `identity.py` for facts).

Two keys of the spec chose samples in other ways then:

    fraction   was always a plain number, or *share*. The splits took their parts of the samples'
               ranking one after another, in the order of their names.
    rows       of a `select` were sorted.

If an old state's samples are the loader's, its facts become the loader's, and it resumes. If not,
they become what this release would have saved for those samples. The state is then refused, with a
remedy: what to write in the spec to get the old samples back. Remedies are keyed by a fact's name
and its saved text, or None if the state lacks it. One is shown only if that fact differs.

What is ranked are *units*: samples, or what `by` keeps together, such as files. `split_ranks` are
a split's places in that ranking, and have nothing to do with a job's ranks.
"""

import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.splits.subsets import SplitRanks, list_untaken_ranks
from dali_cosmo._errors import short_repr
from dali_cosmo._loader.lifecycle.facts import (
    CHOSEN_BY_NAME,
    PART_OF_RANKING,
    SPLIT_BY,
    as_bounds,
    as_fact,
    row_order_name,
)
from dali_cosmo._sampling.state import Facts, Remedies
from dali_cosmo._spec.fractions import Fraction, interval_edge, size_of_share

_OLD_FRACTIONS = "splits"  # the name of the old fact, which was {split: [share, by]}
_MOST_GUESSES = 20_000
_DECIMALS_TO_GUESS = (12, 4, 3, 2, 1)
_DIGITS_OF_A_FLOAT = 17


class _OldFractions(NamedTuple):
    """The fractions of the spec with which an old state was saved."""

    shares: dict[str, float]  # by the split's name
    by: str  # what they kept together, such as "file"


def migrate_facts(
    catalog: Catalog, selected_rows: Mapping[str, list[int]], current: Facts, saved: Facts
) -> tuple[Facts, Remedies]:
    """Convert a state's `saved` facts in place. Return them, and remedies for what still differs.

    `current` are the loader's facts. `selected_rows` has the `rows` of each `select` that its split
    uses, by that `select`'s key: "select" or, for example, "splits.val.select". The facts of a
    newer state stay as they are.
    """
    remedies: Remedies = {}
    if catalog.split_ranks and _OLD_FRACTIONS in saved:
        remedies |= _migrate_fractions(catalog, catalog.split_ranks, current, saved)
    for select_key, rows in selected_rows.items():
        if select_key in saved and row_order_name(select_key) not in saved:
            remedies |= _migrate_rows(select_key, rows, current, saved)
    return saved, remedies


def _migrate_fractions(
    catalog: Catalog, split_ranks: SplitRanks, current: Facts, saved: Facts
) -> Remedies:
    """Replace the old fact about all fractions by the split's `SPLIT_BY` and `PART_OF_RANKING`."""
    was_ranked_by_name = CHOSEN_BY_NAME in saved
    if was_ranked_by_name and saved[CHOSEN_BY_NAME] == current.get(CHOSEN_BY_NAME):
        # That fact is a hash of the chosen samples, so they are the same.
        _replace_old_fractions(saved, current[SPLIT_BY], current[PART_OF_RANKING])
        return {}

    old = _guess_old_fractions(catalog.schema.fractions, split_ranks, saved[_OLD_FRACTIONS])
    if old is None:
        return {}  # the old fact stays, so the state is refused
    if old.by != split_ranks.by:
        # Until that is mended, the length of the old ranking is not known. So report only `by`.
        _replace_old_fractions(saved, as_fact(old.by), current[PART_OF_RANKING])
        return {}

    num_units = split_ranks.num_units
    old_parts = _lay_out_old_parts(old.shares, num_units, was_ranked_by_name)
    if catalog.split in old_parts:
        old_split_parts = [old_parts[catalog.split]]
    else:  # train gets what the fractions leave
        old_split_parts = list_untaken_ranks(old_parts.values(), num_units)
    _replace_old_fractions(saved, current[SPLIT_BY], as_fact(as_bounds(old_split_parts)))

    spec_changes = []
    for split, part in old_parts.items():
        interval = [_share_at(part.start, num_units), _share_at(part.stop, num_units)]
        spec_changes.append(f"`fraction: {interval}` in splits.{split}")
    return {(PART_OF_RANKING, saved[PART_OF_RANKING]): " and ".join(spec_changes)}


def _replace_old_fractions(saved: Facts, split_by: str, part_of_ranking: str) -> None:
    del saved[_OLD_FRACTIONS]
    saved[SPLIT_BY] = split_by
    saved[PART_OF_RANKING] = part_of_ranking


def _guess_old_fractions(
    fractions: Mapping[str, Fraction], split_ranks: SplitRanks, old_fact: str
) -> _OldFractions | None:
    """Find old fractions, of the same sizes as the spec's, that give this fact. None if none do.

    A long fact is only a hash and cannot be parsed, so likely values are tried out.
    """
    candidates = [_guess_shares(fraction, split_ranks.num_units) for fraction in fractions.values()]
    for guess in itertools.islice(itertools.product(*candidates), _MOST_GUESSES):
        shares = dict(zip(fractions, guess, strict=True))
        for by in (split_ranks.by, "sample"):  # before 0.2.0, the default was always "sample"
            fact = as_fact({split: [share, by] for split, share in shares.items()})
            if fact == old_fact:
                return _OldFractions(shares, by)
    return None


def _guess_shares(fraction: Fraction, num_units: int) -> list[float]:
    """List the shares that a user may have replaced by this fraction, the likeliest first."""
    if not isinstance(fraction, list):
        return [fraction]
    start, stop = fraction
    shares = [round(stop - start, decimals) for decimals in _DECIMALS_TO_GUESS]
    size = interval_edge(stop, num_units) - interval_edge(start, num_units)
    for percent in range(1, 100):
        share = percent / 100
        if size_of_share(share, num_units) == size:
            shares.append(share)
    return list(dict.fromkeys(shares))  # without repeats


def _lay_out_old_parts(
    shares: Mapping[str, float], num_units: int, was_ranked_by_name: bool
) -> dict[str, range]:
    """Give the part of the ranking that each share took. For splits named a, b and c:

    ranked by the files' names    | a |    train    | b | c |
    under `identity: order`       | a | b | c |    train    |
    """
    sizes = {split: size_of_share(share, num_units) for split, share in sorted(shares.items())}
    train_size = num_units - sum(sizes.values())
    parts = {}
    start = 0
    for split, size in sizes.items():
        parts[split] = range(start, start + size)
        start += size
        if was_ranked_by_name and len(parts) == 1:
            start += train_size
    return parts


def _share_at(edge: int, num_units: int) -> float:
    """The number with the fewest decimals at which an interval cuts the ranking at this place."""
    exact = edge / num_units
    for decimals in range(_DIGITS_OF_A_FLOAT):
        rounded = round(exact, decimals)
        if interval_edge(rounded, num_units) == edge:
            return rounded
    return exact


def _migrate_rows(select_key: str, rows: list[int], current: Facts, saved: Facts) -> Remedies:
    """Accept an old state's `select` if the spec has the same rows in sorted order."""
    order_name = row_order_name(select_key)
    if rows != sorted(rows):
        remedy = (
            f"`rows: {short_repr(sorted(rows))}` in {select_key}, which is the same list sorted"
        )
        return {(order_name, None): remedy}
    saved[order_name] = current[order_name]

    # The user may have followed that remedy, and the old fact then has the rows in another order.
    # It reads '{"rows": [71, 3, 55]}'. The pattern skips a number that `as_fact` has cut short.
    kept_text, ellipsis, _ = saved[select_key].partition("...")
    old_rows = [int(digits) for digits in re.findall(r"([0-9]+)[,\]]", kept_text)]
    if ellipsis:
        # Of a long list only the first rows and a hash were saved, and sorting changes the hash.
        # Other facts still compare how many rows each file gives.
        has_same_rows = set(old_rows) <= set(rows)
    else:
        has_same_rows = sorted(old_rows) == rows
    if old_rows and has_same_rows:
        saved[select_key] = current[select_key]
    return {}
