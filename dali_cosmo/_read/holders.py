"""Describes a stored array to the read kernel, and says where its bytes are."""

import ctypes
import errno
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import RANK, Array, address_of, c_strides, integers, padded
from dali_cosmo._formats.stored_array import Filter, StoredArray, grid_of
from dali_cosmo._native.libc import CUT_SHORT
from dali_cosmo._read.codecs.table import decoders_for
from dali_cosmo._read.records import Holder
from dali_cosmo._storage.store import Handle

_Fetch = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


class HeldArray(NamedTuple):
    """A `Holder` record. `kept` keeps alive the memory that its addresses point to."""

    record: Array
    address: int
    kept: object

    @classmethod
    def of(cls, kept: object, **fields: object) -> "HeldArray":
        return cls(record := Holder.holding(**fields), address_of(record), kept)

    def in_memory(self, memory: Array) -> "HeldArray":
        return self._placed(memory, address_of(memory), -1, 0, len(memory), False)

    def in_file(self, handle: Handle, size: int) -> "HeldArray":
        if handle.address or handle.descriptor >= 0:
            place = handle.address, handle.descriptor, 0, size, handle.address > 0
            return self._placed(handle, *place)
        fetch = _fetcher(handle)
        address = ctypes.cast(fetch, ctypes.c_void_p).value or 0
        return self._placed(fetch, 0, -1, address, size, False)

    def _placed(self, owner: object, *place: int) -> "HeldArray":
        words = self.record.view(np.int64).copy()
        words[1:6] = place  # memory, descriptor, fetch, size and is_mapped
        return HeldArray(words, address_of(words), (self.kept, owner))


def unplaced(
    number: int,
    array: StoredArray,
    chunks: Sequence[int],
    table: Array,
    filters: tuple[Filter, ...] = (),
) -> HeldArray:
    """The array in these chunks. It must then be put `in_file` or `in_memory`."""
    alike = _of_any_file(array.shape, tuple(chunks), array.chunks, array.dtype, array.fill, filters)
    record = alike.record.view(np.int64).copy().view(Holder.dtype)
    record["number"], record["table"] = number, address_of(table)
    record["table_width"] = table.shape[1]
    return HeldArray(record, address_of(record), (table, alike))


@functools.lru_cache(256)
def _of_any_file(
    sizes: tuple[int, ...],
    chunks: tuple[int, ...],
    stored_chunks: tuple[int, ...],
    dtype: np.dtype[Any],
    fill_as_text: str,
    filters: tuple[Filter, ...],
) -> HeldArray:
    shape, chunk = padded(sizes, 1), padded(chunks or sizes, 1)
    fill, decoders = np.frombuffer(bytes.fromhex(fill_as_text), np.uint8), decoders_for(filters)
    return HeldArray.of(
        (fill, decoders),
        itemsize=dtype.itemsize,
        first_axis=RANK - len(sizes),
        fill=address_of(fill),
        chunk_bytes=math.prod(stored_chunks) * dtype.itemsize,
        decoders=address_of(decoders),
        num_decoders=len(decoders),
        shape=shape,
        chunk=chunk,
        strides=c_strides(chunk, dtype.itemsize),
        grid=c_strides(grid_of(shape, chunk), 1),
    )


def flat(values: Array) -> HeldArray:
    """An array in which a step on any axis is one element of `values`."""
    table = integers([[1]])  # offset 0 marks an unwritten chunk, so the values begin at byte 1
    return HeldArray.of(
        (table, values),
        descriptor=-1,
        memory=address_of(values) - 1,
        size=values.nbytes + 1,
        itemsize=values.itemsize,
        table=address_of(table),
        table_width=1,
        shape=len(values),
        chunk=len(values),
        strides=values.itemsize,
    )


def _fetcher(handle: Handle) -> Any:
    def fetch(to: int, size: int, offset: int) -> int:
        try:
            buffer = memoryview((ctypes.c_char * size).from_address(to)).cast("B")
            return 0 if handle.read_into(buffer, offset) == size else CUT_SHORT
        except BaseException as error:  # none can pass through the kernel
            return getattr(error, "errno", None) or errno.EIO

    return _Fetch(fetch)
