"""The base class of all file formats. A new format is one subclass, and a line in `registry.py`."""

import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from dali_cosmo._arrays import Array
from dali_cosmo._errors import format_bytes
from dali_cosmo._formats.declaration import Clues
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.tables.table import ColumnSelection, Table
from dali_cosmo._storage.failures import Unreadable, explain_error
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion

MAX_LABEL_BYTES = 2**30  # a label is read whole, and kept in memory
FITS_SIGNATURE = b"SIMPLE  ="
SIGNATURE_BYTES = 64  # enough of a file's start for `diagnose_by_signature`

# What is often found in place of a data file, by its first bytes.
_DIAGNOSES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
    b"\x1f\x8b\x08": "is compressed with gzip, so it cannot be read in place. Run `gunzip` on it.",
    b"<!DOCTYPE": "is a web page, as a failed download leaves. Download it again.",
}


class DatasetInfo(NamedTuple):
    """A dataset, as `dali-cosmo inspect` lists it."""

    path: str
    array: StoredArray | str  # its description, or why it cannot be read
    shape: tuple[int, ...] = ()
    dtype: str = ""
    chunks: tuple[int, ...] = ()
    filters: tuple[str, ...] = ()
    clues: Clues = Clues()
    is_packed: bool = False


class Format:
    """An open file of one format.

    The methods raise `Unreadable`, whose text follows the file's path in the user's error. Their
    defaults suit a file that is just one array or table, for which `name` is empty.
    """

    suffixes: ClassVar[tuple[str, ...]]
    has_paths: ClassVar[bool] = False  # whether a file holds datasets by name
    library: ClassVar[str] = "its library"  # the name of what `read` reads through
    lock: ClassVar[Any] = threading.RLock()  # held while a thread is inside that library

    def __init__(self, path: StorePath) -> None:
        self.path = path
        # Every file that has been looked into. If one changes, what was found here is outdated.
        self.file_versions = {path: FileVersion.of(path)}

    def close(self) -> None:
        """Release the file. Dropping the last reference does that too."""

    def list_paths(self, most_slashes: float = math.inf) -> Iterator[str]:
        """List the paths inside the file. Those with over `most_slashes` may be left out."""
        raise Unreadable("has no named datasets, so no paths for `match`. Drop that key.")

    def array(self, name: str, unpacking: UnpackOptions) -> StoredArray:
        """Describe where a field's bytes are, and whether only `read` can decode them."""
        raise Unreadable("holds no array that a field could take. For bare numbers, add `raw`.")

    def table(self, name: str, selection: ColumnSelection, unpacking: UnpackOptions) -> Table:
        """Read a label's values from a dataset or a table."""
        raise Unreadable("holds no table that a label could take.")

    def attribute(self, path: str, selection: ColumnSelection) -> Table:
        """Read a label's values from an attribute, whose name is the last part of `path`."""
        raise Unreadable(
            f"has no attributes, so no {path!r}. Drop `attribute`, or write `dataset`."
        )

    def numeric_attributes(self, path: str) -> dict[str, bytes]:
        """Give the attributes of a group or dataset that are single numbers, for `inspect`.

        The bytes serve only to tell whether two files have the same value.
        """
        return {}

    def list_datasets(self) -> Iterator[DatasetInfo]:
        """List every dataset, for `inspect`."""
        array = self.array("", UnpackOptions())
        yield DatasetInfo(array.name, array, array.shape, str(array.dtype))

    def chunk_table(self, array: StoredArray) -> Array:
        """List the chunks of an array that was described without them: see `chunk_table.py`."""
        raise NotImplementedError

    def read(self, array: StoredArray, cells: Sequence[range], out: Array) -> None:
        """Fill `out` with these cells of an array that the read kernel cannot decode."""
        raise NotImplementedError


def find_only_dataset(datasets: Iterable[DatasetInfo]) -> str:
    """Give the path of the one dataset that is no coordinate. Empty for several, or none."""
    paths = (dataset.path for dataset in datasets if not dataset.clues.is_coordinate)
    first_two = list(itertools.islice(paths, 2))
    if len(first_two) != 1:
        return ""
    return first_two[0]


def require_label_size(name: str, nbytes: int) -> None:
    """Refuse a dataset that is too large to be a label."""
    if nbytes > MAX_LABEL_BYTES:
        raise Unreadable(
            f"{name} holds {format_bytes(nbytes)}, too much for a label. Make it a field."
        )


def brief_reason(path: str, error: Exception) -> str:
    """Say why the dataset at `path` cannot be read, without its name or the remedy."""
    message = explain_error(error).removeprefix(f"{path} ")
    return message.partition(". ")[0]


def diagnose_by_signature(first_bytes: bytes) -> str | None:
    """Say what is wrong with a file that is in none of our formats, if its first bytes tell."""
    if not first_bytes:
        return "is empty. Copy or write it again."
    for signature, diagnosis in _DIAGNOSES.items():
        if first_bytes.startswith(signature):
            return diagnosis
    return None
