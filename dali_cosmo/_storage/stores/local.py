"""The store of files that the operating system serves, from a disk or a network file system."""

import contextlib
import errno
import glob
import os
import stat
from collections.abc import Callable

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._os.machine import absolute, is_remote
from dali_cosmo._os.mapped_files import Mapping
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.stores.store import Status


class LocalFile:
    """An open file, which closes with its last reference. Any thread may use it."""

    def __init__(self, path: str) -> None:
        self._path, self.descriptor, self.address = path, -1, 0
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._mapping: Mapping | None = None

    def map(self, size: int) -> None:
        with contextlib.suppress(OSError):  # pread serves where mapping is refused
            self._mapping = Mapping(self.descriptor, size)
            self.address = self._mapping.address

    def status(self) -> Status:
        found = _status(self._path if self.descriptor < 0 else self.descriptor)
        # A file that was cut short explains itself by its size.
        if self._mapping and self._mapping.has_failed and found.size >= self._mapping.size:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return found

    def rest(self) -> tuple[bytes, int]:
        """Keep only the mapping, so that `status` is that of whatever lies at the path.

        Gives the path, and the address of a word that is set once a read from the mapping fails.
        """
        assert self._mapping
        descriptor, self.descriptor = self.descriptor, -1
        os.close(descriptor)
        return os.fsencode(self._path), self._mapping.failure_address

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class LocalStore:
    def __init__(self) -> None:
        self._remote_folders: set[str] = set()  # whose files need no `stat` to tell that

    def absolute(self, path: str) -> str:
        return absolute(path)

    def exists(self, path: str) -> bool:
        return os.path.lexists(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def can_list(self, path: str) -> bool:
        return True

    def below(self, folder: str) -> dict[str, Status]:
        walk = os.walk(folder, followlinks=True)
        paths = (os.path.join(inner, name) for inner, _, names in walk for name in names)
        return {path: _status(path) for path in paths}

    def glob(self, folder: str, pattern: str) -> list[str]:
        return glob.glob(pattern, root_dir=folder or None, recursive=True)

    def status(self, path: str) -> Status:
        return _status(path)

    def is_slow(self, path: str) -> bool:
        return is_remote(os.stat(path).st_dev)

    def open(self, path: str, size: int, use_mmap: bool | None) -> LocalFile:
        file, folder = LocalFile(path), os.path.dirname(path)
        if use_mmap is None and folder not in self._remote_folders:
            use_mmap = not is_remote(os.stat(file.descriptor).st_dev)
            if not use_mmap:
                self._remote_folders.add(folder)
        if use_mmap:
            file.map(size)
        return file

    def fetch(self, path: str, start: int, stop: int) -> tuple[Array, Status]:
        file, found, done = LocalFile(path), np.empty(stop - start, np.uint8), 0
        while done < len(found) and (
            count := os.preadv(file.descriptor, [found[done:].data], start + done)
        ):
            done += count
        return found[:done], file.status()


def require_regular_file(path: str) -> None:
    """Refuse pipes and the like, since opening one could wait for ever."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise Unreadable("is not a regular file, so it cannot be read in place.")


def _status(file: str | int) -> Status:
    found = os.stat(file)
    return Status(found.st_size, found.st_mtime_ns, found.st_ctime_ns)
