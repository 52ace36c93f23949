"""What is read: a field's *cutout*.

That is one sample's crop and frames of all the field's datasets, as one array in the stored axis
order and number type. It always has a channel axis.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.fields.datasets import DatasetLayout, FieldDatasets
from dali_cosmo._catalog.fields.geometry import Axis
from dali_cosmo._catalog.fields.slab import Band
from dali_cosmo._spec.values import spatial

Channel = tuple[int, int]  # (the number of a dataset in its field, a channel of that dataset)


class ChannelRun(NamedTuple):
    """A *run*: consecutive channels of one dataset, which start at `place` in the cutout."""

    dataset: int
    channels: range
    place: int


class Stretch(NamedTuple):
    """Evenly spaced cells of an axis, which start at `place` and skip the `unused` runs."""

    axis: str = ""  # without one, it is the whole cutout
    taken: range = range(0)
    place: int = 0
    unused: frozenset[int] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False)
class Cutout:
    stored: FieldDatasets
    order: str  # of its axes and c, the slowest first
    axes: Mapping[str, Axis]
    dropped: Mapping[str, int]  # the one cell that is taken on each other stored axis
    dtype: np.dtype[Any]
    runs: tuple[ChannelRun, ...]
    stretches: tuple[Stretch, ...] = (Stretch(),)  # several where fields are read together
    runs_by_symmetry: Array | None = (
        None  # for each symmetry: the run that is read in each one's place
    )
    bands: tuple[Band, ...] = ()  # of a slab, for each symmetry: the only cells that are read
    unpacks_to: np.dtype[Any] | None = None  # given if packed values are read as they are stored

    @property
    def channels(self) -> list[Channel]:
        """Where each of its channels is read from."""
        return [(run.dataset, channel) for run in self.runs for channel in run.channels]

    @property
    def datasets(self) -> list[int]:
        """Those that are read."""
        return sorted({run.dataset for run in self.runs})

    @property
    def space(self) -> str:
        return spatial(self.order)

    @property
    def fastest_axis(self) -> str:
        """The innermost that has several cells, not counting the channels."""
        axes = self.order.replace("c", "")
        return max(reversed(axes), key=lambda name: self.axes[name].crop > 1)

    @property
    def read_as(self) -> np.dtype[Any] | None:
        return self.dtype if self.unpacks_to is None else None

    @property
    def value_dtype(self) -> np.dtype[Any]:
        """That of the values that it stands for."""
        return self.dtype if self.unpacks_to is None else self.unpacks_to

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """Under the identity. A slab's differs under other symmetries, but has as many cells."""
        return self.sizes(self.order)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """That of the crop, of which a slab is a part."""
        return sizes_of(self.order, self.axes.values(), len(self.channels))

    def sizes(self, axes: str, symmetry: int = 0) -> tuple[int, ...]:
        band = self.bands[symmetry] if self.bands else None
        return sizes_of(axes, self.axes.values(), len(self.channels), band)

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @functools.cached_property
    def needed(self) -> list[tuple[Stretch, int]]:
        """The (stretch, number of a run) pairs that must be read."""
        pairs = itertools.product(self.stretches, range(len(self.runs)))
        return [(stretch, run) for stretch, run in pairs if run not in stretch.unused]

    @property
    def bytes_read(self) -> int:
        """For one sample. Cells that are broadcast count once."""

        def cells(stretch: Stretch, run: ChannelRun) -> int:
            sizes = dict(zip(self.order, self.shape, strict=True)) | {"c": 1}
            sizes[stretch.axis] = len(stretch.taken)
            form = self.stored.forms[run.dataset]
            own = (sizes.get(a, 1) for a in form.axes if a not in form.broadcast)
            return len(run.channels) * math.prod(own)

        total = sum(cells(stretch, self.runs[number]) for stretch, number in self.needed)
        return total * self.dtype.itemsize


def sizes_of(
    order: str, axes: Iterable[Axis], channels: int = 1, band: Band | None = None
) -> tuple[int, ...]:
    sizes = {"c": channels} | {axis.name: axis.crop for axis in axes}
    sizes |= {band.axis: len(band.cells)} if band else {}
    return tuple(sizes[name] for name in order)


def order_of(stored_axes: str, kept: Iterable[str]) -> str:
    order = "".join(axis for axis in stored_axes if axis in (*kept, "c"))
    return order if "c" in order else "c" + order


def channel_runs(
    wanted: Iterable[Channel], forms: Sequence[DatasetLayout]
) -> tuple[ChannelRun, ...]:
    spans: list[tuple[int, range]] = []
    for dataset, channel in sorted(wanted):
        form, (last_dataset, last) = forms[dataset], spans[-1] if spans else (-1, range(0))
        is_same_row = last.start // form.row_length == channel // form.row_length
        # Interleaved channels share cache lines, so skipping some would save nothing.
        is_next = form.axes.endswith("c") or last.stop == channel
        if dataset == last_dataset and is_same_row and is_next:
            spans[-1] = dataset, range(last.start, channel + 1)
        else:
            spans.append((dataset, range(channel, channel + 1)))
    places = itertools.accumulate((len(channels) for _, channels in spans), initial=0)
    return tuple(ChannelRun(*span, place) for span, place in zip(spans, places, strict=False))
