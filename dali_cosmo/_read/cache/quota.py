"""Grants memory to caches and buffers, and takes it back when the job needs it.

What the user did not ask for takes, over all ranks and loaders, at most a quarter of the memory
that the job would otherwise have free. The account of that is the *ledger*, in shared memory, with
a row for each cache or buffer. A row counts while some process holds a lock on it, so what a killed
rank had is soon granted again.
"""

import contextlib
import enum
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._os import machine
from dali_cosmo._os.range_locks import RangeLocks
from dali_cosmo._os.shared_memory import SharedMemory
from dali_cosmo._os.threads import SECONDS_TO_STOP
from dali_cosmo._sampling.randomness import make_key
from dali_cosmo._sharing import digest

_VERSION = 1
_ROW = np.dtype([("key", "u8"), ("use", "i8"), ("held", "i8"), ("wanted", "i8")])
_ROWS = 4096
_LEDGER_LOCK = _ROWS  # the bytes before it are the rows' locks
_PATIENCE_SECONDS = 5.0

_AUTOMATIC_SHARE = 0.25
_TOLERATED_EXCESS = 0.1  # of that share, so that a small change in free memory evicts nothing
_TOLERATED_SHORTFALL = 2**30  # of the memory that `cache="ram"` leaves free

# The watcher looks again before a job could have taken all the free memory.
_FASTEST_ALLOCATION = 2e10  # bytes a second
_SECONDS_BETWEEN_LOOKS = (0.01, 0.25)  # the least and the most


class Use(enum.IntEnum):
    """What some memory is for, which decides how much of it is granted. 0 marks a free row."""

    ASKED_FOR = 1  # `cache="ram"`, which may have nearly all that is free
    AUTOMATIC_CACHE = 2
    AUTOMATIC_BUFFER = 3  # which goes before automatic caches, as it saves more with less


class _Totals(NamedTuple):
    """The bytes in the ledger."""

    everything: int
    automatic: int
    promised_to_buffers: int  # beyond what they hold
    in_automatic_caches: int


def room_for(use: Use) -> int:
    """The most that all caches of this kind could hold together, if the job took no more."""
    quota = MemoryQuota(os.urandom(16).hex(), use, max_bytes=None)
    return quota.ceiling


class MemoryQuota:
    """The share of one cache or buffer, which is the same for all that give its name. Thread-safe.

    ceiling      What all caches of its kind may hold together, as of the latest look.
    is_used_up   Whether something was refused since then.
    """

    def __init__(self, name: str, use: Use, max_bytes: int | None) -> None:
        self.ceiling = 0
        self.is_used_up = False
        self._use = use
        self._max_bytes = max_bytes
        self._patience_seconds = _PATIENCE_SECONDS
        self._is_closed = threading.Event()
        self._watcher: threading.Thread | None = None
        ledger_name = f"dali-cosmo-ledger-{digest(_VERSION, machine.memory_domain())}"
        ledger = SharedMemory(ledger_name, _ROWS * _ROW.itemsize)
        self._file = ledger.file_descriptor
        self._rows = np.asarray(ledger).view(_ROW)
        self._row_lock = RangeLocks.on_open_file(self._file)
        weakref.finalize(self, self._row_lock.close).atexit = False
        with self.locked():
            self._number = self._join_row(make_key(name))
        self._row = self._rows[self._number : self._number + 1]
        self.look()

    def watch(self, give_back: Callable[[int], None]) -> None:
        """Have a thread call this method with the bytes to free, until the quota is closed."""
        arguments = (weakref.ref(self), weakref.WeakMethod(give_back), self._is_closed)
        name = "dali_cosmo-memory"
        self._watcher = threading.Thread(target=_watch, args=arguments, name=name, daemon=True)
        self._watcher.start()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out all other threads and ranks, or raise TimeoutError. Call `take` inside."""
        with contextlib.closing(RangeLocks.on_open_file(self._file)) as locks:
            try:
                with locks.holding(_LEDGER_LOCK, self._patience_seconds):
                    self._patience_seconds = _PATIENCE_SECONDS
                    yield
            except TimeoutError:
                self._patience_seconds = 0
                raise

    def take(self, sizes: Array) -> int:
        """Grant these amounts in order, as far as there is room. Returns how many."""
        totals = self._add_up()
        if self._use is Use.ASKED_FOR:
            room = self.ceiling - totals.everything
        elif self._use is Use.AUTOMATIC_CACHE:
            room = self.ceiling - totals.automatic - totals.promised_to_buffers
        else:
            room = self.ceiling - totals.automatic
        if self._max_bytes is not None:
            room = min(room, self._max_bytes - int(self._row["held"][0]))
        if self._is_closed.is_set():
            room = 0
        count = int(sizes.cumsum().searchsorted(room, "right"))
        self._row["held"] += sizes[:count].sum()
        self.is_used_up = count < len(sizes)
        return count

    def take_one(self, size: int) -> bool:
        """For a buffer: grant one amount, and have the caches make room for the rest."""
        self.ask_for_all()
        with contextlib.suppress(TimeoutError), self.locked():
            return self.take(int64_array([size])) == 1
        return False

    def ask_for_all(self) -> None:
        self._row["wanted"] = self._max_bytes

    def set_held(self, nbytes: int) -> None:
        self._row["held"] = nbytes

    def release(self, nbytes: int) -> None:
        self._row["held"] -= nbytes

    def close(self) -> None:
        """Stop watching, and grant nothing more. The row stays until the memory is gone."""
        self._is_closed.set()
        # The garbage collector may call this on any thread.
        if self._watcher and self._watcher is not threading.current_thread():
            self._watcher.join(SECONDS_TO_STOP)

    def look(self) -> tuple[int, int]:
        """Set the ceiling anew. Returns the free bytes, and those that should be given back."""
        if self._list_abandoned_rows():  # the lock is taken seldom, as its holder may be suspended
            with contextlib.suppress(TimeoutError), self.locked():
                self._rows[self._list_abandoned_rows()] = 0
        totals = self._add_up()
        free = machine.available_memory()
        held = int(self._row["held"][0])
        self.is_used_up = False
        if self._use is Use.ASKED_FOR:
            shortfall = machine.RESERVED_BYTES - free
            self.ceiling = totals.everything - shortfall
            if shortfall <= _TOLERATED_SHORTFALL:
                return free, 0
            return free, min(held, shortfall)

        self.ceiling = int((free + totals.automatic) * _AUTOMATIC_SHARE)
        if self._use is Use.AUTOMATIC_CACHE:
            held_by_kind = totals.in_automatic_caches
            excess = totals.automatic + totals.promised_to_buffers - self.ceiling
            is_tolerable = not totals.promised_to_buffers
        else:
            held_by_kind = totals.automatic - totals.in_automatic_caches
            excess = held_by_kind - self.ceiling
            is_tolerable = True
        if excess <= 0 or not held or (is_tolerable and excess <= _TOLERATED_EXCESS * self.ceiling):
            return free, 0
        return free, -(
            -excess * held // max(held, held_by_kind)
        )  # each gives its share, rounded up

    def _add_up(self) -> _Totals:
        rows = self._rows[self._rows["use"] != 0]
        held = rows["held"]
        return _Totals(
            everything=int(held.sum()),
            automatic=int(held[rows["use"] != Use.ASKED_FOR].sum()),
            promised_to_buffers=int((rows["wanted"] - held).clip(min=0).sum()),
            in_automatic_caches=int(held[rows["use"] == Use.AUTOMATIC_CACHE].sum()),
        )

    def _list_abandoned_rows(self) -> list[int]:
        with contextlib.closing(RangeLocks.on_open_file(self._file)) as probe:
            in_use = np.flatnonzero(self._rows["use"]).tolist()
            return [number for number in in_use if not probe.is_held_by_another(number)]

    def _join_row(self, key: int) -> int:
        self._rows[self._list_abandoned_rows()] = 0
        is_free = self._rows["use"] == 0
        candidates = np.flatnonzero(~is_free & (self._rows["key"] == key))
        if not len(candidates):
            candidates = np.flatnonzero(is_free)
        if not len(candidates):
            raise OSError(f"{_ROWS} caches are in use")
        number = int(candidates[0])
        self._row_lock.try_lock(number, is_shared=True)
        self._rows["key"][number] = key
        self._rows["use"][number] = self._use
        return number


def _watch(
    quota_reference: "weakref.ref[MemoryQuota]",
    give_back_reference: "weakref.WeakMethod[Callable[[int], None]]",
    is_closed: threading.Event,
) -> None:
    """Look at the free memory until the quota is closed or gone, also while its loader is idle."""
    least_seconds, most_seconds = _SECONDS_BETWEEN_LOOKS
    seconds = least_seconds
    while not is_closed.wait(seconds):
        quota = quota_reference()
        give_back = give_back_reference()
        if quota is None or give_back is None:
            return
        seconds = most_seconds
        with contextlib.suppress(OSError):  # such as too many open files; the next look may work
            free, excess = quota.look()
            if excess:
                give_back(excess)
            seconds = min(max(least_seconds, free / _FASTEST_ALLOCATION), most_seconds)
        del quota, give_back  # or they could not be collected
