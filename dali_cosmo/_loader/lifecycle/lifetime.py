"""Ends a loader's threads and files: when it is closed or collected, or at exit."""

import atexit
import contextlib
import gc
import io
import os
import sys
import time
import weakref

from dali_cosmo._errors import SpecError
from dali_cosmo._formats.formats import is_any_library_busy
from dali_cosmo._graph import captures
from dali_cosmo._graph.handover import give_memory_back
from dali_cosmo._loader.prefetch.prefetcher import Prefetcher
from dali_cosmo._os.threads import ThreadPool
from dali_cosmo._read.reader import Reader

_unfinished: set["Lifetime"] = set()
os.register_at_fork(after_in_child=_unfinished.clear)  # a child has none of their threads


class Lifetime:
    def __init__(self, owner: object) -> None:
        self._cleanup = contextlib.ExitStack()
        self.on_close = self._cleanup.callback
        self.prefetcher: Prefetcher | None = None
        self.gpu: int | None = None  # once the loader has used one
        self.close = weakref.finalize(owner, self._end)
        self._workers: ThreadPool | None = None
        self._has_stopped = True
        _unfinished.add(self)

    def start_workers(self, reader: Reader) -> ThreadPool:
        self.on_close(self._stop, reader)
        count = reader.concurrency.workers
        self._workers = ThreadPool("worker", count)
        try:
            self._workers.start_all()
        except (RuntimeError, MemoryError):
            raise SpecError(
                f"threads: only {self._workers.num_threads} of {count} could be started. Lower "
                "`threads`, or raise the limits on memory and processes (ulimit -v and -u)."
            ) from None
        return self._workers

    def is_in_a_library(self) -> bool:
        """Stop the workers, and tell whether one is still inside h5py, say, after a short wait."""
        return bool(self._workers and not self._workers.close() and is_any_library_busy())

    def _stop(self, reader: Reader) -> None:
        reader.stop()
        self._has_stopped = not self.is_in_a_library()
        if self._has_stopped:  # otherwise closing its datasets would wait for h5py's lock
            reader.close()

    def _end(self) -> None:
        if self not in _unfinished:
            return
        if self.gpu is None:
            self._clean_up()
            return
        if self.prefetcher:
            self.prefetcher.close()  # at once, even if the rest must wait for the end of a capture
        captures.outside_captures(self._clean_up)

    def _clean_up(self) -> None:
        self._cleanup.close()
        if self.gpu is not None:
            give_memory_back(self.gpu)
        if self._has_stopped:
            _unfinished.discard(self)


@atexit.register
def end_all() -> None:
    """Python's own exit waits for h5py's lock, so a read through h5py must return first."""
    for lifetime in list(_unfinished):
        lifetime.close()
    feeds = [lifetime.prefetcher for lifetime in _unfinished if lifetime.prefetcher]
    # The read may only be slow, so wait, unless the loop has already timed out or been interrupted.
    patience = max(
        (0 if prefetcher.has_given_up else prefetcher.timeout for prefetcher in feeds), default=0
    )
    deadline, has_told = time.monotonic() + patience, False
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            if not any(lifetime.is_in_a_library() for lifetime in list(_unfinished)):
                return
            if time.monotonic() > deadline:
                break
            if not has_told:
                print("dali_cosmo: waiting for a read through h5py to return.", file=sys.stderr)
                has_told = True
    print("dali_cosmo: a read through h5py has not returned; exiting now.", file=sys.stderr)
    _flush_files()
    os._exit(1)


def _flush_files() -> None:
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                each.flush()
