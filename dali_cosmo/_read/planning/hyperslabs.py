"""A batch as a table of hyperslabs to copy. Everything here works on whole columns.

A hyperslab is a rectangular part of one stored array, with its place (`corner`) in one sample's
cutout. A *row* is one sample of the batch. A crop of 4 cells from cell 6 of a periodic axis of 8,
for a field that joins two datasets, is four hyperslabs:

    row  array  start (c, x)  count (c, x)  corner (c, x)
    0    0      0, 6          1, 2          0, 0
    0    0      0, 0          1, 2          0, 2
    0    1      0, 6          3, 2          1, 0
    0    1      0, 0          3, 2          1, 2

They are made and cut on the field's axes. `map_to_datasets` then maps them to each dataset's own
axes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import MAX_NDIM, Array, address_of, int64_array, pad_to_rank
from dali_cosmo._catalog.catalog import StoredCorners
from dali_cosmo._catalog.fields.cutout import CellRun, Cutout
from dali_cosmo._catalog.fields.geometry import Axis
from dali_cosmo._read.kernel.records import Hyperslab, Patch

Hyperslabs = Array  # a table of `Hyperslab` records

_ONE_CELL = Hyperslab.new(step=1, count=1, cutout_axis=tuple(range(MAX_NDIM)), repeats=1)
_FAR = 2**61  # beyond any cell


class HyperslabMaker:
    """Makes the hyperslabs of a cutout, from a template that is moved to each sample's corner."""

    def __init__(self, cutout: Cutout, has_frame_steps: bool) -> None:
        """With `has_frame_steps`, samples may take every n-th frame."""
        self._cutout = cutout
        self._axis_index = cutout.field_datasets.hyperslab_dimension  # by the axis's name
        self._has_frame_steps = has_frame_steps and "t" in cutout.axes

        # The template has a hyperslab for each run of channels, in each `CellRun` of frames.
        self._template = np.concatenate(
            [self._template_row(cell_run, run) for cell_run, run in cutout.hyperslabs_needed]
        )
        self._run_of_template = int64_array([run for _, run in cutout.hyperslabs_needed])
        self._dataset_of_run = int64_array([run.dataset for run in cutout.channel_runs])
        self._first_channel_of_run = int64_array(
            [run.channels.start for run in cutout.channel_runs]
        )

        self._cells_per_corner_step: dict[str, int] = {}
        self._laps: dict[str, Array] = {}  # the multiples of its period at which an axis may wrap
        for name, axis in cutout.axes.items():
            if axis.follows_corner:
                self._cells_per_corner_step[name] = axis.resolution
            if axis.is_periodic and (axis.crop_may_wrap or axis.pad):
                laps = axis.pad // axis.fewest_cells + 1
                self._laps[name] = np.arange(-laps, laps + 2)
        if "n" in cutout.field_datasets.axes:
            self._cells_per_corner_step["n"] = 1

        # For each symmetry: what turns a hyperslab of the whole crop into one of this rank's slab.
        self._slab_shift = np.zeros((len(cutout.slab_cells), 1, MAX_NDIM), np.int64)
        self._slab_shrink = np.zeros_like(self._slab_shift)
        for symmetry, (name, cells) in enumerate(cutout.slab_cells):
            axis = cutout.axes[name]
            self._slab_shift[symmetry, 0, self._axis_index[name]] = cells.start * axis.region.step
            self._slab_shrink[symmetry, 0, self._axis_index[name]] = axis.sample_length - len(cells)

    def hyperslabs(self, corners: StoredCorners, symmetries: Array) -> Hyperslabs:
        """The hyperslabs of a batch. The arguments have a value for each of its rows."""
        cutout = self._cutout
        groups = corners.group
        by_row = self._template[None].repeat(len(groups), axis=0)
        by_row["row"] = np.arange(len(groups))[:, None]
        starts = by_row["start"]

        if cutout.runs_by_symmetry is not None:  # a vector's components change places
            runs = cutout.runs_by_symmetry[symmetries][:, self._run_of_template]
            by_row["dataset"] = self._dataset_of_run[runs]
            starts[..., self._axis_index["c"]] = self._first_channel_of_run[runs]
        by_row["array"] = cutout.field_datasets.array_numbers[groups[:, None], by_row["dataset"]]
        if self._has_frame_steps:
            starts[..., self._axis_index["t"]] *= corners.frame_step[:, None]
            by_row["step"][..., self._axis_index["t"]] *= corners.frame_step[:, None]
        for name, scale in self._cells_per_corner_step.items():
            starts[..., self._axis_index[name]] += corners.cells[name][:, None] * scale
        if cutout.slab_cells:
            starts += self._slab_shift[symmetries]
            by_row["count"] -= self._slab_shrink[symmetries]
        return self._cut_at_region_edges(by_row.reshape(-1), groups)

    def _template_row(self, cell_run: CellRun, run_number: int) -> Hyperslabs:
        """The hyperslab of one run of channels, for a sample whose corner is at 0."""
        run = self._cutout.channel_runs[run_number]
        table = _ONE_CELL.copy()
        hyperslab = table[0]
        hyperslab["dataset"] = run.dataset
        for name, cell in self._cutout.fixed_cells.items():
            hyperslab["start"][self._axis_index[name]] = cell

        channel_axis = self._axis_index["c"]
        hyperslab["start"][channel_axis] = run.channels.start
        hyperslab["count"][channel_axis] = len(run.channels)
        hyperslab["corner"][channel_axis] = run.cutout_index

        for name, axis in self._cutout.axes.items():
            index = self._axis_index[name]
            offsets = axis.offsets  # in the region's cells, which may themselves have a step
            if name == cell_run.axis:
                offsets = cell_run.offsets
                hyperslab["corner"][index] = cell_run.cutout_index
            hyperslab["start"][index] = offsets[0] * axis.region.step
            if not axis.follows_corner:
                hyperslab["start"][index] += axis.region.start
            hyperslab["step"][index] = axis.region.step
            if len(offsets) > 1:
                hyperslab["step"][index] *= offsets[1] - offsets[0]
            hyperslab["count"][index] = len(offsets)
        return table

    def _cut_at_region_edges(self, hyperslabs: Hyperslabs, groups: Array) -> Hyperslabs:
        """Wrap around periodic axes. On others, split off the padding for `map_to_datasets`."""
        for name, axis in self._cutout.axes.items():
            index = self._axis_index[name]
            if name in self._laps:
                period = _period(axis, groups, hyperslabs)
                hyperslabs = cut(hyperslabs, index, self._laps[name], unit=period)
                hyperslabs["start"][:, index] %= _period(axis, groups, hyperslabs)
            elif axis.pad:
                first, last = _region_bounds(axis, groups, hyperslabs)
                both_ends = np.arange(2)
                hyperslabs = cut(hyperslabs, index, both_ends, origin=first, unit=last + 1 - first)
        return hyperslabs


def map_to_datasets(hyperslabs: Hyperslabs, cutout: Cutout, groups: Array) -> Hyperslabs:
    """Map each hyperslab to its dataset's axes, in place. Padding repeats the cell at the edge."""
    datasets = cutout.field_datasets
    for axis in cutout.axes.values():
        if axis.pad:
            index = datasets.hyperslab_dimension[axis.name]
            starts = hyperslabs["start"][:, index]
            nearest_inside = starts.clip(*_region_bounds(axis, groups, hyperslabs))
            _repeat_one_cell(hyperslabs, nearest_inside != starts, index)
            starts[:] = nearest_inside
    if not datasets.has_mixed_layouts:
        return hyperslabs

    for dataset in set(hyperslabs["dataset"].tolist()):
        layout = datasets.layouts[dataset]
        is_in_dataset = hyperslabs["dataset"] == dataset
        mapped = hyperslabs[is_in_dataset]
        for name in layout.broadcast:
            _repeat_one_cell(mapped, slice(None), datasets.hyperslab_dimension[name])
            mapped["start"][:, datasets.hyperslab_dimension[name]] = 0
        for column in ("start", "step", "count", "cutout_axis"):
            mapped[column] = mapped[column][:, datasets.field_dimensions[dataset]]
        if "cc" in layout.axes:  # a tensor; each hyperslab lies within one of its rows
            row_axis = layout.axes.index("c") - len(layout.axes)
            tensor_row, tensor_column = np.divmod(mapped["start"][:, row_axis], layout.row_length)
            mapped["start"][:, row_axis] = tensor_row
            mapped["start"][:, row_axis + 1] = tensor_column
            mapped["count"][:, row_axis] = 1
            mapped["cutout_axis"][:, row_axis] = 0
        hyperslabs[is_in_dataset] = mapped
    return hyperslabs


def single_hyperslab(array: int, cells: Sequence[range], out: Array) -> tuple[Hyperslabs, Array]:
    """Tables of one hyperslab, which has these cells, and of one patch, which is `out`."""
    hyperslabs = Hyperslab.new(
        array=array,
        start=pad_to_rank([axis_cells.start for axis_cells in cells], 0),
        step=pad_to_rank([axis_cells.step for axis_cells in cells], 1),
        count=pad_to_rank([len(axis_cells) for axis_cells in cells], 1),
        cutout_axis=tuple(range(MAX_NDIM)),
        repeats=1,
    )
    return hyperslabs, Patch.new(address=address_of(out), strides=pad_to_rank(out.strides, 0))


def cut(
    hyperslabs: Hyperslabs, axis: int, edges: Array, origin: Any = 0, unit: Any = 1
) -> Hyperslabs:
    """Cut hyperslabs along an axis, so that none crosses an edge. The parts keep their order.

    The edges lie at the cells `origin + edges * unit`. Both are one number, or one per hyperslab.
    An *interval* is the space before an edge, and has its number; the last lies after them all.
    """
    start = hyperslabs["start"][:, axis] - origin
    step = hyperslabs["step"][:, axis]
    count = hyperslabs["count"][:, axis]
    first_interval = edges.searchsorted(start // unit, "right")
    last_interval = edges.searchsorted((start + (count - 1) * step) // unit, "right")
    num_parts = last_interval - first_interval + 1
    parent = np.arange(len(hyperslabs)).repeat(num_parts)
    if len(parent) == len(hyperslabs):
        return hyperslabs

    # From here on, each array has a value for each part.
    parts = hyperslabs.take(parent)
    part_numbers = np.arange(len(parts))
    interval = part_numbers + (first_interval + num_parts - num_parts.cumsum())[parent]
    start = start[parent]
    step = step[parent]
    if isinstance(unit, np.ndarray):
        unit = unit[parent]
    lower = np.where(interval > 0, edges[interval - 1] * unit, -_FAR)
    upper = np.where(interval < len(edges), edges.take(interval, mode="clip") * unit, _FAR)
    cells_before = np.maximum(-((start - lower) // step), 0)  # a division that rounds up
    cells_within = np.minimum(-((start - upper) // step), count[parent]) - cells_before

    parts["start"][:, axis] += cells_before * step
    parts["corner"][part_numbers, parts["cutout_axis"][:, axis]] += cells_before
    parts["count"][:, axis] = cells_within
    if cells_within.all():
        return parts
    return np.asarray(parts[cells_within > 0])  # a long step may skip a whole interval


def _region_bounds(axis: Axis, groups: Array, hyperslabs: Hyperslabs) -> tuple[Any, Any]:
    """The region's first and last cell: for each hyperslab, if the groups differ in size."""
    group_of_hyperslab = None
    if axis.group_regions:
        group_of_hyperslab = groups[hyperslabs["row"]]
    first, length = axis.region_start_and_length(group_of_hyperslab)
    return first, first + (length - 1) * axis.region.step


def _period(axis: Axis, groups: Array, hyperslabs: Hyperslabs) -> Any:
    first, last = _region_bounds(axis, groups, hyperslabs)
    return last - first + axis.region.step


def _repeat_one_cell(hyperslabs: Hyperslabs, chosen: Array | slice, axis: int) -> None:
    """Have the chosen hyperslabs read one cell of this axis, and fill their length with it."""
    hyperslabs["repeats"][chosen, axis] *= hyperslabs["count"][chosen, axis]
    hyperslabs["count"][chosen, axis] = 1
