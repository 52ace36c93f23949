"""The chunk source for what only h5py or zarr-python can read. It is the slow one."""

import contextlib
import functools
from collections.abc import Sequence

from dali_cosmo._arrays import Array
from dali_cosmo._formats.absent_chunks import AbsentChunkWarning
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.registry import format_of_array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.zarr.format import Zarr
from dali_cosmo._formats.zarr.versions import ChunkVersions
from dali_cosmo._read.attempt import ReadAttempt
from dali_cosmo._read.sources.gathered import GatheredValues
from dali_cosmo._read.sources.staged import file_to_read
from dali_cosmo._storage.cache.stager import Stager
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.open_files import OpenFiles
from dali_cosmo._storage.versions import FileVersion


class LibrarySource:
    """Has each array's format read the hyperslabs into memory.

    It holds the format's lock meanwhile. That lets one thread into h5py, but many into zarr-python.
    """

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        files: OpenFiles,
        stager: Stager | None,
        chunk_versions: ChunkVersions,
        warning: AbsentChunkWarning,
    ) -> None:
        self._arrays = arrays
        self._files = files
        self._stager = stager
        self._chunk_versions = chunk_versions
        self._warning = warning
        self._is_stopped = False

    def fetch(self, attempt: ReadAttempt, indices: Array) -> None:
        for number, array_indices in attempt.by_array(indices):
            array = self._arrays[number]
            version = array.file_versions[0]  # any others are files that link to this one
            is_one_local_file = not array.chunk_files and version.path.os_path is not None
            if self._stager and is_one_local_file and array.is_self_contained:
                # Its copy in the disk cache, if that is complete
                version = file_to_read(self._stager, version, attempt, array_indices)
            if array.needs_library_because == "never written":  # an HDF5 dataset with no bytes
                self._warning.note_unwritten(array)

            gathered = GatheredValues(attempt, array_indices, array)
            gathered.fill_by_calling(functools.partial(self._read, array, version))
            gathered.supply()
            # `paths` are checked only from time to time. The file that was read is checked by its
            # path after every read, since HDF5 reads zeros from a file cut short.
            attempt.depend_on(array_indices, files=(version,), paths=array.file_versions)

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
