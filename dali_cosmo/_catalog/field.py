"""How one field gets from its datasets to its delivered form.

Reading fills the field's *window*: one sample's crop of all its datasets, as one array in the
stored axis order and number type. It always has a channel axis, and a time axis if the field has
one. An engine then turns and normalises it. (A sample's span of frames is a *time window*.)
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.components import Components
from dali_cosmo._catalog.geometry import Axis, Geometry
from dali_cosmo._formats.stored_array import RANK, padded
from dali_cosmo._plan.symmetry import Symmetry
from dali_cosmo._spec.steps import Affine, DivideByMean, Step, apply_all
from dali_cosmo._spec.values import spatial

Channel = tuple[int, int]  # (the number of a dataset in its field, a channel of that dataset)


class Form(NamedTuple):
    """The axes and channels of one of a field's datasets, which are the same in every file."""

    identity: object  # equal where two fields name the same dataset, and read it alike
    axes: str
    channels: int
    row_length: int  # the length of its last c axis: the most channels that one box can copy
    broadcast: str  # the spatial axes on which it has one cell or none, where others have more


class ChannelRun(NamedTuple):
    """A *run*: consecutive channels of one dataset, which start at `place` in the window."""

    dataset: int
    channels: range
    place: int


class Stretch(NamedTuple):
    """Evenly spaced frames, which start at `place` in the window and skip the `unused` runs."""

    frames: range
    place: int = 0
    unused: frozenset[int] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    name: str
    arrays: Array  # indices into `Catalog.arrays`: a row per group, a column per dataset
    forms: tuple[Form, ...]
    geometry: Geometry
    stored_axes: str  # every axis that any of its datasets has
    window_axes: str
    window_dtype: np.dtype[Any]
    runs: tuple[ChannelRun, ...]
    stretches: tuple[Stretch, ...]  # several only where fields are read together
    picks: tuple[int, ...]  # the window's channel for each delivered one
    components: tuple[Components, ...]
    steps: tuple[Step, ...]
    layout: str
    dtype: np.dtype[Any]
    turns_channels: bool = False  # whether reading already swaps a vector's components

    @property
    def is_timed(self) -> bool:
        return "t" in self.stored_axes

    @functools.cached_property
    def has_mixed_forms(self) -> bool:
        """Whether some dataset has other axes than the field, or is broadcast."""
        return any(form.axes != self.stored_axes or form.broadcast for form in self.forms)

    @property
    def frames(self) -> list[int]:
        """The window's frames, counted from the sample's first frame."""
        return [frame for stretch in self.stretches for frame in stretch.frames]

    @property
    def stored_channels(self) -> list[Channel]:
        """The dataset and channel from which each of the window's channels is read."""
        return [(run.dataset, channel) for run in self.runs for channel in run.channels]

    @property
    def window_channels(self) -> int:
        return sum(len(run.channels) for run in self.runs)

    @property
    def window_space(self) -> str:
        """The window's spatial axes, the slowest first."""
        return spatial(self.window_axes)

    @property
    def fastest_axis(self) -> str:
        """The window's innermost axis, not counting channels or a time axis of one frame."""
        return self.window_axes.replace("c", "").rstrip("t" * (len(self.frames) == 1))[-1]

    @property
    def full_layout(self) -> str:
        """The layout, with the window's channel and time axes even where they are not delivered."""
        missing = (a for a in "ct" if a in self.window_axes and a not in self.layout)
        return "".join(missing) + self.layout

    @property
    def work_dtype(self) -> np.dtype[Any]:
        """The type in which to normalise: one that holds the stored values exactly."""
        if self.dtype.kind != "f" or self.dtype == np.float64:
            return self.dtype
        return np.result_type(self.window_dtype, np.float32) if self.steps else np.dtype("f4")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one delivered sample."""
        return self.sizes(self.layout, len(self.picks))

    @property
    def window_shape(self) -> tuple[int, ...]:
        return self.sizes(self.window_axes, self.window_channels)

    @property
    def window_bytes(self) -> int:
        return math.prod(self.window_shape) * self.window_dtype.itemsize

    @property
    def bytes_read(self) -> int:
        """The bytes read for one sample. Cells that are broadcast count once."""

        def cells(stretch: Stretch, run: ChannelRun) -> int:
            sizes = {"t": len(stretch.frames), **{a.name: a.crop for a in self.geometry.axes}}
            form = self.forms[run.dataset]
            own = (sizes[a] for a in sizes if a in form.axes and a not in form.broadcast)
            return len(run.channels) * math.prod(own)

        total = sum(cells(stretch, self.runs[number]) for stretch, number in self.needed)
        return total * self.window_dtype.itemsize

    @functools.cached_property
    def needed(self) -> list[tuple[Stretch, int]]:
        """The (stretch of frames, number of a run of channels) pairs that must be read."""
        pairs = itertools.product(self.stretches, range(len(self.runs)))
        return [(stretch, run) for stretch, run in pairs if run not in stretch.unused]

    @property
    def divides_by_mean(self) -> bool:
        return any(isinstance(step, DivideByMean) for step in self.steps)

    @functools.cached_property
    def table_axis(self) -> dict[str, int]:
        """Each axis's place among the `RANK` axes of a box. An n or t that is not stored gets 0."""
        axes = self.stored_axes if "c" in self.stored_axes else "c" + self.stored_axes
        return {"n": 0, "t": 0} | {axis: place for place, axis in enumerate(axes, RANK - len(axes))}

    @functools.cached_property
    def fills(self) -> Array:
        """For each dataset and each of its `RANK` axes: which `table_axis` it runs along."""
        return integers([padded([self.table_axis[a] for a in f.axes], 0) for f in self.forms])

    @functools.cached_property
    def run_sources(self) -> Array:
        """For each symmetry and run: the dataset that fills it, and the first channel there."""
        sources = integers([(run.dataset, run.channels.start) for run in self.runs])
        if not self.turns_channels:
            return np.tile(sources, (len(self.geometry.symmetries), 1, 1))
        places = integers([run.place for run in self.runs])
        return np.asarray(sources[places.searchsorted(self.turned_picks[:, places])])

    @property
    def turned_picks(self) -> Array:
        """`picks` under each symmetry, which may swap the components of vectors and tensors."""
        return integers([self.turned_channels(each)[0] for each in self.geometry.symmetries])

    @property
    def is_copied_in_runs(self) -> bool:
        """Whether reading `with_channels_as_delivered` still copies contiguous cells together."""
        copied = self.with_channels_as_delivered()
        sorts_cells = self.stored_axes.endswith("c") and len(copied.runs) > len(self.runs)
        return not sorts_cells and copied.fastest_axis == self.fastest_axis

    def tabulated(self) -> tuple[Array | None, Sequence[Step]]:
        """A lookup table for the first steps (8- and 16-bit values only), and the other steps."""

        def is_same_everywhere(step: Step) -> bool:
            return step.channels == 1 and not isinstance(step, DivideByMean) and not self.components

        size = self.window_dtype.itemsize
        first = list(itertools.takewhile(is_same_everywhere, self.steps))
        # Arithmetic is faster than looking up.
        if size > 2 or self.dtype == np.float64 or all(isinstance(step, Affine) for step in first):
            return None, self.steps
        every_value = np.arange(256**size, dtype=f"u{size}").view(self.window_dtype)
        with np.errstate(all="ignore"):
            return apply_all(first, every_value).astype(np.float32), self.steps[len(first) :]

    def sizes(self, axes: str, channels: int) -> tuple[int, ...]:
        sizes = {"c": channels, "t": sum(len(stretch.frames) for stretch in self.stretches)}
        sizes |= {axis.name: axis.crop for axis in self.geometry.axes}
        return tuple(sizes[axis] for axis in axes)

    def with_frames(self, frames: range) -> "Field":
        return dataclasses.replace(self, stretches=(Stretch(frames),))

    def uncropped(self, names: str) -> "Field":
        """The same field, with the whole region and its pad on these axes."""
        return self.with_axes(
            a._replace(crop=len(a.cells) + 2 * a.pad) if a.name in names else a
            for a in self.geometry.axes
        )

    def with_axes(self, axes: Iterable[Axis]) -> "Field":
        geometry = dataclasses.replace(self.geometry, axes=tuple(axes))
        return dataclasses.replace(self, geometry=geometry)

    def unturned(self) -> "Field":
        """The same field, with no symmetry but the identity."""
        geometry = dataclasses.replace(self.geometry, symmetries=self.geometry.symmetries[:1])
        return dataclasses.replace(self, geometry=geometry)

    def with_channels_as_delivered(self) -> "Field":
        """The same field, with a window of just the delivered channels, as first or last axis.

        The time axis goes before or after the spatial axes, as it does in the layout.
        """
        stored, moves = self.stored_channels, (self.turned_picks != self.picks).any(0)
        runs: list[ChannelRun] = []
        for place, pick in enumerate(self.picks):
            dataset, channel = stored[pick]
            follows = place and stored[self.picks[place - 1]] == (dataset, channel - 1)
            is_same_row = channel % self.forms[dataset].row_length
            if follows and is_same_row and not moves[place - 1 : place + 1].any():
                runs[-1] = runs[-1]._replace(channels=range(runs[-1].channels.start, channel + 1))
            else:
                runs.append(ChannelRun(dataset, range(channel, channel + 1), place))
        cells, time = self.window_space, "t" * self.is_timed
        cells = cells + time if self.layout.replace("c", "").endswith("t") else time + cells
        is_last = self.window_axes.endswith("c") or len(self.picks) == 1
        return dataclasses.replace(
            self,
            window_axes=cells + "c" if is_last else "c" + cells,
            runs=tuple(runs),
            picks=tuple(range(len(self.picks))),
            turns_channels=True,
        )

    def turned_channels(self, symmetry: Symmetry) -> tuple[list[int], list[int]]:
        """For each delivered channel: the window's channel that it takes, and its sign."""
        picks, signs = list(self.picks), [1] * len(self.picks)
        names, senses = self.geometry.names, self.geometry.senses
        for components in self.components:
            for channel, source, sign in components.turned(symmetry, names, senses):
                picks[channel], signs[channel] = self.picks[source], sign
        return picks, signs


def window_axes_of(stored_axes: str, geometry: Geometry) -> str:
    axes = "".join(axis for axis in stored_axes if axis in "tc" + geometry.names)
    return axes if "c" in axes else "c" + axes


def channel_runs(wanted: Iterable[Channel], forms: Sequence[Form]) -> tuple[ChannelRun, ...]:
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
