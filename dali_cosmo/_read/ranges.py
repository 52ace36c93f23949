"""Supplies the arrays that are not one local file: Zarr's, and those in buckets.

The read kernel first lists what the boxes need of each chunk. That is then mapped or fetched, for
all arrays at once, and each array gets a table with the addresses of just those chunks.
"""

import ctypes
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, address_of, c_strides, integers
from dali_cosmo._formats.stored_array import StoredArray, grid_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, on_stack
from dali_cosmo._read import holders
from dali_cosmo._read.attempt import Attempt
from dali_cosmo._read.chunk_files import ChunkFinder, Place
from dali_cosmo._read.chunk_versions import ChunkVersions
from dali_cosmo._read.codecs import blosc
from dali_cosmo._read.codecs.table import part_decoder
from dali_cosmo._read.heads import HeaderCache
from dali_cosmo._read.holders import PIECES_BASE, HeldArray
from dali_cosmo._read.kernel.records import ArrayDescriptor, ChunkSelection, Hyperslab, Patch
from dali_cosmo._read.kernel.selections import begin, new_walk, next_piece
from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.fetch import GAP, Fetcher, Range
from dali_cosmo._storage.open_files import OpenFile, OpenFiles

_LARGE_CHUNK = 2**21  # from here on, a second round trip may spare enough of a Blosc chunk
_BLOSC_HEAD = 2**14
_ANY_CHUNK, _ANY_PATCH = integers([[1, 1]]), Patch.holding()


def is_ranged(array: StoredArray, is_mapped: bool) -> bool:
    is_large = array.chunk_bytes >= _LARGE_CHUNK and part_decoder(array.filters, array.chunk_bytes)
    return bool(
        array.chunk_files or scheme_of(array.file_versions[0].path) or (is_large and not is_mapped)
    )


class _Layout(NamedTuple):
    chunks: tuple[int, ...]
    unplaced: HeldArray
    table: Array | None  # of a dataset in one file


@dataclasses.dataclass
class _Need:
    """What some boxes need of one array. The lists have an entry for each of its chunks."""

    array: StoredArray
    layout: _Layout
    which: Array
    pieces: Array  # a row for each: its box, its chunk's place in `chunks`, its first byte, its end
    chunks: Array
    places: list[Place] = dataclasses.field(default_factory=list)
    masks: Any = 0
    kept: list[object] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.addresses = [0] * len(self.chunks)

    def boxes_in(self, at: int) -> Array:
        return np.asarray(self.which[self.pieces[self.pieces[:, 1] == at, 0]])


class _Part(NamedTuple):
    need: _Need
    at: int
    range: Range


class Ranges:
    """Any thread may use it."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        files: OpenFiles,
        fetcher: Fetcher,
        ledger: ChunkVersions,
        may_map: bool,
    ) -> None:
        self._arrays, self._files, self._fetcher, self._may_map = arrays, files, fetcher, may_map
        self._heads = HeaderCache(fetcher)
        self._ledger = ledger
        self._finder = ChunkFinder(arrays, self._heads, fetcher.is_slow, ledger)
        self._layouts: dict[int, _Layout] = {}
        _list_pieces.address()

    def supply(self, attempt: Attempt, wanted: Sequence[tuple[int, Array]]) -> None:
        """`wanted` has the numbers of arrays, each with its boxes."""
        needs = []
        for number, which in wanted:
            try:
                needs.append(self._need(number, attempt.hyperslabs[which], which))
            except (Unreadable, *LIBRARY_ERRORS) as error:
                attempt.fail(which, error)
        in_files = [need for need in needs if need.array.chunk_files]
        places = self._finder.places([(need.array, need.chunks) for need in in_files])
        for need, own in zip(in_files, places, strict=True):
            need.places = own
        parts = [part for need in needs for part in self._unmapped(attempt, need)]
        self._fetch(self._only_needed_blocks(parts))
        for need in needs:
            self._hand_over(attempt, need)

    def _need(self, number: int, hyperslabs: Array, which: Array) -> _Need:
        array = self._arrays[number]
        layout = self._layouts.get(number) or self._layouts.setdefault(
            number, _layout(number, array, self._ledger)
        )
        pieces = _pieces_of(hyperslabs, layout.unplaced)
        chunks, pieces[:, 1] = np.unique(pieces[:, 1], return_inverse=True)
        need = _Need(array, layout, which, pieces, chunks)
        if array.mappings is not None:  # a virtual dataset's cells that have no source
            need.places = [None] * len(chunks)
        elif (
            not array.chunks
        ):  # they are parts of the one stretch of bytes, whose last may be short
            corners = np.transpose(np.unravel_index(chunks, grid_of(array.shape, layout.chunks)))
            strides = c_strides(array.shape, array.dtype.itemsize)
            starts = array.offset + corners * layout.chunks @ strides
            need.places = [Range(array.file_versions[0], start, start) for start in starts.tolist()]
        elif layout.table is not None:
            rows = layout.table[chunks]
            sizes = (
                rows[:, 1] & 0xFFFFFFFF if array.filters else np.full(len(rows), array.chunk_bytes)
            )
            pairs = zip(rows[:, 0].tolist(), sizes.tolist(), strict=True)
            need.places = [
                Range(array.file_versions[0], at, at + size) if at else None for at, size in pairs
            ]
            need.masks = rows[:, -1] & ~0xFFFFFFFF
        return need

    def _unmapped(self, attempt: Attempt, need: _Need) -> Iterator[_Part]:
        """Map what can be, and give the rest. Of a chunk with no codec, only a part is needed."""
        array, (_, at_chunk, firsts, ends) = need.array, need.pieces.T
        first, end = np.full(len(need.chunks), 2**62), np.zeros(len(need.chunks), np.int64)
        if not array.filters:
            np.minimum.at(first, at_chunk, firsts)
            np.maximum.at(end, at_chunk, ends)
        for at, place in enumerate(need.places):
            if not isinstance(place, Range):
                continue
            file_version, start, stop = place
            if array.chunks and not _is_plausible(array, stop - start):
                need.places[at] = Unreadable(
                    f"a chunk in {file_version.path} has the wrong size, {stop - start:,} bytes. It is "  # noqa: E501
                    "damaged: copy it again."
                )
            elif self._may_map and array.chunk_files and not scheme_of(file_version.path):
                if not self._map(attempt, need, at, place):
                    yield _part(need, at, place, first, end)
            else:
                yield _part(need, at, place, first, end)

    def _map(self, attempt: Attempt, need: _Need, at: int, place: Range) -> bool:
        try:
            file: OpenFile | None = self._files.resting(place.file_version)
        except (Unreadable, OSError) as error:
            need.places[at] = error.with_traceback(None)
            return True
        if file:
            need.addresses[at] = file.handle.address + place.start
            attempt.files.setdefault(file, []).append(need.which)
        return bool(file)

    def _only_needed_blocks(self, parts: Sequence[_Part]) -> list[tuple[_Part, list[Range]]]:
        """Each part, with the ranges to fetch for it."""
        large = [part for part in parts if _is_worth_sparing(part)]
        heads = [
            Range(r.file_version, r.start, min(r.stop, r.start + _BLOSC_HEAD)) for *_, r in large
        ]
        spared: dict[int, list[Range]] = {}
        for part, head in zip(large, self._heads.of(heads, [False] * len(heads)), strict=True):
            (need, at, (file_version, start, stop)), pieces = part, part.need.pieces
            if isinstance(head, BaseException):
                need.places[at], spared[id(part)] = head, []
            elif (
                found := blosc.stored_ranges(head, stop - start, *pieces[pieces[:, 1] == at, 2:].T)
            ) is not None:
                need.kept.append(whole := np.empty(stop - start, np.uint8))
                whole[: len(head)], need.addresses[at] = head, address_of(whole)
                spared[id(part)] = [Range(file_version, *pair) for pair in (found + start).tolist()]
        return [(part, spared.get(id(part), [part.range])) for part in parts]

    def _fetch(self, parts: Sequence[tuple[_Part, list[Range]]]) -> None:
        answers = iter(self._fetcher.fetch([each for _, ranges in parts for each in ranges]))
        for (need, at, _), ranges in parts:
            place, whole = need.places[at], need.addresses[at]
            for wanted, found in zip(ranges, answers, strict=False):
                assert isinstance(place, Range)
                if isinstance(found, BaseException):
                    need.places[at] = found
                elif whole:
                    ctypes.memmove(
                        whole + wanted.start - place.start, address_of(found), len(found)
                    )
                else:
                    need.kept.append(found)
                    need.addresses[at] = address_of(found) - (wanted.start - place.start)

    def _hand_over(self, attempt: Attempt, need: _Need) -> None:
        table = np.zeros((len(need.chunks), 2), np.int64)
        for at, place in enumerate(need.places):
            if isinstance(place, Range):
                table[at] = need.addresses[at] - PIECES_BASE, place.stop - place.start
            elif place:
                attempt.fail(need.boxes_in(at), place)
        table[:, 1] |= need.masks
        attempt.take_from(need.layout.unplaced.in_pieces(need.chunks, table, need.kept), need.which)


def _part(need: _Need, at: int, place: Range, first: Array, end: Array) -> _Part:
    if need.array.filters:
        return _Part(need, at, place)
    return _Part(
        need,
        at,
        Range(place.file_version, place.start + int(first[at]), place.start + int(end[at])),
    )


def _is_plausible(array: StoredArray, size: int) -> bool:
    return 0 < size < 2**31 if array.filters else size == array.chunk_bytes


def _is_worth_sparing(part: _Part) -> bool:
    need, array = part.need, part.need.array
    if array.chunk_bytes < _LARGE_CHUNK or not part_decoder(array.filters, array.chunk_bytes):
        return False
    pieces = need.pieces[need.pieces[:, 1] == part.at]
    is_skipped = np.broadcast_to(need.masks, len(need.chunks))[part.at]
    return not is_skipped and 4 * int((pieces[:, 3] - pieces[:, 2]).sum()) < 3 * array.chunk_bytes


def _layout(number: int, array: StoredArray, ledger: ChunkVersions) -> _Layout:
    chunks = array.chunks or _slabs_of(array)
    table = ledger.table_of(array) if array.chunks and not array.chunk_files else None
    unplaced = holders.unplaced(number, array, chunks, _ANY_CHUNK, array.filters)
    unplaced.record["table_width"] = 0
    return _Layout(chunks, unplaced, table)


def _slabs_of(array: StoredArray) -> tuple[int, ...]:
    """Chunks that a contiguous dataset could have, in which no unwanted gap is worth a request."""
    shape, room = list(array.shape), GAP // array.dtype.itemsize
    for axis in range(len(shape)):
        shape[axis] = min(shape[axis], max(1, room // math.prod(shape[axis + 1 :])))
    return tuple(shape)


def _pieces_of(hyperslabs: Array, unplaced: HeldArray) -> Array:
    count = 4 * len(hyperslabs)
    while True:
        pieces = np.empty((count, 4), np.int64)
        places = (
            address_of(hyperslabs),
            len(hyperslabs),
            unplaced.address,
            address_of(_ANY_PATCH),
            address_of(pieces),
        )
        if (count := _list_pieces.briefly(*places, len(pieces))) <= len(pieces):
            return pieces[:count]


@Kernel
def _list_pieces(
    hyperslabs: Hyperslab,
    count: int,
    holder: ArrayDescriptor,
    patch: Patch,
    found: Numbers,
    room: int,
) -> int:
    """Gives their number, also if that is more than there is room for."""
    walk, piece, listed = new_walk(), ChunkSelection(on_stack(ChunkSelection.dtype.itemsize)), 0
    for number in range(count):
        has_more = begin(walk, hyperslabs[number], holder, False)
        while has_more:
            has_more = next_piece(walk, piece, hyperslabs[number], holder, patch)
            if listed < room:
                row = Numbers(found.at + 32 * listed)
                row[0], row[1] = number, piece.chunk
                row[2], row[3] = piece.first, piece.first + piece.span
            listed += 1
    return listed
