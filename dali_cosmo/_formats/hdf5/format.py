"""An open HDF5 file, behind the seam that all formats share."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import suggest
from dali_cosmo._formats.cf.packing import ATTRIBUTES
from dali_cosmo._formats.cf.units import are_same
from dali_cosmo._formats.declaration import Declaration
from dali_cosmo._formats.format import DatasetInfo, Format, only_dataset
from dali_cosmo._formats.hdf5 import label_values, libhdf5, netcdf, through_h5py
from dali_cosmo._formats.hdf5.attributes import Attributes
from dali_cosmo._formats.hdf5.chunks import list_chunks
from dali_cosmo._formats.hdf5.describe import described
from dali_cosmo._formats.hdf5.dimensions import Dimensions
from dali_cosmo._formats.hdf5.elsewhere import opened_source, source_names
from dali_cosmo._formats.hdf5.files import (
    InAStore,
    file_name_of,
    find_dataset,
    find_dataset_id,
    open_file,
    paths_in,
    require_in_own_file,
)
from dali_cosmo._formats.hdf5.listing import listed_datasets
from dali_cosmo._formats.packing import Packing, Unpacking
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.tables.table import Selection, Table
from dali_cosmo._spec.paths import natural_order, scheme_of
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.versions import FileVersion

_STORAGE_ATTRIBUTES = (*map(bytes.decode, ATTRIBUTES), "_Netcdf4Dimid")


class Hdf5(Format):
    suffixes = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4")
    has_paths, library, lock = True, "h5py", libhdf5.lock

    def __init__(self, path: str) -> None:
        self._far = InAStore(path) if scheme_of(path) else None
        self._file = open_file(path, self._far)
        super().__init__(file_name_of(self._file.id))
        self._dimensions = Dimensions(self._file)
        self._datasets: dict[str, h5py.Dataset] = {}  # each keeps its cache of chunks

    def close(self) -> None:
        self._file.close()
        if self._far and self._far.failure:
            raise self._far.failure

    def paths(self, most_slashes: float = math.inf) -> Iterator[str]:
        return paths_in(self._file, most_slashes)

    def array(self, name: str, unpacking: Unpacking) -> StoredArray:
        name = name or self._only_dataset()
        stored, declared, packing = self._dataset(name, unpacking)
        array = described(self.path, name, stored, True, self._version_of)
        if unpacking.is_on and array.obstacle and _is_virtual(stored):
            declared = _with_sources_units(declared, stored)
        array = array.but(declared=declared) if declared else array
        return netcdf.with_packing(array, stored, packing, unpacking) if unpacking.is_on else array

    def table(self, name: str, selection: Selection, unpacking: Unpacking) -> Table:
        name = name or self._only_dataset()
        stored, declared, packing = self._dataset(name, unpacking)
        table = label_values.dataset(self.path, name, stored, selection, self._version_of)
        if _is_virtual(stored) and unpacking.is_on:
            packing = packing or netcdf.of_virtual_label(stored, unpacking)
            declared = _with_sources_units(declared, stored)
        return (table._replace(declared=declared) if declared else table).unpacked(packing)

    def attribute(self, path: str, selection: Selection) -> Table:
        if self._far:
            require_in_own_file(self._file, path.rpartition("/")[0])
        return label_values.attribute(self._file, path, selection, self._version_of)

    def numbers_at(self, path: str) -> dict[str, bytes]:
        try:
            attributes, found = self._file[path or "/"].attrs, {}
        except (KeyError, RuntimeError):  # a link that dangles
            return {}
        for name in attributes:
            with contextlib.suppress(*LIBRARY_ERRORS):
                value = np.asarray(attributes[name])
                is_number = value.dtype.kind in "biuf" and value.size == 1
                if is_number and "/" not in name and name not in _STORAGE_ATTRIBUTES:
                    found[name] = value.tobytes()
        return found

    def walk(self) -> Iterator[DatasetInfo]:
        return listed_datasets(self._file)

    def chunk_table(self, array: StoredArray) -> Array:
        return list_chunks(array, find_dataset(self._file, array.name))

    def read(self, array: StoredArray, cells: Sequence[range], out: Array) -> None:
        if array.name not in self._datasets:
            self._datasets[array.name] = through_h5py.open_dataset(self._file, array.name)
        through_h5py.read(array, self._datasets[array.name], cells, out)

    @functools.cached_property
    def _is_netcdf(self) -> bool:
        return netcdf.is_netcdf(self._file.id)

    def _version_of(self, path: str) -> FileVersion:
        if path not in self.file_versions:
            self.file_versions[path] = FileVersion.of(path)
        return self.file_versions[path]

    def _only_dataset(self) -> str:
        if name := only_dataset(self.walk()):
            return name
        choices = suggest("", sorted(self.paths(), key=natural_order))
        raise Unreadable(f"has not just one dataset, so the spec must name a `dataset`. {choices}")

    def _dataset(
        self, name: str, unpacking: Unpacking
    ) -> tuple[h5py.h5d.DatasetID, Declaration | None, Packing | None]:
        if self._far:
            require_in_own_file(self._file, name)
        stored = find_dataset_id(self._file, name)
        attributes = Attributes(stored)
        declared = self._dimensions.declared(name, stored, attributes)
        return stored, declared, netcdf.packing_of(stored, attributes, self._is_netcdf, unpacking)


def _with_sources_units(own: Declaration | None, stored: h5py.h5d.DatasetID) -> Declaration | None:
    """For a virtual dataset whose sources HDF5 joins, so that none can be converted."""
    dataset, first = h5py.Dataset(stored), None
    for file_name, name in source_names(dataset, None):
        with opened_source(dataset, file_name, name, 0) as source:
            found = Dimensions(source.file).declared(name, source.id, Attributes(source.id))
        if not found or not found.units:
            continue
        first = first or found
        if not are_same(first, found):
            raise Unreadable(
                f"{dataset.name} is virtual, and joins sources in {first.units!r:.80} and "
                f"{found.units!r:.80}. Name their files in `files`."
            )
    if first is None or (own and own.units):
        return own
    return Declaration(first.units, first.calendar, own.dimensions if own else ())


def _is_virtual(stored: h5py.h5d.DatasetID) -> bool:
    return not stored.get_offset() and stored.get_create_plist().get_layout() == h5py.h5d.VIRTUAL
