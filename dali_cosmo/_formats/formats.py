"""The format of a file, by its name."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from dali_cosmo._formats.format import Format
from dali_cosmo._formats.hdf5.files import is_hdf5
from dali_cosmo._formats.hdf5.format import Hdf5
from dali_cosmo._formats.npy import Npy
from dali_cosmo._formats.tables.text import Text
from dali_cosmo._storage.failures import naming_the_file

Result = TypeVar("Result")

FORMATS: list[type[Format]] = [
    Hdf5,
    Npy,
    Text,
]


def format_of(path: str, must_have_paths: bool = False) -> type[Format]:
    """HDF5, unless the suffix is another's. A file in which paths are sought may be HDF5 anyway."""
    named = next((each for each in FORMATS if path.lower().endswith(each.suffixes)), Hdf5)
    return Hdf5 if must_have_paths and not named.has_paths and is_hdf5(path) else named


def holds_arrays(path: str) -> bool:
    """Whether `inspect` should look into this file of a folder."""
    kind = format_of(path)
    return (kind is not Text and path.lower().endswith(kind.suffixes)) or is_hdf5(path)


def look_into(path: str, use: Callable[[Format], Result], must_have_paths: bool = False) -> Result:
    """Open a file and use it, with retries. Any failure becomes a DataError that names it."""

    def attempt() -> Result:
        with contextlib.closing(format_of(path, must_have_paths)(path)) as file:
            return use(file)

    return naming_the_file(path, attempt)


def is_any_library_busy() -> bool:
    """Whether another thread is inside a format's library."""
    for each in FORMATS:
        if not each.lock.acquire(blocking=False):
            return True
        each.lock.release()
    return False
