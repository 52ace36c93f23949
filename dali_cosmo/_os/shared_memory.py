"""Memory that a user's processes on one node find by name, and that ends with the last of them.

It is an anonymous file (memfd), so even SIGKILL leaves nothing behind, and a small /dev/shm is no
limit. A process finds it among the descriptors of the user's other processes, in /proc.
"""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dali_cosmo._os.machine import private_folder
from dali_cosmo._sharing import digest, in_turn

_CLOSE_ON_EXEC = 1


def attach(name: str, size: int) -> int:
    """A descriptor for the memory called `name`, which starts as `size` zero bytes."""
    with in_turn(_lock_for(name)):
        for path in _descriptors():
            with contextlib.suppress(OSError):  # processes come and go
                if _is_called(path, name):
                    descriptor = os.open(path, os.O_RDWR)
                    if _is_ours(descriptor, name, size):
                        return descriptor
                    os.close(descriptor)
        descriptor = _new_memory_file(name)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        return descriptor


def _new_memory_file(name: str) -> int:
    """Calls the C library, since conda's Python is built without `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _is_called(path: str, name: str) -> bool:
    return os.readlink(path) == f"/memfd:{name} (deleted)"


def _is_ours(descriptor: int, name: str, size: int) -> bool:
    found = os.fstat(descriptor)
    is_same = (found.st_uid, found.st_size) == (os.geteuid(), size)
    return is_same and _is_called(f"/proc/self/fd/{descriptor}", name)


def _descriptors() -> Iterator[str]:
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{process}").st_uid == os.geteuid():
                folder = f"/proc/{process}/fd"
                yield from (f"{folder}/{number}" for number in os.listdir(folder))


def _lock_for(name: str) -> Path | None:
    """Not in the cache folder, which a container may lack. With no lock, two copies may exist."""
    with contextlib.suppress(OSError):
        folder = private_folder(Path(tempfile.gettempdir(), f"dali_cosmo-{os.geteuid()}"))
        return folder / digest(name, os.uname().nodename)
    return None
