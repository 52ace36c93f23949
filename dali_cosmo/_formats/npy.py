"""NumPy's `.npy` files. Object arrays are refused by their header, so nothing is ever unpickled."""

import math
import tokenize
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from dali_cosmo._formats.format import (
    MAX_LABEL_BYTES,
    SIGNATURE_BYTES,
    Format,
    diagnose_by_signature,
)
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.raw import describe_contiguous
from dali_cosmo._formats.stored_array import WHOLE_FILE, StoredArray
from dali_cosmo._formats.tables.table import ColumnSelection, Table, select_columns
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.file_objects import open_binary
from dali_cosmo._storage.versions import FileVersion

_ZIP_SIGNATURE = b"PK\x03\x04"
_HDF5_SIGNATURE = b"\x89HDF"


class Header(NamedTuple):
    """What the start of a `.npy` file says."""

    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    offset: int  # of the first value

    @property
    def end(self) -> int:
        """The size of a file with just this array."""
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def require_no_objects(self) -> None:
        if self.dtype.hasobject:
            raise Unreadable(
                "holds an object array, which would have to be unpickled. Save it with a numeric "
                "type."
            )

    def require_numbers(self) -> None:
        if self.dtype.kind not in "biufc":
            raise Unreadable(f"holds the type {self.dtype}, not numbers. Save a numeric array.")


class Npy(Format):
    """A `.npy` file, which is one array."""

    suffixes = (".npy",)

    def array(self, name: str, unpacking: UnpackOptions) -> StoredArray:
        file_version = self.file_versions[self.path]
        header = _read_checked_header(file_version)
        header.require_numbers()
        return describe_contiguous(
            file_version, WHOLE_FILE, header.shape, header.dtype, header.offset, header.is_fortran
        )

    def table(self, name: str, selection: ColumnSelection, unpacking: UnpackOptions) -> Table:
        file_version = self.file_versions[self.path]
        header = _read_checked_header(file_version)
        if file_version.size - header.offset > MAX_LABEL_BYTES:
            raise Unreadable(f"has shape {header.shape}, too much for a label. Make it a field.")
        with open_binary(self.path) as file:
            return select_columns(npy_format.read_array(file), selection)


def _read_checked_header(file_version: FileVersion) -> Header:
    """Read the header, and require that the file holds exactly the values that it announces."""
    with open_binary(file_version.path) as file:
        header = parse_header(file)
        end = header.end
        file.seek(min(max(end, 0), file_version.size))  # a damaged shape may give any end
        bytes_after_end = file.read(len(npy_format.MAGIC_PREFIX))

    shape = header.shape
    header.require_no_objects()
    if end > file_version.size or min(shape, default=0) < 0:
        raise Unreadable(
            f"is cut short: its shape {shape} needs {end:,} bytes, but it has "
            f"{file_version.size:,}. Copy it again."
        )
    if bytes_after_end == npy_format.MAGIC_PREFIX:
        raise Unreadable(
            f"holds several arrays, saved one after another, of which the first has shape {shape}. "
            "Join them into one, or save each in a file of its own."
        )
    if bytes_after_end:
        raise Unreadable(
            f"has {file_version.size - end:,} bytes more than its shape {shape} needs, as when "
            "values are appended but the header is not changed. Save it again with np.save."
        )
    return header


def parse_header(file: IO[bytes]) -> Header:
    """Read the header at the start of a `.npy` file, or of a member of an `.npz`."""
    first_bytes = file.read(SIGNATURE_BYTES)
    if not first_bytes.startswith(npy_format.MAGIC_PREFIX):
        raise Unreadable(_explain_not_npy(first_bytes))
    file.seek(0)
    try:
        if npy_format.read_magic(file) == (1, 0):
            shape, is_fortran, dtype = npy_format.read_array_header_1_0(file)
        else:
            shape, is_fortran, dtype = npy_format.read_array_header_2_0(file)
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        cause = "is cut short" if str(error).startswith("EOF") else "has a damaged header"
        raise Unreadable(f"{cause} ({error}). Copy it again.") from None
    return Header(shape, is_fortran, dtype, offset=file.tell())


def _explain_not_npy(first_bytes: bytes) -> str:
    """Say what a file is that does not begin as a `.npy` file does."""
    if first_bytes.startswith(_ZIP_SIGNATURE):
        return "is an .npz archive, despite its name. Give it that suffix."
    if first_bytes.startswith(_HDF5_SIGNATURE):
        return "is HDF5, despite its name. Name a `dataset` in it."
    if first_bytes and npy_format.MAGIC_PREFIX.startswith(first_bytes):
        return "is cut short. Copy it again."
    return diagnose_by_signature(first_bytes) or (
        "is not a .npy file: it has no header. If it holds bare numbers, as `tofile` writes them, "
        "describe them with `raw`."
    )
