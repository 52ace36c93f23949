"""The catalogue of a split: the list of its samples, with their places, shapes and labels."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog import declarations, subsets
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.fitting import fit_field
from dali_cosmo._catalog.geometry import Geometry, fit_geometry
from dali_cosmo._catalog.groups import Group, find_groups
from dali_cosmo._catalog.label_tables import LabelTable, read_labels
from dali_cosmo._catalog.shapes import fit_shapes
from dali_cosmo._catalog.timeline import Timeline, fit_timeline, long_enough
from dali_cosmo._catalog.units import units_of
from dali_cosmo._errors import DataError, SpecError, in_units
from dali_cosmo._formats.stored_array import WHOLE_FILE, StoredArray
from dali_cosmo._machine import available_memory
from dali_cosmo._spec.schema import Schema

_BYTES_PER_SAMPLE = 40  # the peak memory, while the catalogue is built


@dataclasses.dataclass(frozen=True)
class Location:
    """Where a sample is stored."""

    file: str
    dataset: str | None  # None in a .npy file
    row: int | None  # None where the dataset has no n
    frame: int | None  # the stored frame at which the sample begins; None where it has no t

    @property
    def within(self) -> str:
        places = {"row": self.row, "frame": self.frame}
        return "".join(f", {name} {at}" for name, at in places.items() if at is not None)

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.file, self.dataset])) + self.within


@dataclasses.dataclass(frozen=True)
class Catalog:
    """A *trajectory* is one stored row (a whole group if there is no n), with all its frames.

    With `frames` in the spec, each time window of a trajectory is a sample. Without it, the
    trajectory itself is the sample.
    """

    schema: Schema
    split: str
    group: Array  # for each trajectory: the number of its `Group`, in rising order
    row: Array  # for each trajectory: its row in that group
    file_of_group: Array
    arrays: list[StoredArray]  # a virtual dataset is followed by its sources
    geometry: Geometry
    timeline: Timeline
    fields: dict[str, Field]
    labels: dict[str, LabelTable]
    by: str | None  # what the fractions kept together, if the split is one of them
    windows_across_gaps: int  # which are left out

    def __len__(self) -> int:
        return len(self.row) if self._firsts is None else int(self._firsts[-1])

    @functools.cached_property
    def _firsts(self) -> Array | None:
        """Each trajectory's first sample, then the total. None if each is one sample."""
        windows = self.timeline.windows
        return (
            np.append(0, windows[self.group].cumsum())
            if windows.max() > 1 or self.timeline.gaps
            else None
        )

    def windows_of(self, index: Array) -> tuple[Array, Array]:
        """Each sample's trajectory, and its first frame, counted from the region's start."""
        if self._firsts is None:
            return index, np.zeros_like(index)
        trajectory = self._firsts.searchsorted(index, "right") - 1
        number = index - self._firsts[trajectory]
        return trajectory, self.timeline.first_frames(self.group[trajectory], number)

    def samples_of(self, trajectory: int) -> range:
        if self._firsts is None:
            return range(trajectory, trajectory + 1)
        return range(*self._firsts[trajectory : trajectory + 2].tolist())

    def label(self, name: str, index: Array) -> Array:
        return self.labels[name].at(*self.windows_of(index))

    @functools.cached_property
    def main_dataset(self) -> tuple[Field, int]:
        return self.main_dataset_of(self.fields.values())

    def main_dataset_of(self, fields: Iterable[Field]) -> tuple[Field, int]:
        """The dataset that best tells samples apart: it differs between groups, and has n and t."""

        def merit(dataset: tuple[Field, int]) -> tuple[bool, int]:
            field, at = dataset
            differs = field.arrays[0, at] != field.arrays[-1, at]
            return differs, len(set(field.forms[at].axes) & set("nt"))

        return max(((field, at) for field in fields for at in range(len(field.forms))), key=merit)

    def locate(self, index: int, dataset: tuple[Field, int] | None = None) -> Location:
        """Where a sample is in one dataset of a field; by default, in `main_dataset`."""
        field, number = dataset or self.main_dataset
        [trajectory], [first] = self.windows_of(integers([index]))
        array = self.arrays[field.arrays[self.group[trajectory], number]]
        axes = field.forms[number].axes
        name = array.name if array.name != WHOLE_FILE else None
        row = int(self.row[trajectory]) if "n" in axes else None
        frame = int(self.timeline.stored(self.group[trajectory], first)) if "t" in axes else None
        return Location(array.path, name, row, frame)

    def arrays_of(self, field: Field) -> list[StoredArray]:
        """The arrays that the field reads, without the sources of virtual datasets."""
        used = field.arrays[:, sorted({run.dataset for run in field.runs})]
        return [self.arrays[number] for number in used.ravel().tolist()]

    def trajectories_per_group(self) -> Array:
        return np.bincount(self.group, minlength=len(self.file_of_group))

    def samples_per_group(self) -> Array:
        return np.asarray(self.trajectories_per_group() * self.timeline.windows)

    def samples_per_file(self) -> Array:
        return np.bincount(self.file_of_group, self.samples_per_group()).astype(np.int64)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Python's collector would walk the growing list of files over and over, and free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collecting()
def build_catalog(schema: Schema, split: str, show_progress: bool = True) -> Catalog:
    schema = schema.for_split(split)
    by_file = find_groups(schema, split, show_progress)
    groups = [group for file_groups in by_file for group in file_groups]
    file_of_group = np.repeat(np.arange(len(by_file)), [len(each) for each in by_file])
    shapes = fit_shapes(schema, groups)
    first = next(iter(groups[0].fields.values()))[0]
    if not any(shapes.rows):
        raise DataError(f"{first.path}: {first.name} has no samples, nor has any other file.")
    _require_room(schema, groups, shapes.rows)
    senses = declarations.compare(schema, [*_model_for(schema, split, groups), *groups])
    geometry = fit_geometry(schema, split, shapes, senses)
    timeline = fit_timeline(schema, split, groups, shapes.frames)
    arrays: list[StoredArray] = []
    fields, entered = {}, functools.cache(functools.partial(_enter, arrays))
    for name, keys in schema.fields.items():
        numbers = [list(map(entered, group.fields[name])) for group in groups]
        frames = timeline.frames_of(keys)
        fields[name] = fit_field(schema, name, geometry, frames, arrays, np.array(numbers))
    labels = read_labels(schema, groups, shapes.rows, timeline)
    group_starts = np.cumsum([0, *shapes.rows])

    def places_of(members: Array) -> tuple[Array, Array]:
        in_group = group_starts.searchsorted(members, "right") - 1
        return in_group, members - group_starts[in_group]

    members, tables, by, broken = labels.kept, labels.tables, None, 0
    own, what = schema.split(split), "trajectories" if schema.is_timed else "samples"
    if schema.is_carved(split) or not own.select:
        members = subsets.selected(members, schema.select, "select", what)
    if schema.is_carved(split):
        units = units_of(schema, groups, labels, members, places_of(members))
        members, by = subsets.carved(members, units, schema.fractions, split), units.by
    members = subsets.selected(members, own.select, f"splits.{split}.select", what)
    if schema.has_windows:  # last, so that `frames` moves no trajectory to another split
        fits, broken = long_enough(schema, split, timeline, groups, places_of(members)[0])
        members = members[fits]
    if len(members) < len(labels.kept):
        places = labels.kept.searchsorted(members)
        tables = {name: table.of_some(places) for name, table in tables.items()}
    in_group, row = places_of(members)
    columns = in_group.astype(np.int32), row, file_of_group
    return Catalog(schema, split, *columns, arrays, geometry, timeline, fields, tables, by, broken)


def _model_for(schema: Schema, split: str, groups: Sequence[Group]) -> list[Group]:
    """The first group of the first split, since all splits must declare the same."""
    first = "train" if "train" in schema.split_names else schema.split_names[0]
    sources = {(str(own.files), own.match) for own in map(schema.split, (first, split))}
    if len(sources) > 1 and declarations.declares_anything(groups[0]):
        with contextlib.suppress(DataError, SpecError):  # its files need not be on this machine
            return find_groups(schema, first, False, most_files=1)[0][:1]
    return []


def _require_room(schema: Schema, groups: Sequence[Group], rows: Sequence[int]) -> None:
    needed = sum(rows) * _BYTES_PER_SAMPLE
    if needed > (available := available_memory()):
        largest = groups[rows.index(max(rows))].fields[next(iter(schema.fields))][0]
        raise DataError(
            f"{largest.path}: {largest.name} has shape {largest.shape}. Listing all {sum(rows):,} "
            f"samples would take {in_units(needed)}, but {in_units(available)} is available. Check "
            "that `axes` has n in the right place, or name fewer files."
        )


def _enter(arrays: list[StoredArray], array: StoredArray) -> int:
    arrays += [array, *array.sources]
    return len(arrays) - 1 - len(array.sources)
