"""The description of one stored dataset, as plain data that can be saved and sent to processes."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import MAX_NDIM, Array, pad_to_rank
from dali_cosmo._formats import virtual
from dali_cosmo._formats.declaration import Declaration
from dali_cosmo._formats.packing import Packing
from dali_cosmo._formats.zarr.layout import ChunkFiles
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion

# Where a file is just one array, which has no name, this stands for the name in messages.
WHOLE_FILE = "the array"
# The read kernel takes no larger chunks. They are left to the format's library.
MAX_CHUNK_BYTES = 2**30


def chunk_grid_of(shape: Sequence[int], chunks: Sequence[int]) -> tuple[int, ...]:
    """Count the chunks along each axis, including a partial one at the edge."""
    return tuple((size + chunk - 1) // chunk for size, chunk in zip(shape, chunks, strict=True))


def real_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Give the type of a complex type's two parts, in its byte order. Other types stay as they are.

    Every format describes complex numbers as a last axis of two such parts.
    """
    return np.zeros(0, dtype).real.dtype


class Filter(NamedTuple):
    """One step of encoding that was applied to each chunk, such as shuffle or gzip."""

    name: str  # as in the reader's table of codecs, whatever the format calls it
    settings: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class StoredArray:
    """Where and how a dataset is stored.

    A dataset is one of three kinds:

    - Contiguous: its bytes begin at `offset` in the file.
    - Chunked: it has `chunks`, which lie inside the file (HDF5) or in `chunk_files` (Zarr).
    - Virtual: `mappings` fill hyperslabs of it from its `sources`. Besides HDF5's virtual
      datasets, a `join` is described this way, and so is an array whose bytes are not in C order,
      or whose two sample axes are merged.
    """

    path: StorePath
    name: str
    # The file that holds the bytes (for Zarr, the metadata), then the files that link to it.
    file_versions: tuple[FileVersion, ...]
    shape: tuple[int, ...]
    typestr: str  # the stored number type, as NumPy's `dtype.str`
    needs_library_because: (
        str | None
    )  # why only its format's library can read it; None if the kernel can
    offset: int  # the first byte of a contiguous dataset; otherwise 0
    is_self_contained: bool  # whether the file at `path` is all that is needed to read it
    fill_hex: str  # the fill value's stored bytes, in hexadecimal
    chunks: tuple[int, ...] = ()  # the shape of one chunk
    filters: tuple[Filter, ...] = ()  # in the order in which the writer applied them
    other_file_versions: tuple[FileVersion, ...] = ()  # of virtual sources and external storage
    chunk_table: Array | None = None  # the chunks' addresses, if they are few: see `chunk_table.py`
    sources: tuple["StoredArray", ...] = ()
    mappings: Array | None = None  # see `virtual.py`
    packing: Packing | None = None
    declaration: Declaration | None = None
    chunk_files: ChunkFiles | None = None
    join_axis: int | None = None  # of a `join`: the axis along which its sources follow each other
    merged_axis: int | None = None  # the axis that stands for this and the next of its one source
    may_lack_chunks: bool = True  # whether a chunk at offset 0 is one that was never written

    def replace(self, **changes: Any) -> "StoredArray":
        """Copy the description, with some fields changed.

        This is a faster `dataclasses.replace`, since a first start calls it for each dataset.
        Cached properties are left behind, as the changes may outdate them.
        """
        attributes = vars(self)
        fields = {name: attributes[name] for name in self.__dataclass_fields__}
        copy = object.__new__(StoredArray)
        vars(copy).update(fields, **changes)
        return copy

    @property
    def key(self) -> tuple[StorePath, str]:
        """The file's path and the dataset's name, which tell it from other datasets."""
        return self.path, self.name

    @property
    def dataset(self) -> str | None:
        """Its path inside the file, or None if the file is just this array."""
        if self.name.startswith(WHOLE_FILE):
            return None
        return self.name

    @property
    def identity(self) -> tuple[object, ...]:
        """A value that is equal only for the same dataset in unchanged files."""
        return self.key, self.file_versions, self.other_file_versions

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.typestr)

    @property
    def nbytes(self) -> int:
        """The size of all its values, uncompressed."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        """The size of one chunk, uncompressed."""
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def chunk_grid(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return chunk_grid_of(self.shape, self.chunks)

    @property
    def padded_chunks(self) -> tuple[int, ...]:
        """Its chunk shape on `MAX_NDIM` axes. A virtual array has that of its first source.

        The shape is all ones if it is not chunked.
        """
        if self.mappings is None or not self.sources:
            return pad_to_rank(self.chunks, 1)
        filled_axes = self.mappings[0, virtual.TARGET_AXIS]
        chunks = np.ones(MAX_NDIM, np.int64)
        chunks[filled_axes] = self.sources[0].padded_chunks
        chunks[0] = 1  # the padding axis, to which a source's unused axes are mapped
        return tuple(chunks.tolist())

    @property
    def is_transposed(self) -> bool:
        """Whether its bytes are in another order than C's, as `with_axis_order` describes it."""
        if self.join_axis is not None or self.merged_axis is not None:
            return self.sources[0].is_transposed
        # Only such an array is its own source.
        return bool(self.sources) and self.sources[0].key == self.key

    @property
    def concatenation_axis(self) -> int | None:
        """The axis along which whole sources follow each other, if only they have coordinates.

        That is so in a join, and in most virtual datasets. Otherwise it is None.
        """
        if self.join_axis is not None or self.mappings is None:
            return self.join_axis
        if self.declaration and self.declaration.dimensions:
            return None
        if self.is_transposed or len(self.mappings) != len(self.sources):
            return None
        source_shapes = [source.shape for source in self.sources]
        return virtual.concatenation_axis(self.mappings, len(self.shape), source_shapes)

    def with_axis_order(self, order: Sequence[int]) -> "StoredArray":
        """Describe the same values, given that the bytes run over the axes in this order.

        `order` lists the slowest axis first. Unless it is C's order, the result is a virtual
        array whose one source is the transposed array that the bytes hold in C order.
        """
        is_c_order = list(order) == sorted(order)
        if is_c_order or not all(self.shape):
            return self
        source_shape = tuple(self.shape[axis] for axis in order)
        source_chunks = self.chunks
        if self.chunks:
            source_chunks = tuple(self.chunks[axis] for axis in order)
        chunk_files = self.chunk_files
        if chunk_files:
            source_axes = tuple(order.index(axis) for axis in chunk_files.axes)
            chunk_files = chunk_files._replace(axes=source_axes)
        source = self.replace(
            shape=source_shape, chunks=source_chunks, chunk_files=chunk_files, declaration=None
        )
        return self.replace(
            sources=(source,),
            mappings=virtual.transpose_mapping(self.shape, order),
            chunks=(),
            filters=(),
            chunk_files=None,
        )

    def made_of(
        self, sources: Sequence["StoredArray"], mappings: Array, shape: Sequence[int]
    ) -> "StoredArray":
        """Describe a virtual array with this one's name and type, and no storage of its own."""
        return self.replace(
            shape=tuple(shape),
            sources=tuple(sources),
            mappings=mappings,
            join_axis=None,
            merged_axis=None,
            needs_library_because=None,
            offset=0,
            chunks=(),
            filters=(),
            other_file_versions=(),
            chunk_table=None,
            chunk_files=None,
        )

    def with_axes_merged(self, axis: int) -> "StoredArray":
        """Describe the same values with this axis and the next as one, as `reshape` gives them."""
        shape = list(self.shape)
        shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        mappings = virtual.merge_mappings(self.shape, axis)
        merged = self.made_of([self.replace(declaration=None)], mappings, shape)
        return merged.replace(merged_axis=axis, declaration=None)

    def stored_row(self, row: int) -> int | tuple[int, int]:
        """Give an index on the sample axis as the file has it, which may be on two axes."""
        array = self.segments()[0]
        if array.merged_axis is None:
            return row
        return divmod(row, array.sources[0].shape[array.merged_axis + 1])

    def list_with_sources(self) -> list["StoredArray"]:
        """List the array and all the sources below it, depth first."""
        arrays = [self]
        for source in self.sources:
            if source.sources:
                arrays += source.list_with_sources()
            else:  # saves a call for each of very many sources
                arrays.append(source)
        return arrays

    def leaf_sources(self) -> Sequence["StoredArray"]:
        """List one of each kind among the arrays that hold its bytes: itself, unless virtual."""
        if not self.sources:
            return (self,)
        return self._leaf_sources

    @functools.cached_property
    def _leaf_sources(self) -> list["StoredArray"]:
        leaves: list[StoredArray] = []
        for source in self.sources:
            leaves += source.leaf_sources()
        return one_of_each_kind(leaves)

    def find_source(self, cell: int) -> tuple["StoredArray", int | None]:
        """Find the source of a join that holds this cell of the joined axis.

        Returns the source and the cell's index in it. The index is None if the sources are
        stacked along a new axis, which they lack themselves.
        """
        assert self.mappings is not None and self.join_axis is not None
        axis_from_end = self.join_axis - len(self.shape)
        starts = self.mappings[:, virtual.START, axis_from_end]
        number = int(starts.searchsorted(cell, "right")) - 1
        source = self.sources[number]
        if len(source.shape) != len(self.shape):
            return source, None
        return source, cell - int(starts[number])

    def segments(self) -> list["StoredArray"]:
        """List the datasets that a join is made of, in order. Any other array lists itself."""
        if self.join_axis is None:
            return [self]
        segments = []
        for source in self.sources:
            segments += source.segments()
        return segments


def one_of_each_kind(arrays: Iterable[StoredArray]) -> list[StoredArray]:
    """Pick one array for each way in which these must be read. Among thousands, there are few."""
    by_kind = {}
    for array in arrays:
        kind = (
            array.typestr,
            array.chunks,
            array.filters,
            array.needs_library_because,
            array.packing,
            array.is_self_contained,
            array.chunk_files is None,
        )
        by_kind[kind] = array
    return list(by_kind.values())
