"""Describes what is stored for a field: one or more datasets, which become its channels."""

import dataclasses
import functools
from typing import NamedTuple

from dali_cosmo._arrays import MAX_NDIM, Array, int64_array, pad_to_rank


class DatasetLayout(NamedTuple):
    """The axes and channels of one of a field's datasets, which are the same in every file."""

    identity: object  # equal where two fields name the same dataset, and unpack it alike
    axes: str  # a letter for each; a tensor has two channel axes, cc
    channels: int  # in all
    row_length: int  # the length of its last c axis: the most channels that one hyperslab holds
    broadcast: str  # the field's axes that it lacks or has one cell on, and is repeated along


@dataclasses.dataclass(frozen=True, eq=False)
class FieldDatasets:
    """The datasets that a field concatenates along its channel axis, in every group of samples."""

    # Indices into `Catalog.arrays`: a row for each group, and a column for each dataset.
    array_numbers: Array
    layouts: tuple[DatasetLayout, ...]  # one for each dataset
    axes: str  # every axis that any of the datasets has, the slowest first

    @functools.cached_property
    def has_mixed_layouts(self) -> bool:
        """Whether some dataset has other axes than the field, or is broadcast."""
        return any(layout.axes != self.axes or layout.broadcast for layout in self.layouts)

    @functools.cached_property
    def hyperslab_dimension(self) -> dict[str, int]:
        """Map each axis's letter to its dimension in the field's hyperslabs.

        A hyperslab always has `MAX_NDIM` dimensions, of which the field's axes are the last. There
        is always a channel axis. If no sample axis n is stored, it maps to the unused dimension 0.
        """
        axes = self.axes
        if "c" not in axes:
            axes = "c" + axes
        dimensions = {"n": 0}
        for dimension, axis in enumerate(axes, start=MAX_NDIM - len(axes)):
            dimensions[axis] = dimension
        return dimensions

    @functools.cached_property
    def field_dimensions(self) -> Array:
        """For each of each dataset's `MAX_NDIM` dimensions: the field's dimension that it fills.

        A dataset's own axes are its last dimensions. Those in front of them map to dimension 0.
        """
        rows = []
        for layout in self.layouts:
            dimensions = [self.hyperslab_dimension[axis] for axis in layout.axes]
            rows.append(pad_to_rank(dimensions, 0))
        return int64_array(rows)
