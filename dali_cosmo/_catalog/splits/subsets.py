"""Takes a split's trajectories from the candidates, by its `select`, `where` or `fraction`.

A trajectory is one row of a group's axis n, with all its frames. The *candidates* are the numbers
of those that earlier filters have left, counted through all groups.

For fractions, all candidates are gathered into *units* that stay together, such as files. The units
have one fixed ranking, and each split takes a part of it (see `_spec/fractions.py`). `train` gets
what the fractions leave.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.labels.tables import Labels
from dali_cosmo._errors import SpecError, warn
from dali_cosmo._sampling import randomness
from dali_cosmo._spec.fractions import SPLIT_AT_THE_END, Fraction, places_in_ranking
from dali_cosmo._spec.schema import Schema, Select
from dali_cosmo._spec.values import Slicing, least_extent, select_cells

_DECIMALS_SHOWN = 12  # so that 0.1 + 0.2 shows as 0.3


class Units(NamedTuple):
    """How the candidates are gathered into units. Each array has an entry for each candidate."""

    by: str  # what a unit is, such as "file" or a label's name
    ids: Array  # candidates with equal ids are one unit
    # They rank the units. `units.py` makes them from names, or from a label's values. None if the
    # spec has `identity: order`, under which a unit is known only by its place among the others.
    hashes: Array | None


class SplitRanks(NamedTuple):
    """Which part of the ranking a split has taken. Saved states record this."""

    by: str  # what a unit is
    num_units: int  # the length of the whole ranking
    ranks: list[range]  # the split's places in it


def apply_select(candidates: Array, select: Select | None, key: str, noun: str) -> Array:
    """Take the candidates that a `select` asks for. They keep their order, save under `rows`.

    For errors, `key` is where the spec has the `select`, and `noun` is the word for the candidates.
    """
    if select is None:
        return candidates
    [(kind, request)] = select.model_dump(exclude_none=True).items()
    count = len(candidates)

    def make_error(asked: object) -> SpecError:
        return SpecError(
            f"{key}.{kind}: asks for {asked}, but there are {count} {noun}. Select within them."
        )

    if kind == "rows":
        if max(request) >= count:
            raise make_error(f"row {max(request)}")
        return np.asarray(candidates[request])
    if kind == "exclude":
        if max(request, default=0) >= count:
            raise make_error(f"all but row {max(request)}")
        if len(set(request)) == count:
            raise SpecError(f"{key}.exclude: leaves none of the {count} {noun}. Exclude fewer.")
        return np.delete(candidates, request)
    if kind == "random":
        if request > count:
            raise make_error(request)
        return np.asarray(candidates[randomness.choose_subset("select", request, count)])

    slicing: Slicing = request
    if kind == "first":
        slicing = [0, request]
    elif kind == "last":
        slicing = [-request, None]
    places = select_cells(slicing, count)
    if least_extent(slicing) > count or not places:  # a bound lies outside, or nothing is taken
        raise make_error(request)
    return candidates[places.start : places.stop : places.step]


def apply_where(candidates: Array, schema: Schema, split: str, labels: Labels) -> Array:
    """Take the candidates that lie inside the split's own `where`."""
    ranges = schema.split(split).where
    if not ranges:
        return candidates
    candidates = candidates[labels.lie_inside(ranges, candidates)]
    if len(candidates) == 0:
        stored = " and ".join(f"{name} runs {labels.describe_range(name)}" for name in ranges)
        raise SpecError(
            f"splits.{split}.where: {ranges} takes no sample; before normalising, {stored}. "
            "Widen it. A label of several columns must lie inside with all of them."
        )
    if split in schema.held_out_ranges:
        _warn_of_shared_samples(candidates, schema, split, labels)
    return candidates


def _warn_of_shared_samples(candidates: Array, schema: Schema, split: str, labels: Labels) -> None:
    """Two test sets may well overlap, but ranges that touch on a grid do so unnoticed."""
    for other_split, other_ranges in schema.held_out_ranges.items():
        if other_split == split:
            continue
        count = np.count_nonzero(labels.lie_inside(other_ranges, candidates))
        if count:
            warn(
                f"splits.{split}.where: {count:,} of its samples also lie in the `where` of "
                f"{other_split}, since a range includes both ends. If the two must share none, "
                "narrow one."
            )


def drop_held_out_ranges(candidates: Array, schema: Schema, split: str, labels: Labels) -> Array:
    """Drop the candidates that another split's `where` takes."""
    for other_split, other_ranges in schema.ranges_left_out_of(split).items():
        candidates = candidates[~labels.lie_inside(other_ranges, candidates)]
        if len(candidates) == 0:
            raise SpecError(
                f"splits.{other_split}.where: {other_ranges} leaves nothing for {split}. Narrow it."
            )
    return candidates


def take_fraction(
    units: Units, fractions: Mapping[str, Fraction], split: str
) -> tuple[Array, SplitRanks]:
    """Mark the candidates that fall in a split, and say which part of the ranking that is."""
    distinct_ids, unit_of_candidate = np.unique(units.ids, return_inverse=True)
    num_units = len(distinct_ids)
    rank_ranges = _find_split_ranks(fractions, split, num_units, units.by)
    ranks = np.concatenate([np.arange(part.start, part.stop) for part in rank_ranges])

    if units.hashes is None:  # then the ranking is one fixed shuffle of the units' order
        chosen_units = randomness.shuffled_items(randomness.make_key("splits"), ranks, num_units)
    else:
        # A unit ranks by the least hash among its candidates.
        unit_hashes = np.full(num_units, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(unit_hashes, unit_of_candidate, units.hashes)
        chosen_units = unit_hashes.argsort(kind="stable")[ranks]
    is_unit_chosen = np.zeros(num_units, bool)
    is_unit_chosen[chosen_units] = True
    return is_unit_chosen[unit_of_candidate], SplitRanks(units.by, num_units, rank_ranges)


def list_untaken_ranks(parts: Iterable[range], count: int) -> list[range]:
    """List the ranges of a ranking of `count` units that none of the parts takes."""
    sorted_parts = sorted((part for part in parts if part), key=lambda part: part.start)
    between_parts = []
    start = 0
    for part in sorted_parts:
        between_parts.append(range(start, part.start))
        start = part.stop
    between_parts.append(range(start, count))
    return [ranks for ranks in between_parts if ranks]


def number_by_first_occurrence(values: Array) -> Array:
    """Give each row the index of the first row that equals it.

    Unlike sorted numbers, these stay the same when a label is normalised, and so do the splits.
    """
    rows = values.reshape(len(values), -1)
    if rows.dtype.kind == "f":
        rows = rows + 0  # -0.0 becomes 0.0, since rows are compared by their bytes
    rows = np.ascontiguousarray(rows)
    row_bytes = rows.view(f"V{rows.itemsize * rows.shape[1]}")[:, 0]
    _, first_indices, inverse = np.unique(row_bytes, return_index=True, return_inverse=True)
    return np.asarray(first_indices[inverse])


def _find_split_ranks(
    fractions: Mapping[str, Fraction], split: str, num_units: int, by: str
) -> list[range]:
    """Find a split's places in the ranking. Raise a `SpecError` if it would get none."""
    _require_one_split_at_start(fractions)
    ranks_by_split = {
        name: places_in_ranking(name, share, num_units) for name, share in fractions.items()
    }
    for first, second in itertools.combinations(ranks_by_split, 2):
        if _overlap(ranks_by_split[first], ranks_by_split[second]):
            raise SpecError(
                f"splits: with only {num_units} to share out by {by}, the fractions {fractions} "
                f"leave nothing for train between {first} and {second}, which would overlap. Lower "
                "them."
            )

    if split in ranks_by_split:
        rank_ranges = [ranks_by_split[split]]
    else:
        rank_ranges = list_untaken_ranks(ranks_by_split.values(), num_units)
    if not any(rank_ranges):
        remedy = "Make them larger" if split in ranks_by_split else "Make them smaller"
        if by != "sample":
            remedy += ", split by something smaller, as in `by: sample`,"
        raise SpecError(
            f"splits: the fractions {fractions} by {by} leave nothing for {split}, with only "
            f"{num_units} to share out. {remedy} or give each split a `region`, as in "
            "{t: [0, 100]}. A run in time is never divided otherwise."
        )
    return rank_ranges


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def _require_one_split_at_start(fractions: Mapping[str, Fraction]) -> None:
    """Refuse two fractions that both take the ranking's start.

    A plain number does so in every split but `test`, where it takes the end. An interval, such as
    [0.1, 0.2], names its own place.
    """
    shares_at_start = {}
    for name, fraction in fractions.items():
        if isinstance(fraction, float) and name != SPLIT_AT_THE_END:
            shares_at_start[name] = fraction
    if len(shares_at_start) > 1:
        first, second, *_ = shares_at_start
        start = shares_at_start[first]
        interval = [start, round(start + shares_at_start[second], _DECIMALS_SHOWN)]
        raise SpecError(
            f"splits: {first} and {second} would both take the start of the ranking. Give all but "
            f"one an interval, as in `{second}: {{fraction: {interval}}}`. If a model was trained "
            "with this spec before 0.3.0, the changelog gives the intervals that keep its splits."
        )
