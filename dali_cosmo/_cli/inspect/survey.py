"""What some files hold, with repeated groups and files of one kind folded together."""

import collections
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dali_cosmo._cli.inspect.numbered import Numbered, without_numbers
from dali_cosmo._cli.terminal import track
from dali_cosmo._errors import DataError
from dali_cosmo._formats.component_names import vectors_among
from dali_cosmo._formats.declaration import Clues
from dali_cosmo._formats.format import DatasetInfo, Format
from dali_cosmo._formats.formats import holds_arrays, look_into
from dali_cosmo._formats.stored_array import WHOLE_FILE
from dali_cosmo._read.routes import route_of
from dali_cosmo._spec.paths import natural_order
from dali_cosmo._storage.listing import find_files, is_zarr
from dali_cosmo._storage.stores.registry import store_of

_FOLD_NAMES_FROM = 3
_EXAMPLES = 20  # files or groups whose attributes are compared


class Traits(NamedTuple):
    """All about a dataset but its name and the length of its first axis."""

    rank: int
    inner_shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...]
    filters: tuple[str, ...]
    read_path: str
    reason: str
    clues: Clues = Clues()


@dataclasses.dataclass(eq=False)
class Family:
    """One dataset, or several whose paths differ only in their numbers, over some files."""

    files_of: dict[str, list[str]]  # for each path, the files that have it
    traits: Traits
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
        return (max(self.lengths), *self.traits.inner_shape)[: self.traits.rank]

    @functools.cached_property
    def size(self) -> int:
        """About how many values it has, over all paths and files."""
        return math.prod(self.shape) * sum(map(len, self.files_of.values()))

    @property
    def likeness(self) -> tuple[object, ...]:
        """Equal for datasets that may fold. Declared variables, such as z500 and z850, never do."""
        variable = self.traits.clues.origin and self.paths[0].rpartition("/")[2]
        return without_numbers(self.paths[0]), variable, self.traits

    @property
    def examples(self) -> list[tuple[str, str]]:
        """A few of its files, each with a path there."""
        places = ((file, path) for path, files in self.files_of.items() for file in files)
        return list(itertools.islice(places, _EXAMPLES))

    def by_own_name(self) -> list["Family"]:
        """A family for each last part of the path, so that `tracer1` and `tracer2` are two."""
        by_name: dict[str, dict[str, list[str]]] = {}
        for path, files in self.files_of.items():
            by_name.setdefault(path.rpartition("/")[2], {})[path] = files
        return [dataclasses.replace(self, files_of=own) for own in by_name.values()]


@dataclasses.dataclass(eq=False)
class Kind:
    """Files with the same datasets, but for the numbers in their paths."""

    files: list[str]
    families: list[Family]

    @property
    def is_bare(self) -> bool:
        """Whether each file is just one array, as a .npy file is."""
        return [family.paths for family in self.families] == [[WHOLE_FILE]]

    def varying_attributes(self) -> list[str]:
        """The numeric attributes that differ between files: often a simulation's parameters."""
        if len(self.files) == 1 or self.is_bare:
            return []
        return varying([look_into(path, _all_attributes) for path in self.files[:_EXAMPLES]])


class Survey(NamedTuple):
    kinds: list[Kind]
    failures: list[DataError]
    other_files: list[str]  # in the folders, and in no format for fields


def survey(arguments: list[str], by_storage: bool = False) -> Survey:
    """With `by_storage`, datasets that differ in number type, chunks or filters are kept apart."""
    others: list[str] = []
    paths = list(dict.fromkeys(path for each in arguments for path in _files_in(each, others)))
    alike: dict[Any, dict[str, list[Family]]] = {}
    failures = []
    for path in track(paths, "Opening files", len(paths)):
        try:
            datasets = _datasets_in(path)
        except DataError as error:
            failures.append(error)
            continue
        families = list(_folded(datasets if by_storage else map(_without_storage, datasets)))
        key = tuple(family.likeness for family in families)
        alike.setdefault(key, {})[path] = families
    kinds = [
        Kind(list(files), list(map(joined, zip(*files.values(), strict=True))))
        for files in alike.values()
    ]
    return Survey(kinds, failures, sorted(set(others) - set(paths), key=natural_order))


def _files_in(argument: str, others: list[str]) -> list[str]:
    store = store_of(argument)
    if not store.is_folder(argument) or is_zarr(argument.rstrip("/")):
        return [store_of(path).absolute(path) for path in find_files([argument])]
    found = list(_data_below(store.absolute(argument).rstrip("/"), others))
    if not found:
        raise DataError(f"{argument} holds no HDF5, Zarr or .npy file.")
    return sorted(found, key=natural_order)


def _data_below(folder: str, others: list[str]) -> Iterator[str]:
    store = store_of(folder)
    if not store.can_list(folder):
        raise DataError(f"{folder}: a web server cannot list its files. Name each.")
    others += (f"{folder}/{name}" for name in store.glob(f"{folder}/", ".*"))
    for path in (f"{folder}/{name}" for name in store.glob(f"{folder}/", "*")):
        is_folder = store.is_folder(path) and not is_zarr(path)
        if is_folder and not os.path.islink(path):
            yield from _data_below(path, others)
        elif not is_folder and holds_arrays(path):
            yield path
        else:
            others.append(path)


def _datasets_in(path: str) -> list[Family]:
    return [_family(path, listed) for listed in look_into(path, lambda file: list(file.walk()))]


def _family(file: str, listed: DatasetInfo) -> Family:
    path, array, shape, *_, clues, is_packed = listed
    route = ("none", array) if isinstance(array, str) else route_of(array)
    traits = Traits(
        len(shape), shape[1:], listed.dtype, listed.chunks, listed.filters, *route, clues
    )
    return Family({path: [file]}, traits, set(shape[:1] or [1]), is_packed)


def _without_storage(family: Family) -> Family:
    traits = family.traits._replace(dtype="", chunks=(), filters=())
    traits = traits if traits.read_path == "none" else traits._replace(read_path="", reason="")
    return dataclasses.replace(family, traits=traits, is_integer="int" in family.traits.dtype)


def _folded(datasets: Iterable[Family]) -> Iterator[Family]:
    """Numbered groups always fold. Numbered names do from three on, unless they are a vector."""
    alike: dict[Any, list[Family]] = collections.defaultdict(list)
    for family in datasets:
        alike[family.likeness].append(family)
    for family in map(joined, alike.values()):
        apart = family.by_own_name()
        is_series = len(apart) >= _FOLD_NAMES_FROM and not (
            len(apart) == 3 and vectors_among(each.name for each in apart)
        )
        yield from [family] if is_series else apart


def joined(families: Iterable[Family]) -> Family:
    families = list(families)
    files_of: dict[str, list[str]] = {}
    for path, files in (item for family in families for item in family.files_of.items()):
        files_of.setdefault(path, []).extend(files)
    lengths = set.union(*(family.lengths for family in families))
    is_packed, is_integer = any(e.is_packed for e in families), all(e.is_integer for e in families)
    return Family(files_of, families[0].traits, lengths, is_packed, is_integer)


def numeric_attributes(file: Format, path: str, shown: str) -> dict[str, bytes]:
    """The single numbers among the attributes of a path, as `shown/name`."""
    return {f"{shown}/{name}".lstrip("/"): value for name, value in file.numbers_at(path).items()}


def varying(examples: list[dict[str, bytes]]) -> list[str]:
    """The attributes that all the examples have, but not with one value."""
    return [
        name
        for name in examples[0]
        if all(name in each for each in examples) and len({each[name] for each in examples}) > 1
    ]


def _all_attributes(file: Format) -> dict[str, bytes]:
    paths = ("", *file.paths())
    return {k: v for path in paths for k, v in numeric_attributes(file, path, path).items()}
