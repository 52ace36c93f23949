"""NumPy's `.npz` archives: zip files with a `.npy` file for each array.

A member that `np.savez` stored is read in place. One from `np.savez_compressed` is one chunk. As
for `.npy`, object arrays are refused by their header, so nothing is ever unpickled.
"""

import contextlib
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from numpy.lib import format as npy_format

from dali_cosmo._arrays import int64_array
from dali_cosmo._errors import format_bytes, suggest
from dali_cosmo._formats import npy
from dali_cosmo._formats.format import (
    SIGNATURE_BYTES,
    DatasetInfo,
    Format,
    brief_reason,
    diagnose_by_signature,
    require_label_size,
)
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.raw import describe_contiguous, in_fortran_order
from dali_cosmo._formats.stored_array import MAX_CHUNK_BYTES, Filter, StoredArray
from dali_cosmo._formats.tables.table import ColumnSelection, Table, select_from_dataset
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.file_objects import open_binary
from dali_cosmo._storage.stores.path import StorePath

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, struct.error)
# What precedes each member's bytes: 26 that the directory has too, and the lengths of two texts.
_LOCAL_HEADER = struct.Struct("<26xHH")
_IS_ENCRYPTED = 0x1  # among a member's flags
_HAS_CHECKSUM_AFTER_DATA = 0x8
_CHECKSUM_SIGNATURE = b"PK\x07\x08"  # which may come before such a checksum
_CHECKSUM_BYTES = 4

_MOST_COMPRESSION = 1032  # the ratio that deflate cannot pass
_LONGEST_HEADER = 2**14  # NumPy parses none that is longer
_LONGEST_COMPRESSED_HEADER = 512  # a chunk's buffer has this much room to spare


class Npz(Format):
    """An open `.npz` archive. A dataset's name is the keyword that `np.savez` was given."""

    suffixes = (".npz",)
    has_paths = True

    def __init__(self, path: StorePath) -> None:
        super().__init__(path)
        with contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(open_binary(path))
            self._archive = _open_archive(self._file)
            on_failure.pop_all()
        self._members = {}
        for member in self._archive.infolist():
            if member.filename.endswith(".npy"):
                self._members[member.filename.removesuffix(".npy")] = member

    def close(self) -> None:
        self._archive.close()
        self._file.close()

    def list_paths(self, most_slashes: float = math.inf) -> Iterator[str]:
        return iter(self._members)

    def array(self, name: str, unpacking: UnpackOptions) -> StoredArray:
        name = self._find_name(name)
        member = self._members[name]
        with _blaming(name):
            header = self._read_header(member)
            header.require_numbers()
            if member.compress_type == zipfile.ZIP_STORED:
                offset = self._find_data(member) + header.offset
                version = self.file_versions[self.path]
                return describe_contiguous(
                    version, name, header.shape, header.dtype, offset, header.is_fortran
                )
            return self._describe_compressed(name, member, header)

    def table(self, name: str, selection: ColumnSelection, unpacking: UnpackOptions) -> Table:
        name = self._find_name(name)
        member = self._members[name]
        require_label_size(name, member.file_size)
        with _blaming(name):
            self._read_header(member)
            with self._archive.open(member) as file:
                values = npy_format.read_array(file, allow_pickle=False)
        return select_from_dataset(name, values, selection)

    def list_datasets(self) -> Iterator[DatasetInfo]:
        for name, member in self._members.items():
            try:
                array = self.array(name, UnpackOptions())
            except Unreadable as error:
                yield DatasetInfo(name, brief_reason(name, error))
                continue
            filters = ("deflate",) if member.compress_type else ()
            yield DatasetInfo(name, array, array.shape, str(array.dtype), filters=filters)

    def _find_name(self, name: str) -> str:
        """Give the name of the member that is meant, which may be the archive's only one."""
        if not name and len(self._members) == 1:
            return next(iter(self._members))
        if name in self._members:
            return name
        choices = suggest(name, self._members)
        if not name:
            raise Unreadable(
                f"has not just one array, so the spec must name a `dataset`. {choices}"
            )
        raise Unreadable(f"has no array {name!r}. {choices}")

    def _read_header(self, member: zipfile.ZipInfo) -> npy.Header:
        """Read a member's header, and require that the sizes that it claims can be true."""
        if member.flag_bits & _IS_ENCRYPTED:
            raise Unreadable("is encrypted. Unzip it, and name the .npy file.")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Unreadable("is compressed otherwise than NumPy does it. Unzip it.")
        most_bytes = member.compress_size
        if member.compress_type == zipfile.ZIP_DEFLATED:
            most_bytes *= _MOST_COMPRESSION
        data_end = self._find_data(member) + member.compress_size
        if member.file_size > most_bytes or data_end > self.file_versions[self.path].size:
            raise Unreadable(
                f"claims {format_bytes(member.file_size)}, which the archive cannot hold. It is "
                "damaged: copy it again."
            )

        with self._archive.open(member) as file:
            header = npy.parse_header(io.BytesIO(file.read(_LONGEST_HEADER)))
        header.require_no_objects()
        if header.end != member.file_size or min(header.shape, default=0) < 0:
            raise Unreadable(
                f"claims the shape {header.shape}, which needs {header.end:,} bytes, but has "
                f"{member.file_size:,}. It is damaged: save it again."
            )
        return header

    def _find_data(self, member: zipfile.ZipInfo) -> int:
        """Give the offset in the archive at which a member's stored bytes begin."""
        self._file.seek(member.header_offset)
        text_lengths: tuple[int, int] = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        return member.header_offset + _LOCAL_HEADER.size + sum(text_lengths)

    def _describe_compressed(
        self, name: str, member: zipfile.ZipInfo, header: npy.Header
    ) -> StoredArray:
        """Describe one chunk, from the member's local header through any checksum after it."""
        nbytes = header.end - header.offset
        if nbytes > MAX_CHUNK_BYTES:
            raise Unreadable(
                f"is {format_bytes(nbytes)} compressed as a whole, so no sample can be read by "
                "itself. Unzip it and name the .npy file, or save it with np.savez."
            )
        if header.offset > _LONGEST_COMPRESSED_HEADER:
            raise Unreadable("has a longer header than NumPy writes. Save it again.")
        end = self._find_data(member) + member.compress_size
        if member.flag_bits & _HAS_CHECKSUM_AFTER_DATA:
            self._file.seek(end)
            if self._file.read(len(_CHECKSUM_SIGNATURE)) == _CHECKSUM_SIGNATURE:
                end += len(_CHECKSUM_SIGNATURE)
            end += _CHECKSUM_BYTES

        version = self.file_versions[self.path]
        array = describe_contiguous(version, name, header.shape, header.dtype, 0, is_fortran=False)
        array = array.replace(
            chunks=tuple(max(1, length) for length in array.shape),
            filters=(Filter("zip member", (header.offset, nbytes)),),
            chunk_table=int64_array([[member.header_offset, end - member.header_offset]]),
            may_lack_chunks=False,
        )
        if header.is_fortran:
            return in_fortran_order(array, len(header.shape))
        return array


def _open_archive(file: IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except _ZIP_ERRORS:
        file.seek(0)
        first_bytes = file.read(SIGNATURE_BYTES)
    if first_bytes.startswith(npy_format.MAGIC_PREFIX):
        raise Unreadable("is a .npy file, despite its name. Give it that suffix.")
    if first_bytes.startswith(b"PK"):
        raise Unreadable("is cut short, or damaged: its list of members is missing. Copy it again.")
    raise Unreadable(diagnose_by_signature(first_bytes) or "is not an .npz archive.")


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Put the member's name before the message of any failure."""
    try:
        yield
    except Unreadable as error:
        raise Unreadable(f"{name} {error}") from None
    except _ZIP_ERRORS as error:
        raise Unreadable(f"{name} is damaged ({error}). Copy the file again.") from None
