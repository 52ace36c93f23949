"""Maps files so that one which shrinks, or whose disk fails, cannot end the process.

Touching such a page raises SIGBUS. Our handler then puts zeros in place of the whole mapping and
marks it as failed, so that the copy runs to its end and its result can be thrown away. Any other
SIGBUS goes to the handler that was there before.
"""

import collections
import contextlib
import ctypes
import functools
import mmap
import resource
import signal
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding

from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, address_called, call, on_stack
from dali_cosmo._jit.translate import helper

_SYMBOL = "dali_cosmo_mappings"
_ACTION_WORDS, _FLAGS = 19, 17  # of a `struct sigaction`, which begins with its handler
_CODE, _ADDRESS = 2, 2  # in a `siginfo_t`, counted in ints and in words
_WITH_INFO, _MAP_FIXED, _FAILED, _SIGBUS = 4, 0x10, -1, int(signal.SIGBUS)
_ZEROS, _READ = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, mmap.PROT_READ
# The handler's table holds the earlier action, and then these three words for each mapping.
_START, _SIZE, _HAS_FAILED = range(3)
_FOR_OPEN_FILES = 1024  # entries that are never given to a file that rests
_MOST_MAPPINGS = 49_152  # three quarters of what Linux allows a process by default
_WORDS = _ACTION_WORDS + 3 * _MOST_MAPPINGS
_OURS = _WORDS  # a last word has our handler's address, once any file may be mapped

_libc = ctypes.CDLL(None, use_errno=True)
_libc.calloc.restype = ctypes.c_void_p
_libc.mmap.argtypes, _libc.mmap.restype = [ctypes.c_int64] * 6, ctypes.c_int64
_libc.munmap.argtypes = [ctypes.c_int64] * 2
_table = (ctypes.c_int64 * (_OURS + 1)).from_address(
    _libc.calloc(_OURS + 1, 8)
)  # it outlives Python
binding.add_symbol(_SYMBOL, ctypes.addressof(_table))
_free = collections.deque(reversed(range(_ACTION_WORDS, _WORDS, 3)))


class Mapping:
    """A whole file in memory, until the last reference to this is gone.

    Unlike Python's `mmap`, it holds no descriptor.
    """

    def __init__(self, descriptor: int, size: int) -> None:
        self._entry, self.size, self.address = 0, size, _FAILED
        self.address = _libc.mmap(0, size, _READ, mmap.MAP_SHARED, descriptor, 0)
        if self.address == _FAILED:
            raise OSError(ctypes.get_errno(), "cannot be mapped")
        try:
            self._entry = entry = _free.pop()
        except IndexError:
            raise OSError("too many files are mapped") from None
        _table[entry + _HAS_FAILED], _table[entry + _START] = 0, self.address
        _table[entry + _SIZE] = size

    @property
    def has_failed(self) -> bool:
        return bool(_table[self._entry + _HAS_FAILED])

    @property
    def failure_address(self) -> int:
        return ctypes.addressof(_table) + 8 * (self._entry + _HAS_FAILED)

    def __del__(
        self, table: Any = _table, free: Any = _free, size: int = _SIZE, unmap: Any = _libc.munmap
    ) -> None:
        if self._entry:
            table[self._entry + size] = 0
            free.append(self._entry)
        if self.address > 0:
            unmap(self.address, self.size)


def has_room_to_keep_one() -> bool:
    is_free = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    return is_free and len(_free) > _FOR_OPEN_FILES + _unusable()


@functools.cache
def _unusable() -> int:
    """How many entries the system's limit leaves no room for."""
    with contextlib.suppress(OSError):
        allowed = int(Path("/proc/sys/vm/max_map_count").read_text())
        return max(0, _MOST_MAPPINGS - allowed * 3 // 4)
    return _MOST_MAPPINGS


def catch_bus_errors() -> None:
    """Put our handler first. Each read does so again, since other libraries reset it."""
    _table[_OURS] = _on_bus_error.address()
    _install.briefly()


@helper
def keep_catching_bus_errors() -> None:
    table = Numbers(address_called(_SYMBOL))
    action = Numbers(on_stack(8 * _ACTION_WORDS))
    earlier = Numbers(on_stack(8 * _ACTION_WORDS))
    if table[_OURS]:
        call("sigaction", _SIGBUS, 0, earlier)
        if earlier[0] != table[_OURS]:
            for word in range(_ACTION_WORDS):
                action[word] = 0
            action[0] = table[_OURS]
            action[_FLAGS] = _WITH_INFO
            call("sigaction", _SIGBUS, action, earlier)
            if earlier[0] != table[_OURS]:  # or else another thread was quicker
                for word in range(_ACTION_WORDS):
                    table[word] = earlier[word]


@Kernel
def _install() -> None:
    keep_catching_bus_errors()


@Kernel
def _on_bus_error(_signal: int, info: Numbers, _context: int) -> None:
    table, address = Numbers(address_called(_SYMBOL)), info[_ADDRESS]
    was_sent = Numbers(info.at, np.int32)[_CODE] <= 0
    for entry in range(_ACTION_WORDS, 0 if was_sent else _WORDS, 3):
        start, size = table[entry + _START], table[entry + _SIZE]
        if start <= address < start + size:
            table[entry + _HAS_FAILED] = 1
            if call("mmap", start, size, _READ, _ZEROS, -1, 0) == start:
                return
    call("sigaction", _SIGBUS, table, 0)
    table[0] = 0  # the default action, in case the earlier handler hands the signal back
    if was_sent:  # a fault comes again by itself
        call("raise", _SIGBUS)
