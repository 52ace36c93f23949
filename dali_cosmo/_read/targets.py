"""Finds the *targets* of `focus`: a field's cells above a number. It keeps a fair few of them.

Each frame has a table of fixed size. A cell's number decides its place there, and of the cells that
meet at one place, the one with the least hash stays. So it does not matter how the frames were cut
into blocks, or which rank read which.
"""

import dataclasses
import hashlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from dali_cosmo import _sharing
from dali_cosmo._arrays import Array, address_of, c_strides, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._errors import SpecError
from dali_cosmo._native.compiler import Kernel
from dali_cosmo._native.memory import Numbers
from dali_cosmo._notice import Tally, slow_work
from dali_cosmo._plan.plan import Draws
from dali_cosmo._plan.streams import one_below
from dali_cosmo._read.blocks import Cells, Cutter
from dali_cosmo._read.cutouts import Errors
from dali_cosmo._read.reader import Reader
from dali_cosmo._spec.schema import FocusKeys

# These three decide which cells are kept, and so the batches that a seed gives.
_MOST_KEPT, _MOST_IN_A_FRAME, _FEWEST_IN_A_FRAME = 2**22, 2**14, 4
_GOLDEN = 0x1E3779B97F4A7C15  # odd, so that multiplying by it spreads cells without merging any
_EMPTY = 2**62
_BLOCK_VALUES = 2**21
_LEAST_LOT_VALUES, _MOST_LOTS = 2**24, 256
_READ_BY = {"dataset", "axes", "channels", "unpack", "dtype", "resolution"}


@dataclasses.dataclass(frozen=True, eq=False)
class FoundTargets:
    catalog: Catalog
    field: Field
    first_frames: Array  # of each trajectory, numbered right through
    firsts: Array  # each of those frames' first place in `cells`, then the total
    cells: Array  # numbered in C order, in the field's own cells

    def counts(self, index: Array) -> tuple[Array, Array]:
        """The field's frames in each sample, and how many targets each has."""
        windows, time = self.catalog.windows_of(index), self.field.geometry.time
        frames = self.first_frames[windows.trajectory, None]
        frames = frames + windows.frames(integers(time.taken)) if time else frames
        return frames, self.firsts[frames + 1] - self.firsts[frames]

    def pick(self, index: Array, chances: Array) -> tuple[Array, Array]:
        frames, counts = self.counts(index)
        ends, rows = counts.cumsum(1), np.arange(len(index))
        number = chances % ends[:, -1].clip(min=1)
        at = (ends > number[:, None]).argmax(1)
        places = self.firsts[frames[rows, at] + 1] - ends[rows, at] + number
        has_one = ends[:, -1] > 0
        cells = np.where(has_one, self.cells.take(places, mode="clip"), 0)
        resolution = self.field.geometry.space[0].resolution
        return has_one, np.transpose(np.unravel_index(cells, _hull_of(self.field))) // resolution

    def samples_with_one(self) -> Iterator[int]:
        """Counted in portions, since there may be millions."""
        for start in range(0, len(self.catalog), 2**16):
            index = np.arange(start, min(start + 2**16, len(self.catalog)))
            yield int(self.counts(index)[1].any(1).sum())


def find_targets(catalog: Catalog, keys: FocusKeys, reader: Reader, skips: bool) -> FoundTargets:
    """With `skips`, what cannot be read has no target."""
    field = dataclasses.replace(catalog.fields[keys.field], steps=())
    scan = _Scan(Cutter(catalog, field, reader, _BLOCK_VALUES), keys.above, skips)
    table = scan.table(_sharing.digest(_identity(catalog, field), keys.above, skips), reader)
    is_kept = table != _EMPTY
    firsts = np.append(0, np.count_nonzero(is_kept, 1).cumsum())
    cells = table[is_kept] & (1 << scan.cell_bits) - 1
    found = FoundTargets(catalog, field, scan.first_frames, firsts, cells)
    if not any(found.samples_with_one()):
        raise SpecError(
            f"focus.above: no sample of {catalog.split} has a cell of {keys.field} above "
            f"{keys.above:g}. Lower it. It counts in stored values, before `normalize`."
        )
    return found


def _hull_of(field: Field) -> list[int]:
    return [len(axis.cells) for axis in field.geometry.space]


def _identity(catalog: Catalog, field: Field) -> list[object]:
    schema, arrays = catalog.schema, catalog.arrays_of(field.cutout)
    return [
        _sharing.code_version(),
        [each.identity for array in arrays for each in array.with_sources()],
        schema.fields[field.name].model_dump(include=_READ_BY),
        [schema.region, schema.join, [axis.name for axis in field.geometry.axes]],
        [hashlib.sha256(each.tobytes()).hexdigest() for each in (catalog.group, catalog.row)],
    ]


class _Task(NamedTuple):
    """One block of several frames."""

    frames: range
    corner: Cells
    sizes: Cells


class _Scan:
    def __init__(self, cutter: Cutter, above: float, skips: bool) -> None:
        self._cutter, self._skips, self._stop = cutter, skips, threading.Event()
        catalog, field = cutter.catalog, cutter.field
        self._above = comparable(above, field.cutout.dtype)
        self._unpicked = sorted(set(range(len(field.cutout.channels))) - set(field.picks))
        self.first_frames = np.append(0, catalog.timeline.windows[catalog.group].cumsum())
        self.cell_bits = (math.prod(hull := _hull_of(field)) - 1).bit_length()
        self._strides = dict(zip(field.geometry.names, c_strides(hull, 1), strict=True))
        most = min(max(_MOST_KEPT // len(catalog), _FEWEST_IN_A_FRAME), _MOST_IN_A_FRAME)
        self._place_bits = min(most.bit_length() - 1, self.cell_bits)

    def table(self, key: str, reader: Reader) -> Array:
        """A row for each frame. Threads and ranks share the work by *lots*, each saved alone."""
        lots, table = self._lots(), self._empty(len(self._cutter.catalog))
        paths = [_sharing.cache_path("targets", key, number) for number in range(len(lots))]
        self._cutter.cutouts(1, lots[0][0].sizes), _note.address()  # compile on this thread
        with (
            slow_work("Finding the cells for `focus`", sum(map(len, lots))) as tally,
            ThreadPoolExecutor(reader.pace.workers, "dali_cosmo-focus") as pool,
        ):
            tallies = [Tally() for _ in lots]
            tally.parts = tallies

            def make(number: int) -> tuple[Array, Array]:
                return self._of_lot(lots[number], tallies[number])

            try:
                for number, (places, found) in _sharing.made_in_lots(paths, make, pool):
                    table.ravel()[places] = np.minimum(table.ravel()[places], found)
                    tallies[number].done = len(lots[number])
            finally:
                self._stop.set()
                pool.shutdown(cancel_futures=True)
        return table

    def _empty(self, frames: int) -> Array:
        return np.full((frames, 1 << self._place_bits), _EMPTY)

    def _tasks(self) -> Iterator[_Task]:
        cutter = self._cutter
        bounds = [0, *np.flatnonzero(np.diff(cutter.grid_of)) + 1, len(cutter.grid_of)]
        for start, stop in itertools.pairwise(bounds):
            frames = range(self.first_frames[start], self.first_frames[stop])
            at_once, blocks = cutter.cuttings[cutter.grid_of[start]]
            values = len(cutter.field.cutout.channels) * math.prod(blocks[0][1])
            at_once = max(at_once, _BLOCK_VALUES // values)
            for first, block in itertools.product(range(0, len(frames), at_once), blocks):
                yield _Task(frames[first : first + at_once], *block)

    def _lots(self) -> list[Sequence[_Task]]:
        tasks = list(self._tasks())
        sizes = integers([len(task.frames) * math.prod(task.sizes) for task in tasks])
        sizes *= len(self._cutter.field.cutout.channels)
        numbers = (sizes.cumsum() - sizes) // max(_LEAST_LOT_VALUES, sizes.sum() // _MOST_LOTS + 1)
        bounds = [0, *np.flatnonzero(np.diff(numbers)) + 1, len(tasks)]
        return [tasks[start:stop] for start, stop in itertools.pairwise(bounds)]

    def _of_lot(self, tasks: Sequence[_Task], tally: Tally) -> tuple[Array, Array]:
        """The places that it fills in the whole table, and their entries."""
        first = tasks[0].frames.start
        table = self._empty(tasks[-1].frames.stop - first)
        cutout = self._cutter.field.cutout
        most = len(cutout.channels) * max(len(t.frames) * math.prod(t.sizes) for t in tasks)
        buffers = np.empty(most, cutout.dtype), np.empty(most, bool)
        for task in tasks:
            if self._stop.is_set():
                raise InterruptedError
            self._note(task, self._is_above(task, *buffers), table[task.frames.start - first :])
            tally.done += 1
        places = np.flatnonzero(table != _EMPTY)
        return places + first * table.shape[1], table.ravel()[places]

    def _is_above(self, task: _Task, values: Array, flags: Array) -> Array:
        """With the axes of the cutout, after one for the frames."""
        cutouts, rows = self._cutter.cutouts(1, task.sizes), len(task.frames)
        shape = rows, *cutouts.cutout.shape
        values, flags = (each[: math.prod(shape)].reshape(shape) for each in (values, flags))
        index, corner = np.arange(rows) + task.frames.start, integers([task.corner]).repeat(rows, 0)
        draws = Draws(index, corner, np.zeros_like(index), {}, np.ones(rows, bool))
        errors: Errors = {}
        for own in cutouts.slices(draws):
            errors |= cutouts.copy(own, draws, values, is_used_at_once=True)
        if errors and not self._skips:
            raise errors[min(errors)]
        np.greater(values, self._above, out=flags)
        flags[list(errors)] = False
        np.moveaxis(flags, 1 + cutouts.cutout.order.index("c"), 0)[self._unpicked] = False
        return flags

    def _note(self, task: _Task, flags: Array, table: Array) -> None:
        order, names = self._cutter.field.cutout.order, self._cutter.field.geometry.names
        axes = zip(flags.shape[1:], (self._strides.get(name, 0) for name in order), strict=True)
        shape, strides = integers([each for each in axes if each[0] > 1] or [(1, 0)]).T.copy()
        first = sum(self._strides[name] * at for name, at in zip(names, task.corner, strict=True))
        hits = np.flatnonzero(flags)
        _note(
            *(address_of(hits), len(hits), address_of(shape), address_of(strides), len(shape)),
            *(first, task.frames.start, address_of(table), self.cell_bits, self._place_bits),
        )


def comparable(above: float, dtype: np.dtype[np.generic]) -> Array:
    """In the values' type, so that a stored float32 0.1 is not above the spec's 0.1."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array(above, np.float64).astype(dtype)
    limits = np.iinfo(dtype.name)
    return (
        np.array(-np.inf)
        if above < limits.min
        else np.array(math.floor(min(above, limits.max)), dtype)
    )


@Kernel
def _note(
    hits: Numbers,
    count: int,
    shape: Numbers,
    strides: Numbers,
    rank: int,
    first_cell: int,
    first_frame: int,
    table: Numbers,
    cell_bits: int,
    place_bits: int,
) -> None:
    """Enter the hits, which count the values of a block of this shape, frame after frame."""
    length, cells = shape[rank - 1], (1 << cell_bits) - 1
    line_start, line_cell, row = -length, 0, 0
    for i in range(count):
        if hits[i] >= line_start + length:
            row, line_cell = hits[i] // length, first_cell
            line_start = row * length
            for back in range(2, rank + 1):
                row, at = divmod(row, shape[rank - back])
                line_cell += at * strides[rank - back]
        cell = line_cell + (hits[i] - line_start) * strides[rank - 1]
        spread = (cell * (_GOLDEN >> (61 - cell_bits) | 1)) & cells
        place = (row << place_bits) + (spread >> (cell_bits - place_bits))
        entry = one_below((first_frame + row) << 32, cell, _EMPTY) & ~cells | cell
        table[place] = min(table[place], entry)
