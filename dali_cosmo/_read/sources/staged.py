"""The chunk source for `cache=folder`, which has the kernel read each file's copy there.

It first has the blocks under the hyperslabs fetched and checked, so the original is read only once.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._formats.absent_chunks import AbsentChunkWarning
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, on_stack
from dali_cosmo._read.attempt import ChunkSource, Descriptor, ReadAttempt
from dali_cosmo._read.kernel.records import ArrayDescriptor, ChunkSelection, Hyperslab
from dali_cosmo._read.kernel.selections import (
    locate,
    max_span_in,
    new_walk,
    next_selection,
    start_walk,
)
from dali_cosmo._read.planning.hyperslabs import Hyperslabs
from dali_cosmo._read.sources.descriptors import describe_as_stored, place_in_file
from dali_cosmo._storage.cache.copy import BLOCK_BYTES, Checked, Copy
from dali_cosmo._storage.cache.disk_cache import DiskCache
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.open_files import OpenFiles
from dali_cosmo._storage.retry import CopyLost
from dali_cosmo._storage.versions import Checkable

_USUAL_BLOCKS = 4  # under a hyperslab


class _SealCheck(NamedTuple):
    """Checks after a read that a copy is still what it was."""

    copy: Copy
    checked: Checked
    file: Checkable

    def check(self) -> None:
        self.copy.confirm(self.checked, self.file)


class _Wanted(NamedTuple):
    """What a task needs of one array."""

    number: int
    indices: Array
    copy: Copy
    checked: Checked  # as it was then
    unchecked: Array  # blocks, which may repeat


class StagedSource:
    """Reads arrays that lie in one file, local or remote, through the disk cache."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        cache: DiskCache,
        files: OpenFiles,
        warning: AbsentChunkWarning,
        *,
        uncached: ChunkSource,
        in_ranges: ChunkSource,
        max_files: int | None,
    ) -> None:
        """What the cache lacks is read from `uncached`, and what it has in part from `in_ranges`.

        That also takes the files beyond the `max_files` that a task may have open.
        """
        self._arrays = arrays
        self._cache = cache
        self._files = files
        self._warning = warning
        self._uncached = uncached
        self._in_ranges = in_ranges
        self._max_files = max_files or len(arrays)
        self._as_stored: dict[int, Descriptor] = {}
        _list_blocks.address()  # compile here, rather than on a reading thread

    def fetch(self, attempt: ReadAttempt, indices: Array) -> None:
        if attempt.avoids_caches:
            self._uncached.fetch(attempt, indices)
            return
        all_wanted = []
        lacking: dict[Copy, set[int]] = {}
        for number, array_indices in attempt.by_array(indices):
            try:
                wanted = self._find_wanted(attempt, number, array_indices)
            except (Unreadable, *LIBRARY_ERRORS) as error:
                attempt.fail(array_indices, error)
                continue
            all_wanted.append(wanted)
            if len(wanted.unchecked):
                lacking.setdefault(wanted.copy, set()).update(wanted.unchecked.tolist())
        were_fetched, errors = self._cache.obtain({c: sorted(b) for c, b in lacking.items()})
        if were_fetched:
            attempt.has_waited_in_source = True

        uncached = [indices[:0]]
        in_ranges = [indices[:0]]
        copies = set()
        for wanted in all_wanted:
            copies.add(wanted.copy)
            if len(copies) > self._max_files + 1:  # a task may begin in the file of the one before
                in_ranges.append(wanted.indices)
                continue
            checked = wanted.checked
            held = wanted.indices
            if len(wanted.unchecked) or not checked.version:
                checked = wanted.copy.checked
                is_held, has_any = self._find_held(attempt, wanted, checked)
                held = wanted.indices[is_held]
                if wanted.copy in errors:
                    attempt.fail(wanted.indices[~is_held], errors[wanted.copy])
                else:
                    in_ranges.append(wanted.indices[~is_held & has_any])
                    uncached.append(wanted.indices[~is_held & ~has_any])
            if len(held):
                self._supply(attempt, wanted._replace(indices=held, checked=checked))
                if wanted.copy not in were_fetched:
                    attempt.hits.append(held)

        for source, parts in ((self._uncached, uncached), (self._in_ranges, in_ranges)):
            if any(len(part) for part in parts):
                source.fetch(attempt, np.concatenate(parts))

    def list_blocks(
        self, number: int, hyperslabs: Hyperslabs, is_known: Array
    ) -> tuple[Array, Array]:
        """List the blocks under an array's hyperslabs that are not known, and each's hyperslab."""
        descriptor = self._describe(number)
        room = _USUAL_BLOCKS * len(hyperslabs)
        while True:
            pairs = np.empty((room, 2), np.int64)
            count = _list_blocks.call_keeping_gil(
                address_of(hyperslabs),
                len(hyperslabs),
                descriptor.address,
                address_of(is_known),
                address_of(pairs),
                room,
            )
            if count <= room:
                return pairs[:count, 0], pairs[:count, 1]
            room = count

    def _find_wanted(self, attempt: ReadAttempt, number: int, indices: Array) -> _Wanted:
        copy = self._cache.copy_of(self._arrays[number].file_versions[0])
        checked = copy.checked
        unchecked, _ = self.list_blocks(number, attempt.hyperslabs[indices], checked.blocks)
        return _Wanted(number, indices, copy, checked, unchecked)

    def _find_held(
        self, attempt: ReadAttempt, wanted: _Wanted, checked: Checked
    ) -> tuple[Array, Array]:
        """For each hyperslab: whether all its blocks are checked, and whether any is."""
        hyperslabs = attempt.hyperslabs[wanted.indices]
        blocks, owners = self.list_blocks(
            wanted.number, hyperslabs, _no_blocks(len(checked.blocks))
        )
        is_checked = checked.blocks[blocks]
        is_held = np.full(len(hyperslabs), checked.version is not None)
        is_held[owners[~is_checked]] = False
        has_any = np.zeros(len(hyperslabs), bool)
        has_any[owners[is_checked]] = True
        return is_held, has_any

    def _supply(self, attempt: ReadAttempt, wanted: _Wanted) -> None:
        number, indices, copy, checked, _ = wanted
        assert checked.version
        try:
            file = self._files.open(checked.version)
        except (Unreadable, OSError):
            copy.forget(checked)
            attempt.fail(indices, CopyLost())
            return
        descriptor: Descriptor | None = file.derived.get(number)
        if descriptor is None:
            descriptor = place_in_file(self._describe(number), file)
            file.derived[number] = descriptor
        attempt.supply(indices, descriptor)
        attempt.depend_on(indices, paths=self._arrays[number].file_versions)
        attempt.depend_on(indices, files=(_SealCheck(copy, checked, file),))
        doubt = functools.partial(self._doubt_blocks, number, attempt.hyperslabs, indices, checked)
        attempt.failure_handlers.append((indices, doubt))

    def _doubt_blocks(
        self, number: int, hyperslabs: Hyperslabs, indices: Array, checked: Checked
    ) -> CopyLost:
        """After a failed read: have its blocks checked again, and the original read instead."""
        blocks, _ = self.list_blocks(number, hyperslabs[indices], _no_blocks(len(checked.blocks)))
        checked.blocks[blocks] = False
        return CopyLost()

    def _describe(self, number: int) -> Descriptor:
        descriptor = self._as_stored.get(number)
        if descriptor is None:
            array = self._arrays[number]
            table = chunk_table(array, self._warning)
            descriptor = describe_as_stored(number, array, table, is_in_storage=False)
            self._as_stored[number] = descriptor
        return descriptor


@functools.lru_cache(16)
def _no_blocks(count: int) -> Array:
    return np.zeros(count, bool)


@Kernel
def _list_blocks(
    hyperslabs: Hyperslab,
    num_hyperslabs: int,
    array: ArrayDescriptor,
    known_address: int,
    pairs: Numbers,
    room: int,
) -> int:
    """Write (block, hyperslab) pairs as far as there is room, and count them all.

    Bytes that lie outside the file are left for the read kernel to report.
    """
    is_known = Numbers(known_address, np.uint8)
    walk = new_walk()
    selection = ChunkSelection(on_stack(ChunkSelection.dtype.itemsize))
    max_span = max_span_in(array, is_fetched=True)
    count = 0
    for index in range(num_hyperslabs):
        latest_block = -1
        has_more = start_walk(walk, hyperslabs[index], array, max_span)
        while has_more:
            has_more = next_selection(walk, selection, hyperslabs[index], array)
            locate(selection, array)
            is_inside = 0 <= selection.offset <= array.file_size - selection.size
            if selection.size <= 0 or not is_inside:
                continue
            last_block = (selection.offset + selection.size - 1) // BLOCK_BYTES
            for block in range(selection.offset // BLOCK_BYTES, last_block + 1):
                if block != latest_block and not is_known[block]:
                    if count < room:
                        pairs[2 * count] = block
                        pairs[2 * count + 1] = index
                    count += 1
                latest_block = block
    return count
