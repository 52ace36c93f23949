"""Lets the fused engine's kernels swap the bytes of big-endian values, such as those of FITS.

They do so in registers. The reader would need a copy of its own for that.
"""

import dataclasses

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field


def read_swapped_if_possible(field: Field, catalog: Catalog) -> Field:
    """The field with a cutout that `is_swapped`, if swapping is all that its datasets need."""
    cutout = field.cutout
    swapped_dtype = cutout.dtype.newbyteorder()
    if swapped_dtype.isnative:  # as it is for single bytes
        return field
    # The few examples come first, since they spare most specs the look at every dataset.
    for arrays_of in (catalog.storage_examples_of, catalog.datasets_read_by):
        if any(array.dtype != swapped_dtype or array.packing for array in arrays_of(cutout)):
            return field
    return dataclasses.replace(field, cutout=dataclasses.replace(cutout, is_swapped=True))
