"""Gives letters to a dataset's axes: those that its file declares, and the rest by its shape.

The letters are those of a spec's `axes`: n for samples, t for time, x, y and z, and c for channels.
"""

import itertools
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from dali_cosmo._cli.inspect.families import DatasetFamily
from dali_cosmo._cli.inspect.guess.draft import Candidate
from dali_cosmo._formats.component_names import find_vectors
from dali_cosmo._formats.declaration import UNKNOWN
from dali_cosmo._spec.values import SPACE, keep_spatial_axes

MAX_CHANNELS = 16
MAX_LABEL_COLUMNS = 32

_MAX_REFINEMENT = 8
_RANK_WITH_CHANNELS = len("xyzc")
_COORDINATE_NAME = re.compile(
    r"(^|/)(lat|lon|latitude|longitude|[^/]*coord[^/]*)$|(coord\w*|grid|mesh)/[xyz]$", re.I
)
# These names count only for a 1-D dataset, since an x of several axes is more likely a model's
# input. A lone y is more likely a label.
_1D_COORDINATE_NAME = re.compile(r"^[xz]$|(^|/)(grid|dimensions|scales|coord\w*)/", re.I)
_TIME_NAME = re.compile(r"(^|/)(t|times?|t.coordinates?)$", re.I)


class Grid(NamedTuple):
    """The main dataset and its axes, which the other fields must share."""

    axes: str
    family: DatasetFamily

    def size(self, axis: str) -> int:
        return self.family.shape[self.axes.index(axis)]

    @property
    def extents(self) -> dict[str, int]:
        """The number of cells on each axis in space."""
        return {axis: self.size(axis) for axis in keep_spatial_axes(self.axes)}

    @property
    def leading_axes(self) -> str:
        """Its n and t, if it has them, in the stored order."""
        return "".join(axis for axis in self.axes if axis in "nt")

    def has_same_samples(self, family: DatasetFamily, axes: str) -> bool:
        """Whether a family with these axes has as many samples and frames as the main dataset."""
        for axis, length in zip(axes, family.shape, strict=True):
            if axis in "nt" and (axis not in self.axes or length != self.size(axis)):
                return False
        # The first axis's length may differ between files, and must then do so alike.
        if self.axes[0] in "nt" and axes.startswith(self.axes[0]):
            return family.lengths == self.family.lengths
        return True


class GridFit(NamedTuple):
    """How a dataset lies on the grid."""

    axes: str
    refinement: Fraction  # its cells for each of the main dataset's, along an axis


def is_coordinate(candidate: Candidate) -> bool:
    """Whether the file declares the dataset a coordinate, or its name suggests one."""
    traits = candidate.family.traits
    if traits.clues.is_coordinate or _COORDINATE_NAME.search(candidate.name):
        return True
    is_1d_dataset = traits.rank == 1 and "dataset" in candidate.source_keys
    return is_1d_dataset and bool(_1D_COORDINATE_NAME.search(candidate.name))


def declared_axes(family: DatasetFamily) -> str:
    """The letter that the file declares for each axis, or UNKNOWN."""
    axes = family.traits.clues.axes
    if len(axes) == family.traits.rank:
        return axes
    return UNKNOWN * family.traits.rank


def count_channels(family: DatasetFamily, axes: str) -> int:
    return math.prod(channel_shape(family, axes))


def channel_shape(family: DatasetFamily, axes: str) -> list[int]:
    """The length of each c axis."""
    return [length for axis, length in zip(axes, family.shape, strict=True) if axis == "c"]


def guess_grid(main: Candidate, others: Sequence[Candidate]) -> Grid:
    """Guess the main dataset's axes, from what its file declares and the shapes beside it."""
    shape = main.family.shape
    axes = declared_axes(main.family)
    if keep_spatial_axes(axes):
        return Grid(_complete_declared_axes(axes, shape), main.family)

    if set(axes) == {UNKNOWN}:
        time_lengths = {other.family.shape[0] for other in others if _is_time_coordinate(other)}
        # A list of times may have one more entry than there are frames.
        if len(shape) > 2 and time_lengths & ({shape[1], shape[1] + 1} - {shape[0]}):
            axes = "nt" + axes[2:]
        elif len(shape) == len(SPACE) and _has_3d_vector_of_shape(shape, [main, *others]):
            axes = SPACE
        elif _first_axis_counts_samples(main, others, time_lengths):
            axes = "n" + axes[1:]
    unknown_lengths = [length for axis, length in zip(axes, shape, strict=True) if axis == UNKNOWN]
    return Grid(_fill_unknown(axes, _guess_axes_by_shape(unknown_lengths)), main.family)


def _is_time_coordinate(candidate: Candidate) -> bool:
    return candidate.family.traits.rank == 1 and bool(_TIME_NAME.search(candidate.name))


def _has_3d_vector_of_shape(shape: tuple[int, ...], candidates: Sequence[Candidate]) -> bool:
    """Whether three datasets of this shape are named like a vector's components."""
    names = [candidate.name for candidate in candidates if candidate.family.shape == shape]
    return any(len(vector.paths) == len(SPACE) for vector in find_vectors(names))


def _fill_unknown(axes: str, letters: str) -> str:
    """Put the letters, in order, in place of the unknown axes."""
    for letter in letters:
        axes = axes.replace(UNKNOWN, letter, 1)
    return axes


def _complete_declared_axes(axes: str, shape: tuple[int, ...]) -> str:
    """Beside declared axes in space, the unknown ones hold channels, or the first one samples."""
    if axes[0] == UNKNOWN and "n" not in axes:
        precedes_time_or_channels = "t" in axes or axes.count(UNKNOWN) > 1
        if precedes_time_or_channels or shape[0] > MAX_CHANNELS:
            axes = "n" + axes[1:]
    return axes.replace(UNKNOWN, "c")


def _first_axis_counts_samples(
    main: Candidate, others: Sequence[Candidate], time_lengths: set[int]
) -> bool:
    """Whether the first axis of a main dataset with no declared axes is n."""
    shape = main.family.shape
    rank = len(shape)
    if rank == 1:
        return False
    has_a_time_per_row = rank > 2 and shape[0] in time_lengths and shape[0] != shape[1]
    length_varies = len(main.family.lengths) > 1
    if has_a_time_per_row or length_varies or rank > _RANK_WITH_CHANNELS:
        return True

    labels = [other.family for other in others if _looks_like_labels(other, main)]
    column_lengths = {other.family.shape[0] for other in others if other.family.traits.rank == 1}
    # A column that is as long as a side of a map or cube may hold its coordinates, so there only
    # a table of labels counts.
    if shape[0] == shape[1] or (rank == 2 and shape[1] in column_lengths):
        return any(label.traits.rank == 2 and label.shape != shape for label in labels)
    if labels:
        return True
    is_stack_of_maps = rank == 3 and shape[1] == shape[2]
    return shape[0] > MAX_CHANNELS and (rank == _RANK_WITH_CHANNELS or is_stack_of_maps)


def _looks_like_labels(candidate: Candidate, main: Candidate) -> bool:
    """Whether it is a column or narrow table that is as long as the main dataset's first axis."""
    family = candidate.family
    if is_coordinate(candidate) or family.traits.rank not in (1, 2):
        return False
    is_narrow = math.prod(family.shape[1:]) <= MAX_LABEL_COLUMNS
    return is_narrow and family.lengths == main.family.lengths


def _guess_axes_by_shape(shape: Sequence[int]) -> str:
    """Guess the axes of one sample or trajectory from its shape alone."""
    rank = len(shape)
    if rank > _RANK_WITH_CHANNELS:
        ends_in_small_square = shape[-1] == shape[-2] and shape[-1] <= len(SPACE)
        if ends_in_small_square or rank > len("txyzc"):
            return "t" + SPACE[: rank - len("tcc")] + "cc"
        return "t" + _guess_axes_by_shape(shape[1:])
    if rank <= 2:
        return SPACE[:rank]

    # Channels are the shorter of the first and last axes. Of three, it must also stand out.
    shorter_end = min(shape[0], shape[-1])
    stands_out = shorter_end <= MAX_CHANNELS and shorter_end < sorted(shape)[1]
    if rank < _RANK_WITH_CHANNELS and not stands_out:
        return SPACE
    if shape[-1] == shorter_end:
        return SPACE[: rank - 1] + "c"
    return "c" + SPACE[: rank - 1]


def fit_to_grid(family: DatasetFamily, grid: Grid) -> GridFit | None:
    """Find the first axes and refinement with which a dataset lies on the grid, if any do."""
    refinements = [Fraction(1)]
    if len(grid.extents) > 1:
        for factor in range(2, _MAX_REFINEMENT + 1):
            refinements += [Fraction(factor), Fraction(1, factor)]
    for refinement, axes in itertools.product(refinements, _possible_axes(family, grid)):
        if _has_grid_extents(family, axes, refinement, grid) and grid.has_same_samples(
            family, axes
        ):
            return GridFit(axes, refinement)
    return None


def _possible_axes(family: DatasetFamily, grid: Grid) -> list[str]:
    """The ways to give a dataset's axes the grid's letters in space, the likeliest first."""
    declared = declared_axes(family)
    space = keep_spatial_axes(grid.axes)
    if keep_spatial_axes(declared):
        axes = _complete_declared_axes(declared, family.shape)
        return [axes] if set(keep_spatial_axes(axes)) == set(space) else []

    prefixes = [grid.leading_axes]
    if len(space) > 1:  # a map may lack the last of n and t, or both
        prefixes += [grid.leading_axes[:-1], ""]
    endings = [space, space + "c", "c" + space, space + "cc"]
    choices = [grid.axes]
    for prefix, ending in itertools.product(prefixes, endings):
        choices.append(prefix + ending)

    possible = []
    for axes in dict.fromkeys(choices):
        if len(axes) != family.traits.rank:
            continue
        if axes == grid.axes or count_channels(family, axes) <= MAX_CHANNELS:
            possible.append(axes)
    return possible


def _has_grid_extents(family: DatasetFamily, axes: str, refinement: Fraction, grid: Grid) -> bool:
    """Whether the dataset has `refinement` times the grid's cells on each axis in space."""
    # Where the file declares an axis, one cell can serve all of it.
    may_broadcast = bool(keep_spatial_axes(declared_axes(family)))
    for axis, length in zip(axes, family.shape, strict=True):
        if axis not in SPACE or (may_broadcast and length == 1):
            continue
        if length != grid.size(axis) * refinement:
            return False
    return True
