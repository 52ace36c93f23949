"""Warns of a `periodic` axis whose two ends do not join in the data."""

from collections.abc import Iterator

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._cli.field_reader import FieldReader

_EXCERPTS = 8
_CELLS_PER_EXCERPT = 2**16
_MIN_AXIS_LENGTH = 6  # with fewer cells there are too few steps to judge by
# A seam is a step across the end that stands out from the steps inside by both of these.
_MIN_RATIO_TO_LARGEST_STEP = 1.1
_MIN_SIGMAS = 5


def check_periodic_axes(catalog: Catalog) -> Iterator[str]:
    """For each periodic axis, warn of the first field whose values jump across its end."""
    for axis_number, axis in enumerate(catalog.geometry.space):
        if not axis.is_periodic or axis.fewest_cells < _MIN_AXIS_LENGTH:
            continue
        for field in catalog.fields.values():
            steps = _measure_steps(catalog, field, axis_number)
            inner_steps = steps[:, :-1]
            end_step = steps[:, -1]
            mean_step = inner_steps.mean(axis=1)
            is_largest = end_step > _MIN_RATIO_TO_LARGEST_STEP * inner_steps.max(axis=1)
            is_outlier = end_step > mean_step + _MIN_SIGMAS * inner_steps.std(axis=1)
            has_seam = is_largest & is_outlier
            if has_seam.any():
                channel = int(has_seam.argmax())
                ratio = end_step[channel] / mean_step[channel]
                yield (
                    f"periodic: the ends of {axis.name} do not join. In channel {channel} of "
                    f"{field.name}, the step from the last cell to the first is {ratio:.1f} times "
                    "that between other neighbours, so a crop that wraps around has a seam. Take "
                    f"{axis.name} out of `periodic`."
                )
                break


def _measure_steps(catalog: Catalog, field: Field, axis_number: int) -> Array:
    """Measure how much the values change from each cell of an axis to the next.

    The result has a row per channel, and its last column is the step across the end. Where grids
    are unequal, it has as many of the last cells as all of them have.
    """
    length = field.geometry.space[axis_number].fewest_cells
    steps = np.zeros((len(field.cutout_channels), length))
    excerpt_shape = _excerpt_shape(field, axis_number)
    for excerpt in FieldReader(catalog, field).read_excerpts(_EXCERPTS, excerpt_shape):
        for channel, values in enumerate(excerpt):
            # Ranks, not values, so that one halo on the edge does not look like a seam.
            ranks = np.sort(values, axis=None).searchsorted(np.moveaxis(values, axis_number, 0))
            differences = abs(np.roll(ranks, -1, axis=0) - ranks)
            mean_differences = differences.reshape(len(ranks), -1).mean(axis=1)
            steps[channel] += mean_differences[-length:]
    return steps


def _excerpt_shape(field: Field, axis_number: int) -> list[int]:
    """The shape of a rod that runs along the whole axis."""
    space = field.geometry.space
    length = len(space[axis_number].region)
    other_axis_count = max(1, len(space) - 1)
    width = int((_CELLS_PER_EXCERPT / length) ** (1 / other_axis_count)) + 1
    shape = [width] * len(space)
    shape[axis_number] = length
    return shape
