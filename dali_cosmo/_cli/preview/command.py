"""`preview`: the same plane of a few samples, as stored and as a training loop gets it."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog, main_dataset_of
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._cli.blocks import in_usual_order, read_stored
from dali_cosmo._cli.preview import planes
from dali_cosmo._cli.terminal import printable, say
from dali_cosmo._errors import SpecError
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._loader.prefetch.prefetcher import Batch
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Cursor

try:
    import matplotlib
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "preview needs matplotlib. Install it with: pip install matplotlib", name=error.name
    ) from error

_ARROWS_PER_SIDE = 12


class _Panel(NamedTuple):
    title: str
    volume: Array  # (c, x, y, z)
    cut: dict[int, int]  # the axis that is not shown, if there are three, and the cell on it


def run(spec: Path, output: Path, samples: int, split: str, plane: str | None) -> None:
    output = output if output.suffix else output.with_suffix(".png")
    options = {"split": split, "train": True, "num_shards": 1, "device": "cpu"}
    runner = Runner(config := make_config(spec, 1, options))
    catalog, reader = config.catalog, runner.prefetcher.reader
    stream = runner.stream(itertools.islice(config.plan.cursors(Cursor(0, 0)), samples))
    asked = planes.parse(plane, catalog.geometry)
    columns = [_column(catalog, reader, batch, asked) for batch in iter(stream.next, None)]
    runner.close()
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 8}):
        figure = Figure((4 * samples, _row_height(catalog) * len(columns[0])), layout="constrained")
        grid = figure.subplots(len(columns[0]), samples, squeeze=False)
        for column, panels in zip(grid.T, columns, strict=True):
            for axes, (field, panel) in zip(column, panels, strict=True):
                _draw(axes, field, catalog.geometry.names, panel)
        try:
            figure.savefig(output, dpi=100)
        except ValueError as error:
            raise SpecError(f"--output: {output}: {error}.") from None
    say(f"Wrote {output}")


def _row_height(catalog: Catalog) -> float:
    *_, shorter, longer = sorted([0, *(axis.crop for axis in catalog.geometry.space)])
    return 1.1 + 2.2 * max(0.3, shorter / longer)


def _column(
    catalog: Catalog, reader: Reader, batch: Batch, asked: planes.Wish
) -> list[tuple[Field, _Panel]]:
    """One sample. All fields show the same plane, and those in time their first frame."""
    stored = {
        field: read_stored(field, CutoutReader(field.cutout, catalog, reader), batch.draws)[:, 0]
        for field in catalog.fields.values()
    }
    colours = {field: _coloured(field, volume)[0] for field, volume in stored.items()}
    plane = planes.choose(asked, catalog.geometry, colours)
    return [
        (field, panel)
        for field, volume in stored.items()
        for panel in _panels(catalog, field, batch, volume, plane)
    ]


def _panels(
    catalog: Catalog, field: Field, batch: Batch, stored: Array, plane: planes.Plane | None
) -> list[_Panel]:
    geometry, draws = catalog.geometry, batch.draws
    index, symmetry = int(draws.index[0]), geometry.symmetries[draws.symmetry[0]]
    delivered = in_usual_order(batch.arrays[field.name][0], field.layout, field)[:, 0]
    stored_cut, delivered_cut = {}, {}
    if plane:
        stored_cut[plane.axis] = cell = plane.cell_of(field)
        axis = symmetry.order.index(plane.axis)
        delivered_cut[axis] = range(delivered.shape[1 + axis])[:: symmetry.signs[axis]][cell]
    _, cells, [step] = catalog.corners_of(draws.index, draws.corner)
    origin = tuple(int(cells[name][0]) for name in geometry.names)
    turned = ", ".join(
        "-" * (sign < 0) + geometry.names[a] for a, sign in zip(*symmetry, strict=True)
    )
    time, own = field.geometry.time, main_dataset_of([field])
    where = catalog.locate(index, own, time.taken[0] if time else 0)
    stepped = f", frame step {step}" * bool(catalog.schema.frame_steps)
    return [
        _Panel(
            f"sample {index} as stored, from {origin}\n{_short(where.file)}{where.within}{stepped}",
            stored,
            stored_cut,
        ),
        _Panel(
            f"as augmented\n({', '.join(geometry.names)}) \u2190 ({turned})",
            delivered,
            delivered_cut,
        ),
    ]


def _short(path: str) -> str:
    name = printable(Path(path).name)
    return name if len(name) <= 36 else f"\u2026{name[-35:]}"


def _draw(axes: Any, field: Field, names: str, panel: _Panel) -> None:
    title, plane = f"{printable(field.name)}: {panel.title}", panel.volume
    shown = [axis for axis in range(len(names)) if axis not in panel.cut]
    for axis, cell in panel.cut.items():
        title, plane = f"{title}; {names[axis]} = {cell}", plane.take(cell, 1 + axis)
    plane = plane.astype(np.float64)
    axes.set_title(title, fontsize=8)
    values, meaning = _coloured(field, panel.volume)
    for axis, cell in panel.cut.items():
        values = values.take(cell, axis)
    if len(shown) == 1:
        axes.plot(values)
        axes.set(xlabel=names, ylabel=meaning)
        return
    if values.shape[0] < values.shape[1]:  # the longer axis lies across
        shown, plane, values = shown[::-1], plane.transpose(0, 2, 1), values.T
    is_very_long = len(values) > 8 * values.shape[1]
    image = axes.imshow(values.T, origin="lower", aspect="auto" if is_very_long else "equal")
    axes.set(xlabel=names[shown[0]], ylabel=names[shown[1]])
    axes.figure.colorbar(image, cax=axes.inset_axes([1.03, 0, 0.04, 1]), label=meaning)
    for vector in [each for each in field.components if each.rank == 1][:1]:
        channels = [vector.channels[vector.directions.index(names[axis])] for axis in shown]
        _draw_arrows(axes, plane[channels])


def _coloured(field: Field, volume: Array) -> tuple[Array, str]:
    """The first scalar channel that varies, or else the size of the first vector or tensor."""
    directed = [each for each in field.components if each.rank]
    turning = {channel for each in directed for channel in each.channels}
    scalars = [channel for channel in range(len(volume)) if channel not in turning]
    varying = (
        c for c in scalars if np.fmin.reduce(volume[c], None) < np.fmax.reduce(volume[c], None)
    )
    for channel in itertools.chain(varying, () if turning else scalars):
        return volume[channel].astype(np.float64), f"channel {channel}"
    first = directed[0]
    size = np.linalg.norm(volume[list(first.channels)].astype(np.float64), axis=0)
    return size, "length" if first.rank == 1 else "norm"


def _draw_arrows(axes: Any, components: Array) -> None:
    step = -(-max(components.shape[1:]) // _ARROWS_PER_SIDE)
    sparse = (slice(None), *[slice(step // 2, None, step)] * 2)
    arrows = np.nan_to_num(components[sparse], posinf=0, neginf=0)
    if longest := np.hypot(*arrows).max(initial=0):
        places = np.indices(components.shape[1:])[sparse]
        style = {"angles": "xy", "scale_units": "xy", "scale": 0.8 / step, "color": "white"}
        axes.quiver(*places, *arrows / longest, pivot="middle", width=0.006, **style)
