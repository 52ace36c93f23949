"""The catalog of a split: where each sample is stored, how its fields are read, and its labels."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._catalog.fields.cutout import Cutout
from dali_cosmo._catalog.fields.datasets import FieldDatasets
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.geometry import Geometry
from dali_cosmo._catalog.fields.slab import Slab
from dali_cosmo._catalog.fields.timeline import Timeline, Windows
from dali_cosmo._catalog.labels.tables import LabelTable
from dali_cosmo._catalog.splits.subsets import SplitRanks
from dali_cosmo._errors import SpecError
from dali_cosmo._formats.stored_array import StoredArray, one_of_each_kind
from dali_cosmo._spec.schema import Schema

DatasetInField = tuple[FieldDatasets, int]  # a field's datasets, and the number of one among them


@dataclasses.dataclass(frozen=True)
class Location:
    """Where a sample is stored."""

    file: str
    dataset: str | None  # None where the file is one array
    row: int | tuple[int, int] | None  # two under `axes: nn`; None where the dataset has no n
    frame: int | None  # the stored frame at which the sample begins; None without a time axis

    @property
    def within(self) -> str:
        """The row and frame as the end of a message, such as ", row 3, frame 0"."""
        text = ""
        if self.row is not None:
            text += f", row {self.row}"
        if self.frame is not None:
            text += f", frame {self.frame}"
        return text

    def __str__(self) -> str:
        if self.dataset:
            return f"{self.file}: {self.dataset}{self.within}"
        return f"{self.file}{self.within}"


class StoredCorners(NamedTuple):
    """Where some samples begin in their datasets. Each array has a value for each sample."""

    group: Array
    cells: dict[str, Array]  # the stored index on n, t and each spatial axis, at resolution 1
    frame_step: Array  # the distance between the frames of the sample's window


@dataclasses.dataclass(frozen=True)
class Catalog:
    """A split's samples, as columns of numbers. It holds no field's values and no open file.

    It counts on three levels:

    - A *group* is the samples of one file, of one `match` in a file, or of a `join` of those.
    - A *trajectory* is one row of a group's sample axis n, with all its frames. A group without
      that axis is one trajectory.
    - A *sample* is what the loader numbers. If the spec has `frames`, each window of frames in a
      trajectory is a sample. Otherwise the trajectory itself is.

    An argument called `index` holds the numbers of samples.
    """

    schema: Schema
    split: str
    trajectory_group: Array  # for each trajectory: the number of its group
    trajectory_row: Array  # for each trajectory: its row in that group
    # For each trajectory: its number for the top-level `select`. None if that is its own.
    trajectory_numbers: Array | None
    file_of_group: Array  # for each group: the number of its file, where a join counts as one
    arrays: list[StoredArray]  # all fields' datasets; a virtual one is followed by its sources
    geometry: Geometry
    timeline: Timeline
    fields: dict[str, Field]
    labels: dict[str, LabelTable]
    # The split's share of the ranking, if it is a `fraction` or the `train` that those leave.
    split_ranks: SplitRanks | None
    windows_across_gaps: int  # how many are left out, because time jumps within them
    start_time_ns: int = 0  # the time, in nanoseconds, from which its files must not change

    def __len__(self) -> int:
        """The number of samples."""
        if self._first_samples is None:
            return len(self.trajectory_row)
        return int(self._first_samples[-1])

    # From samples to their trajectories, groups and stored cells.

    @functools.cached_property
    def _first_samples(self) -> Array | None:
        """Each trajectory's first sample, and then the total. None if each is just one sample."""
        windows_by_group = self.timeline.window_counts
        if windows_by_group.max() <= 1:
            return None
        return np.append(0, windows_by_group[self.trajectory_group].cumsum())

    def _trajectories_of(self, index: Array) -> Array:
        if self._first_samples is None:
            return index
        return self._first_samples.searchsorted(index, "right") - 1

    def groups_of(self, index: Array) -> Array:
        """Return the group of each sample."""
        return np.asarray(self.trajectory_group[self._trajectories_of(index)])

    def windows_of(self, index: Array) -> Windows:
        """Return the trajectory, the first frame and the frame step of each sample."""
        trajectory = self._trajectories_of(index)
        if self._first_samples is None:
            window_number = np.zeros_like(index)
        else:
            window_number = index - self._first_samples[trajectory]
        first_frame, frame_step = self.timeline.locate_windows(
            self.trajectory_group[trajectory], window_number
        )
        return Windows(trajectory, first_frame, frame_step)

    def stored_corners_of(self, index: Array, corner: Array) -> StoredCorners:
        """Return the stored cell at which each sample's crop begins.

        `corner` has a row for each sample and a column for each spatial axis. It counts the cells
        of the spec's `region`, which may start anywhere and have a step.
        """
        trajectory, first_frame, frame_step = self.windows_of(index)
        group = self.trajectory_group[trajectory]
        cells = {
            "n": self.trajectory_row[trajectory],
            "t": self.timeline.stored_frame(group, first_frame),
        }
        for axis, cell_in_region in zip(self.geometry.space, corner.T, strict=True):
            region_start, _ = axis.region_start_and_length(group)
            cells[axis.name] = region_start + cell_in_region * axis.region.step
        return StoredCorners(group, cells, frame_step)

    def samples_of(self, trajectory: int) -> range:
        """Return the numbers of a trajectory's samples."""
        if self._first_samples is None:
            return range(trajectory, trajectory + 1)
        start, stop = self._first_samples[trajectory : trajectory + 2].tolist()
        return range(start, stop)

    def label(self, name: str, index: Array) -> Array:
        """Return a label's values, with a row for each sample."""
        return self.labels[name].look_up(self.windows_of(index))

    # The datasets.

    @functools.cached_property
    def main_dataset(self) -> DatasetInField:
        """The dataset that messages name when they say where a sample is."""
        return choose_main_dataset(self.fields.values())

    def locate(self, index: int, dataset: DatasetInField | None = None, later: int = 0) -> Location:
        """Return where a sample is stored in a dataset, which by default is `main_dataset`.

        With `later`, locate the frame that comes so many frames after the first of its window.
        """
        datasets, number = dataset or self.main_dataset
        origin = np.zeros((1, len(self.geometry.space)), int)
        corners = self.stored_corners_of(int64_array([index]), origin)
        array = self.arrays[datasets.array_numbers[corners.group[0], number]]
        axes = datasets.layouts[number].axes
        row = None
        if "n" in axes:
            row = array.stored_row(int(corners.cells["n"][0]))
        frame = None
        if "t" in axes:
            stored_step = int(corners.frame_step[0]) * self.timeline.region.step
            frame = int(corners.cells["t"][0]) + later * stored_step
            if array.join_axis == axes.index("t"):  # name the file that holds this frame
                array, frame = array.find_source(frame)
        return Location(str(array.path), array.dataset, row, frame)

    def datasets_read_by(self, cutout: Cutout) -> list[StoredArray]:
        """Return the datasets that a cutout reads, group by group, without virtual sources."""
        numbers = cutout.field_datasets.array_numbers[:, cutout.dataset_numbers]
        return [self.arrays[number] for number in numbers.ravel().tolist()]

    def storage_examples_of(self, cutout: Cutout) -> list[StoredArray]:
        """Return one example of each way in which a cutout's bytes are stored.

        The examples differ in type, chunks, filters or the like. For a virtual dataset, they come
        from its sources.
        """
        key = (cutout.field_datasets, *cutout.dataset_numbers)
        if key not in self._storage_examples:
            sources: list[StoredArray] = []
            for array in self.datasets_read_by(cutout):
                sources += array.leaf_sources()
            self._storage_examples[key] = one_of_each_kind(sources)
        return self._storage_examples[key]

    @functools.cached_property
    def _storage_examples(self) -> dict[object, list[StoredArray]]:
        return {}

    # How the samples are spread over groups and files.

    def trajectories_per_group(self) -> Array:
        """Count each group's trajectories. A group that the split does not use has 0."""
        return np.bincount(self.trajectory_group, minlength=len(self.file_of_group))

    def samples_per_group(self) -> Array:
        return np.asarray(self.trajectories_per_group() * self.timeline.window_counts)

    def samples_per_file(self) -> Array:
        return np.bincount(self.file_of_group, weights=self.samples_per_group()).astype(np.int64)

    def trajectories_by_group(self) -> list[Array]:
        """Return the numbers of each group's trajectories."""
        sorted_by_group = self.trajectory_group.argsort(kind="stable")
        group_ends = self.trajectories_per_group().cumsum()
        return np.split(sorted_by_group, group_ends[:-1])

    def runs_of_groups(self) -> tuple[Array, Array]:
        """Run-length encode the samples' groups: return each run's group, and its sample count."""
        changes = np.flatnonzero(self.trajectory_group[1:] != self.trajectory_group[:-1]) + 1
        run_starts = np.append(0, changes)
        groups = self.trajectory_group[run_starts]
        trajectory_counts = np.diff(run_starts, append=len(self.trajectory_group))
        return groups, trajectory_counts * self.timeline.window_counts[groups]

    def samples_by_file(self) -> Array | None:
        """Return the samples' numbers, sorted by file. None if they are in that order already."""
        if (self.trajectory_group[1:] >= self.trajectory_group[:-1]).all():
            return None
        groups, sample_counts = self.runs_of_groups()
        file_of_sample = self.file_of_group[groups].repeat(sample_counts)
        return file_of_sample.argsort(kind="stable")

    # Variants of the catalog.

    def frame_by_frame(self, has_time: bool) -> "Catalog":
        """Return a catalog for visiting each stored value once, rather than once for each window.

        Each frame of the region is a sample in it. For a field without time, each trajectory is.
        """
        lengths = self.timeline.lengths
        if not has_time:
            lengths = np.ones_like(lengths)
        timeline = dataclasses.replace(
            self.timeline, lengths=lengths, window_length=1, gaps={}, steps=(1,)
        )
        return dataclasses.replace(self, timeline=timeline)

    def in_slab(self, slab: Slab) -> "Catalog":
        """Return a catalog whose fields deliver only one rank's part of each sample."""
        crops = {axis.name: axis.sample_length for axis in self.geometry.space}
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


def choose_main_dataset(fields: Iterable[Field]) -> DatasetInField:
    """Choose the fields' dataset that best tells samples apart.

    It should differ between groups, unlike a side file that all share, and have the axes n and t.
    """

    def rank(candidate: DatasetInField) -> tuple[bool, int]:
        datasets, number = candidate
        differs_between_groups = (
            datasets.array_numbers[0, number] != datasets.array_numbers[-1, number]
        )
        sample_axes = set(datasets.layouts[number].axes) & {"n", "t"}
        return differs_between_groups, len(sample_axes)

    candidates = []
    for field in fields:
        datasets = field.cutout.field_datasets
        for number in range(len(datasets.layouts)):
            candidates.append((datasets, number))
    return max(candidates, key=rank)
