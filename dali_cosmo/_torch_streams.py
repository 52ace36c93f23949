"""Finds the CUDA streams on which PyTorch may have queued work that reads a batch.

`_graph/handover.py` needs them, to tell when a dropped batch's memory may be used again.

PyTorch queues an operation on its thread's current stream. But CUDA cannot tell whether a busy
stream has been given more work, and PyTorch keeps no list of external streams, which are those that
it did not create. So importing this module wraps each of PyTorch's functions that change the
current stream, and the wrappers note every change.

A stream is named by its raw CUDA handle throughout.
"""

import ctypes
import functools
import gc
import threading
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from dali_cosmo._graph import captures, cuda
from dali_cosmo._graph.handover import Borrower, Mark, Marks

_DEFAULT_STREAM = 0
_STREAMS_PER_PRIORITY = 64  # twice as many as PyTorch has

_torch_c: Any = torch._C  # untyped, since a build without CUDA lacks the functions that we call

# The current stream of each thread on each GPU. There is no entry for a default stream.
_current_streams: dict[tuple[threading.Thread, int], int] = {}


class _StreamTracker:
    """Follows which of one GPU's streams the program has made current, and marks their work."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self._pool = _list_pool_streams(gpu)
        # The streams that a thread has switched away from since the last `mark_work`. An external
        # one is marked at once, and keyed by CUDA's id for it, since its handle may be used again.
        self._exited_pool_streams: set[int] = set()
        self._external_marks: dict[int, Mark] = {}

    def note_exit(self, stream: int) -> None:
        """Note that the calling thread has switched from `stream` to another."""
        if stream in self._pool:
            self._exited_pool_streams.add(stream)
        elif stream != _DEFAULT_STREAM:
            self._mark_external(stream)

    def mark_work(self, stalled: Container[int]) -> Marks:
        """Record an event behind the work on each stream that may read a batch."""
        model_streams = {_DEFAULT_STREAM, _get_current_stream(self.gpu)}
        selected_streams = self._take_selected_streams()
        external_marks = self._take_external_marks()
        unselected_streams = self._pool - model_streams - selected_streams
        other_streams = [stream for stream in unselected_streams if stream not in stalled]

        on_model: list[Mark] = [cuda.Event(stream) for stream in model_streams]
        on_selected = _mark_if_busy(selected_streams - model_streams)
        on_others = _mark_if_busy(other_streams)
        for stream_id, mark in external_marks.items():
            on_selected[-stream_id] = mark  # negative, so that no id is taken for a handle
        return Marks(on_model, selected=on_selected, others=on_others)

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured on any stream that we know of."""
        streams = set(self._pool)
        for thread, stream in self._current_by_thread().items():
            if thread.is_alive():
                streams.add(stream)
        streams.discard(_DEFAULT_STREAM)
        with cuda.make_current(self.gpu):
            return any(cuda.is_capturing(stream) for stream in streams)

    def _take_selected_streams(self) -> set[int]:
        """The streams that are current on any thread, or were since the last call.

        Other threads may switch streams meanwhile. The current ones are read before the exited
        ones, so that a stream which moves from the first kind to the second is not missed.
        """
        ended_threads = [thread for thread in self._current_by_thread() if not thread.is_alive()]
        selected = set(self._current_by_thread().values())
        for thread in ended_threads:  # it never exited its stream, which has counted one last time
            del _current_streams[thread, self.gpu]
        while self._exited_pool_streams:
            selected.add(self._exited_pool_streams.pop())
        return selected

    def _take_external_marks(self) -> dict[int, Mark]:
        marks = {}
        for stream_id in list(self._external_marks):
            mark = self._external_marks.pop(stream_id, None)
            if mark is not None:  # otherwise another thread is replacing it just now
                marks[stream_id] = mark
        return marks

    def _current_by_thread(self) -> dict[threading.Thread, int]:
        snapshot = _current_streams.copy()  # other threads may change it
        return {thread: stream for (thread, gpu), stream in snapshot.items() if gpu == self.gpu}

    def _mark_external(self, stream: int) -> None:
        """Mark a stream as it is exited, since its owner may destroy it before the next batch."""
        with cuda.make_current(self.gpu):
            if cuda.is_capturing(stream):
                return
            stream_id = cuda.stream_id(stream)
            earlier_mark = self._external_marks.pop(stream_id, None)
            self._external_marks[stream_id] = cuda.Event(stream)
            if earlier_mark is not None:
                earlier_mark.destroy()


_trackers: list[_StreamTracker] = []  # one for each GPU that a loader has delivered to


@functools.cache
def get_borrower(gpu: int) -> Borrower:
    """PyTorch's one `Borrower` on this GPU. The first call begins to track the GPU's streams."""
    tracker = _StreamTracker(gpu)
    _trackers.append(tracker)
    captures.add_capture_detector(tracker.is_capturing)
    return Borrower(gpu, tracker.mark_work)


def _mark_if_busy(streams: Iterable[int]) -> dict[int, Mark]:
    return {stream: cuda.Event(stream) for stream in cuda.busy_streams(streams)}


def _list_pool_streams(gpu: int) -> set[int]:
    """Every stream that PyTorch can give out. It takes them in turn from a small, fixed pool."""
    stream_class: Any = torch.cuda.Stream  # PyTorch's annotations of it are wrong
    streams = set()
    with torch.cuda.device(gpu):
        lowest_priority, highest_priority = stream_class.priority_range()
        for _ in range(_STREAMS_PER_PRIORITY):
            # A higher priority is a smaller number.
            for priority in range(highest_priority, lowest_priority + 1):
                streams.add(stream_class(priority=priority).cuda_stream)
    return streams


def _get_current_stream(gpu: int) -> int:
    """The calling thread's current stream on this GPU."""
    return int(_torch_c._cuda_getCurrentRawStream(gpu))


def _wrap_stream_setters() -> None:
    """Replace each of PyTorch's ways to change the current stream by one that notes the change.

    `torch.accelerator` and `with stream:` came after the oldest PyTorch that we support.
    """
    _torch_c._cuda_setStream = _wrap_setter(_torch_c._cuda_setStream)
    if hasattr(_torch_c, "_accelerator_setStream"):
        _torch_c._accelerator_setStream = _wrap_setter(_torch_c._accelerator_setStream)
    # A class that is written in C refuses new attributes, so go behind its read-only `__dict__`.
    [methods] = gc.get_referents(vars(torch.Stream))
    for name in ("__enter__", "__exit__"):
        if name in methods:
            methods[name] = _wrap_setter(methods[name])
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Stream))


def _wrap_setter(set_stream: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it notes which streams it exits, and which it makes current."""

    @functools.wraps(set_stream)
    def set_and_note(*arguments: Any, **keywords: Any) -> Any:
        if any(_is_cpu_stream(argument) for argument in arguments):
            return set_stream(*arguments, **keywords)  # for this we must not start CUDA
        streams_before = [(tracker, _get_current_stream(tracker.gpu)) for tracker in _trackers]
        result = set_stream(*arguments, **keywords)
        for tracker, stream in streams_before:
            if stream != _get_current_stream(tracker.gpu):
                tracker.note_exit(stream)
        _note_current_streams()
        return result

    return set_and_note


def _is_cpu_stream(value: object) -> bool:
    return isinstance(value, torch.Stream) and value.device.type == "cpu"


def _note_current_streams() -> None:
    """Bring the calling thread's entries in `_current_streams` up to date.

    This runs before there is any tracker too: a thread may enter its stream then, and stay in it.
    """
    thread = threading.current_thread()
    gpus = {gpu for owner, gpu in _current_streams.copy() if owner is thread}
    gpus.add(_torch_c._cuda_getDevice())
    for gpu in gpus:
        stream = _get_current_stream(gpu)
        if stream == _DEFAULT_STREAM:
            _current_streams.pop((thread, gpu), None)
        else:
            _current_streams[thread, gpu] = stream


if torch.version.cuda:
    _wrap_stream_setters()
