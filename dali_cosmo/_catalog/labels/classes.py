"""Replaces a label's values by class numbers, as its `bin` or its `classes` asks."""

from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.labels.exact import EXACT, Parts, make_comparable
from dali_cosmo._catalog.scan.groups import Group, LabelPart
from dali_cosmo._errors import SpecError, short_repr
from dali_cosmo._spec.keys import Bin, LabelKeys

_NO_CLASS = -1
_CLASS_BOUND = 2**62  # class numbers are below this, and so fit an int64
_EXACT_IN_FLOAT64 = 2**53  # it holds all integers below this


def classify(
    name: str, label: LabelKeys, groups: Sequence[Group], parts_by_group: Sequence[Parts]
) -> list[Parts]:
    """Give the int64 class of each value. Raise a `SpecError` for a value that has none."""
    classified = []
    for group, parts in zip(groups, parts_by_group, strict=True):
        if label.bin:
            classes = _bin_group(label.bin, parts)
        else:
            classes = [_look_up(label.classes or [], values) for values in parts]
        for part, values, numbers in zip(group.labels[name], parts, classes, strict=True):
            has_class = (numbers >= 0) & (numbers < _CLASS_BOUND)  # NaN has none
            if not has_class.all():
                raise _make_no_class_error(name, label, part, values[~has_class][0])
        classified.append([numbers.astype(np.int64) for numbers in classes])
    return classified


def _make_no_class_error(name: str, label: LabelKeys, part: LabelPart, value: object) -> SpecError:
    finding = f"{part.name} in {part.path} has the value {value}"
    if label.bin:
        return SpecError(
            f"labels.{name}.bin: {finding}, which falls in no bin from origin {label.bin.origin}. "
            "Lower the origin, or leave such samples out with `keep`."
        )
    remedy = "select" if label.has_word_classes else "keep"
    return SpecError(
        f"labels.{name}.classes: {finding}, which is not in {short_repr(label.classes)}. Add it, "
        f"or leave such samples out with `{remedy}`."
    )


def _look_up(classes: Sequence[float], values: Array) -> Array:
    """Give each value's index in the list of classes, which are numbers or texts."""
    are_texts = values.dtype.kind == "U"
    known = np.array(classes) if are_texts else make_comparable(classes, values)
    order = np.argsort(known)
    nearest_in_order = np.searchsorted(known[order], values).clip(max=len(known) - 1)
    candidates = order[nearest_in_order]
    return np.where(known[candidates] == values, candidates, _NO_CLASS)


def _bin_group(bin_keys: Bin, parts: Parts) -> Parts:
    """Give the bin of each of a group's values, as a float."""
    if bin_keys.origin != "group_min":
        return [_find_bins(values, bin_keys.origin, bin_keys.width) for values in parts]
    # With "group_min", value / width is rounded towards 0, and the group's lowest bin becomes 0.
    bins_by_part = []
    for values in parts:
        # The most negative value of a small integer type has no positive twin in that type.
        widened = values if values.dtype.kind in "fub" else values.astype(np.int64)
        signs = np.where(values < 0, -1, 1)
        bins_by_part.append(np.asarray(_find_bins(abs(widened), 0, bin_keys.width) * signs))
    lowest = min(bins[np.isfinite(bins)].min(initial=np.inf) for bins in bins_by_part)
    return [bins - lowest for bins in bins_by_part]


def _find_bins(values: Array, origin: float, width: float) -> Array:
    """Compute floor((value - origin) / width), as if nothing had been rounded.

    A value that equals a bin's lower edge, once that edge is rounded to the stored type, belongs to
    that bin. So with a width of 0.1, a stored 0.7 is in bin 7, though it is a little less than 0.7.
    """
    # `repr` gives the decimals that the user typed.
    exact_origin = EXACT(repr(origin))
    exact_width = EXACT(repr(width))
    exact_values = values.astype(EXACT)
    is_float = values.dtype.kind == "f"
    edge_dtype = values.dtype if is_float else np.dtype(np.float64)
    with np.errstate(all="ignore"):
        bins = np.floor((exact_values - exact_origin) / exact_width)
        lower_edges = (exact_origin + bins * exact_width).astype(edge_dtype)
        upper_edges = (exact_origin + (bins + 1) * exact_width).astype(edge_dtype)
        is_in_next_bin = (upper_edges == exact_values) & (lower_edges != exact_values)
    if not is_float:  # beside larger integers, an edge in float64 is too coarse to go by
        is_in_next_bin &= abs(values.astype(np.float64)) < _EXACT_IN_FLOAT64
    return np.where(is_in_next_bin, bins + 1, bins)
