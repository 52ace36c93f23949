"""Gives DALI's GPU outputs to a framework without a copy, and takes them back without a stall.

A tensor is dropped while work that reads it may still be queued. Through DLPack, DALI would then
wait for the whole device. Here its memory is held until the streams have passed that work:

    next() n      batch n - 2 has been dropped: put an event behind the work on each busy stream
    next() n + 1  wait for those on the model's streams; free the batch if the others have passed

So the loop runs at most one step ahead of the GPU, and always holds the same number of batches.
"""

import collections
import contextlib
import ctypes
import time
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import types

from dali_cosmo._arrays import Ticket
from dali_cosmo._graph import cuda

# Nothing is taken back this early, so that DALI's pool grows now to all that it will ever need.
_FIRST_BATCHES = 3
_MOST_HELD = 3  # steps for which other streams may lag
_PATIENCE_SECONDS = 2  # then their work may be waiting for a later batch, so it is left behind

# By GPU. Any loader's next batch takes them, so none is forgotten when its own loader ends.
_dropped: dict[int, collections.deque[Ticket]] = collections.defaultdict(collections.deque)


class _Loan:
    """A framework keeps this for as long as any tensor refers to the memory."""

    def __init__(self, tensor: Any, dropped: collections.deque[Ticket]) -> None:
        self._ticket = Ticket.holding(tensor, self, dropped)
        self.__cuda_array_interface__ = {
            "version": 2,  # which names no stream; the values are there already
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape()),
            "typestr": np.dtype(types.to_numpy_type(tensor.dtype)).str,
        }


class _Held(NamedTuple):
    tickets: list[Ticket]
    models: list[cuda.Event]
    others: list[cuda.Event]


class Handover:
    def __init__(self, gpu: int, streams: Iterable[int], models_streams: Collection[int]) -> None:
        """`streams` are all on which the framework could use a tensor."""
        self._gpu, self._streams = gpu, list(map(ctypes.c_void_p, streams))
        self._dropped, self._batches = _dropped[gpu], 0
        self._held: list[_Held] = []
        for _ in range(2):  # frees what earlier loops left, however short they were
            self._free_and_hold(models_streams)

    def lend(self, tensor: Any) -> object:
        """An object with CUDA's array interface."""
        return _Loan(tensor, self._dropped)

    def take_back(self, models_streams: Collection[int]) -> None:
        """Call it for each batch, but not while a CUDA graph is captured."""
        self._batches += 1
        if self._batches > _FIRST_BATCHES:
            self._free_and_hold(models_streams)

    def close(self) -> None:
        held, self._held = self._held, []
        self._dropped.extend(ticket for each in held for ticket in each.tickets)

    def _free_and_hold(self, models_streams: Collection[int]) -> None:
        with cuda.current(self._gpu):
            if len(self._held) == _MOST_HELD:
                _wait_a_while(self._held[0])
            self._held = [held for held in self._held if not _is_free(held)]
            if self._dropped:
                self._held.append(held := _Held([], [], []))
                with contextlib.suppress(IndexError):  # other threads may take some meanwhile
                    for _ in range(len(self._dropped)):
                        held.tickets.append(self._dropped.popleft())
                held.models.extend(cuda.Event(ctypes.c_void_p(each)) for each in models_streams)
                busy = (s for s in cuda.busy(self._streams) if s.value not in models_streams)
                held.others.extend(map(cuda.Event, busy))


def _wait_a_while(held: _Held) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _is_free(held) and time.monotonic() < deadline:
        time.sleep(1e-3)


def _is_free(held: _Held) -> bool:
    while held.models:
        held.models[-1].wait()
        held.models.pop().destroy()
    while held.others and held.others[-1].has_passed():
        held.others.pop().destroy()
    return not held.others
