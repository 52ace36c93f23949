"""Converts a label's stored values to the delivered ones: classes, `normalize`, then `dtype`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.labels.classes import classify
from dali_cosmo._catalog.labels.exact import EXACT, Parts, concatenate_groups
from dali_cosmo._catalog.scan.groups import Group, LabelPart
from dali_cosmo._errors import SpecError, short_repr
from dali_cosmo._spec.keys import LabelKeys
from dali_cosmo._spec.steps import Clip, FillNan, Only, Step, apply_all

_MOST_ROUNDING = 0.01  # of a column's range
_FLOAT64_NOISE = 1e-13  # a column that varies by less than this share of its size is constant
_ALL_WHOLE_FROM = 2**53  # from here on every float64 is a whole number


class DeliveredValues(NamedTuple):
    """A label's values as batches hold them. `LabelTable` explains the attributes."""

    values: Array
    num_classes: int | None
    is_packed: bool


def convert_label(
    name: str, label: LabelKeys, groups: Sequence[Group], parts_by_group: Sequence[Parts]
) -> DeliveredValues:
    """Concatenate the stored rows of all groups, and convert them as the label's keys ask."""
    stored_parts = _list_stored_parts(name, label, groups)
    is_classified = bool(label.bin or label.classes)
    if is_classified:
        parts_by_group = classify(name, label, groups, parts_by_group)
    values = concatenate_groups(parts_by_group)

    holds_integers = is_classified or all(part.holds_integers for part in stored_parts)
    if holds_integers and values.dtype.kind == "f" and np.isnan(values).any():
        holds_integers = False  # missing ones have become NaN
    num_classes = None
    if holds_integers and values.size and values.min() >= 0:
        num_classes = len(label.classes) if label.classes else int(values.max()) + 1

    if label.normalize:
        _require_fitting_steps(name, label, values)
        values = apply_all(label.steps, values)
        holds_integers = False
    return DeliveredValues(
        values=_cast(name, label, values, holds_integers),
        num_classes=num_classes,
        is_packed=any(part.table.is_packed for part in stored_parts),
    )


def _list_stored_parts(name: str, label: LabelKeys, groups: Sequence[Group]) -> list[LabelPart]:
    """List all that a label is read from. Without time, it comes from a join's first file alone."""
    is_timed = label.has_time
    parts = []
    for group in groups:
        if is_timed and group.segments:
            for segment in group.segments:
                parts += segment.labels[name]
        else:
            parts += group.labels[name]
    return parts


def _require_fitting_steps(name: str, label: LabelKeys, values: Array) -> None:
    """Require each step of `normalize` to have one number for all columns, or one for each."""
    num_columns = values.shape[-1] if values.ndim > 1 else 1
    for entry, step in zip(label.normalize, label.steps, strict=True):
        if isinstance(step, Only) and not step.fits(values.shape[1:]):
            remedy = "They count from 0."
            if values.ndim == 1:
                remedy = "It is a single number, so list its steps without `only`."
            raise SpecError(
                f"labels.{name}.normalize: `only` names the columns {step.columns}, but the label "
                f"has {num_columns}. {remedy}"
            )
        if step.channels not in (1, num_columns):
            raise SpecError(
                f"labels.{name}.normalize: {short_repr(entry)} has numbers for {step.channels} "
                f"columns, but the label has {num_columns}. Give one number, or {num_columns}."
            )


def _cast(name: str, label: LabelKeys, values: Array, holds_integers: bool) -> Array:
    """Cast to the label's `dtype`, or else to int64 or float32. Raise if a value would be lost."""
    default_dtype = "int64" if holds_integers else "float32"
    dtype = np.dtype(label.dtype or default_dtype)
    with np.errstate(all="ignore"):
        delivered = values.astype(dtype, order="C")
    if dtype.kind == "f":
        is_lost = np.isinf(delivered) & np.isfinite(values)
    else:
        is_lost = delivered != values
    if is_lost.any():
        value = values[is_lost][0]
        if holds_integers:
            value = int(value)
        raise SpecError(
            f"labels.{name}.dtype: {dtype} cannot hold the value {value}. "
            "Choose another `dtype`, or normalise the label."
        )
    is_narrowed_unasked = dtype.kind == "f" and not label.dtype and values.itemsize > dtype.itemsize
    if is_narrowed_unasked:
        _require_harmless_rounding(name, label, values, delivered)
    return delivered


def _require_harmless_rounding(
    name: str, label: LabelKeys, values: Array, delivered: Array
) -> None:
    """Refuse to round a column of whole numbers, or one that differs only in its last digits.

    The first are often identifiers, and the second times that count from a distant origin.
    """
    table_shape = (len(values), math.prod(values.shape[1:]))
    exact = values.reshape(table_shape)
    rounded = delivered.reshape(table_shape)
    is_finite = np.isfinite(exact)
    with np.errstate(all="ignore"):
        errors = np.where(is_finite, abs(rounded - exact), 0)
        highest = exact.max(axis=0, where=is_finite, initial=-np.inf)
        lowest = exact.min(axis=0, where=is_finite, initial=np.inf)
    magnitude = np.maximum(highest, -lowest)
    spread = highest - lowest

    is_harmful = (spread > _FLOAT64_NOISE * magnitude) & (errors > _MOST_ROUNDING * spread)
    is_whole_column = (exact == exact.round()).all(axis=0, where=is_finite)
    if exact.dtype != EXACT:
        is_whole_column &= magnitude < _ALL_WHOLE_FROM
    is_harmful |= is_whole_column & _keeps_stored_numbers(label.steps, values.shape[1:]).ravel()
    is_harmful &= errors > 0
    if is_harmful.any():
        raise SpecError(
            f"labels.{name}.dtype: float32 would turn {exact[is_harmful][0]:.17g} into "
            f"{rounded[is_harmful][0]:.17g}. Write `dtype: float64` or `int64` to keep it, or "
            "`dtype: float32` to allow that; or `standardize` the label."
        )


def _keeps_stored_numbers(steps: Sequence[Step], shape: tuple[int, ...]) -> Array:
    """Mark the columns that the steps at most clip or fill."""
    is_kept = np.ones(shape, bool)
    for step in steps:
        if isinstance(step, Only):
            is_kept[..., step.columns] &= _keeps_stored_numbers(step.steps, ())
        elif not isinstance(step, Clip | FillNan):
            is_kept[...] = False
    return is_kept
