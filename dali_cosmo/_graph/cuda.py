"""The little that we ask of the CUDA driver: its GPUs, and pinned memory.

DALI has no public allocator for pinned memory, and neither framework may be imported here.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._errors import in_units

_PORTABLE = 1  # pinned for every context


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {status}")


def gpu_count() -> int:
    count = ctypes.c_int(0)
    if _driver():
        _call("cuDeviceGetCount", ctypes.byref(count))
    return count.value


def _device(gpu: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _call("cuDeviceGet", ctypes.byref(device), gpu)
    return device


def was_used() -> bool:
    """Whether a loader has run on a GPU, in this process or before it was forked."""
    return _primary_context.cache_info().currsize > 0


def has_context(gpu: int) -> bool:
    """Whether this process has used the GPU."""
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    _call("cuDevicePrimaryCtxGetState", _device(gpu), ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)


@functools.cache
def _primary_context(gpu: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _device(gpu))
    return context


@contextlib.contextmanager
def current(gpu: int) -> Iterator[None]:
    """Make this GPU the thread's current one, so that no context is made on GPU 0 by accident."""
    _call("cuCtxPushCurrent_v2", _primary_context(gpu))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def synchronize(gpu: int) -> None:
    with current(gpu):
        _call("cuCtxSynchronize")


def pinned_bytes(gpu: int, size: int) -> Array:
    """Page-locked memory, which is unlocked when the last view of it is gone."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Otherwise copy-on-write after a fork would move pages away from where the GPU reads them.
    pages.madvise(mmap.MADV_DONTFORK)
    buffer: Array = np.ndarray(size, np.uint8, pages)
    start = ctypes.c_void_p(address_of(buffer))
    try:
        with current(gpu):
            _call("cuMemHostRegister_v2", start, ctypes.c_size_t(size), _PORTABLE)
    except RuntimeError as error:
        raise MemoryError(f"Cannot pin {in_units(size)}: {error}. Lower `prefetch`.") from None
    weakref.finalize(buffer, _unpin, gpu, start, pages, os.getpid()).atexit = False
    return buffer


def _unpin(gpu: int, start: ctypes.c_void_p, pages: mmap.mmap, process: int) -> None:
    if os.getpid() != process:  # a forked child lacks the pages, and may have others in their place
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pages))
        return
    with contextlib.suppress(RuntimeError), current(gpu):
        _call("cuMemHostUnregister", start)
