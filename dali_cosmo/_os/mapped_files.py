"""Maps files so that one which shrinks, or whose disk fails, cannot end the process.

Touching such a page raises SIGBUS. Our handler looks the address up in a table of our mappings,
puts zeros in place of the whole mapping and marks it as failed. The copy that was interrupted then
runs to its end, and its caller throws the result away. Any other SIGBUS goes to the handler that
was there before ours.
"""

import collections
import ctypes
import functools
import mmap
import resource
import signal
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from llvmlite import binding

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, address_of_symbol, call, load, memcpy, on_stack
from dali_cosmo._jit.translate import helper

_MAX_MAPPINGS = 49_152  # three quarters of what Linux allows a process by default
_RESERVED_FOR_OPEN_FILES = 1024  # entries that files which stay mapped once closed may not take

# Linux's constants and layouts, which are the same on x86-64 and aarch64.
_SIGBUS = int(signal.SIGBUS)
_SIG_DFL = 0
_SA_SIGINFO = 4
_SI_CODE = 8  # the offsets of two fields in a `siginfo_t`
_SI_ADDR = 16
_MAP_FIXED = 0x10
_MAP_FAILED = -1
_NULL = 0

_libc = ctypes.CDLL(None, use_errno=True)
_libc.calloc.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_int64] * 6
_libc.mmap.restype = ctypes.c_int64
_libc.munmap.argtypes = [ctypes.c_int64] * 2


class _SignalAction(Record):
    """C's `struct sigaction`."""

    handler: int
    mask: Annotated[Numbers, 16]
    flags: int
    restorer: int


class _Entry(Record):
    """One mapping, in the table that the handler searches."""

    address: int
    size: int  # 0 while the entry is free
    has_failed: int


def _share_with_kernels(symbol: str, dtype: np.dtype[Any], length: int) -> Array:
    """An array of zeros that kernels find as `address_of_symbol(symbol)`.

    It is never freed, since a signal may come even after Python has shut down.
    """
    address = _libc.calloc(length, dtype.itemsize)
    binding.add_symbol(symbol, address)
    memory = (ctypes.c_char * (length * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype)


_TABLE_SYMBOL = "dali_cosmo_mapping_table"
_OUR_ACTION_SYMBOL = "dali_cosmo_our_sigbus_action"  # has no handler until a file may be mapped
_EARLIER_ACTION_SYMBOL = "dali_cosmo_earlier_sigbus_action"

_table = _share_with_kernels(_TABLE_SYMBOL, _Entry.dtype, _MAX_MAPPINGS)
_our_action = _share_with_kernels(_OUR_ACTION_SYMBOL, _SignalAction.dtype, 1)
_share_with_kernels(_EARLIER_ACTION_SYMBOL, _SignalAction.dtype, 1)
_our_action["flags"] = _SA_SIGINFO

# Columns as memoryviews, which are indexed faster than NumPy's arrays.
_our_handler = _our_action["handler"].data
_addresses = _table["address"].data
_sizes = _table["size"].data
_failures = _table["has_failed"].data
_FIRST_FAILURE_ADDRESS = address_of(_table["has_failed"])

_free_entries = collections.deque(reversed(range(_MAX_MAPPINGS)))  # the lowest is taken first


class FileMapping:
    """A whole file, mapped read-only at `address` until the last reference to this is gone.

    Unlike Python's `mmap`, it holds no file descriptor. Call `catch_bus_errors` before reading it.
    """

    # For `__del__`, which finds them even if `__init__` fails.
    address = _MAP_FAILED
    _entry: int | None = None

    def __init__(self, descriptor: int, size: int) -> None:
        self.size = size
        self.address = _libc.mmap(_NULL, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if self.address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), "cannot be mapped")
        try:
            self._entry = _free_entries.pop()
        except IndexError:
            raise OSError("too many files are mapped") from None
        _failures[self._entry] = False
        _addresses[self._entry] = self.address
        _sizes[self._entry] = size  # last, since this makes the handler heed the entry

    @property
    def has_failed(self) -> bool:
        """Whether a page could not be read, so that zeros may have been read instead."""
        assert self._entry is not None
        return bool(_failures[self._entry])

    @property
    def failure_address(self) -> int:
        """The address of `has_failed` as an int64, for kernels."""
        assert self._entry is not None
        return _FIRST_FAILURE_ADDRESS + self._entry * _Entry.dtype.itemsize

    # The defaults keep what this needs, as the module's names may be gone when Python shuts down.
    def __del__(
        self, sizes: Any = _sizes, free_entries: Any = _free_entries, unmap: Any = _libc.munmap
    ) -> None:
        if self._entry is not None:
            sizes[self._entry] = 0
            free_entries.append(self._entry)
        if self.address > 0:
            unmap(self.address, self.size)


def can_keep_closed_file_mapped() -> bool:
    """Whether one more file may stay mapped after it is closed.

    None may where the address space is limited (`ulimit -v`), since mappings count against that.
    """
    address_space_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space_limit != resource.RLIM_INFINITY:
        return False
    return len(_free_entries) > _RESERVED_FOR_OPEN_FILES + _count_unusable_entries()


@functools.cache
def _count_unusable_entries() -> int:
    """How many of the table's entries lie beyond three quarters of this system's limit."""
    try:
        system_limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return _MAX_MAPPINGS
    return max(0, _MAX_MAPPINGS - system_limit * 3 // 4)


def catch_bus_errors() -> None:
    """Install our handler for SIGBUS, in front of whichever is there."""
    _our_handler[0] = _on_bus_error.address()
    _install_handler.call_keeping_gil()


@helper
def keep_catching_bus_errors() -> None:
    """Install our handler again if another library has replaced it. Each read begins with this."""
    ours = _SignalAction(address_of_symbol(_OUR_ACTION_SYMBOL))
    if not ours.handler:
        return
    current = _SignalAction(on_stack(_SignalAction.dtype.itemsize))
    call("sigaction", _SIGBUS, _NULL, current)
    if current.handler == ours.handler:
        return
    call("sigaction", _SIGBUS, ours, current)
    if current.handler != ours.handler:  # or else another thread was quicker
        memcpy(address_of_symbol(_EARLIER_ACTION_SYMBOL), current.at, _SignalAction.dtype.itemsize)


@Kernel
def _install_handler() -> None:
    keep_catching_bus_errors()


@Kernel
def _on_bus_error(_signal: int, info: int, _context: int) -> None:
    """The signal handler. When it returns, the instruction that faulted runs again."""
    was_sent_by_a_process = load(info + _SI_CODE, np.int32) <= 0  # as by `kill`, not by a fault
    if not was_sent_by_a_process and _replace_with_zeros(load(info + _SI_ADDR, np.int64)):
        return

    earlier = _SignalAction(address_of_symbol(_EARLIER_ACTION_SYMBOL))
    call("sigaction", _SIGBUS, earlier, _NULL)
    earlier.handler = _SIG_DFL  # in case the earlier handler hands the signal back to us
    if was_sent_by_a_process:  # a fault comes again by itself
        call("raise", _SIGBUS)


@helper
def _replace_with_zeros(faulty_address: int) -> bool:
    """Mark the mapping around this address as failed, and map zeros over it. False if none is."""
    table = _Entry(address_of_symbol(_TABLE_SYMBOL))
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    no_descriptor = -1
    for index in range(_MAX_MAPPINGS):
        entry = table[index]
        start = entry.address
        size = entry.size
        if start <= faulty_address < start + size:
            entry.has_failed = True
            if call("mmap", start, size, mmap.PROT_READ, flags, no_descriptor, 0) == start:
                return True
    return False
