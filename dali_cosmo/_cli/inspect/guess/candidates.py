"""Chooses the main dataset, and finds the other datasets that each of its samples can use."""

import collections
import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from dali_cosmo._cli.inspect.families import NO_READ_PATH, DatasetFamily, FileKind
from dali_cosmo._cli.inspect.guess.axes import MAX_CHANNELS, declared_axes, is_coordinate
from dali_cosmo._cli.inspect.guess.draft import RESERVED_CAPTURES, Candidate, LeftOut
from dali_cosmo._cli.inspect.numbered import without_numbers
from dali_cosmo._errors import DataError
from dali_cosmo._spec.paths import PLACEHOLDER
from dali_cosmo._spec.values import keep_spatial_axes

_PARTICLES = re.compile(r"(^|/)(PartType[0-9*]|particles)/")  # Gadget's and openPMD's groups
_MAX_RANK = len("ntxyzcc")
_MIN_LARGE_SIZE = 1000  # values in one dataset
_MIN_CELLS_WITH_FACES = 5  # a shorter axis is more likely one of channels


class _Merit(NamedTuple):
    """How good a main dataset a family would be. Earlier entries count for more."""

    declares_space: bool
    has_several_axes: bool
    values_on_its_grid: int


def why_unusable(family: DatasetFamily) -> str | None:
    """The reason, if there is one, that a family can be neither a field nor a label."""
    if family.traits.read_path == NO_READ_PATH:
        return family.traits.reason
    if family.traits.clues.is_empty_dimension:
        return "a netCDF dimension with no values"
    if family.traits.rank > _MAX_RANK:
        return "more axes than a field can have"
    if not family.size:
        return "empty"
    if _PARTICLES.search(family.name):
        return "particles, not a grid"
    if PLACEHOLDER.search(family.name):
        return "braces in the name would be a capture"
    return None


def is_large(family: DatasetFamily) -> bool:
    """Whether the family is large enough that leaving it out deserves a warning."""
    return math.prod(family.shape) >= _MIN_LARGE_SIZE


def is_on_faces(shape: Sequence[int], centred_shape: Sequence[int]) -> bool:
    """Whether `shape` has one more cell on some axes, as values on the cells' faces do."""
    if len(shape) != len(centred_shape):
        return False
    has_extra_cell = False
    for length, centred_length in zip(shape, centred_shape, strict=True):
        if length == centred_length + 1 and centred_length >= _MIN_CELLS_WITH_FACES:
            has_extra_cell = True
        elif length != centred_length:
            return False
    return has_extra_cell


def choose_main_dataset(kinds: Sequence[FileKind]) -> tuple[FileKind, DatasetFamily]:
    """Choose the first dataset on the grid that holds the most values, and its kind of file."""
    merits: dict[tuple[FileKind, DatasetFamily], _Merit] = {}
    for kind in kinds:
        for family, merit in _rate_families(kind).items():
            merits[kind, family] = merit
    if merits:
        return max(merits, key=lambda choice: merits[choice])

    message = f"{kinds[0].files[0]} has no grid of numbers to make a field of"
    all_reasons = {why_unusable(family) for family in kinds[0].families}
    reasons = sorted(reason for reason in all_reasons if reason)
    if reasons:
        message += f": {'; '.join(reasons)}"
    raise DataError(f"{message}.")


def _rate_families(kind: FileKind) -> dict[DatasetFamily, _Merit]:
    """Rate each family that could be the main one.

    Families share a grid if they have the same shape and the same numbers in their paths. Those on
    the cells' faces also count for those on the centres.
    """
    families = [family for family in kind.families if _may_be_main(family)]
    size_by_grid: collections.Counter[tuple[tuple[int, ...], object]] = collections.Counter()
    for family in families:
        size_by_grid[family.shape, family.numbered_paths.rows] += family.size

    merits = {}
    for family in families:
        value_count = 0
        for (shape, path_numbers), size in size_by_grid.items():
            if path_numbers != family.numbered_paths.rows:
                continue
            if shape == family.shape or is_on_faces(shape, family.shape):
                value_count += size
        merits[family] = _Merit(
            declares_space=bool(keep_spatial_axes(declared_axes(family))),
            has_several_axes=family.traits.rank > 1,
            values_on_its_grid=value_count,
        )
    return merits


def _may_be_main(family: DatasetFamily) -> bool:
    if not family.traits.rank or why_unusable(family):
        return False
    return not is_coordinate(Candidate(family, {"dataset": family.name}, family.name, family.name))


class PathMatcher:
    """Makes captures of the numbers in the main dataset's paths, and fills other paths with them.

    If `run1/map` and `run2/map` are the main datasets, the spec's `match` is
    `run(?P<run>[0-9]+)/map`, and `run{run}/mass` is a candidate.
    """

    def __init__(self, main: DatasetFamily, file_captures: Sequence[str]) -> None:
        self._main = main
        self.captures = main.numbered_paths.name_captures([*RESERVED_CAPTURES, *file_captures])

    def make_match(self, kind: FileKind) -> str:
        """Make the spec's `match`. It lists the numbers if another family would match too."""
        columns = self._main.numbered_paths.columns
        any_numbers = [
            "[0-9]+" if "".join(column).isdigit() else "[0-9.eE+-]+" for column in columns
        ]
        broad_regex = self._make_regex(any_numbers)
        if not self._matches_other_family(broad_regex, kind):
            return broad_regex
        listed_numbers = []
        for column in columns:
            listed_numbers.append("|".join(re.escape(number) for number in dict.fromkeys(column)))
        return self._make_regex(listed_numbers)

    def _make_regex(self, number_patterns: Sequence[str]) -> str:
        """The main path as a regular expression, with a named group for each number."""
        groups = []
        defined: set[str] = set()
        for name, pattern in zip(self.captures, number_patterns, strict=True):
            if name in defined:
                groups.append(f"(?P={name})")
            else:
                groups.append(f"(?P<{name}>{pattern})")
                defined.add(name)
        return self._main.numbered_paths.fill(groups, re.escape)

    def _matches_other_family(self, regex: str, kind: FileKind) -> bool:
        compiled = re.compile(regex)
        for family in kind.families:
            if family is not self._main and any(compiled.fullmatch(path) for path in family.paths):
                return True
        return False

    def find_candidates(
        self, kind: FileKind, file_template: str | None, files_name: str, left_out: LeftOut
    ) -> list[Candidate]:
        """Make candidates of a kind's families, and add those that cannot be to `left_out`.

        `file_template` finds each main file's partner in this kind, and is None for the main kind
        itself. `files_name` is a short name for the kind's files.
        """
        candidates = []
        for family in self._usable_families(kind, left_out):
            source_keys = {"file": file_template} if file_template else {}
            if kind.is_single_array:
                name, _ = os.path.splitext(files_name)
                description = files_name
            else:
                name = self._template_of(family) or ""
                description = f"{family.name} in {files_name}" if file_template else family.name
                source_keys["dataset"] = name
            candidates.append(Candidate(family, source_keys, name, description))
        return candidates

    def _usable_families(self, kind: FileKind, left_out: LeftOut) -> list[DatasetFamily]:
        """The families that have just one dataset for each of the main dataset's paths."""
        series_patterns = {
            without_numbers(family.paths[0])
            for family in kind.families
            if family.numbered_paths.columns
        }
        usable = []
        for family in kind.families:
            reason = why_unusable(family)
            if reason:
                left_out.add(family.name, reason, warn=is_large(family))
                continue
            is_stray = len(family.paths) == 1 and without_numbers(family.name) in series_patterns
            if self.captures and is_stray:
                left_out.add(family.name, "of another shape than those named like it")
                continue
            # Numbers that the samples do not explain may count quantities, as in `tracer1`.
            parts = [family] if self._template_of(family) else family.split_by_base_name()
            if len(parts) <= MAX_CHANNELS and all(self._template_of(part) for part in parts):
                usable += parts
            else:
                reason = "numbered in another way than the samples"
                left_out.add(family.name, reason, warn=is_large(family))
        return usable

    def _template_of(self, family: DatasetFamily) -> str | None:
        return family.numbered_paths.template_from(self._main.numbered_paths, self.captures)
