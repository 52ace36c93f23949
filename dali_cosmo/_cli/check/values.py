"""Reads a split's values, and finds unreadable samples, NaN, and values that float16 would lose."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog, Location
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._cli.check.all_missing import check_all_missing
from dali_cosmo._cli.field_reader import FieldReader, Subvolume
from dali_cosmo._cli.moments import Moments
from dali_cosmo._cli.terminal import track
from dali_cosmo._errors import DataError

_SUBVOLUMES_IN_A_QUICK_CHECK = 24
_LABELS_AT_ONCE = 2**16
_FLOAT16 = np.finfo(np.float16)
_LAST_EXACT_INTEGER_IN_FLOAT16 = 2048
_MIN_FLOAT16_STEPS_PER_STD = 8


@dataclasses.dataclass
class Findings:
    """What reading a split has shown. The dicts give the cause for each bad sample, by index."""

    warnings: list[str] = dataclasses.field(default_factory=list)
    unreadable: dict[int, str] = dataclasses.field(default_factory=dict)
    not_finite: dict[int, str] = dataclasses.field(default_factory=dict)

    def add_not_finite(self, name: str, locations: dict[int, Location]) -> None:
        """Note the samples in which the field or label `name` has NaN or infinity."""
        for index, location in locations.items():
            cause = f"{location.file}{location.within}: NaN or infinity in {name}."
            self.not_finite.setdefault(index, cause)


class _Summary(NamedTuple):
    """What is kept of one subvolume's values."""

    moments: Moments
    is_finite: bool  # whether all values stay finite in the delivered type


def examine_values(catalog: Catalog, is_deep: bool) -> Findings:
    """Read all labels, and a few parts of each field or, with `is_deep`, all of it."""
    findings = Findings()
    limit = None if is_deep else _SUBVOLUMES_IN_A_QUICK_CHECK
    for field in catalog.fields.values():
        _examine_field(catalog, field, limit, findings)
    for name, table in catalog.labels.items():
        if np.isfinite(table.values).all():
            continue
        locations = {index: catalog.locate(index) for index in _find_bad_labels(catalog, name)}
        findings.add_not_finite(name, locations)
        if locations:
            findings.warnings.append(_not_finite_warning(name, catalog.split, locations))
    return findings


def _find_bad_labels(catalog: Catalog, name: str) -> Iterator[int]:
    """Yield the index of each sample whose label has NaN or infinity."""
    for start in range(0, len(catalog), _LABELS_AT_ONCE):
        indices = np.arange(start, min(start + _LABELS_AT_ONCE, len(catalog)))
        values = catalog.label(name, indices).reshape(len(indices), -1)
        is_finite = np.isfinite(values).all(axis=1)
        yield from indices[~is_finite].tolist()


def _examine_field(catalog: Catalog, field: Field, limit: int | None, findings: Findings) -> None:
    """Read up to `limit` subvolumes of a field, and add what is wrong with them to `findings`."""
    reader = FieldReader(catalog, field)
    summarize = functools.partial(_summarize, field)

    total: Moments | None = None
    suspects: list[Subvolume] = []
    outcomes = reader.summarize(reader.subvolumes(limit), summarize)
    for subvolume, outcome in track(outcomes, "Reading", reader.count_subvolumes(limit)):
        if not isinstance(outcome, DataError):
            total = outcome.moments.merged_with(total)
        if isinstance(outcome, DataError) or not outcome.is_finite:
            for frame in subvolume.frames:
                suspects.append(subvolume._replace(frames=range(frame, frame + 1)))

    # The suspects are read again frame by frame, to tell which samples are affected.
    not_finite: dict[int, Location] = {}
    for subvolume, outcome in reader.summarize(suspects, summarize):
        for index in reader.samples_overlapping(subvolume):
            if isinstance(outcome, DataError):
                findings.unreadable.setdefault(index, str(outcome))
            elif not outcome.is_finite:
                not_finite.setdefault(index, reader.locate(subvolume))
    findings.add_not_finite(field.name, not_finite)

    # If every value counts as missing, that explains the NaN better than the general warning.
    all_missing_warnings = list(check_all_missing(catalog, field, limit))
    if all_missing_warnings:
        findings.warnings += all_missing_warnings
    elif not_finite:
        findings.warnings.append(_not_finite_warning(field.name, catalog.split, not_finite))
    if total is not None and field.dtype in (np.float32, np.float16):
        findings.warnings += _check_float16(field, total)


def _summarize(field: Field, values: Array) -> _Summary:
    moments = Moments.measure(values)
    largest_finite = float(np.finfo(field.dtype).max) if field.dtype.kind == "f" else np.inf
    overflows = moments.largest_magnitude.max() > largest_finite
    return _Summary(moments, is_finite=not (overflows or moments.non_finite_count.any()))


def _not_finite_warning(name: str, split: str, locations: dict[int, Location]) -> str:
    first = locations[min(locations)]
    return (
        f"{name} has NaN or infinity after normalising, in {len(locations):,} of the {split} "
        f"samples read, first in {first.file}{first.within}. If values are missing, end "
        "`normalize` with {fill_nan: 0}, or mask them in the loss. Other causes are the logarithm "
        "of a value that is not positive, and a value too large for the `dtype`."
    )


def _check_float16(field: Field, moments: Moments) -> Iterator[str]:
    """Warn of channels that float16 would spoil. Mixed precision makes it of float32 too."""
    is_float16 = field.dtype == np.float16
    largest = moments.largest_magnitude
    min_sharp_std = _MIN_FLOAT16_STEPS_PER_STD * float(_FLOAT16.eps) * abs(moments.mean)
    is_blurred = (moments.std > 0) & (moments.std < min_sharp_std)
    affected_by_loss = {
        "overflow": largest > float(_FLOAT16.max),
        "fade to zero": (largest > 0) & (largest < float(_FLOAT16.smallest_normal)),
        "blur, varying by too little for their size": is_blurred,
    }
    if is_float16 and field.cutout.dtype.kind in "iu" and not field.steps:
        last_exact = _LAST_EXACT_INTEGER_IN_FLOAT16
        affected_by_loss[f"be rounded above {last_exact}"] = largest > last_exact

    setting = "in float16" if is_float16 else "in float16, as under mixed precision"
    for loss, is_affected in affected_by_loss.items():
        if is_affected.any():
            channels = np.flatnonzero(is_affected).tolist()
            yield (
                f"{field.name}: {setting}, the values of channels {channels} would {loss} (they "
                f"reach {largest[is_affected].max():.3g}). Normalise them: see `dali-cosmo stats`."
            )
