"""The little that we ask of the CUDA driver: its GPUs, contexts and events.

Its first call starts CUDA, after which a forked child cannot use it.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

_LIBRARY = "libcuda.so.1"
_NOT_READY = 600
_SLEEPS_UNTIMED = 3  # an event's flags: a wait for it sleeps, and it takes no time stamp


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


@functools.cache
def _driver_under_gil() -> ctypes.PyDLL:
    """For calls that return at once. Getting the GIL back would take longer than they do."""
    if not _driver():
        raise RuntimeError(
            "CUDA cannot start. Check the driver; and if this process was forked, fork before "
            "anything uses a GPU."
        )
    return ctypes.PyDLL(_LIBRARY)


def call(function: str, *arguments: Any, may_wait: bool = False) -> bool:
    """False if what it asks about is not ready."""
    quick = _driver_under_gil()
    status = getattr(_driver() if may_wait else quick, function)(*arguments)
    if status not in (0, _NOT_READY):
        raise RuntimeError(f"{function} failed with CUDA error {status}")
    return not status


def gpu_count() -> int:
    count = ctypes.c_int(0)
    if _driver():
        call("cuDeviceGetCount", ctypes.byref(count))
    return count.value


def _device(gpu: int) -> ctypes.c_int:
    device = ctypes.c_int()
    call("cuDeviceGet", ctypes.byref(device), gpu)
    return device


def was_used() -> bool:
    """Whether a loader has run on a GPU, in this process or before it was forked."""
    return _primary_context.cache_info().currsize > 0


def has_context(gpu: int) -> bool:
    """Whether this process has used the GPU."""
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    call("cuDevicePrimaryCtxGetState", _device(gpu), ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)


@functools.cache
def _primary_context(gpu: int) -> tuple[ctypes.c_void_p, int]:
    """With the process that it belongs to."""
    context = ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _device(gpu), may_wait=True)
    return context, os.getpid()


@contextlib.contextmanager
def current(gpu: int) -> Iterator[None]:
    """Make this GPU the thread's current one, so that no context is made on GPU 0 by accident."""
    context, process = _primary_context(gpu)
    if process != os.getpid():
        raise RuntimeError(
            "This process was forked after a loader had used the GPU, so it cannot use CUDA. Fork "
            "before the first batch, or spawn."
        )
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def synchronize(gpu: int) -> None:
    with current(gpu):
        call("cuCtxSynchronize", may_wait=True)


def bus_id(gpu: int) -> str:
    """As in /sys/bus/pci/devices."""
    text = ctypes.create_string_buffer(32)
    call("cuDeviceGetPCIBusId", text, len(text), _device(gpu))
    return text.value.decode().lower()


def busy(streams: Iterable[int]) -> list[int]:
    """Those that have work queued. Like all that follows, it needs the GPU to be `current`."""
    query = _driver_under_gil().cuStreamQuery
    query.argtypes = [ctypes.c_void_p]
    return list(filter(query, streams))


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    call("cuStreamIsCapturing", ctypes.c_void_p(stream), ctypes.byref(status))
    return bool(status.value)


def stream_id(stream: int) -> int:
    """A number that no other stream of this process ever has."""
    number = ctypes.c_ulonglong()
    call("cuStreamGetId", ctypes.c_void_p(stream), ctypes.byref(number))
    return number.value


class Event:
    """The end of the work that is queued on a stream now."""

    def __init__(self, stream: int) -> None:
        self._handle = ctypes.c_void_p()
        call("cuEventCreate", ctypes.byref(self._handle), _SLEEPS_UNTIMED)
        call("cuEventRecord", self._handle, ctypes.c_void_p(stream))

    def has_passed(self) -> bool:
        return call("cuEventQuery", self._handle)

    def wait(self) -> None:
        if not self.has_passed():
            call("cuEventSynchronize", self._handle, may_wait=True)

    def destroy(self) -> None:
        call("cuEventDestroy_v2", self._handle)
