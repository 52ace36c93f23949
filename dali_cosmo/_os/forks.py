"""Keeps a forked child from holding on to its parent's locks and shared memory.

The child's loaders are copies that build their own. It may live long, as a pool's worker does, and
would keep a cache alive that nobody gives back. Its objects still know the descriptors and the
addresses, and may yet close them, so each is replaced by an empty one.
"""

import ctypes
import mmap
import os

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_PROT_NONE = 0

_descriptors: set[int] = set()
_mappings: dict[int, int] = {}  # the size at each address

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t)


def keep_from_children(file_descriptor: int) -> None:
    """It must then be closed with `close`, below."""
    _descriptors.add(file_descriptor)


def close(file_descriptor: int) -> None:
    _descriptors.discard(file_descriptor)
    os.close(file_descriptor)


def map_shared(file_descriptor: int, size: int) -> int:
    """Map a file for reading and writing, in this process alone. Returns the address."""
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    address: int = _libc.mmap(0, size, protection, mmap.MAP_SHARED, file_descriptor, 0)
    if address == -1:
        error = ctypes.get_errno()
        raise OSError(error, os.strerror(error))
    _mappings[address] = size
    return address


def unmap(address: int) -> None:
    _libc.munmap(address, _mappings.pop(address))


def _let_go_in_child() -> None:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE
    for address, size in list(_mappings.items()):
        _libc.mmap(address, size, _PROT_NONE, flags, -1, 0)
    if _descriptors:
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in list(_descriptors):
            os.dup2(nothing, descriptor, inheritable=False)
        os.close(nothing)


os.register_at_fork(after_in_child=_let_go_in_child)
