"""The disk cache's sparse copy of one file.

    | block 0 | block 1 | ... | last block | checksum 0 | checksum 1 | ... |

Each block lies at the same offset as in the original, so the copy can be mapped, or opened by h5py.
Whoever holds a block's lock fetches it, and writes its checksum after it. Each loader compares the
two before it first uses a block, so it never reads what a killed rank or a damaged disk has left.

From then on the *seal* vouches for the block. That is the copy's modification time: a random second
before 2001, which we restore after each write. Any other write breaks it, and all is checked again.
"""

import contextlib
import errno
import math
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import deflate
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._os.range_locks import RangeLocks
from dali_cosmo._storage.cache.originals import Originals
from dali_cosmo._storage.cache.quota import CacheQuota, note_use
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.retry import CopyLost
from dali_cosmo._storage.stores.local import LOCAL
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import Checkable, FileVersion

BLOCK_BYTES = 2**20
PATIENCE_SECONDS = 60  # with another rank's lock; it may have been suspended

_CHECKSUM_BYTES = 8
_IS_WRITTEN = 1 << 32  # in each checksum, so that none looks like a hole in the file
_LAST_SEAL_SECOND = 10**9
_PASSING_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_WRITE_LOCK = 2**62  # byte b is block b's lock, and this one is held while the seal is off


class Checked:
    """The blocks that were found right under one seal."""

    def __init__(self, version: FileVersion | None, num_blocks: int, inode: int = 0) -> None:
        self.version = version  # of the copy; None until it has been opened
        self.inode = inode
        self.blocks = np.zeros(num_blocks, bool)


class Copy:
    """One loader's view of a copy, which need not exist yet. Thread-safe."""

    def __init__(
        self, original: FileVersion, path: Path, quota: CacheQuota, originals: Originals
    ) -> None:
        self.original = original
        self.path = path
        self.num_blocks = math.ceil(original.size / BLOCK_BYTES)
        self.checked = Checked(None, self.num_blocks)
        self.is_absent = np.zeros(self.num_blocks, bool)  # and will stay so, as the cache is full
        self._size = original.size + self.num_blocks * _CHECKSUM_BYTES
        self._quota = quota
        self._originals = originals

    def obtain(self, blocks: Sequence[int], should_check: bool) -> tuple[list[int], bool]:
        """Fetch those of some blocks that the copy lacks, as far as there is room.

        Returns those that someone else is at, and whether any was fetched. Without `should_check`,
        a block with a checksum counts as there. It raises only the errors of the original.
        """
        try:
            locks = self._open(create=not self._quota.is_full)
        except OSError as error:
            self._give_up(blocks, error)
            return [], False
        with contextlib.closing(locks):
            busy = []
            missing = []
            try:
                checked = self._read_seal(locks)
                for block in blocks:
                    if checked.blocks[block]:
                        continue
                    if not locks.try_lock(block):
                        busy.append(block)
                    elif not self._has_block(locks, block, should_check):
                        missing.append(block)
                    elif should_check:
                        checked.blocks[block] = True
                reserved = self._reserve(locks, missing)
            except OSError as error:
                self._give_up(blocks, error)
                return [], False
            for run in split_into_runs(reserved):
                self._fetch(locks, run, checked)
        return busy, bool(reserved)

    def has_room_for_all(self) -> bool:
        return self._quota.could_hold(self._size)

    def read(self, start: int, stop: int) -> Array | None:
        """Read bytes whose blocks have been checked. None if some have not, or the copy is lost."""
        checked = self.checked
        if not checked.version or not checked.blocks[blocks_under(start, stop)].all():
            return None
        try:
            data, status = checked.version.path.fetch(start, stop)
            if status.modified != checked.version.modified:
                self.confirm(checked, checked.version)
        except OSError:
            self.forget(checked)
            return None
        if len(data) != stop - start:
            return None
        return data

    def confirm(self, checked: Checked, file: Checkable) -> None:
        """After a read from `file`, which is this copy: raise `CopyLost` if its seal is broken."""
        with contextlib.suppress(Unreadable, OSError):
            file.check()
            return
        try:  # the seal may be off for just a moment
            with (
                contextlib.closing(RangeLocks(self.path)) as locks,
                locks.holding(_WRITE_LOCK, PATIENCE_SECONDS),
            ):
                file.check()
        except (Unreadable, OSError):
            self.forget(checked)
            raise CopyLost from None

    def forget(self, checked: Checked) -> None:
        """Have all blocks checked again."""
        if self.checked is checked:
            self.checked = Checked(None, self.num_blocks)

    def discard(self, checked: Checked) -> None:
        """Delete the file that these blocks were in, so that it is not mended in place."""
        with contextlib.suppress(OSError):
            if self.path.stat().st_ino == checked.inode:
                self._quota.remove(self.path)

    def _open(self, create: bool) -> RangeLocks:
        if create and not self.path.exists():
            self._quota.remove_other_version(self.original.path, self.path)
        locks = RangeLocks(self.path, create)
        note_use(locks.file_descriptor)
        return locks

    def _read_seal(self, locks: RangeLocks) -> Checked:
        """Give the checked blocks of the file that is open, which are none if its seal is new."""
        checked = self.checked
        status = os.fstat(locks.file_descriptor)
        if checked.version and checked.version.modified == status.st_mtime_ns:
            return checked
        with self._unsealed(locks) as seal:
            checked = self.checked
            if not checked.version or checked.version.modified != seal:
                version = FileVersion(StorePath(LOCAL, str(self.path)), self._size, seal, 0)
                checked = Checked(version, self.num_blocks, status.st_ino)
                self.checked = checked
        return checked

    @contextlib.contextmanager
    def _unsealed(self, locks: RangeLocks) -> Iterator[int]:
        """Let the caller write, and then restore the seal. It is new if the old one was broken."""
        descriptor = locks.file_descriptor
        with locks.holding(_WRITE_LOCK, PATIENCE_SECONDS):
            status = os.fstat(descriptor)
            seal = status.st_mtime_ns
            if seal >= _LAST_SEAL_SECOND * 10**9 or status.st_size != self._size:
                seal = secrets.randbelow(_LAST_SEAL_SECOND) * 10**9
                os.ftruncate(descriptor, self._size)
            try:
                yield seal
            finally:
                os.utime(descriptor, ns=(time.time_ns(), seal))

    def _has_block(self, locks: RangeLocks, block: int, should_check: bool) -> bool:
        descriptor = locks.file_descriptor
        checksum = os.pread(descriptor, _CHECKSUM_BYTES, self._checksum_extent(block).start)
        if not any(checksum) or not should_check:
            return any(checksum)
        extent = self._extent(block)
        return checksum == _checksum_of(os.pread(descriptor, len(extent), extent.start))

    def _reserve(self, locks: RangeLocks, blocks: list[int]) -> list[int]:
        """Take the room for as many of these blocks as there is any for."""
        if not blocks:
            return []
        if self._quota.is_full:
            self._do_without(blocks)
            return []
        with self._unsealed(locks):
            for count, block in enumerate(blocks):
                extents = [self._extent(block), self._checksum_extent(block)]
                try:
                    self._quota.reserve(locks.file_descriptor, extents)
                except OSError as error:
                    self._give_up(blocks[count:], error)
                    return blocks[:count]
        return blocks

    def _fetch(self, locks: RangeLocks, run: list[int], checked: Checked) -> None:
        """Fetch neighbouring blocks in one read."""
        start = self._extent(run[0]).start
        data = self._originals.fetch(self.original, start, self._extent(run[-1]).stop).data
        offsets = range(0, len(data), BLOCK_BYTES)
        checksums = b"".join(
            _checksum_of(data[offset : offset + BLOCK_BYTES]) for offset in offsets
        )
        try:
            self._quota.require_memory(len(data))  # again, since other ranks are writing too
            with self._unsealed(locks):
                _write_all(locks.file_descriptor, data, start)
                _write_all(
                    locks.file_descriptor,
                    memoryview(checksums),
                    self._checksum_extent(run[0]).start,
                )
        except OSError as error:
            self._give_up(run, error)
        else:
            checked.blocks[run] = True

    def _give_up(self, blocks: Sequence[int], error: OSError) -> None:
        if error.errno in _PASSING_ERRNOS:
            return
        if isinstance(error, TimeoutError):  # each of the others would wait as long
            blocks = range(self.num_blocks)
        self._quota.note_full(self.original.path, error)
        self._do_without(blocks)

    def _do_without(self, blocks: Sequence[int]) -> None:
        """Have these blocks read from the original, and leave no empty copy behind."""
        self.is_absent[list(blocks)] = True
        with contextlib.suppress(OSError):
            if self.path.stat().st_blocks == 0:
                self.path.unlink()

    def _extent(self, block: int) -> range:
        return range(block * BLOCK_BYTES, min((block + 1) * BLOCK_BYTES, self.original.size))

    def _checksum_extent(self, block: int) -> range:
        start = self.original.size + block * _CHECKSUM_BYTES
        return range(start, start + _CHECKSUM_BYTES)


def blocks_under(start: int, stop: int) -> slice:
    return slice(start // BLOCK_BYTES, math.ceil(stop / BLOCK_BYTES))


def split_into_runs(blocks: Sequence[int], longest: float = math.inf) -> list[list[int]]:
    """Split rising block numbers into runs of neighbours."""
    runs: list[list[int]] = []
    for block in blocks:
        if runs and runs[-1][-1] == block - 1 and len(runs[-1]) < longest:
            runs[-1].append(block)
        else:
            runs.append([block])
    return runs


def _checksum_of(data: bytes | memoryview) -> bytes:
    return (_IS_WRITTEN | int(deflate.crc32(data))).to_bytes(_CHECKSUM_BYTES, "little")


def _write_all(file_descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(file_descriptor, data, offset)
        data = data[count:]
        offset += count
