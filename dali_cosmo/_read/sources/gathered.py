"""Hyperslabs whose values are first gathered in memory, for the kernel to copy from there.

Sources use this where the kernel cannot take the stored bytes as they are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import MAX_NDIM, Array, address_of
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.attempt import ChunkSource, ReadAttempt
from dali_cosmo._read.kernel.records import Patch
from dali_cosmo._read.single_pass import SinglePass
from dali_cosmo._read.sources.descriptors import describe_flat
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable


class GatheredValues:
    """The values of some hyperslabs of one array, each in C order, end to end.

    Fill them in one of two ways, perhaps `convert` them, and then `supply` them. What goes wrong is
    noted in the attempt.
    """

    def __init__(self, attempt: ReadAttempt, indices: Array, array: StoredArray) -> None:
        self._attempt = attempt
        self._indices = indices
        self._array = array
        self._hyperslabs = attempt.hyperslabs[indices]

        counts = self._hyperslabs["count"]
        cells_from_axis = counts[:, ::-1].cumprod(axis=1)[:, ::-1]
        sizes = cells_from_axis[:, 0]
        # Both of these count values, not bytes.
        self._strides = cells_from_axis // counts
        self._starts = sizes.cumsum() - sizes
        self._values = np.empty(sizes.sum(), array.dtype)

    def fill_from(self, source: ChunkSource, single_pass: SinglePass) -> None:
        """Have the kernel read the stored values, each hyperslab into a patch of its own."""
        itemsize = self._values.itemsize
        patches = np.zeros(len(self._hyperslabs), Patch.dtype)
        patches["address"] = address_of(self._values) + self._starts * itemsize
        patches["strides"] = self._strides * itemsize
        hyperslabs = self._hyperslabs.copy()
        hyperslabs["patch"] = np.arange(len(hyperslabs))
        hyperslabs["cutout_axis"] = range(MAX_NDIM)
        hyperslabs["corner"] = 0
        hyperslabs["repeats"] = 1
        errors = single_pass.read(source, hyperslabs, patches, self._attempt.avoids_caches)
        for place, error in errors.items():
            self._fail(place, error)

    def fill_by_calling(self, read: Callable[[Sequence[range], Array], None]) -> None:
        """Call `read(cells, out)` for each hyperslab."""
        axes = slice(MAX_NDIM - len(self._array.shape), None)
        outs = np.split(self._values, self._starts[1:])
        for place, hyperslab in enumerate(self._hyperslabs):
            starts = hyperslab["start"][axes].tolist()
            steps = hyperslab["step"][axes].tolist()
            counts = hyperslab["count"][axes].tolist()
            cells = [
                range(start, start + (count - 1) * step + 1, step)
                for start, step, count in zip(starts, steps, counts, strict=True)
            ]
            try:
                read(cells, outs[place].reshape(counts))
            except (Unreadable, *LIBRARY_ERRORS) as error:
                self._fail(place, error)

    def convert(self, dtype: np.dtype[Any]) -> None:
        """Unpack and cast the values. A hyperslab fails if it has one that the type cannot hold."""
        exact = self._values
        if self._array.packing:
            exact = self._array.packing.unpack(exact)
        with np.errstate(all="ignore"):
            self._values = exact.astype(dtype)
        if np.can_cast(exact.dtype, dtype):
            return

        if dtype.kind == "f":
            is_lost = np.isinf(self._values) & np.isfinite(exact)
        else:
            is_lost = self._values != exact
        lost = np.flatnonzero(is_lost)
        place_of_lost = self._starts.searchsorted(lost, "right") - 1
        places, firsts = np.unique(place_of_lost, return_index=True)
        for place, value in zip(places.tolist(), exact[lost[firsts]], strict=True):
            # One that has already failed holds garbage, and keeps its first error.
            if int(self._indices[place]) not in self._attempt.errors:
                message = f"holds {value}, which is no {dtype}. Choose another `dtype`."
                self._fail(place, Unreadable(message))

    def supply(self) -> None:
        """Point the attempt's hyperslabs at the gathered values, which it then keeps alive."""
        # `describe_flat` gives every axis a stride of one value. So `step` acts as the strides, and
        # a start on any one axis as the offset.
        hyperslabs = self._hyperslabs
        hyperslabs["start"] = 0
        hyperslabs["start"][:, -1] = self._starts
        hyperslabs["step"] = self._strides
        self._attempt.replace_hyperslabs(self._indices, hyperslabs)
        self._attempt.supply(self._indices, describe_flat(self._values))

    def _fail(self, place: int, error: BaseException) -> None:
        self._attempt.fail(self._indices[place : place + 1], error)
