"""Runs a chunk through its codecs, the last applied first.

Each codec is a kernel of (step, start, size, to, capacity, spare). It gives the count of bytes that
it wrote at `to`, or -1. Both `to` and `spare` have `capacity` bytes.
"""

from typing import Annotated, Any

from dali_cosmo._jit.memory import Numbers, Record, call, memcpy
from dali_cosmo._jit.translate import helper

BAD_SIZE, BAD_STREAM = -11, -20  # the second, less the place of the filter that failed


class Decoder(Record):
    """One of an array's filters."""

    decode: int
    only_checks: int  # then it writes nothing, and gives the size without its checksum
    settings: Annotated[Numbers, 3]
    functions: Annotated[Numbers, 3]  # in C


def capacity_for(chunk_bytes: int) -> int:
    """A chunk buffer's size, with room for a checksum and for data that grew when compressed."""
    return -(-(chunk_bytes * 9 // 8 + 512) // 64) * 64


@helper
def decode_chunk(
    decoders: Decoder,
    count: int,
    skipped: int,
    start: int,
    size: int,
    result: int,
    expected: int,
    spares: int,
    capacity: int,
) -> Any:
    """Decode into `result`, which has `capacity` bytes; `spares` has twice that. 0 if it worked."""
    rewrites = 0
    for place in range(count):
        rewrites += not decoders[place].only_checks and not skipped >> place & 1
    for place in range(count - 1, -1, -1):
        decoder = decoders[place]
        if skipped >> place & 1:
            continue
        rewrites -= not decoder.only_checks
        to = spares if rewrites % 2 else result
        size = call(decoder.decode, decoder, start, size, to, capacity, spares + capacity)
        if size < 0:
            return BAD_STREAM - place
        start = start if decoder.only_checks else to
    if size != expected:
        return BAD_SIZE
    if start != result:
        memcpy(result, start, size)
    return 0
