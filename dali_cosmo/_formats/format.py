"""The seam for kinds of file. A new format is one subclass, and a line in `formats.py`."""

import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from dali_cosmo._arrays import Array
from dali_cosmo._formats.declaration import Clues
from dali_cosmo._formats.packing import Unpacking
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.tables.table import Selection, Table
from dali_cosmo._formats.zarr.versions import Versions
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.versions import FileVersion

MOST_LABEL_BYTES = 2**30

_SIGNATURES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
    b"\x1f\x8b\x08": "is compressed with gzip, so it cannot be read in place. Run `gunzip` on it.",
    b"<!DOCTYPE": "is a web page, as a failed download leaves. Download it again.",
}


class DatasetInfo(NamedTuple):
    """A dataset, as `inspect` shows it."""

    path: str
    array: StoredArray | str  # or why it cannot be read
    shape: tuple[int, ...] = ()
    dtype: str = ""
    chunks: tuple[int, ...] = ()
    filters: tuple[str, ...] = ()
    clues: Clues = Clues()
    is_packed: bool = False


class Format:
    """An open file of one format. Its methods raise `Unreadable`.

    As they stand, they suit a file that is just one array or table, whose `name` is empty.
    """

    suffixes: ClassVar[tuple[str, ...]]
    has_paths: ClassVar[bool] = False
    library: ClassVar[str] = "its library"  # which does the slow `read`
    lock: ClassVar[Any] = threading.RLock()  # held while a thread is inside that

    def __init__(self, path: str) -> None:
        self.path, self.file_versions = (
            path,
            {path: FileVersion.of(path)},
        )  # of every file that is looked into

    def close(self) -> None:
        """Let go of the file now. Dropping the last reference does that too."""

    def paths(self, most_slashes: float = math.inf) -> Iterator[str]:
        """The paths inside the file. Those with more slashes may be left out."""
        raise Unreadable("is not HDF5, so it has no paths for `match`. Drop that key.")

    def array(self, name: str, unpacking: Unpacking) -> StoredArray:
        """Where a field's bytes are. Give it an `obstacle` if only `read` can get its values."""
        raise Unreadable("holds no array that a field could take. For bare numbers, add `raw`.")

    def table(self, name: str, selection: Selection, unpacking: Unpacking) -> Table:
        """A label's values."""
        raise Unreadable("holds no table that a label could take.")

    def attribute(self, path: str, selection: Selection) -> Table:
        raise Unreadable(f"is not HDF5, so it has no attribute {path!r}. Drop `attribute`.")

    def numbers_at(self, path: str) -> dict[str, bytes]:
        """For `inspect`: the attributes of a path that are single numbers."""
        return {}

    def walk(self) -> Iterator[DatasetInfo]:
        """For `inspect`: every dataset."""
        array = self.array("", Unpacking())
        yield DatasetInfo(array.name, array, array.shape, str(array.dtype))

    def chunk_table(self, array: StoredArray) -> Array:
        """For a chunked array that came without one: see `chunk_table.py`."""
        raise NotImplementedError

    def held(self, array: StoredArray, versions: Versions) -> "Format":
        """Itself, ready to `read` an array whose chunks are files, in these versions."""
        raise NotImplementedError

    def read(self, array: StoredArray, cells: Sequence[range], out: Array) -> None:
        """Fill `out` with cells that the read kernel cannot get."""
        raise NotImplementedError


def only_dataset(datasets: Iterable[DatasetInfo]) -> str:
    """The path of the one that is no coordinate. Empty if there are several, or none."""
    paths = (each.path for each in datasets if not each.clues.is_coordinate)
    first, *others = list(itertools.islice(paths, 2)) or [""]
    return "" if others else first


def known_by_its_start(start: bytes) -> str | None:
    """What is wrong with a file that is in none of our formats, if its first bytes tell."""
    causes = (cause for signature, cause in _SIGNATURES.items() if start.startswith(signature))
    return next(causes, None) if start else "is empty. Copy or write it again."
