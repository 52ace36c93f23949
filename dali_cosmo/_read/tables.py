"""What the read kernel is given beside the boxes: where bytes come from, and where they go."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, address_of, aligned_bytes, c_strides, integers
from dali_cosmo._formats.stored_array import RANK, StoredArray, grid_of, padded
from dali_cosmo._read import codecs

MAX_FETCH = 2**22  # bytes in one system call, unless one chunk is larger
FETCHES, WAITS, DECODES = range(3)
_MAX_PIECES = 4096
_KEPT_BYTES = 2**22  # decoded chunks are kept, as later batches may need other parts of them
_MAX_KEPT = 1021


def _record(singles: str, per_axis: str) -> np.dtype[np.void]:
    columns = [(name, np.int64) for name in singles.split()]
    return np.dtype([*columns, *((name, np.int64, RANK) for name in per_axis.split())])


# A part of one sample's window (see `slices.py`), and its place in memory.
TILE = _record("row begins_bundle bytes address", "corner shape strides")
# The cells of one box that lie in one chunk, and are near enough to be fetched at once. The file's
# `size` bytes from `offset` hold them; after decoding, they begin `first` bytes into the chunk.
PIECE = _record("box chunk offset size skipped first bytes target", "count")
# A stored array, in an open file or in memory. `memory` is where the file is mapped, or 0; with no
# file, `descriptor` is -1. `strides` step within a chunk, and `grid` through the chunk table.
SOURCE = _record(
    "number descriptor memory size itemsize first_axis fill "
    "table table_width chunk_bytes codecs num_codecs decoder",
    "shape chunk strides grid",
)


class Source(NamedTuple):
    """A `SOURCE` record. `held` keeps alive the memory that its addresses point to."""

    record: Array
    address: int
    held: object

    @classmethod
    def of(cls, held: object, **columns: object) -> "Source":
        record = np.zeros(1, SOURCE)
        for name, value in columns.items():
            record[name] = value
        return cls(record, address_of(record), held)

    def inside(self, holder: object, descriptor: int, memory: int, size: int) -> "Source":
        record = self.record.repeat(1)  # faster than `copy`, which goes column by column
        record["descriptor"], record["memory"], record["size"] = descriptor, memory, size
        return Source(record, address_of(record), (self.held, holder))


def source_of(
    number: int, array: StoredArray, chunks: Sequence[int], table: Array, is_encoded: bool
) -> Source:
    """Describe an array for the kernel. `Source.inside` must then place it in a file or memory."""
    shape, chunk = padded(array.shape, 1), padded(chunks or array.shape, 1)
    fill = np.frombuffer(bytes.fromhex(array.fill), np.uint8)
    applied = codecs.codec_table(array.filters if is_encoded else ())
    return Source.of(
        (table, fill, applied),
        number=number,
        itemsize=array.dtype.itemsize,
        first_axis=RANK - len(array.shape),
        fill=address_of(fill),
        table=address_of(table),
        table_width=table.shape[1],
        chunk_bytes=array.chunk_bytes,
        codecs=address_of(applied),
        num_codecs=len(applied),
        decoder=codecs.decoder() if len(applied) else 0,
        shape=shape,
        chunk=chunk,
        strides=c_strides(chunk, array.dtype.itemsize),
        grid=c_strides(grid_of(shape, chunk), 1),
    )


def flat_source(values: Array) -> Source:
    """A source in which a step on any axis is one element of `values`."""
    table = integers([[1]])  # offset 0 marks an unwritten chunk, so the values begin at byte 1
    return Source.of(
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


class Scratch(NamedTuple):
    """One thread's working memory. Pages that it never uses cost nothing."""

    pieces: Array
    order: Array  # for each piece: its sort key (file and offset), and its index
    axes: Array
    usage: Array  # for `times_slept`
    fetched: Array
    decoded: Array  # chunk buffers: two spares, one for chunks used whole, the rest kept for reuse
    kept: Array  # what each buffer after the spares holds: array number and chunk offset
    counts: Array  # fetches from files, fetches that waited for storage, and chunks decoded
    permits: int  # address of the semaphore that limits how many threads decode or transform


def new_scratch(capacity: int, permits: int) -> Scratch:
    slots = 1 + min(max(1, _KEPT_BYTES // capacity), _MAX_KEPT)
    return Scratch(
        pieces=np.empty(_MAX_PIECES, PIECE),
        order=np.empty((_MAX_PIECES, 2), np.int64),
        axes=np.empty((4, RANK), np.int64),
        usage=np.empty(18, np.int64),
        fetched=aligned_bytes(max(MAX_FETCH, 2 * capacity)),
        decoded=aligned_bytes((2 + slots) * capacity).reshape(-1, capacity),
        kept=np.zeros((slots, 2), np.int64),
        counts=np.zeros(3, np.int64),
        permits=permits,
    )
