"""What some files hold, with repeated groups and files of one kind folded together."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from dali_cosmo._cli.numbered import Numbered, without_numbers
from dali_cosmo._cli.terminal import track
from dali_cosmo._errors import DataError
from dali_cosmo._formats import npy, packing
from dali_cosmo._formats.attributes import Attributes
from dali_cosmo._formats.component_names import vectors_among
from dali_cosmo._formats.declared import Declarations, Declared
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

_FOLD_NAMES_FROM = 3
_EXAMPLES = 20  # files or groups whose attributes are compared
_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4", ".npy", ".npz")
_STORAGE_ATTRIBUTES = (*map(bytes.decode, packing.ATTRIBUTES), "_Netcdf4Dimid")


class Form(NamedTuple):
    """All about a dataset but its name and the length of its first axis."""

    rank: int
    inner_shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...]
    filters: tuple[str, ...]
    read_path: str
    reason: str
    declared: Declared = Declared()


@dataclasses.dataclass(eq=False)
class Entry:
    """One dataset, or several whose paths differ only in their numbers, over some files."""

    files_of: dict[str, list[str]]  # for each path, the files that have it
    form: Form
    lengths: set[int]  # of the first axis
    is_packed: bool = False  # in any file
    is_integer: bool = False  # in all files

    @property
    def paths(self) -> list[str]:
        return list(self.files_of)

    @functools.cached_property
    def numbered(self) -> Numbered:
        return Numbered(self.files_of)

    @property
    def name(self) -> str:
        return str(self.numbered)

    @property
    def shape(self) -> tuple[int, ...]:
        return (max(self.lengths), *self.form.inner_shape)[: self.form.rank]

    @functools.cached_property
    def size(self) -> int:
        """About how many values it has, over all paths and files."""
        return math.prod(self.shape) * sum(map(len, self.files_of.values()))

    @property
    def likeness(self) -> tuple[object, ...]:
        """Equal for datasets that may fold. Declared variables, such as z500 and z850, never do."""
        variable = self.form.declared.source and self.paths[0].rpartition("/")[2]
        return without_numbers(self.paths[0]), variable, self.form

    @property
    def examples(self) -> list[tuple[str, str]]:
        """A few of its files, each with a path there."""
        places = ((file, path) for path, files in self.files_of.items() for file in files)
        return list(itertools.islice(places, _EXAMPLES))

    def by_own_name(self) -> list["Entry"]:
        """An entry for each last part of the path, so that `tracer1` and `tracer2` are two."""
        parts: dict[str, dict[str, list[str]]] = {}
        for path, files in self.files_of.items():
            parts.setdefault(path.rpartition("/")[2], {})[path] = files
        return [dataclasses.replace(self, files_of=own) for own in parts.values()]


@dataclasses.dataclass(eq=False)
class Kind:
    """Files with the same datasets, but for the numbers in their paths."""

    files: list[str]
    entries: list[Entry]

    @property
    def is_npy(self) -> bool:
        return npy.is_npy(self.files[0])

    def varying_attributes(self) -> list[str]:
        """The numeric attributes that differ between files: often a simulation's parameters."""
        if len(self.files) == 1 or self.is_npy:
            return []
        return varying([with_file(path, _all_attributes) for path in self.files[:_EXAMPLES]])


class Survey(NamedTuple):
    kinds: list[Kind]
    failures: list[DataError]
    other_files: list[str]  # in the folders, and neither HDF5 nor .npy


def survey(arguments: list[str], by_storage: bool = False) -> Survey:
    """With `by_storage`, datasets that differ in number type, chunks or filters are kept apart."""
    others: list[str] = []
    paths = list(dict.fromkeys(path for each in arguments for path in _files_in(each, others)))
    alike: dict[Any, dict[str, list[Entry]]] = {}
    failures = []
    for path in track(paths, "Opening files", len(paths)):
        try:
            datasets = _datasets_in(path)
        except DataError as error:
            failures.append(error)
            continue
        entries = list(_folded(datasets if by_storage else map(_without_storage, datasets)))
        key = tuple(entry.likeness for entry in entries)
        alike.setdefault(key, {})[path] = entries
    kinds = [
        Kind(list(files), list(map(joined, zip(*files.values(), strict=True))))
        for files in alike.values()
    ]
    return Survey(kinds, failures, sorted(set(others) - set(paths), key=natural_order))


def _files_in(argument: str, others: list[str]) -> list[str]:
    if not os.path.isdir(argument):
        return [absolute(path) for path in find_files([argument])]
    found: list[str] = []
    for folder, inner, names in os.walk(absolute(argument)):
        hidden = [name for name in (*inner, *names) if name.startswith(".")]
        others += (os.path.join(folder, name) for name in hidden)
        inner[:] = (name for name in inner if name not in hidden)
        for path in (os.path.join(folder, name) for name in names if name not in hidden):
            is_data = path.lower().endswith(_SUFFIXES) or h5py.is_hdf5(path)
            (found if is_data else others).append(path)
        others += filter(os.path.islink, (os.path.join(folder, name) for name in inner))
    if not found:
        raise DataError(f"{argument} holds no HDF5 or .npy file.")
    return sorted(found, key=natural_order)


def _datasets_in(path: str) -> list[Entry]:
    if not npy.is_npy(path):
        return with_file(path, lambda file: list(_datasets(file, path)))
    array = naming_the_file(path, lambda: npy.describe(Stamp.of(path)))
    form = Form(len(array.shape), array.shape[1:], str(array.dtype), (), (), *array.route)
    return [Entry({array.name: [path]}, form, set(array.shape[:1] or [1]))]


def _datasets(file: h5py.File, file_name: str) -> Iterator[Entry]:
    declarations, is_openpmd = Declarations(file), "openPMD" in file.attrs
    items = sorted(walk(file), key=lambda found: natural_order(found[0]))
    for path, item in items:
        if isinstance(item, h5py.Dataset):
            declarations.note(path, item)
    for path, item in items:
        if item is not None and not isinstance(item, h5py.Dataset):
            if is_openpmd and {"value", "shape"} <= item.attrs.keys():
                constant = Form(0, (), "", (), (), "none", "a constant, stored without its cells")
                yield Entry({path: [file_name]}, constant, {1})
            continue
        try:
            array = describe(file, path)
            route, shape = tuple(map(str, array.route)), array.shape
        except (Unreadable, *H5PY_ERRORS) as error:
            route = "none", explained(error).removeprefix(f"{path} ").split(". ")[0]
            shape = ()
        form, is_packed = Form(0, (), "", (), (), route[0], route[1]), False
        with contextlib.suppress(Unreadable, *H5PY_ERRORS):
            if item is not None:
                shape = shape or (item.shape or ()) + item.dtype.shape
                form = form._replace(rank=len(shape), inner_shape=shape[1:])._replace(
                    dtype="compound" if item.dtype.names else str(item.dtype.base),
                    chunks=item.chunks or (),
                    filters=tuple(each.name for each in filters_of(item)),
                    declared=declarations.of(path, item),
                )
                asked = packing.Unpacking()
                is_packed = bool(packing.packing_of(item.id, Attributes(item.id), False, asked))
        yield Entry({path: [file_name]}, form, set(shape[:1] or [1]), is_packed)


def _without_storage(entry: Entry) -> Entry:
    form = entry.form._replace(dtype="", chunks=(), filters=())
    form = form if form.read_path == "none" else form._replace(read_path="", reason="")
    return dataclasses.replace(entry, form=form, is_integer="int" in entry.form.dtype)


def _folded(datasets: Iterable[Entry]) -> Iterator[Entry]:
    """Numbered groups always fold. Numbered names do from three on, unless they are a vector."""
    alike: dict[Any, list[Entry]] = collections.defaultdict(list)
    for entry in datasets:
        alike[entry.likeness].append(entry)
    for entry in map(joined, alike.values()):
        apart = entry.by_own_name()
        is_series = len(apart) >= _FOLD_NAMES_FROM and not (
            len(apart) == 3 and vectors_among(each.name for each in apart)
        )
        yield from [entry] if is_series else apart


def joined(entries: Iterable[Entry]) -> Entry:
    entries = list(entries)
    files_of: dict[str, list[str]] = {}
    for path, files in (item for entry in entries for item in entry.files_of.items()):
        files_of.setdefault(path, []).extend(files)
    lengths = set.union(*(entry.lengths for entry in entries))
    is_packed, is_integer = any(e.is_packed for e in entries), all(e.is_integer for e in entries)
    return Entry(files_of, entries[0].form, lengths, is_packed, is_integer)


def numeric_attributes(holder: Any, path: str) -> dict[str, bytes]:
    """The single numbers among a group's or dataset's attributes, as `path/name`."""
    found = {}
    for name in holder.attrs:
        with contextlib.suppress(*H5PY_ERRORS):
            value = np.asarray(holder.attrs[name])
            is_number = value.dtype.kind in "biuf" and value.size == 1
            if is_number and "/" not in name and name not in _STORAGE_ATTRIBUTES:
                found[f"{path}/{name}".lstrip("/")] = value.tobytes()
    return found


def varying(examples: list[dict[str, bytes]]) -> list[str]:
    """The attributes that all the examples have, but not with one value."""
    return [
        name
        for name in examples[0]
        if all(name in each for each in examples) and len({each[name] for each in examples}) > 1
    ]


def _all_attributes(file: h5py.File) -> dict[str, bytes]:
    holders = ((path, item) for path, item in [("", file), *walk(file)] if item is not None)
    return {k: v for path, item in holders for k, v in numeric_attributes(item, path).items()}
