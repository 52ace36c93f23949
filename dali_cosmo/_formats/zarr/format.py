"""The `Format` of Zarr stores."""

import math
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import suggest
from dali_cosmo._formats.cf.packing import PACKING_ATTRIBUTES
from dali_cosmo._formats.format import (
    DatasetInfo,
    Format,
    brief_reason,
    find_only_dataset,
    require_label_size,
)
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.stored_array import WHOLE_FILE, StoredArray
from dali_cosmo._formats.tables.table import ColumnSelection, Table, select_from_dataset
from dali_cosmo._formats.zarr.decoding import read_values
from dali_cosmo._formats.zarr.describe import describe_array
from dali_cosmo._formats.zarr.hierarchy import Hierarchy
from dali_cosmo._formats.zarr.layout import FolderId
from dali_cosmo._formats.zarr.variables import ZarrDeclarations, ZarrVariable, sibling_path
from dali_cosmo._formats.zarr.versions import ArrayVersions
from dali_cosmo._spec.paths import natural_sort_key
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.stores.path import StorePath

_ANY_NUMBER_OF_THREADS = 2**30


class Zarr(Format):
    """An open Zarr store, whose root is a group or a single array."""

    suffixes = (".zarr",)
    has_paths = True
    library = "zarr-python"
    lock = threading.Semaphore(_ANY_NUMBER_OF_THREADS)  # zarr-python needs no lock

    def __init__(self, path: StorePath) -> None:
        # A store is a folder, so there is no one file for `Format.__init__` to take the version of.
        self._hierarchy = Hierarchy(path)
        self._declarations = ZarrDeclarations(self._hierarchy.find_array)
        self.path = self._hierarchy.root
        self.file_versions = self._hierarchy.file_versions

    def list_paths(self, most_slashes: float = math.inf) -> Iterator[str]:
        return iter(self._hierarchy.list_paths(most_slashes))

    def array(self, name: str, unpacking: UnpackOptions) -> StoredArray:
        path = name or self._find_only_array()
        shown_name = path or WHOLE_FILE
        zarr_array = self._hierarchy.require_array(path)
        metadata_version = self._hierarchy.metadata_version(path)
        array, axis_order = describe_array(self.path, shown_name, zarr_array, metadata_version)
        folder = self._hierarchy.folder_of(path)
        if array.chunk_files and folder.os_path is not None:
            self._hierarchy.version_of(folder)  # so that another folder outdates a saved scan
            folder_id = FolderId.of(folder.os_path)
            array = array.replace(chunk_files=array.chunk_files._replace(folder=folder_id))
        variable = ZarrVariable(zarr_array)
        array = array.replace(
            packing=variable.read_packing(shown_name, unpacking),
            declaration=self._declarations.read_declaration(path, variable),
        )
        if array.needs_library_because:  # zarr-python undoes any transposition itself
            return array
        return array.with_axis_order(axis_order)

    def table(self, name: str, selection: ColumnSelection, unpacking: UnpackOptions) -> Table:
        path = name or self._find_only_array()
        variable = ZarrVariable(self._hierarchy.require_array(path))
        require_label_size(path, variable.array.size * variable.dtype.itemsize)
        table = select_from_dataset(path, read_values(variable.array), selection)
        table = table._replace(
            declaration=self._declarations.read_declaration(path, variable),
            absent_chunk=self._hierarchy.find_absent_chunk(path),
        )
        return table.unpack(variable.read_packing(path, unpacking))

    def attribute(self, path: str, selection: ColumnSelection) -> Table:
        node_path, _, name = path.rpartition("/")
        attributes = self._hierarchy.require_node(node_path).attrs
        if name not in attributes:
            raise Unreadable(f"/{node_path} has no attribute {name!r}. {suggest(name, attributes)}")
        return select_from_dataset(f"the attribute {path}", np.asarray(attributes[name]), selection)

    def numeric_attributes(self, path: str) -> dict[str, bytes]:
        numbers = {}
        for name, value in self._hierarchy.require_node(path).attrs.asdict().items():
            # A spec could not name an attribute with a slash.
            is_number = isinstance(value, int | float)
            if is_number and "/" not in name and name.encode() not in PACKING_ATTRIBUTES:
                numbers[name] = repr(value).encode()
        return numbers

    def list_datasets(self) -> Iterator[DatasetInfo]:
        paths = sorted(self.list_paths(), key=natural_sort_key) or [""]
        variables = {}
        grid_paths = set()  # of the arrays that only describe the grid of others
        for path in paths:
            variable = self._declarations.find_variable(path)
            if variable is not None:
                variables[path] = variable
                for name in variable.attributes.grid_variables():
                    grid_paths.add(sibling_path(path, name))
        for path in paths:
            node = self._hierarchy.find_node(path)
            if isinstance(node, Unreadable):
                yield DatasetInfo(path, brief_reason(path, node))
        for path, variable in variables.items():
            yield self._inspect_array(path, variable, describes_grid=path in grid_paths)

    def pin_chunk_versions(self, array: StoredArray, versions: ArrayVersions) -> "Zarr":
        """Prepare to `read` an array, with its chunk files pinned to these versions."""
        self._hierarchy.require_array(array.dataset or "")  # its metadata is not among them
        self._hierarchy.pinned_version_of = versions.file_version
        return self

    def read(self, array: StoredArray, cells: Sequence[range], out: Array) -> None:
        zarr_array = self._hierarchy.require_array(array.dataset or "")
        selection = tuple(slice(run.start, run.stop, run.step) for run in cells)
        values = read_values(zarr_array, selection[: zarr_array.ndim])
        if values.dtype.kind == "c":  # the last of `cells` selects among the two parts
            parts = np.stack([values.real, values.imag], -1)
            values = parts[..., selection[-1]]
        out[...] = values

    def _inspect_array(
        self, path: str, variable: ZarrVariable, describes_grid: bool
    ) -> DatasetInfo:
        """List one array for `inspect`, with the reason if it cannot be read."""
        clues = self._declarations.read_clues(path, variable)
        if describes_grid:
            clues = clues._replace(is_coordinate=True)
        info = DatasetInfo(
            path=path or WHOLE_FILE,
            array="",
            shape=variable.shape,
            dtype=str(variable.array.dtype),
            chunks=variable.array.chunks,
            clues=clues,
        )
        try:
            array = self.array(path, UnpackOptions(is_explicit=True))
        except (Unreadable, *LIBRARY_ERRORS) as error:
            return info._replace(array=brief_reason(path, error))
        return info._replace(
            array=array,
            shape=array.shape,
            filters=tuple(codec.name for codec in array.leaf_sources()[0].filters),
            is_packed=array.packing is not None,
        )

    def _find_only_array(self) -> str:
        """Give the path of the store's one array that is no coordinate, or else the root's."""
        if self._hierarchy.find_array("") is not None:
            return ""
        self._hierarchy.require_node("")
        try:
            return find_only_dataset(self.list_datasets())
        except Unreadable:  # the store cannot be listed
            return ""
