"""Decodes a part of a Blosc chunk, which is made of *blocks* that were compressed one by one.

A chunk begins with a header of 16 bytes, and then says where each block lies. The blocks are
decoded into a *window*, which moves along the chunk, so a large chunk takes little memory.
"""

from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, as_c_int, call, on_stack
from dali_cosmo._read.codecs.chain import BAD_SIZE, BAD_STREAM, Decoder

HEADER = 16
_FLAGS, _ITEMSIZE = 2, 3  # its bytes
_DECODED, _BLOCK = 1, 2  # its words of 32 bits
_IS_ONLY_COPIED = 2
_WINDOW_BYTES = 2**21  # unless one piece needs more


class Window(Record):
    bytes: int  # with room for a whole chunk
    array: int
    chunk: int
    start: int  # these two count the decoded chunk's bytes
    stop: int


@Kernel
def decode_part(
    window: Window, decoder: Decoder, chunk: int, size: int, expected: int, first: int, end: int
) -> Any:
    """Have the window hold the decoded bytes from `first` to `end`. Gives a status."""
    if window.start <= first and end <= window.stop:
        return 0
    if as_c_int(call(decoder.functions[1], chunk, size, on_stack(8))):
        return BAD_STREAM
    words, itemsize = Numbers(chunk, np.int32), Numbers(chunk, np.uint8)[_ITEMSIZE]
    block = words[_BLOCK]
    if words[_DECODED] != expected or block <= 0 or not itemsize:
        return BAD_SIZE
    if expected % itemsize or block % itemsize:  # Blosc gives parts only as whole items
        is_whole = (
            as_c_int(call(decoder.functions[0], chunk, window.bytes, expected, 1)) == expected
        )
        window.start, window.stop = 0, expected * is_whole
        return 0 if is_whole else BAD_STREAM
    start, stop = first - first % block, min(end + -end % block, expected)
    if not window.start <= start <= window.stop:
        window.start = window.stop = start
    elif stop - window.start > _WINDOW_BYTES:
        call("memmove", window.bytes, window.bytes + start - window.start, window.stop - start)
        window.start = start
    to, missing = window.bytes + window.stop - window.start, stop - window.stop
    items = window.stop // itemsize, missing // itemsize
    if as_c_int(call(decoder.functions[2], chunk, *items, to)) != missing:
        return BAD_STREAM
    window.stop = stop
    return 0


def stored_ranges(head: Array, size: int, firsts: Array, ends: Array) -> Array | None:
    """The ranges of a stored chunk that `decode_part` reads for those of the decoded one.

    `head` is its first bytes. None if they do not tell.
    """
    if len(head) < HEADER:
        return None
    words, itemsize = head[: len(head) // 4 * 4].view("<i4").astype(np.int64), int(head[_ITEMSIZE])
    decoded, block = int(words[_DECODED]), int(words[_BLOCK])
    if block <= 0 or not itemsize or decoded % itemsize or block % itemsize or ends.max() > decoded:
        return None
    if head[_FLAGS] & _IS_ONLY_COPIED:
        starts = HEADER + np.arange(0, decoded, block)
    elif len(starts := words[HEADER // 4 :][: -(-decoded // block)]) < -(-decoded // block):
        return None
    in_order = np.append(np.sort(starts), size)  # threads may have written them in any
    changes = np.zeros(len(starts) + 1, np.int64)
    np.add.at(changes, firsts // block, 1)
    np.add.at(changes, -(-ends // block), -1)
    needed = starts[changes.cumsum()[:-1] > 0]
    if needed.min() < HEADER or needed.max() >= size:
        return None
    return np.stack([needed, in_order[in_order[:-1].searchsorted(needed, "right")]], 1)
