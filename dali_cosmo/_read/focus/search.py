"""Reads every cell of a field, to fill a table of targets for each frame (see `kernel.py`).

A *step* is one subvolume of several frames, and is read in one go. A *lot* is some steps that one
thread of one rank takes. Each lot is saved by itself, so ranks share the work, and a search that
was interrupted goes on where it was.
"""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo import _sharing
from dali_cosmo._arrays import MAX_NDIM, Array, address_of, aligned_bytes, c_strides, int64_array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._notice import ProgressCounter, slow_work
from dali_cosmo._os.threads import ThreadPool
from dali_cosmo._read.cache.policy import keep_for_one_pass
from dali_cosmo._read.cutouts import RowErrors
from dali_cosmo._read.focus.kernel import EMPTY, Search, bound_for, search_patch
from dali_cosmo._read.planning.patches import PatchRule
from dali_cosmo._read.planning.regions import Cells, RegionSplitter
from dali_cosmo._read.reader import Destination, Reader
from dali_cosmo._sampling.plan import Draws

# These three decide which cells are kept, and so the batches that a seed gives.
_MAX_SLOTS = 2**22
_MAX_SLOTS_PER_FRAME = 2**14
_MIN_SLOTS_PER_FRAME = 4

_VALUES_PER_STEP = 2**23
_MIN_VALUES_PER_LOT = 2**24
_MAX_LOTS = 256


class _Step(NamedTuple):
    frames: range
    corner: Cells
    shape: Cells


class _LotResult(NamedTuple):
    """What a lot adds to the whole table."""

    slots: Array  # as flat indices
    entries: Array
    is_complete: bool  # if not, a read has failed, and may succeed in the next run


def largest_grid_of(field: Field) -> list[int]:
    """The shape in which cells are numbered. It holds the region of every file."""
    return [len(axis.region) for axis in field.geometry.space]


class TargetSearch:
    """One search of one field, for the cells that are `above` a number."""

    def __init__(
        self, catalog: Catalog, field: Field, reader: Reader, above: float, skips_errors: bool
    ) -> None:
        keep_for_one_pass(reader, catalog, field, places=reader.concurrency.workers)
        rule = PatchRule(is_transformed=True)
        self._splitter = RegionSplitter(catalog, field, reader, _VALUES_PER_STEP, rule)
        self._workers = reader.concurrency.workers
        self._skips_errors = skips_errors
        self._should_stop = threading.Event()

        cutout = field.cutout
        self._num_channels = len(cutout.channels)
        channels = range(self._num_channels)
        self._is_searched = int64_array([channel in field.cutout_channels for channel in channels])
        self._bound = bound_for(above, cutout.dtype)
        self._kernel = search_patch.address(dtype=cutout.dtype)

        by_frame = self._splitter.catalog
        frames_per_trajectory = by_frame.timeline.window_counts[by_frame.trajectory_group]
        self.first_frames = np.append(0, frames_per_trajectory.cumsum())
        grid = largest_grid_of(field)
        self.cell_bits = (math.prod(grid) - 1).bit_length()
        axis_index = cutout.field_datasets.hyperslab_dimension
        self._spatial_axes = [axis_index[name] for name in field.geometry.space_names]
        self._cell_strides = np.zeros(MAX_NDIM, np.int64)
        self._cell_strides[self._spatial_axes] = c_strides(grid, 1)
        slots = min(max(_MAX_SLOTS // len(by_frame), _MIN_SLOTS_PER_FRAME), _MAX_SLOTS_PER_FRAME)
        self._slot_bits = min(slots.bit_length() - 1, self.cell_bits)

    def run(self, cache_key: str) -> Array:
        """The table, with a row of slots for each frame."""
        lots = self._lots()
        paths = [_sharing.cache_path("targets", cache_key, number) for number in range(len(lots))]
        lot_counters = [ProgressCounter() for _ in lots]
        table = self._empty_table(len(self._splitter.catalog))
        all_slots = table.ravel()
        self._splitter.cutout_reader(1, lots[0][0].shape)  # compile on this thread

        def search_lot(number: int) -> _LotResult:
            return self._search_lot(lots[number], lot_counters[number])

        pool = ThreadPool("focus", self._workers)
        num_steps = sum(len(lot) for lot in lots)
        with slow_work("Finding the cells for `focus`", num_steps) as total_counter:
            total_counter.parts = lot_counters
            try:
                results = _sharing.load_or_make_many(paths, search_lot, _is_complete, pool)
                for number, result in results:
                    all_slots[result.slots] = np.minimum(all_slots[result.slots], result.entries)
                    lot_counters[number].done = len(lots[number])
            finally:
                self._should_stop.set()
                pool.close()
        return table

    def _empty_table(self, num_frames: int) -> Array:
        return np.full((num_frames, 1 << self._slot_bits), EMPTY)

    def _steps(self) -> Iterator[_Step]:
        """Neighbouring trajectories whose grids have one shape are read together."""
        grid_of_trajectory = self._splitter.grid_of_trajectory
        for start, stop in _runs_of_equal(grid_of_trajectory):
            frames = range(self.first_frames[start], self.first_frames[stop])
            split = self._splitter.splits[grid_of_trajectory[start]]
            _, largest_shape = split.subvolumes[0]
            values_per_frame = self._num_channels * math.prod(largest_shape)
            frames_per_step = max(split.frames_per_read, _VALUES_PER_STEP // values_per_frame)
            for first in range(0, len(frames), frames_per_step):
                for corner, shape in split.subvolumes:
                    yield _Step(frames[first : first + frames_per_step], corner, shape)

    def _lots(self) -> list[Sequence[_Step]]:
        steps = list(self._steps())
        cells = int64_array([len(step.frames) * math.prod(step.shape) for step in steps])
        values = cells * self._num_channels
        values_per_lot = max(_MIN_VALUES_PER_LOT, values.sum() // _MAX_LOTS + 1)
        lot_of_step = (values.cumsum() - values) // values_per_lot
        return [steps[start:stop] for start, stop in _runs_of_equal(lot_of_step)]

    def _search_lot(self, steps: Sequence[_Step], counter: ProgressCounter) -> _LotResult:
        if self._bound is None:  # no value of this type is above
            return _LotResult(int64_array([]), int64_array([]), is_complete=True)
        first_frame = steps[0].frames.start
        table = self._empty_table(steps[-1].frames.stop - first_frame)
        is_complete = True
        for step in steps:
            if self._should_stop.is_set():
                raise InterruptedError
            step_table, errors = self._search_step(step, self._bound)
            if errors and not self._skips_errors:
                raise errors[min(errors)]
            if errors:
                step_table[list(errors)] = EMPTY
                is_complete = False
            rows = table[step.frames.start - first_frame : step.frames.stop - first_frame]
            np.minimum(rows, step_table, out=rows)
            counter.done += 1
        slots = np.flatnonzero(table != EMPTY)
        return _LotResult(slots + first_frame * table.shape[1], table.ravel()[slots], is_complete)

    def _search_step(self, step: _Step, bound: Array) -> tuple[Array, RowErrors]:
        """Read the step as a batch of its frames. Returns their tables, and their errors."""
        num_rows = len(step.frames)
        draws = Draws(
            index=np.arange(num_rows) + step.frames.start,
            corner=int64_array([step.corner]).repeat(num_rows, axis=0),
            symmetry=np.zeros(num_rows, np.int64),
            dropped={},
            valid=np.ones(num_rows, bool),
            position=np.arange(num_rows),
        )
        cutout_reader = self._splitter.cutout_reader(1, step.shape)
        tasks = cutout_reader.make_tasks(draws)
        channel_axis = cutout_reader.cutout.field_datasets.hyperslab_dimension["c"]

        table = self._empty_table(num_rows)
        search = Search.new(
            bound=address_of(bound),
            channel_axis=channel_axis,
            is_searched=address_of(self._is_searched),
            first_frame=step.frames.start,
            first_cell=self._cell_strides[self._spatial_axes] @ step.corner,
            cell_strides=self._cell_strides,
            cell_bits=self.cell_bits,
            table=address_of(table),
            slot_bits=self._slot_bits,
        )
        buffer = aligned_bytes(tasks[0].largest_group_bytes)
        destination = Destination(
            transform=self._kernel,
            job=address_of(search),
            buffer=address_of(buffer),
            itemsize=cutout_reader.cutout.dtype.itemsize,
            channel_axis=channel_axis,
        )

        def clear_table() -> None:  # a failed attempt may have entered cells from wrong bytes
            table.fill(EMPTY)

        errors = cutout_reader.read_all(tasks, draws, destination, before_retry=clear_table)
        return table, errors


def _is_complete(result: _LotResult) -> bool:
    return result.is_complete


def _runs_of_equal(values: Array) -> Iterator[tuple[int, int]]:
    """The start and the end of each run of equal values."""
    changes = np.flatnonzero(np.diff(values)) + 1
    return itertools.pairwise([0, *changes.tolist(), len(values)])
