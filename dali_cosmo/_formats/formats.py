"""The format of a file, by its name."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from dali_cosmo._formats.format import Format
from dali_cosmo._formats.hdf5.files import is_hdf5
from dali_cosmo._formats.hdf5.format import Hdf5
from dali_cosmo._formats.npy import Npy
from dali_cosmo._formats.raw import Bare
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.tables.text import Text
from dali_cosmo._formats.zarr.format import Zarr
from dali_cosmo._storage.listing import is_zarr
from dali_cosmo._storage.retry import reading_with_retries

Result = TypeVar("Result")

FORMATS: list[type[Format]] = [
    Hdf5,
    Npy,
    Text,
    Zarr,
    Bare,
]


def format_of(path: str, must_have_paths: bool = False) -> type[Format]:
    """By its suffix; or else Zarr or HDF5. A file in which paths are sought may be HDF5 anyway."""
    named = next((each for each in FORMATS if path.lower().endswith(each.suffixes)), None)
    if named is None:
        return Zarr if is_zarr(path) else Hdf5
    return Hdf5 if must_have_paths and not named.has_paths and is_hdf5(path) else named


def format_holding(array: StoredArray) -> type[Format]:
    """Of an array that needs its format to read it, or to list its chunks."""
    named = (each for each in FORMATS if array.path.lower().endswith(each.suffixes))
    others = [each for each in named if each not in (Npy, Text, Bare)]  # those never need to
    return Zarr if array.chunk_files else next(iter(others), Hdf5)


def holds_arrays(path: str) -> bool:
    """Whether `inspect` should look into this file of a folder."""
    kind = format_of(path)
    is_named = kind is not Text and path.lower().endswith(kind.suffixes)
    return is_named or kind is Zarr or is_hdf5(path)


def look_into(
    path: str,
    use: Callable[[Format], Result],
    must_have_paths: bool = False,
    kind: type[Format] | None = None,
) -> Result:
    """Open a file and use it, with retries. Any failure becomes a DataError that names it."""

    def attempt() -> Result:
        with contextlib.closing((kind or format_of(path, must_have_paths))(path)) as file:
            return use(file)

    return reading_with_retries(path, attempt)


def is_any_library_busy() -> bool:
    """Whether another thread is inside a format's library."""
    for each in FORMATS:
        if not each.lock.acquire(blocking=False):
            return True
        each.lock.release()
    return False
