"""How one field gets from its datasets to its delivered form.

In between lies the *window*: the crop of all the field's datasets as one array, in stored axis
order, with a channel axis, in the stored number type.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.geometry import Geometry
from dali_cosmo._catalog.shapes import sizes_of
from dali_cosmo._errors import SpecError
from dali_cosmo._formats.stored_array import RANK, StoredArray
from dali_cosmo._plan.symmetry import Symmetry
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.steps import Affine, DivideByMean, Step, apply_all


class ChannelRun(NamedTuple):
    """Neighbouring channels of one dataset, and where they start in the window."""

    dataset: int
    channels: range
    place: int


class Vector(NamedTuple):
    along: tuple[int, ...]  # the delivered channel for each delivered axis
    across: tuple[int, ...]  # those for dropped axes
    is_pseudo: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    name: str
    arrays: Array  # places in `Catalog.arrays`: a row for each group, a column for each dataset
    geometry: Geometry
    stored_axes: str
    window_axes: str
    window_dtype: np.dtype[Any]
    runs: tuple[ChannelRun, ...]
    picks: tuple[int, ...]  # the window's channel for each delivered one
    vectors: tuple[Vector, ...]
    steps: tuple[Step, ...]
    layout: str
    dtype: np.dtype[Any]
    turns_channels: bool = False  # whether the window already has them in their turned order

    @property
    def window_channels(self) -> int:
        return sum(len(run.channels) for run in self.runs)

    @property
    def window_space(self) -> str:
        """The window's spatial axes, the slowest first."""
        return self.window_axes.replace("c", "")

    @property
    def full_layout(self) -> str:
        """The layout, with a channel axis even where none is delivered."""
        return self.layout if "c" in self.layout else "c" + self.layout

    @property
    def work_dtype(self) -> np.dtype[Any]:
        """The type in which to normalise: one that holds the stored values exactly."""
        if self.dtype.kind != "f":
            return self.dtype
        return np.result_type(self.window_dtype, np.float32) if self.steps else np.dtype("f4")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one delivered sample."""
        return self.sizes(self.layout, len(self.picks))

    @property
    def window_shape(self) -> tuple[int, ...]:
        return self.sizes(self.window_axes, self.window_channels)

    @property
    def window_bytes(self) -> int:
        return math.prod(self.window_shape) * self.window_dtype.itemsize

    @property
    def divides_by_mean(self) -> bool:
        return any(isinstance(step, DivideByMean) for step in self.steps)

    @functools.cached_property
    def table_axis(self) -> dict[str, int]:
        """Each axis's place among the `RANK` of a table. One that is not stored has length 1."""
        axes = self.stored_axes if "c" in self.stored_axes else "c" + self.stored_axes
        return {"n": 0} | {axis: place for place, axis in enumerate(axes, RANK - len(axes))}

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
        """`picks` for each symmetry."""
        return integers([self.turned_channels(each)[0] for each in self.geometry.symmetries])

    @property
    def sorts_interleaved_channels(self) -> bool:
        """Whether some that lie side by side in each stored cell are left out or change places."""
        is_interleaved = self.stored_axes.endswith("c")
        return is_interleaved and len(self.with_channels_as_delivered().runs) > len(self.runs)

    def tabulated(self) -> tuple[Array | None, Sequence[Step]]:
        """For 8- and 16-bit values, the first steps as a table by their bits; the other steps."""

        def is_same_everywhere(step: Step) -> bool:
            return step.channels == 1 and not isinstance(step, DivideByMean) and not self.vectors

        size = self.window_dtype.itemsize
        first = list(itertools.takewhile(is_same_everywhere, self.steps))
        # Arithmetic is faster than looking up.
        if size > 2 or all(isinstance(step, Affine) for step in first):
            return None, self.steps
        every_value = np.arange(256**size, dtype=f"u{size}").view(self.window_dtype)
        with np.errstate(all="ignore"):
            return apply_all(first, every_value).astype(np.float32), self.steps[len(first) :]

    def sizes(self, axes: str, channels: int) -> tuple[int, ...]:
        crops = {"c": channels, **{axis.name: axis.crop for axis in self.geometry.axes}}
        return tuple(crops[axis] for axis in axes)

    def cropped(self, crops: Mapping[str, int]) -> "Field":
        """The same field, with another crop on some axes."""
        axes = tuple(a._replace(crop=crops.get(a.name, a.crop)) for a in self.geometry.axes)
        return dataclasses.replace(self, geometry=dataclasses.replace(self.geometry, axes=axes))

    def unturned(self) -> "Field":
        """The same field, with no symmetry but the identity."""
        geometry = dataclasses.replace(self.geometry, symmetries=self.geometry.symmetries[:1])
        return dataclasses.replace(self, geometry=geometry)

    def with_channels_as_delivered(self) -> "Field":
        """The same field, with a window of just the delivered channels, as first or last axis."""
        stored = [(run.dataset, channel) for run in self.runs for channel in run.channels]
        moves = (self.turned_picks != self.picks).any(0)
        runs: list[ChannelRun] = []
        for place, pick in enumerate(self.picks):
            dataset, channel = stored[pick]
            follows = place and stored[self.picks[place - 1]] == (dataset, channel - 1)
            if follows and not moves[place - 1 : place + 1].any():
                runs[-1] = runs[-1]._replace(channels=range(runs[-1].channels.start, channel + 1))
            else:
                runs.append(ChannelRun(dataset, range(channel, channel + 1), place))
        is_last = self.window_axes.endswith("c") or len(self.picks) == 1
        return dataclasses.replace(
            self,
            window_axes=self.window_space + "c" if is_last else "c" + self.window_space,
            runs=tuple(runs),
            picks=tuple(range(len(self.picks))),
            turns_channels=True,
        )

    def turned_channels(self, symmetry: Symmetry) -> tuple[list[int], list[int]]:
        """For each delivered channel: the window's channel that it takes, and its sign."""
        picks, signs = list(self.picks), [1] * len(self.picks)
        for vector in self.vectors:
            handedness = symmetry.determinant if vector.is_pseudo else 1
            for channel, source, sign in zip(vector.along, *symmetry, strict=True):
                picks[channel] = self.picks[vector.along[source]]
                signs[channel] = sign * handedness
            for channel in vector.across:
                signs[channel] = handedness
        return picks, signs


def fit_field(
    schema: Schema, name: str, geometry: Geometry, arrays: Sequence[StoredArray], numbers: Array
) -> Field:
    field = schema.fields[name]
    counts = [sizes_of(arrays[number], field.axes).get("c", 1) for number in numbers[0]]
    stored = [(dataset, channel) for dataset, n in enumerate(counts) for channel in range(n)]
    if field.channels and max(field.channels) >= len(stored):
        raise SpecError(
            f"fields.{name}.channels: {field.channels} reaches past the {len(stored)} stored "
            f"channels. Use 0 to {len(stored) - 1}."
        )
    wanted = [stored[channel] for channel in field.channels] if field.channels else stored
    _check_channel_count(schema, name, len(wanted))
    runs = _channel_runs(wanted, are_interleaved=field.axes.endswith("c"))
    in_window = [(run.dataset, channel) for run in runs for channel in run.channels]
    places = {channel: place for place, channel in enumerate(in_window)}
    window_axes = "".join(axis for axis in field.axes if axis in "c" + schema.space)
    stored_types = {arrays[n].dtype for run in runs for n in numbers[:, run.dataset].tolist()}
    return Field(
        name=name,
        arrays=numbers,
        geometry=geometry,
        stored_axes=field.axes,
        window_axes=window_axes if "c" in window_axes else "c" + window_axes,
        window_dtype=_window_dtype(stored_types, np.dtype(field.dtype)),
        runs=runs,
        picks=tuple(places[channel] for channel in wanted),
        vectors=tuple(
            _vector(schema, channels, is_pseudo)
            for is_pseudo, vectors in ((False, field.vectors), (True, field.pseudovectors))
            for channels in vectors
        ),
        steps=tuple(field.steps),
        layout=schema.layout(field),
        dtype=np.dtype(field.dtype),
    )


def _check_channel_count(schema: Schema, name: str, count: int) -> None:
    field = schema.fields[name]
    if count > 1 and "c" not in schema.layout(field):
        raise SpecError(
            f"fields.{name}.layout: {field.layout!r} has no c for the {count} channels. Add it."
        )
    for key in ("vectors", "pseudovectors"):
        for vector in getattr(field, key):
            if max(vector) >= count:
                raise SpecError(
                    f"fields.{name}.{key}: {vector} reaches past the {count} delivered channels. "
                    f"Use 0 to {count - 1}."
                )
    for entry, step in zip(field.normalize, field.steps, strict=True):
        if step.channels not in (1, count):
            raise SpecError(
                f"fields.{name}.normalize: {entry} has numbers for {step.channels} channels, but "
                f"{count} are delivered. Give one number, or {count}."
            )


def _channel_runs(wanted: list[tuple[int, int]], are_interleaved: bool) -> tuple[ChannelRun, ...]:
    spans: list[tuple[int, range]] = []
    for dataset, channel in sorted(wanted):
        # Interleaved channels share cache lines, so skipping some would save nothing.
        if spans and spans[-1][0] == dataset and (are_interleaved or spans[-1][1].stop == channel):
            spans[-1] = dataset, range(spans[-1][1].start, channel + 1)
        else:
            spans.append((dataset, range(channel, channel + 1)))
    places = itertools.accumulate((len(channels) for _, channels in spans), initial=0)
    return tuple(ChannelRun(*span, place) for span, place in zip(spans, places, strict=False))


def _window_dtype(stored: set[np.dtype[Any]], delivered: np.dtype[Any]) -> np.dtype[Any]:
    common = np.result_type(np.bool_, *stored).newbyteorder("=")
    if common.kind == "b":
        common = np.dtype(np.uint8)
    if delivered.kind != "f" and not np.can_cast(common, delivered):
        return delivered  # narrowed while reading, where each value can be checked
    return np.dtype(common.str if common.itemsize <= 8 else np.float64)


def _vector(schema: Schema, channels: list[int], is_pseudo: bool) -> Vector:
    axes = schema.space if len(channels) == len(schema.space) else schema.stored_space
    by_axis = dict(zip(axes, channels, strict=True))
    along = tuple(by_axis.pop(axis) for axis in schema.space)
    return Vector(along, tuple(by_axis.values()), is_pseudo)
