"""Lends DALI's GPU outputs to a framework without a copy, and takes them back without a stall.

The program drops a tensor while work that reads it may still be queued on the GPU, so its memory
cannot be reused at once. Through DALI's own DLPack, DALI would wait for the whole device then.

Here each `next()` is a numbered *step*, which puts a *mark*, such as a CUDA event, behind the work
on the framework's streams. A dropped tensor is held until the marks of its lifetime have passed:

    step        4          5          6          7
                  lent ......... dropped
                           ^ marks    ^ marks    it is freed at the first step at which
                                                 the marks of steps 5 and 6 have passed

Streams are of three kinds, of which the last two are *side streams*:

    the model's   The default and the current stream. A loader waits for their marks at its next
                  step, so the loop runs at most one step ahead of the GPU.
    selected      The program has made it current since the last step, so it may have queued work
                  on any live batch there. The loop waits if such a stream falls far behind.
    others        Only a library can have given it work, as NCCL does for `irecv`. If it stalls, it
                  holds the batches of the next few steps, and then gets no more marks.
"""

import collections
import functools
import os
import threading
import time
from collections.abc import Callable, Container
from typing import Any, NamedTuple, Protocol

import numpy as np
from nvidia.dali import backend, types

from dali_cosmo._arrays import ReturnTicket
from dali_cosmo._errors import warn
from dali_cosmo._graph import captures, cuda

# Nothing is taken back this early, so that DALI's pool grows now to all that it will ever need.
_BATCHES_BEFORE_FIRST_STEP = 3
_MOST_LAG_OF_ONE_STREAM = 3  # steps by which a side stream may fall behind
_MOST_LAG_OF_ALL_STREAMS = 8  # steps at which any selected stream got work that is unfinished
_SECONDS_BETWEEN_POLLS = 1e-3
_SECONDS_TO_WARN = 10


class Mark(Protocol):
    """A point in a stream, which passes when the work that was queued before it has run."""

    def has_passed(self) -> bool: ...

    def wait(self) -> None: ...

    def destroy(self) -> None: ...


class Marks(NamedTuple):
    """One step's marks. Those on side streams are keyed by the stream; idle streams need none."""

    on_model: list[Mark]  # on the model's streams
    selected: dict[int, Mark]
    others: dict[int, Mark]


# A framework's function that marks its streams. It is told which streams have stalled, and marks
# those only if they are selected.
MarkWork = Callable[[Container[int]], Marks]


class _PendingMark(NamedTuple):
    """A mark that has not been seen to pass."""

    mark: Mark
    step: int
    is_selected: bool = False


class _HeldTensor(NamedTuple):
    """A dropped tensor, with the steps whose marks may lie behind work on it."""

    tensor: Any
    steps: range


class Borrower:
    """One framework on one GPU: holds the tensors that it has dropped until it is done with them.

    All of its loaders share this, so that no batch is lost when one of them ends. A tensor goes
    from `dropped` to `held` at the next step. Once it leaves `held`, DALI reuses its memory.
    """

    def __init__(self, gpu: int, mark_work: MarkWork) -> None:
        self.gpu = gpu
        self.step = 0  # the latest step that has been marked
        self.dropped: collections.deque[ReturnTicket] = collections.deque()  # filled by `Loan`s
        self.held: list[_HeldTensor] = []
        self._mark_work = mark_work
        # The pending marks, with the oldest first.
        self._model_marks: collections.deque[_PendingMark] = collections.deque()
        self._side_stream_marks: dict[int, collections.deque[_PendingMark]] = {}
        self._lock = threading.Lock()
        _borrowers.append(self)

    def take_step(self, wait_for_step: int) -> int:
        """Wait for the model to pass an earlier step, free what is unused, and mark a new step.

        Returns the new step's number.
        """
        with self._lock, cuda.make_current(self.gpu):
            self._wait_for_model(wait_for_step)
            self._wait_for_lagging_streams()
            self._free_unused()
            self._mark_next_step()
            return self.step

    def free_dropped(self) -> None:
        """Wait for the whole device, and free all that has been dropped."""
        with self._lock, cuda.make_current(self.gpu):
            self._mark_next_step()
            self._wait_for_model(self.step)  # JAX may not have queued its work yet
            cuda.synchronize(self.gpu)
            self._discard_passed_marks()
            self._free_unused()

    def _wait_for_model(self, step: int) -> None:
        """Wait for the marks on the model's streams, up to and including those of `step`."""
        while self._model_marks and self._model_marks[0].step <= step:
            self._model_marks[0].mark.wait()  # it stays in the queue if Ctrl-C ends the wait
            self._model_marks.popleft().mark.destroy()

    def _wait_for_lagging_streams(self) -> None:
        """Wait while the selected streams are far behind, or held batches would fill the GPU."""
        warn_at = time.monotonic() + _SECONDS_TO_WARN
        has_warned = False
        self._discard_passed_marks()
        while self._are_selected_streams_far_behind():
            time.sleep(_SECONDS_BETWEEN_POLLS)
            self._discard_passed_marks()
            if not has_warned and time.monotonic() > warn_at:
                has_warned = True
                warn(
                    f"The loader has waited {_SECONDS_TO_WARN} s for a stalled CUDA stream, which "
                    "the program keeps making current, and so may have given batches to read. Give "
                    "work that waits for long, such as a receive, a stream of its own."
                )

    def _are_selected_streams_far_behind(self) -> bool:
        """Whether too many steps have pending marks on selected streams. Each holds a batch."""
        steps_of_all_streams: set[int] = set()
        for queue in self._side_stream_marks.values():
            steps = {pending.step for pending in queue if pending.is_selected}
            if len(steps) >= _MOST_LAG_OF_ONE_STREAM:
                return True
            steps_of_all_streams |= steps
        return len(steps_of_all_streams) >= _MOST_LAG_OF_ALL_STREAMS

    def _discard_passed_marks(self) -> None:
        """Destroy the side streams' marks that have passed, without waiting for any."""
        for stream, queue in list(self._side_stream_marks.items()):
            while queue and queue[0].mark.has_passed():
                queue.popleft().mark.destroy()
            if not queue:
                del self._side_stream_marks[stream]

    def _free_unused(self) -> None:
        """Let go of each held tensor that has no pending mark in its lifetime."""
        pending_steps = {pending.step for pending in self._model_marks}
        for queue in self._side_stream_marks.values():
            pending_steps.update(pending.step for pending in queue)
        pending_steps.add(self.step + 1)  # in case Ctrl-C cut that step's marking short

        def may_be_in_use(held: _HeldTensor) -> bool:
            return any(step in held.steps for step in pending_steps)

        self.held = [held for held in self.held if may_be_in_use(held)]

    def _mark_next_step(self) -> None:
        """Hold the tensors that have been dropped, and then mark the work that may read them."""
        step = self.step + 1
        while self.dropped:
            tensor, lent_after_step = self.dropped[0].payload
            self.held.append(_HeldTensor(tensor, range(lent_after_step + 1, step + 1)))
            self.dropped.popleft()  # only now, so that a Ctrl-C cannot free the tensor

        stalled_streams = set()
        for stream, queue in self._side_stream_marks.items():
            if len(queue) >= _MOST_LAG_OF_ONE_STREAM:
                stalled_streams.add(stream)
        marks = self._mark_work(stalled_streams)

        self._model_marks.extend(_PendingMark(mark, step) for mark in marks.on_model)
        for stream, mark in (marks.selected | marks.others).items():
            queue = self._side_stream_marks.setdefault(stream, collections.deque())
            queue.append(_PendingMark(mark, step, is_selected=stream in marks.selected))
        self.step = step


_borrowers: list[Borrower] = []
os.register_at_fork(after_in_child=_borrowers.clear)


class Loan:
    """One of DALI's GPU tensors, as a framework gets it through the CUDA array interface.

    The framework keeps this object for as long as any of its tensors refers to the memory. When it
    is destroyed, DALI's tensor arrives in the borrower's `dropped`.
    """

    def __init__(self, tensor: Any, borrower: Borrower) -> None:
        self._ticket = ReturnTicket.attach((tensor, borrower.step), self, borrower.dropped)
        is_read_only = False
        self.__cuda_array_interface__ = {
            "version": 2,  # which names no stream; the values are there already
            "data": (tensor.data_ptr(), is_read_only),
            "shape": tuple(tensor.shape()),
            "typestr": np.dtype(types.to_numpy_type(tensor.dtype)).str,
        }


class Handover:
    """Takes the borrower's steps for one loop over a loader.

    A loop waits only for its own previous step, so zipping two loaders leaves the GPU busy.
    """

    def __init__(self, borrower: Borrower) -> None:
        self._borrower = borrower
        self._batches_taken = 0
        self._previous_step = 0
        # Free what earlier loops have left behind, however short they were.
        if borrower.dropped or borrower.held:
            self._take_step()  # this marks the work on it
            self._take_step()  # and this waits for those marks

    def take_back(self) -> None:
        """Free the batches that are no longer read. Call it for each batch, but in no capture."""
        captures.run_postponed()
        self._batches_taken += 1
        if self._batches_taken > _BATCHES_BEFORE_FIRST_STEP:
            self._take_step()

    def _take_step(self) -> None:
        with captures.calling_cuda():
            self._previous_step = self._borrower.take_step(wait_for_step=self._previous_step)


def release_gpu_memory(gpu: int) -> None:
    """Return what DALI's pool does not use to the driver. CUDA waits for the device to do so."""
    is_exiting = not threading.main_thread().is_alive()
    if not is_exiting:
        captures.run_outside_captures(functools.partial(_release_unused_memory, gpu))


def _release_unused_memory(gpu: int) -> None:
    for borrower in _borrowers:
        if borrower.gpu == gpu:
            borrower.free_dropped()
    with cuda.make_current(gpu):
        backend.ReleaseUnusedMemory()
