"""Memory that a user's processes on one node find by name, and that ends with the last of them.

It is an anonymous file (memfd), so even SIGKILL leaves nothing behind, and a small /dev/shm is no
limit. A process finds it among the file descriptors of the user's other processes, in /proc.
"""

import contextlib
import ctypes
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from dali_cosmo._os import forks
from dali_cosmo._os.machine import make_private_folder
from dali_cosmo._sharing import digest, wait_and_claim

_MFD_CLOEXEC = 1


class SharedMemory:
    """The memory called `name`, mapped. `numpy.asarray` gives its bytes, and keeps it alive."""

    def __init__(self, name: str, size: int) -> None:
        """It is created as `size` zero bytes, unless some process has it already."""
        self.file_descriptor = _attach(name, size)
        forks.keep_from_children(self.file_descriptor)
        weakref.finalize(self, forks.close, self.file_descriptor).atexit = False
        address = forks.map_shared(self.file_descriptor, size)
        weakref.finalize(self, forks.unmap, address).atexit = False  # threads may still be reading
        is_read_only = False
        self.__array_interface__ = {
            "version": 3,
            "typestr": "u1",
            "shape": (size,),
            "data": (address, is_read_only),
        }


def _attach(name: str, size: int) -> int:
    with wait_and_claim(_lock_path(name)):
        descriptor = _open_existing(name, size)
        if descriptor is None:
            descriptor = create(name, size)
        return descriptor


def _lock_path(name: str) -> Path | None:
    """The lock that lets only one process create the memory. Without it, two copies may exist.

    It is not in the cache folder, which a container may lack.
    """
    try:
        folder = make_private_folder(Path(tempfile.gettempdir(), f"dali_cosmo-{os.geteuid()}"))
    except OSError:
        return None
    return folder / digest(name, os.uname().nodename)


def _open_existing(name: str, size: int) -> int | None:
    for link in _descriptor_links():
        with contextlib.suppress(OSError):  # processes come and go
            if not _links_to_memory(link, name):
                continue
            descriptor = os.open(link, os.O_RDWR)
            # The other process may have reused its descriptor's number meanwhile.
            if _is_expected_memory(descriptor, name, size):
                return descriptor
            os.close(descriptor)
    return None


def _descriptor_links() -> Iterator[str]:
    """The path in /proc of every file descriptor of this user's processes."""
    for process_id in os.listdir("/proc"):
        if not process_id.isdigit():
            continue
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{process_id}").st_uid != os.geteuid():
                continue
            for descriptor in os.listdir(f"/proc/{process_id}/fd"):
                yield f"/proc/{process_id}/fd/{descriptor}"


def _links_to_memory(link: str, name: str) -> bool:
    return os.readlink(link) == f"/memfd:{name} (deleted)"


def _is_expected_memory(descriptor: int, name: str, size: int) -> bool:
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or status.st_size != size:
        return False
    return _links_to_memory(f"/proc/self/fd/{descriptor}", name)


def create(name: str, size: int) -> int:
    """Create memory of `size` zero bytes, whether or not the name is in use."""
    # Through the C library, since conda's Python is built without `os.memfd_create`.
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        error = ctypes.get_errno()
        raise OSError(error, os.strerror(error))
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, size)
    return descriptor
