"""What the loaders of both frameworks share."""

import functools
import operator
import time
from collections.abc import Mapping
from typing import Any, TypeVar

from dali_cosmo._errors import SpecError, warn
from dali_cosmo._loader import ranks
from dali_cosmo._loader.assembly import Assembly
from dali_cosmo._loader.identity import identity
from dali_cosmo._plan import state as states
from dali_cosmo._plan.plan import Cursor
from dali_cosmo._plan.progress import Progress

SomeLoader = TypeVar("SomeLoader", bound="BaseLoader")


def whole_number(name: str, value: Any, least: int = 0) -> int:
    try:
        if operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise SpecError(f"{name}: {value!r} is not a whole number from {least} up.")


class BaseLoader:
    def __init__(self, assembly: Assembly) -> None:
        self._assembly = assembly
        self._progress = Progress(assembly.plan)
        self._batches = 0
        self._wait_seconds = 0.0
        self._started: float | None = None

    def __len__(self) -> int:
        """The batches in a whole epoch, which is the same on every shard."""
        return self._assembly.plan.steps_from(0)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A loaded position inside it is kept."""
        self._progress.set_epoch(whole_number("epoch", epoch))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved state."""
        cursor = states.load(state, self._identity, self._assembly.plan)
        self._assembly.warn_of_unmarked_rows(cursor.position)
        self._progress.load(cursor)

    def stats(self) -> dict[str, float]:
        """Counts and times since the first batch was asked for."""
        feed = self._assembly.feed
        return {
            "batches": self._batches,
            "bytes_read": feed.bytes_read,
            "read_seconds": feed.read_seconds,
            "wait_seconds": self._wait_seconds,
            "elapsed_seconds": time.perf_counter() - self._started if self._started else 0.0,
            "skipped": len(feed.skipped),
        }

    def close(self) -> None:
        """Stop the threads, and release the files and buffers. Delivered batches stay valid."""
        self._assembly.close()

    def __enter__(self: SomeLoader) -> SomeLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _identity(self) -> dict[str, str]:
        return identity(self._assembly.catalog, self._assembly.plan, self._assembly.options)

    def _state_at(self, cursor: Cursor) -> dict[str, Any]:
        return states.dump(cursor, self._identity)

    def _begin_pass(self) -> Cursor:
        self._assembly.feed.require_open()
        self._assembly.feed.reader.files.make_checks_due()
        self._started = self._started or time.perf_counter()
        group = ranks.running_group() if self._assembly.rank.source == ranks.ALONE else None
        if group and group.num_shards > 1:
            warn(
                f"This loader was built before {group.source} started, so all {group.num_shards} "
                "ranks read the same samples. Build it afterwards, or pass shard_id and num_shards."
            )
        return self._progress.begin()
