"""The chunk source for what only h5py or zarr-python can read. It is the slow one."""

import contextlib
import functools
from collections.abc import Sequence
from typing import NamedTuple

from dali_cosmo._arrays import Array
from dali_cosmo._formats.absent_chunks import AbsentChunkWarning
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.registry import format_of_array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.zarr.format import Zarr
from dali_cosmo._formats.zarr.versions import ChunkVersions
from dali_cosmo._read.attempt import ReadAttempt
from dali_cosmo._read.sources.gathered import GatheredValues
from dali_cosmo._storage.cache.copy import Checked, Copy
from dali_cosmo._storage.cache.disk_cache import DiskCache
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.open_files import OpenFiles
from dali_cosmo._storage.retry import CopyLost
from dali_cosmo._storage.traffic import Traffic
from dali_cosmo._storage.versions import FileVersion


class _UseOfCopy(NamedTuple):
    """A library's read from a copy in the disk cache."""

    copy: Copy
    checked: Checked
    version: FileVersion

    def check(self) -> None:
        """HDF5's handles on one file share what they have read, so a damaged copy must go."""
        try:
            self.copy.confirm(self.checked, self.version)
        except CopyLost:
            self.copy.discard(self.checked)
            raise

    def doubt(self) -> CopyLost:
        self.copy.forget(self.checked)
        return CopyLost()


class LibrarySource:
    """Has each array's format read the hyperslabs into memory.

    It holds the format's lock meanwhile. That lets one thread into h5py, but many into zarr-python.
    """

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        files: OpenFiles,
        disk_cache: DiskCache | None,
        chunk_versions: ChunkVersions,
        warning: AbsentChunkWarning,
        traffic: Traffic,
    ) -> None:
        self._arrays = arrays
        self._files = files
        self._disk_cache = disk_cache
        self._chunk_versions = chunk_versions
        self._warning = warning
        self._traffic = traffic
        self._is_stopped = False

    def fetch(self, attempt: ReadAttempt, indices: Array) -> None:
        for number, array_indices in attempt.by_array(indices):
            array = self._arrays[number]
            version = self._choose_file(attempt, array_indices, array)
            if array.needs_library_because == "never written":  # an HDF5 dataset with no bytes
                self._warning.note_unwritten(array)

            gathered = GatheredValues(attempt, array_indices, array)
            gathered.fill_by_calling(functools.partial(self._read, array, version))
            gathered.supply()
            attempt.depend_on(array_indices, paths=array.file_versions)

    def copy_of(self, array: StoredArray) -> Copy | None:
        """The copy in the disk cache that the library could open. It needs all of its blocks."""
        if not self._disk_cache or array.chunk_files or not array.is_self_contained:
            return None
        copy = self._disk_cache.copy_of(array.file_versions[0])
        if copy.original.path.os_path is None or not copy.has_room_for_all():
            return None
        return copy

    def _choose_file(self, attempt: ReadAttempt, indices: Array, array: StoredArray) -> FileVersion:
        """The array's file, or its copy. It is checked by its path after every read.

        That is needed since HDF5 reads zeros from a file that was cut short.
        """
        copy = self.copy_of(array)
        if copy and self._disk_cache and not attempt.avoids_caches:
            were_fetched: set[Copy] = set()
            if not copy.checked.blocks.all():
                were_fetched, _ = self._disk_cache.obtain({copy: range(copy.num_blocks)})
            checked = copy.checked
            if checked.version and checked.blocks.all():
                use = _UseOfCopy(copy, checked, checked.version)
                attempt.depend_on(indices, files=(use,))
                attempt.failure_handlers.append((indices, use.doubt))
                if not were_fetched:
                    attempt.hits.append(indices)
                return checked.version
        original = array.file_versions[0]  # any others are files that link to this one
        attempt.depend_on(indices, files=(original,))
        return original

    def stop(self) -> None:
        """Refuse every further read."""
        self._is_stopped = True

    def _read(
        self, array: StoredArray, version: FileVersion, cells: Sequence[range], out: Array
    ) -> None:
        self._require_running()
        format_class = format_of_array(array)
        open_file = self._kept_open(array, version, format_class)
        with format_class.lock:
            self._require_running()  # again, since the wait for the lock may take seconds
            if open_file:
                open_file.read(array, cells, out)
            else:
                with contextlib.closing(format_class(array.path)) as file:
                    file.read(array, cells, out)
        self._count(array, cells, out.nbytes, is_original=version == array.file_versions[0])

    def _count(
        self, array: StoredArray, cells: Sequence[range], nbytes: int, is_original: bool
    ) -> None:
        """A library does not say what it has read, so count the decoded size of those chunks."""
        if array.chunks:
            nbytes = array.chunk_bytes
            for axis_cells, length in zip(cells, array.chunks, strict=True):
                nbytes *= min(
                    len(axis_cells), axis_cells[-1] // length - axis_cells[0] // length + 1
                )
            self._traffic.bytes_decoded.add(nbytes)
        if is_original:
            self._traffic.bytes_fetched.add(nbytes)

    def _kept_open(
        self, array: StoredArray, version: FileVersion, format_class: type[Format]
    ) -> Format | None:
        """The array's file, kept open between reads.

        None for a virtual dataset, which would never close the source files that it has read.
        """
        if array.chunk_files:  # Zarr, where each chunk's file has a version of its own
            versions = self._chunk_versions.of_array(array)
            return self._files.keep(
                version, array.name, lambda: Zarr(array.path).pin_chunk_versions(array, versions)
            )
        if array.is_self_contained:
            return self._files.keep(version, array.name, lambda: format_class(version.path))
        return None

    def _require_running(self) -> None:
        if self._is_stopped:
            raise Unreadable("the loader was closed.")
