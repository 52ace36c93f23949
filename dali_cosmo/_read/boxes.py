"""A batch as a table of boxes to copy. Everything here is pure, and works on whole columns.

A *box* is a hyperslab of one stored array, with its place in one sample's cutout. A *row* is one
sample of the batch. A crop of 4 cells from cell 6 of a periodic axis of 8, for a field that joins
two datasets, is four boxes:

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

from dali_cosmo._arrays import RANK, Array, address_of, integers, padded
from dali_cosmo._catalog.cutout import Cutout, Stretch
from dali_cosmo._formats import virtual
from dali_cosmo._read.records import Box, Patch

Boxes = Array  # a table of `Box` records

_ONE_CELL = Box.holding(step=1, count=1, fills=range(RANK), repeats=1)
_FAR = 2**61


class BoxMaker:
    """All samples have the same boxes, but for their arrays and their corners."""

    def __init__(self, cutout: Cutout) -> None:
        self._cutout, self._place = cutout, cutout.stored.table_axis
        self._runs = integers([run for _, run in cutout.needed])
        self._origins = integers([(run.dataset, run.channels.start) for run in cutout.runs])
        self._template = np.concatenate([self._box(*each) for each in cutout.needed])
        moving = {name: a.resolution for name, a in cutout.axes.items() if a.follows_corner}
        self._scales = moving | ({"n": 1} if "n" in cutout.stored.axes else {})
        # For each symmetry, what turns a box of the whole crop into one of the slab.
        self._skipped, self._left_out = np.zeros((2, len(cutout.bands), 1, RANK), np.int64)
        for number, (name, cells) in enumerate(cutout.bands):
            axis, at = cutout.axes[name], (number, 0, self._place[name])
            self._skipped[at] = cells.start * axis.cells.step
            self._left_out[at] = axis.crop - len(cells)

    def _box(self, stretch: Stretch, number: int) -> Boxes:
        boxes, run, place = _ONE_CELL.copy(), self._cutout.runs[number], self._place
        [box] = boxes
        box["dataset"] = run.dataset
        for name, cell in self._cutout.dropped.items():
            box["start"][place[name]] = cell
        _set(box, place["c"], run.channels.start, 1, len(run.channels), run.place)
        for name, axis in self._cutout.axes.items():
            taken, corner = stretch[1:3] if name == stretch.axis else (axis.taken, 0)
            start = taken[0] * axis.cells.step + (0 if axis.follows_corner else axis.cells.start)
            step = (taken[1] - taken[0] if taken[1:] else 1) * axis.cells.step
            _set(box, place[name], start, step, len(taken), corner)
        return boxes

    def boxes(self, groups: Array, corners: Mapping[str, Array], symmetries: Array) -> Boxes:
        """The arguments have a value for each row, and the first two come from `Catalog`."""
        cutout, place = self._cutout, self._place
        by_row = self._template[None].repeat(len(groups), 0)
        by_row["row"], starts = np.arange(len(groups))[:, None], by_row["start"]
        if cutout.turned_runs is not None:
            origins = self._origins[cutout.turned_runs[symmetries][:, self._runs]]
            by_row["dataset"], starts[..., place["c"]] = origins[..., 0], origins[..., 1]
        arrays = cutout.stored.arrays[groups[:, None], by_row["dataset"]]
        by_row["array"] = by_row["holder"] = arrays
        for name, scale in self._scales.items():
            starts[..., place[name]] += corners[name][:, None] * scale
        if cutout.bands:
            starts += self._skipped[symmetries]
            by_row["count"] -= self._left_out[symmetries]
        boxes = by_row.reshape(-1)
        for name, axis in cutout.axes.items():
            cells, at = axis.cells, place[name]
            if axis.is_periodic and (axis.is_shifted or axis.pad):
                extent, laps = len(cells) * cells.step, axis.pad // len(cells) + 1
                boxes = cut(boxes, at, np.arange(-laps, laps + 2) * extent)
                boxes["start"][:, at] %= extent
            elif axis.pad:
                boxes = cut(boxes, at, integers([cells.start, cells[-1] + 1]))
        return boxes


def _set(box: Boxes, axis: int, start: int, step: int, count: int, corner: int) -> None:
    box["start"][axis], box["step"][axis] = start, step
    box["count"][axis], box["corner"][axis] = count, corner


def in_datasets(boxes: Boxes, cutout: Cutout) -> Boxes:
    """Map each box to its dataset's axes. A box beyond the region repeats the cell at the edge."""
    stored = cutout.stored
    for name, cells in ((name, a.cells) for name, a in cutout.axes.items() if a.pad):
        axis = stored.table_axis[name]
        inside = boxes["start"][:, axis].clip(cells.start, cells[-1])
        _repeat_one_cell(boxes, inside != boxes["start"][:, axis], axis)
        boxes["start"][:, axis] = inside
    if not stored.has_mixed_forms:
        return boxes
    for number in set(boxes["dataset"].tolist()):
        form, fills = stored.forms[number], stored.fills[number]
        own = boxes[is_own := boxes["dataset"] == number]
        for name in form.broadcast:
            _repeat_one_cell(own, slice(None), stored.table_axis[name])
            own["start"][:, stored.table_axis[name]] = 0
        for column in ("start", "step", "count", "fills"):
            own[column] = own[column][:, fills]
        if "cc" in form.axes:  # a box lies within one row of the tensor
            rows = form.axes.index("c") - len(form.axes)
            row_and_column = np.divmod(own["start"][:, rows], form.row_length)
            own["start"][:, rows], own["start"][:, rows + 1] = row_and_column
            own["count"][:, rows], own["fills"][:, rows] = 1, 0
        boxes[is_own] = own
    return boxes


def _repeat_one_cell(boxes: Boxes, which: Array | slice, axis: int) -> None:
    boxes["repeats"][which, axis] *= boxes["count"][which, axis]
    boxes["count"][which, axis] = 1


def one_box(array: int, cells: Sequence[range], out: Array) -> tuple[Boxes, Array]:
    """The box of these cells, and the patch that puts them in `out`."""
    boxes, own = _ONE_CELL.copy(), slice(RANK - len(cells), None)
    boxes["array"] = boxes["holder"] = array
    for column, values in zip(
        ("start", "step", "count"),
        np.reshape([(c.start, c.step, len(c)) for c in cells], (-1, 3)).T,
        strict=True,
    ):
        boxes[column][0, own] = values
    return boxes, Patch.holding(address=address_of(out), strides=padded(out.strides, 0))


def cut(boxes: Boxes, axis: int, edges: Array, origin: Array | int = 0) -> Boxes:
    """Cut the boxes so that none crosses an edge. Edges are stored cells, counted from `origin`."""
    start = boxes["start"][:, axis] - origin
    step, count = boxes["step"][:, axis], boxes["count"][:, axis]
    first = edges.searchsorted(start, "right")
    parts = edges.searchsorted(start + (count - 1) * step, "right") - first + 1
    whose = np.arange(len(boxes)).repeat(parts)
    if len(whose) == len(boxes):
        return boxes
    between = np.arange(len(whose)) + (first + parts - parts.cumsum())[whose]
    lower = np.where(between > 0, edges[between - 1], -_FAR)
    upper = np.where(between < len(edges), edges.take(between, mode="clip"), _FAR)
    boxes, start, step = boxes.take(whose), start[whose], step[whose]
    before = np.maximum(-((start - lower) // step), 0)
    within = np.minimum(-((start - upper) // step), count[whose]) - before
    boxes["start"][:, axis] += before * step
    boxes["corner"][np.arange(len(boxes)), boxes["fills"][:, axis]] += before
    boxes["count"][:, axis] = within
    return boxes if within.all() else boxes[within > 0]  # a long step may skip a whole part


def in_sources(boxes: Boxes, mosaics: Mapping[int, tuple[virtual.Mosaic, Array]]) -> Boxes:
    """Point the boxes of virtual datasets at their sources. Parts with no source stay as is."""
    if not mosaics:
        return boxes
    present = mosaics.keys() & set(boxes["array"].tolist())
    parts = [boxes[~np.isin(boxes["array"], list(present))]]
    parts += [_in_sources(boxes[boxes["array"] == number], *mosaics[number]) for number in present]
    boxes = np.concatenate(parts)
    return boxes[boxes["patch"].argsort(kind="stable")]


def _in_sources(boxes: Boxes, mosaic: virtual.Mosaic, mappings: Array) -> Boxes:
    for axis, edges in enumerate(mosaic.edges):
        boxes = cut(boxes, axis, edges) if len(edges) else boxes
    starts = zip(mosaic.edges, boxes["start"].T, strict=True)
    numbers = mosaic.mapping[tuple(edges.searchsorted(start, "right") for edges, start in starts)]
    moved, mapping = boxes[numbers >= 0], mappings[numbers[numbers >= 0]].swapaxes(0, 1)
    fills, step = mapping[virtual.FILLS], mapping[virtual.SOURCE_STEP]
    inside = np.take_along_axis(moved["start"] - mapping[virtual.START], fills, 1)
    moved["holder"] += 1 + mapping[virtual.SOURCE, :, 0]
    moved["start"] = mapping[virtual.SOURCE_START] + inside * step
    moved["step"] = np.take_along_axis(moved["step"], fills, 1) * step
    moved["count"] = np.take_along_axis(moved["count"], fills, 1)
    moved["fills"] = np.take_along_axis(moved["fills"], fills, 1)
    boxes[numbers >= 0] = moved
    return boxes
