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
import weakref
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import types

from dali_cosmo._graph import cuda

_Dropped = collections.deque[Any]  # of DALI's tensors

# By GPU: what was not freed before its loader ended. The next batch of any loader there frees it.
_left_behind: dict[int, _Dropped] = collections.defaultdict(collections.deque)


class _Loan:
    """A framework keeps this for as long as any tensor refers to the memory."""

    def __init__(self, tensor: Any, dropped: _Dropped, left_behind: _Dropped) -> None:
        self._tensor, self._dropped, self._left_behind = tensor, weakref.ref(dropped), left_behind
        self.__cuda_array_interface__ = {
            "version": 2,  # which names no stream; the values are there already
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape()),
            "typestr": np.dtype(types.to_numpy_type(tensor.dtype)).str,
        }

    def __del__(self) -> None:
        """On any thread, and perhaps while a CUDA graph is captured, so it calls no CUDA."""
        dropped = self._dropped()
        (self._left_behind if dropped is None else dropped).append(self._tensor)


class _Held(NamedTuple):
    tensors: list[Any]
    awaited: list[cuda.Event]
    others: list[cuda.Event]  # never waited for: their work may depend on a later batch


class Handover:
    def __init__(self, gpu: int, streams: Iterable[int]) -> None:
        """`streams` are all on which the framework could use a tensor."""
        self._gpu, self._streams = gpu, list(map(ctypes.c_void_p, streams))
        self._dropped: _Dropped = collections.deque()
        self._held: list[_Held] = []
        self._left_behind = _left_behind[gpu]

    def lend(self, tensor: Any) -> object:
        """An object with CUDA's array interface."""
        return _Loan(tensor, self._dropped, self._left_behind)

    def take_back(self, models_streams: Collection[int]) -> None:
        with cuda.current(self._gpu):
            self._held = [held for held in self._held if not _is_free(held)]
            tensors = _emptied(self._dropped) + _emptied(self._left_behind)
            if tensors:
                awaited = [cuda.Event(ctypes.c_void_p(stream)) for stream in models_streams]
                others = [
                    each for each in cuda.busy(self._streams) if each.value not in models_streams
                ]
                self._held.append(_Held(tensors, awaited, list(map(cuda.Event, others))))

    def __del__(self) -> None:
        self._left_behind.extend(self._dropped)
        self._left_behind.extend(tensor for held in self._held for tensor in held.tensors)


def _is_free(held: _Held) -> bool:
    while held.awaited:
        held.awaited[-1].wait()
        held.awaited.pop().destroy()
    while held.others and held.others[-1].has_passed():
        held.others.pop().destroy()
    return not held.others


def _emptied(dropped: _Dropped) -> list[Any]:
    """Other threads may add to it, and take from it, meanwhile."""
    tensors = []
    with contextlib.suppress(IndexError):
        while True:
            tensors.append(dropped.popleft())
    return tensors
