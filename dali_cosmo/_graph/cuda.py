"""Calls the CUDA driver through ctypes, for its GPUs, contexts, streams and events.

The first call starts CUDA, after which a forked child cannot use it. A stream is named by its raw
handle, and whatever takes one must be called inside `current(gpu)`.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_LIBRARY = "libcuda.so.1"
_BUS_ID_BYTES = 32

# From cuda.h.
_SUCCESS = 0
_ERROR_NOT_READY = 600
_EVENT_BLOCKING_SYNC = 1  # a wait for the event sleeps, rather than spins
_EVENT_DISABLE_TIMING = 2


@functools.cache
def _driver() -> ctypes.CDLL | None:
    """Load and start the driver, whose calls release the GIL. None if CUDA cannot start."""
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    if driver.cuInit(0) != _SUCCESS:
        return None
    return driver


@functools.cache
def _driver_keeping_gil() -> ctypes.PyDLL:
    """The driver, for calls that return at once. Getting the GIL back would take longer."""
    if _driver() is None:
        raise RuntimeError(
            "CUDA cannot start. Check the driver; and if this process was forked, fork before "
            "anything uses a GPU."
        )
    return ctypes.PyDLL(_LIBRARY)


def call(function: str, *arguments: Any, may_wait: bool = False) -> bool:
    """Call a function of the driver by name, and raise its error.

    Returns False if it is a query, and the answer is "not ready". Pass `may_wait` for a call that
    can block, so that other threads run meanwhile.
    """
    driver: ctypes.CDLL | None = _driver_keeping_gil()  # raises if CUDA cannot start
    if may_wait:
        driver = _driver()
    status: int = getattr(driver, function)(*arguments)
    if status not in (_SUCCESS, _ERROR_NOT_READY):
        raise RuntimeError(f"{function} failed with CUDA error {status}")
    return status == _SUCCESS


# GPUs


def gpu_count() -> int:
    """The number of GPUs that this process can see; 0 without a driver."""
    if _driver() is None:
        return 0
    count = ctypes.c_int(0)
    call("cuDeviceGetCount", ctypes.byref(count))
    return count.value


def bus_id(gpu: int) -> str:
    """The GPU's PCI address, as it is written in /sys/bus/pci/devices."""
    text = ctypes.create_string_buffer(_BUS_ID_BYTES)
    call("cuDeviceGetPCIBusId", text, len(text), _device_handle(gpu))
    return text.value.decode().lower()


def _device_handle(gpu: int) -> ctypes.c_int:
    device = ctypes.c_int()
    call("cuDeviceGet", ctypes.byref(device), gpu)
    return device


# Contexts


class _Context(NamedTuple):
    """A GPU's primary context, which DALI and the frameworks use too."""

    handle: ctypes.c_void_p
    process_id: int  # of the process that retained it


@functools.cache
def _retain_primary_context(gpu: int) -> _Context:
    handle = ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(handle), _device_handle(gpu), may_wait=True)
    return _Context(handle, os.getpid())


def was_used() -> bool:
    """Whether a loader has run on a GPU, in this process or before it was forked."""
    return _retain_primary_context.cache_info().currsize > 0


def has_context(gpu: int) -> bool:
    """Whether anything in this process has used the GPU."""
    device = _device_handle(gpu)
    flags = ctypes.c_uint()
    is_active = ctypes.c_int()
    call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)


@contextlib.contextmanager
def make_current(gpu: int) -> Iterator[None]:
    """Make this GPU the thread's current one, so that no context is made on GPU 0 by accident."""
    context = _retain_primary_context(gpu)
    if context.process_id != os.getpid():
        raise RuntimeError(
            "This process was forked after a loader had used the GPU, so it cannot use CUDA. Fork "
            "before the first batch, or spawn."
        )
    call("cuCtxPushCurrent_v2", context.handle)
    try:
        yield
    finally:
        popped = ctypes.c_void_p()
        call("cuCtxPopCurrent_v2", ctypes.byref(popped))


def synchronize(gpu: int) -> None:
    """Wait for all the work that this process has queued on the GPU."""
    with make_current(gpu):
        call("cuCtxSynchronize", may_wait=True)


# Streams and events


def busy_streams(streams: Iterable[int]) -> list[int]:
    """The streams, among these, that have unfinished work.

    It asks about all of PyTorch's streams for every batch, and so bypasses `call`.
    """
    query = _driver_keeping_gil().cuStreamQuery
    query.argtypes = [ctypes.c_void_p]
    return list(filter(query, streams))  # an idle stream gives _SUCCESS, which is 0


def is_capturing(stream: int) -> bool:
    """Whether a CUDA graph is being captured on the stream."""
    status = ctypes.c_int()
    call("cuStreamIsCapturing", ctypes.c_void_p(stream), ctypes.byref(status))
    return bool(status.value)


def stream_id(stream: int) -> int:
    """A number that no other stream of this process ever has."""
    unique_id = ctypes.c_ulonglong()
    call("cuStreamGetId", ctypes.c_void_p(stream), ctypes.byref(unique_id))
    return unique_id.value


class Event:
    """A CUDA event, recorded as it is made. It passes when the stream's work so far has run."""

    def __init__(self, stream: int) -> None:
        self._handle = ctypes.c_void_p()
        flags = _EVENT_BLOCKING_SYNC | _EVENT_DISABLE_TIMING
        call("cuEventCreate", ctypes.byref(self._handle), flags)
        call("cuEventRecord", self._handle, ctypes.c_void_p(stream))

    def has_passed(self) -> bool:
        return call("cuEventQuery", self._handle)

    def wait(self) -> None:
        if not self.has_passed():  # asking first keeps the GIL
            call("cuEventSynchronize", self._handle, may_wait=True)

    def destroy(self) -> None:
        call("cuEventDestroy_v2", self._handle)
