"""Finds the *targets* of `focus`: a field's cells above a number. It keeps a fair few of them.

Each frame has a table of a fixed size, so that they take little memory however many there are.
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
from dali_cosmo._arrays import RANK, Array, address_of, aligned_bytes, c_strides, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._errors import SpecError
from dali_cosmo._notice import Tally, slow_work
from dali_cosmo._read.chunk_versions import contents_of
from dali_cosmo._read.cutouts import RowErrors
from dali_cosmo._read.focus.kernel import EMPTY, Search, bound_for, search_patch
from dali_cosmo._read.planning.patches import PatchRule
from dali_cosmo._read.planning.regions import Cells, RegionSplitter
from dali_cosmo._read.reader import Destination, Reader
from dali_cosmo._sampling.plan import Draws
from dali_cosmo._spec.schema import FocusKeys

# These three decide which cells are kept, and so the batches that a seed gives.
_MOST_KEPT, _MOST_IN_A_FRAME, _FEWEST_IN_A_FRAME = 2**22, 2**14, 4
_BLOCK_VALUES = 2**23
_LEAST_LOT_VALUES, _MOST_LOTS = 2**24, 256
_TRIES = 4
_MOST_SEARCHED = 2**44
_READ_BY = {"dataset", "axes", "channels", "unpack", "dtype", "resolution", "raw"}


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
    _require_searchable(catalog, field)
    scan = _Scan(
        RegionSplitter(catalog, field, reader, _BLOCK_VALUES, PatchRule(is_transformed=True)),
        keys.above,
        skips,
    )
    table = scan.table(_sharing.digest(_identity(catalog, field), keys.above), reader)
    is_kept = table != EMPTY
    firsts = np.append(0, np.count_nonzero(is_kept, 1).cumsum())
    cells = table[is_kept] & (1 << scan.cell_bits) - 1
    found = FoundTargets(catalog, field, scan.first_frames, firsts, cells)
    if not any(found.samples_with_one()):
        raise SpecError(
            f"focus.above: no sample of {catalog.split} has a cell of {keys.field} above "
            f"{keys.above:g}. Lower it. It counts in stored values, before `normalize`."
        )
    return found


def _require_searchable(catalog: Catalog, field: Field) -> None:
    """A small file may declare an immense dataset that was never written."""
    frames = catalog.timeline.lengths if field.geometry.time else 1
    extents = (axis.bounds(slice(None))[1] for axis in field.geometry.space)
    cells = math.prod(extents, start=1.0 * catalog.trajectories_per_group() * frames).sum()
    if cells > _MOST_SEARCHED:
        raise SpecError(
            f"focus: {field.name} has {cells:.3g} cells in {catalog.split}, but at most "
            f"{_MOST_SEARCHED:.3g} can be searched. Give a `region`, or drop `focus`."
        )


def _hull_of(field: Field) -> list[int]:
    return [len(axis.cells) for axis in field.geometry.space]


def _identity(catalog: Catalog, field: Field) -> list[object]:
    schema, arrays = catalog.schema, catalog.arrays_of(field.cutout)
    bounds = (each for axis in field.geometry.space for each in axis.bounds(slice(None)))
    columns = [
        catalog.group,
        catalog.row,
        catalog.timeline.starts,
        catalog.timeline.lengths,
        *bounds,
    ]
    return [
        _sharing.code_version(),
        [contents_of(each) for array in arrays for each in array.with_sources()],
        schema.fields[field.name].model_dump(include=_READ_BY),
        [schema.region, schema.join, [axis.name for axis in field.geometry.axes]],
        [hashlib.sha256(np.asarray(each).tobytes()).hexdigest() for each in columns],
    ]


class _Task(NamedTuple):
    """One block of several frames."""

    frames: range
    corner: Cells
    sizes: Cells


class _Found(NamedTuple):
    """What a lot adds to the whole table."""

    places: Array
    entries: Array
    is_complete: bool  # if not, a read has failed, and may succeed in the next run


class _Scan:
    def __init__(self, cutter: RegionSplitter, above: float, skips: bool) -> None:
        self._cutter, self._skips, self._stop = cutter, skips, threading.Event()
        catalog, field = cutter.catalog, cutter.field
        self._bound = bound_for(above, field.cutout.dtype)
        self._is_picked = integers([c in field.picks for c in range(len(field.cutout.channels))])
        self._kernel = search_patch.address(dtype=field.cutout.dtype)
        self.first_frames = np.append(0, catalog.timeline.windows[catalog.group].cumsum())
        self.cell_bits = (math.prod(hull := _hull_of(field)) - 1).bit_length()
        self._places = [field.cutout.stored.table_axis[name] for name in field.geometry.names]
        self._strides = np.zeros(RANK, np.int64)
        self._strides[self._places] = c_strides(hull, 1)
        most = min(max(_MOST_KEPT // len(catalog), _FEWEST_IN_A_FRAME), _MOST_IN_A_FRAME)
        self._place_bits = min(most.bit_length() - 1, self.cell_bits)

    def table(self, key: str, reader: Reader) -> Array:
        """A row for each frame. Threads and ranks share the work by *lots*, each saved alone."""
        lots, table = self._lots(), self._empty(len(self._cutter.catalog))
        paths = [_sharing.cache_path("targets", key, number) for number in range(len(lots))]
        self._cutter.cutouts(1, lots[0][0].sizes)  # compile on this thread
        with (
            slow_work("Finding the cells for `focus`", sum(map(len, lots))) as tally,
            ThreadPoolExecutor(reader.concurrency.workers, "dali_cosmo-focus") as pool,
        ):
            tallies = [Tally() for _ in lots]
            tally.parts = tallies

            def make(number: int) -> _Found:
                return self._of_lot(lots[number], tallies[number])

            try:
                made = _sharing.made_in_lots(paths, make, lambda own: own.is_complete, pool)
                for number, (places, found, _) in made:
                    table.ravel()[places] = np.minimum(table.ravel()[places], found)
                    tallies[number].done = len(lots[number])
            finally:
                self._stop.set()
                pool.shutdown(cancel_futures=True)
        return table

    def _empty(self, frames: int) -> Array:
        return np.full((frames, 1 << self._place_bits), EMPTY)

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

    def _of_lot(self, tasks: Sequence[_Task], tally: Tally) -> _Found:
        is_complete = True
        first = tasks[0].frames.start
        table = self._empty(tasks[-1].frames.stop - first)
        for task in tasks if self._bound is not None else ():
            if self._stop.is_set():
                raise InterruptedError
            own = table[task.frames.start - first : task.frames.stop - first]
            found, errors = self._of_task(task)
            np.minimum(own, found, out=own)
            is_complete &= not errors
            tally.done += 1
        places = np.flatnonzero(table != EMPTY)
        return _Found(places + first * table.shape[1], table.ravel()[places], is_complete)

    def _of_task(self, task: _Task) -> tuple[Array, RowErrors]:
        cutouts, rows = self._cutter.cutouts(1, task.sizes), len(task.frames)
        index, corner = np.arange(rows) + task.frames.start, integers([task.corner]).repeat(rows, 0)
        draws = Draws(index, corner, np.zeros_like(index), {}, np.ones(rows, bool))
        tasks, cutout = cutouts.tasks(draws), cutouts.cutout
        buffer, channel_axis = (
            aligned_bytes(tasks[0].largest_group_bytes),
            cutout.stored.table_axis["c"],
        )
        for _ in range(_TRIES):
            table, errors = self._empty(rows), RowErrors()
            search = self._search(task, table, channel_axis)
            job = self._kernel, address_of(search), address_of(buffer)
            for own in tasks:
                to = Destination(False, *job, cutout.dtype.itemsize, channel_axis)
                errors |= cutouts.read(own, draws, to)
            if errors and not self._skips:
                raise errors[min(errors)]
            table[list(errors)] = EMPTY
            # A read that had to be tried again may first have entered cells from wrong bytes.
            if errors or search["patches_seen"][0] == len(tasks[0].patches):
                break
        return table, errors

    def _search(self, task: _Task, table: Array, channel_axis: int) -> Array:
        assert self._bound is not None
        return Search.holding(
            bound=address_of(self._bound),
            channel_axis=channel_axis,
            is_picked=address_of(self._is_picked),
            first_frame=task.frames.start,
            first_cell=self._strides[self._places] @ task.corner,
            cell_strides=self._strides,
            cell_bits=self.cell_bits,
            table=address_of(table),
            place_bits=self._place_bits,
        )
