"""`Samples`: the NumPy view of a split."""

import functools
import operator
import os
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np

from dali_cosmo._catalog.catalog import Catalog, Location, build_catalog
from dali_cosmo._engines.fused import FusedField
from dali_cosmo._errors import SpecError, suggest
from dali_cosmo._feed.windows import Place, WindowReader
from dali_cosmo._feed.workers import Workers
from dali_cosmo._hdf5.reader import Reader
from dali_cosmo._spec.spec import SpecLike, schema_of


class Samples:
    """A split's samples in their region and layout, normalised; no crop, symmetry or dropout."""

    __module__ = "dali_cosmo"

    def __init__(self, spec: SpecLike, split: str = "train") -> None:
        self._catalog = build_catalog(schema_of(spec), split)
        self._process = os.getpid()

    def __len__(self) -> int:
        return len(self._catalog)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        number = self._inside(index)
        if self._process != os.getpid():  # a fork may have caught the reader's locks held
            self._process = os.getpid()
            self.__dict__.pop("_fields", None)
        place = Place(*self._catalog.find(number), [0] * len(self._catalog.geometry.axes))
        sample = {}
        for field in self._fields:
            [slot] = field.slots
            sample[slot.name] = np.empty(slot.shape, slot.dtype)
            field.write({slot.name: sample[slot.name][None]}, 0, place, symmetry=0)
        for name, table in self._catalog.labels.items():
            sample[name] = table.values[number].copy()
        return sample

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def locate(self, index: SupportsIndex) -> Location:
        """The `file`, `dataset` (of the first field) and `row` where a sample is stored."""
        return self._catalog.locate(self._inside(index))

    def num_classes(self, label: str) -> int:
        """How many classes a label has, counted before `select` and fractions take their part."""
        labels = self._catalog.labels
        if label not in labels:
            raise SpecError(f"num_classes: there is no label {label!r}. {suggest(label, labels)}")
        if (count := labels[label].num_classes) is None:
            raise SpecError(
                f"num_classes: {label!r} does not hold class numbers. Give it `bin` or `classes`."
            )
        return count

    def __getstate__(self) -> dict[str, Catalog | int]:
        return {"_catalog": self._catalog, "_process": self._process}

    def _inside(self, index: SupportsIndex) -> int:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no sample {number}: the split has {len(self)}.")
        return number % len(self)

    @functools.cached_property
    def _fields(self) -> list[FusedField]:
        reader, geometry = Reader(), self._catalog.geometry.uncropped()
        return [
            FusedField(form, geometry, WindowReader(form, geometry, reader, Workers(0), 1))
            for form in self._catalog.fields.values()
        ]
