"""`BatchIterator`: the one iterator behind every framework's loader.

A batch is *given* when the iterator returns it, and *delivered* when it reaches the user's loop. A
checkpoint counts only those that were delivered. For PyTorch and JAX the two are the same. But
TensorFlow's DALI plugin stands after this iterator, and pulls batches from it ahead of the loop.
"""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

from dali_cosmo._graph import captures
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._sampling.plan import Cursor
from dali_cosmo._sampling.progress import Pass

# Gives a batch as the framework's tensors. It is `Prefetcher.converted_at`, or where DALI has a
# part in the batch, `ThroughDali.batch_at`.
BatchAt = Callable[[Cursor], Any]


@dataclasses.dataclass
class LoopCounts:
    """What all of a loader's iterators count together."""

    batches: int = 0
    wait_seconds: float = 0.0
    # Held while a batch is fetched, as several threads may each loop over the loader.
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class BatchIterator:
    """One pass over a loader. After an error, its next call asks for the same batch again."""

    def __init__(
        self,
        runner: Runner,
        batch_at: BatchAt,
        counts: LoopCounts,
        this_pass: Pass,
        epochs: int | None,
        batches_in_transit: int = 0,
    ) -> None:
        """Give the batches of `this_pass` for so many `epochs`, or for ever if that is None.

        The latest `batches_in_transit` that were given are assumed not to be delivered yet.
        """
        self._runner = runner
        self._batch_at = batch_at
        self._counts = counts
        self._pass = this_pass
        self._batches_in_transit = batches_in_transit
        self._cursors = this_pass.cursors(epochs)
        self._cursor = next(self._cursors, None)
        self._num_given = 0
        self._delivery_lock = threading.Lock()

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> Any:
        asked_at = time.perf_counter()
        if self._cursor is None:
            self.count_delivered(self._num_given)
            self._pass.use_up_epochs()  # the next pass begins a new epoch, even after one batch
            raise StopIteration
        self._runner.prefetcher.require_open()
        captures.require_unpaused()
        with self._counts.lock:
            self._runner.begin_using_gpu()
            batch = self._batch_at(self._cursor)
            self._cursor = next(self._cursors, None)
            self._num_given += 1
            self.count_delivered(self._num_given - self._batches_in_transit)
            self._counts.wait_seconds += time.perf_counter() - asked_at
        return batch

    def count_delivered(self, total: int) -> None:
        """Note that at least so many of this pass's batches have reached the loop.

        TensorFlow's loop calls this too, while another of its threads may be inside `__next__`.
        """
        with self._delivery_lock:
            while self._pass.steps < total:
                self._pass.record_delivery()
                self._counts.batches += 1
