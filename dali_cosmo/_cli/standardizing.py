"""Chooses, and checks, the numbers of a `standardize` step for a field with vectors or tensors.

A symmetry negates components and moves them between channels. Standardised values stay
standardised only if the channels that trade places have the same statistics.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.components import Components
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._spec.steps import Affine
from dali_cosmo._spec.yaml_file import to_yaml

_DIGITS_OF_STD = 6
_MAX_MEAN_SHIFT = 0.25  # in standard deviations
_MAX_STD_RATIO = 1.25


def make_standardize_step(
    all_components: Sequence[Components], channel_means: Array, channel_stds: Array
) -> dict[str, Any]:
    """Make a `standardize` step, as a spec writes it, whose numbers no symmetry would change.

    A scalar channel keeps its own mean and std. The channels of one vector or tensor share one std
    and get the mean 0, save that a tensor's diagonal shares one mean.
    """
    means = channel_means.copy()
    stds = channel_stds.copy()
    for components in all_components:
        channels = list(components.channels)
        diagonal = list(components.diagonal)
        means[channels] = 0
        if diagonal:
            means[diagonal] = channel_means[diagonal].mean()
        # The spread about the new means is wider than that about each channel's own.
        variances = stds[channels] ** 2 + (channel_means - means)[channels] ** 2
        stds[channels] = np.sqrt(variances.mean())
    stds[stds == 0] = 1

    # Enough digits to place the mean within a millionth of the spread.
    digits = _DIGITS_OF_STD + np.log10(np.maximum(abs(means) / stds, 1)).astype(int)
    return {"standardize": {"mean": _round(means, digits), "std": _round(stds, digits)}}


def _round(values: Array, digits: Array) -> float | list[float]:
    """Round each value to its number of significant digits. A lone value loses its list."""
    rounded = [float(f"{value:.{count}g}") for value, count in zip(values, digits, strict=True)]
    if len(rounded) == 1:
        return rounded[0]
    return rounded


def check_standardize_steps(catalog: Catalog) -> Iterator[str]:
    """Warn of each `standardize` step whose numbers show that the data lacks the symmetry."""
    for field in catalog.fields.values():
        if not field.components:
            continue
        field_keys = catalog.schema.fields[field.name]
        for written_step, step in zip(field_keys.normalize, field_keys.steps, strict=True):
            if isinstance(step, Affine) and "standardize" in written_step:
                yield from _check_step(field, step)


def _check_step(field: Field, step: Affine) -> Iterator[str]:
    # The step computes (value - mean) * gain, so the gain is 1 / std.
    mean, gain, _ = step.parameters
    means = np.broadcast_to(mean, len(field.cutout_channels))
    gains = np.broadcast_to(gain, len(field.cutout_channels))
    channels = _find_mismatched_channels(field, means, gains)
    if not channels:
        return
    stds = 1 / gains
    better_step = make_standardize_step(field.components, means, stds)
    yield (
        f"{field.name}: by its `standardize` step, the data lacks this `symmetry`. "
        f"Channels {channels} have the means {_format_numbers(means[channels])} and spreads "
        f"{_format_numbers(stds[channels])}, but are negated or change places, so they would not "
        "arrive standardised. Drop the symmetry, or share the numbers: "
        f"{to_yaml(better_step, on_one_line=True).strip()}"
    )


def _find_mismatched_channels(field: Field, means: Array, gains: Array) -> list[int]:
    """The channels that some symmetry fills with values of a clearly different mean or spread."""
    is_mismatched = np.zeros(len(field.cutout_channels), bool)
    for symmetry in field.geometry.symmetries:
        cutout_channels, signs = field.channels_under(symmetry)
        sources = [field.cutout_channels.index(channel) for channel in cutout_channels]
        is_mismatched |= abs(means[sources] * signs - means) * gains > _MAX_MEAN_SHIFT
        is_mismatched |= abs(np.log(gains[sources] / gains)) > np.log(_MAX_STD_RATIO)
    return list(np.flatnonzero(is_mismatched).tolist())


def _format_numbers(values: Array) -> str:
    return ", ".join(f"{value:.3g}" for value in values)
