"""Runs a chunk through its codecs, beginning with the filter that was applied last.

Each codec is a kernel with these parameters:

    decoder    its `Decoder` record
    source     the address of the encoded bytes
    size       their number
    target     a buffer for the decoded bytes
    capacity   the size of `target`
    spare      a buffer for the codec's own use: no smaller, and `SPARE_ROOM` larger than a chunk

It returns the number of decoded bytes, or `FAILED`.
"""

from typing import Annotated, Any

from dali_cosmo._arrays import CACHE_LINE
from dali_cosmo._jit.memory import Numbers, Record, call, memcpy
from dali_cosmo._jit.translate import helper

FAILED = -1  # any negative result of a codec counts as this

# The statuses of a chunk that could not be decoded.
BAD_SIZE = -11
BAD_STREAM = -20  # minus the index of the filter that failed

SPARE_ROOM = 512  # bytes by which a buffer is larger than its chunk, at the least
MAX_SETTINGS = 3
MAX_FUNCTIONS = 4


class Decoder(Record):
    """How to undo one of an array's filters."""

    kernel: int  # the address of its codec's kernel, which `registry.decoders_for` sets
    is_checksum: int  # then the codec writes nothing, and returns the size without the checksum
    settings: Annotated[Numbers, MAX_SETTINGS]  # those of the `Filter`
    functions: Annotated[Numbers, MAX_FUNCTIONS]  # the addresses of those that the `Codec` names


def buffer_size_for_chunk(chunk_bytes: int) -> int:
    """A chunk buffer's size, with room for a checksum and for data that grew when compressed."""
    capacity = chunk_bytes + chunk_bytes // 8 + SPARE_ROOM
    return capacity + -capacity % CACHE_LINE


@helper
def decode_chunk(
    decoders: Decoder,
    num_decoders: int,
    filter_mask: int,
    source: int,
    size: int,
    result: int,
    result_capacity: int,
    chunk_bytes: int,
    spares: int,
    capacity: int,
) -> Any:
    """Decode `size` bytes at `source` into `chunk_bytes` at `result`. Returns 0 or a status.

    `spares` has twice `capacity` bytes, and `result` no more than once. As in HDF5, bit i of
    `filter_mask` is set if filter i was not applied to this chunk.
    """
    # The codecs write to `result` and to the first spare in turn, so that the last hits `result`.
    writes_remaining = 0
    for index in range(num_decoders):
        if not decoders[index].is_checksum and _was_applied(index, filter_mask):
            writes_remaining += 1

    codec_spare = spares + capacity
    for index in range(num_decoders - 1, -1, -1):
        if not _was_applied(index, filter_mask):
            continue
        decoder = decoders[index]
        if not decoder.is_checksum:
            writes_remaining -= 1
        target = result
        target_capacity = result_capacity
        if writes_remaining % 2:
            target = spares
            target_capacity = capacity
        size = call(decoder.kernel, decoder, source, size, target, target_capacity, codec_spare)
        if size < 0:
            return BAD_STREAM - index
        if not decoder.is_checksum:
            source = target

    if size != chunk_bytes:
        return BAD_SIZE
    if source != result:  # no codec wrote anything
        memcpy(result, source, size)
    return 0


def _was_applied(index: Any, filter_mask: Any) -> Any:
    return (filter_mask >> index) & 1 == 0
