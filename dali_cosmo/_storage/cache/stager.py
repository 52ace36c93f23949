"""Copies whole local files into the disk cache, on a thread of its own."""

import contextlib
import queue
import threading
import time

from dali_cosmo._sharing import claim
from dali_cosmo._storage.cache.disk_cache import (
    BLOCK_BYTES,
    DiskCache,
    SparseCopy,
    block_range,
    count_blocks,
)
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.versions import FileVersion

_BLOCKS_PER_READ = 8
_SECONDS_BETWEEN_TRIES = 0.2
_SECONDS_TO_STOP = 2


class Stager:
    """Stages each file from the first time that it is asked for. A node's ranks share the files."""

    def __init__(self, cache: DiskCache) -> None:
        self._cache = cache
        self._copies: dict[FileVersion, FileVersion | None] = {}
        self._wanted: queue.SimpleQueue[FileVersion | None] = queue.SimpleQueue()
        self._is_closing = False
        self._thread = threading.Thread(target=self._work, name="dali_cosmo-stager", daemon=True)
        self._thread.start()

    def complete_copy(self, original: FileVersion) -> FileVersion | None:
        """The file's copy. None while it is being made, or if it cannot be."""
        if original not in self._copies:
            self._copies[original] = self._cache.complete_copy(original)
            if self._copies[original] is None:
                self._wanted.put(original)
        return self._copies[original]

    def distrust(self, original: FileVersion) -> None:
        """Do not use this file's copy again."""
        self._copies[original] = None

    def close(self) -> None:
        self._is_closing = True
        self._wanted.put(None)
        if self._thread is not threading.current_thread():  # the collector may run on any thread
            self._thread.join(_SECONDS_TO_STOP)

    def _work(self) -> None:
        while True:
            original = self._wanted.get()
            if original is None or self._is_closing:
                return
            try:
                with claim(self._cache.path_of(original)) as is_ours:
                    if is_ours and self._cache.complete_copy(original) is None:
                        self._stage(original)
            except Unreadable:  # it has changed, which its readers will report
                continue
            except OSError as error:
                self._cache.quota.warn_once(original.path, error)
                with contextlib.suppress(OSError):  # a part of a copy would only fill the disk
                    self._cache.quota.remove(self._cache.path_of(original))
                continue
            self._copies[original] = self._cache.complete_copy(original)
            if not is_ours and self._copies[original] is None:  # another rank is staging it
                self._wanted.put(original)
                time.sleep(_SECONDS_BETWEEN_TRIES / self._wanted.qsize())

    def _stage(self, original: FileVersion) -> None:
        """Fetch the blocks that the copy lacks, and seal it. An earlier run may have left some."""
        self._cache.remove_other_version(original)
        num_blocks = count_blocks(original)
        with self._cache.open(original, create=True) as copy:
            copy.reserve_all()
            for first in range(0, num_blocks, _BLOCKS_PER_READ):
                if self._is_closing:
                    return
                blocks = range(first, min(first + _BLOCKS_PER_READ, num_blocks))
                missing = [block for block in blocks if copy.read_block(block) is None]
                if missing:
                    _copy_blocks(original, copy, range(missing[0], missing[-1] + 1))
            copy.seal()


def _copy_blocks(original: FileVersion, copy: SparseCopy, blocks: range) -> None:
    """Fetch neighbouring blocks in one read."""
    data = original.fetch(blocks.start * BLOCK_BYTES, block_range(original, blocks[-1]).stop)
    for place, block in enumerate(blocks):
        copy.write_block(block, data[place * BLOCK_BYTES : (place + 1) * BLOCK_BYTES])
