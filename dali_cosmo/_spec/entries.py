"""The datasets that a field or label joins, each with its own axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dali_cosmo._spec.values import listed


class Entry(NamedTuple):
    path: str
    axes: str | None


def entries_of(source: Any, axes: str | None) -> list[Entry]:
    """`axes` serves those that name none."""
    mappings = (each if isinstance(each, dict) else {"dataset": each} for each in listed(source))
    return [Entry(each["dataset"], each.get("axes", axes)) for each in mappings]


def joined_axes(each_entry: Sequence[str]) -> str:
    """Every axis that some entry has, in the order of the entry that has the most.

    `ntxy`, `ntxyc` and `xycc` join as `ntxyc`.
    """
    single = [axes.replace("cc", "c") for axes in each_entry]
    axes = max(single, key=lambda axes: ("c" in axes, len(axes)))
    if "t" not in axes and "t" in "".join(single):
        axes = "nt" + axes[1:] if axes.startswith("n") else "t" + axes
    return "n" + axes if "n" not in axes and "n" in "".join(single) else axes
