"""Reads samples, and finds those that fail and the values that a number type would lose."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog, Location
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._cli.check import all_missing
from dali_cosmo._cli.field_reader import FieldReader, Subvolume
from dali_cosmo._cli.moments import Moments
from dali_cosmo._cli.terminal import track
from dali_cosmo._errors import DataError

_BLOCKS_IN_A_GLANCE = 24
_LABELS_AT_ONCE = 2**16
_FLOAT16 = np.finfo(np.float16)
_LAST_WHOLE_FLOAT16 = 2048


@dataclasses.dataclass
class Health:
    warnings: list[str] = dataclasses.field(default_factory=list)
    unreadable: dict[int, str] = dataclasses.field(default_factory=dict)
    not_finite: dict[int, str] = dataclasses.field(default_factory=dict)


class _Summary(NamedTuple):
    moments: Moments
    is_finite: bool  # whether all values stay finite in the delivered type


def examine(catalog: Catalog, is_deep: bool) -> Health:
    health = Health()
    for field in catalog.fields.values():
        _examine_field(catalog, field, is_deep, health)
    for name, table in catalog.labels.items():
        if not np.isfinite(table.values).all():
            bad = {index: catalog.locate(index) for index in _with_bad_label(catalog, name)}
            _note_not_finite(catalog, name, bad, health)
    return health


def _with_bad_label(catalog: Catalog, name: str) -> Iterator[int]:
    for first in range(0, len(catalog), _LABELS_AT_ONCE):
        index = np.arange(first, min(first + _LABELS_AT_ONCE, len(catalog)))
        is_finite = np.isfinite(catalog.label(name, index)).reshape(len(index), -1).all(1)
        yield from index[~is_finite].tolist()


def _summarise(field: Field, values: Array) -> _Summary:
    moments = Moments.of(values)
    limit = float(np.finfo(field.dtype).max) if field.dtype.kind == "f" else np.inf
    largest = max(moments.high.max(), -moments.low.min())
    return _Summary(moments, not moments.others.any() and largest <= limit)


def _examine_field(catalog: Catalog, field: Field, is_deep: bool, health: Health) -> None:
    blocks = FieldReader(catalog, field)
    count = (
        blocks.count_subvolumes()
        if is_deep
        else min(blocks.count_subvolumes(), _BLOCKS_IN_A_GLANCE)
    )
    total: Moments | None = None
    summarise = functools.partial(_summarise, field)
    suspects: list[Subvolume] = []
    for block, result in track(
        blocks.summarize(blocks.subvolumes(count), summarise), "Reading", count
    ):
        if not isinstance(result, DataError):
            total = result.moments.merged(total)
        if isinstance(result, DataError) or not result.is_finite:
            suspects += [block._replace(frames=range(at, at + 1)) for at in block.frames]
    # Read the suspect blocks again frame by frame, to tell which samples are affected.
    bad: dict[int, Location] = {}
    for block, result in blocks.summarize(suspects, summarise):
        for index in blocks.samples_overlapping(block):
            if isinstance(result, DataError):
                health.unreadable.setdefault(index, str(result))
            elif not result.is_finite:
                bad.setdefault(index, blocks.locate(block))
    causes = list(all_missing.causes(catalog, field, None if is_deep else _BLOCKS_IN_A_GLANCE))
    health.warnings += causes
    _note_not_finite(catalog, field.name, bad, health, is_explained=bool(causes))
    if total is not None and field.dtype in (np.float32, np.float16):
        health.warnings += _float16_losses(field, total)


def _note_not_finite(
    catalog: Catalog,
    name: str,
    bad: dict[int, Location],
    health: Health,
    is_explained: bool = False,
) -> None:
    places = {index: where.file + where.within for index, where in bad.items()}
    for index, place in places.items():
        health.not_finite.setdefault(index, f"{place}: NaN or infinity in {name}.")
    if places and not is_explained:
        health.warnings.append(
            f"{name} has NaN or infinity after normalising, in {len(places):,} of the "
            f"{catalog.split} samples read, first in {places[min(places)]}. If values are missing, "
            "end `normalize` with {fill_nan: 0}, or mask them in the loss. Other causes are the "
            "logarithm of a value that is not positive, and a value too large for the `dtype`."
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
    if is_float16 and field.cutout.dtype.kind in "iu" and not field.steps:
        losses[f"be rounded above {_LAST_WHOLE_FLOAT16}"] = largest > _LAST_WHOLE_FLOAT16
    for loss, is_lost in losses.items():
        if is_lost.any():
            yield (
                f"{field.name}: in float16{'' if is_float16 else ', as under mixed precision'}, "
                f"the values of channels {np.flatnonzero(is_lost).tolist()} would {loss} (they "
                f"reach {largest[is_lost].max():.3g}). Normalise them: see `dali-cosmo stats`."
            )
