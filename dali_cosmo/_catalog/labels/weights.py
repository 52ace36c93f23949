"""Computes each sample's weight: how often training visits it, relative to the others.

The spec's `weights` is an array, the name of a label, or `{balance: label}`.
"""

import math

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._errors import SpecError
from dali_cosmo._spec.weights import (
    ALL_ZERO_MESSAGE,
    VALID_WEIGHTS_HINT,
    Rates,
    first_invalid_weight,
    weighting_label,
)

_SAMPLES_AT_ONCE = 2**18  # bounds the memory that looking up their labels takes


def compute_weights(catalog: Catalog) -> Array | None:
    """Give a weight for each of the catalog's samples, or None if its split has no `weights`."""
    key, setting = catalog.schema.weights_of(catalog.split)  # `key` names it in errors
    if isinstance(setting, Rates):  # the spec gives the array itself
        if len(setting.numbers) != len(catalog):
            raise SpecError(
                f"{key}: has {len(setting.numbers):,} numbers, but {catalog.split} has "
                f"{len(catalog):,} samples. Give one for each, in the order of `Samples`."
            )
        return np.ascontiguousarray(setting.numbers)
    name = weighting_label(setting)
    if name is None:
        return None

    values = _look_up_label(catalog, key, name)
    is_balanced = isinstance(setting, dict)  # {balance: label}
    if is_balanced:
        missing = np.flatnonzero(np.isnan(values))
        bad_sample = int(missing[0]) if len(missing) else None
        requirement = "Each sample needs a class."
    else:
        bad_sample = first_invalid_weight(values)
        requirement = VALID_WEIGHTS_HINT
    if bad_sample is not None:
        raise SpecError(
            f"{key}: {name} is {values[bad_sample]} for sample {bad_sample}, in "
            f"{catalog.locate(bad_sample)}. {requirement} Change it with `normalize`, or leave "
            "such samples out with `keep`."
        )
    if is_balanced:
        return _balance_classes(values)
    if not values.any():
        raise SpecError(f"{key}: of the values of {name} in {catalog.split}, {ALL_ZERO_MESSAGE}")
    return values


def _look_up_label(catalog: Catalog, key: str, name: str) -> Array:
    """Give a label's value for every sample. It must be a single number."""
    array_spec = catalog.labels[name].array_spec(name)
    if math.prod(array_spec.shape) != 1:
        raise SpecError(
            f"{key}: {name} has shape {array_spec.shape}, but a weight needs one number for each "
            "sample. Add a label that takes one of its `columns`, or `frames`."
        )
    values = np.empty(len(catalog), array_spec.dtype)
    for start in range(0, len(values), _SAMPLES_AT_ONCE):
        stop = min(start + _SAMPLES_AT_ONCE, len(values))
        values[start:stop] = catalog.label(name, np.arange(start, stop)).ravel()
    return values


def _balance_classes(values: Array) -> Array:
    """Weigh each sample by 1 / the size of its class. Each distinct value is a class."""
    # Small integers can be counted as they are, which saves sorting them.
    are_small_integers = (
        values.dtype.kind == "i" and values.min() >= 0 and values.max() < len(values)
    )
    classes = values if are_small_integers else np.unique(values).searchsorted(values)
    weight_of_class = 1 / np.bincount(classes).clip(min=1)
    return np.asarray(weight_of_class[classes])
