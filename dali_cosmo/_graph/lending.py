"""A DALI pipeline that reads each batch's arrays in place, without a copy.

DALI keeps no reference to such arrays, and a batch's memory is reused once nothing refers to it.
So the arrays are *lent*: we keep them alive until their batch has come out of the pipeline.
"""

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

NextArrays = Callable[[], Mapping[str, Array]]  # waits for the next batch, and returns its arrays

_DEFAULT_STREAM = 0


class Lender:
    """The callback of the pipeline's external source, which gives DALI the next batch's arrays."""

    def __init__(self, next_arrays: NextArrays, names: Sequence[str], gpu: int | None) -> None:
        self._next_arrays = next_arrays
        self._names = names
        self._gpu = gpu
        # The arrays of each batch that is inside DALI, with the oldest first.
        self.lent: collections.deque[Sequence[Array]] = collections.deque()
        self.error: Exception | None = None  # why the batch after those could not be read

    def __call__(self) -> Sequence[Any]:
        try:
            batch = self._next_arrays()
        except Exception as error:
            # Given the error, DALI would drop the batches before this one, and then report a
            # normal end. So the pipeline raises it itself, after those batches.
            self.error = error
            raise StopIteration from None
        arrays = [batch[name] for name in self._names]
        self.lent.append(arrays)
        if self._gpu is None:
            return arrays
        no_layout = ""
        return [TensorListCPU(array, no_layout, is_pinned=True) for array in arrays]


class _StreamKeepAlive:
    """Keeps memory alive for a user who calls `run(stream)`, which does not wait for the batch.

    A batch's arrays are kept until they have been sent to the GPU. Its outputs are kept until the
    work that the user queued before taking the next batch has run, since DALI would free them in
    the order of its own stream.
    """

    def __init__(self) -> None:
        self._kept: list[tuple[cuda.Event, object]] = []  # memory, until its event has passed
        self._latest: tuple[object, Any] | None = None  # a stream, and the outputs that it got

    def keep(self, stream: object, arrays: Sequence[Array], outputs: Any) -> None:
        """Keep the memory of a batch that has just been taken, and release what is older."""
        self._wait_and_release()
        self._keep_behind_queued_work(stream, arrays)
        if self._latest is not None:
            previous_stream, previous_outputs = self._latest
            self._keep_behind_queued_work(previous_stream, previous_outputs)
        self._latest = (stream, outputs)

    def release_all(self, gpu: int) -> None:
        """Release everything, after waiting for the GPU if any batch was taken with a stream."""
        if self._latest is None:
            return
        with cuda.make_current(gpu):
            cuda.synchronize(gpu)  # the stream itself may be gone by now
            self._wait_and_release()
        self._latest = None

    def _wait_and_release(self) -> None:
        while self._kept:
            event, _ = self._kept[-1]
            event.wait()
            del self._kept[-1]  # only now, since Ctrl-C may end the wait
            event.destroy()

    def _keep_behind_queued_work(self, stream: object, memory: object) -> None:
        handle = types._raw_cuda_stream(stream) or _DEFAULT_STREAM
        self._kept.append((cuda.Event(handle), memory))


class LendingPipeline(Pipeline):  # type: ignore[misc]
    """An endless pipeline that keeps its queue full, and raises a read's error in its turn.

    Its batches come out in this order: those that a pause has drained, those inside DALI, and then
    the lender's error, if there is one.
    """

    lender: Lender  # set by whoever defines the graph

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # DALI refuses a mix of its ways to take batches. A pause uses one, whichever the user does.
        self.enable_api_check(False)
        self._drained: collections.deque[Any] = collections.deque()  # outputs, or their error
        self._keep_alive = _StreamKeepAlive()
        self._failure: Exception | None = None

    def build(self) -> None:
        if not self._built:
            with self._use_device():
                super().build()

    def schedule_run(self) -> None:
        """Start batches until the queue is full."""
        with self._use_device(), self._make_failure_permanent():
            while not self.lender.error and self._batches_ahead() < self.prefetch_queue_depth:
                super().schedule_run()

    def share_outputs(self, cuda_stream: object = None) -> Any:
        """Return the next batch. If a stream is given, that waits for it instead of the host."""
        stream_handle = None
        if self.device_id is not None:
            stream_handle = types._raw_cuda_stream(cuda_stream)
        with self._use_device(), self._make_failure_permanent():
            if not self._batches_ahead():
                self.schedule_run()
            arrays: Sequence[Array] = ()
            if self._drained:
                outputs = self._drained.popleft()
            elif self.lender.lent:
                outputs = self._take_outputs_or_error(stream_handle)
                arrays = self.lender.lent.popleft()
            else:
                outputs = self.lender.error
            if isinstance(outputs, Exception):
                raise outputs
            if stream_handle is not None:
                self._keep_alive.keep(cuda_stream, arrays, outputs)
            return outputs

    def outputs(self, cuda_stream: object = None) -> Any:
        return self.share_outputs(cuda_stream)  # the dynamic executor has nothing to release

    def drain(self) -> None:
        """Take out all the batches that DALI has begun on a GPU, which leaves its threads idle."""
        if self.device_id is None or not self._pipe or self._failure:
            return
        with cuda.make_current(self.device_id), self._make_failure_permanent():
            while self.lender.lent:
                self._drained.append(self._take_outputs_or_error(stream_handle=None))
                self.lender.lent.popleft()

    def _shutdown(self) -> None:
        """Stop, but outside any capture. DALI calls this from its finalizer, and at exit."""
        if self._pipe and self.device_id is not None:
            captures.run_outside_captures(self._stop)
        else:
            self._stop()

    def _stop(self) -> None:
        """End DALI's threads, and then let go of every batch."""
        was_running = bool(self._pipe)  # false for the copy that DALI gives a Python operator
        super()._shutdown()
        if not was_running:
            return
        self._keep_alive.release_all(self.device_id)
        self._drained.clear()
        self.lender.lent.clear()
        # The errors' tracebacks refer to this pipeline.
        self.lender.error = None
        self._failure = None

    def _batches_ahead(self) -> int:
        return len(self.lender.lent) + len(self._drained)

    def _take_outputs_or_error(self, stream_handle: int | None) -> Any:
        try:
            return super().share_outputs(stream_handle)
        except Exception as error:
            return error

    @contextlib.contextmanager
    def _make_failure_permanent(self) -> Iterator[None]:
        """Raise any earlier failure again, and remember a new one.

        A batch may be lost with an exception, and going on would shift every later epoch.
        """
        if self._failure:
            raise self._failure
        try:
            yield
        except Exception as error:
            self._failure = error
            raise
        except BaseException:  # such as Ctrl-C
            self._failure = RuntimeError(
                "This pipeline was interrupted, and may have lost a batch. Build a new one; "
                "`state=pipe.state_dict(steps=n)` goes on after the n batches that you used."
            )
            raise

    @contextlib.contextmanager
    def _use_device(self) -> Iterator[None]:
        """On a GPU, wait for the end of any pause, and make the GPU current."""
        if self.device_id is None:
            yield
        else:
            with captures.calling_cuda(), cuda.make_current(self.device_id):
                yield


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Keep the threads of all our pipelines, and DALI's beneath them, from calling CUDA."""
    with captures.paused():
        for pipeline in _list_live_pipelines():
            pipeline.drain()
        yield


def _list_live_pipelines() -> list[LendingPipeline]:
    pipelines = [weak_reference() for weak_reference in list(Pipeline._pipes)]
    return [pipeline for pipeline in pipelines if isinstance(pipeline, LendingPipeline)]


def _abandon_pipelines_after_fork() -> None:
    """Leak the pipelines in a forked child. It lacks their threads, and would hang or crash."""
    for pipeline in _list_live_pipelines():
        if pipeline._pipe:
            attributes = vars(pipeline).copy()
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(attributes))  # so that none is destroyed
            pipeline._pipe = None
    if cuda.was_used():
        # At exit, a C++ destructor would try to end a DALI thread that the child lacks. Exit
        # handlers run last in, first out, so these flush C's files and quit before that happens.
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


os.register_at_fork(after_in_child=_abandon_pipelines_after_fork)
