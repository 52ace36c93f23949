"""What is stored: the datasets that a field joins."""

import dataclasses
import functools
from typing import NamedTuple

from dali_cosmo._arrays import RANK, Array, integers, padded


class DatasetLayout(NamedTuple):
    """The axes and channels of one of a field's datasets, which are the same in every file."""

    identity: object  # equal where two fields name the same dataset, and read it alike
    axes: str
    channels: int
    row_length: int  # the length of its last c axis: the most channels that one box can copy
    broadcast: str  # the axes on which it has one cell or none, where others have more


@dataclasses.dataclass(frozen=True, eq=False)
class FieldDatasets:
    arrays: Array  # indices into `Catalog.arrays`: a row per group, a column per dataset
    forms: tuple[DatasetLayout, ...]
    axes: str  # every axis that any of the datasets has

    @functools.cached_property
    def has_mixed_forms(self) -> bool:
        """Whether some dataset has other axes than the field, or is broadcast."""
        return any(form.axes != self.axes or form.broadcast for form in self.forms)

    @functools.cached_property
    def table_axis(self) -> dict[str, int]:
        """Each axis's place among the `RANK` axes of a box. An n that is not stored gets 0."""
        axes = self.axes if "c" in self.axes else "c" + self.axes
        return {"n": 0} | {axis: place for place, axis in enumerate(axes, RANK - len(axes))}

    @functools.cached_property
    def fills(self) -> Array:
        """For each dataset and each of its `RANK` axes: which `table_axis` it runs along."""
        return integers([padded([self.table_axis[a] for a in f.axes], 0) for f in self.forms])
