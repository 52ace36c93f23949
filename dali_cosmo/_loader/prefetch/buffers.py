"""Gives a batch its arrays, in memory that is used again once nothing refers to it.

The worker threads, DALI, the framework and the user each simply hold an array for as long as they
need it. So a kept batch is never overwritten, and keeping many only means more memory.
"""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, ArraySpec, ReturnTicket, address_of, aligned_bytes

_BYTES_WORTH_POOLING = 2**16

Allocator = Callable[[int], Array]  # takes a number of bytes
_FreeList = collections.deque[ReturnTicket]  # each ticket holds a `_Memory` that no array uses


class _Memory(NamedTuple):
    """Enough bytes for one array of a whole batch."""

    allocation: Array  # keeps them alive
    address: int


class _ArrayBase:
    """The `base` of a pooled NumPy array, which lives as long as that array or any view of it.

    Its ticket is a weak reference to it that carries the memory. When this object is destroyed, the
    ticket appends itself to the free list.
    """

    def __init__(
        self, memory: _Memory, free_list: _FreeList, array_spec: ArraySpec, rows: int
    ) -> None:
        self._ticket = ReturnTicket.attach(memory, self, free_list)
        is_read_only = False
        self.__array_interface__ = {
            "version": 3,
            "data": (memory.address, is_read_only),
            "shape": (rows, *array_spec.shape),
            "typestr": array_spec.dtype.str,
        }


class Buffers:
    """A pool of batch arrays, since fresh memory costs a page fault for every page. Thread-safe.

    Each array has its own memory, so that keeping a batch's labels does not keep its fields.
    """

    def __init__(
        self,
        array_specs: Sequence[ArraySpec],
        batch_size: int,
        max_spare: int,
        allocate: Allocator | None = None,
    ) -> None:
        """Unused memory is kept for at most `max_spare` batches.

        With `allocate`, such as for pinned memory, every array comes from it and is pooled.
        Otherwise small arrays are left to NumPy.
        """
        self._array_specs = array_specs
        self._batch_size = batch_size
        self._allocate = allocate or aligned_bytes
        self._has_reserved = False
        self._free_lists: dict[str, _FreeList] = {}  # by the name of each pooled array
        for array_spec in array_specs:
            is_large = array_spec.nbytes * batch_size >= _BYTES_WORTH_POOLING
            if is_large or allocate is not None:
                self._free_lists[array_spec.name] = collections.deque(maxlen=max_spare)

    def take(self, rows: int) -> dict[str, Array]:
        """Give uninitialised arrays, by name, for a batch of at most `batch_size` rows."""
        return {spec.name: self._take_array(spec, rows) for spec in self._array_specs}

    def reserve(self, num_batches: int) -> None:
        """Allocate the memory for so many batches now. Only the first call does anything."""
        if self._has_reserved:
            return
        self._has_reserved = True
        # All are held at once, so that each gets new memory. Dropping them fills the free lists.
        # An array of any number of rows, even none, has the memory of a whole batch.
        batches = [self.take(rows=0) for _ in range(num_batches)]
        batches.clear()

    def close(self) -> None:
        """Free the unused memory. That of arrays in use is freed when they are dropped."""
        for free_list in self._free_lists.values():
            # The tickets of arrays in use will still append themselves to this deque. With no room,
            # it drops them. Only `__init__` can change the `maxlen` of an existing deque.
            collections.deque.__init__(free_list, (), maxlen=0)
        self._free_lists = {}

    def _take_array(self, array_spec: ArraySpec, rows: int) -> Array:
        free_list = self._free_lists.get(array_spec.name)
        if free_list is None:
            return np.empty((rows, *array_spec.shape), array_spec.dtype)
        try:
            memory = free_list.pop().payload
        except IndexError:
            # At least one byte, so that an array with no values has an address too.
            allocation = self._allocate(max(1, array_spec.nbytes * self._batch_size))
            memory = _Memory(allocation, address_of(allocation))
        return np.asarray(_ArrayBase(memory, free_list, array_spec, rows))
