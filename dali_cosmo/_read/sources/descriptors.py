"""Makes the `ArrayDescriptor` records by which the read kernel finds an array's bytes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import MAX_NDIM, Array, address_of, c_strides, int64_array, pad_to_rank
from dali_cosmo._formats.stored_array import Filter, StoredArray, chunk_grid_of
from dali_cosmo._read.attempt import Descriptor
from dali_cosmo._read.codecs.registry import decoders_for, part_decoder
from dali_cosmo._read.kernel.records import ArrayDescriptor
from dali_cosmo._storage.open_files import OpenFile

_NO_FILE = -1
_ALL_MEMORY = 2**62  # as a size
_ONE_CHUNK_AT_ZERO = int64_array([[0]])
# Each field's index, in a record that is viewed as int64 words. NumPy sets an element faster than a
# field, and a batch may need a descriptor for each sample.
_WORD_OF = {name: field[1] // 8 for name, field in (ArrayDescriptor.dtype.fields or {}).items()}
_identities = itertools.count()


def describe_as_stored(
    number: int, array: StoredArray, chunk_table: Array, is_in_storage: bool = True
) -> Descriptor:
    """The array as it lies in its file. Before it is read, it needs `place_in_file`."""
    # A contiguous array may begin at byte 0, in a file with no header. A virtual array has no
    # bytes: only its cells with no source are read from it, and those have the fill value.
    zero_is_unwritten = bool(array.chunks and array.may_lack_chunks) or array.mappings is not None
    return _with_location(
        _layout_of(array, array.chunks, array.filters),
        referents=chunk_table,
        number=number,
        chunk_table=address_of(chunk_table),
        table_width=chunk_table.shape[1],
        zero_is_unwritten=zero_is_unwritten,
        is_in_storage=is_in_storage,
        file_size=array.file_versions[0].size,  # a copy in the disk cache adds checksums
    )


def place_in_file(as_stored: Descriptor, file: OpenFile) -> Descriptor:
    """The same array in an open file, which may be mapped."""
    handle = file.handle
    if not handle.address:
        return _with_location(as_stored, referents=handle, file_descriptor=handle.descriptor)
    return _with_location(
        as_stored,
        referents=handle,
        file_descriptor=handle.descriptor,
        is_in_memory=True,
        is_mapped=True,
        base_address=handle.address,
    )


def describe_for_selections(number: int, array: StoredArray, is_mapped: bool) -> Descriptor:
    """The array as it is stored, for a source that gives each selection's address itself."""
    return _with_location(
        _layout_of(array, array.chunks, array.filters),
        referents=None,
        number=number,
        is_in_storage=is_mapped,
        is_in_memory=True,
        file_size=_ALL_MEMORY,
    )


def describe_in_chunks(array: StoredArray, chunks: Sequence[int]) -> Descriptor:
    """The array's decoded values in chunks of another shape, which lie nowhere yet."""
    return _layout_of(array, chunks, filters=())


def describe_decoded(
    number: int, array: StoredArray, chunks: Sequence[int], addresses: Array
) -> Descriptor:
    """The same, with an address for each chunk. The caller keeps the memory there alive."""
    return _with_location(
        describe_in_chunks(array, chunks),
        referents=addresses,
        number=number,
        chunk_table=address_of(addresses),
        table_width=1,
        is_in_memory=True,
        file_size=_ALL_MEMORY,
    )


def describe_flat(values: Array) -> Descriptor:
    """Flat `values`, as an array with a stride of one value on every axis.

    A hyperslab's `step` then acts as its strides, counted in values (see `gathered.py`).
    """
    record = ArrayDescriptor.new(
        itemsize=values.itemsize,
        shape=len(values),
        chunk_shape=len(values),
        strides=values.itemsize,
        chunk_table=address_of(_ONE_CHUNK_AT_ZERO),
        table_width=1,
        is_in_memory=True,
        base_address=address_of(values),
        file_descriptor=_NO_FILE,
        file_size=values.nbytes,
    )
    return Descriptor(record, address_of(record), values)


def _with_location(layout: Descriptor, referents: object, **fields: int) -> Descriptor:
    """Copy a layout, and set the fields that say where its bytes are.

    `referents` are the objects that those fields point into, which the result keeps alive.
    """
    words = layout.record.copy()
    words[_WORD_OF["identity"]] = next(_identities)
    for name, value in fields.items():
        words[_WORD_OF[name]] = value
    return Descriptor(words, address_of(words), (layout, referents))


def _layout_of(
    array: StoredArray, chunks: Sequence[int], filters: tuple[Filter, ...]
) -> Descriptor:
    return _layout(array.shape, tuple(chunks) or array.shape, array.dtype, array.fill_hex, filters)


@functools.lru_cache(256)
def _layout(
    shape: tuple[int, ...],
    chunks: tuple[int, ...],
    dtype: np.dtype[Any],
    fill_hex: str,
    filters: tuple[Filter, ...],
) -> Descriptor:
    """A descriptor with just the fields that thousands of files share, viewed as int64 words."""
    padded_shape = pad_to_rank(shape, 1)
    chunk_shape = pad_to_rank(chunks, 1)
    chunk_bytes = math.prod(chunks) * dtype.itemsize
    fill_value = np.frombuffer(bytes.fromhex(fill_hex), np.uint8)
    decoders = decoders_for(filters)
    record = ArrayDescriptor.new(
        itemsize=dtype.itemsize,
        first_axis=MAX_NDIM - len(shape),
        fill_value=address_of(fill_value),
        shape=padded_shape,
        chunk_shape=chunk_shape,
        strides=c_strides(chunk_shape, dtype.itemsize),
        grid_strides=c_strides(chunk_grid_of(padded_shape, chunk_shape), 1),
        chunk_bytes=chunk_bytes,
        decoders=address_of(decoders),
        num_decoders=len(decoders),
        decode_part=part_decoder(filters, chunk_bytes),
        file_descriptor=_NO_FILE,
    )
    return Descriptor(record.view(np.int64), address_of(record), (fill_value, decoders))
