"""From a label's raw values to those that are delivered: keep, bin, classes, normalise."""

import math
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.scan.groups import Group
from dali_cosmo._errors import SpecError, brief
from dali_cosmo._spec.keys import Bin, LabelKeys
from dali_cosmo._spec.steps import Clip, FillNan, apply_all

# A label's columns from each of its entries, in their own stored types, with a row per sample.
Parts = list[Array]

_EXACT = np.longdouble  # on Linux it holds every 64-bit integer and float exactly
_BLUR = 0.01  # of a column's range
_FLOAT64_NOISE = 1e-13


def concatenated(arrays: Sequence[Array], axis: int) -> Array:
    """Concatenate exactly. NumPy alone would round 64-bit integers beside other types."""
    if len(arrays) == 1:
        return arrays[0]
    types = {array.dtype for array in arrays}
    common = np.result_type(*types)
    would_round = common.kind == "f" and any(t.kind in "iu" and t.itemsize == 8 for t in types)
    return np.concatenate(arrays, axis, dtype=_EXACT if would_round else common)


def _comparable(numbers: Sequence[float], values: Array) -> Array:
    """The numbers in the values' type, so that a stored float32 0.1 equals the spec's 0.1."""
    with np.errstate(over="ignore"):
        exact = np.array([_EXACT(number) for number in numbers])
        return exact.astype(values.dtype) if values.dtype.kind == "f" else exact


def is_kept(keep: Sequence[float], parts: Parts, leading: int = 1) -> Array:
    kept = np.ones(parts[0].shape[:leading], bool)
    for values in parts:
        low, high = _comparable(keep, values)
        kept &= ((low <= values) & (values <= high)).all(tuple(range(leading, values.ndim)))
    return kept


def finish(
    name: str, label: LabelKeys, groups: Sequence[Group], kept: Sequence[Parts]
) -> tuple[Array, int | None, bool]:
    """From each group's kept rows: the delivered values, the classes, and whether any is packed."""
    segments = (own for g in groups for own in (label.is_timed and g.segments) or (g,))
    stored = [part for own in segments for part in own.labels[name]]
    if label.bin or label.classes:
        kept = [_classes(name, label, g, parts) for g, parts in zip(groups, kept, strict=True)]
    values = concatenated([concatenated(parts, 1) for parts in kept], 0)
    is_whole = bool(label.bin or label.classes) or all(part.is_whole for part in stored)
    is_whole = is_whole and not (values.dtype.kind == "f" and np.isnan(values).any())
    num_classes = None
    if is_whole and values.size and values.min() >= 0:
        num_classes = len(label.classes) if label.classes else int(values.max()) + 1
    columns = values.shape[-1] if values.ndim > 1 else 1
    for entry, step in zip(label.normalize, label.steps, strict=True):
        if step.channels not in (1, columns):
            raise SpecError(
                f"labels.{name}.normalize: {brief(entry)} has numbers for {step.channels} "
                f"columns, but the label has {columns}. Give one number, or {columns}."
            )
    if label.normalize:
        values = apply_all(label.steps, values)
    dtype = np.dtype(label.dtype or ("int64" if is_whole and not label.normalize else "float32"))
    with np.errstate(all="ignore"):
        delivered = values.astype(dtype, order="C")
    lost = np.isinf(delivered) & np.isfinite(values) if dtype.kind == "f" else delivered != values
    if lost.any():
        stray = int(values[lost][0]) if is_whole and not label.normalize else values[lost][0]
        raise SpecError(
            f"labels.{name}.dtype: {dtype} cannot hold the value {stray}. "
            "Choose another `dtype`, or normalise the label."
        )
    if dtype.kind == "f" and not label.dtype and values.itemsize > 4:
        is_as_stored = all(isinstance(step, Clip | FillNan) for step in label.steps)
        _require_digits(name, values, delivered, is_as_stored)
    is_packed = any(part.table.is_packed for part in stored)
    return delivered, num_classes, is_packed


def _require_digits(name: str, values: Array, delivered: Array, is_as_stored: bool) -> None:
    """Refuse to round a column of whole numbers, or one that differs only in its last digits."""
    exact, rounded = (
        each.reshape(len(each), math.prod(each.shape[1:])) for each in (values, delivered)
    )
    known = np.isfinite(exact)
    with np.errstate(all="ignore"):
        errors = np.where(known, abs(rounded - exact), 0)
        high, low = (
            exact.max(0, where=known, initial=-np.inf),
            exact.min(0, where=known, initial=np.inf),
        )
    size = np.maximum(high, -low)
    # Beyond 2**53 every float64 is whole.
    is_whole = (exact == exact.round()).all(0, where=known) & (
        (size < 2**53) | (exact.dtype == _EXACT)
    )
    is_fine = (high - low > _FLOAT64_NOISE * size) & (errors > _BLUR * (high - low))
    if (lost := (errors > 0) & ((is_whole & is_as_stored) | is_fine)).any():
        raise SpecError(
            f"labels.{name}.dtype: float32 would turn {exact[lost][0]:.17g} into "
            f"{rounded[lost][0]:.17g}. Write `dtype: float64` or `int64` to keep it, or "
            "`dtype: float32` to allow that; or `standardize` the label."
        )


def identifying(
    name: str, label: LabelKeys, groups: Sequence[Group], kept: Sequence[Parts]
) -> Array:
    """The label's stored values or bins, which no `normalize` or order of `classes` changes."""
    if label.bin:
        kept = [_classes(name, label, g, parts) for g, parts in zip(groups, kept, strict=True)]
    return concatenated([concatenated(parts, 1) for parts in kept], 0)


def _classes(name: str, label: LabelKeys, group: Group, parts: Parts) -> Parts:
    numbers = [_bins(label.bin, p) if label.bin else _places(label.classes or [], p) for p in parts]
    if label.bin and label.bin.origin == "group_min":
        least = min(bins[np.isfinite(bins)].min(initial=np.inf) for bins in numbers)
        numbers = [bins - least for bins in numbers]
    for part, values, found in zip(group.labels[name], parts, numbers, strict=True):
        if not (strays := values[~((found >= 0) & (found < 2**62))]).size:
            continue
        has = f"{part.name} in {part.path} has the value {strays[0]}, which"
        if label.bin:
            raise SpecError(
                f"labels.{name}.bin: {has} falls in no bin from origin {label.bin.origin}. "
                "Lower the origin, or leave such samples out with `keep`."
            )
        raise SpecError(
            f"labels.{name}.classes: {has} is not in {brief(label.classes)}. Add it, or leave "
            f"such samples out with `{'select' if label.has_words else 'keep'}`."
        )
    return [found.astype(np.int64) for found in numbers]


def _places(classes: Sequence[float], values: Array) -> Array:
    """Each value's place among the classes, or -1."""
    known = np.array(classes) if values.dtype.kind == "U" else _comparable(classes, values)
    order = np.argsort(known)
    places = order[np.searchsorted(known[order], values).clip(max=len(known) - 1)]
    return np.where(known[places] == values, places, -1)


def _bins(keys: Bin, values: Array) -> Array:
    if keys.origin != "group_min":
        return _bins_from(keys.origin, keys.width, values)
    sizes = abs(values if values.dtype.kind in "fub" else values.astype(np.int64))
    return np.asarray(_bins_from(0, keys.width, sizes) * np.where(values < 0, -1, 1))


def _bins_from(start: float, step: float, values: Array) -> Array:
    is_float = values.dtype.kind == "f"
    # `repr` gives the decimals that the user typed. A value that equals a bin's lower edge,
    # once that edge is rounded to the stored type, belongs to that bin.
    origin, width = _EXACT(repr(start)), _EXACT(repr(step))
    with np.errstate(all="ignore"):
        bins = np.floor((values.astype(_EXACT) - origin) / width)
        edges = (origin + np.array([bins, bins + 1]) * width).astype(
            values.dtype if is_float else "f8"
        )
        is_own, is_next = edges == values.astype(_EXACT)
    may_be_rounded = is_float or abs(values.astype(np.float64)) < 2**53
    return np.asarray(bins + (is_next & ~is_own & may_be_rounded))
