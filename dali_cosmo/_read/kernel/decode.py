"""For the read kernel: decodes the chunk that a selection lies in.

A decoded chunk stays in its buffer until another needs that, so the selections that follow find it
there. Buffer 0 takes the chunks that are used whole, which would otherwise push out those that
have more to give. Each other chunk has one of the other buffers, by a hash of its number.
"""

from typing import Any

from dali_cosmo._jit.memory import call
from dali_cosmo._jit.translate import helper
from dali_cosmo._os import libc
from dali_cosmo._read.codecs.chain import decode_chunk
from dali_cosmo._read.kernel.records import ArrayDescriptor, ChunkSelection, Scratch

NO_CHUNK = -1  # in `Scratch.decoded_chunks`

_BUFFERS_BETWEEN_ARRAYS = 331  # a prime, so that the same chunk of two arrays seldom collides


@helper
def decode(
    selection: ChunkSelection, array: ArrayDescriptor, stored_address: int, scratch: Scratch
) -> tuple[int, int]:
    """Decode the selection's chunk. Returns a status, and the address of the chunk's first byte.

    Only the selection's span may be read from there, since the rest may not have been decoded.
    The status is 0 if all went well.
    """
    is_partial = selection.bytes < array.chunk_bytes
    if array.decode_part and is_partial and not selection.skipped_filters:
        return _decode_part(selection, array, stored_address, scratch)
    return _decode_whole(selection, array, stored_address, scratch)


@helper
def can_decode_in_place(array: ArrayDescriptor) -> Any:
    """Whether `decode_to` needs no more room than the decoded chunk takes.

    A third codec would pass through there too, and a checksum that was added first would end there.
    """
    return array.num_decoders <= 2 and not array.decoders[0].is_checksum


@helper
def decode_to(
    target: int,
    capacity: int,
    selection: ChunkSelection,
    array: ArrayDescriptor,
    stored_address: int,
    scratch: Scratch,
) -> Any:
    """Decode the selection's whole chunk to an address with so much room. Returns a status."""
    libc.acquire(scratch.core_permits)  # which does nothing if that is 0
    status = decode_chunk(
        array.decoders,
        array.num_decoders,
        selection.skipped_filters,
        stored_address,
        selection.size,
        target,
        capacity,
        array.chunk_bytes,
        scratch.spare_buffers,
        scratch.chunk_buffer_size,
    )
    libc.release(scratch.core_permits)
    scratch.decodes += 1
    _count(array.chunk_bytes, selection, array, scratch)
    return status


@helper
def _count(
    nbytes: int, selection: ChunkSelection, array: ArrayDescriptor, scratch: Scratch
) -> None:
    """Count decoded bytes; and of a mapped chunk, the same share of its stored ones as fetched."""
    scratch.bytes_decoded += nbytes
    if array.is_in_storage and array.is_in_memory:
        scratch.bytes_fetched += selection.size * nbytes // array.chunk_bytes


@helper
def _decode_whole(
    selection: ChunkSelection, array: ArrayDescriptor, stored_address: int, scratch: Scratch
) -> tuple[int, int]:
    # A pair for each buffer: an array's `identity`, and a chunk. The identity is new whenever the
    # file is opened, while the array's `number` stays the same.
    contents = scratch.decoded_chunks
    chunk_hash = selection.chunk + array.number * _BUFFERS_BETWEEN_ARRAYS
    buffer = 1 + chunk_hash % (scratch.num_decode_buffers - 1)
    for candidate in (0, buffer):
        is_same_array = contents[2 * candidate] == array.identity
        if is_same_array and contents[2 * candidate + 1] == selection.chunk:
            return 0, scratch.decode_buffers + candidate * scratch.chunk_buffer_size

    if selection.bytes == array.chunk_bytes:
        buffer = 0
    decoded_address = scratch.decode_buffers + buffer * scratch.chunk_buffer_size
    capacity = scratch.chunk_buffer_size
    status = decode_to(decoded_address, capacity, selection, array, stored_address, scratch)
    contents[2 * buffer] = array.identity
    contents[2 * buffer + 1] = selection.chunk
    if status:
        contents[2 * buffer + 1] = NO_CHUNK
    return status, decoded_address


@helper
def _decode_part(
    selection: ChunkSelection, array: ArrayDescriptor, stored_address: int, scratch: Scratch
) -> tuple[int, int]:
    """Decode just the Blosc blocks under the selection, into the thread's `DecodedRange`."""
    decoded = scratch.decoded_range
    if decoded.array != array.identity or decoded.chunk != selection.chunk:
        decoded.array = array.identity
        decoded.chunk = selection.chunk
        decoded.start = 0
        decoded.stop = 0
    bytes_before = decoded.total_bytes
    libc.acquire(scratch.core_permits)
    status = call(
        array.decode_part,
        decoded,
        array.decoders,
        stored_address,
        selection.size,
        array.chunk_bytes,
        selection.first_byte,
        selection.first_byte + selection.span,
    )
    libc.release(scratch.core_permits)
    _count(decoded.total_bytes - bytes_before, selection, array, scratch)
    # The buffer begins with the chunk's byte `start`, so this is where its byte 0 would be.
    return status, decoded.buffer - decoded.start
