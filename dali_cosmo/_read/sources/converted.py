"""The chunk source that gives values in one number type, whatever the arrays store."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.attempt import ChunkSource, ReadAttempt
from dali_cosmo._read.kernel.convert import kernel_conversion
from dali_cosmo._read.single_pass import SinglePass
from dali_cosmo._read.sources.gathered import GatheredValues

ReadAs = np.dtype[Any] | None  # None: the stored bits, not unpacked

# For each array there is the address of a `Conversion` record, or else one of these.
_AS_STORED = 0
_IN_NUMPY = -1
_NOT_YET_KNOWN = -2


def is_converted(array: StoredArray, dtype: ReadAs) -> bool:
    """Whether the array must be unpacked or cast to be read as `dtype`."""
    if dtype is None:
        return False
    return array.dtype != dtype or array.packing is not None


def is_converted_in_numpy(array: StoredArray, dtype: ReadAs) -> bool:
    """Whether the array needs a conversion that the read kernel cannot do.

    Asking compiles any conversion that the kernel can do, so ask before the reading threads start.
    """
    if dtype is None or not is_converted(array, dtype):
        return False
    return kernel_conversion(array.packing, array.dtype, dtype) is None


class ConvertedSource:
    """Wraps the source of the stored values, for datasets that differ in type or in packing.

    The kernel converts the usual types while it copies them. NumPy converts the rare ones first.
    """

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        dtype: np.dtype[Any],
        stored_source: ChunkSource,
        single_pass: SinglePass,
    ) -> None:
        self._arrays = arrays
        self._dtype = dtype
        self._stored_source = stored_source
        self._single_pass = single_pass
        self._conversion_of_array = np.full(len(arrays), _NOT_YET_KNOWN)
        self._records: dict[int, Array] = {}  # by address, to keep them alive

    def fetch(self, attempt: ReadAttempt, indices: Array) -> None:
        """Supply the hyperslabs at these `indices` of the attempt, each with its conversion."""
        array_numbers = attempt.hyperslabs["array"][indices]
        conversions = self._conversion_of_array[array_numbers]
        if np.count_nonzero(conversions):  # unless all are `_AS_STORED`
            for number in set(array_numbers[conversions == _NOT_YET_KNOWN].tolist()):
                self._conversion_of_array[number] = self._choose_conversion(self._arrays[number])
            conversions = self._conversion_of_array[array_numbers]
            is_in_numpy = conversions == _IN_NUMPY
            self._convert_in_numpy(attempt, indices[is_in_numpy])
            indices = indices[~is_in_numpy]
            attempt.supplies["conversion"][indices] = conversions[~is_in_numpy]
        self._stored_source.fetch(attempt, indices)

    def _choose_conversion(self, array: StoredArray) -> int:
        if not is_converted(array, self._dtype):
            return _AS_STORED
        record = kernel_conversion(array.packing, array.dtype, self._dtype)
        if record is None:
            return _IN_NUMPY
        self._records[address_of(record)] = record
        return address_of(record)

    def _convert_in_numpy(self, attempt: ReadAttempt, indices: Array) -> None:
        """Read the stored values into memory now, convert them there, and supply that memory."""
        for number, array_indices in attempt.by_array(indices):
            gathered = GatheredValues(attempt, array_indices, self._arrays[number])
            gathered.fill_from(self._stored_source, self._single_pass)
            gathered.convert(self._dtype)
            gathered.supply()
