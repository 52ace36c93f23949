"""Lists every dataset of a file, for `inspect`. One that cannot be read comes with the reason."""

import contextlib
from collections.abc import Iterator

import h5py

from dali_cosmo._formats.format import DatasetInfo, brief_reason
from dali_cosmo._formats.hdf5.clues import ClueFinder
from dali_cosmo._formats.hdf5.describe import describe_by_name
from dali_cosmo._formats.hdf5.filters import list_filters
from dali_cosmo._formats.hdf5.links import follow_link, list_paths
from dali_cosmo._formats.hdf5.packing import read_packing
from dali_cosmo._formats.hdf5.variables import Hdf5Variable
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._spec.paths import natural_sort_key
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable


def list_datasets(file: h5py.File) -> Iterator[DatasetInfo]:
    """List the datasets and the dangling links, in the natural order of their paths."""
    targets = {
        path: follow_link(file, path) for path in sorted(list_paths(file), key=natural_sort_key)
    }
    datasets = {
        path: target for path, target in targets.items() if isinstance(target, h5py.Dataset)
    }
    clue_finder = ClueFinder(file, datasets)
    is_openpmd = "openPMD" in file.attrs
    for path, target in targets.items():
        if target is None:
            yield _describe_or_explain(file, path)
        elif path in datasets:
            yield _add_details(_describe_or_explain(file, path), target, clue_finder)
        elif is_openpmd and "value" in target.attrs and "shape" in target.attrs:
            yield DatasetInfo(path, "a constant, stored without its cells")


def _describe_or_explain(file: h5py.File, path: str) -> DatasetInfo:
    try:
        array = describe_by_name(file, path)
    except (Unreadable, *LIBRARY_ERRORS) as error:
        return DatasetInfo(path, brief_reason(path, error))
    return DatasetInfo(path, array, array.shape)


def _add_details(info: DatasetInfo, dataset: h5py.Dataset, clue_finder: ClueFinder) -> DatasetInfo:
    """Add as much as h5py can tell, also of a dataset that no field could take."""
    with contextlib.suppress(Unreadable, *LIBRARY_ERRORS):
        dtype = dataset.dtype
        filters = list_filters(dataset.id.get_create_plist())
        info = info._replace(
            shape=info.shape or (dataset.shape or ()) + dtype.shape,
            dtype="compound" if dtype.names else str(dtype.base),
            chunks=dataset.chunks or (),
            filters=tuple(stored.name for stored in filters),
            clues=clue_finder.find_clues(info.path, dataset),
        )
        # netCDF's default fill alone does not make a dataset count as packed.
        packing = read_packing(Hdf5Variable(dataset.id), in_netcdf=False, unpacking=UnpackOptions())
        info = info._replace(is_packed=packing is not None)
    return info
