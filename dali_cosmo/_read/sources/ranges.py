"""The chunk source for arrays that are not one local file: Zarr's, and those on servers.

It works on all of a task's arrays at once, so that their requests wait together:

1. List the chunk selections of the hyperslabs.
2. Locate the chunks that those lie in.
3. Map each chunk's file, or fetch the bytes that are needed of it.
4. Give the kernel the selections, each with the address of its bytes.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._formats.absent_chunks import AbsentChunkWarning
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.zarr.chunks import ChunkLocator, Location
from dali_cosmo._read.attempt import Descriptor, ReadAttempt
from dali_cosmo._read.codecs import blosc
from dali_cosmo._read.codecs.registry import part_decoder
from dali_cosmo._read.kernel.records import MAX_FETCH, ChunkSelection
from dali_cosmo._read.kernel.selections import list_selections, write_selections
from dali_cosmo._read.sources.descriptors import describe_for_selections
from dali_cosmo._storage.cache.fetcher import CachingFetcher
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.fetch import GAP, Fetcher, HeaderCache, Range
from dali_cosmo._storage.open_files import OpenFiles
from dali_cosmo._storage.versions import FileVersion

_LARGE_CHUNK = 2**21  # from here on, a second round trip may spare enough of a Blosc chunk
_BLOSC_HEADER_BYTES = 2**14  # enough for the offsets of its blocks
_MAX_SHARE_IN_BLOCKS = 0.75  # if more of a Blosc chunk is needed, it is fetched whole
_MAX_STORED_CHUNK = 2**31


def is_fetched_in_blosc_blocks(array: StoredArray) -> bool:
    """Whether the array's chunks are large, and can be decoded in parts."""
    if not array.filters or array.chunk_bytes < _LARGE_CHUNK:
        return False
    return bool(part_decoder(array.filters, array.chunk_bytes))


@dataclasses.dataclass
class _ArrayRead:
    """What a task needs of one array.

    A contiguous array is one huge chunk. It is cut into segments of `GAP` bytes, and stands in
    `chunks` once for each in which a selection begins. So each is fetched by itself.
    """

    array: StoredArray
    descriptor: Descriptor
    indices: Array  # of the hyperslabs, in the attempt
    selections: Array
    place_of_selection: Array  # its index in the fields below: they have one for each needed chunk
    chunks: Array  # their numbers
    skipped_filters: Array
    locations: list[Location]
    addresses: list[int]  # where each stored chunk begins in memory, or would if it were whole

    def selections_in(self, place: int) -> Array:
        return np.asarray(self.selections[self.place_of_selection == place])


class _Request(NamedTuple):
    """The bytes to fetch of one chunk."""

    read: _ArrayRead
    place: int  # in `read.chunks`
    chunk: Range  # all of its stored bytes
    ranges: list[Range]
    buffer: Array | None = None  # for the whole chunk, if there are several ranges to put together


class RangeSource:
    """Fetches ranges of bytes into memory, or maps chunk files on a local disk."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        files: OpenFiles,
        fetcher: Fetcher,
        headers: HeaderCache,
        locator: ChunkLocator,
        warning: AbsentChunkWarning,
        may_map: bool,
    ) -> None:
        self._arrays = arrays
        self._files = files
        self._fetcher = fetcher
        self._headers = headers
        self._locator = locator
        self._warning = warning
        self._may_map = may_map
        self._chunk_tables: dict[int, Array] = {}
        write_selections.address()  # compile here, rather than on a reading thread

    def fetch(self, attempt: ReadAttempt, indices: Array) -> None:
        reads, requests = self._plan_requests(attempt, indices)
        self._fetch_requests(attempt, self._narrow_to_blosc_blocks(requests))
        for read in reads:
            _supply(attempt, read)
            attempt.has_waited_in_source = True

    def list_ranges(self, hyperslabs: Array) -> list[Range]:
        """The stored bytes that some hyperslabs need. Those that cannot be located are left out."""
        _, requests = self._plan_requests(ReadAttempt(hyperslabs), np.arange(len(hyperslabs)))
        return [wanted for request in requests for wanted in request.ranges]

    def _plan_requests(
        self, attempt: ReadAttempt, indices: Array
    ) -> tuple[list[_ArrayRead], list[_Request]]:
        reads = []
        for number, array_indices in attempt.by_array(indices):
            try:
                read = self._list_chunks(attempt, number, array_indices)
                if not read.array.chunk_files:
                    self._locate_in_one_file(number, read)
                reads.append(read)
            except (Unreadable, *LIBRARY_ERRORS) as error:
                attempt.fail(array_indices, error)
        self._locate_in_chunk_files([read for read in reads if read.array.chunk_files])

        requests = []
        for read in reads:
            requests += self._map_or_request(attempt, read)
        return reads, requests

    def _list_chunks(self, attempt: ReadAttempt, number: int, indices: Array) -> _ArrayRead:
        array = self._arrays[number]
        descriptor = self._descriptor(number)
        if not array.chunks:
            max_span = GAP  # short, so that samples that overlap share most of their bytes
        elif part_decoder(array.filters, array.chunk_bytes) and not attempt.is_for_cache:
            max_span = MAX_FETCH
        else:
            max_span = 0
        selections = list_selections(attempt.hyperslabs[indices], descriptor.address, max_span)

        if array.chunks:
            chunks, place_of_selection = np.unique(selections["chunk"], return_inverse=True)
        else:
            segments = selections["first_byte"] // GAP
            segments, place_of_selection = np.unique(segments, return_inverse=True)
            chunks = np.zeros_like(segments)
        return _ArrayRead(
            array=array,
            descriptor=descriptor,
            indices=indices,
            selections=selections,
            place_of_selection=place_of_selection,
            chunks=chunks,
            skipped_filters=np.zeros_like(chunks),
            locations=[None] * len(chunks),
            addresses=[0] * len(chunks),
        )

    def _descriptor(self, number: int) -> Descriptor:
        """The array's descriptor.

        It is dropped with the open files, so that chunks decoded from a failed mapping are too.
        """
        derived = self._files.derived
        descriptor: Descriptor | None = derived.get(number)
        if descriptor is None:
            array = self._arrays[number]
            descriptor = describe_for_selections(number, array, self._is_mapped(array))
            derived[number] = descriptor
        return descriptor

    def _locate_in_one_file(self, number: int, read: _ArrayRead) -> None:
        array = read.array
        version = array.file_versions[0]
        if array.mappings is not None:
            return  # these are a virtual dataset's cells that have no source
        if not array.chunks:
            whole_array = Range(version, array.offset, array.offset + array.nbytes)
            read.locations = [whole_array] * len(read.chunks)
            return

        if number not in self._chunk_tables:
            self._chunk_tables[number] = chunk_table(array, self._warning)
        rows = self._chunk_tables[number][read.chunks]
        sizes = [array.chunk_bytes] * len(rows)
        if array.filters:
            sizes = (rows[:, 1] & 0xFFFFFFFF).tolist()
            read.skipped_filters = rows[:, 1] >> 32
        for place, offset in enumerate(rows[:, 0].tolist()):
            if offset or not array.may_lack_chunks:
                read.locations[place] = Range(version, offset, offset + sizes[place])

    def _locate_in_chunk_files(self, reads: Sequence[_ArrayRead]) -> None:
        all_locations = self._locator.locate([(read.array, read.chunks) for read in reads])
        for read, locations in zip(reads, all_locations, strict=True):
            read.locations = locations

    def _map_or_request(self, attempt: ReadAttempt, read: _ArrayRead) -> list[_Request]:
        """Map the chunks that can be, and give a request for each of the others."""
        array = read.array
        may_map = self._is_mapped(array)
        needed_bytes = None
        requests = []
        for place, chunk in enumerate(read.locations):
            if not isinstance(chunk, Range):
                continue
            try:
                _require_plausible_size(array, chunk)
                if may_map and self._map(attempt, read, place, chunk):
                    continue
            except (Unreadable, OSError) as error:
                read.locations[place] = error.with_traceback(None)
                continue

            needed = chunk
            if not array.filters:  # with no codec, a part of a chunk can be read alone
                needed_bytes = needed_bytes or _needed_bytes(read)
                first, end = needed_bytes[place]
                needed = Range(chunk.version, chunk.start + first, chunk.start + end)
            requests.append(_Request(read, place, chunk, [needed]))
        return requests

    def _is_mapped(self, array: StoredArray) -> bool:
        return self._may_map and bool(array.chunk_files) and array.path.os_path is not None

    def _map(self, attempt: ReadAttempt, read: _ArrayRead, place: int, chunk: Range) -> bool:
        """False if there is no room for another mapping."""
        file = self._files.open_resting(chunk.version)
        if file is None:
            return False
        read.addresses[place] = file.handle.address + chunk.start
        attempt.depend_on(read.indices, files=(file,))
        return True

    def _narrow_to_blosc_blocks(self, requests: list[_Request]) -> list[_Request]:
        """Of large Blosc chunks, fetch the headers, and then request only the needed blocks."""
        narrowed = []
        candidates = []
        for request in requests:
            if _is_worth_narrowing(request):
                candidates.append(request)
            else:
                narrowed.append(request)

        header_ranges = []
        for request in candidates:
            version, start, stop = request.chunk
            header_ranges.append(Range(version, start, min(stop, start + _BLOSC_HEADER_BYTES)))
        for request, header in zip(candidates, self._headers.fetch(header_ranges), strict=True):
            if isinstance(header, BaseException):
                request.read.locations[request.place] = header
            else:
                narrowed.append(_request_blosc_blocks(request, header))
        return narrowed

    def _fetch_requests(self, attempt: ReadAttempt, requests: Sequence[_Request]) -> None:
        """Fetch all at once, and note each chunk's address or error."""
        all_ranges = []
        for request in requests:
            all_ranges += request.ranges
        missed: set[FileVersion] = set()
        fetched = self._fetcher.fetch(all_ranges, missed)
        attempt.keep_alive(fetched)
        if isinstance(self._fetcher, CachingFetcher):
            attempt.hits += _list_hits(requests, missed)

        answers = iter(fetched)
        for read, place, chunk, ranges, buffer in requests:
            if buffer is not None:
                attempt.keep_alive(buffer)
                read.addresses[place] = address_of(buffer)
            for wanted in ranges:
                answer = next(answers)
                start_in_chunk = wanted.start - chunk.start
                if isinstance(answer, BaseException):
                    read.locations[place] = answer
                elif buffer is None:
                    read.addresses[place] = address_of(answer) - start_in_chunk
                else:
                    buffer[start_in_chunk : start_in_chunk + len(answer)] = answer


def _list_hits(requests: Sequence[_Request], missed: set[FileVersion]) -> list[Array]:
    """For each array: the hyperslabs for which no file was `missed`."""
    is_place_missed: dict[int, tuple[_ArrayRead, Array]] = {}
    for read, place, chunk, _, _ in requests:
        if id(read) not in is_place_missed:
            is_place_missed[id(read)] = (read, np.zeros(len(read.chunks), bool))
        is_place_missed[id(read)][1][place] = chunk.version in missed
    hits = []
    for read, is_missed in is_place_missed.values():
        is_hit = np.ones(len(read.indices), bool)
        is_hit[read.selections["hyperslab"][is_missed[read.place_of_selection]]] = False
        hits.append(read.indices[is_hit])
    return hits


def _require_plausible_size(array: StoredArray, chunk: Range) -> None:
    size = chunk.stop - chunk.start
    if array.filters:
        is_plausible = 0 < size < _MAX_STORED_CHUNK
    else:
        is_plausible = not array.chunks or size == array.chunk_bytes
    if not is_plausible:
        raise Unreadable(
            f"a chunk in {chunk.version.path} has the wrong size, {size:,} bytes. "
            "It is damaged: copy it again."
        )


def _needed_bytes(read: _ArrayRead) -> list[tuple[int, int]]:
    """For each chunk: the first of its bytes that any selection needs, and their end."""
    first_bytes = read.selections["first_byte"]
    firsts = np.full(len(read.chunks), np.iinfo(np.int64).max)
    ends = np.zeros(len(read.chunks), np.int64)
    np.minimum.at(firsts, read.place_of_selection, first_bytes)
    np.maximum.at(ends, read.place_of_selection, first_bytes + read.selections["span"])
    return list(zip(firsts.tolist(), ends.tolist(), strict=True))


def _is_worth_narrowing(request: _Request) -> bool:
    read = request.read
    if not is_fetched_in_blosc_blocks(read.array) or read.skipped_filters[request.place]:
        return False
    needed = int(read.selections_in(request.place)["span"].sum())
    return needed < _MAX_SHARE_IN_BLOCKS * read.array.chunk_bytes


def _request_blosc_blocks(request: _Request, header: Array) -> _Request:
    """The request for just the blocks that the selections lie in, if the header tells which."""
    version, start, stop = request.chunk
    selections = request.read.selections_in(request.place)
    first_bytes = selections["first_byte"]
    ends = first_bytes + selections["span"]
    blocks = blosc.stored_ranges(header, stop - start, first_bytes, ends)
    if blocks is None:
        return request
    buffer = np.empty(stop - start, np.uint8)
    buffer[: len(header)] = header
    ranges = [Range(version, start + first, start + end) for first, end in blocks.tolist()]
    return request._replace(ranges=ranges, buffer=buffer)


def _supply(attempt: ReadAttempt, read: _ArrayRead) -> None:
    """Give each selection its address, and hand them to the kernel. Fail those with none."""
    stored_sizes = [0] * len(read.chunks)  # 0 for those that give the fill value
    for place, location in enumerate(read.locations):
        if isinstance(location, Range):
            stored_sizes[place] = location.stop - location.start
        elif location is not None:
            attempt.fail(read.indices[read.selections_in(place)["hyperslab"]], location)

    selections = read.selections
    sizes = np.array(stored_sizes, np.int64)[read.place_of_selection]
    addresses = np.array(read.addresses, np.int64)[read.place_of_selection]
    is_written = sizes != 0
    if read.array.filters:
        selections["skipped_filters"] = read.skipped_filters[read.place_of_selection]
    else:
        addresses += selections["first_byte"]
        sizes = selections["span"]
    selections["is_written"] = is_written
    selections["offset"] = np.where(is_written, addresses, 0)
    selections["size"] = sizes

    bounds = selections["hyperslab"].searchsorted(np.arange(len(read.indices) + 1))
    first_addresses = address_of(selections) + bounds[:-1] * ChunkSelection.dtype.itemsize
    attempt.supplies["selections"][read.indices] = first_addresses
    attempt.supplies["num_selections"][read.indices] = bounds[1:] - bounds[:-1]
    attempt.keep_alive(selections)
    attempt.supply(read.indices, read.descriptor)
