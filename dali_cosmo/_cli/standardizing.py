"""The numbers of a `standardize` step that suit a field whose channels turn."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.components import Components
from dali_cosmo._spec.steps import Affine
from dali_cosmo._spec.yaml_file import to_yaml

_CLEAR_SHIFT, _CLEAR_RATIO = 0.25, 1.25  # of a channel's spread


def shared(turning: Sequence[Components], means: Array, stds: Array) -> dict[str, Any]:
    """From each channel's own mean and std: numbers that every symmetry leaves as they are."""
    mean, std = means.copy(), stds.copy()
    for components in turning:
        channels, diagonal = list(components.channels), list(components.diagonal)
        mean[channels] = 0
        mean[diagonal] = means[diagonal].sum() / max(1, len(diagonal))
        std[channels] = np.sqrt(np.mean(std[channels] ** 2 + (means - mean)[channels] ** 2))
    std[std == 0] = 1
    # Enough digits to place the mean within a millionth of the spread.
    digits = 6 + np.log10(np.maximum(abs(mean) / std, 1)).astype(int)
    rounded = {
        key: [float(f"{value:.{count}g}") for value, count in zip(values, digits, strict=True)]
        for key, values in (("mean", mean), ("std", std))
    }
    return {key: values if values[1:] else values[0] for key, values in rounded.items()}


def that_breaks_symmetry(catalog: Catalog) -> Iterator[str]:
    """A symmetry moves values between channels, which must then have the same statistics."""
    for field in (each for each in catalog.fields.values() if each.components):
        keys, count = catalog.schema.fields[field.name], len(field.picks)
        for entry, step in zip(keys.normalize, keys.steps, strict=True):
            if not (isinstance(step, Affine) and "standardize" in entry):
                continue
            mean, gain, _ = (np.broadcast_to(numbers, count) for numbers in step.numbers)
            is_off = np.zeros(count, bool)
            for symmetry in field.geometry.symmetries:
                picks, signs = field.channels_under(symmetry)
                partners = np.argsort(field.picks)[np.searchsorted(sorted(field.picks), picks)]
                is_off |= abs(mean[partners] * signs - mean) * gain > _CLEAR_SHIFT
                is_off |= abs(np.log(gain[partners] / gain)) > np.log(_CLEAR_RATIO)
            if is_off.any():
                channels = np.flatnonzero(is_off)
                means, stds = (
                    ", ".join(f"{n:.3g}" for n in each[channels]) for each in (mean, 1 / gain)
                )
                better = {"standardize": shared(field.components, mean, 1 / gain)}
                yield (
                    f"{field.name}: by its `standardize` step, the data lacks this `symmetry`. "
                    f"Channels {channels.tolist()} have the means {means} and spreads {stds}, but "
                    "are negated or change places, so they would not arrive standardised. Drop the "
                    f"symmetry, or share the numbers: {to_yaml(better, on_one_line=True).strip()}"
                )
