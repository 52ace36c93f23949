"""Runs DALI's pipeline on a thread of its own, so that the training loop only picks batches up."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

from dali_cosmo._graph import captures, cuda
from dali_cosmo._graph.handover import Borrower, Handover, Loan
from dali_cosmo._graph.lending import LendingPipeline
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._loader.prefetch.iterator import Outlet
from dali_cosmo._loader.prefetch.prefetcher import closed_error
from dali_cosmo._loader.prefetch.workers import SECONDS_TO_STOP
from dali_cosmo._sampling.plan import Cursor


class OutletThroughDali(Outlet):
    def __init__(self, runner: Runner, start: Cursor, wrap: Callable[[Any], Any]) -> None:
        """`wrap` makes a framework's tensor of one of DALI's."""
        super().__init__(runner, start)
        self._prefetcher = runner.prefetcher
        self._pipeline = runner.pipeline(self._stream.next_arrays, LendingPipeline)
        self._names = runner.graph.outputs
        self._wrap = wrap
        self._ready: queue.SimpleQueue[dict[str, Any] | BaseException] = queue.SimpleQueue()
        self._goes_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._drive, name="dali_cosmo-dali", daemon=True)
        self._thread.start()

    def next(self) -> dict[str, Any]:
        try:
            batch = self._ready.get()
        except KeyboardInterrupt:
            self._prefetcher.has_given_up = True
            raise
        if isinstance(batch, BaseException):
            raise batch
        self._goes_on.put(True)
        return batch

    def close(self) -> None:
        self._goes_on.put(False)
        # The garbage collector may close a loader on any thread, even one that ours waits for.
        if (own := threading.current_thread()) is not self._thread:
            self._thread.join(None if own is threading.main_thread() else SECONDS_TO_STOP)

    def _next_from_dali(self) -> dict[str, Any]:
        self._pipeline.schedule_run()
        tensors = [self._wrap(output.as_tensor()) for output in self._pipeline.outputs()]
        return dict(zip(self._names, tensors, strict=True))

    def _drive(self) -> None:
        try:
            self._ready.put(self._next_from_dali())
            while self._goes_on.get():
                self._ready.put(self._next_from_dali())
        except BaseException as error:
            self._ready.put(error)
        else:
            with contextlib.suppress(queue.Empty):
                self._ready.get_nowait()  # or that batch would wait for the garbage collector
            self._ready.put(closed_error())
        finally:
            self._pipeline._shutdown()  # or its threads would wait for the garbage collector
            self._stream.close()
            del self._pipeline


class OutletOnGpu(OutletThroughDali):
    def __init__(
        self, runner: Runner, start: Cursor, borrower: Borrower, wrap: Callable[[Loan], Any]
    ) -> None:
        self._gpu = borrower.gpu
        self._handover = Handover(borrower)
        super().__init__(runner, start, lambda tensor: wrap(Loan(tensor, borrower)))

    def next(self) -> dict[str, Any]:
        self._handover.take_back()  # first, while our thread still works on this batch
        return super().next()

    def _next_from_dali(self) -> dict[str, Any]:
        with captures.calling_cuda(), cuda.current(self._gpu):
            return super()._next_from_dali()
