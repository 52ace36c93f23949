"""Describes a stored array to the read kernel, and says where its bytes are."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import RANK, Array, address_of, c_strides, integers, padded
from dali_cosmo._formats.stored_array import Filter, StoredArray, grid_of
from dali_cosmo._read.codecs.table import decoders_for, part_decoder
from dali_cosmo._read.kernel.records import ArrayDescriptor
from dali_cosmo._storage.stores.local import LocalFile

PIECES_BASE = 1  # since `memory` 0 would mean that there is none


class HeldArray(NamedTuple):
    """A `Holder` record. `kept` keeps alive the memory that its addresses point to."""

    record: Array
    address: int
    kept: object

    @classmethod
    def of(cls, kept: object, **fields: object) -> "HeldArray":
        return cls(record := ArrayDescriptor.holding(**fields), address_of(record), kept)

    def in_memory(self, memory: Array) -> "HeldArray":
        return self._placed(memory, address_of(memory), -1, len(memory), False, 0)

    def in_file(self, file: LocalFile, size: int, shift: int) -> "HeldArray":
        memory = file.address and file.address - shift
        return self._placed(file, memory, file.descriptor, size + shift, memory > 0, shift)

    def in_pieces(self, chunks: Array, table: Array, owner: object) -> "HeldArray":
        """With only these chunks, whose rows in the table give addresses less `PIECES_BASE`."""
        own = self._placed((owner, chunks, table), PIECES_BASE, -1, 2**62, False, 0)
        record = own.record.view(ArrayDescriptor.dtype)
        record["table"], record["table_width"] = address_of(table), table.shape[1]
        record["listed"], record["num_listed"] = address_of(chunks), len(chunks)
        return own

    def _placed(self, owner: object, *place: int) -> "HeldArray":
        words = self.record.view(np.int64).copy()
        words[1:6] = place  # memory, descriptor, size, is_mapped and shift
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
    record = alike.record.view(np.int64).copy().view(ArrayDescriptor.dtype)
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
        chunk_bytes=(chunk_bytes := math.prod(stored_chunks) * dtype.itemsize),
        is_in_blocks=part_decoder(filters, chunk_bytes),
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
