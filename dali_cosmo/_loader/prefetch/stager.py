"""Fills the disk cache in the background, in the order in which the plan will need it.

It goes through one epoch at a time. A node's ranks each stage what they will read themselves, and
skip what another is at. A batch that comes first fetches its own blocks, so none is fetched twice.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

from dali_cosmo._arrays import Array
from dali_cosmo._errors import log
from dali_cosmo._loader.prefetch.contents import BatchContents
from dali_cosmo._notice import ProgressCounter, slow_work
from dali_cosmo._os.threads import ThreadPool
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Cursor, Demand, Plan
from dali_cosmo._storage.cache.copy import Copy
from dali_cosmo._storage.cache.disk_cache import Run, list_runs

_READS_IN_FLIGHT = 16
_BYTES_PER_DEMAND = 2**25  # of samples; neighbouring blocks among these are fetched together
_MOST_ROWS_PER_DEMAND = 2**14
_SECONDS_BETWEEN_CHECKS = 0.1  # of whether to stop


class Stager:
    """Stages for one loader, from the time that it is built."""

    def __init__(self, plan: Plan, contents: BatchContents, reader: Reader) -> None:
        assert reader.sources.disk_cache
        self._plan = plan
        self._cutout_readers = contents.cutout_readers
        self._needed_blocks = reader.sources.needed_blocks
        self._quota = reader.sources.disk_cache.quota
        self._rows_per_demand = min(
            _MOST_ROWS_PER_DEMAND, _BYTES_PER_DEMAND // max(1, contents.bytes_per_position)
        )
        self._is_requested: dict[Copy, Array] = {}  # for each block
        self._start: Cursor | None = None  # of the epoch that is being staged
        self._is_finished = False
        self._has_fetched = False
        self._permits = threading.Semaphore(_READS_IN_FLIGHT)
        self._planner = ThreadPool("stager", max_threads=1, idle_seconds=1)
        self._fetchers = ThreadPool("staging", _READS_IN_FLIGHT, idle_seconds=1)
        if not plan.is_dealt_in_parts:  # then each of the files will be needed
            reader.sources.disk_cache.protect(array.file_versions[0] for array in reader.arrays)

    def follow(self, start: Cursor) -> None:
        """Stage the rest of the epoch from this cursor, in the place of any other."""
        if start != self._start and not self._is_finished:
            self._start = start
            self._planner.post(functools.partial(self._stage_epoch, start))

    def close(self) -> None:
        self._is_finished = True
        self._planner.close()
        self._fetchers.close()

    def _should_go_on(self, start: Cursor) -> bool:
        return start == self._start and not self._is_finished and not self._quota.is_full

    def _stage_epoch(self, start: Cursor) -> None:
        try:
            has_found_nothing_new = self._request_all(start)
        except BaseException as error:  # the batches fetch for themselves, and report what fails
            log.info("Staging has stopped: %r", error)
            return
        if has_found_nothing_new and start.position == 0:
            self._is_finished = True  # later epochs would need next to nothing new either

    def _request_all(self, start: Cursor) -> bool:
        """Request an epoch's blocks. True if it went through all, and each was requested before."""
        has_found_nothing_new = True
        position = start.position
        progress: ProgressCounter | None = None
        self._has_fetched = False
        with contextlib.ExitStack() as stack:
            for demand in self._plan.demands(start, self._rows_per_demand):
                for run in self._list_new_runs(demand):
                    has_found_nothing_new = False
                    if not self._request(run, start):
                        return False
                    if self._has_fetched and not progress:
                        work = slow_work(
                            "Copying samples to the cache folder", self._plan.num_positions
                        )
                        progress = stack.enter_context(work)
                    if progress:
                        progress.done = position
                if not self._should_go_on(start):
                    return False
                position = demand.start
        return has_found_nothing_new

    def _list_new_runs(self, demand: Demand) -> Iterator[Run]:
        for cutout_reader in self._cutout_readers:
            for hyperslabs in cutout_reader.stored_hyperslabs(demand.draws):
                yield from list_runs(self._needed_blocks.find(hyperslabs, self._requested_of))

    def _requested_of(self, copy: Copy) -> Array:
        if copy not in self._is_requested:
            self._is_requested[copy] = copy.checked.blocks.copy()
        return self._is_requested[copy]

    def _request(self, run: Run, start: Cursor) -> bool:
        """Wait until another read may be in flight, and begin it. False if staging is to stop."""
        while self._should_go_on(start):
            if self._permits.acquire(timeout=_SECONDS_BETWEEN_CHECKS):
                self._requested_of(run.copy)[run.blocks] = True
                self._fetchers.post(functools.partial(self._fetch, run))
                return True
        return False

    def _fetch(self, run: Run) -> None:
        # A block that is there is checked only at its first use, or the disk would be read twice.
        with contextlib.suppress(BaseException):
            _, has_fetched = run.copy.obtain(run.blocks, should_check=False)
            if has_fetched:
                self._has_fetched = True
        self._permits.release()
