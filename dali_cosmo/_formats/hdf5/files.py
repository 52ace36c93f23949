"""Opens HDF5 files read-only, and explains why one cannot be opened."""

import errno
import itertools
import os
import re
import shlex
import urllib.parse
import weakref
from collections.abc import Callable
from typing import TypeVar

import h5py

from dali_cosmo._formats.format import FITS_SIGNATURE, SIGNATURE_BYTES, diagnose_by_signature
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.file_objects import RemoteFile, open_binary
from dali_cosmo._storage.retry import is_transient, reading_with_retries
from dali_cosmo._storage.stores.local import LOCAL, require_regular_file
from dali_cosmo._storage.stores.path import StorePath

Result = TypeVar("Result")

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_NETCDF_3_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_NPY_SIGNATURE = b"\x93NUMPY"

_ENOTSUPP = 524  # the kernel's internal code, which some cluster file systems pass on
_ERRNOS_WITHOUT_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, _ENOTSUPP)
_FLAGS_DIFFER = re.compile("flag values don't match|flag not the same")
_STILL_WRITTEN = "is still open for writing"


class RemoteHdf5File(RemoteFile):
    """A file on a server, as the file object through which h5py reads it."""

    def __init__(self, path: StorePath) -> None:
        super().__init__(path)
        # The number sets it apart from paths in other stores, which may print alike.
        self._name = f"{urllib.parse.quote(str(path), ':/')}#{next(_serial_numbers)}"
        _remote_files[self._name] = self

    def __repr__(self) -> str:
        return self._name  # h5py takes this for the file's name


# By h5py's name for each. It holds on to the object for as long as the file is open.
_remote_files: weakref.WeakValueDictionary[str, RemoteHdf5File] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


def path_of(object_id: h5py.h5f.FileID | h5py.h5d.DatasetID | h5py.h5g.GroupID) -> StorePath:
    """Give the absolute path of the file in which an open object lies."""
    name = os.fsdecode(h5py.h5f.get_name(object_id))
    if name in _remote_files:
        return _remote_files[name].file_version.path
    return StorePath(LOCAL, LOCAL.canonical_key(name))


def is_hdf5(path: StorePath) -> bool:
    """Whether the file has HDF5's signature."""
    if path.os_path is not None:
        return bool(h5py.is_hdf5(path.os_path))
    with open_binary(path) as file:
        return file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE


def with_file(os_path: str, use: Callable[[h5py.File], Result]) -> Result:
    """Call `use` on a local file, with retries. Any failure becomes a DataError that names it."""
    path = StorePath(LOCAL, os_path)

    def attempt() -> Result:
        with open_file(path) as file:
            return use(file)

    return reading_with_retries(path, attempt)


def open_file(path: StorePath, remote: RemoteHdf5File | None = None) -> h5py.File:
    """Open a file for reading: by its path, or through `remote` if it is on a server."""
    try:
        file = _open_with_any_locking(path) if remote is None else h5py.File(remote)
    except OSError as error:
        if remote and remote.failure:  # the true cause, which HDF5 does not pass on
            raise remote.failure from None
        if is_transient(error) or isinstance(error, FileNotFoundError):
            raise
        raise Unreadable(_explain_open_failure(path, error)) from None
    if file.mode != "r":  # HDF5 has shared the user's handle, whose writes may not be on disk
        raise Unreadable(f"{_STILL_WRITTEN} in this process. Close it, or open it with mode 'r'.")
    return file


def _open_with_any_locking(path: StorePath) -> h5py.File:
    """Open a local file with the first settings that work.

    They must suit the file system, and agree with any handle that the process has on the file.
    """
    os_path = path.os_path
    assert os_path is not None
    require_regular_file(os_path)
    for locking in (None, False, True, "best-effort"):
        try:
            return h5py.File(os_path, "r", locking=locking)
        except OSError as error:
            lacks_locks = error.errno in _ERRNOS_WITHOUT_LOCKS
            if not lacks_locks and not _FLAGS_DIFFER.search(str(error)):
                raise
    return h5py.File(os_path, "r", swmr=True)


def _explain_open_failure(path: StorePath, error: OSError) -> str:
    message = str(error)
    if error.errno == errno.EAGAIN or "already open for write" in message:
        return f"{_STILL_WRITTEN}. Wait for its writer; if that crashed, run `h5clear -s` on it."
    if error.errno:
        return f"cannot be opened: {os.strerror(error.errno)}."
    if "truncated file" in message:
        return f"is cut short, at {path.status().size:,} bytes. Copy it again."
    if "signature not found" in message:
        return _explain_not_hdf5(path)
    return f"cannot be opened: {message}. Copy it again."


def _explain_not_hdf5(path: StorePath) -> str:
    """Say what a file is that lacks HDF5's signature."""
    with open_binary(path) as file:
        first_bytes = file.read(SIGNATURE_BYTES)
    if first_bytes.startswith(_NETCDF_3_SIGNATURES):
        return (
            "is netCDF-3, which is not HDF5. Convert it to netCDF-4 with: "
            f"nccopy -k nc4 {shlex.quote(str(path))} converted.nc"
        )
    if first_bytes.startswith(_NPY_SIGNATURE):
        return "is a NumPy file, not HDF5. Give it a name that ends in .npy."
    if first_bytes.startswith(FITS_SIGNATURE):
        return "is a FITS file, not HDF5. Give it a name that ends in .fits."
    return diagnose_by_signature(first_bytes) or (
        "is not HDF5. Use HDF5, netCDF-4, Zarr, FITS, .npy or .npz, or `raw` for bare numbers; for "
        "labels, also .txt, .dat or .csv."
    )
