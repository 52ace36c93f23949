"""Lets the engines unpack packed integers (CF's `scale_factor`, `add_offset` and missing values).

Such a field is read and moved as it is stored, which is fewer bytes. It is unpacked just before its
normalisation steps, each sample with the numbers of its own file. Both engines do so in float64, as
the reader does with `Packing.unpack`, so the values are the same bit for bit whoever unpacks them.
"""

import dataclasses
import operator
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.checks.overflow import compute_stored_limits
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._formats.packing import Packing
from dali_cosmo._sampling.plan import Draws

# The operations that unpack a value, in their order. Each has one operand, from the value's file.
SCALINGS = {"scale": operator.mul, "offset": operator.add}
# These compare the stored value with the operand. One that fails any of them becomes NaN.
VALIDITY_TESTS = {"low": operator.ge, "high": operator.le, "missing": operator.ne}

_SMALL_INTEGER_TYPES = [np.dtype(name) for name in ("i1", "u1", "i2", "u2")]
_UNREACHABLE = 2**17  # no value of those types is as large


class PackingTable:
    """The operations that unpack one field, and their operands for each file and dataset."""

    def __init__(
        self, field: Field, catalog: Catalog, stored_dtype: np.dtype[Any], packings: list[Packing]
    ) -> None:
        """`packings` are those of the datasets that the field reads: by group, then dataset.

        A group is the catalog's (the samples of one file, match or join), not HDF5's.
        """
        self._catalog = catalog
        self.stored_dtype = stored_dtype
        operations = _list_operations(packings)
        self.operations = tuple(name for name, _ in operations)

        cutout = field.cutout
        datasets = cutout.dataset_numbers
        num_groups = len(cutout.field_datasets.array_numbers)
        self._operands = np.empty((num_groups, len(datasets), len(operations)))
        for number, (_, operands) in enumerate(operations):
            self._operands[:, :, number] = operands.reshape(num_groups, len(datasets))

        dataset_of_channel = int64_array(
            [datasets.index(dataset) for dataset, _ in cutout.channels]
        )
        # Indexed [symmetry, delivered channel], since a symmetry may exchange channels.
        cutout_channels, _signs = field.channels_by_symmetry
        self._datasets = dataset_of_channel[cutout_channels]

    def read_as_stored(self, field: Field) -> Field:
        """The same field, with a cutout that holds the packed integers and not their values."""
        cutout = dataclasses.replace(
            field.cutout, dtype=self.stored_dtype, unpacks_to=field.cutout.dtype
        )
        return dataclasses.replace(field, cutout=cutout)

    def operands_for(self, draws: Draws) -> Array:
        """A batch's operands, indexed [row, delivered channel, operation]."""
        groups = self._catalog.groups_of(draws.index)
        datasets = self._datasets[draws.symmetry]
        return np.asarray(self._operands[groups[:, None], datasets])

    def can_overflow(self, field: Field) -> bool:
        """Whether some integer, in some file, would unpack to a value outside the safe range.

        That is the range of values that `field`'s steps and delivered type take without overflow.
        """
        limits = compute_stored_limits(field)
        if limits is None:
            return False
        safe_low, safe_high = limits
        num_groups, num_datasets, _ = self._operands.shape
        integer_range = np.iinfo(self.stored_dtype)
        extremes = np.empty((num_groups, num_datasets, 2))
        extremes[:, :] = [integer_range.min, integer_range.max]
        for number, operation in enumerate(self.operations):
            if operation in SCALINGS:
                extremes = SCALINGS[operation](extremes, self._operands[:, :, number, None])
        lowest = extremes.min(axis=(0, 2))[self._datasets]
        highest = extremes.max(axis=(0, 2))[self._datasets]
        is_safe = (safe_low < lowest) & (highest < safe_high)
        return not is_safe.all()


def make_packing_table(field: Field, catalog: Catalog) -> PackingTable | None:
    """Make a field's table, if the engine is to unpack it. Otherwise the reader does, if need be.

    The engine does so if all datasets hold one type of 8- or 16-bit integer, and some are packed.
    """
    # Stored integers give a cutout of floats only if some are packed, so this tests for that too.
    if field.dtype.kind != "f" or field.cutout.dtype.kind != "f":
        return None
    packings = []
    stored_dtypes = set()
    for array in catalog.datasets_read_by(field.cutout):
        if array.sources:  # the sources of a virtual dataset may each have numbers of their own
            return None
        packing = array.packing or Packing()
        stored_dtype = packing.value_type(array.dtype)
        stored_dtypes.add(stored_dtype)
        if stored_dtype not in _SMALL_INTEGER_TYPES or len(stored_dtypes) > 1:
            return None
        packings.append(packing)
    return PackingTable(field, catalog, stored_dtypes.pop(), packings)


def _list_operations(packings: list[Packing]) -> list[tuple[str, Array]]:
    """Each operation that does something in some file, with its operand for each of `packings`.

    The operands of the validity tests are made whole and finite, so that they fit an int32.
    """
    scales = np.array([packing.scale for packing in packings], np.float64)
    offsets = np.array([packing.offset for packing in packings], np.float64)
    lows = np.array([packing.low for packing in packings], np.float64)
    highs = np.array([packing.high for packing in packings], np.float64)
    operations = []
    if (scales != 1).any():
        operations.append(("scale", scales))
    if (offsets != 0).any():
        operations.append(("offset", offsets))
    if (lows != -np.inf).any():
        operations.append(("low", np.ceil(lows).clip(-_UNREACHABLE, _UNREACHABLE)))
    if (highs != np.inf).any():
        operations.append(("high", np.floor(highs).clip(-_UNREACHABLE, _UNREACHABLE)))

    # A file may have several values that mean "missing". Each takes an operation.
    for number in range(max(len(packing.missing) for packing in packings)):
        missing = np.array([_missing_value(packing, number) for packing in packings], np.float64)
        can_be_stored = (missing == np.rint(missing)) & (abs(missing) < _UNREACHABLE)
        operations.append(("missing", np.where(can_be_stored, missing, _UNREACHABLE)))
    return operations


def _missing_value(packing: Packing, number: int) -> float:
    """One of the values that mean "missing", or one that is never stored if there are too few."""
    if number < len(packing.missing):
        return packing.missing[number]
    return _UNREACHABLE
