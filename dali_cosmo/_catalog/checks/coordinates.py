"""Compares the coordinates that two datasets have along one axis.

A coordinate is meant as in netCDF: the times, latitudes or names of the cells along an axis. A
dataset that is joined from several files along that axis has a part of it in each file.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import DataError
from dali_cosmo._formats.cf.units import find_conversion
from dali_cosmo._formats.declaration import Coordinates, Dimension
from dali_cosmo._storage.stores.path import StorePath

# Two values count as the same if they differ by no more than their rounding error. That tolerance
# is kept between these two shares of the coordinate's smallest step.
_LEAST_TOLERANCE = 0.01
_MOST_TOLERANCE = 0.25
# Rounding errors, relative to the value.
_FLOAT32_ROUNDING = 2.0**-22
_FLOAT64_ROUNDING = 1e-12


class CoordinatePart(NamedTuple):
    """What one stored dataset declares along one axis."""

    dimension: Dimension
    cells: int  # the dataset's length on the axis
    path: StorePath
    dataset: str

    @property
    def numbers(self) -> Coordinates | None:
        """The dimension's numeric coordinates, if it has one for each cell."""
        coordinates = self.dimension.coordinates
        if coordinates and coordinates.cells == self.cells:
            return coordinates
        return None


# A dataset's coordinate along one axis: one part, or one for each file of a join along that axis.
AxisCoordinate = Sequence[CoordinatePart]


def count_cells(coordinate: AxisCoordinate) -> int:
    return sum(part.cells for part in coordinate)


def find_reference(coordinate: AxisCoordinate) -> Coordinates | None:
    """Find the numbers of the first part that has any. All parts are brought to their units."""
    for part in coordinate:
        numbers = part.numbers
        if numbers:
            return numbers
    return None


def is_index(coordinate: AxisCoordinate) -> bool:
    """Whether its numbers, if it has any, only count the cells of each file."""
    return all(not part.numbers or part.numbers.is_index for part in coordinate)


def convert_values(coordinate: AxisCoordinate, reference: Coordinates) -> Array:
    """Give each cell's value, in the reference's units.

    It is NaN where a file has no numbers, or has dates that cannot be related to the reference's.
    """
    return np.concatenate([_convert_part(part, reference) for part in coordinate])


def wrap_angles(differences: Array, reference: Coordinates) -> Array:
    """Take differences between angles the shorter way round. Others are returned as they are."""
    if not reference.full_circle:
        return differences
    whole_circles = np.round(differences / reference.full_circle)
    return np.asarray(differences - reference.full_circle * whole_circles)


def are_identical(first: AxisCoordinate, second: AxisCoordinate) -> bool:
    """Whether two datasets declare the very same, as most do. That needs no arithmetic."""
    if len(first) != len(second):
        return False
    for first_part, second_part in zip(first, second, strict=True):
        if first_part.dimension != second_part.dimension or first_part.cells != second_part.cells:
            return False
    return True


def find_first_difference(
    first: AxisCoordinate, second: AxisCoordinate, cells: slice = slice(None)
) -> int | None:
    """Find the first of `cells` at which two coordinates have other names or other values.

    Gives None if they agree there, or if they cannot be compared.
    """
    if are_identical(first, second):
        return None
    shared_length = min(count_cells(first), count_cells(second))
    compared_cells = range(shared_length)[cells]

    first_names = _list_names(first)
    second_names = _list_names(second)
    if len(first_names) >= shared_length and len(second_names) >= shared_length:
        differing = (cell for cell in compared_cells if first_names[cell] != second_names[cell])
        return next(differing, None)

    references = _find_comparable_references(first, second)
    if references is None:
        return None
    reference, second_reference = references
    if find_conversion(second_reference, reference) is None:  # unrelated dates differ everywhere
        return next(iter(compared_cells), None)

    first_values = convert_values(first, reference)[:shared_length]
    second_values = convert_values(second, reference)[:shared_length]
    distances = abs(wrap_angles(second_values - first_values, reference))
    tolerances = _compute_tolerances(first_values, second_values, reference)
    differs = (distances > tolerances)[cells]
    if not differs.any():
        return None
    return compared_cells[differs.argmax()]


def measure_offsets(
    first: AxisCoordinate, second: AxisCoordinate, resolutions: tuple[int, int]
) -> Array | None:
    """Measure by how many cells the second dataset lies further along a spatial axis, cell by cell.

    The cells are those of the base grid, each of which spans `resolution` cells of a dataset. Gives
    None if the coordinates do not tell.
    """
    references = _find_comparable_references(first, second)
    if references is None:
        return None
    reference, second_reference = references
    if reference.is_index and second_reference.is_index:
        return None
    first_centres = _compute_base_centres(first, resolutions[0], reference)
    second_centres = _compute_base_centres(second, resolutions[1], reference)
    shared_length = min(len(first_centres), len(second_centres))
    if shared_length < 2:  # a single centre gives no width
        return None
    first_centres = first_centres[:shared_length]
    second_centres = second_centres[:shared_length]

    # A cell's width is the longer of the steps to its two neighbours, with its sign.
    steps = wrap_angles(np.diff(first_centres), reference)
    step_before = np.append(steps[0], steps)
    step_after = np.append(steps, steps[-1])
    widths = np.where(abs(step_before) > abs(step_after), step_before, step_after)

    distances = wrap_angles(second_centres - first_centres, reference)
    tolerances = np.minimum(_estimate_rounding(first_centres), abs(widths) * _MOST_TOLERANCE)
    distances[abs(distances) <= tolerances] = 0
    with np.errstate(all="ignore"):
        return np.asarray(distances / widths)


def describe_cell(coordinate: AxisCoordinate, cell: int) -> str:
    """Word one cell's value for a message, as in "lat is 40 degrees_north for v in b.h5"."""
    for part in coordinate:
        if cell < part.cells:
            break
        cell -= part.cells
    numbers = part.numbers
    if numbers:
        value = f"{numbers.values[cell]:.12g} {numbers.units}".strip()
        if numbers.calendar:
            value += f" ({numbers.calendar})"
    elif cell < len(part.dimension.names):
        value = repr(part.dimension.names[cell])
    else:
        value = repr("unknown")
    name = part.dimension.name or "the coordinate"
    return f"{name} is {value:.120} for {part.dataset} in {part.path}"


def make_mismatch_error(key: str, axis: str, cell: int, actual: str, expected: str) -> DataError:
    """Make the error for two datasets of one sample that differ at a cell.

    `actual` and `expected` come from `describe_cell`, and `key` is where the spec names the former.
    """
    letter = axis[0]
    place = ""
    if letter != "c":
        noun = {"n": "row", "t": "frame"}.get(letter, "cell")
        place = f"at {noun} {cell} of {letter}, "
    return DataError(
        f"{key}: {place}{actual}, but {expected}, so one sample would hold both. Name files that "
        "belong together; or to pair them by position all the same, write `align: position` in "
        f"{key}."
    )


def _convert_part(part: CoordinatePart, reference: Coordinates) -> Array:
    numbers = part.numbers
    if numbers is None:
        return np.full(part.cells, np.nan)
    factor_and_shift = find_conversion(numbers, reference)
    if factor_and_shift is None:
        return np.full(part.cells, np.nan)
    factor, shift = factor_and_shift
    if factor == 1 and shift == 0:
        return numbers.values
    return numbers.values * factor + shift


def _find_comparable_references(
    first: AxisCoordinate, second: AxisCoordinate
) -> tuple[Coordinates, Coordinates] | None:
    """Find the reference of each coordinate. Gives None if their numbers cannot be compared."""
    first_reference = find_reference(first)
    second_reference = find_reference(second)
    if first_reference is None or second_reference is None:
        return None
    # A mere count of cells says nothing beside numbers with units, nor if each file counts anew.
    if is_index(first) and (second_reference.units or len(first) > 1):
        return None
    if is_index(second) and (first_reference.units or len(second) > 1):
        return None
    return first_reference, second_reference


def _list_names(coordinate: AxisCoordinate) -> list[str]:
    """List the cells' names, of a coordinate that holds texts."""
    names: list[str] = []
    for part in coordinate:
        names += part.dimension.names
    return names


def _compute_tolerances(first_values: Array, second_values: Array, reference: Coordinates) -> Array:
    """For each cell, compute by how much the two values may differ and still count as the same."""
    rounding = np.maximum(_estimate_rounding(first_values), _estimate_rounding(second_values))
    steps = abs(wrap_angles(np.diff(first_values), reference))
    smallest_step = steps[steps > 0].min(initial=np.inf)
    if smallest_step < np.inf:
        rounding = rounding.clip(_LEAST_TOLERANCE * smallest_step, _MOST_TOLERANCE * smallest_step)
    return np.asarray(rounding)


def _compute_base_centres(
    coordinate: AxisCoordinate, resolution: int, reference: Coordinates
) -> Array:
    """Average each `resolution` neighbouring values, which lie in one cell of the base grid."""
    values = convert_values(coordinate, reference)
    num_base_cells = len(values) // resolution
    by_base_cell = values[: num_base_cells * resolution].reshape(-1, resolution)
    # Averaging the distances from the first value also works where angles wrap around.
    distances = wrap_angles(by_base_cell - by_base_cell[:, :1], reference)
    return np.asarray(by_base_cell[:, 0] + distances.mean(axis=1))


def _estimate_rounding(values: Array) -> Array:
    """Estimate each value's rounding error. Only values that float32 holds can have been in one."""
    with np.errstate(over="ignore"):
        may_have_been_float32 = np.array_equal(values.astype(np.float32), values, equal_nan=True)
    if may_have_been_float32:
        return np.asarray(abs(values) * _FLOAT32_ROUNDING)
    return np.asarray(abs(values) * _FLOAT64_ROUNDING)
