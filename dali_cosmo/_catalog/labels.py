"""From a label's raw values to those that are delivered: keep, bin, classes, normalise."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.scan import Group
from dali_cosmo._errors import DataError, SpecError, brief
from dali_cosmo._spec.schema import LabelKeys
from dali_cosmo._spec.steps import apply_all


@dataclasses.dataclass(frozen=True)
class LabelTable:
    values: Array  # a row per sample
    num_classes: int | None


def raw_rows(
    name: str, label: LabelKeys, groups: Sequence[Group], rows: Sequence[int], has_rows: bool
) -> list[Array]:
    """For each group, an array with a row per sample, in the stored type."""
    tables = []
    for group, count in zip(groups, rows, strict=True):
        parts = []
        for source, values in group.labels[name]:
            if not (label.dataset and has_rows):
                values = np.broadcast_to(values, (count, *values.shape))
            elif values.shape[:1] != (count,):
                raise (SpecError if group is groups[0] else DataError)(
                    f"labels.{name}.dataset: {group.path}: {source} has shape {values.shape}, but "
                    f"the fields have {count} samples there. A label needs one row for each."
                )
            parts.append(values)
        if isinstance(label.source, list):
            parts = [np.hstack([p.reshape(count, int(np.prod(p.shape[1:]))) for p in parts])]
        tables.append(parts[0])
        if tables[-1].shape[1:] != tables[0].shape[1:]:
            raise DataError(
                f"{group.path}: {label.source} gives labels of shape {tables[-1].shape[1:]}, but "
                f"{groups[0].path} gives {tables[0].shape[1:]}. Leave this file out of `files`."
            )
    return tables


def _comparable(numbers: Sequence[float], values: Array) -> Array:
    """Rounded as the values were, so that a stored float32 0.1 equals the spec's 0.1."""
    with np.errstate(over="ignore"):
        return np.array(numbers, values.dtype if values.dtype.kind == "f" else np.float64)


def is_kept(keep: Sequence[float], values: Array) -> Array:
    low, high = _comparable(keep, values)
    return np.asarray(((low <= values) & (values <= high)).all(tuple(range(1, values.ndim))))


def finish(
    name: str, label: LabelKeys, groups: Sequence[Group], kept: Sequence[Array]
) -> LabelTable:
    """The table of one label, from each group's kept rows."""
    if label.bin or label.classes:
        kept = [_classes(name, label, g, rows) for g, rows in zip(groups, kept, strict=True)]
    values = np.concatenate(kept)
    is_whole = values.dtype.kind in "biu"
    num_classes = None
    if is_whole and values.size and values.min() >= 0:
        num_classes = len(label.classes) if label.classes else int(values.max()) + 1
    columns = values.shape[-1] if values.ndim > 1 else 1
    for entry, step in zip(label.normalize, label.steps, strict=True):
        if step.channels not in (1, columns):
            raise SpecError(
                f"labels.{name}.normalize: {entry} has numbers for {step.channels} columns, but "
                f"the label has {columns}. Give one number, or {columns}."
            )
    if label.normalize:
        values = apply_all(label.steps, values)
    dtype = np.dtype(label.dtype or ("int64" if is_whole and not label.normalize else "float32"))
    with np.errstate(all="ignore"):
        delivered = values.astype(dtype)
    lost = np.isinf(delivered) & np.isfinite(values) if dtype.kind == "f" else delivered != values
    if lost.any():
        raise SpecError(
            f"labels.{name}.dtype: {dtype} cannot hold the value {values[lost][0]}. "
            "Choose another `dtype`, or normalise the label."
        )
    return LabelTable(delivered, num_classes)


def _classes(name: str, label: LabelKeys, group: Group, values: Array) -> Array:
    where = f"{group.labels[name][0][0]} in {group.path}"
    if label.bin is None:
        known = _comparable(label.classes or [], values)
        order = np.argsort(known)
        places: Array = order[np.searchsorted(known[order], values).clip(max=len(known) - 1)]
        if (strays := values[known[places] != values]).size:
            raise SpecError(
                f"labels.{name}.classes: {where} has the value {strays[0]}, which is not in "
                f"{brief(label.classes)}. Add it, or leave such samples out with `keep`."
            )
        return places
    wide = values.astype(np.float64)
    if isinstance(label.bin.origin, str):
        bins = np.trunc(wide / label.bin.width)
        bins -= bins[np.isfinite(bins)].min(initial=np.inf)
    else:
        bins = np.floor((wide - label.bin.origin) / label.bin.width)
    if (strays := values[~((bins >= 0) & (bins < 2**62))]).size:
        raise SpecError(
            f"labels.{name}.bin: {where} has the value {strays[0]}, which falls in no bin from "
            f"origin {label.bin.origin}. Lower the origin, or leave such samples out with `keep`."
        )
    return np.asarray(bins, np.int64)
