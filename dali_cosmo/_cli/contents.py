"""What some files hold, with repeated groups and files of one kind folded together."""

import collections
import contextlib
import dataclasses
import os
import re
from typing import Any, NamedTuple

import h5py
import numpy as np

from dali_cosmo._cli.terminal import track
from dali_cosmo._errors import DataError
from dali_cosmo._formats import npy
from dali_cosmo._formats.describe import describe
from dali_cosmo._formats.files import (
    H5PY_ERRORS,
    Stamp,
    Unreadable,
    explained,
    naming_the_file,
    walk,
    with_file,
)
from dali_cosmo._formats.filters import filters_of
from dali_cosmo._machine import absolute
from dali_cosmo._spec.paths import find_files, natural_order

NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
_FOLD_FROM = 3
_FILES_TO_COMPARE = 20
_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".npy")


class Form(NamedTuple):
    """All about a dataset but its name and the length of its first axis."""

    rank: int
    inner_shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...]
    filters: tuple[str, ...]
    read_path: str
    reason: str


@dataclasses.dataclass
class Entry:
    """One dataset, or several whose paths differ only in their numbers."""

    paths: list[str]
    form: Form
    lengths: set[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return (max(self.lengths), *self.form.inner_shape)[: self.form.rank]

    @property
    def parts(self) -> list[str | None]:
        """The pieces of the path, with None for each number that varies."""
        columns = zip(*map(NUMBER.split, self.paths), strict=True)
        return [column[0] if len(set(column)) == 1 else None for column in columns]

    @property
    def name(self) -> str:
        return "".join("*" if part is None else part for part in self.parts)

    @property
    def numbers(self) -> set[tuple[str, ...]]:
        varying = [at for at, part in enumerate(self.parts) if part is None]
        return {tuple(pieces[at] for at in varying) for pieces in map(NUMBER.split, self.paths)}


@dataclasses.dataclass
class Kind:
    """Files with the same datasets."""

    files: list[str]
    entries: list[Entry]

    def varying_attributes(self) -> list[str]:
        """The numeric attributes that differ between files: often a simulation's parameters."""
        if len(self.files) == 1 or npy.is_npy(self.files[0]):
            return []
        first, *others = (with_file(path, _attributes) for path in self.files[:_FILES_TO_COMPARE])
        return [
            name
            for name, value in first.items()
            if all(name in other for other in others) and any(o[name] != value for o in others)
        ]


def survey(arguments: list[str]) -> tuple[list[Kind], list[DataError]]:
    paths = list(dict.fromkeys(path for argument in arguments for path in _files_in(argument)))
    kinds: dict[Any, Kind] = {}
    failures = []
    for path in track(paths, "Opening files", len(paths)):
        try:
            entries = [_npy_entry(path)] if npy.is_npy(path) else with_file(path, _entries)
        except DataError as error:
            failures.append(error)
            continue
        key = tuple((tuple(entry.paths), entry.form) for entry in entries)
        kind = kinds.setdefault(key, Kind([], entries))
        kind.files.append(path)
        for known, entry in zip(kind.entries, entries, strict=True):
            known.lengths |= entry.lengths
    return list(kinds.values()), failures


def _files_in(argument: str) -> list[str]:
    if not os.path.isdir(argument):
        return [absolute(path) for path in find_files([argument])]
    below = (
        os.path.join(folder, name)
        for folder, _, names in os.walk(absolute(argument))
        for name in names
    )
    found = [path for path in below if path.lower().endswith(_SUFFIXES) or h5py.is_hdf5(path)]
    if not found:
        raise DataError(f"{argument} holds no HDF5 or .npy file.")
    return sorted(found, key=natural_order)


def _entries(file: h5py.File) -> list[Entry]:
    alike: dict[Any, list[Entry]] = collections.defaultdict(list)
    for path, item in sorted(walk(file), key=lambda found: natural_order(found[0])):
        if item is None or isinstance(item, h5py.Dataset):
            entry = _entry(file, path, item)
            alike[tuple(NUMBER.split(path)[::2]), entry.form].append(entry)
    entries = []
    for some in alike.values():
        lengths = set.union(*(entry.lengths for entry in some))
        folded = Entry([entry.paths[0] for entry in some], some[0].form, lengths)
        entries += [folded] if len(some) >= _FOLD_FROM else some
    return entries


def _entry(file: h5py.File, path: str, dataset: h5py.Dataset | None) -> Entry:
    try:
        read_path, reason = map(str, describe(file, path).route)
    except (Unreadable, *H5PY_ERRORS) as error:
        read_path, reason = "none", explained(error).removeprefix(f"{path} ").split(". ")[0]
    shape, dtype, chunks, filters = (), "", (), []
    with contextlib.suppress(*H5PY_ERRORS):
        if dataset is not None:
            shape, chunks, filters = dataset.shape or (), dataset.chunks or (), filters_of(dataset)
            shape += dataset.dtype.shape
            dtype = "compound" if dataset.dtype.names else str(dataset.dtype.base)
    names = tuple(each.name for each in filters)
    form = Form(len(shape), shape[1:], dtype, chunks, names, read_path, reason)
    return Entry([path], form, set(shape[:1] or [1]))


def _npy_entry(path: str) -> Entry:
    array = naming_the_file(path, lambda: npy.describe(Stamp.of(path)))
    form = Form(len(array.shape), array.shape[1:], str(array.dtype), (), (), *array.route)
    return Entry([array.name], form, set(array.shape[:1] or [1]))


def _attributes(file: h5py.File) -> dict[str, bytes]:
    found = {}
    for path, item in [("", file), *walk(file)]:
        for name in item.attrs if item is not None else ():
            with contextlib.suppress(*H5PY_ERRORS):
                value = np.asarray(item.attrs[name])
                if value.dtype.kind in "biuf" and value.shape == () and "/" not in name:
                    found[f"{path}/{name}".lstrip("/")] = value.tobytes()
    return found
