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

from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import RANK, Array, address_of, integers, padded
from dali_cosmo._catalog.catalog import Corners
from dali_cosmo._catalog.fields.cutout import Cutout, Stretch
from dali_cosmo._catalog.fields.geometry import Axis
from dali_cosmo._read.kernel.records import Hyperslab, Patch

Hyperslabs = Array  # a table of `Box` records

_ONE_CELL = Hyperslab.holding(step=1, count=1, fills=range(RANK), repeats=1)
_FAR = 2**61


class HyperslabMaker:
    """All samples have the same boxes, but for their arrays and their corners."""

    def __init__(self, cutout: Cutout, has_frame_steps: bool) -> None:
        self._cutout, self._place = cutout, cutout.stored.table_axis
        self._is_stretched = has_frame_steps and "t" in cutout.axes
        self._laps = {  # the multiples of its extent at which a periodic axis may wrap
            name: np.arange(-(laps := axis.pad // axis.fewest_cells + 1), laps + 2)
            for name, axis in cutout.axes.items()
            if axis.is_periodic and (axis.is_shifted or axis.pad)
        }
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

    def _box(self, stretch: Stretch, number: int) -> Hyperslabs:
        hyperslabs, run, place = _ONE_CELL.copy(), self._cutout.runs[number], self._place
        [hyperslab] = hyperslabs
        hyperslab["dataset"] = run.dataset
        for name, cell in self._cutout.dropped.items():
            hyperslab["start"][place[name]] = cell
        _set(hyperslab, place["c"], run.channels.start, 1, len(run.channels), run.place)
        for name, axis in self._cutout.axes.items():
            taken, corner = stretch[1:3] if name == stretch.axis else (axis.taken, 0)
            start = taken[0] * axis.cells.step + (0 if axis.follows_corner else axis.cells.start)
            step = (taken[1] - taken[0] if taken[1:] else 1) * axis.cells.step
            _set(hyperslab, place[name], start, step, len(taken), corner)
        return hyperslabs

    def hyperslabs(self, corners: Corners, symmetries: Array) -> Hyperslabs:
        """The arguments have a value for each row."""
        cutout, place, groups = self._cutout, self._place, corners.group
        by_row = self._template[None].repeat(len(groups), 0)
        by_row["row"], starts = np.arange(len(groups))[:, None], by_row["start"]
        if cutout.runs_by_symmetry is not None:
            origins = self._origins[cutout.runs_by_symmetry[symmetries][:, self._runs]]
            by_row["dataset"], starts[..., place["c"]] = origins[..., 0], origins[..., 1]
        arrays = cutout.stored.arrays[groups[:, None], by_row["dataset"]]
        by_row["array"] = by_row["holder"] = arrays
        for column in ("start", "step") if self._is_stretched else ():
            by_row[column][..., place["t"]] *= corners.frame_step[:, None]
        for name, scale in self._scales.items():
            starts[..., place[name]] += corners.cells[name][:, None] * scale
        if cutout.bands:
            starts += self._skipped[symmetries]
            by_row["count"] -= self._left_out[symmetries]
        hyperslabs = by_row.reshape(-1)
        for name, axis in cutout.axes.items():
            if (laps := self._laps.get(name)) is not None:
                hyperslabs = cut(
                    hyperslabs, place[name], laps, unit=_period(axis, groups, hyperslabs)
                )
                hyperslabs["start"][:, place[name]] %= _period(axis, groups, hyperslabs)
            elif axis.pad:
                first, last = _bounds(axis, groups, hyperslabs)
                hyperslabs = cut(hyperslabs, place[name], np.arange(2), first, last + 1 - first)
        return hyperslabs


def _bounds(axis: Axis, groups: Array, hyperslabs: Hyperslabs) -> tuple[Any, Any]:
    """The first and last cell of the region; for each box, if they differ."""
    start, length = axis.bounds(groups[hyperslabs["row"]] if axis.unequal else None)
    return start, start + (length - 1) * axis.cells.step


def _period(axis: Axis, groups: Array, hyperslabs: Hyperslabs) -> Any:
    first, last = _bounds(axis, groups, hyperslabs)
    return last - first + axis.cells.step


def _set(hyperslab: Hyperslabs, axis: int, start: int, step: int, count: int, corner: int) -> None:
    hyperslab["start"][axis], hyperslab["step"][axis] = start, step
    hyperslab["count"][axis], hyperslab["corner"][axis] = count, corner


def in_datasets(hyperslabs: Hyperslabs, cutout: Cutout, groups: Array) -> Hyperslabs:
    """Map each box to its dataset's axes. A box beyond the region repeats the cell at the edge."""
    stored = cutout.stored
    for own in (own for own in cutout.axes.values() if own.pad):
        axis = stored.table_axis[own.name]
        inside = hyperslabs["start"][:, axis].clip(*_bounds(own, groups, hyperslabs))
        _repeat_one_cell(hyperslabs, inside != hyperslabs["start"][:, axis], axis)
        hyperslabs["start"][:, axis] = inside
    if not stored.has_mixed_forms:
        return hyperslabs
    for number in set(hyperslabs["dataset"].tolist()):
        form, fills = stored.forms[number], stored.fills[number]
        own = hyperslabs[is_own := hyperslabs["dataset"] == number]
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
        hyperslabs[is_own] = own
    return hyperslabs


def _repeat_one_cell(hyperslabs: Hyperslabs, which: Array | slice, axis: int) -> None:
    hyperslabs["repeats"][which, axis] *= hyperslabs["count"][which, axis]
    hyperslabs["count"][which, axis] = 1


def single_hyperslab(array: int, cells: Sequence[range], out: Array) -> tuple[Hyperslabs, Array]:
    """The box of these cells, and the patch that puts them in `out`."""
    hyperslabs, own = _ONE_CELL.copy(), slice(RANK - len(cells), None)
    hyperslabs["array"] = hyperslabs["holder"] = array
    for column, values in zip(
        ("start", "step", "count"),
        np.reshape([(c.start, c.step, len(c)) for c in cells], (-1, 3)).T,
        strict=True,
    ):
        hyperslabs[column][0, own] = values
    return hyperslabs, Patch.holding(address=address_of(out), strides=padded(out.strides, 0))


def cut(
    hyperslabs: Hyperslabs, axis: int, edges: Array, origin: Any = 0, unit: Any = 1
) -> Hyperslabs:
    """Cut the boxes so that none crosses an edge.

    Edges count `unit` stored cells each, from `origin`. Both may differ from box to box.
    """
    start = hyperslabs["start"][:, axis] - origin
    step, count = hyperslabs["step"][:, axis], hyperslabs["count"][:, axis]
    first = edges.searchsorted(start // unit, "right")
    parts = edges.searchsorted((start + (count - 1) * step) // unit, "right") - first + 1
    whose = np.arange(len(hyperslabs)).repeat(parts)
    if len(whose) == len(hyperslabs):
        return hyperslabs
    between = np.arange(len(whose)) + (first + parts - parts.cumsum())[whose]
    unit = unit[whose] if isinstance(unit, np.ndarray) else unit
    lower = np.where(between > 0, edges[between - 1] * unit, -_FAR)
    upper = np.where(between < len(edges), edges.take(between, mode="clip") * unit, _FAR)
    hyperslabs, start, step = hyperslabs.take(whose), start[whose], step[whose]
    before = np.maximum(-((start - lower) // step), 0)
    within = np.minimum(-((start - upper) // step), count[whose]) - before
    hyperslabs["start"][:, axis] += before * step
    hyperslabs["corner"][np.arange(len(hyperslabs)), hyperslabs["fills"][:, axis]] += before
    hyperslabs["count"][:, axis] = within
    return (
        hyperslabs if within.all() else hyperslabs[within > 0]
    )  # a long step may skip a whole part
