"""Draws the panels of `preview` with matplotlib: curves in 1-D, and images with arrows above it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.geometry import Geometry
from dali_cosmo._cli.preview.planes import Plane
from dali_cosmo._cli.terminal import printable
from dali_cosmo._errors import SpecError

try:
    import matplotlib
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "preview needs matplotlib. Install it with: pip install matplotlib", name=error.name
    ) from error

_FONT_SIZE = 8
_DOTS_PER_INCH = 100
_COLUMN_INCHES = 4
_TEXT_INCHES = 1.1  # the height of a panel's title and axis labels
_SQUARE_IMAGE_INCHES = 2.2
_MIN_HEIGHT_OVER_WIDTH = 0.3  # of the room that an image gets
_MAX_TRUE_ASPECT = 8  # a longer image is stretched to fill its panel
_COLORBAR_BOUNDS = (1.03, 0, 0.04, 1)  # left, bottom, width and height, as shares of the image
_ARROWS_PER_SIDE = 12


class Panel(NamedTuple):
    """What one of the figure's plots shows."""

    field: Field
    title: str
    volume: Array  # one frame, with the axes (c, x, y, z), or fewer in space
    plane: Plane | None  # where to cut the volume, if it has three axes in space


class PlottedValues(NamedTuple):
    """One number for each cell of a volume, and what to call it in the plot."""

    values: Array
    label: str


def values_to_plot(field: Field, volume: Array) -> PlottedValues:
    """The first scalar channel that varies, or else the size of the first vector or tensor.

    A field that has only constant scalars shows the first of them.
    """
    vectors_and_tensors = [components for components in field.components if components.rank]
    component_channels: set[int] = set()
    for components in vectors_and_tensors:
        component_channels.update(components.channels)

    for channel, values in enumerate(volume):
        if channel not in component_channels and _varies(values):
            return PlottedValues(values.astype(np.float64), f"channel {channel}")
    if not vectors_and_tensors:
        return PlottedValues(volume[0].astype(np.float64), "channel 0")
    first = vectors_and_tensors[0]
    norm = np.linalg.norm(volume[list(first.channels)].astype(np.float64), axis=0)
    return PlottedValues(norm, "length" if first.rank == 1 else "norm")


def _varies(values: Array) -> bool:
    """Whether any two values differ, NaN aside."""
    return bool(np.fmin.reduce(values, axis=None) < np.fmax.reduce(values, axis=None))


def save_figure(columns: Sequence[Sequence[Panel]], geometry: Geometry, output: Path) -> None:
    """Draw the panels as a grid, and save it in the format that the file's suffix names."""
    row_count = len(columns[0])
    size = (_COLUMN_INCHES * len(columns), _row_inches(geometry) * row_count)
    # Titles hold users' names, in which a $ is not mathematics.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": _FONT_SIZE}):
        figure = Figure(size, layout="constrained")
        grid = figure.subplots(row_count, len(columns), squeeze=False)
        for plots, panels in zip(grid.T, columns, strict=True):
            for plot, panel in zip(plots, panels, strict=True):
                _draw_panel(plot, panel, geometry.space_names)
        try:
            figure.savefig(output, dpi=_DOTS_PER_INCH)
        except ValueError as error:
            raise SpecError(f"--output: {output}: {error}.") from None


def _row_inches(geometry: Geometry) -> float:
    """The height of a row of panels, which suits the crop's two longest axes."""
    lengths = sorted(axis.sample_length for axis in geometry.space)
    height_over_width = _MIN_HEIGHT_OVER_WIDTH
    if len(lengths) > 1:
        height_over_width = max(height_over_width, lengths[-2] / lengths[-1])
    return _TEXT_INCHES + _SQUARE_IMAGE_INCHES * height_over_width


def _draw_panel(plot: Any, panel: Panel, axis_names: str) -> None:
    """Draw into `plot`, which is a matplotlib `Axes`."""
    title = f"{printable(panel.field.name)}: {panel.title}"
    channels = panel.volume
    values, label = values_to_plot(panel.field, panel.volume)
    if panel.plane:
        axis, cell = panel.plane
        title += f"; {axis_names[axis]} = {cell}"
        channels = channels.take(cell, 1 + axis)
        values = values.take(cell, axis)
        axis_names = axis_names.replace(axis_names[axis], "")
    plot.set_title(title, fontsize=_FONT_SIZE)

    if len(axis_names) == 1:
        plot.plot(values)
        plot.set(xlabel=axis_names, ylabel=label)
        return

    if values.shape[0] < values.shape[1]:  # the longer axis is to lie across
        axis_names = axis_names[::-1]
        channels = channels.transpose(0, 2, 1)
        values = values.T
    width, height = values.shape
    aspect = "auto" if width > _MAX_TRUE_ASPECT * height else "equal"
    image = plot.imshow(values.T, origin="lower", aspect=aspect)
    plot.set(xlabel=axis_names[0], ylabel=axis_names[1])
    plot.figure.colorbar(image, cax=plot.inset_axes(_COLORBAR_BOUNDS), label=label)

    vectors = [components for components in panel.field.components if components.rank == 1]
    if vectors:
        channel_along = dict(zip(vectors[0].directions, vectors[0].channels, strict=True))
        in_plane = [channel_along[name] for name in axis_names]
        _draw_arrows(plot, channels[in_plane].astype(np.float64))


def _draw_arrows(plot: Any, vectors: Array) -> None:
    """Draw a sparse grid of arrows. `vectors` has the axes (component, across, up)."""
    image_shape = vectors.shape[1:]
    spacing = -(-max(image_shape) // _ARROWS_PER_SIDE)  # rounded up
    sparse = slice(spacing // 2, None, spacing)
    arrows = np.nan_to_num(vectors[:, sparse, sparse], posinf=0, neginf=0)
    longest = np.hypot(arrows[0], arrows[1]).max(initial=0)
    if not longest:
        return
    x, y = np.indices(image_shape)[:, sparse, sparse]
    across, up = arrows / longest
    plot.quiver(
        x,
        y,
        across,
        up,
        pivot="middle",
        width=0.006,
        angles="xy",
        scale_units="xy",
        scale=0.8 / spacing,
        color="white",
    )
