"""The store of files that the operating system serves, from a disk or a network file system."""

import contextlib
import errno
import glob
import os
import stat
from collections.abc import Callable

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._os.machine import absolute_path, is_network_file_system
from dali_cosmo._os.mapped_files import FileMapping
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.stores.store import Status, Store

_NO_DESCRIPTOR = -1


class LocalFile:
    """An open and perhaps memory-mapped file, which closes with its last reference. Thread-safe.

    Attributes:
        descriptor: The file descriptor, or -1 once only the mapping is kept.
        address: Where the file is mapped, or 0 if it is not.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._mapping: FileMapping | None = None
        self.address = 0
        self.descriptor = _NO_DESCRIPTOR  # for `__del__`, in case the next line fails
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would block

    def map(self, size: int) -> None:
        """Map the first `size` bytes. Where mapping is refused, readers fall back on `pread`."""
        with contextlib.suppress(OSError):
            self._mapping = FileMapping(self.descriptor, size)
            self.address = self._mapping.address

    def status(self) -> Status:
        """Return the file's current status. Raise EIO if a read from its mapping has failed."""
        is_open = self.descriptor != _NO_DESCRIPTOR
        status = _stat(self.descriptor if is_open else self._path)
        # If the file was cut short, its new size explains the failed read better than EIO does.
        if self._mapping and self._mapping.has_failed and status.size >= self._mapping.size:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return status

    def fetch(self, start: int, stop: int) -> tuple[Array, Status]:
        """As `Store.fetch`."""
        content = np.empty(stop - start, np.uint8)
        bytes_read = 0
        while bytes_read < len(content):
            count = os.preadv(self.descriptor, [content[bytes_read:].data], start + bytes_read)
            if count == 0:  # the end of the file
                break
            bytes_read += count
        return content[:bytes_read], self.status()

    def keep_only_mapping(self) -> tuple[bytes, int]:
        """Close the descriptor and keep only the mapping.

        From then on, `status` is that of whatever file lies at the path.

        Returns:
            What a kernel needs to check the file: its path, and the address of a word that is set
            once a read from the mapping fails.
        """
        assert self._mapping
        descriptor = self.descriptor
        self.descriptor = _NO_DESCRIPTOR
        os.close(descriptor)
        return os.fsencode(self._path), self._mapping.failure_address

    # `close` is bound here because the module's globals may be gone when Python exits.
    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class LocalStore(Store):
    """The local file system, whose keys are ordinary paths. `LOCAL` is its only instance."""

    is_on_server = False

    def __init__(self) -> None:
        # The folders known to be on a network file system, which saves a `stat` for each file.
        self._network_folders: set[str] = set()

    def __reduce__(self) -> str:
        return "LOCAL"  # it is unpickled as that instance, and so can be compared by identity

    @property
    def prefix(self) -> str:
        return ""

    def os_path(self, key: str) -> str:
        return key

    def canonical_key(self, key: str) -> str:
        has_odd_parts = "/." in key or "//" in key or key.endswith("/")
        if key.startswith("/") and not has_odd_parts:
            return key  # which is much quicker, for each of 100,000 files
        return absolute_path(key)

    def exists(self, key: str) -> bool:
        return os.path.lexists(key)

    def is_folder(self, key: str) -> bool:
        return os.path.isdir(key)

    def can_list(self, key: str) -> bool:
        return True

    def glob(self, folder: str, pattern: str) -> list[str]:
        return glob.glob(pattern, root_dir=folder or None, recursive=True)

    def list_recursively(self, folder: str) -> dict[str, Status]:
        statuses = {}
        for subfolder, _, file_names in os.walk(folder, followlinks=True):
            for file_name in file_names:
                path = os.path.join(subfolder, file_name)
                statuses[path] = _stat(path)
        return statuses

    def status(self, key: str) -> Status:
        return _stat(key)

    def is_slow(self, key: str) -> bool:
        return is_network_file_system(os.stat(key).st_dev)

    def fetch(self, key: str, start: int, stop: int) -> tuple[Array, Status]:
        return LocalFile(key).fetch(start, stop)

    def open(self, path: str, size: int, use_mmap: bool | None) -> LocalFile:
        """Open a file. With `use_mmap=None`, map it unless it is on a network file system."""
        file = LocalFile(path)
        if use_mmap is None:
            use_mmap = not self._is_on_network(os.path.dirname(path), file.descriptor)
        if use_mmap:
            file.map(size)
        return file

    def _is_on_network(self, folder: str, descriptor: int) -> bool:
        if folder in self._network_folders:
            return True
        is_on_network = is_network_file_system(os.stat(descriptor).st_dev)
        if is_on_network:
            self._network_folders.add(folder)
        return is_on_network


LOCAL = LocalStore()


def require_regular_file(path: str) -> None:
    """Refuse pipes and the like, since opening one could wait for ever."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise Unreadable("is not a regular file, so it cannot be read in place.")


def _stat(path_or_descriptor: str | int) -> Status:
    result = os.stat(path_or_descriptor)
    return Status(result.st_size, result.st_mtime_ns, result.st_ctime_ns)
