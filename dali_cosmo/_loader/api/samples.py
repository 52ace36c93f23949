"""`Samples`: reads a split's samples one at a time, as NumPy arrays.

It uses a loader's reader and fused engine, but on the caller's thread, and needs no DALI.
"""

import functools
import operator
import os
from collections.abc import Iterator
from typing import Any, SupportsIndex, overload

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Location
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.saved import get_catalog
from dali_cosmo._engines.engine import EngineOptions, Writer, write_alone
from dali_cosmo._engines.fused.engine import FusedEngine
from dali_cosmo._errors import SpecError, suggest
from dali_cosmo._loader.distributed import ranks
from dali_cosmo._notice import reset_notices
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Draws
from dali_cosmo._spec.spec import SpecLike, schema_of
from dali_cosmo._spec.values import SPACE
from dali_cosmo._storage.open_files import forget_changed_files
from dali_cosmo._storage.stores.registry import remember_secrets

# The cells of a sample on each axis in space. They are the same throughout a *group*, which is the
# samples of one file, match or join, but may differ between groups.
_Region = tuple[range, ...]
_MAX_REGIONS_WITH_WRITERS = 16


class Samples:
    """A split's samples, each as a dict of NumPy arrays: `Samples("spec.yaml", "val")[0]["x"]`.

    They are cut to the region, normalised and laid out as a loader's are, but have no crop,
    symmetry or dropout. A field keeps its `pad`, and its window of `frames`. A slice gives a
    `Samples` of those, which reads nothing until it is indexed.
    """

    __module__ = "dali_cosmo"

    def __init__(self, spec: SpecLike, split: str = "train") -> None:
        forget_changed_files()  # while a handle is open, HDF5 serves a file's old contents
        # Only one rank tells the user why the start takes long.
        rank = next(ranks.ask_launchers(strict=False), None)
        reset_notices(speaks=rank is None or rank.shard_id == 0)
        self._schema = schema_of(spec)
        self._catalog = get_catalog(self._schema, split)
        self._indices = range(len(self._catalog))  # fewer, in a slice
        self._process_id = os.getpid()

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        catalog = self._catalog
        [first_group] = catalog.groups_of(np.array(self._indices[:1] or [0]))
        array_specs = [field.array_spec for field in self._whole_fields(first_group)]
        array_specs += [table.array_spec(name) for name, table in catalog.labels.items()]
        contents = ", ".join(f"{name} {dtype}{list(shape)}" for name, shape, dtype in array_specs)
        samples_differ_in_size = any(axis.group_regions for axis in catalog.geometry.space)
        if samples_differ_in_size:
            contents += " in the first"
        return f"<dali_cosmo.Samples of {catalog.split!r}: {len(self):,} samples; {contents}>"

    @overload
    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]: ...

    @overload
    def __getitem__(self, index: slice) -> "Samples": ...

    def __getitem__(self, index: SupportsIndex | slice) -> "dict[str, Any] | Samples":
        if isinstance(index, slice):
            part = object.__new__(type(self))
            vars(part).update(vars(self), _indices=self._indices[index])
            part._writers_by_region = {}  # after a fork, each drops its own
            return part
        catalog = self._catalog
        # The sample is read as a batch of one, whose crop is the whole region.
        corner_in_region = [0] * len(catalog.geometry.space)
        draws = Draws.single(self._resolve_index(index), corner_in_region)
        batch = self._read_fields(draws)
        sample = {name: batch[name][0] for name in catalog.fields}
        for name in catalog.labels:
            sample[name] = catalog.label(name, draws.index)[0]
        return sample

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Not a generator, so that a loop can go on after a sample that cannot be read.
        return map(self.__getitem__, range(len(self)))

    def locate(self, index: SupportsIndex) -> Location:
        """The `file`, `dataset`, `row` and first `frame` of a sample.

        If a sample is read from several datasets, this names the one that best tells samples apart:
        not, for example, one in a file that all samples share.
        """
        return self._catalog.locate(self._resolve_index(index))

    def num_classes(self, label: str) -> int:
        """How many classes a label has, counted before `select` and fractions narrow the split."""
        labels = self._catalog.labels
        if label not in labels:
            raise SpecError(f"num_classes: there is no label {label!r}. {suggest(label, labels)}")
        num_classes = labels[label].num_classes
        if num_classes is None:
            raise SpecError(
                f"num_classes: {label!r} does not hold class numbers. Give it `bin` or `classes`."
            )
        return num_classes

    def __getstate__(self) -> dict[str, object]:
        """Leave out the reader and the writers. A copy makes its own when it first reads."""
        names = ("_schema", "_catalog", "_indices", "_process_id")
        return {name: vars(self)[name] for name in names}

    def _resolve_index(self, index: SupportsIndex) -> int:
        """Check an index, and give that sample's number in the whole split."""
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no sample {number}: there are {len(self)}.")
        return self._indices[number]

    def _read_fields(self, draws: Draws) -> dict[str, Array]:
        """Read and transform the fields of one sample, each into a new array with one row."""
        self._drop_reader_after_fork()
        # Notice files that have changed. Loaders do so each epoch, but there are no epochs here.
        self._reader.make_checks_due()
        group = int(self._catalog.groups_of(draws.index)[0])
        writers = self._get_writers(group)

        batch = {}
        for writer in writers:
            for name, shape, dtype in writer.array_specs:
                batch[name] = np.empty((1, *shape), dtype)
        error = write_alone(writers, draws, batch)
        if error:
            raise error
        return batch

    def _drop_reader_after_fork(self) -> None:
        """Have a new process make its own reader, as another thread may have held its locks."""
        if self._process_id != os.getpid():
            self._process_id = os.getpid()
            vars(self).pop("_reader", None)
            self._writers_by_region.clear()

    def _whole_fields(self, group: int) -> list[Field]:
        """The fields of this group's samples, without a crop in space and without symmetries."""
        fields = self._catalog.fields.values()
        return [field.of_group(group).uncropped(SPACE).without_symmetries() for field in fields]

    def _get_writers(self, group: int) -> list[Writer]:
        """Return the engine's writers for a group. Groups with the same region share them."""
        region = tuple(axis.of_group(group).region for axis in self._catalog.geometry.space)
        writers = self._writers_by_region.get(region)
        if writers is None:
            # The reader cuts samples into patches if a batch has too few to keep its workers busy.
            # Here one thread does all the reading, so claim a sample for each worker to avoid that.
            options = EngineOptions(batch_size=self._reader.concurrency.workers)
            engine = FusedEngine(self._catalog, self._whole_fields(group), options)
            if len(self._writers_by_region) >= _MAX_REGIONS_WITH_WRITERS:
                self._writers_by_region.clear()
            writers = engine.make_writers(self._reader)
            self._writers_by_region[region] = writers
        return writers

    # These two are made at their first use, as a copy comes without them and skips `__init__`.

    @functools.cached_property
    def _writers_by_region(self) -> dict[_Region, list[Writer]]:
        return {}

    @functools.cached_property
    def _reader(self) -> Reader:
        remember_secrets(self._schema)  # a new process has yet to learn the logins in the URLs
        # The reader starts no threads. This is how many of the callers' may decode at once.
        threads = os.cpu_count() or 1
        # A Zarr chunk that has changed `since` the catalog was begun is an error.
        return Reader(self._catalog.arrays, threads, since=self._catalog.start_time_ns)
