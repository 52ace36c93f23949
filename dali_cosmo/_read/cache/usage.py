"""Describes how a split's samples use each dataset: the cells that one needs, and where it can lie.

On each axis a sample needs the stored cells `corner * scale + offsets`. Corners count as in
`StoredCorners`: rows on n, stored frames on t, and cells of the base grid in space.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import MAX_NDIM, Array, int64_array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.cutout import Cutout
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._formats import virtual
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.routes import obstacle_of

Corners = dict[str, range]  # by the axis's name, in the order n, t, x, y, z


class AxisUse(NamedTuple):
    """What a sample needs on one axis of a dataset."""

    name: str
    offsets: Array  # in rising order
    scale: int = 0  # 0 if all samples need the same cells
    is_periodic: bool = False
    slab: range | None = None  # which of the offsets this rank needs, if not all
    of_one_sample: Array | None = None  # if samples differ in their offsets, by `frame_steps`

    @property
    def offsets_in_slab(self) -> Array:
        if self.slab is None:
            return self.offsets
        return self.offsets[self.slab.start : self.slab.stop]

    @property
    def offsets_read(self) -> Array:
        """The offsets that this rank reads for one sample."""
        if self.of_one_sample is None:
            return self.offsets_in_slab
        return self.of_one_sample

    def starts(self, corners: Corners) -> range:
        """The stored cells from which the offsets may count."""
        if not self.scale:
            return range(1)
        cells = corners[self.name]
        return range(cells.start * self.scale, cells.stop * self.scale, cells.step * self.scale)


_NOT_MAPPED = -1
_FIRST_CELL = AxisUse("", int64_array([0]))  # of the axes that only pad a shape


class DatasetUse(NamedTuple):
    """One of the spec's datasets, with all that any field needs of it."""

    array_numbers: Array  # for each group: an index into `Catalog.arrays`
    axes: tuple[AxisUse, ...]  # padded in front to `MAX_NDIM`

    def in_slab(self) -> "DatasetUse":
        axes = [axis._replace(offsets=axis.offsets_in_slab, slab=None) for axis in self.axes]
        return self._replace(axes=tuple(axes))


class Leaf(NamedTuple):
    """An array that holds some of a dataset's bytes: itself, or a source if it is virtual."""

    number: int
    array: StoredArray
    axes: tuple[AxisUse, ...]  # on its own axes, but counting the dataset's cells

    @property
    def rows_per_chunk(self) -> int:
        """A chunk's length on the sample axis n."""
        lengths = dict(
            zip((axis.name for axis in self.axes), self.array.padded_chunks, strict=True)
        )
        return lengths.get("n", 1)


class Usage:
    """The use that some fields make of a catalog's datasets."""

    def __init__(self, catalog: Catalog, fields: Iterable[Field]) -> None:
        self.catalog = catalog
        by_identity: dict[object, DatasetUse] = {}
        for field in fields:
            datasets = field.cutout.field_datasets
            for number in field.cutout.dataset_numbers:
                use = _use_by_cutout(field.cutout, number, catalog.timeline.steps)
                identity = (datasets.layouts[number].identity, datasets.layouts[number].axes)
                if identity in by_identity:
                    use = _unite(by_identity[identity], use)
                by_identity[identity] = use
        self.datasets = list(by_identity.values())

    def corners(self, group: int, is_tiled: bool = False) -> Corners:
        """Where a group's samples can begin: anywhere, or where evaluation's tiles do."""
        timeline = self.catalog.timeline
        num_windows = max(1, timeline.lengths[group] - timeline.fewest_frames + 1)
        corners = {
            "n": range(self._rows_of_group[group]),
            "t": _evenly_spaced(timeline.starts[group], num_windows, timeline.region.step),
        }
        for axis in self.catalog.geometry.space:
            start, length = axis.region_start_and_length(group)
            crop = axis.sample_length
            step = axis.region.step
            if is_tiled:
                start += length % crop // 2 * step
                corners[axis.name] = _evenly_spaced(start, length // crop, crop * step)
            elif axis.crop_may_wrap:
                corners[axis.name] = _evenly_spaced(start, length, step)
            else:
                corners[axis.name] = _evenly_spaced(start, length - crop + 1, step)
        return corners

    def leaves(self, dataset: DatasetUse, group: int, most: float = math.inf) -> Iterator[Leaf]:
        """Yield the leaves; of a virtual array, evenly spaced ones of about `most` sources."""
        number = int(dataset.array_numbers[group])
        return _leaves_below(Leaf(number, self.catalog.arrays[number], dataset.axes), most)

    @functools.cached_property
    def groups_by_layout(self) -> list[Array]:
        """The groups that have samples, in sets that have the same shapes, chunks and regions."""
        catalog = self.catalog
        groups = np.flatnonzero(self._rows_of_group)
        numbers = [self._rows_of_group, catalog.timeline.starts, catalog.timeline.lengths]
        for axis in catalog.geometry.space:
            if axis.group_regions:
                numbers += [axis.group_regions.starts, axis.group_regions.lengths]
        columns: list[list[Hashable]] = [column[groups].tolist() for column in numbers]
        for dataset in self.datasets:
            array_numbers = dataset.array_numbers[groups].tolist()
            columns.append([layout_of(catalog.arrays[number]) for number in array_numbers])

        by_layout: dict[Hashable, list[int]] = {}
        for group, layout in zip(groups.tolist(), zip(*columns, strict=True), strict=True):
            by_layout.setdefault(layout, []).append(group)
        return [int64_array(alike) for alike in by_layout.values()]

    @functools.cached_property
    def _rows_of_group(self) -> Array:
        """For each group: one more than the last row that the split takes, or 0 for none."""
        rows = np.zeros(len(self.catalog.file_of_group), np.int64)
        np.maximum.at(rows, self.catalog.trajectory_group, self.catalog.trajectory_row + 1)
        return rows


def layout_of(array: StoredArray) -> Hashable:
    """A value that is equal for arrays whose cells are stored alike."""
    if array.mappings is None:
        return array.shape, array.chunks, array.typestr, array.filters, array.needs_library_because
    sources = tuple(layout_of(source) for source in array.sources)
    return array.shape, array.mappings.tobytes(), sources


def is_read_in_whole_chunks(array: StoredArray) -> bool:
    return bool(array.chunks and (array.filters or obstacle_of(array)))


def _evenly_spaced(start: int, count: int, step: int) -> range:
    return range(int(start), int(start + max(1, count) * step), step)


def _use_by_cutout(cutout: Cutout, dataset: int, frame_steps: tuple[int, ...]) -> DatasetUse:
    layout = cutout.field_datasets.layouts[dataset]
    channels = [channel for source, channel in cutout.channels if source == dataset]
    # A dataset has up to two channel axes, and its channels are numbered row by row.
    rows_and_columns = np.divmod(channels, layout.row_length)
    channel_cells = iter(rows_and_columns[-layout.axes.count("c") :])

    axes = [_FIRST_CELL] * (MAX_NDIM - len(layout.axes))
    for name in layout.axes:
        if name == "c":
            axes.append(AxisUse(name, np.unique(next(channel_cells))))
        elif name in layout.broadcast:
            axes.append(_FIRST_CELL)
        elif name == "n":
            axes.append(AxisUse(name, int64_array([0]), scale=1))
        elif name in cutout.axes:
            axes.append(_use_of_moving_axis(cutout, name, frame_steps))
        else:
            axes.append(AxisUse(name, int64_array([cutout.fixed_cells[name]])))
    return DatasetUse(cutout.field_datasets.array_numbers[:, dataset], tuple(axes))


def _use_of_moving_axis(cutout: Cutout, name: str, frame_steps: tuple[int, ...]) -> AxisUse:
    axis = cutout.axes[name]
    offsets = int64_array(axis.offsets) * axis.region.step
    if axis.role == "time":
        at_any_step = np.unique(np.outer(frame_steps, offsets))
        return AxisUse(name, at_any_step, scale=1, of_one_sample=offsets * max(frame_steps))
    slab = None
    if cutout.slab_cells and cutout.slab_cells[0].axis == name:
        slab = cutout.slab_cells[0].cells
    return AxisUse(name, offsets, axis.resolution, axis.is_periodic, slab)


def _unite(first: DatasetUse, second: DatasetUse) -> DatasetUse:
    axes = []
    for axis, other in zip(first.axes, second.axes, strict=True):
        axis = axis._replace(offsets=np.union1d(axis.offsets, other.offsets))
        if axis.of_one_sample is not None:
            axis = axis._replace(of_one_sample=np.union1d(axis.of_one_sample, other.offsets_read))
        axes.append(axis)
    return first._replace(axes=tuple(axes))


def _leaves_below(parent: Leaf, most: float) -> Iterator[Leaf]:
    """In `Catalog.arrays`, each virtual array is followed by its sources, depth first."""
    mappings = parent.array.mappings
    if mappings is None:
        if parent.array.nbytes:
            yield parent
        return
    sources = parent.array.sources
    target_axes = np.full((len(sources), MAX_NDIM), _NOT_MAPPED)
    target_axes[mappings[:, virtual.SOURCE, 0]] = mappings[:, virtual.TARGET_AXIS]
    axes_by_targets: dict[bytes, tuple[AxisUse, ...]] = {}
    spacing = max(1, int(len(sources) / most))
    number = parent.number + 1
    for place, source in enumerate(sources):
        if place % spacing == 0 and target_axes[place, 0] != _NOT_MAPPED:
            key = target_axes[place].tobytes()
            if key not in axes_by_targets:
                axes_by_targets[key] = tuple(parent.axes[axis] for axis in target_axes[place])
            yield from _leaves_below(Leaf(number, source, axes_by_targets[key]), most)
        number += len(source.list_with_sources()) if source.sources else 1
