"""One dataset, as plain data that can be saved and sent to other processes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.dimensions import Declaration
from dali_cosmo._formats.files import Stamp
from dali_cosmo._formats.filters import Filter, c_functions

# Shapes and boxes are padded in front to this many axes, so that one kernel serves all arrays.
# An array may have at most RANK - 1 of its own, so axis 0 always has length 1.
RANK = 8
WHOLE_FILE = "the array"  # stands for the dataset's name in a .npy file


def padded(values: Sequence[int], filler: int) -> tuple[int, ...]:
    """The values, with `filler` in front to make one for each of the `RANK` axes."""
    return (filler,) * (RANK - len(values)) + tuple(values)


def grid_of(shape: Sequence[int], chunks: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))


class Route(NamedTuple):
    """How an array is read, and why: its "read path" in the docs and in `dali-cosmo inspect`."""

    name: Literal["contiguous", "chunked", "virtual", "h5py"]
    reason: str


class Packing(NamedTuple):
    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[float, ...] = ()  # stored values that mean "missing"
    low: float = -math.inf  # as do those outside this range
    high: float = math.inf
    is_unsigned: bool = False  # whether a signed type holds unsigned values
    keeps_missing: bool = False  # whether missing values stay as stored, or become NaN
    is_declared: bool = True  # False if it is only netCDF's default fill

    def type_of(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(stored.str.replace("i", "u")) if self.is_unsigned else stored

    def missing_in(self, stored: np.dtype[Any]) -> list[float]:
        """A float64 attribute may stand for its nearest float32."""
        with np.errstate(over="ignore"):
            return [stored.type(each) if stored.kind == "f" else each for each in self.missing]

    def is_missing(self, values: Array) -> Array:
        found = (values < self.low) | (values > self.high)
        for value in self.missing_in(values.dtype):
            found |= values == value
        return np.asarray(found)

    def unpacked(self, stored: Array, is_decimal: bool = False) -> Array:
        """The physical values, in a float type that holds whole ones exactly.

        `is_decimal` spends time on more digits, so that 3 x 0.1 rounds to 0.3.
        """
        values = stored.view(self.type_of(stored.dtype))
        exact = np.longdouble if is_decimal or values.dtype.str[1:] in ("i8", "u8") else np.float64
        is_missing = self.is_missing(values)
        scale, offset = (exact(repr(number)) for number in self[:2])
        with np.errstate(all="ignore"):
            result = np.multiply(values, scale, dtype=exact) + offset
        return np.where(is_missing, values if self.keeps_missing else np.nan, result)


@dataclasses.dataclass(frozen=True, eq=False)
class StoredArray:
    """Where and how a dataset is stored. A virtual one is made of boxes of its `sources`."""

    path: str
    name: str
    stamps: tuple[Stamp, ...]  # the file that holds the bytes, then those that link to it
    shape: tuple[int, ...]
    typestr: str
    obstacle: str | None  # why only h5py can read it
    offset: int  # the first byte of a contiguous dataset; otherwise 0
    is_self_contained: bool
    fill: str  # the fill value's stored bytes, in hexadecimal
    chunks: tuple[int, ...] = ()
    filters: tuple[Filter, ...] = ()
    other_stamps: tuple[Stamp, ...] = ()  # virtual sources and external storage
    chunk_table: Array | None = None
    sources: tuple["StoredArray", ...] = ()
    mappings: Array | None = None  # see `virtual.py`
    packing: Packing | None = None
    declared: Declaration | None = None

    def but(self, **changes: Any) -> "StoredArray":
        """A faster `dataclasses.replace`, as a first start needs it for each dataset."""
        copy, own = object.__new__(StoredArray), vars(self)
        vars(copy).update({name: own[name] for name in self.__dataclass_fields__}, **changes)
        return copy

    @property
    def key(self) -> tuple[str, str]:
        return self.path, self.name

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal only for the same dataset in unchanged files."""
        return self.key, self.stamps, self.other_stamps

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.typestr)

    @functools.cached_property
    def route(self) -> Route:
        if self.obstacle:
            return Route("h5py", self.obstacle)
        if self.mappings is not None:
            return Route("virtual", "Fortran order" if self.is_fortran else "read from its sources")
        if missing := [each.name for each in self.filters if c_functions(each.id) is None]:
            return Route("h5py", f"{missing[0]} filter, whose decoder was not found")
        undone = " + ".join(each.name for each in self.filters)
        reason = f"{undone} undone in place" if undone else "read in place"
        return Route("chunked" if self.chunks else "contiguous", reason)

    @property
    def is_fortran(self) -> bool:
        return bool(self.sources) and self.sources[0].key == self.key

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def grid(self) -> tuple[int, ...]:
        return grid_of(self.shape, self.chunks)
