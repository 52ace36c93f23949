"""The arrays of a batch, in memory that is used again once nothing refers to it.

The reading threads, DALI, the framework and the user each simply hold an array for as long as they
need it. So a kept batch is never overwritten, and keeping many only means more memory.
"""

import collections
from collections.abc import Callable, Sequence

import numpy as np

from dali_cosmo._arrays import Array, ArraySpec, Ticket, address_of, aligned_bytes

_WORTH_POOLING = 2**16

Allocator = Callable[[int], Array]
_Free = collections.deque[Ticket]  # each holds some bytes, and their address


class _Loan:
    """Owns an array's memory, and returns it to the pool once the array and its views are gone."""

    def __init__(
        self, free: _Free, memory: tuple[Array, int], array_spec: ArraySpec, rows: int
    ) -> None:
        self._ticket = Ticket.holding(memory, self, free)
        self.__array_interface__ = {
            "version": 3,
            "data": (memory[1], False),
            "shape": (rows, *array_spec.shape),
            "typestr": array_spec.dtype.str,
        }


class Buffers:
    """A pool of batch arrays, since fresh memory costs a page fault for every page.

    Each array has its own memory, so that keeping a batch's labels does not keep its fields.
    """

    def __init__(
        self,
        array_specs: Sequence[ArraySpec],
        batch_size: int,
        spare: int,
        allocate: Allocator | None = None,
    ) -> None:
        self._slots, self._batch_size, self._allocate = (
            array_specs,
            batch_size,
            allocate or aligned_bytes,
        )
        self._is_reserved = False
        self._free: dict[str, _Free] = {
            array_spec.name: collections.deque(maxlen=spare)
            for array_spec in array_specs
            if allocate or array_spec.nbytes * batch_size >= _WORTH_POOLING
        }

    def take(self, rows: int) -> dict[str, Array]:
        return {array_spec.name: self._take(array_spec, rows) for array_spec in self._slots}

    def reserve(self, batches: int) -> None:
        """The first time, allocate so many at once."""
        if not self._is_reserved:
            self._is_reserved = True
            [self.take(0) for _ in range(batches)]

    def close(self) -> None:
        for free in self._free.values():
            collections.deque.__init__(free, (), 0)  # empty, and with no room for those that return
        self._free = {}

    def _take(self, array_spec: ArraySpec, rows: int) -> Array:
        if (free := self._free.get(array_spec.name)) is None:
            return np.empty((rows, *array_spec.shape), array_spec.dtype)
        try:
            memory = free.pop().held
        except IndexError:
            fresh = self._allocate(max(1, array_spec.nbytes * self._batch_size))
            memory = fresh, address_of(fresh)
        return np.asarray(_Loan(free, memory, array_spec, rows))
