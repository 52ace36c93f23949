"""Finds the files that `inspect` was given, opens each, and sorts them into kinds."""

import os
from collections.abc import Hashable
from typing import NamedTuple

from dali_cosmo._cli.inspect.families import (
    NO_READ_PATH,
    DatasetFamily,
    FileKind,
    Traits,
    fold_datasets,
    in_natural_order,
    merge_families,
)
from dali_cosmo._cli.terminal import track
from dali_cosmo._errors import DataError
from dali_cosmo._formats.format import DatasetInfo
from dali_cosmo._formats.registry import holds_arrays, use_file
from dali_cosmo._read.routes import route_of
from dali_cosmo._spec.schema import StorageKeys
from dali_cosmo._storage.listing import find_files, is_zarr
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.registry import parse_path


class Survey(NamedTuple):
    """What some files and folders hold."""

    kinds: list[FileKind]
    failures: list[DataError]  # one for each file that could not be opened
    other_files: list[StorePath]  # those in the folders that are hidden, or in no format for fields
    storage: StorageKeys
    typed_urls: dict[StorePath, str]  # the arguments that are URLs, with their secrets: never print


class _FoundFiles(NamedTuple):
    """The files that one argument stands for."""

    data_files: list[StorePath]
    other_files: list[StorePath]


def survey_files(arguments: list[str], storage: StorageKeys, by_storage: bool = False) -> Survey:
    """Open all that the arguments name: files, globs, folders or URLs.

    With `by_storage`, datasets that differ in number type, chunks or filters are kept apart.
    """
    data_files: list[StorePath] = []
    other_files: set[StorePath] = set()
    typed_urls = {}
    for argument in arguments:
        path = parse_path(argument, storage)
        if path.store.is_on_server:
            typed_urls[path] = argument
        found_files = _expand_argument(argument, path, storage)
        data_files += found_files.data_files
        other_files.update(found_files.other_files)
    data_files = list(dict.fromkeys(data_files))
    other_files.difference_update(data_files)

    failures = []
    files_by_contents: dict[Hashable, dict[StorePath, list[DatasetFamily]]] = {}
    for path in track(data_files, "Opening files", len(data_files)):
        try:
            datasets = use_file(path, lambda file: list(file.list_datasets()))
        except DataError as error:
            failures.append(error)
            continue
        families = fold_datasets(_as_family(path, dataset, by_storage) for dataset in datasets)
        contents = tuple(family.folding_key for family in families)
        files_by_contents.setdefault(contents, {})[path] = families

    kinds = [_make_kind(families_by_file) for families_by_file in files_by_contents.values()]
    return Survey(kinds, failures, in_natural_order(other_files), storage, typed_urls)


def _expand_argument(argument: str, path: StorePath, storage: StorageKeys) -> _FoundFiles:
    if not path.is_folder() or is_zarr(path.without_trailing_slashes()):
        files = [file.absolute() for file in find_files([argument], storage)]
        return _FoundFiles(data_files=files, other_files=[])
    found_files = _FoundFiles(data_files=[], other_files=[])
    _walk_folder(path.absolute().without_trailing_slashes(), found_files)
    if not found_files.data_files:
        message = f"{path} holds no HDF5, Zarr, FITS, .npy or .npz file."
        if found_files.other_files:
            example = max(found_files.other_files, key=str)
            message += f" To learn why one is none, name it, as in {example}."
        raise DataError(message)
    return found_files._replace(data_files=in_natural_order(found_files.data_files))


def _walk_folder(folder: StorePath, found_files: _FoundFiles) -> None:
    """Add all that is below a folder to `found_files`. A Zarr store counts as one file."""
    if not folder.can_list():
        raise DataError(f"{folder}: a web server cannot list its files. Name each.")
    for hidden_name in folder.glob(".*"):
        found_files.other_files.append(folder / hidden_name)
    for name in folder.glob("*"):
        path = folder / name
        is_folder = path.is_folder() and not is_zarr(path)
        is_link = path.os_path is not None and os.path.islink(path.os_path)
        if is_folder and not is_link:
            _walk_folder(path, found_files)
        elif not is_folder and holds_arrays(path):
            found_files.data_files.append(path)
        else:
            found_files.other_files.append(path)


def _as_family(file_path: StorePath, dataset: DatasetInfo, by_storage: bool) -> DatasetFamily:
    """Describe a dataset as a family of one. Without `by_storage`, how it is stored is blank."""
    if isinstance(dataset.array, str):  # why it cannot be read
        read_path = NO_READ_PATH
        reason = dataset.array
    elif by_storage:
        read_path, reason = route_of(dataset.array)
    else:
        read_path = ""
        reason = ""
    traits = Traits(
        rank=len(dataset.shape),
        inner_shape=dataset.shape[1:],
        dtype=dataset.dtype,
        chunks=dataset.chunks,
        filters=dataset.filters,
        read_path=read_path,
        reason=reason,
        clues=dataset.clues,
    )
    if not by_storage:
        traits = traits._replace(dtype="", chunks=(), filters=())
    return DatasetFamily(
        files_by_path={dataset.path: [file_path]},
        traits=traits,
        lengths={dataset.shape[0] if dataset.shape else 1},
        is_packed=dataset.is_packed,
        is_integer="int" in dataset.dtype,
    )


def _make_kind(families_by_file: dict[StorePath, list[DatasetFamily]]) -> FileKind:
    """Merge files that have the same families, in the same order."""
    counterparts = zip(*families_by_file.values(), strict=True)
    return FileKind(list(families_by_file), [merge_families(alike) for alike in counterparts])
