"""Every dataset of a file, for `inspect`. One that cannot be read is listed with the reason."""

import contextlib
from collections.abc import Iterator

import h5py

from dali_cosmo._formats.format import DatasetInfo
from dali_cosmo._formats.hdf5.attributes import Attributes
from dali_cosmo._formats.hdf5.clues import ClueFinder
from dali_cosmo._formats.hdf5.describe import describe
from dali_cosmo._formats.hdf5.files import walk
from dali_cosmo._formats.hdf5.filters import filters_in
from dali_cosmo._formats.hdf5.netcdf import packing_of
from dali_cosmo._formats.packing import Unpacking
from dali_cosmo._spec.paths import natural_order
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable, explained


def listed_datasets(file: h5py.File) -> Iterator[DatasetInfo]:
    finder, is_openpmd = ClueFinder(file), "openPMD" in file.attrs
    items = sorted(walk(file), key=lambda found: natural_order(found[0]))
    for path, item in items:
        if isinstance(item, h5py.Dataset):
            finder.note(path, item)
    for path, item in items:
        if item is None or isinstance(item, h5py.Dataset):
            yield _listed(file, path, item, finder)
        elif is_openpmd and {"value", "shape"} <= item.attrs.keys():
            yield DatasetInfo(path, "a constant, stored without its cells")


def _listed(
    file: h5py.File, path: str, item: h5py.Dataset | None, finder: ClueFinder
) -> DatasetInfo:
    try:
        listed = DatasetInfo(path, array := describe(file, path), array.shape)
    except (Unreadable, *LIBRARY_ERRORS) as error:
        listed = DatasetInfo(path, explained(error).removeprefix(f"{path} ").split(". ")[0])
    if item is None:
        return listed
    with contextlib.suppress(Unreadable, *LIBRARY_ERRORS):
        listed = listed._replace(
            shape=listed.shape or (item.shape or ()) + item.dtype.shape,
            dtype="compound" if item.dtype.names else str(item.dtype.base),
            chunks=item.chunks or (),
            filters=tuple(each.name for each in filters_in(item.id.get_create_plist())),
            clues=finder.of(path, item),
        )
        packing = packing_of(item.id, Attributes(item.id), False, Unpacking())
        listed = listed._replace(is_packed=bool(packing))
    return listed
