"""Page-locked memory, from which a GPU copies at its link's speed. DALI has no allocator for it."""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import weakref
from pathlib import Path

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._errors import in_units
from dali_cosmo._graph import captures, cuda

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_HUGE_PAGE = 2**21
_PORTABLE = 1  # pinned for every context
_MBIND = {"x86_64": 237, "aarch64": 235}  # the system call's number; the C library lacks it
_PREFERRED = 1  # unlike binding, this takes other nodes' memory when the node's own is full


def pinned_bytes(gpu: int, size: int) -> Array:
    """It is unlocked when the last view of it is gone."""
    page = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else mmap.PAGESIZE
    size += -size % page
    pages = mmap.mmap(-1, size + page, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Otherwise copy-on-write after a fork would move pages away from where the GPU reads them.
    pages.madvise(mmap.MADV_DONTFORK)
    with contextlib.suppress(OSError):  # a kernel may lack huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    skipped = -address_of(np.ndarray(1, np.uint8, pages)) % page
    buffer: Array = np.ndarray(size, np.uint8, pages, skipped)
    start, length = ctypes.c_void_p(address_of(buffer)), ctypes.c_size_t(size)
    with captures.calling_cuda(), cuda.current(gpu):
        if (node := _numa_node(gpu)) is not None:
            _prefer(node, start, length)
        try:
            cuda.call("cuMemHostRegister_v2", start, length, _PORTABLE, may_wait=True)
        except RuntimeError as error:
            raise MemoryError(f"Cannot pin {in_units(size)}: {error}. Lower `prefetch`.") from None
    weakref.finalize(buffer, _unpin, gpu, start, pages, os.getpid()).atexit = False
    return buffer


def _numa_node(gpu: int) -> int | None:
    try:
        node = int((_PCI_DEVICES / cuda.bus_id(gpu) / "numa_node").read_text())
    except OSError:
        return None
    return node if node >= 0 else None


def _prefer(node: int, start: ctypes.c_void_p, length: ctypes.c_size_t) -> None:
    """Before the pages are first touched. A container may refuse, which costs only speed."""
    if number := _MBIND.get(platform.machine()):
        words = node // 64 + 1
        mask, bits = (1 << node).to_bytes(8 * words, "little"), ctypes.c_ulong(64 * words + 1)
        ctypes.CDLL(None).syscall(number, start, length, _PREFERRED, mask, bits, 0)


def _unpin(gpu: int, start: ctypes.c_void_p, pages: mmap.mmap, process: int) -> None:
    if os.getpid() != process:  # a forked child lacks the pages, and may have others in their place
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pages))
        return
    captures.outside_captures(functools.partial(_unregister, gpu, start, pages))


def _unregister(gpu: int, start: ctypes.c_void_p, _pages: mmap.mmap) -> None:
    """This waits for the whole device. The pages must stay mapped until it has run."""
    with contextlib.suppress(RuntimeError), cuda.current(gpu):
        cuda.call("cuMemHostUnregister", start, may_wait=True)
