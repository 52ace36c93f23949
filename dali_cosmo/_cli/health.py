"""Reads samples, and finds those that fail and the values that a number type would lose."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._cli.moments import Moments
from dali_cosmo._cli.terminal import track
from dali_cosmo._cli.values import Blocks, measure
from dali_cosmo._errors import DataError

_BLOCKS_IN_A_GLANCE = 24
_FLOAT16 = np.finfo(np.float16)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_LAST_WHOLE_FLOAT16 = 2048


@dataclasses.dataclass
class Health:
    warnings: list[str] = dataclasses.field(default_factory=list)
    unreadable: dict[int, str] = dataclasses.field(default_factory=dict)
    not_finite: dict[int, str] = dataclasses.field(default_factory=dict)


class _Summary(NamedTuple):
    moments: Moments
    is_finite: bool  # in the delivered type


def examine(catalog: Catalog, is_deep: bool) -> Health:
    health = Health()
    for field in catalog.fields.values():
        _examine_field(catalog, field, is_deep, health)
    for name, table in catalog.labels.items():
        bad = np.flatnonzero(~np.isfinite(table.values).reshape(len(catalog), -1).all(1))
        _note_not_finite(catalog, name, bad.tolist(), health)
    return health


def _summarise(field: Field, values: Array) -> _Summary:
    moments = Moments.of(values)
    limit = float(_FLOAT16.max) if field.dtype == np.float16 else _FLOAT32_MAX
    largest = max(moments.high.max(), -moments.low.min())
    return _Summary(moments, not moments.others.any() and largest <= limit)


def _examine_field(catalog: Catalog, field: Field, is_deep: bool, health: Health) -> None:
    blocks = Blocks(catalog, field)
    count = len(blocks) if is_deep else min(len(blocks), _BLOCKS_IN_A_GLANCE)
    total: Moments | None = None
    bad: dict[int, None] = {}
    results = measure(blocks.spread(count), functools.partial(_summarise, field))
    for block, result in track(results, "Reading", count):
        if isinstance(result, DataError):
            health.unreadable.setdefault(block.index, str(result))
            continue
        total = result.moments.merged(total)
        if not result.is_finite:
            bad[block.index] = None
    _note_not_finite(catalog, field.name, list(bad), health)
    if total is not None and field.dtype.kind == "f":
        health.warnings += _float16_losses(field, total)


def _note_not_finite(catalog: Catalog, name: str, indices: list[int], health: Health) -> None:
    def where(index: int) -> str:
        file, _, row = catalog.locate(index)
        return file if row is None else f"{file}, row {row}"

    for index in indices:
        health.not_finite.setdefault(index, f"{where(index)}: NaN or infinity in {name}.")
    if indices:
        health.warnings.append(
            f"{name} has NaN or infinity after normalising, in {len(indices):,} of the "
            f"{catalog.split} samples read, first in {where(indices[0])}. It may be stored so, be "
            "too large for the `dtype` (add a `scale` step), or come from a logarithm."
        )


def _float16_losses(field: Field, total: Moments) -> Iterator[str]:
    is_float16 = field.dtype == np.float16
    largest = np.maximum(total.high, -total.low)
    losses = {
        "overflow": largest > float(_FLOAT16.max),
        "fade to zero": (largest > 0) & (largest < float(_FLOAT16.smallest_normal)),
        "blur, varying by too little for their size": (total.std > 0)
        & (total.std < 8 * float(_FLOAT16.eps) * abs(total.mean)),
    }
    if is_float16 and field.window_dtype.kind in "iu" and not field.steps:
        losses[f"be rounded above {_LAST_WHOLE_FLOAT16}"] = largest > _LAST_WHOLE_FLOAT16
    for loss, is_lost in losses.items():
        if is_lost.any():
            yield (
                f"{field.name}: in float16{'' if is_float16 else ', as under mixed precision'}, "
                f"the values of channels {np.flatnonzero(is_lost).tolist()} would {loss} (they "
                f"reach {largest[is_lost].max():.3g}). Normalise them: see `dali-cosmo stats`."
            )
