"""One dataset, as plain data that can be saved and sent to other processes."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import RANK, Array, padded
from dali_cosmo._formats.declaration import Declaration
from dali_cosmo._formats.packing import Packing
from dali_cosmo._formats.virtual import COUNT, FILLS, START, transposing
from dali_cosmo._formats.zarr.layout import ChunkFiles
from dali_cosmo._storage.versions import FileVersion

WHOLE_FILE = "the array"  # stands for the dataset's name where a file is one array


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
    file_versions: tuple[
        FileVersion, ...
    ]  # the file that holds the bytes, then those that link to it
    shape: tuple[int, ...]
    typestr: str
    obstacle: str | None  # why only its format's library can read it
    offset: int  # the first byte of a contiguous dataset; otherwise 0
    is_self_contained: bool
    fill: str  # the fill value's stored bytes, in hexadecimal
    chunks: tuple[int, ...] = ()
    filters: tuple[Filter, ...] = ()
    other_file_versions: tuple[FileVersion, ...] = ()  # virtual sources and external storage
    chunk_table: Array | None = None
    sources: tuple["StoredArray", ...] = ()
    mappings: Array | None = None  # see `virtual.py`
    packing: Packing | None = None
    declared: Declaration | None = None
    chunk_files: ChunkFiles | None = None  # then its first stamp is that of its metadata
    joined_on: int | None = None  # of a `join`: the axis along which its sources follow each other

    def but(self, **changes: Any) -> "StoredArray":
        """A faster `dataclasses.replace`, as a first start needs it for each dataset."""
        copy, own = object.__new__(StoredArray), vars(self)
        vars(copy).update({name: own[name] for name in self.__dataclass_fields__}, **changes)
        return copy

    @property
    def key(self) -> tuple[str, str]:
        return self.path, self.name

    @property
    def dataset(self) -> str | None:
        return None if self.name.startswith(WHOLE_FILE) else self.name

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal only for the same dataset in unchanged files."""
        return self.key, self.file_versions, self.other_file_versions

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.typestr)

    @property
    def is_fortran(self) -> bool:
        if self.joined_on is not None:
            return self.sources[0].is_fortran
        return bool(self.sources) and self.sources[0].key == self.key

    @property
    def concatenated_on(self) -> int | None:
        """The axis along which whole sources follow each other, if only they have coordinates.

        That is so in a join, and in most virtual datasets.
        """
        if self.joined_on is not None or self.mappings is None:
            return self.joined_on
        has_own_grid = self.declared and self.declared.dimensions
        rank = len(self.shape)
        if has_own_grid or self.is_fortran or len(self.mappings) != len(self.sources):
            return None
        if any(len(source.shape) != rank for source in self.sources):
            return None
        starts = self.mappings[:, START, -rank:]
        counts = self.mappings[:, COUNT, -rank:]
        is_whole = np.array_equal(counts, [source.shape for source in self.sources])
        axis, *others = np.flatnonzero(starts.any(0)).tolist() or [0]
        is_in_order = (starts[:, axis] == counts[:, axis].cumsum() - counts[:, axis]).all()
        return int(axis) if is_whole and is_in_order and not others else None

    def stored_in_order(self, order: Sequence[int]) -> "StoredArray":
        """The same values, if its bytes run over its axes in this order, the slowest first."""
        if list(order) == sorted(order) or not all(self.shape):
            return self
        shape, chunks = (
            tuple(own[axis] for axis in order if own) for own in (self.shape, self.chunks)
        )
        files = self.chunk_files and self.chunk_files._replace(
            axes=tuple(map(order.index, self.chunk_files.axes))
        )
        source = self.but(shape=shape, chunks=chunks, chunk_files=files, declared=None)
        mappings = transposing(self.shape, order)
        return self.but(
            sources=(source,), mappings=mappings, chunks=(), filters=(), chunk_files=None
        )

    def with_sources(self) -> list["StoredArray"]:
        """Itself, then each source with its own."""
        found = [self]
        for source in self.sources:
            found += source.with_sources() if source.sources else (source,)
        return found

    def leaf_sources(self) -> Sequence["StoredArray"]:
        """One of each kind among the arrays that hold its bytes."""
        return self._leaf_sources if self.sources else (self,)

    @functools.cached_property
    def _leaf_sources(self) -> list["StoredArray"]:
        return one_of_each_kind(each for source in self.sources for each in source.leaf_sources())

    def source_with(self, cell: int) -> tuple["StoredArray", int | None]:
        """Of a join: the source with this cell of its axis, and the cell there, if any."""
        assert self.mappings is not None and self.joined_on is not None
        starts = self.mappings[:, START, self.joined_on - len(self.shape)]
        source = self.sources[at := int(starts.searchsorted(cell, "right")) - 1]
        return source, cell - int(starts[at]) if len(source.shape) == len(self.shape) else None

    def segments(self) -> list["StoredArray"]:
        """The datasets that it joins; or else itself."""
        if self.joined_on is None:
            return [self]
        return [each for source in self.sources for each in source.segments()]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def chunks_of_sources(self) -> tuple[int, ...]:
        """On `RANK` axes. A virtual array counts as chunked like its first source."""
        if self.mappings is None or not self.sources:
            return padded(self.chunks, 1)
        chunks = np.ones(RANK, np.int64)
        chunks[self.mappings[0, FILLS]] = self.sources[0].chunks_of_sources
        return (1, *chunks[1:].tolist())

    @property
    def grid(self) -> tuple[int, ...]:
        return grid_of(self.shape, self.chunks)


def one_of_each_kind(arrays: Iterable[StoredArray]) -> list[StoredArray]:
    """Among thousands of arrays, few differ in how they must be read."""
    kinds = {
        (
            a.typestr,
            a.chunks,
            a.filters,
            a.obstacle,
            a.packing,
            a.is_self_contained,
            not a.chunk_files,
        ): a
        for a in arrays
    }
    return list(kinds.values())
