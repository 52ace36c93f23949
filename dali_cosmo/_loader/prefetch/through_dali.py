"""Passes the prefetcher's batches through DALI's pipeline, on a thread of its own.

That thread works one batch ahead, so the training loop only picks batches up.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

from dali_cosmo._graph import captures, cuda
from dali_cosmo._graph.handover import Borrower, Handover, Loan
from dali_cosmo._graph.lending import LendingPipeline
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._loader.prefetch.prefetcher import closed_error
from dali_cosmo._os.threads import SECONDS_TO_STOP
from dali_cosmo._sampling.plan import Cursor

Tensors = dict[str, Any]


class ThroughDali:
    """Gives the batch at a cursor, as DALI's pipeline has transformed it.

    A pipeline cannot jump, so a new one is started whenever the cursor is not the next.
    """

    def __init__(
        self,
        runner: Runner,
        to_tensor: Callable[[Any], Any],
        get_borrower: Callable[[], Borrower] | None = None,
    ) -> None:
        """`to_tensor` makes the framework's tensor: of one of DALI's, or on a GPU of a `Loan`.

        On a GPU, DALI's memory is lent to the framework and not copied, and `get_borrower`
        describes that framework. It starts CUDA, so it is not called before the first batch.
        """
        self._runner = runner
        self._to_tensor = to_tensor
        self._get_borrower = get_borrower
        self._next_cursor: Cursor | None = None
        # It holds at most one. It is a list so that the runner can close it without holding `self`,
        # which would keep the runner alive.
        self._threads: list[_PipelineThread] = []
        runner.on_close(_close_all, self._threads)
        runner.on_close(runner.prefetcher.close)  # this runs first, and wakes the thread

    def batch_at(self, cursor: Cursor) -> Tensors:
        if not self._threads or cursor != self._next_cursor:
            _close_all(self._threads)
            borrower = None
            if self._get_borrower:
                borrower = self._get_borrower()
            self._threads.append(_PipelineThread(self._runner, cursor, self._to_tensor, borrower))
        self._next_cursor = None  # if the wait is interrupted, it is not known what comes next
        try:
            tensors = self._threads[0].next_batch()
        except Exception:
            _close_all(self._threads)  # or the error's traceback would keep the loader alive
            raise
        self._next_cursor = self._runner.config.plan.advance(cursor)
        return tensors


class _PipelineThread:
    """Runs one pipeline, from one cursor on."""

    def __init__(
        self,
        runner: Runner,
        start: Cursor,
        to_tensor: Callable[[Any], Any],
        borrower: Borrower | None,
    ) -> None:
        self._borrower = borrower
        self._handover = None
        if borrower:
            self._handover = Handover(borrower)
        self._prefetcher = runner.prefetcher
        self._pipeline = runner.pipeline(start, LendingPipeline)
        self._names = runner.graph.outputs
        self._to_tensor = to_tensor
        self._results: queue.SimpleQueue[Tensors | BaseException] = queue.SimpleQueue()
        self._should_go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()  # one for each result
        self._thread = threading.Thread(target=self._work, name="dali_cosmo-dali", daemon=True)
        self._thread.start()

    def next_batch(self) -> Tensors:
        """Wait for the thread's batch, and let it begin the next."""
        if self._handover:
            self._handover.take_back()  # first, while our thread still works on this batch
        try:
            result = self._results.get()
        except KeyboardInterrupt:
            self._prefetcher.has_given_up = True
            raise
        if isinstance(result, BaseException):
            raise result
        self._should_go_on.put(True)
        return result

    def close(self) -> None:
        self._should_go_on.put(False)
        # The garbage collector may close a loader on any thread, even one that ours waits for.
        caller = threading.current_thread()
        if caller is threading.main_thread():
            self._thread.join()
        elif caller is not self._thread:
            self._thread.join(SECONDS_TO_STOP)

    def _work(self) -> None:
        """Make a batch each time that the last is taken, until closed. This runs on the thread."""
        try:
            self._results.put(self._run_once())
            while self._should_go_on.get():
                self._results.put(self._run_once())
        except BaseException as error:
            self._results.put(error)
        else:
            with contextlib.suppress(queue.Empty):
                self._results.get_nowait()  # or that batch would wait for the garbage collector
            self._results.put(closed_error())
        finally:
            self._pipeline._shutdown()  # or its threads would wait for the garbage collector
            del self._pipeline

    def _run_once(self) -> Tensors:
        if self._borrower is None:
            return self._run_pipeline()
        with captures.calling_cuda(), cuda.make_current(self._borrower.gpu):
            return self._run_pipeline()

    def _run_pipeline(self) -> Tensors:
        self._pipeline.schedule_run()
        tensors = {}
        for name, output in zip(self._names, self._pipeline.outputs(), strict=True):
            tensor = output.as_tensor()
            if self._borrower:
                tensor = Loan(tensor, self._borrower)
            tensors[name] = self._to_tensor(tensor)
        return tensors


def _close_all(threads: list[_PipelineThread]) -> None:
    while threads:
        threads.pop().close()
