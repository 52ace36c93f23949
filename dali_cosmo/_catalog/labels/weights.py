"""Each sample's weight: how often training visits it, relative to the others."""

import math

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._errors import SpecError
from dali_cosmo._spec.weights import ALL_ZERO, FIT_WEIGHTS, Rates, first_unfit, label_in

_AT_ONCE = 2**18


def weights_of(catalog: Catalog) -> Array | None:
    key, given = catalog.schema.weights_of(catalog.split)
    if isinstance(given, Rates):
        if len(given.numbers) != len(catalog):
            raise SpecError(
                f"{key}: has {len(given.numbers):,} numbers, but {catalog.split} has "
                f"{len(catalog):,} samples. Give one for each, in the order of `Samples`."
            )
        return np.ascontiguousarray(given.numbers)
    if (name := label_in(given)) is None:
        return None
    values, is_balanced = _values_of(catalog, key, name), isinstance(given, dict)
    if (
        at := first_unfit(np.where(np.isnan(values), -1, 0) if is_balanced else values)
    ) is not None:
        raise SpecError(
            f"{key}: {name} is {values[at]} for sample {at}, in {catalog.locate(at)}. "
            f"{'Each sample needs a class.' if is_balanced else FIT_WEIGHTS} Change it with "
            "`normalize`, or leave such samples out with `keep`."
        )
    if is_balanced:
        is_numbered = values.dtype.kind == "i" and 0 <= values.min() <= values.max() < len(values)
        classes = values if is_numbered else np.unique(values).searchsorted(values)
        return np.asarray((1 / np.bincount(classes).clip(min=1))[classes])
    if not values.any():
        raise SpecError(f"{key}: of the values of {name} in {catalog.split}, {ALL_ZERO}")
    return values


def _values_of(catalog: Catalog, key: str, name: str) -> Array:
    array_spec = catalog.labels[name].array_spec(name)
    if math.prod(array_spec.shape) != 1:
        raise SpecError(
            f"{key}: {name} has shape {array_spec.shape}, but a weight needs one number for each "
            "sample. Add a label that takes one of its `columns`, or `frames`."
        )
    values = np.empty(len(catalog), array_spec.dtype)
    for start in range(0, len(values), _AT_ONCE):
        own = values[start : start + _AT_ONCE]
        own[:] = catalog.label(name, np.arange(start, start + len(own))).ravel()
    return values
