"""The PyTorch loader."""

import functools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "dali_cosmo.torch needs PyTorch. Install it with: pip install torch", name=error.name
    ) from error

from nvidia.dali.plugin.pytorch import DALIGenericIterator

from dali_cosmo._arrays import Array
from dali_cosmo._loader.assembly import Assembly, in_a_dict
from dali_cosmo._loader.base import BaseLoader
from dali_cosmo._loader.feed import Stream
from dali_cosmo._loader.options import nested
from dali_cosmo._plan.plan import Cursor
from dali_cosmo._plan.progress import Pass
from dali_cosmo._spec.spec import Spec

__all__ = ["Loader"]


class _Run:
    """Reads batches from one cursor on, across epochs. A jump to another needs a new `_Run`."""

    def __init__(self, assembly: Assembly, start: Cursor) -> None:
        self.expected: Cursor | None = start
        self._stream = assembly.stream(assembly.plan.cursors(start))

    def next(self) -> dict[str, torch.Tensor]:
        if batch := self._stream.next():
            return dict(batch.converted)
        raise RuntimeError("This loader is closed. Build a new one.")

    def close(self) -> None:
        self._stream.close()


class _HeldError:
    """Holds an error back until the batches before it are out. DALI itself would lose it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.error: Exception | None = None

    def next_arrays(self) -> dict[str, Array]:
        try:
            return self._stream.next_arrays()
        except Exception as error:
            self.error = error
            raise StopIteration from None


class _RunThroughDali(_Run):
    def __init__(self, assembly: Assembly, start: Cursor) -> None:
        super().__init__(assembly, start)
        self._held = _HeldError(self._stream)
        self._pipeline = assembly.pipeline(self._held.next_arrays, start)
        self._iterator = DALIGenericIterator(
            self._pipeline, list(assembly.graph.outputs), prepare_first_batch=False
        )

    def next(self) -> dict[str, torch.Tensor]:
        try:
            [batch] = next(self._iterator)
        except StopIteration:
            raise self._held.error or RuntimeError("DALI stopped early.") from None
        return dict(batch)

    def close(self) -> None:
        self._pipeline._shutdown()  # its threads would otherwise wait for the garbage collector
        super().close()


def _as_tensors(names: Sequence[str], arrays: dict[str, Array]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(arrays[name]) for name in names}


def _close_all(runs: list[_Run]) -> None:
    while runs:
        runs.pop().close()


class Loader(BaseLoader):
    """Yields this rank's batches as dicts of tensors, or as tuples if `outputs` is given.

    Each `for` loop over it is the next epoch. It takes the place of a DataLoader.
    """

    batch_sampler = None  # Lightning reads this from any loader that has a `sampler`

    def _assemble(self, spec: Spec, batch_size: int, options: Mapping[str, Any]) -> Assembly:
        assembly = Assembly(
            spec,
            batch_size,
            options,
            default_outputs=in_a_dict(spec),
            visible_gpus=None if torch.version.cuda else 0,
        )
        if not assembly.needs_dali:
            assembly.feed.convert = functools.partial(_as_tensors, assembly.graph.outputs)
        self._runs: list[_Run] = []  # at most one; a list, so that closing needs no `self`
        self._turn = threading.Lock()  # for threads that each loop over this loader
        assembly.on_close(_close_all, self._runs)
        assembly.on_close(assembly.feed.close)  # runs first, so closing a `_Run` never waits
        return assembly

    def __iter__(self) -> Iterator[Any]:
        # A generator, so the epoch is settled at the first batch: Lightning sets it after iter().
        own = self._begin_pass()
        for cursor in own.cursors(epochs=1):
            yield self._batch_at(cursor, own)
        own.use_up()

    def state_dict(self) -> dict[str, Any]:
        """The position just after the last delivered batch, for `load_state_dict`."""
        return self._state_at(self._progress.checkpoint)

    @property
    def sampler(self) -> "Loader":
        """For trainers that call `loader.sampler.set_epoch`, as Lightning does."""
        return self

    def _batch_at(self, cursor: Cursor, own: Pass) -> Any:
        asked = time.perf_counter()
        self._assembly.feed.require_open()
        with self._turn:
            batch = self._read(cursor)
            own.delivered()
            self._batches += 1
            self._wait_seconds += time.perf_counter() - asked
        outputs = self._assembly.options.outputs
        return nested(outputs, batch) if outputs else batch

    def _read(self, cursor: Cursor) -> dict[str, torch.Tensor]:
        if not self._runs or self._runs[0].expected != cursor:
            _close_all(self._runs)
            kind = _RunThroughDali if self._assembly.needs_dali else _Run
            self._runs.append(kind(self._assembly, cursor))
        self._runs[0].expected = None  # if this is interrupted, nothing is known of what is queued
        try:
            batch = self._runs[0].next()
            self._runs[0].expected = self._assembly.plan.after(cursor)
        except Exception:
            _close_all(self._runs)  # or the error's traceback would keep this loader alive
            raise
        return batch
