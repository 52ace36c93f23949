"""The datasets that a field or label joins, each with its own axes and file."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dali_cosmo._spec.paths import PLACEHOLDER
from dali_cosmo._spec.raw import Raw
from dali_cosmo._spec.values import SPACE, listed, spatial


class Entry(NamedTuple):
    path: str  # inside the file; empty where the file is just one array or table
    axes: str | None
    file: str | None  # None means the sample's own file
    raw: Raw | None = None
    align: str | None = None  # "position" if its coordinates need not agree with others

    def varies_with(self, capture: str) -> bool:
        """False for a side file that is the same whatever the capture, such as an orography."""
        used = PLACEHOLDER.findall(f"{self.file} {self.path}")
        return self.file is None or capture in used or "dir" in used


def entries_of(
    named: Any, axes: str | None, file: str | None, align: str | None, raw: Any = None
) -> list[Entry]:
    """The entries of a `dataset` key. The other arguments are the defaults for each entry."""
    mappings = (e if isinstance(e, dict) else {"dataset": e} for e in listed(named or {}))
    return [
        Entry(
            e.get("dataset", ""),
            e.get("axes", axes),
            e.get("file", file),
            Raw.of(e.get("raw", raw)),
            e.get("align", align),
        )
        for e in mappings
    ]


def joined_axes(each_entry: Sequence[str], space: str = "") -> str:
    """Every axis that some entry or `space` has, in the order of the entry that has the most.

    `ntxy`, `ntxyc` and `xycc` join as `ntxyc`.
    """
    single = [axes.replace("cc", "c") for axes in each_entry]
    axes = max(single, key=lambda axes: ("c" in axes, len(axes)))
    for axis in sorted(set(spatial("".join(single) + space)) - set(axes)):
        later = next((at for at, own in enumerate(axes) if own in SPACE and own > axis), None)
        place = len(axes.removesuffix("c")) if later is None else later
        axes = axes[:place] + axis + axes[place:]
    if "t" not in axes and "t" in "".join(single):
        axes = with_time(axes)
    return "n" + axes if "n" not in axes and "n" in "".join(single) else axes


def with_time(axes: str) -> str:
    return "nt" + axes[1:] if axes.startswith("n") else "t" + axes
