"""A batch as a table of boxes to copy. Everything here is pure, and works on whole columns.

A *box* is a hyperslab of one stored array, with its place in one sample's *window* (the crop as it
is stored; see `_catalog/field.py`). A *row* is one sample of the batch. A crop of 4 cells from
cell 6 of a periodic axis of 8, for a field that joins two datasets, is four boxes:

    row  array  start (c, x)  count (c, x)  corner (c, x)
    0    0      0, 6          1, 2          0, 0
    0    0      0, 0          1, 2          0, 2
    0    1      0, 6          3, 2          1, 0
    0    1      0, 0          3, 2          1, 2

Boxes are made and cut on the axes of the field. They are then mapped to each dataset's own axes,
and from a virtual dataset to its sources.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._formats import virtual
from dali_cosmo._formats.stored_array import RANK
from dali_cosmo._plan.plan import Draws

Reads = Array  # a table of `BOX` records

BOX = np.dtype(
    [
        ("row", np.int64),  # which sample of the batch
        ("dataset", np.int64),  # which of the field's datasets
        ("array", np.int64),  # that dataset in this sample's group: an index in `Catalog.arrays`
        ("holder", np.int64),  # the array with the bytes: `array`, or its source if it is virtual
        ("tile", np.int64),  # see `slices.py`
        ("start", np.int64, RANK),  # on each axis of the holder
        ("step", np.int64, RANK),
        ("count", np.int64, RANK),
        ("fills", np.int64, RANK),  # the window's axis for each axis of the holder
        ("corner", np.int64, RANK),  # where the box starts in the window
        ("repeats", np.int32, RANK),  # copies along each window axis, to broadcast or pad
    ]
)
_ONE_CELL = np.array([(0, 0, 0, 0, 0, 0, 1, 1, range(RANK), 0, 1)], BOX)
_FAR = 2**61


def boxes(field: Field, catalog: Catalog, draws: Draws) -> Reads:
    place, rows = field.table_axis, len(draws.index)
    reads = _ONE_CELL.repeat(rows * len(field.needed))
    by_run = reads.reshape(rows, -1).T
    by_run["row"] = np.arange(rows)
    trajectory, first_frame = catalog.windows_of(draws.index)
    if "n" in field.stored_axes:
        by_run["start"][..., place["n"]] = catalog.row[trajectory]
    for name, cell in field.geometry.dropped.items():
        reads["start"][:, place[name]] = cell
    datasets, first_channels = field.run_sources[draws.symmetry].T
    group, time = catalog.group[trajectory], catalog.timeline
    for own, (stretch, number) in zip(by_run, field.needed, strict=True):
        run, frames = field.runs[number], stretch.frames
        own["dataset"] = datasets[number]
        own["array"] = own["holder"] = field.arrays[group, datasets[number]]
        _set(own, place["c"], first_channels[number], 1, len(run.channels), run.place)
        if field.is_timed:
            start = time.stored(group, first_frame + frames.start)
            _set(own, place["t"], start, frames.step * time.cells.step, len(frames), stretch.place)
    for axis, corner in zip(field.geometry.axes, draws.corner.T, strict=True):
        cells, at = axis.cells, place[axis.name]
        can_move = axis.is_shifted or axis.crop - 2 * axis.pad < len(cells)
        first = (corner * axis.resolution if can_move else 0) - axis.pad
        by_run["start"][..., at] = cells.start + first * cells.step
        reads["step"][:, at], reads["count"][:, at] = cells.step, axis.crop
    for axis in field.geometry.axes:
        cells, at = axis.cells, place[axis.name]
        if axis.is_periodic and (axis.is_shifted or axis.pad):
            extent, laps = len(cells) * cells.step, axis.pad // len(cells) + 1
            reads = cut(reads, at, np.arange(-laps, laps + 2) * extent)
            reads["start"][:, at] %= extent
        elif axis.pad:
            reads = cut(reads, at, integers([cells.start, cells[-1] + 1]))
    return reads


def _set(reads: Reads, axis: int, start: Array, step: int, count: int, corner: int) -> None:
    reads["start"][:, axis], reads["step"][:, axis] = start, step
    reads["count"][:, axis], reads["corner"][:, axis] = count, corner


def in_datasets(reads: Reads, field: Field) -> Reads:
    """Map each box to its dataset's axes. A box beyond the region repeats the cell at the edge."""
    for name, cells in ((a.name, a.cells) for a in field.geometry.axes if a.pad):
        axis = field.table_axis[name]
        inside = reads["start"][:, axis].clip(cells.start, cells[-1])
        _repeat_one_cell(reads, inside != reads["start"][:, axis], axis)
        reads["start"][:, axis] = inside
    if not field.has_mixed_forms:
        return reads
    for number in set(reads["dataset"].tolist()):
        form, fills = field.forms[number], field.fills[number]
        own = reads[is_own := reads["dataset"] == number]
        for name in form.broadcast + "t" * (field.is_timed and "t" not in form.axes):
            _repeat_one_cell(own, slice(None), field.table_axis[name])
            own["start"][:, field.table_axis[name]] = 0
        for column in ("start", "step", "count", "fills"):
            own[column] = own[column][:, fills]
        if "cc" in form.axes:  # a box lies within one row of the tensor
            rows = form.axes.index("c") - len(form.axes)
            row_and_column = np.divmod(own["start"][:, rows], form.row_length)
            own["start"][:, rows], own["start"][:, rows + 1] = row_and_column
            own["count"][:, rows], own["fills"][:, rows] = 1, 0
        reads[is_own] = own
    return reads


def _repeat_one_cell(reads: Reads, which: Array | slice, axis: int) -> None:
    reads["repeats"][which, axis] *= reads["count"][which, axis]
    reads["count"][which, axis] = 1


def one_box(array: int, cells: Sequence[range]) -> Reads:
    reads, own = _ONE_CELL.copy(), slice(RANK - len(cells), None)
    reads["array"] = reads["holder"] = array
    for column, values in zip(
        ("start", "step", "count"),
        np.reshape([(c.start, c.step, len(c)) for c in cells], (-1, 3)).T,
        strict=True,
    ):
        reads[column][0, own] = values
    return reads


def cut(reads: Reads, axis: int, edges: Array, origin: Array | int = 0) -> Reads:
    """Cut the boxes so that none crosses an edge. Edges are stored cells, counted from `origin`."""
    start = reads["start"][:, axis] - origin
    step, count = reads["step"][:, axis], reads["count"][:, axis]
    first = edges.searchsorted(start, "right")
    parts = edges.searchsorted(start + (count - 1) * step, "right") - first + 1
    whose = np.arange(len(reads)).repeat(parts)
    if len(whose) == len(reads):
        return reads
    between = np.arange(len(whose)) + (first + parts - parts.cumsum())[whose]
    lower = np.where(between > 0, edges[between - 1], -_FAR)
    upper = np.where(between < len(edges), edges.take(between, mode="clip"), _FAR)
    reads, start, step = reads.take(whose), start[whose], step[whose]
    before = np.maximum(-((start - lower) // step), 0)
    within = np.minimum(-((start - upper) // step), count[whose]) - before
    reads["start"][:, axis] += before * step
    reads["corner"][np.arange(len(reads)), reads["fills"][:, axis]] += before
    reads["count"][:, axis] = within
    return reads if within.all() else reads[within > 0]  # a long step may skip a whole part


def in_sources(reads: Reads, mosaics: Mapping[int, tuple[virtual.Mosaic, Array]]) -> Reads:
    """Point the boxes of virtual datasets at their sources. Parts with no source stay as is."""
    if not mosaics:
        return reads
    present = mosaics.keys() & set(reads["array"].tolist())
    parts = [reads[~np.isin(reads["array"], list(present))]]
    parts += [_in_sources(reads[reads["array"] == number], *mosaics[number]) for number in present]
    reads = np.concatenate(parts)
    return reads[reads["tile"].argsort(kind="stable")]


def _in_sources(reads: Reads, mosaic: virtual.Mosaic, mappings: Array) -> Reads:
    for axis, edges in enumerate(mosaic.edges):
        reads = cut(reads, axis, edges) if len(edges) else reads
    starts = zip(mosaic.edges, reads["start"].T, strict=True)
    numbers = mosaic.mapping[tuple(edges.searchsorted(start, "right") for edges, start in starts)]
    moved, mapping = reads[numbers >= 0], mappings[numbers[numbers >= 0]].swapaxes(0, 1)
    fills, step = mapping[virtual.FILLS], mapping[virtual.SOURCE_STEP]
    inside = np.take_along_axis(moved["start"] - mapping[virtual.START], fills, 1)
    moved["holder"] += 1 + mapping[virtual.SOURCE, :, 0]
    moved["start"] = mapping[virtual.SOURCE_START] + inside * step
    moved["step"] = np.take_along_axis(moved["step"], fills, 1) * step
    moved["count"] = np.take_along_axis(moved["count"], fills, 1)
    moved["fills"] = np.take_along_axis(moved["fills"], fills, 1)
    reads[numbers >= 0] = moved
    return reads
