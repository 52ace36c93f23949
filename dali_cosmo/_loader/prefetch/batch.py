"""One batch in the making. All of its work runs on the worker threads.

One worker takes the batch's plan and its empty arrays, and posts its read tasks. Any worker may
write one of those. The last to end adds the labels, and makes the framework's tensors. Each of
these jobs of a worker is a *step*, which has nothing to do with a step of training.
"""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._engines.engine import Writer
from dali_cosmo._errors import DataError
from dali_cosmo._loader.prefetch.contents import BatchContents
from dali_cosmo._loader.prefetch.planner import BatchPlanner
from dali_cosmo._loader.prefetch.read_ahead import ReadAhead
from dali_cosmo._os.threads import ThreadPool
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Cursor, Draws, Plan

_REPLACEMENTS_TO_TRY = 64


@dataclasses.dataclass
class BatchTools:
    """What all of a loader's batches are made with."""

    plan: Plan
    planner: BatchPlanner
    contents: BatchContents
    reader: Reader
    workers: ThreadPool
    new_arrays: Callable[[int], dict[str, Array]]  # for so many rows, from `buffers.py`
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
        self.is_done = False
        self._tools = tools
        self._unwritten_tasks: dict[int, tuple[Writer, ReadTask]] = {}  # by their number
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
        self._unwritten_tasks = dict(enumerate(tasks))
        for number in range(1, len(tasks)):
            tools.workers.post(functools.partial(self._run_step, self._write, number))
        if next_round:
            tools.workers.post(functools.partial(_plan_ahead, tools.planner, next_round))
        if tasks:
            return self._write(0)
        self._complete()  # a batch of labels alone
        return True

    def _write(self, number: int) -> bool:
        """Read one task into the arrays. If it was the last, complete the batch and return True."""
        writer, task = self._unwritten_tasks[number]
        row_errors = writer.write(task, self.draws, self.arrays)
        with self._lock:
            self.row_errors = row_errors | self.row_errors
            del self._unwritten_tasks[number]
            is_last = not self._unwritten_tasks
        if is_last:
            self._complete()
        return is_last

    def _complete(self) -> None:
        """Replace unreadable samples, fill the arrays that are not fields, and make the tensors."""
        tools = self._tools
        if tools.skip_errors:
            for row in self.row_errors:
                self._replace_sample(row)
        tools.contents.write_small_arrays(self.arrays, self.draws, self.cursor)
        if tools.convert:
            self.converted = tools.convert(self.arrays)

    def _replace_sample(self, row: int) -> None:
        """Put a readable sample in the place of one that is not, and note that in the draws."""
        plan = self._tools.plan
        draws = self.draws
        unreadable = int(draws.index[row])
        for index in plan.choose_replacements(unreadable, _REPLACEMENTS_TO_TRY):
            if index == unreadable:
                continue
            spans = plan.grids.spans_of(int64_array([index]))  # its grid may be smaller
            last_corner = np.hstack([span.num_corners for span in spans]) - 1
            corner = np.minimum(draws.corner[row], last_corner)
            if self._try_to_write(row, Draws.single(index, corner, draws.symmetry[row])):
                draws.index[row] = index
                draws.corner[row] = corner
                draws.valid[row] = False
                self.replaced[row] = unreadable
                return

    def _try_to_write(self, row: int, sample: Draws) -> bool:
        """Write one sample into a row. False if it cannot be read."""
        arrays_from_row = {name: array[row:] for name, array in self.arrays.items()}
        for writer in self._tools.contents.writers:
            for task in writer.cutout_reader.make_tasks(sample):
                row_errors = writer.write(task, sample, arrays_from_row)
                if row_errors:
                    return False
        return True


def _plan_ahead(planner: BatchPlanner, cursor: Cursor) -> None:
    with contextlib.suppress(Exception):  # that batch will raise it when it is begun
        planner.plan_ahead(cursor)
