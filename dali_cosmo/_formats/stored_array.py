"""One dataset, as plain data that can be saved and sent to other processes."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.declaration import Declaration
from dali_cosmo._formats.packing import Packing
from dali_cosmo._storage.stamps import Stamp

WHOLE_FILE = "the array"  # stands for the dataset's name in a .npy file


def grid_of(shape: Sequence[int], chunks: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))


class Filter(NamedTuple):
    name: str  # of a codec in `_read/codecs/table.py`, whatever the format calls it
    settings: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class StoredArray:
    """Where and how a dataset is stored. A virtual one is made of boxes of its `sources`."""

    path: str
    name: str
    stamps: tuple[Stamp, ...]  # the file that holds the bytes, then those that link to it
    shape: tuple[int, ...]
    typestr: str
    obstacle: str | None  # why only its format's library can read it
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


def one_of_each_kind(arrays: Iterable[StoredArray]) -> list[StoredArray]:
    """Among thousands of arrays, few differ in how they must be read."""
    kinds = {
        (a.typestr, a.chunks, a.filters, a.obstacle, a.packing, a.is_self_contained): a
        for a in arrays
    }
    return list(kinds.values())
