"""Goes through the steps from a survey of some files to a spec that loads them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dali_cosmo._cli.inspect.families import (
    DatasetFamily,
    FileKind,
    base_name,
    in_natural_order,
    list_files,
    merge_families,
)
from dali_cosmo._cli.inspect.guess.axes import Grid, guess_grid, is_coordinate
from dali_cosmo._cli.inspect.guess.candidates import (
    PathMatcher,
    choose_main_dataset,
    is_large,
    is_on_faces,
)
from dali_cosmo._cli.inspect.guess.draft import Candidate, LeftOut, Proposal
from dali_cosmo._cli.inspect.guess.fields import propose_fields
from dali_cosmo._cli.inspect.guess.files import DataFolder, FilePairing, split_kind_by_quantity
from dali_cosmo._cli.inspect.guess.labels import (
    label_from_dataset,
    labels_from_attributes,
    labels_from_captures,
    labels_from_tables,
)
from dali_cosmo._cli.inspect.guess.naming import shorten_names
from dali_cosmo._cli.inspect.guess.trial import SpecTrial
from dali_cosmo._cli.inspect.numbered import without_numbers
from dali_cosmo._cli.inspect.survey import Survey
from dali_cosmo._cli.terminal import format_count
from dali_cosmo._formats.registry import format_of
from dali_cosmo._formats.tables.text import Text
from dali_cosmo._storage.stores.path import StorePath

_MIN_CELLS_TO_CROP = 2**26
_SUGGESTED_CROP = 128  # in the main dataset's cells


class Guess(NamedTuple):
    """A guessed spec, with what is needed to comment on it."""

    spec: dict[str, Any]
    proposals: list[Proposal]  # its fields and labels, of which the first is the main field
    grid: Grid
    left_out: LeftOut
    training_files: list[StorePath]

    @property
    def main_resolution(self) -> int:
        """The main field's cells for each of the cells that `crop` and `region` count."""
        return int(self.proposals[0].keys.get("resolution", 1))


def guess_spec(survey: Survey) -> Guess:
    """Guess a spec for the surveyed files. Raises `DataError` if they hold no usable grid."""
    left_out = LeftOut()
    folder = DataFolder(list_files(survey.kinds))
    kinds = []
    for kind in survey.kinds:
        kinds += split_kind_by_quantity(kind, folder)

    # Which files hold the samples?
    main_kind, main_family = choose_main_dataset(kinds)
    similar_kinds, other_kinds = _sort_kinds(kinds, main_kind, main_family, folder)
    main_position = main_kind.families.index(main_family)
    main_kind = _absorb_similar_kinds(main_kind, similar_kinds, left_out)
    main_family = main_kind.families[main_position]
    sample_files = list_files([main_kind, *similar_kinds])

    # Which datasets can each sample use, in its own file or in a partner of it?
    pairing = FilePairing(sample_files, folder)
    matcher = PathMatcher(main_family, pairing.captures)
    main_files_name = folder.short_names(main_kind.files)[0]
    candidates = matcher.find_candidates(main_kind, None, main_files_name, left_out)
    for kind in other_kinds:
        files_name = ", ".join(folder.short_names(kind.files))
        file_template = pairing.template_for_partners(kind.files)
        if file_template:
            candidates += matcher.find_candidates(kind, file_template, files_name, left_out)
        else:
            left_out.add(files_name, _explain_unpaired_files(len(kind.files), len(sample_files)))
    candidates.sort(key=lambda candidate: candidate.family is not main_family)
    main, *others = candidates

    # Which of those are fields, and what are the labels?
    grid = guess_grid(main, others)
    proposals, remaining = propose_fields(candidates, grid)
    proposals += _labels_from_datasets(remaining, main, grid, left_out)
    proposals += labels_from_attributes(main, main_kind, left_out)
    proposals += labels_from_captures(matcher.captures)
    _leave_out_unusable_files(survey, folder, left_out)
    table_paths = [path for path in survey.other_files if format_of(path) is Text]
    proposals += labels_from_tables(table_paths, sample_files, grid, left_out)

    # How much of that loads?
    match = matcher.make_match(main_kind) if matcher.captures else None
    trial = SpecTrial(folder, pairing, match, left_out, survey.storage, survey.typed_urls)
    proposals, files = trial.keep_what_loads(shorten_names(proposals), main_kind, similar_kinds)
    training_files = folder.group_by_split(in_natural_order(files))["train"]
    guess = Guess(trial.make_spec(proposals, files), proposals, grid, left_out, training_files)
    guess.spec.update(_make_grid_keys(grid, guess.main_resolution))
    return guess


def _sort_kinds(
    kinds: Sequence[FileKind], main_kind: FileKind, main_family: DatasetFamily, folder: DataFolder
) -> tuple[list[FileKind], list[FileKind]]:
    """Return the kinds that hold more samples of the main dataset, and those that do not."""
    similar_kinds = []
    other_kinds = []
    for kind in kinds:
        if kind is main_kind:
            continue
        if kind.is_single_array or main_kind.is_single_array:
            is_similar = folder.is_one_series([main_kind.files[0], kind.files[0]])
        else:
            is_similar = _has_main_dataset(kind, main_family)
        if is_similar:
            similar_kinds.append(kind)
        else:
            other_kinds.append(kind)
    return similar_kinds, other_kinds


def _has_main_dataset(kind: FileKind, main_family: DatasetFamily) -> bool:
    main_axes = main_family.traits.clues.axes
    return any(
        _is_same_dataset(family, main_family) and family.traits.clues.axes == main_axes
        for family in kind.families
    )


def _is_same_dataset(first: DatasetFamily, second: DatasetFamily) -> bool:
    """Whether two families, from different files, stand for the same quantity.

    `Timestep_3/vx1` is the same as `Timestep_4/vx1`, but not as `Timestep_3/vx2`.
    """
    if without_numbers(first.paths[0]) != without_numbers(second.paths[0]):
        return False
    first_names = {base_name(path) for path in first.paths}
    second_names = {base_name(path) for path in second.paths}
    has_numbered_names = len(first_names) > 1 or len(second_names) > 1
    return has_numbered_names or first_names == second_names


def _absorb_similar_kinds(
    main_kind: FileKind, similar_kinds: Sequence[FileKind], left_out: LeftOut
) -> FileKind:
    """Give the main kind's families the paths and the packing that they have in the other files."""
    counterparts: dict[DatasetFamily, list[DatasetFamily]] = {
        family: [] for family in main_kind.families
    }
    for kind in similar_kinds:
        for other in kind.families:
            matches = [family for family in main_kind.families if _is_same_dataset(family, other)]
            for family in matches:
                counterparts[family].append(other)
            if not matches:
                left_out.add(other.name, "only in some of the files", warn=is_large(other))

    families = []
    for family, others in counterparts.items():
        mergeable = [other for other in others if other.traits == family.traits]
        merged = merge_families([family, *mergeable])
        if any(other.is_packed for other in others):
            merged.is_packed = True
        families.append(merged)
    return FileKind(main_kind.files, families)


def _explain_unpaired_files(file_count: int, sample_file_count: int) -> str:
    counts = f"{format_count(file_count, 'file')} for {sample_file_count:,} with samples"
    reason = f"other datasets than in the rest ({counts})"
    if file_count == 1:
        reason += ". If they are static, name it as a field's `file`"
    return reason


def _labels_from_datasets(
    candidates: Sequence[Candidate], main: Candidate, grid: Grid, left_out: LeftOut
) -> list[Proposal]:
    """Make labels of candidates that are no fields, and say why the rest are left out."""
    labels = []
    for candidate in candidates:
        family = candidate.family
        label = label_from_dataset(candidate, main, grid)
        if label:
            labels.append(label)
        elif is_coordinate(candidate):
            left_out.add(candidate.description, "coordinates", warn=False)
        elif is_on_faces(family.shape, grid.family.shape):
            reason = "a cell more than the fields, as on cells' faces; a `region` can cut that off"
            left_out.add(candidate.description, reason)
        else:
            details = _format_shape(family)
            if family.traits.clues.origin:
                details += f", with {family.traits.clues.origin}"
            main_shape = _format_shape(grid.family)
            reason = f"neither on the grid of {main.description} ({main_shape}), nor a label of it"
            left_out.add(f"{candidate.description} ({details})", reason, warn=is_large(family))
    return labels


def _format_shape(family: DatasetFamily) -> str:
    """Write a shape as "64x64", and that of a single number as "1"."""
    return "x".join(str(length) for length in family.shape) or "1"


def _leave_out_unusable_files(survey: Survey, folder: DataFolder, left_out: LeftOut) -> None:
    """Note the files that could not be opened, and those that hold neither arrays nor text."""
    for failure in survey.failures:
        path, _, cause = str(failure).partition(": ")
        left_out.add(path, cause, warn=False)  # it gets an error of its own
    foreign_files = [path for path in survey.other_files if format_of(path) is not Text]
    for name in folder.short_names(foreign_files):
        left_out.add(name, "in no format for fields, or hidden, or a link to a folder", warn=False)


def _make_grid_keys(grid: Grid, main_resolution: int) -> dict[str, Any]:
    """Make `periodic` where the files declare it, and `crop` for a very large sample."""
    keys: dict[str, Any] = {}
    if grid.family.traits.clues.periodic:
        keys["periodic"] = grid.family.traits.clues.periodic
    extents = grid.extents.values()
    if math.prod(extents) >= _MIN_CELLS_TO_CROP:
        keys["crop"] = max(1, min(_SUGGESTED_CROP, *extents) // main_resolution)
    return keys
