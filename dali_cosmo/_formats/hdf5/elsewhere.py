"""Datasets whose bytes lie in other files. If those are gone, HDF5 silently gives fill values."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import h5py

from dali_cosmo._formats.hdf5.files import ONLY_LOCAL, file_name_of, find_dataset
from dali_cosmo._formats.hdf5.filters import load_filters
from dali_cosmo._os.machine import absolute
from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.retry import is_transient

_MAX_NESTING = 8
_HOW_TO_SET = "to its folder before Python starts. ${ORIGIN} may start a path, but not in a list."


def other_files(dataset: h5py.Dataset, depth: int = 0) -> Iterator[str]:
    """Check and name the files, beside its own, that hold the dataset's values."""
    yield from _external_files(dataset)
    for file_name, name in source_names(dataset, None):
        with opened_source(dataset, file_name, name, depth) as source:
            yield file_name_of(source.id)
            yield from other_files(source, depth + 1)


@contextlib.contextmanager
def files_held(
    dataset: h5py.Dataset, cells: Sequence[range] | None, depth: int = 0
) -> Iterator[list[str]]:
    """Name the other files that `cells` needs, and hold them open so HDF5 is sure to find them."""
    paths = list(_external_files(dataset))
    with contextlib.ExitStack() as stack:
        for file_name, name in source_names(dataset, cells):
            source = stack.enter_context(opened_source(dataset, file_name, name, depth))
            paths.append(file_name_of(source.id))
            paths += stack.enter_context(files_held(source, None, depth + 1))
        # HDF5 briefly needs a spare descriptor even for an open file, so fail here if none is left.
        os.close(os.open(os.devnull, os.O_RDONLY))
        yield paths


def _external_files(dataset: h5py.Dataset) -> Iterator[str]:
    if dataset.external and scheme_of(file_name_of(dataset.id)):
        raise Unreadable(f"keeps its values in other files. {ONLY_LOCAL}")
    prefix = _settled_prefix(dataset, "get_efile_prefix") if dataset.external else ""
    remaining = dataset.nbytes
    for name, offset, size in dataset.external or ():
        used = min(size, remaining)
        remaining -= used
        path = absolute(os.path.join(prefix, name))
        if used and (not os.path.isfile(path) or os.path.getsize(path) < offset + used):
            raise Unreadable(
                f"keeps {used:,} bytes at offset {offset:,} of {path}, which is missing or "
                f"shorter. Restore it, or set HDF5_EXTFILE_PREFIX {_HOW_TO_SET}"
            )
        if used:
            yield path


def _settled_prefix(dataset: h5py.Dataset, getter: str) -> str:
    """The search prefix as HDF5 took it from the environment at start, with ${ORIGIN} expanded."""
    return os.fsdecode(getattr(dataset.id.get_access_plist(), getter)())


def source_names(dataset: h5py.Dataset, cells: Sequence[range] | None) -> list[tuple[str, str]]:
    properties = dataset.id.get_create_plist()
    if properties.get_layout() != h5py.h5d.VIRTUAL:
        return []
    found = []
    for place in range(properties.get_virtual_count()):
        names = names_in_mapping(properties, place)
        if names and _touches(properties.get_virtual_vspace(place), cells):
            found.append(names)
    return list(dict.fromkeys(found))


def names_in_mapping(properties: h5py.h5p.PropDCID, place: int) -> tuple[str, str] | None:
    """A mapping's source file and dataset. None for a %b series, which may lack members."""
    file, name = properties.get_virtual_filename(place), properties.get_virtual_dsetname(place)
    return None if "%b" in file + name else (file.replace("%%", "%"), name.replace("%%", "%"))


def _touches(space: h5py.h5s.SpaceID, cells: Sequence[range] | None) -> bool:
    if cells is None or space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return True
    if space.is_regular_hyperslab() and h5py.h5s.UNLIMITED in sum(
        space.get_regular_hyperslab(), ()
    ):
        return True
    spans = zip(cells, *space.get_select_bounds(), strict=True)
    return all(run[0] <= last and first <= run[-1] for run, first, last in spans)


@contextlib.contextmanager
def opened_source(
    dataset: h5py.Dataset, file_name: str, name: str, depth: int
) -> Iterator[h5py.Dataset]:
    if depth > _MAX_NESTING:
        raise Unreadable(f"is a virtual dataset nested over {_MAX_NESTING} deep, or in a loop.")
    if file_name != "." and scheme_of(file_name_of(dataset.id)):
        raise Unreadable(f"is virtual, with the source {file_name}. {ONLY_LOCAL}")
    with contextlib.ExitStack() as stack:
        try:
            file = dataset.file
            if file_name != ".":
                # Use HDF5's own access settings, so that this fails whenever its read would.
                path, settings = locate(dataset, file_name), file.id.get_access_plist()
                opened = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, settings)
                file = stack.enter_context(h5py.File(opened))
            source = find_dataset(file, name.strip("/"))
            load_filters(source)
        except (Unreadable, OSError) as error:
            if is_transient(error):
                raise
            raise Unreadable(f"is virtual, and its source {file_name} fails: {error}") from None
        yield source


def locate(dataset: h5py.Dataset, name: str) -> str:
    """Search for a source's file as HDF5 does."""
    if name == ".":
        return file_name_of(dataset.id)
    if os.path.isabs(name):
        if os.path.isfile(name):
            return name
        name = os.path.basename(name)
    own = absolute(dataset.file.filename)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(":")  # current values, unexpanded
    prefixes.append(_settled_prefix(dataset, "get_virtual_prefix"))
    beside = os.path.dirname(own), "", os.path.dirname(os.path.realpath(own))
    for folder in (*filter(None, prefixes), *beside):
        if os.path.isfile(path := os.path.join(folder, name)):
            return path
    raise Unreadable(f"no such file. Restore it, or set HDF5_VDS_PREFIX {_HOW_TO_SET}")
