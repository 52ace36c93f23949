"""`loader.stitch`: puts evaluation's tiles, or a model's results for them, back into whole samples.

Tiles of 4 cover 10 cells by moving the last one back. Shared cells come from the earlier tile:

    cell      0 1 2 3 4 5 6 7 8 9
    tile 0    a a a a
    tile 1            b b b b
    tile 2                . . c c
"""

from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, as_numpy
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._errors import SpecError
from dali_cosmo._loader.api.arguments import batch_as_dict, find_field
from dali_cosmo._loader.api.config import LoaderConfig
from dali_cosmo._loader.api.memmap_writes import assign


class _TileSelections(NamedTuple):
    """The cells that one tile contributes, each as a slice for every axis of the field's layout."""

    in_tile: tuple[slice, ...]
    in_sample: tuple[slice, ...]


def stitch(config: LoaderConfig, out: Any, values: Any, batch: Any, like: str) -> None:
    """Write each valid row of `values` to its place in `out`. See `BaseLoader.stitch`."""
    catalog = config.catalog
    field = find_field("stitch", catalog, like)
    _require_covering_tiles(config)
    draws = _get_draws(config, batch)
    tiles = as_numpy(values)
    if config.options.views == "all":
        draws = _take_first_views(config, draws, len(tiles))
    _require_tile_shape(field, tiles.shape, batch_size=len(draws["index"]))

    out_is_list = isinstance(out, list | tuple)
    samples_differ_in_size = any(np.ptp(span.extent) for span in config.plan.grids.spans)
    if out_is_list or samples_differ_in_size:
        _require_array_for_each_sample(out, len(catalog))
    else:
        # The first sample's group stands for all, since they have one size.
        sample_shape = _whole_sample_shape(field, catalog.trajectory_group[0], tiles)
        _require_suitable_array("`out`", out, (len(catalog), *sample_shape), tiles)

    groups = catalog.groups_of(draws["index"])
    for row in np.flatnonzero(draws["valid"]):  # the others are padding, or stand in for a bad read
        sample = int(draws["index"][row])
        group = int(groups[row])
        if out_is_list:
            sample_shape = _whole_sample_shape(field, group, tiles)
            _require_suitable_array(f"`out[{sample}]`", out[sample], sample_shape, tiles)
        origin = draws["origin"][row] if "origin" in draws else None
        selections = _locate_tile(config, field, group, origin)
        cells = tiles[row][selections.in_tile]
        if cells.size == 0:  # a slab may lie wholly among the shared cells
            continue
        if out_is_list:
            assign(out[sample], selections.in_sample, cells)
        else:
            assign(out, (sample, *selections.in_sample), cells)


def _locate_tile(
    config: LoaderConfig, field: Field, group: int, origin: Array | None
) -> _TileSelections:
    """Find which cells of a tile are to be written, and where in their sample.

    `origin` is the tile's first cell as the file counts them, or None if each sample is one tile.
    With a `slab`, this rank has only its part of the tile along one axis. An axis's `region` is
    the range of stored cells that the spec keeps, and its `sample_length` is that of one *tile*.
    """
    slab = config.options.slab
    in_tile = dict.fromkeys(field.layout, slice(None))
    in_sample = dict.fromkeys(field.layout, slice(None))
    for number, axis in enumerate(config.catalog.geometry.space):
        tile_start = 0  # counted in the sample's region
        if origin is not None:
            tile_start = axis.of_group(group).region.index(int(origin[number]))

        # These are counted from the tile's start.
        delivered = range(axis.sample_length)
        if slab and slab.axis == axis.name:
            delivered = slab.cells(axis.sample_length)
        num_shared = -tile_start % axis.sample_length  # 0, unless the tile was moved back
        start = min(max(delivered.start, num_shared), delivered.stop)
        stop = delivered.stop

        # A field on a finer grid has several cells for each of the above.
        resolution = field.geometry.space[number].resolution
        in_tile[axis.name] = slice((start - delivered.start) * resolution, None)
        start_in_sample = tile_start + start
        stop_in_sample = tile_start + stop
        in_sample[axis.name] = slice(start_in_sample * resolution, stop_in_sample * resolution)
    return _TileSelections(
        in_tile=tuple(in_tile[name] for name in field.layout),
        in_sample=tuple(in_sample[name] for name in field.layout),
    )


def _get_draws(config: LoaderConfig, batch: Any) -> dict[str, Array]:
    """Take `index` and `valid` from a batch; and `origin`, if samples have several tiles."""
    batch = batch_as_dict("stitch", config.nested_output_names, batch)
    names = ["index", "valid"]
    num_tiles = config.plan.grids.num_tiles
    if num_tiles > len(config.catalog):
        names.append("origin")
    missing_names = [name for name in names if name not in batch]
    if missing_names:
        raise SpecError(
            f"stitch: the batch has no {' or '.join(missing_names)}. Add them to `outputs`; a dict "
            "has them with `tiles: cover`."
        )
    return {name: as_numpy(batch[name]) for name in names}


def _take_first_views(
    config: LoaderConfig, draws: dict[str, Array], num_rows: int
) -> dict[str, Array]:
    """Give the draws of each tile once, for values that are merged over its symmetries."""
    num_symmetries = len(config.catalog.geometry.symmetries)
    if config.plan.views != num_symmetries or num_rows * num_symmetries != len(draws["index"]):
        raise SpecError(
            f"stitch: with views='all', each tile has {num_symmetries} rows. Make `batch_size` a "
            "multiple of that. Pass `batch` whole, and values with one row for each tile: the mean "
            "after `undo_symmetry`."
        )
    return {name: values[::num_symmetries] for name, values in draws.items()}


def _whole_sample_shape(field: Field, group: int, tiles: Array) -> tuple[int, ...]:
    """The shape of a stitched sample: the group's region, with the tiles' channels and frames."""
    extents = {axis.name: len(axis.region) for axis in field.of_group(group).geometry.space}
    tile_sizes = zip(field.layout, tiles.shape[1:], strict=True)
    return tuple(extents.get(name, size) for name, size in tile_sizes)


def _require_covering_tiles(config: LoaderConfig) -> None:
    """Refuse a loader whose batches do not hold every cell of every sample."""
    if config.options.is_training or config.plan.epoch_size:
        raise SpecError(
            "stitch: this loader draws random crops, not tiles. Build it with train=False, on a "
            "split that has no `epoch_size` of its own."
        )
    for axis, span in zip(config.catalog.geometry.space, config.plan.grids.spans, strict=True):
        # A span has one extent, or an array of them if samples differ in size.
        uncovered_extents = np.extract(span.num_tiles * span.crop < span.extent, span.extent)
        if uncovered_extents.size:
            extent = uncovered_extents[0]
            raise SpecError(
                f"stitch: tiles of {span.crop} leave out {extent % span.crop} of the "
                f"{extent} cells on {axis.name}. Add `tiles: cover` to the spec."
            )


def _require_tile_shape(field: Field, values_shape: tuple[int, ...], batch_size: int) -> None:
    """Refuse `values` unlike a batch of the field without its pad. Channels and frames are free."""
    pads = {axis.name: axis.pad for axis in field.geometry.space}
    sizes = values_shape[1:]
    if len(sizes) != len(field.layout):
        sizes = field.shape  # only for the message
    expected_sizes = []
    for name, size in zip(field.layout, sizes, strict=True):
        if name in pads:
            # `sizes` takes a string of axes, and gives a size for each. The pad lies at both ends.
            expected_sizes.append(field.sizes(name)[0] - 2 * pads[name])
        else:
            expected_sizes.append(size)
    expected_shape = (batch_size, *expected_sizes)
    if values_shape != expected_shape:
        raise SpecError(
            f"stitch: `values` has shape {values_shape}, but tiles like {field.name!r}, without "
            f"its pad, have {expected_shape}: the batch, then {field.layout}."
        )


def _require_array_for_each_sample(out: Any, num_samples: int) -> None:
    if not isinstance(out, list | tuple):
        raise SpecError(
            "stitch: the samples differ in size, so `out` must be a list, with an array for each."
        )
    if len(out) != num_samples:
        raise SpecError(
            f"stitch: `out` has {len(out):,} arrays, but needs {num_samples:,}: one for each "
            "sample."
        )


def _require_suitable_array(
    name: str, array: Any, expected_shape: tuple[int, ...], tiles: Array
) -> None:
    """Refuse an array to write to, if its shape is wrong or its type cannot hold the tiles."""
    shape = getattr(array, "shape", None)
    if shape is None or tuple(shape) != expected_shape:
        meaning = "the axes of a tile, over the whole region"
        if len(expected_shape) == tiles.ndim:
            meaning = f"the samples of the split, then {meaning}"
        raise SpecError(f"stitch: {name} has shape {shape}, but needs {expected_shape}: {meaning}.")
    dtype = getattr(array, "dtype", tiles.dtype)
    if not isinstance(dtype, np.dtype):  # a framework's tensor
        raise SpecError(f"stitch: {name} is a {type(array).__name__}. Pass a NumPy array instead.")
    if tiles.dtype.kind == "f" and dtype.kind != "f":
        raise SpecError(
            f"stitch: {name} holds {dtype}, which would cut off the fractions of `values`. Make "
            "it a float array, or round and convert the values first."
        )
