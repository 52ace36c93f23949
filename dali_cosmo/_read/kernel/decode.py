"""For the read kernel: decodes the chunk that a selection lies in.

A decoded chunk stays in its buffer until another needs that, so the selections that follow find it
there. Buffer 0 takes the chunks that are used whole, which would otherwise push out those that
have more to give. Each other chunk has one of the other buffers, by a hash of its number.
"""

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
    libc.acquire(scratch.core_permits)  # which does nothing if that is 0
    status = decode_chunk(
        array.decoders,
        array.num_decoders,
        selection.skipped_filters,
        stored_address,
        selection.size,
        decoded_address,
        array.chunk_bytes,
        scratch.spare_buffers,
        scratch.chunk_buffer_size,
    )
    libc.release(scratch.core_permits)
    scratch.decodes += 1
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
    # The buffer begins with the chunk's byte `start`, so this is where its byte 0 would be.
    return status, decoded.buffer - decoded.start
