"""The disk cache: a folder with a sparse copy of each file, from any store.

A copy is named by its original's version, so that of another version is never found.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dali_cosmo._os.range_locks import work_or_wait
from dali_cosmo._os.threads import map_concurrently
from dali_cosmo._sharing import digest
from dali_cosmo._storage.cache.copy import PATIENCE_SECONDS, Copy, split_into_runs
from dali_cosmo._storage.cache.originals import Originals
from dali_cosmo._storage.cache.quota import CacheQuota
from dali_cosmo._storage.traffic import Counter
from dali_cosmo._storage.versions import FileVersion

_VERSION = 4
_BLOCKS_PER_READ = 4
_PATIENCE_AFTER_WAITING_IN_VAIN = 2  # seconds

Wanted = Mapping[Copy, Sequence[int]]  # blocks, in rising order


class Run(NamedTuple):
    """Neighbouring blocks of one file, which one read fetches."""

    copy: Copy
    blocks: list[int]


class Obtained(NamedTuple):
    """What it took to obtain some blocks."""

    were_fetched: set[Copy]  # the copies that lacked some, whoever then fetched them
    errors: dict[Copy, BaseException]  # of the originals


class DiskCache:
    """One loader's view of the folder, which a node's ranks share. Thread-safe."""

    def __init__(self, directory: str, max_bytes: int | None, bytes_fetched: Counter) -> None:
        self.quota = CacheQuota(directory, max_bytes)
        self._originals = Originals(bytes_fetched)
        self._copies: dict[FileVersion, Copy] = {}
        self._patience_seconds: float = PATIENCE_SECONDS

    def copy_of(self, original: FileVersion) -> Copy:
        copy = self._copies.get(original)
        if copy is None:
            copy = Copy(original, self._path_of(original), self.quota, self._originals)
            copy = self._copies.setdefault(original, copy)
        return copy

    def protect(self, originals: Iterable[FileVersion]) -> None:
        """Never let these files' copies make way, although they may not have been used yet."""
        self.quota.protect(self._path_of(original) for original in originals)

    def obtain(self, wanted: Wanted) -> Obtained:
        """Check these blocks, and fetch any that are missing or damaged, all at once.

        Afterwards, each copy's `checked` tells which can be read.
        """
        obtained = Obtained(set(), {})
        runs = list_runs(wanted)
        for run, result in zip(runs, map_concurrently(self._obtain_run, runs), strict=True):
            if isinstance(result, BaseException):
                obtained.errors[run.copy] = result
            elif result:
                obtained.were_fetched.add(run.copy)
        return obtained

    def close(self) -> None:
        self.quota.leave_run()
        self._originals.close()

    def _obtain_run(self, run: Run) -> bool:
        """Returns whether some of the blocks were not there yet."""
        was_lacking = False

        def try_blocks(blocks: list[int]) -> list[int]:
            nonlocal was_lacking
            busy, has_fetched = run.copy.obtain(blocks, should_check=True)
            was_lacking |= has_fetched or bool(busy)
            return busy

        stuck = work_or_wait(run.blocks, try_blocks, self._patience_seconds)
        if stuck:
            run.copy.is_absent[stuck] = True
            self._patience_seconds = min(self._patience_seconds, _PATIENCE_AFTER_WAITING_IN_VAIN)
        return was_lacking

    def _path_of(self, original: FileVersion) -> Path:
        return self.quota.folder / f"{digest(_VERSION, original)}.copy"


def list_runs(wanted: Wanted) -> list[Run]:
    """Divide the blocks into reads, leaving out those that are known to be there or not to fit."""
    runs = []
    for copy, blocks in wanted.items():
        is_checked = copy.checked.blocks
        unknown = [block for block in blocks if not is_checked[block] and not copy.is_absent[block]]
        runs += [Run(copy, run) for run in split_into_runs(unknown, _BLOCKS_PER_READ)]
    return runs
