"""`select` and fractional splits. Membership depends on no seed and no rank."""

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import SpecError
from dali_cosmo._plan import streams
from dali_cosmo._spec.schema import Select


def selected(members: Array, select: Select | None, key: str, what: str) -> Array:
    if select is None:
        return members
    [(kind, given)] = select.model_dump(exclude_none=True).items()
    if (max(given) + 1 if select.rows else given) > len(members):
        raise SpecError(
            f"{key}.{kind}: asks for {f'row {max(given)}' if select.rows else given}, but there "
            f"are {len(members)} {what}. Select within them."
        )
    if select.first:
        return members[: select.first]
    return members[sorted(given) if select.rows else streams.chosen("select", given, len(members))]


def carved(members: Array, units: Array, by: str, fractions: dict[str, float], split: str) -> Array:
    """The members that fall in the fraction `split`. Those with equal `units` stay together."""
    distinct, unit_of_member = np.unique(units, return_inverse=True)
    count = len(distinct)
    sizes = {name: max(1, int(share * count + 0.5)) for name, share in sorted(fractions.items())}
    sizes["train"] = count - sum(sizes.values())
    if sizes["train"] < 1:
        raise SpecError(
            f"splits: the fractions {fractions} by {by} leave nothing for train, with only "
            f"{count} to share out. Lower them, split by something smaller, or give each split a "
            "`region`."
        )
    start = sum(list(sizes.values())[: list(sizes).index(split)])
    is_in = np.zeros(count, bool)
    positions = np.arange(start, start + sizes[split])
    is_in[streams.shuffled(streams.key("splits"), positions, count)] = True
    return np.asarray(members[is_in[unit_of_member]])


def numbered_as_they_come(values: Array) -> Array:
    """Number each row by its first occurrence, so normalising a label cannot change the splits."""
    rows = values.reshape(len(values), -1)
    rows = np.ascontiguousarray(rows + 0 if rows.dtype.kind == "f" else rows)  # -0.0 becomes 0.0
    as_bytes = rows.view(f"V{rows.itemsize * rows.shape[1]}")[:, 0]
    _, firsts, which = np.unique(as_bytes, return_index=True, return_inverse=True)
    return np.asarray(firsts[which])
