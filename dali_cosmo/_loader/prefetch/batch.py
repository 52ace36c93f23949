"""One batch in the making. All of its work runs on the worker threads.

One worker takes the batch's plan and its empty arrays, and posts its read tasks. Any worker may
write one of those. The last to end adds the labels, and makes the framework's tensors. With
`map_sample` it first shares the rows out once more, and the last worker to map its rows does that.
Each of these jobs of a worker is a *step*, which has nothing to do with a step of training.
"""

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._engines.engine import Writer, write_alone
from dali_cosmo._errors import DataError
from dali_cosmo._loader.prefetch.contents import BatchContents
from dali_cosmo._loader.prefetch.planner import BatchPlanner
from dali_cosmo._loader.prefetch.read_ahead import ReadAhead
from dali_cosmo._os.threads import ThreadPool
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Cursor, Draws, Plan


@dataclasses.dataclass
class BatchTools:
    """What all of a loader's batches are made with."""

    plan: Plan
    planner: BatchPlanner
    contents: BatchContents
    reader: Reader
    workers: ThreadPool
    new_arrays: Callable[[int], dict[str, Array]]  # for so many rows, from `buffers.py`
    new_map_inputs: Callable[[int], dict[str, Array]]  # likewise, for `map_sample`
    skip_errors: int  # how many unreadable samples may be replaced by others
    # Makes the framework's tensors on a worker, so that the training loop need not. Each
    # framework's loader sets it: for PyTorch it is `_to_tensors`, in `torch.py`.
    convert: Callable[[dict[str, Array]], Any] | None = None


class Batch:
    """A batch that the workers begin to fill once it is constructed, and any read-ahead lets them.

    Its results may be read once `wait` has returned True.
    """

    draws: Draws
    arrays: dict[str, Array]
    converted: Any  # what `BatchTools.convert` has made of the arrays

    def __init__(self, cursor: Cursor, tools: BatchTools, read_ahead: ReadAhead | None) -> None:
        self.cursor = cursor
        self.row_errors: dict[int, DataError] = {}
        self.replaced: dict[int, int] = {}  # by row: the unreadable sample that it was to hold
        self.error: BaseException | None = None  # one that belongs to no single row
        self.step_seconds: list[float] = []  # for each step that a worker has ended
        self.rows_mapped = 0  # only a sign of progress, since threads may lose a count
        self.is_done = False
        self._tools = tools
        self._unwritten_tasks: dict[int, tuple[Writer, ReadTask]] = {}  # by their number
        # What the writers fill: the batch's own arrays, or those that `map_sample` is given.
        self._read_arrays: dict[str, Array] = {}
        self._unmapped_rows: dict[int, range] = {}  # by the first row of each worker's share
        self._map_errors: dict[int, Exception] = {}  # by the row
        self._is_abandoned = False
        self._lock = threading.Lock()
        # Held until the batch is done. A lock is far quicker to wait for than an Event.
        self._until_done = threading.Lock()
        self._until_done.acquire()
        begin = functools.partial(self._run_step, self._begin)
        if read_ahead:
            read_ahead.post_when_ready(cursor, begin)
        else:
            tools.workers.post(begin)

    def wait(self, seconds: float) -> bool:
        """Whether the batch is done, after at most so long."""
        return self.is_done or self._until_done.acquire(timeout=seconds)

    def abandon(self) -> None:
        """Skip the steps that have not begun."""
        self._is_abandoned = True

    def first_unwritten_row(self) -> int:
        """The row to blame for a read that does not return."""
        tasks = self._unwritten_tasks.copy().values()
        return min((int(task.hyperslabs["row"].min()) for _, task in tasks), default=0)

    def first_unmapped_row(self) -> int | None:
        """The row to blame if `map_sample` does not return. None unless it is at work."""
        return min((rows.start for rows in self._unmapped_rows.copy().values()), default=None)

    def _run_step(self, step: Callable[..., bool], *arguments: int) -> None:
        """Run one step on a worker. `step` returns whether it was the batch's last."""
        if self._is_abandoned:
            return
        started = time.perf_counter()
        try:
            was_last = step(*arguments)
        except BaseException as error:
            self.error = error
            was_last = True
        self.step_seconds.append(time.perf_counter() - started)
        if was_last:
            with self._lock:
                if not self.is_done:  # several steps may fail
                    self.is_done = True
                    self._until_done.release()

    def _begin(self) -> bool:
        """Plan the batch, post all its tasks but the first, and write that one."""
        tools = self._tools
        if self.cursor.position == 0:  # each epoch checks anew whether the files have changed
            tools.reader.make_checks_due()
        self.draws, tasks, next_round = tools.planner.take(self.cursor)
        self.arrays = tools.new_arrays(len(self.draws.index))
        self._read_arrays = self.arrays
        if tools.contents.mapper:
            self._read_arrays = tools.new_map_inputs(len(self.draws.index))
        self._unwritten_tasks = dict(enumerate(tasks))
        for number in range(1, len(tasks)):
            tools.workers.post(functools.partial(self._run_step, self._write, number))
        if next_round:
            tools.workers.post(functools.partial(_plan_ahead, tools.planner, next_round))
        if tasks:
            return self._write(0)
        return self._end_reading()  # a batch of labels alone

    def _write(self, number: int) -> bool:
        """Read one task into the arrays. Returns whether that has completed the batch."""
        writer, task = self._unwritten_tasks[number]
        row_errors = writer.write(task, self.draws, self._read_arrays)
        with self._lock:
            self.row_errors = row_errors | self.row_errors
            del self._unwritten_tasks[number]
            is_last = not self._unwritten_tasks
        return is_last and self._end_reading()

    def _end_reading(self) -> bool:
        """Replace unreadable samples. Then complete the batch and return True, or begin to map."""
        tools = self._tools
        if tools.skip_errors:
            for row in sorted(self.row_errors):
                if row not in self.replaced:
                    self._replace_sample(row)
        if tools.contents.mapper is None:
            return self._complete()
        if self.row_errors.keys() - self.replaced.keys():
            return True  # those rows hold garbage, and the batch is going to raise their error

        tools.contents.write_labels_to_map(self._read_arrays, self.draws)
        split = tools.contents.catalog.split
        seeds = tools.plan.random_seeds(self.cursor.epoch, self.draws, split).tolist()
        num_rows = len(seeds)
        share = math.ceil(num_rows / tools.reader.concurrency.threads)
        first_rows = range(0, num_rows, share)
        self._unmapped_rows = {row: range(row, min(row + share, num_rows)) for row in first_rows}
        map_rows = functools.partial(self._map_rows, seeds)
        for row in first_rows[1:]:
            tools.workers.post(functools.partial(self._run_step, map_rows, row))
        return map_rows(0)

    def _map_rows(self, seeds: list[int], first_row: int) -> bool:
        """Call `map_sample` on some of the rows. Returns whether that has completed the batch."""
        mapper = self._tools.contents.mapper
        assert mapper
        rows = self._unmapped_rows[first_row]
        # Between the user's calls, with the CPU's caches cold, each would take longer.
        generators = [np.random.default_rng(seeds[row]) for row in rows]
        for row, rng in zip(rows, generators, strict=True):
            if self._is_abandoned:
                return False
            self._unmapped_rows[first_row] = range(row, rows.stop)
            try:
                index = int(self.draws.index[row])
                mapper.map_row(self._read_arrays, self.arrays, row, rng, index)
            except Exception as error:
                self._map_errors[row] = error
                break
            self.rows_mapped += 1
        with self._lock:
            del self._unmapped_rows[first_row]
            is_last = not self._unmapped_rows
        if not is_last:
            return False
        self._read_arrays = {}
        if self._map_errors:  # the first row's, whichever thread was quicker
            raise self._map_errors[min(self._map_errors)]
        return self._complete()

    def _complete(self) -> bool:
        """Fill the arrays that are not fields, and make the tensors."""
        tools = self._tools
        tools.contents.write_small_arrays(self.arrays, self.draws, self.cursor)
        if tools.convert:
            self.converted = tools.convert(self.arrays)
        return True

    def _replace_sample(self, row: int) -> None:
        """Put a readable sample in the place of one that is not, in all its views."""
        plan = self._tools.plan
        first_row = row - row % plan.views
        rows = slice(first_row, first_row + plan.views)
        draws = self.draws.take(rows)  # which shares its memory with the batch's
        unreadable = int(draws.index[0])
        arrays = {name: array[rows] for name, array in self._read_arrays.items()}
        for stand_in in plan.stand_ins_for(draws):
            if write_alone(self._tools.contents.writers, stand_in, arrays) is None:
                draws.index[:] = stand_in.index
                draws.corner[:] = stand_in.corner
                draws.valid[:] = False
                self.replaced.update(dict.fromkeys(range(rows.start, rows.stop), unreadable))
                return


def _plan_ahead(planner: BatchPlanner, cursor: Cursor) -> None:
    with contextlib.suppress(Exception):  # that batch will raise it when it is begun
        planner.plan_ahead(cursor)
