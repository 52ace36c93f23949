"""Ends a loader's threads and files: when it is closed or collected, or at exit.

The hard case is a worker that is stuck in a read through h5py. It holds h5py's global lock, which
both closing a dataset and Python's own exit wait for.
"""

import atexit
import contextlib
import gc
import io
import os
import sys
import time
import weakref

from dali_cosmo._errors import SpecError
from dali_cosmo._formats.registry import is_any_library_busy
from dali_cosmo._graph import captures
from dali_cosmo._graph.handover import release_gpu_memory
from dali_cosmo._loader.prefetch.prefetcher import Prefetcher
from dali_cosmo._os.threads import ThreadPool
from dali_cosmo._read.reader import Reader

_WRITABLE_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)

# Those that are still open, or were closed while a worker was stuck. The exit must see to them.
_unfinished: set["Lifetime"] = set()
os.register_at_fork(after_in_child=_unfinished.clear)  # a child has none of their threads


class Lifetime:
    """Runs a loader's clean-ups once: at `close()`, when `owner` is collected, or at exit.

    It holds its owner only weakly. No clean-up may refer to the owner, or that would live for ever.
    """

    def __init__(self, owner: object) -> None:
        self._clean_ups = contextlib.ExitStack()
        self.on_close = self._clean_ups.callback  # adds a clean-up; the latest is run first
        self.prefetcher: Prefetcher | None = None  # set by the owner, once it has one
        self.gpu: int | None = None  # set by the owner, once it has called CUDA
        self._workers: ThreadPool | None = None
        self._has_stuck_worker = False
        self.close = weakref.finalize(owner, self._end)  # only its first call does anything
        _unfinished.add(self)

    def start_workers(self, reader: Reader) -> ThreadPool:
        """Start the threads that use this reader. At the end they are stopped, and it is closed."""
        self.on_close(self._stop_reading, reader)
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

    def try_to_stop_workers(self) -> bool:
        """Stop the workers. False if, after a short wait, one may still be inside h5py, say.

        One that is stuck anywhere else does no harm, since it is a daemon and holds no such lock.
        """
        if self._workers is None:
            return True
        have_all_ended = self._workers.close()
        return have_all_ended or not is_any_library_busy()

    def _stop_reading(self, reader: Reader) -> None:
        reader.stop()
        self._has_stuck_worker = not self.try_to_stop_workers()
        if not self._has_stuck_worker:  # otherwise closing its datasets would wait for h5py's lock
            reader.close()

    def _end(self) -> None:
        """Clean up now, or as soon as freeing memory cannot break the capture of a CUDA graph."""
        if self not in _unfinished:  # this is a forked child
            return
        if self.gpu is None:
            self._clean_up()
            return
        if self.prefetcher:
            self.prefetcher.close()  # at once, even if the rest must wait for the end of a capture
        captures.run_outside_captures(self._clean_up)

    def _clean_up(self) -> None:
        self._clean_ups.close()
        if self.gpu is not None:
            release_gpu_memory(self.gpu)
        if not self._has_stuck_worker:
            _unfinished.discard(self)


@atexit.register
def close_all_at_exit() -> None:
    """Close all loaders at exit. If a read through h5py never returns, end the process by force."""
    for lifetime in list(_unfinished):
        lifetime.close()
    if _wait_for_stuck_workers(_seconds_to_wait()):
        return
    print("dali_cosmo: a read through h5py has not returned; exiting now.", file=sys.stderr)
    _flush_open_files()
    os._exit(1)


def _seconds_to_wait() -> float:
    """How long the exit should wait for a read.

    The read may only be slow, so it gets its loader's read timeout. But it gets no time if the loop
    has already timed out or been interrupted.
    """
    seconds = 0.0
    for lifetime in list(_unfinished):
        prefetcher = lifetime.prefetcher
        if prefetcher and not prefetcher.has_given_up:
            seconds = max(seconds, prefetcher.timeout)
    return seconds


def _wait_for_stuck_workers(seconds: float) -> bool:
    """Wait until no worker is inside h5py. False if the time runs out, or Ctrl-C is pressed."""
    deadline = time.monotonic() + seconds
    has_told_user = False
    try:
        # Each try waits for a moment.
        while not all(lifetime.try_to_stop_workers() for lifetime in list(_unfinished)):
            if time.monotonic() > deadline:
                return False
            if not has_told_user:
                print("dali_cosmo: waiting for a read through h5py to return.", file=sys.stderr)
                has_told_user = True
    except KeyboardInterrupt:
        return False
    return True


def _flush_open_files() -> None:
    """Flush every file that the program has open, which `os._exit` would not do."""
    for candidate in gc.get_objects():
        if type(candidate) in _WRITABLE_FILE_TYPES:
            with contextlib.suppress(OSError, ValueError):
                candidate.flush()
