"""Finds each box a place to come from: the RAM cache, its file or a copy, or a slow read."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import log
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read import holders
from dali_cosmo._read.attempt import Attempt
from dali_cosmo._read.chunk_versions import ChunkVersions
from dali_cosmo._read.concurrency import Concurrency
from dali_cosmo._read.faults import Faults
from dali_cosmo._read.holders import HeldArray
from dali_cosmo._read.kernel.convert import conversion
from dali_cosmo._read.ram_cache import RamCache
from dali_cosmo._read.ranges import Ranges, is_ranged
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._read.shortcuts import Shortcuts
from dali_cosmo._read.slow import Gathered, Libraries
from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._storage.cache.block_cache import BlockCache
from dali_cosmo._storage.cache.disk_cache import DiskCache
from dali_cosmo._storage.cache.quota import CacheQuota
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.fetch import Fetcher
from dali_cosmo._storage.open_files import OpenFile, OpenFiles
from dali_cosmo._storage.versions import FileVersion

ReadAs = np.dtype[Any] | None  # None: the stored bits, not unpacked
ReadStored = Callable[..., Faults]  # takes boxes, their patches, and perhaps `may_cache`


def is_converted(array: StoredArray, dtype: ReadAs) -> bool:
    return dtype is not None and (array.dtype != dtype or array.packing is not None)


def needs_python(array: StoredArray, dtype: ReadAs) -> bool:
    """This also compiles the array's conversion, so ask it before the threads do."""
    is_in_numpy = (
        is_converted(array, dtype) and conversion(array.packing, array.dtype, dtype) is None
    )
    return is_in_numpy or bool(obstacle_of(array))


class Supplier:
    def __init__(
        self,
        arrays: Sequence[StoredArray],
        files: OpenFiles,
        concurrency: Concurrency,
        cache: str | None,
        cache_size: int | None,
        ledger: ChunkVersions,
    ) -> None:
        self._arrays, self._files, self.libraries = arrays, files, Libraries(files, ledger)
        self._ledger = ledger
        self.ram = _ram_cache(arrays) if cache == "ram" else None
        folder = (
            None if cache in (None, "ram") else CacheQuota(os.path.expanduser(cache), cache_size)
        )
        self._disk, self._is_mapped = DiskCache(folder) if folder else None, concurrency.is_mapped
        self._ranges: Ranges | None = None
        if concurrency.has_ranges:
            fetcher = Fetcher(concurrency.is_waiting, BlockCache(folder) if folder else None)
            self._ranges = Ranges(
                arrays, files, fetcher, ledger, may_map=not (concurrency.is_waiting or folder)
            )
        self._unplaced: dict[int, HeldArray] = {}

    def supply(
        self, attempt: Attempt, dtype: ReadAs, may_cache: bool, most_files: float, read: ReadStored
    ) -> None:
        """One sample may lie in over `most_files`, if it is virtual. The others are gathered."""
        numbers, files = attempt.hyperslabs["holder"], set()
        shortcuts = self._files.notes.get(_key_of(dtype))
        if not len(left := numbers[shortcuts.supply(attempt)] if shortcuts else numbers):
            return
        ranged: list[tuple[int, Array]] = []
        changes = (left[1:] != left[:-1]).nonzero()[0]
        for number in dict.fromkeys([*left[changes].tolist(), int(left[-1])]):
            array, which = self._arrays[number], (numbers == number).nonzero()[0]
            try:
                is_plain = not is_converted(array, dtype)
                how = None if is_plain else conversion(array.packing, array.dtype, dtype)
                if how is not None:
                    attempt.convert(how, which)
                is_for_kernel = is_plain or how is not None
                if is_for_kernel and may_cache and (ram := self.ram):
                    which = self._from_ram(ram, attempt, number, which, read)
                if not len(which):
                    continue
                is_for_kernel &= not obstacle_of(array)
                if is_for_kernel and self._ranges and is_ranged(array, self._is_mapped):
                    ranged.append((number, which))
                    continue
                files.add(array.file_versions[0].path)
                if is_for_kernel and len(files) <= most_files:
                    file = self._from_file(attempt, number, which)
                    if (
                        file.resting
                        and array.file_versions == (file.file_version,)
                        and not (self.ram or self._disk)
                    ):
                        self._shortcuts(dtype).add(number, file, file.notes[number], how)
                else:
                    self._gathered(attempt, number, which, dtype, read)
            except (Unreadable, *LIBRARY_ERRORS) as error:
                attempt.fail(which, error)
        if ranged and self._ranges:
            self._ranges.supply(attempt, ranged)
            attempt.has_waited_elsewhere = True

    def drop_failed_copies(self, attempt: Attempt) -> bool:
        """True if a fault lay in a local copy, so that its original is worth a try."""
        failed = (
            set(attempt.hyperslabs["holder"][list(attempt.faults)].tolist()) & attempt.copied.keys()
        )
        for number in failed if self._disk else ():
            self._disk.forget(attempt.copied[number])  # type: ignore[union-attr]
        return bool(failed)

    def close(self) -> None:
        if self._disk:
            self._disk.close()
        self.ram, self._ranges, self._unplaced = None, None, {}

    def _from_file(self, attempt: Attempt, number: int, which: Array) -> OpenFile:
        array = self._arrays[number]
        shift = int(not (array.offset or array.chunks or array.mappings is not None))
        if (unplaced := self._unplaced.get(number)) is None:
            table = self._ledger.table_of(array)
            table = table + 1 if shift else table
            unplaced = holders.unplaced(number, array, array.chunks, table, array.filters)
            self._unplaced[number] = unplaced
        file = self._files.file(self._home(attempt, number))
        if number not in file.notes:
            file.notes.setdefault(
                number, unplaced.in_file(file.handle, file.file_version.size, shift)
            )
        self._files.check_if_due(array.file_versions)
        attempt.files.setdefault(file, []).append(which)
        attempt.take_from(file.notes[number], which)
        return file

    def _shortcuts(self, dtype: ReadAs) -> Shortcuts:
        notes, key = self._files.notes, _key_of(dtype)
        found: Shortcuts = notes.get(key) or notes.setdefault(key, Shortcuts(len(self._arrays)))
        return found

    def _from_ram(
        self, ram: RamCache, attempt: Attempt, number: int, which: Array, read: ReadStored
    ) -> Array:
        """Serve boxes from the RAM cache, and give back those that it has no copy of."""
        held, left = which, which[:0]
        if not ram.is_complete(number):
            uncached = functools.partial(read, may_cache=False)
            is_held = ram.take_in(number, attempt.hyperslabs[which], uncached)
            held, left = which[is_held], which[~is_held]
            attempt.has_waited_elsewhere = True
        if len(held):
            array = self._arrays[number]
            self._files.check_if_due(array.file_versions + array.other_file_versions)
            attempt.take_from(ram.held(number), held)
        return left

    def _gathered(
        self, attempt: Attempt, number: int, which: Array, dtype: ReadAs, read: ReadStored
    ) -> None:
        array = self._arrays[number]
        gathered = Gathered(attempt.hyperslabs[which], array)
        if obstacle_of(array) and not is_converted(array, dtype):
            self._files.check_if_due(array.file_versions)
            home = (
                self._home(attempt, number) if array.is_self_contained else array.file_versions[0]
            )
            faults = gathered.fill_by_library(functools.partial(self.libraries.read, array, home))
            home.check()  # HDF5 reads zeros from a file that was cut short
        else:
            faults = gathered.fill_by_kernel(read)
            faults = faults if dtype is None else gathered.convert(dtype) | faults
        attempt.faults |= {int(which[place]): fault for place, fault in faults.items()}
        attempt.replace(which, gathered.hyperslabs())
        attempt.take_from(holders.flat(gathered.values), which)

    def _home(self, attempt: Attempt, number: int) -> FileVersion:
        """The file that holds the bytes, or its local copy."""
        home = self._arrays[number].file_versions[0]
        if self._disk and not scheme_of(home.path) and (copy := self._disk.copy_of(home)):
            attempt.copied[number] = home
            return copy
        return home


def _key_of(dtype: ReadAs) -> str:
    return "" if dtype is None else dtype.str  # NumPy takes None to equal float64


def _ram_cache(arrays: Sequence[StoredArray]) -> RamCache | None:
    try:
        return RamCache(arrays)
    except (OSError, OverflowError) as error:  # such as a limit on the address space
        log.warning("cache='ram' cannot be set up: %s. All is read from the files.", error)
        return None
