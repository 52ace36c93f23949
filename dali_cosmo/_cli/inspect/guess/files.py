"""Names a spec's files: as splits, in the shortest form, and paired with others by their names."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dali_cosmo._cli.inspect.numbered import Numbered, without_numbers
from dali_cosmo._cli.inspect.survey import Kind
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._formats.component_names import vectors_among
from dali_cosmo._formats.npy import Npy
from dali_cosmo._spec.keys import UNITS
from dali_cosmo._spec.paths import natural_order
from dali_cosmo._storage.listing import find_files

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])", re.I)
_ANY_SPLIT = "\0"
_MOST_QUANTITIES = 16


class Folder:
    """The folder that holds all the files. Only what is below it can name a split."""

    def __init__(self, files: Sequence[str]) -> None:
        vectors = vectors_among(
            {Path(path).stem for path in files if path.lower().endswith(Npy.suffixes)}
        )
        self._components = {name for vector in vectors for name in vector.paths.values()}
        self.root = _common_folder(files)

    def below(self, path: str) -> str:
        return path.removeprefix(self.root)

    def splits(self, files: Sequence[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in files:
            word = _SPLIT_WORD.search(self.below(path))
            found.setdefault(word[1].lower() if word else "train", []).append(path)
        return {"train": found.pop("train"), **found} if "train" in found else {"train": [*files]}

    def pattern(self, path: str) -> str:
        """The path below the folder, with a stand-in for the word that names its split."""
        return _SPLIT_WORD.sub(_ANY_SPLIT, self.below(path))

    def series(self, files: Iterable[str]) -> list[list[str]]:
        """The files, grouped where their paths differ only in numbers and in the split."""
        found: dict[object, list[str]] = {}
        for path in files:
            component = (stem := Path(path).stem) in self._components and stem  # vx1 is not vx2
            found.setdefault((without_numbers(self.pattern(path)), component), []).append(path)
        return list(found.values())

    def shown(self, files: Iterable[str]) -> list[str]:
        """Short names that cover the files."""
        names = (str(Numbered(map(self.pattern, some))) for some in self.series(files))
        return [name.replace(_ANY_SPLIT, "*") for name in names]


def _common_folder(files: Sequence[str]) -> str:
    """With its last slash. `os.path.commonpath` would spoil a URL."""
    columns = zip(*(path.split("/")[:-1] for path in files), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, columns)
    return "".join(f"{names[0]}/" for names in shared)


def by_quantity(kind: Kind, folder: Folder) -> list[Kind]:
    """A .npy file has no dataset's name to say what it holds, so `gas.npy` is not like `T.npy`."""
    series = folder.series(kind.files)
    if not kind.is_bare or not 1 < len(series) <= _MOST_QUANTITIES:
        return [kind]
    [family] = kind.families
    return [Kind(own, [dataclasses.replace(family, files_of={family.name: own})]) for own in series]


class Pairing:
    """Finds the `file` that gives each of the main files its partner among some others."""

    def __init__(self, files: Sequence[str], folder: Folder) -> None:
        self._files, self._folder = files, folder
        is_one_series = len(folder.series(files)) == 1
        self._own = Numbered(map(folder.pattern, files)) if is_one_series else None
        self.captures = self._own.captures(taken=[*UNITS, "dir"]) if self._own else []

    def template(self, others: Sequence[str]) -> str | None:
        folder = self._folder
        if not self._own or len(others) != len(self._files) or len(folder.series(others)) > 1:
            return None
        theirs = Numbered(map(folder.pattern, others)).template(self._own, self.captures)
        if theirs is None or _ANY_SPLIT not in theirs:
            return theirs and folder.root + theirs
        relative = os.path.relpath(theirs, os.path.dirname(self._with_captures()) or ".")
        return None if _ANY_SPLIT in relative else f"{{dir}}/{relative}"

    def named_with_captures(self, files: Sequence[str]) -> str:
        words = (word[0] for word in _SPLIT_WORD.finditer(self._folder.below(files[0])))
        return self._folder.root + re.sub(_ANY_SPLIT, lambda _: next(words), self._with_captures())

    def _with_captures(self) -> str:
        assert self._own
        return self._own.joined([f"{{{name}}}" for name in self.captures])


def file_keys(files: Sequence[str], folder: Folder, pairing: Pairing | None) -> dict[str, Any]:
    """`files`, or `splits`. With a `pairing`, they have its captures."""
    name = pairing.named_with_captures if pairing else _shortest_form
    splits = folder.splits(sorted(files, key=natural_order))
    if len(splits) == 1:
        return {"files": name(splits["train"])}
    return {"splits": {split: {"files": name(own)} for split, own in splits.items()}}


def _shortest_form(files: Sequence[str]) -> str | list[str]:
    if len(files) == 1:
        return files[0]
    for pattern in _patterns(files):
        with contextlib.suppress(DataError, SpecError):
            if list(find_files([pattern])) == files:
                return pattern
    return list(files)


def _patterns(files: Sequence[str]) -> Iterable[str]:
    if len(set(map(without_numbers, files))) == 1:
        yield str(Numbered(files))
    for below in ("", "**"):
        yield os.path.join(_common_folder(files), below, f"*{os.path.splitext(files[0])[1]}")
