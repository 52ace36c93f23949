"""NumPy's `.npy` files. Only the header is parsed, so nothing is ever unpickled."""

import math
import tokenize
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from dali_cosmo._formats.format import MOST_LABEL_BYTES, Format, known_by_its_start
from dali_cosmo._formats.packing import Unpacking
from dali_cosmo._formats.raw import one_chunk
from dali_cosmo._formats.stored_array import WHOLE_FILE, StoredArray
from dali_cosmo._formats.tables.table import Selection, Table, selected
from dali_cosmo._storage.as_file import as_file
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.versions import FileVersion

_NPZ = (
    "is an .npz archive, whose arrays cannot be read in place. Unzip it, and name the .npy files "
    "that it holds."
)


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    offset: int


class Npy(Format):
    suffixes = (".npy", ".npz")  # the second, so that it gets its own error

    def array(self, name: str, unpacking: Unpacking) -> StoredArray:
        return _describe(self.file_versions[self.path])

    def table(self, name: str, selection: Selection, unpacking: Unpacking) -> Table:
        header = _header(file_version := self.file_versions[self.path])
        if file_version.size - header.offset > MOST_LABEL_BYTES:
            raise Unreadable(f"has shape {header.shape}, too much for a label. Make it a field.")
        with as_file(self.path) as file:
            return selected(npy_format.read_array(file), selection)


def _describe(file_version: FileVersion) -> StoredArray:
    shape, is_fortran, dtype, offset = _header(file_version)
    if dtype.kind not in "biufc":
        raise Unreadable(f"holds the type {dtype}, not numbers. Save a numeric array.")
    return one_chunk(file_version, WHOLE_FILE, shape, dtype, offset, is_fortran)


def _header(file_version: FileVersion) -> _Header:
    with as_file(file_version.path) as file:
        if not (start := file.read(64)).startswith(npy_format.MAGIC_PREFIX):
            raise Unreadable(_what_instead(start))
        file.seek(0)
        try:
            is_first_version = npy_format.read_magic(file) == (1, 0)
            read = getattr(npy_format, f"read_array_header_{1 if is_first_version else 2}_0")
            shape, is_fortran, dtype = read(file)
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            cause = "is cut short" if str(error).startswith("EOF") else "has a damaged header"
            raise Unreadable(f"{cause} ({error}). Copy it again.") from None
        header = _Header(shape, is_fortran, dtype, file.tell())
        needed = header.offset + math.prod(shape) * dtype.itemsize
        file.seek(min(max(needed, 0), file_version.size))
        following = file.read(len(npy_format.MAGIC_PREFIX))
    if dtype.hasobject:
        raise Unreadable(
            "holds an object array, which would have to be unpickled. Save it with a numeric type."
        )
    if needed > file_version.size or min(shape, default=0) < 0:
        raise Unreadable(
            f"is cut short: its shape {shape} needs {needed:,} bytes, but it has {file_version.size:,}. "  # noqa: E501
            "Copy it again."
        )
    if following == npy_format.MAGIC_PREFIX:
        raise Unreadable(
            f"holds several arrays, saved one after another, of which the first has shape {shape}. "
            "Join them into one, or save each in a file of its own."
        )
    if following:
        raise Unreadable(
            f"has {file_version.size - needed:,} bytes more than its shape {shape} needs, as when values "  # noqa: E501
            "are appended but the header is not changed. Save it again with np.save."
        )
    return header


def _what_instead(start: bytes) -> str:
    if start.startswith(b"PK\x03\x04"):
        return _NPZ
    if start.startswith(b"\x89HDF"):
        return "is HDF5, despite its name. Name a `dataset` in it."
    if start and npy_format.MAGIC_PREFIX.startswith(start):
        return "is cut short. Copy it again."
    return known_by_its_start(start) or (
        "is not a .npy file: it has no header. If it holds bare numbers, as `tofile` writes them, "
        "describe them with `raw`."
    )
