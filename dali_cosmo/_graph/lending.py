"""The pipeline whose external source borrows the batches' arrays, without a copy."""

import collections
import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from nvidia.dali import Pipeline, types
from nvidia.dali.tensors import TensorListCPU

from dali_cosmo._arrays import Array
from dali_cosmo._graph import captures, cuda

NextArrays = Callable[[], Mapping[str, Array]]


class Lender:
    """The callback. `lent` holds each batch's arrays until it has come out of DALI."""

    def __init__(self, next_arrays: NextArrays, names: Sequence[str], gpu: int | None) -> None:
        self._next_arrays = next_arrays
        self._names = names
        self._gpu = gpu
        self.lent: collections.deque[Sequence[Array]] = collections.deque()
        self.error: Exception | None = None

    def __call__(self) -> Sequence[Any]:
        try:
            batch = self._next_arrays()
        except Exception as error:
            # DALI would drop the batches before this one, and then report a normal end.
            self.error = error
            raise StopIteration from None
        arrays = [batch[name] for name in self._names]
        self.lent.append(arrays)
        if self._gpu is None:
            return arrays
        return [TensorListCPU(array, "", is_pinned=True) for array in arrays]


class _BehindStream:
    """Holds what a user's stream may still need, when batches are taken without waiting for them.

    That is a batch's arrays until they have been sent, and its outputs until the work that was
    queued before the next batch has run: DALI frees them in the order of its own stream.
    """

    def __init__(self) -> None:
        self._held: list[tuple[cuda.Event, object]] = []
        self.latest: tuple[object, Any] | None = None  # a stream, and the outputs that it was given

    def hold(self, stream: object, arrays: Sequence[Array], outputs: Any) -> None:
        self.release()
        self._hold_until_now(stream, arrays)
        if self.latest:
            self._hold_until_now(*self.latest)
        self.latest = stream, outputs

    def release(self) -> None:
        while self._held:
            event, _ = self._held[-1]
            event.wait()
            del self._held[-1]
            event.destroy()

    def _hold_until_now(self, stream: object, memory: object) -> None:
        self._held.append((cuda.Event(types._raw_cuda_stream(stream) or 0), memory))


class LendingPipeline(Pipeline):  # type: ignore[misc]
    """An endless pipeline that keeps its queue full, and raises a read's error in its turn."""

    lender: Lender

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.enable_api_check(False)  # a pause takes batches out, whichever way the user does
        # What a pause took out: each batch's outputs, or its error.
        self._finished: collections.deque[Any] = collections.deque()
        self._behind_stream = _BehindStream()
        self._failure: Exception | None = None

    def build(self) -> None:
        if not self._built:
            with self._on_its_device():
                super().build()

    def schedule_run(self) -> None:
        with self._on_its_device(), self._failing_for_good():
            while not self.lender.error and self._batches_ahead() < self.prefetch_queue_depth:
                super().schedule_run()

    def share_outputs(self, cuda_stream: object = None) -> Any:
        stream = None if self.device_id is None else types._raw_cuda_stream(cuda_stream)
        with self._on_its_device(), self._failing_for_good():
            if not self._batches_ahead():
                self.schedule_run()
            arrays: Sequence[Array] = ()
            if self._finished:
                outputs = self._finished.popleft()
            elif self.lender.lent:
                outputs = self._outputs_or_error(stream)
                arrays = self.lender.lent.popleft()
            else:
                outputs = self.lender.error
            if isinstance(outputs, Exception):
                raise outputs
            if stream is not None:
                self._behind_stream.hold(cuda_stream, arrays, outputs)
            return outputs

    def outputs(self, cuda_stream: object = None) -> Any:
        return self.share_outputs(cuda_stream)  # the dynamic executor has nothing to release

    def drain(self) -> None:
        """Take out all the batches that DALI has begun, which leaves its threads idle."""
        if self.device_id is None or not self._pipe or self._failure:
            return
        with cuda.current(self.device_id), self._failing_for_good():
            while self.lender.lent:
                self._finished.append(self._outputs_or_error(None))
                self.lender.lent.popleft()

    def _shutdown(self) -> None:
        """DALI calls this from its finalizer, and at exit."""
        if self._pipe and self.device_id is not None:
            captures.outside_captures(self._stop)
        else:
            self._stop()

    def _stop(self) -> None:
        is_running = bool(self._pipe)  # false for the copy that DALI gives a Python operator
        super()._shutdown()
        if not is_running:
            return
        if self._behind_stream.latest:
            with cuda.current(self.device_id):
                cuda.synchronize(self.device_id)  # the stream itself may be gone by now
                self._behind_stream.release()
            self._behind_stream.latest = None
        self._finished.clear()
        self.lender.lent.clear()
        self.lender.error = self._failure = None  # whose tracebacks refer to this pipeline

    def _batches_ahead(self) -> int:
        return len(self.lender.lent) + len(self._finished)

    def _outputs_or_error(self, stream: int | None) -> Any:
        try:
            return super().share_outputs(stream)
        except Exception as error:
            return error

    @contextlib.contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        """A batch may be lost with an exception, and going on would shift every later epoch."""
        if self._failure:
            raise self._failure
        try:
            yield
        except Exception as error:
            self._failure = error
            raise
        except BaseException:
            self._failure = RuntimeError(
                "This pipeline was interrupted, and may have lost a batch. Build a new one; "
                "`state=pipe.state_dict(steps=n)` goes on after the n batches that you used."
            )
            raise

    @contextlib.contextmanager
    def _on_its_device(self) -> Iterator[None]:
        if self.device_id is None:
            yield
        else:
            with captures.calling_cuda(), cuda.current(self.device_id):
                yield


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Keep the threads of all our pipelines, and DALI's beneath them, from calling CUDA."""
    with captures.paused():
        for pipeline in _pipelines():
            pipeline.drain()
        yield


def _pipelines() -> list[LendingPipeline]:
    pipelines = [reference() for reference in list(Pipeline._pipes)]
    return [pipeline for pipeline in pipelines if isinstance(pipeline, LendingPipeline)]


def _forget_pipelines() -> None:
    """A forked child has none of a pipeline's threads, and would hang or crash ending them."""
    for pipeline in _pipelines():
        if pipeline._pipe:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(vars(pipeline).copy()))
            pipeline._pipe = None
    if cuda.was_used():
        # At exit, a C++ destructor would try to end a DALI thread that the child lacks. Exit
        # handlers run last in, first out, so these flush C's files and quit before that happens.
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


os.register_at_fork(after_in_child=_forget_pipelines)
