"""The entries of a `dataset` key, which are joined as channels, and the axes of the result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dali_cosmo._spec.paths import PLACEHOLDER
from dali_cosmo._spec.raw import Raw
from dali_cosmo._spec.values import SPACE, as_list, keep_spatial_axes


class Entry(NamedTuple):
    """One dataset of a field or label, with every key that applies to it."""

    path: str  # inside the file; empty where the file is just one array or table
    stored_axes: str | None  # as the spec names them
    file: str | None  # None means the sample's own file
    raw: Raw | None = None
    align: str | None = None  # "position" if its coordinates need not agree with others

    @property
    def axes(self) -> str | None:
        """Its axes once two sample axes are merged, which is how all but the scan see them."""
        if self.stored_axes is None:
            return None
        return self.stored_axes.replace("nn", "n")

    @property
    def has_two_sample_axes(self) -> bool:
        return self.axes != self.stored_axes

    @property
    def stores_time(self) -> bool:
        return self.axes is not None and "t" in self.axes

    def varies_with(self, capture: str) -> bool:
        """Whether other values of the capture give other data.

        That is false for a side file that is always the same, such as an orography.
        """
        if self.file is None:
            return True
        captures_used = PLACEHOLDER.findall(f"{self.file} {self.path}")
        return capture in captures_used or "dir" in captures_used


def list_entries(
    datasets: Any, axes: str | None, file: str | None, align: str | None, raw: Any = None
) -> list[Entry]:
    """Expand the value of a `dataset` key. The other arguments are the defaults for each entry.

    Without a dataset there is one entry, for the file's only array.
    """
    entries = []
    for dataset in as_list(datasets or ""):
        keys = dataset if isinstance(dataset, dict) else {"dataset": dataset}
        raw_keys = keys.get("raw", raw)
        entry = Entry(
            path=keys.get("dataset", ""),
            stored_axes=keys.get("axes", axes),
            file=keys.get("file", file),
            raw=Raw.from_keys(raw_keys) if raw_keys else None,
            align=keys.get("align", align),
        )
        entries.append(entry)
    return entries


def joined_axes(axes_of_entries: Sequence[str], layout: str = "") -> str:
    """The axes of the array that joining these entries gives.

    It has every axis that some entry has, and the spatial ones of `layout`. They are in the order
    of the entry that has channels and the most axes: `ntxy`, `ntxyc` and `xycc` join as `ntxyc`.
    """
    flattened = [axes.replace("cc", "c") for axes in axes_of_entries]  # a tensor becomes channels
    all_axes = "".join(flattened)
    joined = max(flattened, key=lambda axes: ("c" in axes, len(axes)))
    missing_space = set(keep_spatial_axes(all_axes + layout)) - set(joined)
    for axis in sorted(missing_space):
        joined = _insert_spatial_axis(joined, axis)
    if "t" in all_axes and "t" not in joined:
        joined = insert_time_axis(joined)
    if "n" in all_axes and "n" not in joined:
        joined = "n" + joined
    return joined


def insert_time_axis(axes: str) -> str:
    """Put t in front, but after a leading n."""
    if axes.startswith("n"):
        return "nt" + axes[1:]
    return "t" + axes


def _insert_spatial_axis(axes: str, new_axis: str) -> str:
    """Insert an axis so as to keep x, y, z order. At the end, it goes before a final c."""
    position = len(axes.removesuffix("c"))
    for index, axis in enumerate(axes):
        if axis in SPACE and axis > new_axis:
            position = index
            break
    return axes[:position] + new_axis + axes[position:]
