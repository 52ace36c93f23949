"""`select`, and the share of each fraction. Membership depends on no seed and no rank."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import SpecError
from dali_cosmo._sampling import streams
from dali_cosmo._spec.fractions import AT_THE_END, Fraction, ranks_of
from dali_cosmo._spec.schema import Select
from dali_cosmo._spec.values import Slicing, reach, within


class Units(NamedTuple):
    """What fractions share out. The arrays have an entry for each member."""

    by: str
    numbers: Array  # members with equal numbers stay together
    names: Array | None  # hashes that rank them; None under `identity: order`


class Carving(NamedTuple):
    """What a fraction, or the `train` that fractions leave, has taken."""

    by: str  # what stayed together
    units: int  # how many of those there are
    ranks: list[range]


def selected(members: Array, select: Select | None, key: str, what: str) -> Array:
    """They keep their order, unless `rows` gives another."""
    if select is None:
        return members
    [(kind, given)] = select.model_dump(exclude_none=True).items()
    slicings: dict[str, Slicing] = {"first": [0, select.first], "last": [-(select.last or 0), None]}
    slicing = select.range or slicings.get(kind)
    needed = reach(slicing) if slicing else max(given) + 1 if select.rows else given
    if needed > len(members) or (slicing and not within(slicing, len(members))):
        raise SpecError(
            f"{key}.{kind}: asks for {f'row {max(given)}' if select.rows else given}, but there "
            f"are {len(members)} {what}. Select within them."
        )
    if slicing:
        places = within(slicing, len(members))
        return members[places.start : places.stop : places.step]
    return members[given if select.rows else streams.choose_subset("select", given, len(members))]


def carved(units: Units, fractions: Mapping[str, Fraction], split: str) -> tuple[Array, Carving]:
    """Whether each member falls in this split."""
    distinct, unit_of_member = np.unique(units.numbers, return_inverse=True)
    count = len(distinct)
    parts = _parts(fractions, count, units.by)
    own = [parts[split]] if split in parts else ranks_left(parts.values(), count)
    if not any(own):
        smaller = ", split by something smaller, as in `by: sample`," * (units.by != "sample")
        raise SpecError(
            f"splits: the fractions {fractions} by {units.by} leave nothing for {split}, with only "
            f"{count} to share out. Change them{smaller} or give each split a `region`, as in "
            "{t: [0, 100]}. A run in time is never divided otherwise."
        )
    ranks = np.concatenate([np.arange(part.start, part.stop) for part in own])
    is_in = np.zeros(count, bool)
    if units.names is None:
        is_in[streams.shuffled(streams.key("splits"), ranks, count)] = True
    else:
        least = np.full(count, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(least, unit_of_member, units.names)
        is_in[least.argsort(kind="stable")[ranks]] = True
    return is_in[unit_of_member], Carving(units.by, count, own)


def _parts(fractions: Mapping[str, Fraction], count: int, by: str) -> dict[str, range]:
    shares = {name: own for name, own in fractions.items() if isinstance(own, float)}
    at_start = [name for name in shares if name != AT_THE_END]
    if at_start[1:]:
        first, second, *_ = at_start
        interval = [shares[first], round(shares[first] + shares[second], 12)]
        raise SpecError(
            f"splits: {first} and {second} would both take the start of the ranking. Give all but "
            f"one an interval, as in `{second}: {{fraction: {interval}}}`. If a model was trained "
            "with this spec before 0.3.0, the changelog gives the intervals that keep its splits."
        )
    parts = {name: ranks_of(name, own, count) for name, own in fractions.items()}
    for (one, own), (other, theirs) in itertools.combinations(parts.items(), 2):
        if max(own.start, theirs.start) < min(own.stop, theirs.stop):
            raise SpecError(
                f"splits: with only {count} to share out by {by}, the fractions {fractions} leave "
                f"nothing for train between {one} and {other}, which would overlap. Lower them."
            )
    return parts


def ranks_left(parts: Iterable[range], count: int) -> list[range]:
    """Those that none of the parts takes."""
    left, start = [], 0
    for part in sorted(filter(None, parts), key=lambda part: part.start):
        left.append(range(start, part.start))
        start = part.stop
    return list(filter(None, [*left, range(start, count)]))


def numbered_as_they_come(values: Array) -> Array:
    """Number each row by its first occurrence, so normalising a label cannot change the splits."""
    rows = values.reshape(len(values), -1)
    rows = np.ascontiguousarray(rows + 0 if rows.dtype.kind == "f" else rows)  # -0.0 becomes 0.0
    as_bytes = rows.view(f"V{rows.itemsize * rows.shape[1]}")[:, 0]
    _, firsts, which = np.unique(as_bytes, return_index=True, return_inverse=True)
    return np.asarray(firsts[which])
