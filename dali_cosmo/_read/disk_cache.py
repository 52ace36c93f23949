"""`cache=directory`: copies of whole files on node-local disk, made in the background.

A copy is named by a hash of its source's path, size and times, and gets that name only when it is
complete. So a stale or half-written copy is never found.
"""

import contextlib
import os
import queue
import shutil
import threading
import time
from pathlib import Path

import filelock

from dali_cosmo._errors import SpecError, log
from dali_cosmo._formats.files import Stamp, Unreadable
from dali_cosmo._machine import is_in_memory, memory_for_caches, private_folder
from dali_cosmo._sharing import digest

_VERSION = 1
_PIECE = 8 * 2**20
_RESERVE = 256 * 2**20  # left free for the job itself
_SECONDS_BETWEEN_TRIES = 0.2


class DiskCache:
    def __init__(self, directory: str) -> None:
        try:
            self._folder = private_folder(Path(directory, f"dali_cosmo-{os.geteuid()}"))
        except OSError as error:
            raise SpecError(
                f"cache: cannot use {directory}: {error}. Name a folder you can write to, or 'ram'."
            ) from None
        self._copies: dict[Stamp, Stamp | None] = {}
        self._wanted: queue.SimpleQueue[Stamp | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._has_warned = False
        self._thread = threading.Thread(target=self._work, name="dali_cosmo-copier", daemon=True)
        self._thread.start()

    def copy_of(self, source: Stamp) -> Stamp | None:
        """The finished copy, or None. The first request for a missing copy has it made."""
        if source not in self._copies:
            self._copies[source] = self._find(source)
            if self._copies[source] is None:
                self._wanted.put(source)
        return self._copies[source]

    def forget(self, source: Stamp) -> None:
        self._copies[source] = None

    def close(self) -> None:
        self._closing.set()
        self._wanted.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=2)

    def _path(self, source: Stamp) -> Path:
        return self._folder / f"{digest(source.path)}.{digest(_VERSION, source)}.h5"

    def _find(self, source: Stamp) -> Stamp | None:
        try:
            copy = Stamp.of(str(self._path(source)))
        except OSError:
            return None
        # To the second, since the two file systems may keep different precisions.
        is_untouched = copy.modified_ns // 10**9 == source.modified_ns // 10**9
        return copy if copy.size == source.size and is_untouched else None

    def _work(self) -> None:
        self._clear_leftovers()
        while (source := self._wanted.get()) and not self._closing.is_set():
            try:
                with _lock_for(self._path(source)):
                    if self._find(source) is None:
                        self._copy(source)
                self._copies[source] = self._find(source)
            except filelock.Timeout:  # another rank is copying this file: look again later
                self._wanted.put(source)
                time.sleep(_SECONDS_BETWEEN_TRIES / self._wanted.qsize())
            except Unreadable:  # the source has changed, which its readers will report
                pass
            except OSError as error:
                if not self._has_warned:
                    self._has_warned = True
                    log.warning(
                        "The cache in %s cannot take %s: %s. The rest is read from the source.",
                        *(self._folder, source.path, error),
                    )

    def _clear_leftovers(self) -> None:
        for partial in self._folder.glob("*.part"):
            with contextlib.suppress(OSError), _lock_for(partial):
                partial.unlink()

    def _copy(self, source: Stamp) -> None:
        target = self._path(source)
        partial = target.with_suffix(".part")
        for outdated in self._folder.glob(f"{digest(source.path)}.*.h5"):
            outdated.unlink(missing_ok=True)
        if shutil.disk_usage(self._folder).free < source.size + _RESERVE:
            raise OSError("too little room")
        is_memory = is_in_memory(self._folder.stat().st_dev)
        try:
            partial.touch(mode=0o600)
            with open(source.path, "rb") as original, open(partial, "wb") as copy:
                source.check(original.fileno())
                while piece := original.read(_PIECE):
                    if self._closing.is_set():
                        return
                    # Checked for each piece, since other ranks are copying too.
                    if is_memory and memory_for_caches() < source.size - copy.tell():
                        raise OSError("it is held in memory, of which the job has too little")
                    copy.write(piece)
                copy.flush()
                os.fsync(copy.fileno())
                source.check(original.fileno())
            os.utime(partial, ns=(time.time_ns(), source.modified_ns))
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _lock_for(copy: Path) -> filelock.BaseFileLock:
    """A lock on one copy. The operating system releases it if its holder dies."""
    return filelock.FileLock(copy.with_suffix(".lock"), timeout=0, mode=0o600)
