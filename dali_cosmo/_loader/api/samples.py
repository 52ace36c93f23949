"""`Samples`: the NumPy view of a split."""

import functools
import operator
import os
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np

from dali_cosmo._catalog.catalog import Location
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.saved import catalog_of, with_urls_located
from dali_cosmo._engines.engine import EngineOptions, Writer
from dali_cosmo._engines.fused.engine import FusedEngine
from dali_cosmo._errors import SpecError, suggest
from dali_cosmo._loader.distributed import ranks
from dali_cosmo._notice import begin_start
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Draws
from dali_cosmo._spec.spec import SpecLike, schema_of
from dali_cosmo._spec.values import SPACE
from dali_cosmo._storage.open_files import forget_changed_files

_GRIDS_KEPT = 16


class Samples:
    """A split's samples, each as a dict of NumPy arrays: `Samples("spec.yaml", "val")[0]["x"]`.

    They are cut to the region, normalised and laid out as a loader's are, but have no crop,
    symmetry or dropout.
    """

    __module__ = "dali_cosmo"

    def __init__(self, spec: SpecLike, split: str = "train") -> None:
        forget_changed_files()
        launcher = next(ranks.found(strict=False), None)
        begin_start(speaks=not (launcher and launcher.shard_id))
        self._schema = schema_of(spec)
        self._catalog = catalog_of(self._schema, split)
        self._process = os.getpid()

    def __len__(self) -> int:
        return len(self._catalog)

    def __repr__(self) -> str:
        catalog = self._catalog
        array_specs = [each.array_spec for each in self._fields(catalog.group[0])]
        array_specs += (table.array_spec(name) for name, table in catalog.labels.items())
        held = ", ".join(
            f"{array_spec.name} {array_spec.dtype}{list(array_spec.shape)}"
            for array_spec in array_specs
        )
        held += " in the first" * any(axis.unequal for axis in catalog.geometry.space)
        return f"<dali_cosmo.Samples of {catalog.split!r}: {len(self):,} samples; {held}>"

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        number = self._inside(index)
        if self._process != os.getpid():  # a fork may have caught the reader's locks held
            self._process = os.getpid()
            self.__dict__.pop("_reader", None)
            self._writers.clear()
        self._reader.make_checks_due()  # loaders do so each epoch, but there are none here
        draws = Draws.one(number, [0] * len(self._catalog.geometry.space))
        writers = self._writers_of(int(self._catalog.groups_of(draws.index)[0]))
        read = {
            s.name: np.empty((1, *s.shape), s.dtype) for each in writers for s in each.array_specs
        }
        for writer in writers:
            for own in writer.cutouts.tasks(draws):
                for error in writer.write(own, draws, read).values():
                    raise error
        sample = {name: read[name][0] for name in self._catalog.fields}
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

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("_schema", "_catalog", "_process")}

    def _inside(self, index: SupportsIndex) -> int:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no sample {number}: the split has {len(self)}.")
        return number % len(self)

    def _fields(self, group: int) -> list[Field]:
        fields = self._catalog.fields.values()
        return [field.of_group(group).uncropped(SPACE).unturned() for field in fields]

    def _writers_of(self, group: int) -> list[Writer]:
        grid = tuple(axis.of_group(group).cells for axis in self._catalog.geometry.space)
        if (writers := self._writers.get(grid)) is None:
            engine = FusedEngine(
                self._catalog, self._fields(group), EngineOptions(self._reader.concurrency.workers)
            )
            if len(self._writers) >= _GRIDS_KEPT:
                self._writers.clear()
            writers = self._writers[grid] = engine.writers(self._reader)
        return writers

    @functools.cached_property
    def _writers(self) -> dict[tuple[range, ...], list[Writer]]:
        return {}

    @functools.cached_property
    def _reader(self) -> Reader:
        with_urls_located(self._schema)  # a new process must learn their passwords
        return Reader(self._catalog.arrays, os.cpu_count() or 1, since=self._catalog.since)
