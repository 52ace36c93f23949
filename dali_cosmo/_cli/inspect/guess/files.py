"""Reads the files' names: which split each is in, which pair up, and how a spec can name them."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

from dali_cosmo._cli.inspect.families import FileKind, in_natural_order
from dali_cosmo._cli.inspect.guess.draft import RESERVED_CAPTURES
from dali_cosmo._cli.inspect.numbered import NumberedPaths, as_placeholders, without_numbers
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._formats.component_names import find_vectors
from dali_cosmo._formats.npy import Npy
from dali_cosmo._spec.schema import StorageKeys
from dali_cosmo._storage.listing import find_files
from dali_cosmo._storage.stores.path import StorePath

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])", re.I)
_ANY_SPLIT = "\0"  # stands in for a split's word, since no path holds it
_MAX_QUANTITIES = 16  # more names than this are those of samples


class DataFolder:
    """The folder that holds all the files. Only the part of a path below it can name a split.

    A *series* is files whose paths differ only in their numbers and in the word for their split.
    """

    def __init__(self, files: Sequence[StorePath]) -> None:
        self.root = _common_folder([str(path) for path in files])
        npy_files = [path for path in files if path.key.lower().endswith(Npy.suffixes)]
        npy_stems = {Path(path.name).stem for path in npy_files}
        self._component_stems: set[str] = set()
        for vector in find_vectors(npy_stems):
            self._component_stems.update(vector.paths.values())

    def relative(self, path: StorePath) -> str:
        return str(path).removeprefix(self.root)

    def mask_split(self, path: StorePath) -> str:
        """The path below the folder, with a stand-in for each word that names a split."""
        return _SPLIT_WORD.sub(_ANY_SPLIT, self.relative(path))

    def group_by_split(self, files: Sequence[StorePath]) -> dict[str, list[StorePath]]:
        """Sort files into the splits that their paths name, with `train` first.

        A file that names none is for training. If no file is, all are.
        """
        files_by_split: dict[str, list[StorePath]] = {"train": []}
        for path in files:
            word = _SPLIT_WORD.search(self.relative(path))
            split = word[1].lower() if word else "train"
            files_by_split.setdefault(split, []).append(path)
        if not files_by_split["train"]:
            return {"train": list(files)}
        return files_by_split

    def group_by_series(self, files: Iterable[StorePath]) -> list[list[StorePath]]:
        """Sort files into series. `vx1.npy` and `vx2.npy` are components, and so two series."""
        series: dict[Hashable, list[StorePath]] = {}
        for path in files:
            stem = Path(path.name).stem
            component = stem if stem in self._component_stems else None
            key = (without_numbers(self.mask_split(path)), component)
            series.setdefault(key, []).append(path)
        return list(series.values())

    def is_one_series(self, files: Iterable[StorePath]) -> bool:
        return len(self.group_by_series(files)) == 1

    def number_series(self, series: Iterable[StorePath]) -> NumberedPaths:
        """Find the numbers that vary in one series, whatever its files' splits."""
        return NumberedPaths(self.mask_split(path) for path in series)

    def short_names(self, files: Iterable[StorePath]) -> list[str]:
        """A glob for each series among the files, to call them by in comments."""
        globs = [self.number_series(series).glob for series in self.group_by_series(files)]
        return [glob.replace(_ANY_SPLIT, "*") for glob in globs]


def _common_folder(files: Sequence[str]) -> str:
    """The deepest folder above all files, with its last slash. `commonpath` would spoil a URL."""
    folders_by_file = [path.split("/")[:-1] for path in files]
    common = ""
    for names in zip(*folders_by_file, strict=False):
        if len(set(names)) > 1:
            break
        common += f"{names[0]}/"
    return common


def split_kind_by_quantity(kind: FileKind, folder: DataFolder) -> list[FileKind]:
    """Make a kind of each series of .npy files.

    Such a file has no dataset's name to say what it holds, so `gas.npy` is not like `T.npy`.
    """
    if not kind.is_single_array:
        return [kind]
    all_series = folder.group_by_series(kind.files)
    if not 1 < len(all_series) <= _MAX_QUANTITIES:
        return [kind]
    [family] = kind.families
    kinds = []
    for series in all_series:
        series_family = dataclasses.replace(family, files_by_path={family.name: series})
        kinds.append(FileKind(series, [series_family]))
    return kinds


class FilePairing:
    """Pairs each file of samples with a partner that has the same numbers in its name.

    Beside `in_1.h5` and `in_2.h5`, the files `out_1.h5` and `out_2.h5` are `out_{in}.h5`. Nothing
    pairs unless the samples' files are one series.
    """

    def __init__(self, sample_files: Sequence[StorePath], folder: DataFolder) -> None:
        self._folder = folder
        self._file_count = len(sample_files)
        self._numbered: NumberedPaths | None = None
        self.captures: list[str] = []
        self._sample_template = ""  # below the folder, and for any split
        if folder.is_one_series(sample_files):
            self._numbered = folder.number_series(sample_files)
            self.captures = self._numbered.name_captures(RESERVED_CAPTURES)
            self._sample_template = self._numbered.fill(as_placeholders(self.captures))

    def template_for_partners(self, partners: Sequence[StorePath]) -> str | None:
        """The `file` key that gives each file of samples its own one of `partners`, if any does."""
        if self._numbered is None or len(partners) != self._file_count:
            return None
        if not self._folder.is_one_series(partners):
            return None
        template = self._folder.number_series(partners).template_from(self._numbered, self.captures)
        if not template:
            return None
        if _ANY_SPLIT not in template:
            return self._folder.root + template
        # No capture holds the split's name, but it may be in the folder of the samples' file.
        relative = os.path.relpath(template, os.path.dirname(self._sample_template) or ".")
        if _ANY_SPLIT in relative:
            return None
        return f"{{dir}}/{relative}"

    def template_for_split(self, split_files: Sequence[StorePath]) -> str:
        """The `files` key for one split, with the captures that the partners' paths use."""
        template = self._sample_template
        for word in _SPLIT_WORD.finditer(self._folder.relative(split_files[0])):
            template = template.replace(_ANY_SPLIT, word[0], 1)
        return self._folder.root + template


def make_file_keys(
    files: Sequence[StorePath],
    folder: DataFolder,
    pairing: FilePairing | None,
    storage: StorageKeys,
    write_path: Callable[[StorePath], str],
) -> dict[str, Any]:
    """Make the spec's `files`, or its `splits`. With a `pairing`, the paths have its captures.

    `write_path` gives the entry for a file that no pattern stands for.
    """
    splits: dict[str, dict[str, Any]] = {}
    for split, split_files in folder.group_by_split(in_natural_order(files)).items():
        if pairing:
            splits[split] = {"files": pairing.template_for_split(split_files)}
        elif len(split_files) == 1:
            splits[split] = {"files": write_path(split_files[0])}
        else:
            glob = _find_exact_glob(split_files, storage)
            splits[split] = {"files": glob or [write_path(path) for path in split_files]}
    if len(splits) == 1:
        return splits["train"]
    return {"splits": splits}


def _find_exact_glob(files: list[StorePath], storage: StorageKeys) -> str | None:
    """A glob that finds exactly these files in this order, if there is one."""
    if not files[0].can_list():
        return None
    for glob in _possible_globs([str(path) for path in files]):
        with contextlib.suppress(DataError, SpecError):
            if list(find_files([glob], storage)) == files:
                return glob
    return None


def _possible_globs(files: Sequence[str]) -> list[str]:
    """Globs that may find the files, the narrowest first."""
    globs = []
    if differ_only_in_numbers(files):
        globs.append(NumberedPaths(files).glob)
    folder = _common_folder(files)
    _, suffix = os.path.splitext(files[0])
    globs.append(os.path.join(folder, f"*{suffix}"))
    globs.append(os.path.join(folder, "**", f"*{suffix}"))
    return globs


def differ_only_in_numbers(paths: Iterable[str]) -> bool:
    return len({without_numbers(path) for path in paths}) <= 1
