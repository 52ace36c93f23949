"""Makes a slice ready for a kernel: opens and checks its files, and serves it from the caches.

Some data a kernel cannot read: datasets that need h5py, and rare number types that must be cast.
Python first reads these into memory, in the window's number type.
"""

import collections
import functools
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, address_of, integers
from dali_cosmo._errors import log
from dali_cosmo._formats import libhdf5, through_h5py
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._formats.files import (
    H5PY_ERRORS,
    RETRY_PAUSES,
    Stamp,
    Unreadable,
    explained,
    is_passing,
    open_file,
)
from dali_cosmo._formats.stored_array import RANK, StoredArray, padded
from dali_cosmo._formats.virtual import mosaic_of
from dali_cosmo._machine import is_remote
from dali_cosmo._native.libc import new_semaphore
from dali_cosmo._read import faults
from dali_cosmo._read.boxes import Reads, in_sources, one_box
from dali_cosmo._read.codecs import capacity_for, decoder
from dali_cosmo._read.disk_cache import DiskCache
from dali_cosmo._read.faults import Faults
from dali_cosmo._read.kernel import Work, read_slice
from dali_cosmo._read.open_files import OpenFiles, RawFile
from dali_cosmo._read.ram_cache import RamCache
from dali_cosmo._read.tables import (
    TILE,
    WAITS,
    Scratch,
    Source,
    flat_source,
    new_scratch,
    source_of,
)
from dali_cosmo._read.unpack import Conversion, conversion

READS_IN_FLIGHT = 64
_DECODING_BYTES_IN_FLIGHT = 2**29

ReadAs = np.dtype[Any] | None  # None: the stored bits, not unpacked


class Attempt:
    def __init__(self, work: Work) -> None:
        self.work = work
        self.faults: Faults = {}
        self.copied: dict[int, Stamp] = {}  # by array: the original file, if a local copy was read
        self.files: dict[RawFile, list[Array]] = {}  # with the boxes that are read from each
        self._held: list[object] = []

    def use(self, source: Source, boxes: Array) -> None:
        self.work.sources[boxes] = source.address
        self._held.append(source)

    def check_files(self) -> None:
        """Fail every box whose file has changed, whatever the kernel made of it."""
        for file, boxes in self.files.items():
            try:
                file.check()
            except (Unreadable, OSError) as error:
                failed = np.concatenate(boxes).tolist()
                self.faults |= dict.fromkeys(failed, error.with_traceback(None))

    def convert(self, how: Conversion, boxes: Array) -> None:
        self.work.conversions[boxes] = how.address
        self._held.append(how)


class Reader:
    """Thread-safe. At most `threads` callers decode or transform at once; more may wait on I/O."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        threads: int = 1,
        cache: str | None = None,
        mmap: bool | None = None,
    ) -> None:
        self.arrays, self.threads = arrays, threads
        self.files = OpenFiles(mmap)
        self.ram = _ram_cache(arrays) if cache == "ram" else None
        self._disk = DiskCache(os.path.expanduser(cache)) if cache not in (None, "ram") else None
        self._sources: dict[int, Source] = {}
        self.is_stopping = False
        self._permits = new_semaphore(threads)
        self._scratches: collections.deque[Scratch] = collections.deque()
        self._capacity = capacity_for(largest := max(map(_decoded_bytes, arrays)))
        if largest:
            decoder()  # compile now, rather than on a reading thread
        self.mosaics = {
            number: (mosaic, array.mappings)
            for number, array in enumerate(arrays)
            if array.mappings is not None and (mosaic := mosaic_of(array.mappings))
        }
        # While reads wait for storage, batches are cut into more slices, to overlap the waits.
        self.is_waiting = not _would_map(arrays[0]) if mmap is None else not mmap
        self.is_mapped = not self.is_waiting or cache is not None  # a cache soon acts as if mapped
        room = min(self.files.capacity, _DECODING_BYTES_IN_FLIGHT // (4 * self._capacity))
        self.workers = max(threads, min(READS_IN_FLIGHT, room)) if self.is_waiting else threads
        self.most_slices = max(threads, self.workers // 2)
        paths: dict[str, int] = {}
        self.file_of = integers([paths.setdefault(a.stamps[0].path, len(paths)) for a in arrays])
        are_many = len(paths) > self.files.capacity
        self.files_per_slice = max(1, self.files.capacity // self.workers) if are_many else None

    def files_in(self, reads: Reads) -> set[int]:
        return set(self.file_of[reads["holder"]].tolist())

    def needs_python(self, array: StoredArray, dtype: ReadAs) -> bool:
        """This also compiles the array's conversion, so ask it before the threads do."""
        is_in_numpy = is_converted(array, dtype) and not conversion(
            array.packing, array.dtype, dtype
        )
        return is_in_numpy or array.route.name == "h5py"

    def attempts(
        self, reads: Reads, tiles: Array, dtype: ReadAs, may_cache: bool = True, checks: bool = True
    ) -> Iterator[Attempt]:
        """Yield an attempt to run a kernel on, and more after transient faults. The last counts.

        Without `checks`, the caller must check the `files` of an attempt that had no fault.
        """
        try:
            scratch = self._scratches.pop()
        except IndexError:
            scratch = new_scratch(self._capacity, address_of(self._permits))
        for pause in (*RETRY_PAUSES, None):
            sources, conversions, status, chunks = np.zeros((4, len(reads)), np.int64)
            # `repeat` copies whole records, several times as fast as `copy`.
            attempt = Attempt(
                Work(reads.repeat(1), sources, conversions, status, chunks, tiles, scratch)
            )
            waits = scratch.counts[WAITS]
            self._prepare(attempt, dtype, may_cache)
            yield attempt
            attempt.faults |= faults.of_kernel(attempt.work, self.arrays)
            if checks or attempt.faults:
                attempt.check_files()
            if len(reads) and not (self.ram and may_cache):  # the cache reads files itself
                self.is_waiting = bool(scratch.counts[WAITS] > waits)
            if not attempt.faults or pause is None or not self._mend(attempt, pause):
                break
        self._scratches.append(scratch)

    def read(self, reads: Reads, tiles: Array, dtype: ReadAs, may_cache: bool = True) -> Faults:
        """Copy boxes into their tiles."""
        for attempt in self.attempts(reads, tiles, dtype, may_cache):
            read_slice(attempt.work, False)
        return attempt.faults

    def read_cells(
        self, number: int, cells: Sequence[range], out: Array, may_cache: bool = True
    ) -> None:
        """Fill `out` from one array, or raise `Unreadable`."""
        tile = np.zeros(1, TILE)
        tile["address"], tile["strides"] = address_of(out), padded(out.strides, 0)
        reads = in_sources(one_box(number, cells), self.mosaics)
        dtype = None if out.dtype == self.arrays[number].dtype else out.dtype
        for fault in self.read(reads, tile, dtype, may_cache).values():
            raise Unreadable(explained(fault))

    def close(self) -> None:
        if self._disk:
            self._disk.close()
        self.ram, self._sources, self._scratches = None, {}, collections.deque(maxlen=0)
        self.files.clear()

    def _prepare(self, attempt: Attempt, dtype: ReadAs, may_cache: bool) -> None:
        holders, files = attempt.work.reads["holder"], set()
        for number in dict.fromkeys(holders.tolist()):
            array, boxes = self.arrays[number], (holders == number).nonzero()[0]
            try:
                is_plain = not is_converted(array, dtype)
                if how := None if is_plain else conversion(array.packing, array.dtype, dtype):
                    attempt.convert(how, boxes)
                if (is_plain or how) and may_cache and (ram := self.ram):
                    boxes = self._from_ram(ram, attempt, number, boxes)
                if not len(boxes):
                    continue
                files.add(array.stamps[0].path)
                # One sample may lie in more files than can be open, if its dataset is virtual.
                is_crowded = self.files_per_slice and len(files) > self.files_per_slice + 1
                if is_crowded or self.needs_python(array, dtype):
                    self._in_python(attempt, number, boxes, dtype)
                else:
                    self._from_file(attempt, number, boxes)
            except (Unreadable, *H5PY_ERRORS) as error:
                attempt.faults |= dict.fromkeys(boxes.tolist(), error.with_traceback(None))

    def _from_ram(self, ram: RamCache, attempt: Attempt, number: int, boxes: Array) -> Array:
        """Serve boxes from the RAM cache, and give back those that it has no copy of."""
        held, left = boxes, boxes[:0]
        if ram.is_complete(number):
            self.is_waiting = False
        else:
            read = functools.partial(self.read_cells, may_cache=False)
            is_held = ram.take_in(number, attempt.work.reads[boxes], read)
            held, left = boxes[is_held], boxes[~is_held]
        if len(held):
            self.files.check_if_due(self.arrays[number].stamps + self.arrays[number].other_stamps)
            attempt.use(ram.source(number), held)
        return left

    def _from_file(self, attempt: Attempt, number: int, boxes: Array) -> None:
        array = self.arrays[number]
        if number not in self._sources:
            self._sources[number] = source_of(number, array, array.chunks, chunk_table(array), True)
        source, file = self.files.source(self._home(attempt, number), self._sources[number])
        self.files.check_if_due(array.stamps)
        attempt.files.setdefault(file, []).append(boxes)
        attempt.use(source, boxes)

    def _home(self, attempt: Attempt, number: int) -> Stamp:
        """The file that holds the bytes, or its local copy."""
        home = self.arrays[number].stamps[0]
        if self._disk and (copy := self._disk.copy_of(home)):
            attempt.copied[number] = home
            return copy
        return home

    def _in_python(self, attempt: Attempt, number: int, boxes: Array, dtype: ReadAs) -> None:
        """Read these boxes end to end into a new buffer, and make that buffer their source."""
        array, reads = self.arrays[number], attempt.work.reads[boxes]
        sizes = reads["count"][:, ::-1].cumprod(1)[:, ::-1]
        starts, strides = sizes[:, 0].cumsum() - sizes[:, 0], sizes // reads["count"]
        values = np.empty(sizes[:, 0].sum(), array.dtype)
        if not is_converted(array, dtype) and array.route.name == "h5py":
            found = self._through_h5py(attempt, number, reads, np.split(values, starts[1:]))
        else:
            tiles, apart = np.zeros(len(reads), TILE), reads.copy()
            tiles["address"] = address_of(values) + starts * values.itemsize
            tiles["strides"] = strides * values.itemsize
            apart["tile"], apart["fills"], apart["corner"] = np.arange(len(reads)), range(RANK), 0
            apart["repeats"] = 1
            found = self.read(apart, tiles, None)
            if dtype is not None:
                values = array.packing.unpacked(values) if array.packing else values
                values, strays = faults.converted(values, dtype, starts)
                found = strays | found
        attempt.faults |= {int(boxes[place]): fault for place, fault in found.items()}
        reads["start"], reads["step"] = 0, strides
        reads["start"][:, -1] = starts
        attempt.work.reads[boxes], attempt.work.conversions[boxes] = reads, 0
        attempt.use(flat_source(values), boxes)

    def _through_h5py(
        self, attempt: Attempt, number: int, reads: Reads, outs: Sequence[Array]
    ) -> Faults:
        array = self.arrays[number]
        found: Faults = {}
        self.files.check_if_due(array.stamps)
        home = self._home(attempt, number) if array.is_self_contained else array.stamps[0]
        own = slice(RANK - len(array.shape), None)
        for place, (box, flat) in enumerate(zip(reads, outs, strict=True)):
            axes = zip(*(box[key][own].tolist() for key in ("start", "step", "count")), strict=True)
            cells = [range(at, at + (count - 1) * step + 1, step) for at, step, count in axes]
            out = flat.reshape(box["count"][own])
            try:
                self._read_box(array, home, cells, out)
            except (Unreadable, *H5PY_ERRORS) as error:
                found[place] = error.with_traceback(None)
        home.check()  # HDF5 reads zeros from a file that was cut short
        return found

    def _read_box(
        self, array: StoredArray, home: Stamp, cells: Sequence[range], out: Array
    ) -> None:
        # An open virtual dataset never closes the source files it has read, so it is not kept open.
        kept = self.files.dataset(home, array.name) if array.is_self_contained else None
        with libhdf5.lock:
            if self.is_stopping:  # checked under the lock, since the wait for it may take seconds
                raise Unreadable("the loader was closed.")
            if kept is not None:
                through_h5py.read(array, kept, cells, out)
                return
            with open_file(array.path) as file:
                through_h5py.read(array, through_h5py.open_dataset(file, array.name), cells, out)

    def _mend(self, attempt: Attempt, pause: float) -> bool:
        """Prepare a retry by dropping local copies or closing files. False if neither can help."""
        failed = set(attempt.work.reads["holder"][list(attempt.faults)].tolist())
        if self._disk and (copied := failed & attempt.copied.keys()):
            for number in copied:
                self._disk.forget(attempt.copied[number])
            return True
        if not any(map(is_passing, attempt.faults.values())):
            return False
        self.files.clear()
        time.sleep(pause)
        return True


def is_converted(array: StoredArray, dtype: ReadAs) -> bool:
    return dtype is not None and (array.dtype != dtype or array.packing is not None)


def _ram_cache(arrays: Sequence[StoredArray]) -> RamCache | None:
    try:
        return RamCache(arrays)
    except (OSError, OverflowError) as error:  # such as a limit on the address space
        log.warning("cache='ram' cannot be set up: %s. All is read from the files.", error)
        return None


def _decoded_bytes(array: StoredArray) -> int:
    return array.chunk_bytes if array.filters and array.route.name == "chunked" else 0


def _would_map(array: StoredArray) -> bool:
    try:
        return not is_remote(os.stat(array.stamps[0].path).st_dev)
    except OSError:  # the first read will report it
        return True
