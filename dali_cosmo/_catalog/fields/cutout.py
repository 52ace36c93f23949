"""Describes what is read for a field: its *cutout*.

A cutout is one sample's crop and frames from all the field's datasets, as one array. It has the
stored order of axes, and always a channel axis. No symmetry or normalisation has been applied to
it. The class `Cutout` describes such an array, and holds no values.

Its number type is usually the stored one. It differs if values are converted while they are read:
if datasets differ in type, or are *packed* with CF's `scale_factor` and `add_offset`, for example.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.fields.datasets import DatasetLayout, FieldDatasets
from dali_cosmo._catalog.fields.geometry import Axis
from dali_cosmo._catalog.fields.slab import SlabCells
from dali_cosmo._spec.values import keep_spatial_axes

Channel = tuple[int, int]  # (the number of a dataset in its field, a channel of that dataset)


class ChannelRun(NamedTuple):
    """Consecutive channels of one dataset, which one hyperslab can read."""

    dataset: int  # its number in the field
    channels: range  # in that dataset
    cutout_index: int  # the cutout's channel at which they start


class CellRun(NamedTuple):
    """Evenly spaced cells on one axis of a cutout, which one hyperslab can read.

    Fields with different frames can share a cutout. Its frames may then be unevenly spaced, and
    not every channel is needed in each, so it is read in several runs. An ordinary cutout has
    just `CellRun()`, which names no axis and stands for all of it.
    """

    axis: str = ""
    offsets: range = range(0)  # the cells, counted as in `Axis.offsets`
    cutout_index: int = 0  # the cutout's index on that axis at which they start
    # The numbers of the channel runs that are not needed at these cells.
    unused_channel_runs: frozenset[int] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False)
class Cutout:
    """The shape and type of what is read for one sample, and where its cells come from."""

    field_datasets: FieldDatasets
    axis_order: str  # the letters of its axes, including c, the slowest first
    axes: Mapping[str, Axis]  # those in time and space, by letter
    fixed_cells: Mapping[str, int]  # the stored axes that `region` fixes at one cell, and that cell
    dtype: np.dtype[Any]  # of the array that reading fills
    channel_runs: tuple[ChannelRun, ...]  # its channels, in order
    cell_runs: tuple[CellRun, ...] = (CellRun(),)
    # Set if a vector's components are reordered while they are read. Entry [symmetry, run] is the
    # number of the channel run to read in that one's place.
    runs_by_symmetry: Array | None = None
    # Set if only a slab is read: for each symmetry, the stored cells that it needs.
    slab_cells: tuple[SlabCells, ...] = ()
    # Set if packed integers are read as they are stored: the type that an engine unpacks them to.
    unpacks_to: np.dtype[Any] | None = None
    is_swapped: bool = False  # whether values are read in their file's opposite order of bytes

    @property
    def channels(self) -> list[Channel]:
        """The dataset and stored channel that each of its channels is read from."""
        return list_channels(self.channel_runs)

    @property
    def dataset_numbers(self) -> list[int]:
        """The numbers of the field's datasets that it reads from."""
        return sorted({run.dataset for run in self.channel_runs})

    @property
    def space(self) -> str:
        """The letters of its spatial axes, the slowest first."""
        return keep_spatial_axes(self.axis_order)

    @property
    def fastest_axis(self) -> str:
        """The innermost axis other than c that has several cells, or else just the innermost."""
        names = self.axis_order.replace("c", "")
        for name in reversed(names):
            if self.axes[name].sample_length > 1:
                return name
        return names[-1]

    @property
    def convert_to(self) -> np.dtype[Any] | None:
        """The type that the reader unpacks and converts values to. None if they stay as stored."""
        if self.unpacks_to is not None or self.is_swapped:
            return None
        return self.dtype

    @property
    def value_dtype(self) -> np.dtype[Any]:
        """The type of its values once they are unpacked."""
        return self.dtype if self.unpacks_to is None else self.unpacks_to

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """Its shape. A slab's may differ once a symmetry is applied, but has as many cells."""
        return self.sizes(self.axis_order)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The shape of the whole crop, even if only a slab of it is read."""
        return sample_sizes(self.axis_order, self.axes.values(), len(self.channels))

    def sizes(self, axes: str, symmetry: int = 0) -> tuple[int, ...]:
        """Return its size on each of these axes, for a sample with the symmetry of this number."""
        slab_cells = self.slab_cells[symmetry] if self.slab_cells else None
        return sample_sizes(axes, self.axes.values(), len(self.channels), slab_cells)

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @functools.cached_property
    def hyperslabs_needed(self) -> list[tuple[CellRun, int]]:
        """The hyperslabs that fill it, each as a cell run and the number of a channel run."""
        pairs = []
        for cell_run in self.cell_runs:
            for run_number in range(len(self.channel_runs)):
                if run_number not in cell_run.unused_channel_runs:
                    pairs.append((cell_run, run_number))
        return pairs

    @property
    def bytes_read(self) -> int:
        """The bytes that are read for one sample. A value that is broadcast counts once."""
        value_count = 0
        for cell_run, run_number in self.hyperslabs_needed:
            value_count += self._count_stored_values(cell_run, self.channel_runs[run_number])
        return value_count * self.dtype.itemsize

    def _count_stored_values(self, cell_run: CellRun, run: ChannelRun) -> int:
        sizes = dict(zip(self.axis_order, self.shape, strict=True))
        if cell_run.axis:
            sizes[cell_run.axis] = len(cell_run.offsets)
        layout = self.field_datasets.layouts[run.dataset]
        count = len(run.channels)
        for name in layout.axes:
            if name != "c" and name not in layout.broadcast:
                count *= sizes.get(name, 1)  # one cell is read on n, and in `fixed_cells`
        return count


def sample_sizes(
    order: str, axes: Iterable[Axis], channels: int = 1, slab_cells: SlabCells | None = None
) -> tuple[int, ...]:
    """Return a sample's size on each axis that `order` names, or that of just its slab."""
    sizes = {axis.name: axis.sample_length for axis in axes}
    sizes["c"] = channels
    if slab_cells:
        sizes[slab_cells.axis] = len(slab_cells.cells)
    return tuple(sizes[name] for name in order)


def cutout_axis_order(stored_axes: str, kept: Iterable[str]) -> str:
    """Return a cutout's axes: the `kept` ones and c, as stored. If no c is stored, it is first."""
    wanted = {*kept, "c"}
    order = "".join(axis for axis in stored_axes if axis in wanted)
    return order if "c" in order else "c" + order


def make_channel_runs(
    wanted: Iterable[Channel], layouts: Sequence[DatasetLayout]
) -> tuple[ChannelRun, ...]:
    """Cover the wanted channels with runs, in stored order. These may hold other channels too."""
    runs: list[ChannelRun] = []
    for dataset, channel in sorted(wanted):
        if not runs:
            runs.append(ChannelRun(dataset, range(channel, channel + 1), 0))
            continue
        last = runs[-1]
        if dataset == last.dataset and _can_extend(last.channels, channel, layouts[dataset]):
            runs[-1] = last._replace(channels=range(last.channels.start, channel + 1))
        else:
            cutout_index = last.cutout_index + len(last.channels)
            runs.append(ChannelRun(dataset, range(channel, channel + 1), cutout_index))
    return tuple(runs)


def _can_extend(channels: range, later_channel: int, layout: DatasetLayout) -> bool:
    """Whether a run should grow to reach a later channel of its dataset."""
    if channels.start // layout.row_length != later_channel // layout.row_length:
        return False  # a hyperslab cannot go on into the next row of a tensor
    # Interleaved channels share cache lines, so skipping those in between would save nothing.
    is_interleaved = layout.axes.endswith("c")
    return is_interleaved or later_channel == channels.stop


def list_channels(runs: Iterable[ChannelRun]) -> list[Channel]:
    """Return the dataset and the stored channel of each channel in these runs."""
    channels = []
    for run in runs:
        for channel in run.channels:
            channels.append((run.dataset, channel))
    return channels
