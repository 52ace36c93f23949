"""Finds the CUDA streams on which PyTorch may have queued work on a batch, for the hand-over.

PyTorch queues an operation on its thread's current stream. CUDA cannot tell whether a busy stream
has been given more work, and PyTorch keeps no list of external streams. So importing this wraps
the functions that change the current stream, to note each change.
"""

import ctypes
import functools
import gc
import threading
from collections.abc import Callable, Container
from typing import Any

import torch

from dali_cosmo._graph import captures, cuda
from dali_cosmo._graph.handover import Borrower, Mark, Marks

_DEFAULT_STREAM = 0
_STREAMS_PER_PRIORITY = 64  # twice as many as PyTorch has

_extension: Any = torch._C  # a build without CUDA lacks these functions
_current: dict[tuple[threading.Thread, int], int] = {}  # by thread and GPU, unless the default


class _Streams:
    """Those of one GPU, by their handles."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self._pool = _pool_of(gpu)
        self._left: set[int] = set()  # the pool's streams that were current since the last marking
        self._left_external: dict[int, Mark] = {}  # by CUDA's id, since a handle may be used again

    def note_left(self, stream: int) -> None:
        if stream in self._pool:
            self._left.add(stream)
        elif stream != _DEFAULT_STREAM:
            self._mark_external(stream)

    def mark_work(self, stalled: Container[int]) -> Marks:
        models = {_DEFAULT_STREAM, _current_stream(self.gpu)}
        # In this order, a stream that another thread leaves meanwhile is found one way or another.
        ended = [thread for thread in self._by_thread() if not thread.is_alive()]
        selected = set(self._by_thread().values())
        for thread in ended:  # without leaving its stream, which has now counted one last time
            del _current[thread, self.gpu]
        while self._left:
            selected.add(self._left.pop())
        external = {key: self._left_external.pop(key, None) for key in list(self._left_external)}
        others = [stream for stream in self._pool - models - selected if stream not in stalled]
        marks = Marks(
            models=[cuda.Event(stream) for stream in models],
            selected={stream: cuda.Event(stream) for stream in cuda.busy(selected - models)},
            others={stream: cuda.Event(stream) for stream in cuda.busy(others)},
        )
        # Negative, so that no id is taken for a handle.
        marks.selected.update({-key: mark for key, mark in external.items() if mark})
        return marks

    def is_capturing(self) -> bool:
        current = {stream for thread, stream in self._by_thread().items() if thread.is_alive()}
        with cuda.current(self.gpu):
            return any(map(cuda.is_capturing, (self._pool | current) - {_DEFAULT_STREAM}))

    def _by_thread(self) -> dict[threading.Thread, int]:
        current = _current.copy().items()
        return {thread: stream for (thread, gpu), stream in current if gpu == self.gpu}

    def _mark_external(self, stream: int) -> None:
        """Mark it as it is left, since its owner may destroy it before the next batch."""
        with cuda.current(self.gpu):
            if cuda.is_capturing(stream):
                return
            key = cuda.stream_id(stream)
            mark = self._left_external.pop(key, None)
            self._left_external[key] = cuda.Event(stream)
            if mark:
                mark.destroy()


_watched: list[_Streams] = []


@functools.cache
def borrower(gpu: int) -> Borrower:
    streams = _Streams(gpu)
    _watched.append(streams)
    captures.look_out_for(streams.is_capturing)
    return Borrower(gpu, streams.mark_work)


def _pool_of(gpu: int) -> set[int]:
    """Every stream that PyTorch can give out: it takes them in turn from a small, fixed pool."""
    stream: Any = torch.cuda.Stream  # PyTorch's annotations of it are wrong
    with torch.cuda.device(gpu):
        lowest, highest = stream.priority_range()
        priorities = [*range(highest, lowest + 1)] * _STREAMS_PER_PRIORITY
        return {stream(priority=priority).cuda_stream for priority in priorities}


def _current_stream(gpu: int) -> int:
    """That of the calling thread."""
    return int(_extension._cuda_getCurrentRawStream(gpu))


def _wrap_stream_setters() -> None:
    """`torch.accelerator` and `with stream:` came after the oldest PyTorch that we support."""
    _extension._cuda_setStream = _noting_changes(_extension._cuda_setStream)
    if hasattr(_extension, "_accelerator_setStream"):
        _extension._accelerator_setStream = _noting_changes(_extension._accelerator_setStream)
    # A class that is written in C refuses new attributes, so go behind its read-only `__dict__`.
    [methods] = gc.get_referents(vars(torch.Stream))
    for name in methods.keys() & {"__enter__", "__exit__"}:
        methods[name] = _noting_changes(methods[name])
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Stream))


def _noting_changes(set_stream: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(set_stream)
    def noting(*arguments: Any, **keywords: Any) -> Any:
        if any(map(_is_cpu_stream, arguments)):  # for which we must not start CUDA
            return set_stream(*arguments, **keywords)
        before = [(streams, _current_stream(streams.gpu)) for streams in _watched]
        result = set_stream(*arguments, **keywords)
        for streams, stream in before:
            if stream != _current_stream(streams.gpu):
                streams.note_left(stream)
        _note_current_streams()
        return result

    return noting


def _is_cpu_stream(value: object) -> bool:
    return isinstance(value, torch.Stream) and value.device.type == "cpu"


def _note_current_streams() -> None:
    """Also before the first batch: a thread may enter its stream then, and stay in it."""
    thread = threading.current_thread()
    changed_before = {gpu for owner, gpu in _current.copy() if owner is thread}
    for gpu in {_extension._cuda_getDevice(), *changed_before}:
        if (stream := _current_stream(gpu)) == _DEFAULT_STREAM:
            _current.pop((thread, gpu), None)
        else:
            _current[thread, gpu] = stream


if torch.version.cuda:
    _wrap_stream_setters()
