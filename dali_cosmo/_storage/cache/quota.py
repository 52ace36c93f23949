"""Keeps a cache folder within its size, whichever of a node's ranks fill it.

When it is full, files that no loader has used since this one began make way. After that nothing
more is added: with shuffled epochs, one part of the data is as good to keep as another.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from dali_cosmo._errors import SpecError, log
from dali_cosmo._os.machine import is_in_memory, memory_for_caches, private_folder

_RESERVE = 256 * 2**20  # left free for the job itself
_TOTAL = "total"


class CacheQuota:
    def __init__(self, directory: str, most_bytes: int | None) -> None:
        self._most, self._began, self._has_warned = most_bytes, time.time(), False
        self._unused: list[str] | None = None  # the oldest last
        try:
            self.folder = private_folder(Path(directory, f"dali_cosmo-{os.geteuid()}"))
            self.is_in_memory = is_in_memory(self.folder.stat().st_dev)
            if most_bytes is not None:
                with self._total() as total:
                    total[0] = sum(status.st_size for _, status in self._files())
                    self._make_room(total, 0)
        except OSError as error:
            raise SpecError(
                f"cache: cannot use {directory}: {error}. Name a folder you can write to, or 'ram'."
            ) from None

    @contextlib.contextmanager
    def new_file(self, target: Path, size: int) -> Iterator[tuple[int, str]]:
        """A descriptor and a path, of a file that is removed unless it has been renamed."""
        if shutil.disk_usage(self.folder).free < size + _RESERVE:
            raise OSError("too little room")
        with contextlib.nullcontext([0]) if self._most is None else self._total() as total:
            if not self._make_room(total, size):
                raise OSError("it has reached its `cache_size`")
            # A name of its own, since a claim that seemed abandoned may still have its holder.
            descriptor, partial = tempfile.mkstemp(".part", f"{target.stem}.", self.folder)
            os.ftruncate(descriptor, size)
            total[0] += size
        try:
            yield descriptor, partial
        finally:
            Path(partial).unlink(missing_ok=True)

    def require_memory(self, size: int) -> None:
        if self.is_in_memory and memory_for_caches() < size:
            raise OSError("it is held in memory, of which the job has too little")

    def warn_once(self, path: str, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The cache in %s cannot take %s: %s. The rest is read from the originals.",
                *(self.folder, path, error),
            )

    @contextlib.contextmanager
    def _total(self) -> Iterator[list[int]]:
        """The folder's bytes, to read and change. It lies on a local disk, so locks work."""
        with open(os.open(self.folder / _TOTAL, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            total = [int.from_bytes(file.read(8), "little", signed=True)]
            try:
                yield total
            finally:
                os.pwrite(file.fileno(), total[0].to_bytes(8, "little", signed=True), 0)
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may have a copy

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                if entry.name != _TOTAL:
                    yield entry.path, entry.stat()

    def _make_room(self, total: list[int], size: int) -> bool:
        if self._most is None or size > self._most:
            return self._most is None
        if total[0] + size > self._most and self._unused is None:
            files = sorted(self._files(), key=lambda each: -each[1].st_ctime)
            self._unused = [path for path, _ in files]
        while total[0] + size > self._most and self._unused:
            with contextlib.suppress(FileNotFoundError):
                if (status := os.stat(path := self._unused.pop())).st_ctime < self._began:
                    os.unlink(path)
                    total[0] -= status.st_size
        return total[0] + size <= self._most


def note_use(path: str | Path) -> None:
    """This changes only its ctime."""
    with contextlib.suppress(OSError):
        os.chmod(path, 0o600)
