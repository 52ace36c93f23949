"""Describes many datasets and files in a few entries, by folding together those that are alike.

A *family* is datasets whose paths differ only in their numbers, such as `run1/map` and `run2/map`.
A *kind* is files that hold the same families.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from dali_cosmo._cli.inspect.numbered import NumberedPaths, without_numbers
from dali_cosmo._formats.component_names import find_vectors
from dali_cosmo._formats.declaration import Clues
from dali_cosmo._formats.stored_array import WHOLE_FILE
from dali_cosmo._spec.paths import natural_sort_key
from dali_cosmo._storage.stores.path import StorePath

NO_READ_PATH = "none"
MAX_EXAMPLES = 20  # files or HDF5 groups whose attributes are compared

_MIN_NAMES_TO_FOLD = 3
_VECTOR_LENGTH = 3


class Traits(NamedTuple):
    """What a family's datasets have in common: all but their paths and first axis's length."""

    rank: int
    inner_shape: tuple[int, ...]  # without the first axis
    dtype: str
    chunks: tuple[int, ...]
    filters: tuple[str, ...]
    read_path: str  # how the loader would read it, or NO_READ_PATH if it cannot
    reason: str  # for that read path
    clues: Clues


@dataclasses.dataclass(eq=False)
class DatasetFamily:
    """One dataset, or several whose paths differ only in their numbers, in one or more files."""

    files_by_path: dict[str, list[StorePath]]
    traits: Traits
    lengths: set[int]  # of the first axis
    is_packed: bool  # in any file
    is_integer: bool  # in all files

    @property
    def paths(self) -> list[str]:
        return list(self.files_by_path)

    @functools.cached_property
    def numbered_paths(self) -> NumberedPaths:
        return NumberedPaths(self.files_by_path)

    @property
    def name(self) -> str:
        """The path, with a * for each number that varies."""
        return self.numbered_paths.glob

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its longest dataset."""
        if not self.traits.rank:
            return ()
        return (max(self.lengths), *self.traits.inner_shape)

    @property
    def dataset_count(self) -> int:
        """How many datasets it has, over all paths and files."""
        return sum(len(files) for files in self.files_by_path.values())

    @functools.cached_property
    def size(self) -> int:
        """About how many values it has, over all paths and files."""
        return math.prod(self.shape) * self.dataset_count

    @property
    def folding_key(self) -> Hashable:
        """A key that is equal for families that may be merged.

        Variables that a file declares, such as z500 and z850, keep their names in it.
        """
        path = self.paths[0]
        variable = base_name(path) if self.traits.clues.origin else ""
        return without_numbers(path), variable, self.traits

    @property
    def examples(self) -> list[tuple[StorePath, str]]:
        """The file and the path of each of its first few datasets."""
        return list(itertools.islice(self._datasets(), MAX_EXAMPLES))

    def _datasets(self) -> Iterator[tuple[StorePath, str]]:
        for path, files in self.files_by_path.items():
            for file in files:
                yield file, path

    def split_by_base_name(self) -> list["DatasetFamily"]:
        """Make a family for each base name, so that `tracer1` and `tracer2` are two."""
        by_base_name: dict[str, dict[str, list[StorePath]]] = {}
        for path, files in self.files_by_path.items():
            by_base_name.setdefault(base_name(path), {})[path] = files
        return [dataclasses.replace(self, files_by_path=part) for part in by_base_name.values()]


@dataclasses.dataclass(eq=False)
class FileKind:
    """Files with the same datasets, but for the numbers in their paths."""

    files: list[StorePath]
    families: list[DatasetFamily]

    @property
    def is_single_array(self) -> bool:
        """Whether each file is just one array, as a .npy file is."""
        return len(self.families) == 1 and self.families[0].paths == [WHOLE_FILE]


def list_files(kinds: Iterable[FileKind]) -> list[StorePath]:
    """The files of all the kinds, one kind after another."""
    files = []
    for kind in kinds:
        files += kind.files
    return files


def in_natural_order(files: Iterable[StorePath]) -> list[StorePath]:
    """Sort files by their printed paths, so that rec2 comes before rec10."""
    return sorted(files, key=lambda path: natural_sort_key(str(path)))


def base_name(path: str) -> str:
    """The last part of a dataset's path."""
    return path.rpartition("/")[2]


def fold_datasets(datasets: Iterable[DatasetFamily]) -> list[DatasetFamily]:
    """Fold one file's datasets, each given as a family of its own, into families.

    Numbered HDF5 groups always fold. Numbered names do from three on, unless they are a vector's
    components.
    """
    by_key: dict[Hashable, list[DatasetFamily]] = {}
    for dataset in datasets:
        by_key.setdefault(dataset.folding_key, []).append(dataset)

    families = []
    for alike in by_key.values():
        merged = merge_families(alike)
        parts = merged.split_by_base_name()
        is_vector = len(parts) == _VECTOR_LENGTH and find_vectors(part.name for part in parts)
        if len(parts) >= _MIN_NAMES_TO_FOLD and not is_vector:
            families.append(merged)
        else:
            families += parts
    return families


def merge_families(families: Sequence[DatasetFamily]) -> DatasetFamily:
    """Make one family of several that have the same traits."""
    files_by_path: dict[str, list[StorePath]] = {}
    lengths: set[int] = set()
    for family in families:
        lengths |= family.lengths
        for path, files in family.files_by_path.items():
            files_by_path.setdefault(path, []).extend(files)
    return DatasetFamily(
        files_by_path=files_by_path,
        traits=families[0].traits,
        lengths=lengths,
        is_packed=any(family.is_packed for family in families),
        is_integer=all(family.is_integer for family in families),
    )
