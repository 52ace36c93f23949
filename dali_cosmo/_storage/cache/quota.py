"""Keeps a cache folder within its size, whichever of a node's ranks fill it.

When it is full, files that no loader has used in this run make way. After that nothing more is
added: with shuffled epochs, one part of the data is as good to keep as another. A *run* lasts for
as long as any loader has the folder open, so one for validation never displaces training's files.
"""

import contextlib
import fcntl
import os
import shutil
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dali_cosmo._errors import SpecError, log
from dali_cosmo._os.machine import is_memory_file_system, make_private_folder, memory_for_caches
from dali_cosmo._os.range_locks import RangeLocks
from dali_cosmo._sharing import digest
from dali_cosmo._storage.stores.path import StorePath

_FREE_BYTES_LEFT = 256 * 2**20  # for the job itself
_TOTAL_FILE = "total"
_RUN_FILE = "run"
_TOTAL_BYTES = 8
_STAT_BLOCK_BYTES = 512


class _Total:
    """The bytes that the folder takes on its disk."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class CacheQuota:
    """Grants room in the cache folder. Thread-safe."""

    def __init__(self, directory: str, max_bytes: int | None) -> None:
        self._max_bytes = max_bytes
        self.is_full = False
        self._protected: Iterable[Path] = ()
        self._candidates: list[str] | None = None  # for removal, the longest unused last
        try:
            self.folder = make_private_folder(Path(directory, f"dali_cosmo-{os.geteuid()}"))
            self._disk_bytes = shutil.disk_usage(self.folder).total
            self._is_in_memory = is_memory_file_system(self.folder.stat().st_dev)
            with self._locked_total() as total:
                self._began = self._join_run()
                if max_bytes is not None:
                    total.nbytes = sum(_bytes_on_disk(status) for _, status in self._files())
                    self._make_room(total, max_bytes)
        except OSError as error:
            raise SpecError(
                f"cache: cannot use {directory}: {error}. Name a folder you can write to, or 'ram'."
            ) from None

    def reserve(self, file_descriptor: int, extents: Sequence[range]) -> None:
        """Take the room for these bytes of a sparse file, or raise an OSError that says why not."""
        status = os.fstat(file_descriptor)
        # Each extent may take a little more, to begin and end with the file system's blocks.
        wanted = sum(len(extent) + 2 * status.st_blksize for extent in extents)
        whole_file = max(status.st_size, extents[-1].stop) + status.st_blksize
        needed = max(0, min(wanted, whole_file - _bytes_on_disk(status)))
        self.require_memory(needed)
        if shutil.disk_usage(self.folder).free < needed + _FREE_BYTES_LEFT:
            raise OSError("too little room")
        if self._max_bytes is None:
            return

        with self._locked_total() as total:
            if needed > self._max_bytes or not self._make_room(total, self._max_bytes - needed):
                raise OSError("it has reached its `cache_size`")
            # Allocated at once, so that the other ranks count it.
            bytes_before = _bytes_on_disk(os.fstat(file_descriptor))
            for extent in extents:
                os.posix_fallocate(file_descriptor, extent.start, len(extent))
            total.nbytes += _bytes_on_disk(os.fstat(file_descriptor)) - bytes_before

    def could_hold(self, nbytes: int) -> bool:
        """Whether a file of this size would fit, if it were the only one."""
        return nbytes <= (self._max_bytes or self._disk_bytes)

    def protect(self, paths: Iterable[Path]) -> None:
        """Never remove these. They are listed only if the folder gets full."""
        self._protected = paths
        self._candidates = None

    def remove_other_version(self, original: StorePath, copy: Path) -> None:
        """Remove the copy of what was at the original's path when this was last called for it.

        A link, named by the path alone, leads there. To list the folder instead would make the
        time to fill it grow with the square of its files.
        """
        link = self.folder / f"{digest(original)}.latest"
        with contextlib.suppress(FileNotFoundError):
            earlier_name = os.readlink(link)
            if earlier_name == copy.name:
                return
            link.unlink()
            self.remove(self.folder / earlier_name)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(copy.name)

    def remove(self, path: Path) -> None:
        """Delete a file of the cache, and count its room as free."""
        nbytes = _bytes_on_disk(path.stat())
        path.unlink()
        if self._max_bytes is not None:
            with self._locked_total() as total:
                total.nbytes -= nbytes

    def require_memory(self, nbytes: int) -> None:
        """A folder such as /dev/shm counts against the job's memory."""
        if self._is_in_memory and memory_for_caches() < nbytes:
            raise OSError("it is held in memory, of which the job has too little")

    def note_full(self, path: StorePath, error: OSError) -> None:
        """Add nothing more, and say so once."""
        if not self.is_full:
            self.is_full = True
            log.warning(
                "The cache in %s cannot take %s: %s. The rest is read from the originals.",
                self.folder,
                path,
                error,
            )

    def _join_run(self) -> float:
        """Give the time at which the run began, which is now if no other loader is in it."""
        locks = RangeLocks(self.folder / _RUN_FILE, create=True)
        self.leave_run = weakref.finalize(self, locks.close)
        if locks.try_lock(0):
            os.utime(locks.file_descriptor)
        locks.try_lock(0, is_shared=True)
        return os.fstat(locks.file_descriptor).st_mtime

    @contextlib.contextmanager
    def _locked_total(self) -> Iterator[_Total]:
        """The total, to read and change. The folder lies on a local disk, so `flock` works."""
        file_descriptor = os.open(self.folder / _TOTAL_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        with open(file_descriptor, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            total = _Total(int.from_bytes(file.read(_TOTAL_BYTES), "little", signed=True))
            try:
                yield total
            finally:
                encoded = total.nbytes.to_bytes(_TOTAL_BYTES, "little", signed=True)
                os.pwrite(file_descriptor, encoded, 0)
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may have a copy of the descriptor

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):  # another rank has removed it
                if entry.name not in (_TOTAL_FILE, _RUN_FILE):
                    yield entry.path, entry.stat(follow_symlinks=False)

    def _make_room(self, total: _Total, allowed_bytes: int) -> bool:
        """Remove unused files until the folder has no more than that. False if too few are."""
        if total.nbytes > allowed_bytes and self._candidates is None:  # listed only once
            files = sorted(self._files(), key=lambda file: file[1].st_ctime, reverse=True)
            protected = {str(path) for path in self._protected}
            self._candidates = [path for path, _ in files if path not in protected]
        while total.nbytes > allowed_bytes and self._candidates:
            path = self._candidates.pop()
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(path)
                if status.st_ctime < self._began:
                    os.unlink(path)
                    total.nbytes -= _bytes_on_disk(status)
        return total.nbytes <= allowed_bytes


def note_use(file: int) -> None:
    """Protect a file of the cache from removal. This changes only its ctime."""
    with contextlib.suppress(OSError):
        os.chmod(file, 0o600)


def _bytes_on_disk(status: os.stat_result) -> int:
    return status.st_blocks * _STAT_BLOCK_BYTES
