"""`cache=directory`: copies of whole files on node-local disk, made in the background.

A copy is named by a hash of its original's path, size and times, and gets that name only when it is
complete. So a stale or half-written copy is never found.
"""

import contextlib
import os
import queue
import shutil
import tempfile
import threading
import time
from pathlib import Path

from dali_cosmo._errors import SpecError, log
from dali_cosmo._machine import is_in_memory, memory_for_caches, private_folder
from dali_cosmo._sharing import claim, digest
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.stamps import Stamp
from dali_cosmo._storage.stores import store_of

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

    def copy_of(self, original: Stamp) -> Stamp | None:
        """The finished copy, or None. The first request for a missing copy has it made."""
        if original not in self._copies:
            self._copies[original] = self._find(original)
            if self._copies[original] is None:
                self._wanted.put(original)
        return self._copies[original]

    def forget(self, original: Stamp) -> None:
        self._copies[original] = None

    def close(self) -> None:
        self._closing.set()
        self._wanted.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=2)

    def _path(self, original: Stamp) -> Path:
        return self._folder / f"{digest(original.path)}.{digest(_VERSION, original)}.h5"

    def _find(self, original: Stamp) -> Stamp | None:
        try:
            copy = Stamp.of(str(self._path(original)))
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
                if not self._has_warned:
                    self._has_warned = True
                    log.warning(
                        "The cache in %s cannot take %s: %s. The rest is read from the originals.",
                        *(self._folder, original.path, error),
                    )

    def _clear_leftovers(self) -> None:
        for partial in self._folder.glob("*.part"):
            with contextlib.suppress(OSError), claim(partial.with_suffix("")) as is_ours:
                if is_ours:
                    partial.unlink()

    def _copy(self, original: Stamp) -> None:
        target, name = self._path(original), digest(original.path)
        for outdated in [*self._folder.glob(f"{name}.*.h5"), *self._folder.glob(f"{name}.*.part")]:
            outdated.unlink(missing_ok=True)
        if shutil.disk_usage(self._folder).free < original.size + _RESERVE:
            raise OSError("too little room")
        is_memory = is_in_memory(self._folder.stat().st_dev)
        # A name of its own, since a claim that seemed abandoned may still have its holder.
        descriptor, partial = tempfile.mkstemp(".part", f"{target.stem}.", self._folder)
        try:
            with (
                open(descriptor, "wb") as copy,
                store_of(original.path).as_file(original.path) as file,
            ):
                original.check()
                while piece := file.read(_PIECE):
                    if self._closing.is_set():
                        return
                    # Checked for each piece, since other ranks are copying too.
                    if is_memory and memory_for_caches() < original.size - copy.tell():
                        raise OSError("it is held in memory, of which the job has too little")
                    copy.write(piece)
                copy.flush()
                os.fsync(copy.fileno())
                original.check()
            os.utime(partial, ns=(time.time_ns(), original.modified))
            os.replace(partial, target)
        finally:
            Path(partial).unlink(missing_ok=True)
