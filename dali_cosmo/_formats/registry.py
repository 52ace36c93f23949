"""The list of formats: chooses the one for a file, and opens the file with it."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from dali_cosmo._formats.fits import Fits
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.hdf5.files import is_hdf5
from dali_cosmo._formats.hdf5.format import Hdf5
from dali_cosmo._formats.npy import Npy
from dali_cosmo._formats.npz import Npz
from dali_cosmo._formats.raw import RawFormat
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.tables.text import Text
from dali_cosmo._formats.zarr.format import Zarr
from dali_cosmo._storage.listing import is_zarr
from dali_cosmo._storage.retry import reading_with_retries
from dali_cosmo._storage.stores.path import StorePath

Result = TypeVar("Result")

FORMATS: list[type[Format]] = [
    Hdf5,
    Npy,
    Npz,
    Fits,
    Text,
    Zarr,
    RawFormat,
]
# These have no library to read through, and no chunks to list.
_WITHOUT_LIBRARY = (Npy, Npz, Text, RawFormat)


def format_of(path: StorePath, must_have_paths: bool = False) -> type[Format]:
    """Choose a file's format by its suffix. With an unknown suffix it is Zarr or HDF5.

    `must_have_paths` says that the spec names a dataset in the file. It may then be HDF5 whatever
    its suffix says.
    """
    by_suffix = _format_by_suffix(path)
    if by_suffix is None:
        return Zarr if is_zarr(path) else Hdf5
    if must_have_paths and not by_suffix.has_paths and is_hdf5(path):
        return Hdf5
    return by_suffix


def format_of_array(array: StoredArray) -> type[Format]:
    """Give the format of an array that needs its library, to be read or to list its chunks.

    Unlike `format_of`, this does not look at the file.
    """
    if array.chunk_files:
        return Zarr
    by_suffix = _format_by_suffix(array.path)
    if by_suffix is None or by_suffix in _WITHOUT_LIBRARY:
        return Hdf5
    return by_suffix


def _format_by_suffix(path: StorePath) -> type[Format] | None:
    lowered = path.key.lower()
    for file_format in FORMATS:
        if lowered.endswith(file_format.suffixes):
            return file_format
    return None


def holds_arrays(path: StorePath) -> bool:
    """Whether `inspect` should look into this file of a folder."""
    file_format = format_of(path)
    has_array_suffix = file_format is not Text and path.key.lower().endswith(file_format.suffixes)
    return has_array_suffix or file_format is Zarr or is_hdf5(path)


def use_file(
    path: StorePath,
    use: Callable[[Format], Result],
    must_have_paths: bool = False,
    kind: type[Format] | None = None,
) -> Result:
    """Open a file, call `use` on it and close it, with retries after transient errors.

    Any failure becomes a DataError that names the file. `kind` overrides the choice of format.
    """

    def attempt() -> Result:
        file_format = kind or format_of(path, must_have_paths)
        with contextlib.closing(file_format(path)) as file:
            return use(file)

    return reading_with_retries(path, attempt)


def is_any_library_busy() -> bool:
    """Whether another thread is inside a format's library."""
    for file_format in FORMATS:
        if not file_format.lock.acquire(blocking=False):
            return True
        file_format.lock.release()
    return False
