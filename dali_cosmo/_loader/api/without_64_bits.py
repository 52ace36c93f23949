"""Keeps 64-bit numbers out of batches for JAX, which by default cuts them to 32 bits silently.

Integers become int32 where that loses nothing. Any other 64-bit output is refused.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from dali_cosmo._arrays import ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._errors import SpecError

_INT32 = np.iinfo(np.int32)
_BYTES_IN_64_BITS = 8


def use_int32_where_it_fits(
    array_specs: Mapping[str, ArraySpec], catalog: Catalog
) -> dict[str, ArraySpec]:
    """Return the specs with int32 in the place of int64, wherever every value fits in it.

    That concerns the labels, and the outputs `index`, `origin` and `symmetry`.
    """
    # For each array: all of its values, or at least their bounds.
    values_by_name: dict[str, ArrayLike] = {
        "index": [len(catalog)],
        "origin": [axis.region.stop for axis in catalog.geometry.space],
        "symmetry": [-1, 1],  # a matrix that swaps and flips axes
    }
    for name, table in catalog.labels.items():
        values_by_name[name] = table.values

    new_specs = dict(array_specs)
    for name, values in values_by_name.items():
        if array_specs[name].dtype == np.int64 and _fit_in_int32(values):
            new_specs[name] = array_specs[name]._replace(dtype=_INT32.dtype)
    return new_specs


def require_no_64_bits(outputs: Iterable[ArraySpec]) -> None:
    """Raise a SpecError for the first output that has a 64-bit type."""
    for output in outputs:
        if output.dtype.itemsize == _BYTES_IN_64_BITS:
            raise SpecError(
                f"{output.name!r} is {output.dtype}, which JAX would cut to 32 bits. Call "
                "jax.config.update('jax_enable_x64', True) before building the loader, give it a "
                "32-bit `dtype` (in `map_sample`, with `astype`), or leave it out of `outputs`."
            )


def _fit_in_int32(values: ArrayLike) -> bool:
    lowest = np.min(values, initial=0)  # `initial` allows for no values at all
    highest = np.max(values, initial=0)
    return bool(lowest >= _INT32.min and highest <= _INT32.max)
