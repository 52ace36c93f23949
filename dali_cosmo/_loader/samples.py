"""`Samples`: the NumPy view of a split."""

import functools
import operator
import os
from collections.abc import Iterator
from typing import Any, SupportsIndex

from dali_cosmo._arrays import Slot
from dali_cosmo._catalog.catalog import Catalog, Location, build_catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.overlap import overlapping
from dali_cosmo._errors import SpecError, suggest
from dali_cosmo._host.fused import FusedFields
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.open_files import forget_changed_files
from dali_cosmo._read.reader import Reader
from dali_cosmo._spec.spec import SpecLike, schema_of
from dali_cosmo._spec.values import SPACE


class Samples:
    """A split's samples, each as a dict of NumPy arrays: `Samples("spec.yaml", "val")[0]["x"]`.

    They are cut to the region, normalised and laid out as a loader's are, but have no crop,
    symmetry or dropout.
    """

    __module__ = "dali_cosmo"

    def __init__(self, spec: SpecLike, split: str = "train") -> None:
        forget_changed_files()
        self._catalog = build_catalog(schema_of(spec), split)
        self._process = os.getpid()

    def __len__(self) -> int:
        return len(self._catalog)

    def __repr__(self) -> str:
        catalog = self._catalog
        parts: list[Field | Slot] = [each.uncropped(SPACE) for each in catalog.fields.values()]
        parts += (table.slot(name) for name, table in catalog.labels.items())
        held = ", ".join(f"{part.name} {part.dtype}{list(part.shape)}" for part in parts)
        return f"<dali_cosmo.Samples of {catalog.split!r}: {len(self):,} samples; {held}>"

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        number = self._inside(index)
        if self._process != os.getpid():  # a fork may have caught the reader's locks held
            self._process = os.getpid()
            self.__dict__.pop("_fields", None)
        reader, fields = self._fields
        reader.files.make_checks_due()  # loaders recheck files each epoch, but there are none here
        draws = Draws.one(number, [0] * len(self._catalog.geometry.axes))
        read = {name: values for each in fields for name, values in each.one(draws).items()}
        sample = {name: read[name] for name in self._catalog.fields}
        for name in self._catalog.labels:
            sample[name] = self._catalog.label(name, draws.index)[0]
        return sample

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def locate(self, index: SupportsIndex) -> Location:
        """The `file`, `dataset`, `row` and first `frame` of a sample.

        Of several datasets, this names the first that best tells the samples apart.
        """
        return self._catalog.locate(self._inside(index))

    def num_classes(self, label: str) -> int:
        """How many classes a label has, counted before `select` and fractions narrow the split."""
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
    def _fields(self) -> tuple[Reader, list[FusedFields]]:
        catalog, reader = self._catalog, Reader(self._catalog.arrays, os.cpu_count() or 1)
        sets = overlapping([field.uncropped(SPACE) for field in catalog.fields.values()], catalog)
        return reader, [FusedFields(fields, catalog, reader, reader.workers) for fields in sets]
