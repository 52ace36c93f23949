"""How many reads are in flight, which depends on whether they wait for storage."""

import contextlib
import math
from collections.abc import Sequence

from dali_cosmo._arrays import int64_array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._storage.stores.path import StorePath

READS_IN_FLIGHT = 64
_DECODING_BYTES_IN_FLIGHT = 2**29
_CHUNK_BUFFERS_PER_READ = 4
_MAX_FOLDERS_ASKED = 32


class Concurrency:
    """The numbers of threads and tasks that suit some arrays, on the storage where they lie.

    threads            How many may decode or transform at once.
    workers            How many threads read. On slow storage most of them only wait.
    is_waiting         Whether reads wait for storage. Each task updates it. While they do, batches
                       are cut into more tasks, so that the waits overlap.
    bytes_per_read     The memory in which one of them decodes.
    is_mapped          Whether bytes mostly come from memory: a mapped file, or a cache.
    has_remote_files   Whether any array lies in a bucket or on a web server.
    requests_at_once   Whether a task makes all its requests at once, so that a few tasks suffice.
                       It does for files on servers, and for chunk files on slow storage.
    threads_per_batch  How many threads one batch has, while others are read ahead.
    max_tasks          The most tasks that are of use for one cutout of a batch.
    files_per_task     How many files a task may open. None if all can be open at once.
    file_of_array      A number for each array's file.
    """

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        *,
        threads: int,
        prefetch: int,
        use_mmap: bool | None,
        is_cached: bool,
        has_chunk_files: bool,
        max_open_files: int,
        chunk_buffer_size: int,
    ) -> None:
        file_numbers: dict[StorePath, int] = {}
        self.file_of_array = int64_array(
            [file_numbers.setdefault(a.file_versions[0].path, len(file_numbers)) for a in arrays]
        )
        paths = list(file_numbers)

        if use_mmap is None:
            is_slow = _is_any_slow(paths)
        else:
            is_slow = not use_mmap
        self.is_mapped = is_cached or not is_slow
        self.has_remote_files = any(path.store.is_on_server for path in paths)
        self.is_waiting = is_slow or self.has_remote_files
        self.requests_at_once = self.has_remote_files or (is_slow and has_chunk_files)

        self.threads = threads
        self.workers = threads
        self.bytes_per_read = _CHUNK_BUFFERS_PER_READ * chunk_buffer_size
        if self.is_waiting:
            reads_with_memory = _DECODING_BYTES_IN_FLIGHT // self.bytes_per_read
            self.workers = max(threads, min(READS_IN_FLIGHT, max_open_files, reads_with_memory))
        self.threads_per_batch = math.ceil(threads / max(1, prefetch))

        self.max_tasks = threads
        self.files_per_task: int | None = None
        if not self.requests_at_once:
            self.max_tasks = max(threads, self.workers // 2)
            if len(paths) > max_open_files:
                self.files_per_task = max(1, max_open_files // self.workers)


def _is_any_slow(paths: Sequence[StorePath]) -> bool:
    """Ask about one file in each folder; of very many folders, in some that are evenly spaced."""
    by_folder = {(path.store, path.key.rpartition("/")[0]): path for path in paths}
    one_per_folder = list(by_folder.values())
    spacing = math.ceil(len(one_per_folder) / _MAX_FOLDERS_ASKED)
    for path in [*one_per_folder[::spacing], one_per_folder[-1]]:
        with contextlib.suppress(OSError):  # the first read will report it
            if path.is_slow():
                return True
    return False
