"""Puts evaluation's tiles back into whole boxes.

Tiles of 4 cover 10 cells by moving the last one back. Shared cells come from the earlier tile:

    cell      0 1 2 3 4 5 6 7 8 9
    tile 0    a a a a
    tile 1            b b b b
    tile 2                . . c c
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, as_numpy
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._errors import SpecError, brief, suggest
from dali_cosmo._loader.api.config import LoaderConfig
from dali_cosmo._loader.api.options import Names
from dali_cosmo._loader.api.own_bytes import assign


def stitch(config: LoaderConfig, out: Any, values: Any, batch: Any, like: str) -> None:
    catalog, axes = config.catalog, config.catalog.geometry.space
    if like not in catalog.fields:
        raise SpecError(
            f"stitch: `like` is {like!r}, which is no field. {suggest(like, catalog.fields)}"
        )
    _require_covering_tiles(config)
    named = batch if isinstance(batch, Mapping) else _by_name(config.nesting, batch)
    needed = ["index", "valid", *["origin"] * (config.plan.size > len(catalog))]
    if missing := [name for name in needed if name not in named]:
        raise SpecError(
            f"stitch: the batch has no {' or '.join(missing)}. Add them to `outputs`; a dict has "
            "them with `tiles: cover`."
        )
    field, tiles = catalog.fields[like], as_numpy(values)
    index, valid, *origin = (as_numpy(named[name]) for name in needed)
    _check_tiles(field, tiles.shape, len(index))
    is_list = isinstance(out, list | tuple)
    if is_list or any(np.ptp(span.extent) for span in config.plan.grids.spans):
        _check_list(out, len(catalog))
    else:
        whole = _whole_shape(field.of_group(catalog.group[0]), tiles.shape)
        _check_out("`out`", out, (len(catalog), *whole), tiles)
    groups = catalog.groups_of(index)
    for row in np.flatnonzero(valid):
        sample, group = int(index[row]), int(groups[row])
        if is_list:
            whole = _whole_shape(field.of_group(group), tiles.shape)
            _check_out(f"`out[{sample}]`", out[sample], whole, tiles)
        taken, place = {}, {}
        for number, (axis, own) in enumerate(zip(axes, field.geometry.space, strict=True)):
            corner = axis.of_group(group).cells.index(origin[0][row, number]) if origin else 0
            slab = config.options.slab
            held = slab.cells(axis.crop) if slab and slab.axis == axis.name else range(axis.crop)
            first, finer = min(max(held.start, -corner % axis.crop), held.stop), own.resolution
            taken[axis.name] = slice((first - held.start) * finer, None)
            place[axis.name] = slice((corner + first) * finer, (corner + held.stop) * finer)
        to, part = (tuple(s.get(a, slice(None)) for a in field.layout) for s in (place, taken))
        if tiles[row][part].size:  # a slab may lie wholly among the shared cells
            assign(*((out[sample], to) if is_list else (out, (sample, *to))), tiles[row][part])


def _require_covering_tiles(config: LoaderConfig) -> None:
    if config.options.is_training or config.plan.epoch_size:
        raise SpecError(
            "stitch: this loader draws random crops, not tiles. Build it with train=False, on a "
            "split that has no `epoch_size` of its own."
        )
    for axis, span in zip(config.catalog.geometry.space, config.plan.grids.spans, strict=True):
        for extent in np.extract(span.tiles * span.crop < span.extent, span.extent):
            raise SpecError(
                f"stitch: tiles of {span.crop} leave out {extent % span.crop} of the "
                f"{extent} cells on {axis.name}. Add `tiles: cover` to the spec."
            )


def _by_name(names: Names, batch: Any) -> dict[str, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != len(names):
        raise SpecError(f"stitch: {brief(batch)} is not a batch of {names}. Pass it as it came.")
    named: dict[str, Any] = {}
    for name, item in zip(names, batch, strict=True):
        named |= {name: item} if isinstance(name, str) else _by_name(name, item)
    return named


def _check_tiles(field: Field, given: tuple[int, ...], rows: int) -> None:
    """They may have any channels and frames."""
    pads = {axis.name: axis.pad for axis in field.geometry.space}
    is_same_rank = len(given) == 1 + len(field.layout)
    sizes = zip(field.layout, given[1:] if is_same_rank else field.shape, strict=True)
    tile = rows, *(field.sizes(a)[0] - 2 * pads[a] if a in pads else size for a, size in sizes)
    if given != tile:
        raise SpecError(
            f"stitch: `values` has shape {given}, but tiles like {field.name!r}, without its pad, "
            f"have {tile}: the batch, then {field.layout}."
        )


def _whole_shape(field: Field, tiles: tuple[int, ...]) -> tuple[int, ...]:
    extents = {axis.name: len(axis.cells) for axis in field.geometry.space}
    return tuple(extents.get(a, size) for a, size in zip(field.layout, tiles[1:], strict=True))


def _check_list(out: Any, samples: int) -> None:
    if not isinstance(out, list | tuple):
        raise SpecError(
            "stitch: the samples differ in size, so `out` must be a list, with an array for each."
        )
    if len(out) != samples:
        raise SpecError(
            f"stitch: `out` has {len(out):,} arrays, but needs {samples:,}: one for each sample."
        )


def _check_out(name: str, out: Any, whole: tuple[int, ...], tiles: Array) -> None:
    if (shape := getattr(out, "shape", None)) is None or tuple(shape) != whole:
        raise SpecError(
            f"stitch: {name} has shape {shape}, but needs {whole}: "
            f"{'the samples of the split, then ' * (len(whole) == tiles.ndim)}the axes of a tile, "
            "over the whole region."
        )
    if not isinstance(dtype := getattr(out, "dtype", tiles.dtype), np.dtype):
        raise SpecError(f"stitch: {name} is a {type(out).__name__}. Pass a NumPy array instead.")
    if tiles.dtype.kind == "f" and dtype.kind != "f":
        raise SpecError(
            f"stitch: {name} holds {dtype}, which would cut off the fractions of `values`. Make "
            "it a float array, or round and convert the values first."
        )
