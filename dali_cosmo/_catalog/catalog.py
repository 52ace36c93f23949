"""The catalogue of a split: the list of its samples, with their places, shapes and labels."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.fields.cutout import Cutout
from dali_cosmo._catalog.fields.datasets import FieldDatasets
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.geometry import Geometry
from dali_cosmo._catalog.fields.slab import Slab
from dali_cosmo._catalog.fields.timeline import Timeline, Windows
from dali_cosmo._catalog.labels.tables import LabelTable
from dali_cosmo._catalog.splits.subsets import Carving
from dali_cosmo._errors import SpecError, shown
from dali_cosmo._formats.stored_array import StoredArray, one_of_each_kind
from dali_cosmo._spec.schema import Schema


@dataclasses.dataclass(frozen=True)
class Location:
    """Where a sample is stored."""

    file: str
    dataset: str | None  # None where the file is one array
    row: int | None  # None where the dataset has no n
    frame: int | None  # the stored frame at which the sample begins; None where it has no t

    @property
    def within(self) -> str:
        places = {"row": self.row, "frame": self.frame}
        return "".join(f", {name} {at}" for name, at in places.items() if at is not None)

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.file, self.dataset])) + self.within


class Corners(NamedTuple):
    """Where some samples begin."""

    group: Array
    cells: dict[str, Array]  # on n, t and each axis in space: the stored cell, at resolution 1
    frame_step: Array


@dataclasses.dataclass(frozen=True)
class Catalog:
    """A *trajectory* is one stored row (a whole group if there is no n), with all its frames.

    With `frames` in the spec, each window of a trajectory is a sample. Without it, the
    trajectory itself is the sample.
    """

    schema: Schema
    split: str
    group: Array  # for each trajectory: the number of its `Group`
    row: Array  # for each trajectory: its row in that group
    file_of_group: Array
    arrays: list[StoredArray]  # a virtual dataset is followed by its sources
    geometry: Geometry
    timeline: Timeline
    fields: dict[str, Field]
    labels: dict[str, LabelTable]
    carving: Carving | None  # if the split is a fraction, or what those leave
    windows_across_gaps: int  # which are left out
    since: int = 0  # the time, in nanoseconds, from which its files must not change

    def __len__(self) -> int:
        return len(self.row) if self._firsts is None else int(self._firsts[-1])

    @functools.cached_property
    def _firsts(self) -> Array | None:
        """Each trajectory's first sample, then the total. None if each is one sample."""
        windows = self.timeline.windows
        return np.append(0, windows[self.group].cumsum()) if windows.max() > 1 else None

    def windows_of(self, index: Array) -> Windows:
        if self._firsts is None:
            trajectory, number = index, np.zeros_like(index)
        else:
            trajectory = self._firsts.searchsorted(index, "right") - 1
            number = index - self._firsts[trajectory]
        return Windows(trajectory, *self.timeline.window(self.group[trajectory], number))

    def groups_of(self, index: Array) -> Array:
        firsts = self._firsts
        return np.asarray(
            self.group[index if firsts is None else firsts.searchsorted(index, "right") - 1]
        )

    def corners_of(self, index: Array, corner: Array) -> Corners:
        trajectory, first_frame, step = self.windows_of(index)
        group = self.group[trajectory]
        cells = {"n": self.row[trajectory], "t": self.timeline.stored(group, first_frame)}
        for axis, cell in zip(self.geometry.space, corner.T, strict=True):
            cells[axis.name] = axis.bounds(group)[0] + cell * axis.cells.step
        return Corners(group, cells, step)

    def frame_by_frame(self, has_time: bool) -> "Catalog":
        """With each frame of the region as a sample; or for what has no time, each trajectory."""
        lengths = self.timeline.lengths if has_time else np.ones_like(self.timeline.lengths)
        timeline = dataclasses.replace(self.timeline, lengths=lengths, span=1, gaps={}, steps=(1,))
        return dataclasses.replace(self, timeline=timeline)

    def samples_of(self, trajectory: int) -> range:
        if self._firsts is None:
            return range(trajectory, trajectory + 1)
        return range(*self._firsts[trajectory : trajectory + 2].tolist())

    def label(self, name: str, index: Array) -> Array:
        return self.labels[name].at(self.windows_of(index))

    @functools.cached_property
    def main_dataset(self) -> tuple[FieldDatasets, int]:
        return main_dataset_of(self.fields.values())

    def locate(
        self, index: int, dataset: tuple[FieldDatasets, int] | None = None, later: int = 0
    ) -> Location:
        """Where a sample, or a `later` frame of it, is in a dataset: by default, `main_dataset`."""
        stored, number = dataset or self.main_dataset
        origin = np.zeros((1, len(self.geometry.space)), int)
        [group], cells, [step] = self.corners_of(integers([index]), origin)
        array, axes = self.arrays[stored.arrays[group, number]], stored.forms[number].axes
        row, frame = (int(cells[axis][0]) if axis in axes else None for axis in "nt")
        if frame is not None:
            frame += later * int(step) * self.timeline.cells.step
            if array.joined_on == axes.index("t"):
                array, frame = array.source_with(frame)
        return Location(shown(array.path), array.dataset, row, frame)

    def arrays_of(self, cutout: Cutout) -> list[StoredArray]:
        """The arrays that are read, group by group, without the sources of virtual datasets."""
        used = cutout.stored.arrays[:, cutout.datasets]
        return [self.arrays[number] for number in used.ravel().tolist()]

    def leaf_sources_of(self, cutout: Cutout) -> list[StoredArray]:
        """One of each kind among the arrays that hold the cutout's bytes."""
        if (key := (cutout.stored, *cutout.datasets)) not in self._leaf_sources:
            arrays = (each for array in self.arrays_of(cutout) for each in array.leaf_sources())
            self._leaf_sources[key] = one_of_each_kind(arrays)
        return self._leaf_sources[key]

    @functools.cached_property
    def _leaf_sources(self) -> dict[object, list[StoredArray]]:
        return {}

    def in_slab(self, slab: Slab) -> "Catalog":
        crops = {axis.name: axis.crop for axis in self.geometry.space}
        if slab.axis not in crops:
            raise SpecError(
                f"slab: {slab.axis!r} is not a delivered axis in space. Use {' or '.join(crops)}."
            )
        if slab.parts > crops[slab.axis]:
            raise SpecError(
                f"slab: a sample has {crops[slab.axis]} cells on {slab.axis}, too few for "
                f"{slab.parts} parts. Split it into fewer, or along another axis."
            )
        fields = {name: field.in_slab(slab) for name, field in self.fields.items()}
        return dataclasses.replace(self, fields=fields)

    def trajectories_per_group(self) -> Array:
        return np.bincount(self.group, minlength=len(self.file_of_group))

    def trajectories_by_group(self) -> list[Array]:
        in_stored_order = self.group.argsort(kind="stable")
        return np.split(in_stored_order, self.trajectories_per_group().cumsum()[:-1])

    def runs_of_groups(self) -> tuple[Array, Array]:
        """For each run of neighbouring samples from one group: the group, and their number."""
        starts = np.append(0, np.flatnonzero(self.group[1:] != self.group[:-1]) + 1)
        groups = self.group[starts]
        return groups, np.diff(starts, append=len(self.group)) * self.timeline.windows[groups]

    def samples_by_file(self) -> Array | None:
        """The samples, one file after another. None if they are numbered so."""
        if (self.group[1:] >= self.group[:-1]).all():
            return None
        groups, counts = self.runs_of_groups()
        return self.file_of_group[groups].repeat(counts).argsort(kind="stable")

    def samples_per_group(self) -> Array:
        return np.asarray(self.trajectories_per_group() * self.timeline.windows)

    def samples_per_file(self) -> Array:
        return np.bincount(self.file_of_group, self.samples_per_group()).astype(np.int64)


def main_dataset_of(fields: Iterable[Field]) -> tuple[FieldDatasets, int]:
    """The dataset that best tells samples apart: it differs between groups, and has n and t."""

    def merit(dataset: tuple[FieldDatasets, int]) -> tuple[bool, int]:
        stored, at = dataset
        differs = stored.arrays[0, at] != stored.arrays[-1, at]
        return differs, len(set(stored.forms[at].axes) & set("nt"))

    each_stored = (field.cutout.stored for field in fields)
    return max(((own, at) for own in each_stored for at in range(len(own.forms))), key=merit)
