"""Recognises a vector's components by their values, where no name gives them away.

In a flow, each component changes along its own axis at another rate than along the others. In a
field that looks the same in all directions, the components have a mean near 0, a like spread, and
little correlation.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._cli.field_reader import FieldReader

_EXCERPTS = 4
_CELLS_PER_EXCERPT = 2**15

# An axis stands out in a channel if its mean squared step is this far from the typical axis's,
_MIN_LOG_RATIO = 0.3
_MIN_LEAD = 2  # and this many times further than the next axis's.
_MIN_CELLS = 500  # fewer differ as much by chance
_STEP_FLOOR = 1e-3  # of a channel's largest mean squared step; it keeps the logarithm finite

_MAX_MEAN_OVER_STD = 0.5
_MIN_STD_RATIO = 0.6
_MAX_CORRELATION = 0.5


class Texture(NamedTuple):
    """A few thousand of a field's stored values, and how fast they change along each axis."""

    values: Array  # with a row per channel
    mean_squared_steps: Array  # between neighbouring cells, with the axes (channel, axis in space)


def measure_texture(catalog: Catalog, field: Field) -> Texture | None:
    """Read a few excerpts of a field. None if they are unreadable, or one cell thin."""
    space = field.geometry.space
    side = round(_CELLS_PER_EXCERPT ** (1 / len(space)))
    shape = [min(side, axis.fewest_cells) for axis in space]
    excerpts = list(FieldReader(catalog, field).read_excerpts(_EXCERPTS, shape))
    if not excerpts or min(excerpts[0].shape[1:]) < 2:
        return None

    values = np.stack(excerpts, axis=1).astype(np.float64)  # (channel, excerpt, x, y, z)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    values /= abs(values).max() or 1  # so that no square overflows
    channel_count = len(values)
    steps_by_axis = []
    for axis in range(2, values.ndim):
        squared_steps = np.square(np.diff(values, axis=axis))
        steps_by_axis.append(squared_steps.reshape(channel_count, -1).mean(axis=1))
    return Texture(values.reshape(channel_count, -1), np.stack(steps_by_axis, axis=1))


def infer_directions(texture: Texture, channels: Sequence[int]) -> list[int] | None:
    """For each channel, the one axis along which it changes at another rate than along the rest.

    None unless there is a channel for each axis, and each has a clear axis of its own.
    """
    steps = texture.mean_squared_steps[list(channels)]
    channel_count, axis_count = steps.shape
    if channel_count != axis_count or axis_count < 2:
        return None
    has_constant_channel = not steps.any(axis=1).all()
    if has_constant_channel or texture.values.shape[1] < _MIN_CELLS:
        return None

    log_steps = np.log(steps + _STEP_FLOOR * steps.max(axis=1, keepdims=True))
    typical = np.median(log_steps, axis=1) if axis_count > 2 else log_steps.min(axis=1)
    distances = abs(log_steps - typical[:, None])
    ranked = np.sort(distances, axis=1)
    furthest = ranked[:, -1]
    next_furthest = ranked[:, -2]
    is_clear = (furthest > _MIN_LOG_RATIO) & (furthest > _MIN_LEAD * next_furthest)
    directions: list[int] = distances.argmax(axis=1).tolist()
    if is_clear.all() and len(set(directions)) == axis_count:
        return directions
    return None


def find_flow_vectors(texture: Texture, channels: list[int]) -> list[list[int]]:
    """Find runs among `channels` in which each channel has a direction of its own."""
    axis_count = texture.mean_squared_steps.shape[1]
    vectors = []
    start = 0
    while start + axis_count <= len(channels):
        run = channels[start : start + axis_count]
        if infer_directions(texture, run):
            vectors.append(run)
            start += axis_count
        else:
            start += 1
    return vectors


def find_isotropic_vectors(
    texture: Texture, channels: list[int], lengths: Container[int]
) -> list[list[int]]:
    """Find runs of centred, uncorrelated channels of like spread, that have one of `lengths`."""
    means = texture.values.mean(axis=1)
    stds = texture.values.std(axis=1)

    def are_alike(previous: int, channel: int) -> bool:
        if not _MIN_STD_RATIO < stds[channel] / stds[previous] < 1 / _MIN_STD_RATIO:
            return False
        correlation = np.corrcoef(texture.values[[previous, channel]])[0, 1]
        return bool(abs(correlation) < _MAX_CORRELATION)

    runs: list[list[int]] = [[]]
    for channel in channels:
        run = runs[-1]
        if abs(means[channel]) >= _MAX_MEAN_OVER_STD * stds[channel]:
            runs.append([])
        elif run and are_alike(run[-1], channel):
            run.append(channel)
        else:
            runs.append([channel])
    return [run for run in runs if len(run) in lengths]
