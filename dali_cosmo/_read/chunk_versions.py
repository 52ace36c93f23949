"""Which files hold a Zarr array's chunks, and in which versions."""

import contextlib
import math
import os

from dali_cosmo._arrays import Array
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._formats.stored_array import StoredArray, grid_of
from dali_cosmo._formats.zarr.versions import Versions, tell_of_absent_chunk
from dali_cosmo._sharing import digest
from dali_cosmo._storage.failures import RequestFailed
from dali_cosmo._storage.stores.registry import store_of
from dali_cosmo._storage.stores.store import Status
from dali_cosmo._storage.versions import FileVersion


class _FirstAbsence:
    """Tells of one absent chunk, although a thousand files may lack some."""

    has_told = False

    def __call__(self, chunk: str, array: str) -> None:
        if not self.has_told:
            self.has_told = True
            tell_of_absent_chunk(chunk, array)


class ChunkVersions:
    """The versions of every array's chunks, for a reader of data that was listed at `since`."""

    def __init__(self, since: int) -> None:
        self._since = since
        self._versions: dict[FileVersion, Versions] = {}
        self._on_absent = _FirstAbsence()

    def table_of(self, array: StoredArray) -> Array:
        """The `chunk_table` of an array that lies in one file."""
        table = chunk_table(array)
        if array.chunks and not self._on_absent.has_told and not table[:, 0].all():
            self.note_unwritten(array)
        return table

    def note_unwritten(self, array: StoredArray) -> None:
        self._on_absent(f"A chunk of {array.name} in {array.path}", f"{array.key}")

    def versions_of(self, array: StoredArray) -> Versions:
        if (found := self._versions.get(metadata := array.file_versions[0])) is None:
            assert array.chunk_files
            folder = array.chunk_files.folder
            new = Versions(metadata, folder, count_files(array), self._since, self._on_absent)
            found = self._versions.setdefault(metadata, new)
        return found


def count_files(array: StoredArray) -> int:
    """If all were written."""
    files = array.chunk_files
    assert files
    grid = [array.grid[axis] for axis in files.axes]
    return math.prod(grid_of(grid, files.shard) if files.shard else grid)


def written_files(array: StoredArray) -> dict[str, Status] | None:
    """Those of its chunks. None if they cannot be listed."""
    folder = os.path.dirname(array.file_versions[0].path)
    with contextlib.suppress(RequestFailed):
        if (store := store_of(folder)).can_list(folder):
            found = store.below(folder).items()
            return {path: own for path, own in found if path[-1].isdigit()}
    return None


def contents_of(array: StoredArray) -> tuple[object, ...]:
    """Differs once its values may. Zarr's chunks can change with no trace in the metadata."""
    if not array.chunk_files:
        return array.identity
    if (files := written_files(array)) is None:  # so nothing that was kept can be trusted
        return *array.identity, os.urandom(16).hex()
    return *array.identity, digest(sorted(files.items()))
