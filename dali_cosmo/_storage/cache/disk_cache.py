"""`cache=directory`: copies of whole files on node-local disk, made in the background.

A copy is named by a hash of its original's path, size and times, and gets that name only when it is
complete. So a stale or half-written copy is never found.
"""

import contextlib
import os
import queue
import threading
import time
from pathlib import Path

from dali_cosmo._sharing import claim, digest
from dali_cosmo._storage.as_file import as_file
from dali_cosmo._storage.cache.quota import CacheQuota, note_use
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.versions import FileVersion

_VERSION = 1
_PIECE = 8 * 2**20
_SECONDS_BETWEEN_TRIES = 0.2


class DiskCache:
    def __init__(self, allowance: CacheQuota) -> None:
        self._allowance, self._folder = allowance, allowance.folder
        self._copies: dict[FileVersion, FileVersion | None] = {}
        self._wanted: queue.SimpleQueue[FileVersion | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="dali_cosmo-copier", daemon=True)
        self._thread.start()

    def copy_of(self, original: FileVersion) -> FileVersion | None:
        """The finished copy, or None. The first request for a missing copy has it made."""
        if original not in self._copies:
            note_use(self._path(original))
            self._copies[original] = self._find(original)
            if self._copies[original] is None:
                self._wanted.put(original)
        return self._copies[original]

    def forget(self, original: FileVersion) -> None:
        self._copies[original] = None

    def close(self) -> None:
        self._closing.set()
        self._wanted.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=2)

    def _path(self, original: FileVersion) -> Path:
        return self._folder / f"{digest(original.path)}.{digest(_VERSION, original)}.h5"

    def _find(self, original: FileVersion) -> FileVersion | None:
        try:
            copy = FileVersion.of(str(self._path(original)))
        except OSError:
            return None
        # To the second, since the two file systems may keep different precisions.
        is_untouched = copy.modified // 10**9 == original.modified // 10**9
        return copy if copy.size == original.size and is_untouched else None

    def _work(self) -> None:
        self._clear_leftovers()
        while (original := self._wanted.get()) and not self._closing.is_set():
            try:
                with claim(self._path(original)) as is_ours:
                    if is_ours and self._find(original) is None:
                        self._copy(original)
                self._copies[original] = self._find(original)
                if not is_ours:  # another rank is copying this file: look again later
                    self._wanted.put(original)
                    time.sleep(_SECONDS_BETWEEN_TRIES / self._wanted.qsize())
            except Unreadable:  # it has changed, which its readers will report
                pass
            except OSError as error:
                self._allowance.warn_once(original.path, error)

    def _clear_leftovers(self) -> None:
        for partial in self._folder.glob("*.part"):
            with contextlib.suppress(OSError), claim(partial.with_suffix("")) as is_ours:
                if is_ours:
                    partial.unlink()

    def _copy(self, original: FileVersion) -> None:
        target, name = self._path(original), digest(original.path)
        for outdated in [*self._folder.glob(f"{name}.*.h5"), *self._folder.glob(f"{name}.*.part")]:
            outdated.unlink(missing_ok=True)
        with self._allowance.new_file(target, original.size) as (descriptor, partial):
            with open(descriptor, "wb") as copy, as_file(original.path) as file:
                original.check()
                while piece := file.read(_PIECE):
                    if self._closing.is_set():
                        return
                    # Checked for each piece, since other ranks are copying too.
                    self._allowance.require_memory(original.size - copy.tell())
                    copy.write(piece)
                copy.flush()
                os.fsync(copy.fileno())
                original.check()
            os.utime(partial, ns=(time.time_ns(), original.modified))
            os.replace(partial, target)
