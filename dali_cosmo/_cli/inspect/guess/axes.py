"""Letters for a dataset's axes: those that its file declares, and the rest by its shape."""

import itertools
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from dali_cosmo._cli.inspect.guess.draft import Candidate
from dali_cosmo._cli.inspect.survey import Family
from dali_cosmo._formats.component_names import vectors_among
from dali_cosmo._formats.declaration import UNKNOWN
from dali_cosmo._spec.values import SPACE, spatial

MOST_CHANNELS = 16
MOST_LABEL_COLUMNS = 32
_RESOLUTIONS = [Fraction(1), *(Fraction(k) ** power for k in range(2, 9) for power in (1, -1))]
_COORDINATE = re.compile(
    r"(^|/)(lat|lon|latitude|longitude|[^/]*coord[^/]*)$|(coord\w*|grid|mesh)/[xyz]$", re.I
)
# A lone y is more likely a label, and an x of several axes a model's input.
_COORDINATE_LINE = re.compile(r"^[xz]$|(^|/)(grid|dimensions|scales|coord\w*)/", re.I)
_TIME = re.compile(r"(^|/)(t|times?|t.coordinates?)$", re.I)


class Grid(NamedTuple):
    """The axes of the main dataset, which the others must share."""

    axes: str
    family: Family

    def size(self, axis: str) -> int:
        return self.family.shape[self.axes.index(axis)]

    @property
    def extents(self) -> dict[str, int]:
        return {axis: self.size(axis) for axis in spatial(self.axes)}

    def agrees(self, family: Family, axes: str) -> bool:
        """Whether a dataset with these axes has as many samples and frames."""
        for place, axis in enumerate(axes):
            if axis in "nt" and (axis not in self.axes or family.shape[place] != self.size(axis)):
                return False
        return (
            axes[:1] != self.axes[0] or axes[0] not in "nt" or family.lengths == self.family.lengths
        )


def is_coordinate(candidate: Candidate) -> bool:
    traits = candidate.family.traits
    is_line = (
        traits.rank == 1
        and "dataset" in candidate.place
        and _COORDINATE_LINE.search(candidate.name)
    )
    return traits.clues.is_coordinate or bool(is_line or _COORDINATE.search(candidate.name))


def declared_axes(family: Family) -> str:
    axes = family.traits.clues.axes
    return axes if len(axes) == family.traits.rank else UNKNOWN * family.traits.rank


def main_grid(main: Candidate, others: Sequence[Candidate]) -> Grid:
    shape, axes = main.family.shape, declared_axes(main.family)
    lines = {each.family.shape[0] for each in others if _is_time(each)}
    if set(axes) == {UNKNOWN} and len(shape) > 2 and lines & {shape[1], shape[1] + 1} - {shape[0]}:
        axes = "nt" + axes[2:]
    if spatial(axes):
        return Grid(_with_rows_or_channels(axes, shape), main.family)
    alike = vectors_among(each.name for each in (main, *others) if each.family.shape == shape)
    if axes == UNKNOWN * 3 and any(len(vector.paths) == 3 for vector in alike):
        return Grid(SPACE, main.family)
    sizes = [size for axis, size in zip(axes, shape, strict=True) if axis == UNKNOWN]
    has_frames = len(shape) > 2 and shape[0] in lines - {shape[1]}
    has_rows = set(axes) == {UNKNOWN} and (has_frames or _has_rows(main, others))
    return Grid(_filled(axes, "n" * has_rows + _by_shape(sizes[has_rows:])), main.family)


def on_grid(family: Family, grid: Grid) -> tuple[str, Fraction] | None:
    """The axes with which a dataset lies on the grid, and how many times finer it is."""
    clues, space = declared_axes(family), spatial(grid.axes)
    leading = "".join(axis for axis in grid.axes if axis in "nt")
    if spatial(clues):
        choices = [_with_rows_or_channels(clues, family.shape)]
    else:
        starts = dict.fromkeys([leading, *([leading[:-1], ""] if space[1:] else [])])
        bodies = space, space + "c", "c" + space, space + "cc"
        choices = [grid.axes, *(start + body for start in starts for body in bodies)]
    for finer, axes in itertools.product(_RESOLUTIONS if space[1:] else _RESOLUTIONS[:1], choices):
        if len(axes) != family.traits.rank or set(spatial(axes)) != set(space):
            continue
        sizes = list(zip(axes, family.shape, strict=True))
        may_repeat = 1 if spatial(clues) else None  # one cell then serves a whole axis
        fits = all(size in (grid.size(a) * finer, may_repeat) for a, size in sizes if a in SPACE)
        channels = math.prod(size for axis, size in sizes if axis == "c")
        is_plausible = spatial(clues) or axes == grid.axes or channels <= MOST_CHANNELS
        if fits and is_plausible and grid.agrees(family, axes):
            return axes, finer
    return None


def _is_time(candidate: Candidate) -> bool:
    return candidate.family.traits.rank == 1 and bool(_TIME.search(candidate.name))


def _filled(axes: str, letters: str) -> str:
    rest = iter(letters)
    return "".join(next(rest, UNKNOWN) if axis == UNKNOWN else axis for axis in axes)


def _with_rows_or_channels(axes: str, shape: tuple[int, ...]) -> str:
    """Beside declared spatial axes, the others hold samples or channels."""
    has_more = "t" in axes or axes.count(UNKNOWN) > 1 or shape[0] > MOST_CHANNELS
    has_rows = axes[0] == UNKNOWN and "n" not in axes and has_more
    return _filled(axes, "n" * has_rows + "c" * len(axes))


def _has_rows(main: Candidate, others: Sequence[Candidate]) -> bool:
    shape, lengths = main.family.shape, main.family.lengths
    if len(shape) >= 5 or (len(shape) > 1 and len(lengths) > 1):
        return True
    beside = [each.family for each in others if not is_coordinate(each)]
    small = [e for e in beside if e.traits.rank and math.prod(e.shape[1:]) <= MOST_LABEL_COLUMNS]
    labels = [family for family in small if family.traits.rank <= 2 and family.lengths == lengths]
    lines = {each.family.shape[0] for each in others if each.family.traits.rank == 1}
    # A column that is as long as a side of a map or cube may hold its coordinates.
    if len(shape) == 1 or shape[0] == shape[1] or (len(shape) == 2 and shape[1] in lines):
        return len(shape) > 1 and any(
            each.traits.rank == 2 and each.shape != shape for each in labels
        )
    if labels:
        return True
    is_stack_of_maps = len(shape) == 3 and shape[1] == shape[2]
    return shape[0] > MOST_CHANNELS and (len(shape) == 4 or is_stack_of_maps)


def _by_shape(sizes: Sequence[int]) -> str:
    """For one sample or trajectory."""
    if len(sizes) > 4:
        is_tensor = sizes[-1] == sizes[-2] <= 3 or len(sizes) > 5
        return "t" + (SPACE[: len(sizes) - 3] + "cc" if is_tensor else _by_shape(sizes[1:]))
    space, end = SPACE[: len(sizes) - 1], min(sizes[0], sizes[-1]) if sizes else 0
    stands_out = len(sizes) > 2 and end <= MOST_CHANNELS and end < sorted(sizes)[1]
    if len(sizes) == 4 or stands_out:
        return space + "c" if sizes[-1] == end else "c" + space
    return SPACE[: len(sizes)]
