"""Batches without 64-bit numbers, which JAX by default would cut to 32 bits without a word."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from dali_cosmo._arrays import ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._errors import SpecError

_INT32 = np.iinfo(np.int32)


def narrowed(array_specs: Mapping[str, ArraySpec], catalog: Catalog) -> dict[str, ArraySpec]:
    """With int32 for the labels and draws whose every value fits it."""
    values: dict[str, ArrayLike] = {
        "index": [len(catalog)],
        "origin": [axis.cells.stop for axis in catalog.geometry.space],
        "symmetry": [-1, 1],
        **{name: table.values for name, table in catalog.labels.items()},
    }
    return dict(array_specs) | {
        name: array_specs[name]._replace(dtype=_INT32.dtype)
        for name, own in values.items()
        if array_specs[name].dtype == np.int64
        and _INT32.min <= np.min(own, initial=0)
        and np.max(own, initial=0) <= _INT32.max
    }


def require_narrow(outputs: Iterable[ArraySpec]) -> None:
    for name, _, dtype in outputs:
        if dtype.itemsize == 8:
            raise SpecError(
                f"{name!r} is {dtype}, which JAX would cut to 32 bits. Call "
                "jax.config.update('jax_enable_x64', True) before building the loader, give it a "
                "32-bit `dtype`, or leave it out of `outputs`."
            )
