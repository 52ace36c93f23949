"""Suggests keys that only the user can decide on: a symmetry, splits, and a join of the files."""

import re
from typing import Any, NamedTuple

from dali_cosmo._cli.inspect.guess.assemble import Guess
from dali_cosmo._cli.inspect.guess.draft import RESERVED_CAPTURES
from dali_cosmo._cli.inspect.guess.files import differ_only_in_numbers
from dali_cosmo._cli.inspect.numbered import Column, NumberedPaths, as_placeholders
from dali_cosmo._spec.dates import parse_date_as_seconds

_YEAR_AND_MONTH = re.compile(r"(18|19|20|21)[0-9]{2}-[0-9]{1,2}\b")
_DATE_PARTS = ("year", "month", "day", "hour", "minute", "second")
_VALIDATION_FRACTION = 0.2
_TRAINING_SHARE_OF_ONE_RUN = 0.75
_FILES_PER_HELD_OUT_FILE = 5


class JoinSuggestion(NamedTuple):
    """How to join files along time, if that is what the numbers in their names count."""

    files: str  # the spec's `files`, with captures
    time_captures: list[str]  # one number, or the parts of a date
    run_captures: list[str]  # the other numbers, which tell runs apart
    file_count: int


def suggest_symmetry(guess: Guess) -> dict[str, str] | None:
    """Suggest flips and swaps of the evenly spaced axes, if every field is understood.

    Where the files declare periodic axes, it takes only those: walls often come with gravity.
    """
    fields = [proposal for proposal in guess.proposals if proposal.section == "fields"]
    if not all(field.is_understood for field in fields):
        return None
    grid = guess.grid
    clues = grid.family.traits.clues
    cell_sizes = dict(zip(grid.extents, clues.cell_sizes, strict=False))
    space = sorted(grid.extents)
    flipped = [axis for axis in clues.periodic or space if cell_sizes.get(axis) is not None]
    if any("spin2" in field.keys for field in fields):  # a third axis is the line of sight
        flipped = [axis for axis in flipped if axis in space[:2]]
    if not flipped:
        return None

    # Cell sizes have signs, since a swap of a rising with a falling coordinate would give vectors
    # the wrong sign.
    axes_by_spacing: dict[tuple[int, float | None], list[str]] = {}
    for axis in flipped:
        axes_by_spacing.setdefault((grid.size(axis), cell_sizes[axis]), []).append(axis)
    swapped = max(axes_by_spacing.values(), key=len)
    symmetry = {"flip": "".join(flipped)}
    if len(swapped) > 1:
        symmetry["permute"] = "".join(swapped)
    return symmetry


def suggest_splits(guess: Guess) -> tuple[dict[str, Any], str]:
    """Suggest `splits`, and a comment on them: a fraction of the samples, or a part of one run."""
    grid = guess.grid
    has_several_rows = "n" in grid.axes and grid.size("n") != 1
    if grid.family.dataset_count == 1 and not has_several_rows:
        return _split_one_run(guess), "parts of one run"

    # The rows of a table that each serve several samples are probably simulations.
    repeated_tables = [proposal.name for proposal in guess.proposals if "repeat" in proposal.keys]
    if repeated_tables:
        unit = repeated_tables[0]
    elif "match" in guess.spec:
        unit = "group"
    else:
        unit = "sample"
    comment = "if a simulation has several samples, `by` must be a label or capture that they share"
    return {"val": {"fraction": _VALIDATION_FRACTION, "by": unit}}, comment


def _split_one_run(guess: Guess) -> dict[str, Any]:
    """Hold out the end of time, or else of the first axis in space."""
    grid = guess.grid
    if "t" in grid.axes:
        axis = "t"
        length = grid.size(axis)
    else:
        axis = next(iter(grid.extents))
        length = grid.size(axis) // guess.main_resolution
    cut = int(length * _TRAINING_SHARE_OF_ONE_RUN)
    return {"train": {"region": {axis: [0, cut]}}, "val": {"region": {axis: [cut, length]}}}


def suggest_join(guess: Guess) -> JoinSuggestion | None:
    """Suggest a join along time, if the training files differ only in their numbers.

    Only the user knows whether such a number counts runs, times or the parts of a box.
    """
    files = [str(path) for path in guess.training_files]
    stores = {path.store for path in guess.training_files}  # a pattern finds files in only one
    if len(files) == 1 or len(stores) > 1 or not differ_only_in_numbers(files):
        return None

    numbered = NumberedPaths(files)
    date_columns = _find_date_columns(numbered)
    if date_columns:
        date_parts = dict(zip(date_columns, _DATE_PARTS, strict=False))
        captures = [
            date_parts.get(column, f"part{position}")
            for position, column in enumerate(numbered.columns)
        ]
        time_captures = list(date_parts.values())
    else:
        captures = numbered.name_captures(RESERVED_CAPTURES)
        time_captures = captures[-1:]
    return JoinSuggestion(
        files=numbered.fill(as_placeholders(captures)),
        time_captures=time_captures,
        run_captures=[name for name in dict.fromkeys(captures) if name not in time_captures],
        file_count=len(files),
    )


def _find_date_columns(numbered: NumberedPaths) -> list[Column]:
    """The last columns of numbers, if they are a year, a month and so on."""
    columns = list(dict.fromkeys(numbered.columns))
    for first in range(len(columns) - 1):
        dates = ["-".join(numbers) for numbers in zip(*columns[first:], strict=True)]
        if all(_YEAR_AND_MONTH.match(date) and parse_date_as_seconds(date) for date in dates):
            return columns[first:]
    return []


def suggest_splits_of_join(guess: Guess, join: JoinSuggestion) -> dict[str, Any]:
    """Suggest `splits` that hold out the last files' frames, where all files are one run."""
    frames_per_file = guess.grid.size("t") if "t" in guess.grid.axes else 1
    held_out_files = max(join.file_count // _FILES_PER_HELD_OUT_FILE, 1)
    cut = -held_out_files * frames_per_file
    return {"train": {"region": {"t": [0, cut]}}, "val": {"region": {"t": [cut, None]}}}
