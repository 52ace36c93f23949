"""Decodes a part of a Blosc chunk, which is made of *blocks* that were compressed one by one.

A chunk begins with a header of 16 bytes, and then gives the offset of each block as an int32. The
decoded blocks are kept as one range that slides along the chunk, so a large chunk takes little
memory.
"""

from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, as_c_int, call, on_stack
from dali_cosmo._jit.translate import helper
from dali_cosmo._read.codecs.chain import BAD_SIZE, BAD_STREAM, Decoder

HEADER_BYTES = 16
# Indexes in the header, seen as bytes:
_FLAGS = 2
_ITEMSIZE = 3
# and seen as int32 words:
_DECODED_SIZE = 1
_BLOCK_SIZE = 2

_WORD_BYTES = 4
_FLAG_UNCOMPRESSED = 0b10  # then the data follow the header, with no offsets
_MAX_RANGE_BYTES = 2**21  # unless one chunk selection needs more


class DecodedRange(Record):
    """The decoded bytes from `start` to `stop` of one chunk. Each thread has one such range."""

    buffer: int  # the address of a buffer that begins with them, and has room for a whole chunk
    array: int  # in these two the caller notes which chunk it is; it empties the range for another
    chunk: int
    start: int
    stop: int
    total_bytes: int  # that have been decoded into it so far


@Kernel
def decode_part(
    decoded: DecodedRange,
    decoder: Decoder,
    source: int,
    size: int,
    chunk_bytes: int,
    wanted_start: int,
    wanted_stop: int,
) -> Any:
    """Make `decoded` cover the wanted bytes of the decoded chunk. Returns 0 or a status.

    The stored chunk is the `size` bytes at `source`, and must decode to `chunk_bytes`.
    """
    if decoded.start <= wanted_start and wanted_stop <= decoded.stop:
        return 0

    validate = decoder.functions[1]
    unused_result = on_stack(8)
    if as_c_int(call(validate, source, size, unused_result)) != 0:
        return BAD_STREAM
    header_words = Numbers(source, np.int32)
    block_size = header_words[_BLOCK_SIZE]
    itemsize = Numbers(source, np.uint8)[_ITEMSIZE]
    if header_words[_DECODED_SIZE] != chunk_bytes or block_size <= 0 or itemsize == 0:
        return BAD_SIZE
    if chunk_bytes % itemsize or block_size % itemsize:  # Blosc gives parts only as whole items
        return _decode_whole(decoded, decoder, source, chunk_bytes)

    blocks_start = wanted_start - wanted_start % block_size
    blocks_stop = min(wanted_stop + -wanted_stop % block_size, chunk_bytes)
    _slide(decoded, blocks_start, blocks_stop)

    decode_items = decoder.functions[2]
    target = decoded.buffer + decoded.stop - decoded.start
    missing_bytes = blocks_stop - decoded.stop
    first_item = decoded.stop // itemsize
    num_items = missing_bytes // itemsize
    if as_c_int(call(decode_items, source, first_item, num_items, target)) != missing_bytes:
        return BAD_STREAM
    decoded.stop = blocks_stop
    decoded.total_bytes += missing_bytes
    return 0


@helper
def _decode_whole(decoded: DecodedRange, decoder: Decoder, source: int, chunk_bytes: int) -> int:
    decompress = decoder.functions[0]
    num_threads = 1
    decoded.start = 0
    decoded.stop = 0
    if as_c_int(call(decompress, source, decoded.buffer, chunk_bytes, num_threads)) != chunk_bytes:
        return BAD_STREAM
    decoded.stop = chunk_bytes
    decoded.total_bytes += chunk_bytes
    return 0


@helper
def _slide(decoded: DecodedRange, start: int, stop: int) -> None:
    """Move `decoded` so that it can grow to cover these bytes, keeping those that it has."""
    if not decoded.start <= start <= decoded.stop:
        decoded.start = start
        decoded.stop = start
    elif stop - decoded.start > _MAX_RANGE_BYTES:
        kept_bytes = decoded.stop - start
        call("memmove", decoded.buffer, decoded.buffer + start - decoded.start, kept_bytes)
        decoded.start = start


def stored_ranges(
    head: Array, stored_size: int, wanted_starts: Array, wanted_stops: Array
) -> Array | None:
    """The bytes of a stored chunk that `decode_part` reads for these ranges of the decoded chunk.

    `head` is the stored chunk's first bytes. Returns a row of start and stop for each block that is
    needed, or None if `head` is too short to tell, or the whole chunk is needed.
    """
    if len(head) < HEADER_BYTES:
        return None
    num_words = len(head) // _WORD_BYTES
    words = head[: num_words * _WORD_BYTES].view("<i4").astype(np.int64)
    itemsize = int(head[_ITEMSIZE])
    decoded_size = int(words[_DECODED_SIZE])
    block_size = int(words[_BLOCK_SIZE])
    if block_size <= 0 or itemsize == 0 or wanted_stops.max() > decoded_size:
        return None
    if decoded_size % itemsize or block_size % itemsize:
        return None

    num_blocks = _divide_rounding_up(decoded_size, block_size)
    if head[_FLAGS] & _FLAG_UNCOMPRESSED:
        offsets = HEADER_BYTES + np.arange(0, decoded_size, block_size)
    else:
        offsets = words[HEADER_BYTES // _WORD_BYTES :][:num_blocks]
        if len(offsets) < num_blocks:
            return None

    # Count the ranges that touch each block: one more where a range begins, one less after it.
    changes = np.zeros(num_blocks + 1, np.int64)
    np.add.at(changes, wanted_starts // block_size, 1)
    np.add.at(changes, _divide_rounding_up(wanted_stops, block_size), -1)
    is_needed = changes.cumsum()[:-1] > 0
    starts = offsets[is_needed]
    if starts.min() < HEADER_BYTES or starts.max() >= stored_size:
        return None

    # A block ends where the next in the file begins. Threads may have written them in any order.
    sorted_offsets = np.sort(offsets)
    boundaries = np.append(sorted_offsets, stored_size)
    stops = boundaries[sorted_offsets.searchsorted(starts, "right")]
    return np.stack([starts, stops], axis=1)


def _divide_rounding_up(number: Any, divisor: int) -> Any:
    return -(-number // divisor)
