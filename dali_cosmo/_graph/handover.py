"""Gives DALI's GPU outputs to a framework without a copy, and takes them back without a stall.

A tensor is dropped while work that reads it may still be queued. Through DALI's own DLPack, DALI
would then wait for the whole device. Here each `next()` is a *step*, which puts a *mark* behind
the work on the framework's streams. A dropped tensor is held until the marks of its lifetime have
passed. Streams are of three kinds:

    the model's   The default and the current stream. A loader waits for their marks at its next
                  step, so the loop runs at most one step ahead of the GPU.
    selected      The program has made it current since the last step, so it may have queued work
                  on any live batch there. The loop waits if such a stream falls far behind.
    others        Only a library can have given it work, as NCCL does for `irecv`. If it stalls, it
                  holds the batches of the next few steps, and then gets no more marks.
"""

import collections
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Container
from typing import Any, NamedTuple, Protocol

import numpy as np
from nvidia.dali import backend, types

from dali_cosmo._arrays import Ticket
from dali_cosmo._errors import warn
from dali_cosmo._graph import captures, cuda

# Nothing is taken back this early, so that DALI's pool grows now to all that it will ever need.
_FIRST_BATCHES = 3
_MOST_LAG = 3  # steps by which a side stream may fall behind
_MOST_LAG_OF_ALL = 8  # steps at which any have been given work that is still unfinished
_SECONDS_TO_WARN = 10


class Mark(Protocol):
    """The end of the work that was queued on a stream when this was made."""

    def has_passed(self) -> bool: ...

    def wait(self) -> None: ...

    def destroy(self) -> None: ...


class Marks(NamedTuple):
    """One step's marks. Those on side streams are keyed by the stream; idle streams need none."""

    models: list[Mark]
    selected: dict[int, Mark]
    others: dict[int, Mark]


# Marks a framework's streams. Of the stalled ones that it is given, it marks only the selected.
MarkWork = Callable[[Container[int]], Marks]


class _Pending(NamedTuple):
    """A mark that has not been seen to pass."""

    mark: Mark
    step: int
    is_selected: bool = False


class _Held(NamedTuple):
    """A dropped tensor, with the steps whose marks may lie behind work on it."""

    tensor: Any
    steps: range


class Borrower:
    """A framework on one GPU. Its loaders share this, so that no batch is lost when one ends."""

    def __init__(self, gpu: int, mark_work: MarkWork) -> None:
        self.gpu = gpu
        self.step = 0
        self.dropped: collections.deque[Ticket] = collections.deque()
        self.held: list[_Held] = []
        self._mark_work = mark_work
        self._on_model: collections.deque[_Pending] = collections.deque()
        self._on_side_streams: dict[int, collections.deque[_Pending]] = {}
        self._lock = threading.Lock()
        _borrowers.append(self)

    def take_step(self, wait_for_step: int) -> int:
        """Wait for the model to pass an earlier step, free what is unused, and mark a new one."""
        with self._lock, cuda.current(self.gpu):
            self._wait_for_model(wait_for_step)
            self._wait_for_lagging_streams()
            self._free_unused()
            self._mark()
            return self.step

    def free_dropped(self) -> None:
        """Wait for the whole device, and free all that has been dropped."""
        with self._lock, cuda.current(self.gpu):
            self._mark()
            self._wait_for_model(self.step)  # JAX may not have queued its work yet
            cuda.synchronize(self.gpu)
            self._drop_passed_marks()
            self._free_unused()

    def _wait_for_model(self, step: int) -> None:
        while self._on_model and self._on_model[0].step <= step:
            self._on_model[0].mark.wait()
            self._on_model.popleft().mark.destroy()

    def _wait_for_lagging_streams(self) -> None:
        warn_at = time.monotonic() + _SECONDS_TO_WARN
        self._drop_passed_marks()
        while self._is_far_behind():
            time.sleep(1e-3)
            self._drop_passed_marks()
            if time.monotonic() > warn_at:
                warn_at = math.inf
                warn(
                    f"The loader has waited {_SECONDS_TO_WARN} s for a stalled CUDA stream, which "
                    "the program keeps making current, and so may have given batches to read. Give "
                    "work that waits for long, such as a receive, a stream of its own."
                )

    def _is_far_behind(self) -> bool:
        """Each step at which a stream was selected may have left it a batch, which is held."""
        all_steps: set[int] = set()
        for queue in self._on_side_streams.values():
            steps = {pending.step for pending in queue if pending.is_selected}
            if len(steps) >= _MOST_LAG:
                return True
            all_steps |= steps
        return len(all_steps) >= _MOST_LAG_OF_ALL

    def _drop_passed_marks(self) -> None:
        for stream, queue in list(self._on_side_streams.items()):
            while queue and queue[0].mark.has_passed():
                queue.popleft().mark.destroy()
            if not queue:
                del self._on_side_streams[stream]

    def _free_unused(self) -> None:
        queues = [self._on_model, *self._on_side_streams.values()]
        unfinished = {pending.step for queue in queues for pending in queue}
        unfinished.add(self.step + 1)  # in case Ctrl-C cut its marking short
        self.held = [held for held in self.held if any(step in held.steps for step in unfinished)]

    def _mark(self) -> None:
        step = self.step + 1
        while self.dropped:
            tensor, lent_after_step = self.dropped[0].held
            self.held.append(_Held(tensor, range(lent_after_step + 1, step + 1)))
            self.dropped.popleft()
        queues = self._on_side_streams
        stalled = {stream for stream, queue in queues.items() if len(queue) >= _MOST_LAG}
        marks = self._mark_work(stalled)
        self._on_model.extend(_Pending(mark, step) for mark in marks.models)
        for stream, mark in (marks.selected | marks.others).items():
            pending = _Pending(mark, step, is_selected=stream in marks.selected)
            queues.setdefault(stream, collections.deque()).append(pending)
        self.step = step


_borrowers: list[Borrower] = []
os.register_at_fork(after_in_child=_borrowers.clear)


class Loan:
    """A framework keeps this for as long as any tensor refers to the memory."""

    def __init__(self, tensor: Any, borrower: Borrower) -> None:
        self._ticket = Ticket.holding((tensor, borrower.step), self, borrower.dropped)
        self.__cuda_array_interface__ = {
            "version": 2,  # which names no stream; the values are there already
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape()),
            "typestr": np.dtype(types.to_numpy_type(tensor.dtype)).str,
        }


class Handover:
    """One loop's steps. It waits only for its own, so zipping two loaders leaves the GPU busy."""

    def __init__(self, borrower: Borrower) -> None:
        self._borrower = borrower
        self._batches = 0
        self._last_step = 0
        if borrower.dropped or borrower.held:  # left by earlier loops, however short they were
            self._take_step()
            self._take_step()

    def take_back(self) -> None:
        """Call it for each batch, but not while a CUDA graph is captured."""
        captures.catch_up()
        self._batches += 1
        if self._batches > _FIRST_BATCHES:
            self._take_step()

    def _take_step(self) -> None:
        with captures.calling_cuda():
            self._last_step = self._borrower.take_step(self._last_step)


def give_memory_back(gpu: int) -> None:
    """Return what DALI's pool does not use to the driver. CUDA waits for the device to do so."""
    is_exiting = not threading.main_thread().is_alive()
    if not is_exiting:
        captures.outside_captures(functools.partial(_release, gpu))


def _release(gpu: int) -> None:
    for borrower in _borrowers:
        if borrower.gpu == gpu:
            borrower.free_dropped()
    with cuda.current(gpu):
        backend.ReleaseUnusedMemory()
