"""Packed integers are sent as they are stored, and DALI unpacks them with each file's numbers.

It works in float64, as the read kernel does, so the values are the same bit for bit.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.overflow import limits_as_stored
from dali_cosmo._engines.dali.steering import Steering
from dali_cosmo._engines.dali.steps import cast
from dali_cosmo._formats.packing import Packing
from dali_cosmo._plan.plan import Draws

_SENT_AS_STORED = tuple(map(np.dtype, ("i1", "u1", "i2", "u2")))
_BEYOND_ALL = 2**17
_INWARDS = {"low": np.ceil, "high": np.floor}
_IS_VALID = {"low": operator.ge, "high": operator.le, "missing": operator.ne}


class Packed:
    def __init__(
        self, field: Field, catalog: Catalog, dtype: np.dtype[Any], packings: Sequence[Packing]
    ) -> None:
        """`packings` are those of `catalog.arrays_of(field.cutout)`."""
        cutout, self._catalog, self.dtype = field.cutout, catalog, dtype
        self._unpacked, used = cutout.dtype, cutout.datasets
        datasets = integers([used.index(dataset) for dataset, _ in cutout.channels])
        self._datasets = datasets[field.turned_channels[0]]  # by symmetry and delivered channel
        self._numbers = {  # by group and dataset
            key: numbers.reshape(-1, len(used)) for key, numbers in _numbers_of(packings).items()
        }

    def as_stored(self, field: Field) -> Field:
        """The field as the host reads it. With no steps, nothing is watched for overflow."""
        cutout = dataclasses.replace(field.cutout, dtype=self.dtype, is_raw=True)
        return dataclasses.replace(field, cutout=cutout, steps=(), dtype=np.dtype("f8"))

    def can_overflow(self, field: Field) -> bool:
        if (limits := limits_as_stored(field)) is None:
            return False
        stored = np.reshape([np.iinfo(self.dtype).min, np.iinfo(self.dtype).max], (2, 1, 1))
        ends = stored * self._numbers.get("scale", 1.0) + self._numbers.get("offset", 0.0)
        ends = np.broadcast_to(ends, (*ends.shape[:2], self._datasets.max() + 1))
        least, most = (each((0, 1))[self._datasets] for each in (ends.min, ends.max))
        return not ((limits[0] < least) & (most < limits[1])).all()

    def steer(self, steering: Steering, shape: Sequence[int]) -> None:
        """`shape` is that of one number for each channel."""
        for key, numbers in self._numbers.items():
            steering.add(
                key, np.zeros(shape, numbers.dtype), functools.partial(self._column, key, shape)
            )

    def unpack(self, stored: Any, inputs: Mapping[str, Any], steering: Steering) -> Any:
        numbers = {key: inputs[steering[key]] for key in self._numbers}
        node, dtype = stored, self.dtype
        for key, apply in (("scale", operator.mul), ("offset", operator.add)):
            if key in numbers:
                node, dtype = apply(node, numbers.pop(key)), np.dtype("f8")
        node = cast(node, dtype, self._unpacked)
        tests = [_IS_VALID[key.split()[0]](stored, number) for key, number in numbers.items()]
        # DALI has no `where`, but 0 / False is NaN.
        return node - 0.0 / functools.reduce(operator.and_, tests) if tests else node

    def _column(self, key: str, shape: Sequence[int], draws: Draws) -> Array:
        groups = self._catalog.group[self._catalog.windows_of(draws.index)[0]]
        numbers: Array = self._numbers[key][groups[:, None], self._datasets[draws.symmetry]]
        return numbers.reshape(-1, *shape)


def packed_of(field: Field, catalog: Catalog) -> Packed | None:
    """None unless all its datasets hold one small integer type, and no value can overflow."""
    if field.dtype.kind != "f" or field.cutout.dtype.kind != "f":
        return None
    kinds = catalog.holders_of(field.cutout)
    dtype, *others = {(each.packing or Packing()).type_of(each.dtype) for each in kinds}
    if others or dtype not in _SENT_AS_STORED:
        return None
    arrays = catalog.arrays_of(field.cutout)
    if any(array.sources for array in arrays):  # each source may have numbers of its own
        return None
    packed = Packed(field, catalog, dtype, [array.packing or Packing() for array in arrays])
    return None if packed.can_overflow(field) else packed


def _numbers_of(packings: Sequence[Packing]) -> dict[str, Array]:
    """A column for each number that does something in some file."""
    found = {}
    for key in ("scale", "offset", "low", "high"):
        column = np.array([getattr(packing, key) for packing in packings], np.float64)
        if (column != getattr(Packing(), key)).any():
            found[key] = _whole(_INWARDS[key](column)) if key in _INWARDS else column
    for at in range(max(len(packing.missing) for packing in packings)):
        column = np.array([(*each.missing[at:], np.nan)[0] for each in packings], np.float64)
        found[f"missing {at}"] = _whole(np.where(column == np.rint(column), column, np.inf))
    return found


def _whole(numbers: Array) -> Array:
    """DALI compares a negative integer with a float wrongly, so these are integers too."""
    return numbers.clip(-_BEYOND_ALL, _BEYOND_ALL).astype(np.int32)
