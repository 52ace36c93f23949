"""Packed integers are read as they are stored, and unpacked last, with each file's own numbers.

Both engines work in float64, as `Packing.unpacked` does, so all give the same values bit for bit.
"""

import dataclasses
import operator
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.checks.overflow import limits_as_stored
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._formats.packing import Packing
from dali_cosmo._sampling.plan import Draws

# What each kind of number does, in this order. Those in `IS_VALID` test the stored value.
SCALINGS = {"scale": operator.mul, "offset": operator.add}
IS_VALID = {"low": operator.ge, "high": operator.le, "missing": operator.ne}

_READ_AS_STORED = tuple(map(np.dtype, ("i1", "u1", "i2", "u2")))
_BEYOND_ALL = 2**17


class Packed:
    def __init__(
        self, field: Field, catalog: Catalog, dtype: np.dtype[Any], packings: list[Packing]
    ) -> None:
        """`packings` are those of `catalog.arrays_of(field.cutout)`."""
        cutout, self._catalog, self.dtype = field.cutout, catalog, dtype
        columns = _columns(packings)
        used, self.kinds = cutout.datasets, tuple(kind for kind, _ in columns)
        table = np.reshape(
            [column for _, column in columns], (len(columns), len(cutout.stored.arrays), len(used))
        )
        self._table = np.moveaxis(table, 0, -1).copy()  # by group, dataset and kind
        datasets = integers([used.index(dataset) for dataset, _ in cutout.channels])
        self._datasets = datasets[
            field.channels_by_symmetry[0]
        ]  # by symmetry and delivered channel

    def as_stored(self, field: Field) -> Field:
        cutout = dataclasses.replace(field.cutout, dtype=self.dtype, unpacks_to=field.cutout.dtype)
        return dataclasses.replace(field, cutout=cutout)

    def numbers(self, draws: Draws) -> Array:
        """By row, delivered channel and kind."""
        groups = self._catalog.groups_of(draws.index)
        return np.asarray(self._table[groups[:, None], self._datasets[draws.symmetry]])

    def can_overflow(self, field: Field) -> bool:
        if (limits := limits_as_stored(field)) is None:
            return False
        stored = np.iinfo(self.dtype)
        ends = np.full((*self._table.shape[:2], 2), [stored.min, stored.max], np.float64)
        for at, kind in enumerate(self.kinds):
            ends = SCALINGS[kind](ends, self._table[..., at, None]) if kind in SCALINGS else ends
        least, most = (each((0, 2))[self._datasets] for each in (ends.min, ends.max))
        return not ((limits[0] < least) & (most < limits[1])).all()


def packed_of(field: Field, catalog: Catalog) -> Packed | None:
    """None unless all its datasets hold one small integer type, and some are packed."""
    if field.dtype.kind != "f" or field.cutout.dtype.kind != "f":
        return None
    packings, types = [], set()
    for array in catalog.arrays_of(field.cutout):
        packings.append(packing := array.packing or Packing())
        types.add(dtype := packing.type_of(array.dtype))
        # The sources of a virtual dataset may each have numbers of their own.
        if array.sources or dtype not in _READ_AS_STORED or len(types) > 1:
            return None
    return Packed(field, catalog, types.pop(), packings)


def _columns(packings: list[Packing]) -> list[tuple[str, Array]]:
    """Each number that does something in some file. Those that test a value are made whole."""
    columns = []
    for kind, inwards in (("scale", None), ("offset", None), ("low", np.ceil), ("high", np.floor)):
        column = np.array([getattr(packing, kind) for packing in packings], np.float64)
        if (column != getattr(Packing(), kind)).any():
            columns.append(
                (kind, inwards(column).clip(-_BEYOND_ALL, _BEYOND_ALL) if inwards else column)
            )
    for at in range(max(len(packing.missing) for packing in packings)):
        column = np.array([(*each.missing[at:], np.nan)[0] for each in packings], np.float64)
        is_possible = (column == np.rint(column)) & (abs(column) < _BEYOND_ALL)
        columns.append(("missing", np.where(is_possible, column, _BEYOND_ALL)))
    return columns
