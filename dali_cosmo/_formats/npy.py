"""NumPy's `.npy` files. Only the header is parsed, so nothing is ever unpickled."""

import dataclasses
import math
import tokenize
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from dali_cosmo._arrays import Array
from dali_cosmo._formats import virtual
from dali_cosmo._formats.files import Stamp, Unreadable, require_regular_file
from dali_cosmo._formats.stored_array import RANK, WHOLE_FILE, StoredArray

_NPZ = (
    "is an .npz archive, whose arrays cannot be read in place. Unzip it, and name the .npy files "
    "that it holds."
)


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    offset: int


def is_npy(path: str) -> bool:
    """True for an `.npz` too, so that it gets its own error message."""
    return path.lower().endswith((".npy", ".npz"))


def describe(stamp: Stamp) -> StoredArray:
    """Describe the file's array. Fortran order becomes a virtual array with reversed axes."""
    shape, is_fortran, dtype, offset = _header(stamp)
    if dtype.kind not in "biuf":
        raise Unreadable(f"holds the type {dtype}, not real numbers. Save a numeric array.")
    if len(shape) >= RANK:
        raise Unreadable(f"has {len(shape)} axes, but at most {RANK - 1} can be read.")
    array = StoredArray(
        path=stamp.path,
        name=WHOLE_FILE,
        stamps=(stamp,),
        shape=shape,
        typestr=dtype.str,
        obstacle=None,
        offset=offset,
        is_self_contained=True,
        fill="00" * dtype.itemsize,
    )
    if not (is_fortran and all(shape)):
        return array
    source = dataclasses.replace(array, shape=shape[::-1])
    return dataclasses.replace(array, sources=(source,), mappings=virtual.transposing(shape))


def load(stamp: Stamp, most_bytes: int) -> Array:
    header = _header(stamp)
    if stamp.size - header.offset > most_bytes:
        raise Unreadable(f"has shape {header.shape}, too much for a label. Make it a field.")
    return np.asarray(np.load(stamp.path, allow_pickle=False))


def _header(stamp: Stamp) -> _Header:
    require_regular_file(stamp.path)
    with open(stamp.path, "rb") as file:
        if file.read(2) == b"PK":
            raise Unreadable(_NPZ)
        file.seek(0)
        try:
            is_first_version = npy_format.read_magic(file) == (1, 0)
            read = getattr(npy_format, f"read_array_header_{1 if is_first_version else 2}_0")
            shape, is_fortran, dtype = read(file)
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            cause = "is cut short" if str(error).startswith("EOF") else "is not a .npy file"
            raise Unreadable(f"{cause} ({error}). Copy it again.") from None
        header = _Header(shape, is_fortran, dtype, file.tell())
    if dtype.hasobject:
        raise Unreadable(
            "holds an object array, which would have to be unpickled. Save it with a numeric type."
        )
    needed = header.offset + math.prod(shape) * dtype.itemsize
    if needed > stamp.size or min(shape, default=0) < 0:
        raise Unreadable(
            f"is cut short: its shape {shape} needs {needed:,} bytes, but it has {stamp.size:,}. "
            "Copy it again."
        )
    return header
