"""Finds the other files that hold a dataset's values: virtual sources and external storage.

If such a file is gone, HDF5 silently gives fill values. So each is looked for here, as HDF5 would
look for it, and its absence is an error.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import h5py

from dali_cosmo._formats.hdf5.files import path_of
from dali_cosmo._formats.hdf5.filters import load_filters
from dali_cosmo._formats.hdf5.links import ONLY_LOCAL, find_dataset
from dali_cosmo._os.machine import absolute_path
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.retry import is_transient
from dali_cosmo._storage.stores.local import LOCAL
from dali_cosmo._storage.stores.path import StorePath

_MAX_NESTING = 8
_SAME_FILE = "."  # as the file name of a source
_HOW_TO_SET = "to its folder before Python starts. ${ORIGIN} may start a path, but not in a list."


class SourceName(NamedTuple):
    """A source of a virtual dataset, as a mapping names it."""

    file: str
    dataset: str


def list_other_files(dataset: h5py.Dataset, depth: int = 0) -> Iterator[StorePath]:
    """Check and name the files, beside its own, that hold the dataset's values."""
    yield from _list_external_files(dataset)
    for source_name in list_sources(dataset):
        with open_source(dataset, source_name, depth) as source:
            yield path_of(source.id)
            yield from list_other_files(source, depth + 1)


@contextlib.contextmanager
def keep_other_files_open(
    dataset: h5py.Dataset, cells: Sequence[range] | None, depth: int = 0
) -> Iterator[list[StorePath]]:
    """Name the other files that these cells need, and keep them open so that HDF5 finds them.

    `cells` of None stands for the whole dataset.
    """
    paths = list(_list_external_files(dataset))
    with contextlib.ExitStack() as stack:
        for source_name in list_sources(dataset, cells):
            source = stack.enter_context(open_source(dataset, source_name, depth))
            paths.append(path_of(source.id))
            paths += stack.enter_context(keep_other_files_open(source, None, depth + 1))
        # HDF5 briefly needs a spare descriptor even for an open file, so fail here if none is left.
        os.close(os.open(os.devnull, os.O_RDONLY))
        yield paths


def _list_external_files(dataset: h5py.Dataset) -> Iterator[StorePath]:
    """Check and name the raw files in which a dataset with external storage keeps its bytes."""
    if not dataset.external:
        return
    if path_of(dataset.id).os_path is None:
        raise Unreadable(f"keeps its values in other files. {ONLY_LOCAL}")
    # The prefix as HDF5 took it from the environment at its start, with ${ORIGIN} expanded.
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    remaining_bytes = dataset.nbytes
    for name, offset, reserved_bytes in dataset.external:
        used_bytes = min(reserved_bytes, remaining_bytes)
        if not used_bytes:
            continue
        remaining_bytes -= used_bytes
        path = absolute_path(os.path.join(prefix, name))
        if not os.path.isfile(path) or os.path.getsize(path) < offset + used_bytes:
            raise Unreadable(
                f"keeps {used_bytes:,} bytes at offset {offset:,} of {path}, which is missing or "
                f"shorter. Restore it, or set HDF5_EXTFILE_PREFIX {_HOW_TO_SET}"
            )
        yield StorePath(LOCAL, path)


def list_sources(dataset: h5py.Dataset, cells: Sequence[range] | None = None) -> list[SourceName]:
    """List a virtual dataset's sources, each once: all, or those that may fill these cells."""
    properties = dataset.id.get_create_plist()
    if properties.get_layout() != h5py.h5d.VIRTUAL:
        return []
    names = []
    for index in range(properties.get_virtual_count()):
        name = source_of_mapping(properties, index)
        if name is None:
            continue
        if cells is None or _may_overlap(properties.get_virtual_vspace(index), cells):
            names.append(name)
    return list(dict.fromkeys(names))


def source_of_mapping(properties: h5py.h5p.PropDCID, index: int) -> SourceName | None:
    """Name a mapping's source. None for a numbered series (%b), which may lack members."""
    file = properties.get_virtual_filename(index)
    dataset = properties.get_virtual_dsetname(index)
    if "%b" in file + dataset:
        return None
    return SourceName(file.replace("%%", "%"), dataset.replace("%%", "%"))


def _may_overlap(space: h5py.h5s.SpaceID, cells: Sequence[range]) -> bool:
    """Whether a mapping's selection may hold any of these cells, going by the bounds of both."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return True
    if space.is_regular_hyperslab():
        is_unlimited = any(h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab())
        if is_unlimited:
            return True
    firsts, lasts = space.get_select_bounds()
    return all(
        run[0] <= last and first <= run[-1]
        for run, first, last in zip(cells, firsts, lasts, strict=True)
    )


@contextlib.contextmanager
def open_source(dataset: h5py.Dataset, name: SourceName, depth: int = 0) -> Iterator[h5py.Dataset]:
    """Open one source of a virtual dataset, which is itself `depth` levels below another."""
    if depth > _MAX_NESTING:
        raise Unreadable(f"is a virtual dataset nested over {_MAX_NESTING} deep, or in a loop.")
    if name.file != _SAME_FILE and path_of(dataset.id).os_path is None:
        raise Unreadable(f"is virtual, with the source {name.file}. {ONLY_LOCAL}")
    with contextlib.ExitStack() as stack:
        try:
            file = dataset.file
            if name.file != _SAME_FILE:
                os_path = locate_source_file(dataset, name.file).os_path
                assert os_path is not None
                # Use HDF5's own access settings, so that this fails whenever its read would.
                settings = file.id.get_access_plist()
                file_id = h5py.h5f.open(os.fsencode(os_path), h5py.h5f.ACC_RDONLY, settings)
                file = stack.enter_context(h5py.File(file_id))
            source = find_dataset(file, name.dataset.strip("/"))
            load_filters(source)
        except (Unreadable, OSError) as error:
            if is_transient(error):
                raise
            raise Unreadable(f"is virtual, and its source {name.file} fails: {error}") from None
        yield source


def locate_source_file(dataset: h5py.Dataset, file_name: str) -> StorePath:
    """Search for the file of a virtual dataset's source, in the same order as HDF5 does."""
    if file_name == _SAME_FILE:
        return path_of(dataset.id)
    if os.path.isabs(file_name):
        if os.path.isfile(file_name):
            return StorePath(LOCAL, file_name)
        file_name = os.path.basename(file_name)

    # HDF5 reads the variable twice: now, as a list and unexpanded; and at its start, as one
    # prefix in which ${ORIGIN} is expanded.
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(":")
    prefixes.append(os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()))
    virtual_file = absolute_path(dataset.file.filename)
    folders = [prefix for prefix in prefixes if prefix]
    folders.append(os.path.dirname(virtual_file))
    folders.append("")  # the working directory
    folders.append(os.path.dirname(os.path.realpath(virtual_file)))
    for folder in folders:
        path = os.path.join(folder, file_name)
        if os.path.isfile(path):
            return StorePath(LOCAL, path)
    raise Unreadable(f"no such file. Restore it, or set HDF5_VDS_PREFIX {_HOW_TO_SET}")
