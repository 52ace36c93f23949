"""Allocates pinned (page-locked) host memory, from which a GPU copies at its link's speed.

DALI has no allocator for it. We map ordinary pages, and then register them with CUDA.
"""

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
from dali_cosmo._errors import format_bytes
from dali_cosmo._graph import captures, cuda

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_HUGE_PAGE_BYTES = 2**21
_REGISTER_PORTABLE = 1  # CUDA's flag for memory that is pinned for every context

_MBIND_SYSCALLS = {"x86_64": 237, "aarch64": 235}  # by number, since the C library lacks `mbind`
_MPOL_PREFERRED = 1  # unlike binding, this takes other nodes' memory when the node's own is full
_BITS_PER_WORD = 64


def allocate_pinned(gpu: int, size: int) -> Array:
    """Allocate at least `size` pinned bytes, on the GPU's NUMA node where that is known.

    They are unpinned when the last view of the array is gone.
    """
    mapping, buffer = _map_whole_pages(size)
    address = ctypes.c_void_p(address_of(buffer))
    length = ctypes.c_size_t(buffer.nbytes)
    with captures.calling_cuda(), cuda.make_current(gpu):
        node = _find_numa_node(gpu)
        if node is not None:
            _prefer_numa_node(node, address, length)
        try:
            cuda.call("cuMemHostRegister_v2", address, length, _REGISTER_PORTABLE, may_wait=True)
        except RuntimeError as error:
            message = f"Cannot pin {format_bytes(buffer.nbytes)}: {error}. Lower `prefetch`."
            raise MemoryError(message) from None
    finalizer = weakref.finalize(buffer, _unpin_when_safe, gpu, address, mapping, os.getpid())
    finalizer.atexit = False
    return buffer


def _map_whole_pages(size: int) -> tuple[mmap.mmap, Array]:
    """Map untouched memory, and view `size` bytes of it, rounded up to whole, aligned pages."""
    page_bytes = _HUGE_PAGE_BYTES if size >= _HUGE_PAGE_BYTES // 2 else mmap.PAGESIZE
    size += -size % page_bytes
    # The extra page leaves room to align the start.
    mapping = mmap.mmap(-1, size + page_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Otherwise copy-on-write after a fork would move pages away from where the GPU reads them.
    mapping.madvise(mmap.MADV_DONTFORK)
    with contextlib.suppress(OSError):  # Linux may be built without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    mapping_address = address_of(np.ndarray(1, np.uint8, buffer=mapping))
    offset = -mapping_address % page_bytes
    return mapping, np.ndarray(size, np.uint8, buffer=mapping, offset=offset)


def _find_numa_node(gpu: int) -> int | None:
    """The NUMA node that the GPU is attached to, if /sys names one."""
    try:
        node = int((_PCI_DEVICES / cuda.bus_id(gpu) / "numa_node").read_text())
    except OSError:
        return None
    if node < 0:
        return None
    return node


def _prefer_numa_node(node: int, address: ctypes.c_void_p, length: ctypes.c_size_t) -> None:
    """Ask Linux to place pages on this node. They must not have been touched yet.

    A container may refuse, which costs only speed.
    """
    mbind = _MBIND_SYSCALLS.get(platform.machine())
    if mbind is None:
        return
    mask_bits = (node // _BITS_PER_WORD + 1) * _BITS_PER_WORD
    node_mask = (1 << node).to_bytes(mask_bits // 8, "little")
    max_node = ctypes.c_ulong(mask_bits + 1)  # Linux reads one bit fewer than this says
    flags = 0
    ctypes.CDLL(None).syscall(mbind, address, length, _MPOL_PREFERRED, node_mask, max_node, flags)


def _unpin_when_safe(
    gpu: int, address: ctypes.c_void_p, mapping: mmap.mmap, owner_process_id: int
) -> None:
    """Unpin a buffer that is gone, as soon as no CUDA graph is being captured."""
    if os.getpid() != owner_process_id:
        # A forked child lacks the pages, and may have others in their place. So leak the mapping,
        # which would unmap those.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mapping))
        return
    captures.run_outside_captures(functools.partial(_unpin, gpu, address, mapping))


def _unpin(gpu: int, address: ctypes.c_void_p, _mapping: mmap.mmap) -> None:
    """Unpin memory, which waits for the whole device. `_mapping` keeps it mapped until then."""
    with contextlib.suppress(RuntimeError), cuda.make_current(gpu):
        cuda.call("cuMemHostUnregister", address, may_wait=True)
