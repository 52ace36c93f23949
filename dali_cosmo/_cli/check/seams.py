"""Tests whether the two ends of a `periodic` axis join."""

from collections.abc import Iterator

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._cli.field_reader import FieldReader

_CELLS_IN_A_GLIMPSE = 2**16
_GLIMPSES = 8
_FEWEST_CELLS = 6  # on the axis; with fewer there are too few steps to judge by
_SIGMAS = 5


def that_do_not_join(catalog: Catalog) -> Iterator[str]:
    for place, axis in enumerate(catalog.geometry.space):
        if not axis.is_periodic or axis.fewest_cells < _FEWEST_CELLS:
            continue
        for field in catalog.fields.values():
            steps = _steps_along(catalog, field, place)
            inner, seam = steps[:, :-1], steps[:, -1]
            usual = inner.mean(1)
            is_torn = (seam > 1.1 * inner.max(1)) & (seam > usual + _SIGMAS * inner.std(1))
            if is_torn.any():
                channel = int(is_torn.argmax())
                yield (
                    f"periodic: the ends of {axis.name} do not join. In channel {channel} of "
                    f"{field.name}, the step from the last cell to the first is "
                    f"{seam[channel] / usual[channel]:.1f} times that between other neighbours, so "
                    f"a crop that wraps around has a seam. Take {axis.name} out of `periodic`."
                )
                break


def _steps_along(catalog: Catalog, field: Field, place: int) -> Array:
    """For each channel, the mean step from each cell of the axis to the next, around the end.

    Of unequal grids, it takes as many of the last cells as all have.
    """
    extents = [len(axis.cells) for axis in field.geometry.space]
    across = (_CELLS_IN_A_GLIMPSE / extents[place]) ** (1 / max(1, len(extents) - 1))
    sizes = [extent if at == place else int(across) + 1 for at, extent in enumerate(extents)]
    steps = np.zeros((len(field.picks), fewest := field.geometry.space[place].fewest_cells))
    for values in FieldReader(catalog, field).read_excerpts(_GLIMPSES, sizes):
        for own, channel in zip(steps, values, strict=True):
            # Ranks, not values, so that one halo on the edge does not look like a seam.
            ranks = np.sort(channel, None).searchsorted(np.moveaxis(channel, place, 0))
            own += abs(np.roll(ranks, -1, 0) - ranks).reshape(len(ranks), -1).mean(1)[-fewest:]
    return steps
