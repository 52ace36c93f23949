"""The `Format` of HDF5 and netCDF-4 files."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import suggest
from dali_cosmo._formats.cf.packing import PACKING_ATTRIBUTES
from dali_cosmo._formats.cf.units import have_same_units
from dali_cosmo._formats.declaration import Declaration
from dali_cosmo._formats.format import DatasetInfo, Format, find_only_dataset
from dali_cosmo._formats.hdf5 import label_values, libhdf5, through_h5py
from dali_cosmo._formats.hdf5.chunks import list_chunks
from dali_cosmo._formats.hdf5.describe import describe_dataset
from dali_cosmo._formats.hdf5.files import RemoteHdf5File, open_file
from dali_cosmo._formats.hdf5.filters import load_filters
from dali_cosmo._formats.hdf5.links import (
    find_dataset,
    find_dataset_id,
    follow_link,
    list_paths,
    refuse_external_links,
)
from dali_cosmo._formats.hdf5.listing import list_datasets
from dali_cosmo._formats.hdf5.other_files import list_sources, open_source
from dali_cosmo._formats.hdf5.packing import (
    attach_packing,
    is_netcdf,
    read_packing,
    read_shared_source_packing,
)
from dali_cosmo._formats.hdf5.variables import Hdf5Declarations, Hdf5Variable
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.tables.table import ColumnSelection, Table
from dali_cosmo._spec.paths import natural_sort_key
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion

# These only say how a dataset is stored, so `inspect` does not offer them as labels.
_STORAGE_ATTRIBUTES = {name.decode() for name in PACKING_ATTRIBUTES} | {"_Netcdf4Dimid"}


class Hdf5(Format):
    """An open HDF5 file, which may be netCDF-4."""

    suffixes = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4")
    has_paths = True
    library = "h5py"
    lock = libhdf5.lock

    def __init__(self, path: StorePath) -> None:
        self._remote = RemoteHdf5File(path) if path.os_path is None else None
        self._file = open_file(path, self._remote)
        super().__init__(path.absolute())
        self._declarations = Hdf5Declarations(self._file)
        # Those that `read` has opened. They stay open, since each has its own cache of chunks.
        self._datasets: dict[str, h5py.Dataset] = {}

    def close(self) -> None:
        self._file.close()
        if self._remote and self._remote.failure:  # HDF5 may have carried on after a failed request
            raise self._remote.failure

    def list_paths(self, most_slashes: float = math.inf) -> Iterator[str]:
        return list_paths(self._file, most_slashes)

    def array(self, name: str, unpacking: UnpackOptions) -> StoredArray:
        name = name or self._require_only_dataset()
        variable = self._open_variable(name)
        declared = self._declarations.read_declaration(name, variable)
        packing = read_packing(variable, self._is_netcdf, unpacking)
        array = describe_dataset(self.path, name, variable.id, self._version_of, with_chunks=True)
        if unpacking.is_on and array.needs_library_because and _is_virtual(variable.id):
            declared = _inherit_source_units(declared, variable.id)
        if declared:
            array = array.replace(declaration=declared)
        if unpacking.is_on:
            array = attach_packing(array, variable.id, packing, unpacking)
        return array

    def table(self, name: str, selection: ColumnSelection, unpacking: UnpackOptions) -> Table:
        name = name or self._require_only_dataset()
        variable = self._open_variable(name)
        declared = self._declarations.read_declaration(name, variable)
        packing = read_packing(variable, self._is_netcdf, unpacking)
        table = label_values.read_dataset(self.path, name, variable.id, selection, self._version_of)
        if unpacking.is_on and _is_virtual(variable.id):
            packing = packing or read_shared_source_packing(variable.id, unpacking)
            declared = _inherit_source_units(declared, variable.id)
        if declared:
            table = table._replace(declaration=declared)
        return table.unpack(packing)

    def attribute(self, path: str, selection: ColumnSelection) -> Table:
        if self._remote:
            owner_path = path.rpartition("/")[0]
            refuse_external_links(self._file, owner_path)
        return label_values.read_attribute(self._file, path, selection, self._version_of)

    def numeric_attributes(self, path: str) -> dict[str, bytes]:
        owner = follow_link(self._file, path or "/")
        if owner is None:
            return {}
        attributes = owner.attrs
        numbers = {}
        for name in attributes:
            with contextlib.suppress(*LIBRARY_ERRORS):
                value = np.asarray(attributes[name])
                is_number = value.dtype.kind in "biuf" and value.size == 1
                # A spec could not name an attribute with a slash.
                if is_number and "/" not in name and name not in _STORAGE_ATTRIBUTES:
                    numbers[name] = value.tobytes()
        return numbers

    def list_datasets(self) -> Iterator[DatasetInfo]:
        return list_datasets(self._file)

    def chunk_table(self, array: StoredArray) -> Array:
        return list_chunks(array, find_dataset(self._file, array.name))

    def read(self, array: StoredArray, cells: Sequence[range], out: Array) -> None:
        if array.name not in self._datasets:
            dataset = find_dataset(self._file, array.name)
            load_filters(dataset)
            self._datasets[array.name] = dataset
        through_h5py.read(array, self._datasets[array.name], cells, out)

    @functools.cached_property
    def _is_netcdf(self) -> bool:
        return is_netcdf(self._file)

    def _version_of(self, path: StorePath) -> FileVersion:
        """Give the version that a file had when it was first looked into, and record it."""
        if path not in self.file_versions:
            self.file_versions[path] = FileVersion.of(path)
        return self.file_versions[path]

    def _require_only_dataset(self) -> str:
        """Give the path of the dataset that is meant where the spec names none."""
        name = find_only_dataset(self.list_datasets())
        if name:
            return name
        choices = suggest("", sorted(self.list_paths(), key=natural_sort_key))
        raise Unreadable(f"has not just one dataset, so the spec must name a `dataset`. {choices}")

    def _open_variable(self, name: str) -> Hdf5Variable:
        if self._remote:
            refuse_external_links(self._file, name)
        return Hdf5Variable(find_dataset_id(self._file, name))


def _is_virtual(dataset_id: h5py.h5d.DatasetID) -> bool:
    if dataset_id.get_offset():  # it is contiguous, which is much quicker to ask
        return False
    return bool(dataset_id.get_create_plist().get_layout() == h5py.h5d.VIRTUAL)


def _inherit_source_units(
    declared: Declaration | None, dataset_id: h5py.h5d.DatasetID
) -> Declaration | None:
    """Give a virtual dataset the units of its sources, unless it has its own.

    This is for one that h5py reads. HDF5 then joins the sources' numbers as they are, so they must
    all have the same units.
    """
    dataset = h5py.Dataset(dataset_id)
    first: Declaration | None = None
    for source_name in list_sources(dataset):
        with open_source(dataset, source_name) as source:
            declarations = Hdf5Declarations(source.file)
            current = declarations.read_declaration(source_name.dataset, Hdf5Variable(source.id))
        if current is None or not current.units:
            continue
        if first is None:
            first = current
        if not have_same_units(first, current):
            raise Unreadable(
                f"{dataset.name} is virtual, and joins sources in {first.units!r:.80} and "
                f"{current.units!r:.80}. Name their files in `files`."
            )
    if first is None or (declared and declared.units):
        return declared
    dimensions = declared.dimensions if declared else ()
    return Declaration(first.units, first.calendar, dimensions)
