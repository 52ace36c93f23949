"""Reads the samples that `preview` shows, and makes two panels of each of their fields.

One panel has the field as stored, and the other as a training loop gets it. Both show the same
cells, so the only differences between them are the symmetry and the normalisation.
"""

import contextlib
import itertools
from pathlib import Path

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog, choose_main_dataset
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._cli.field_reader import read_stored, to_ctxyz
from dali_cosmo._cli.preview.drawing import Panel, save_figure, values_to_plot
from dali_cosmo._cli.preview.planes import Plane, PlaneRequest, choose_plane, parse_plane
from dali_cosmo._cli.terminal import printable, say
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._loader.prefetch.batch import Batch
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Draws

_MAX_FILE_NAME_LENGTH = 36  # in a panel's title


def run(spec_path: Path, output: Path, sample_count: int, split: str, plane: str | None) -> None:
    """Save a picture with a column for each of the first samples that training would get."""
    if not output.suffix:
        output = output.with_suffix(".png")
    options = {"split": split, "train": True, "num_shards": 1, "device": "cpu"}
    config = make_config(spec_path, 1, options)
    catalog = config.catalog
    with contextlib.closing(Runner(config)) as runner:
        request = parse_plane(plane, catalog.geometry)
        reader = runner.reader
        batches = itertools.islice(runner.batches(), sample_count)
        columns = [_make_column(catalog, reader, batch, request) for batch in batches]
    save_figure(columns, catalog.geometry, output)
    say(f"Wrote {output}")


def _make_column(
    catalog: Catalog, reader: Reader, batch: Batch, request: PlaneRequest
) -> list[Panel]:
    """The panels for a batch of one sample.

    All fields show the same plane, and those in time show their first frame.
    """
    stored_volumes: dict[Field, Array] = {}
    plotted_values: dict[Field, Array] = {}
    for field in catalog.fields.values():
        cutout_reader = CutoutReader(field.cutout, catalog, reader)
        volume = read_stored(field, cutout_reader, batch.draws)[:, 0]
        stored_volumes[field] = volume
        plotted_values[field] = values_to_plot(field, volume).values
    plane = choose_plane(request, catalog.geometry, plotted_values)

    panels = []
    for field, volume in stored_volumes.items():
        stored_plane = plane.in_cells_of(field) if plane else None
        title = _describe_source(catalog, field, batch.draws)
        panels.append(Panel(field, title, volume, stored_plane))
        panels.append(_make_augmented_panel(catalog, field, batch, stored_plane))
    return panels


def _describe_source(catalog: Catalog, field: Field, draws: Draws) -> str:
    """Say which sample was drawn, where its crop begins, and where its first frame is stored."""
    index = int(draws.index[0])
    corners = catalog.stored_corners_of(draws.index, draws.corner)
    origin = tuple(int(corners.cells[axis][0]) for axis in catalog.geometry.space_names)
    time_axis = field.geometry.time
    first_frame = time_axis.offsets[0] if time_axis else 0
    location = catalog.locate(index, choose_main_dataset([field]), first_frame)
    file_name = _short_name(location.file)
    title = f"sample {index} as stored, from {origin}\n{file_name}{location.within}"
    if catalog.schema.frame_steps:
        title += f", frame step {corners.frame_step[0]}"
    return title


def _short_name(path: str) -> str:
    """The file's name, or only its end if it is long."""
    name = printable(Path(path).name)
    if len(name) <= _MAX_FILE_NAME_LENGTH:
        return name
    return "\N{HORIZONTAL ELLIPSIS}" + name[1 - _MAX_FILE_NAME_LENGTH :]


def _make_augmented_panel(
    catalog: Catalog, field: Field, batch: Batch, stored_plane: Plane | None
) -> Panel:
    """The field as delivered, cut where the symmetry has moved the stored plane."""
    names = catalog.geometry.space_names
    symmetry = catalog.geometry.symmetries[batch.draws.symmetry[0]]
    volume = to_ctxyz(batch.arrays[field.name][0], field.layout, field)[:, 0]

    plane = None
    if stored_plane:
        axis = symmetry.order.index(stored_plane.axis)
        cell = stored_plane.cell
        if symmetry.signs[axis] < 0:
            cell = volume.shape[1 + axis] - 1 - cell
        plane = Plane(axis, cell)

    source_axes = [
        f"-{names[stored_axis]}" if sign < 0 else names[stored_axis]
        for stored_axis, sign in zip(symmetry.order, symmetry.signs, strict=True)
    ]
    title = f"as augmented\n({', '.join(names)}) \N{LEFTWARDS ARROW} ({', '.join(source_axes)})"
    return Panel(field, title, volume, plane)
