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

from dali_cosmo._arrays import as_numpy
from dali_cosmo._catalog.field import Field
from dali_cosmo._errors import SpecError, brief, suggest
from dali_cosmo._loader.blueprint import Blueprint
from dali_cosmo._loader.options import Names
from dali_cosmo._loader.own_bytes import assign


def stitch(blueprint: Blueprint, out: Any, values: Any, batch: Any, like: str) -> None:
    catalog, axes = blueprint.catalog, blueprint.catalog.geometry.space
    if like not in catalog.fields:
        raise SpecError(
            f"stitch: `like` is {like!r}, which is no field. {suggest(like, catalog.fields)}"
        )
    _require_covering_tiles(blueprint)
    named = batch if isinstance(batch, Mapping) else _by_name(blueprint.nesting, batch)
    needed = ["index", "valid", *["origin"] * (blueprint.plan.tiles > 1)]
    if missing := [name for name in needed if name not in named]:
        raise SpecError(
            f"stitch: the batch has no {' or '.join(missing)}. Add them to `outputs`; a dict has "
            "them with `tiles: cover`."
        )
    field, tiles = catalog.fields[like], as_numpy(values)
    index, valid, *origin = (as_numpy(named[name]) for name in needed)
    _check_shapes(field, tiles.shape, getattr(out, "shape", None), len(index), len(catalog))
    if not isinstance(dtype := getattr(out, "dtype", tiles.dtype), np.dtype):
        raise SpecError(f"stitch: `out` is a {type(out).__name__}. Pass a NumPy array instead.")
    if tiles.dtype.kind == "f" and dtype.kind != "f":
        raise SpecError(
            f"stitch: `out` holds {dtype}, which would cut off the fractions of `values`. Make "
            "it a float array, or round and convert the values first."
        )
    for row in np.flatnonzero(valid):
        taken, place = {}, {}
        for number, (axis, own) in enumerate(zip(axes, field.geometry.space, strict=True)):
            corner = axis.cells.index(origin[0][row, number]) if origin else 0
            slab = blueprint.options.slab
            held = slab.cells(axis.crop) if slab and slab.axis == axis.name else range(axis.crop)
            first, finer = min(max(held.start, -corner % axis.crop), held.stop), own.resolution
            taken[axis.name] = slice((first - held.start) * finer, None)
            place[axis.name] = slice((corner + first) * finer, (corner + held.stop) * finer)
        to, part = (tuple(s.get(a, slice(None)) for a in field.layout) for s in (place, taken))
        if tiles[row][part].size:  # a slab may lie wholly among the shared cells
            assign(out, (int(index[row]), *to), tiles[row][part])


def _require_covering_tiles(blueprint: Blueprint) -> None:
    if blueprint.options.is_training or blueprint.plan.epoch_size:
        raise SpecError(
            "stitch: this loader draws random crops, not tiles. Build it with train=False, on a "
            "split that has no `epoch_size` of its own."
        )
    for axis, span in zip(blueprint.catalog.geometry.space, blueprint.plan.spans, strict=True):
        if span.tiles * span.crop < span.extent:
            raise SpecError(
                f"stitch: tiles of {span.crop} leave out {span.extent % span.crop} of the "
                f"{span.extent} cells on {axis.name}. Add `tiles: cover` to the spec."
            )


def _by_name(names: Names, batch: Any) -> dict[str, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != len(names):
        raise SpecError(f"stitch: {brief(batch)} is not a batch of {names}. Pass it as it came.")
    named: dict[str, Any] = {}
    for name, item in zip(names, batch, strict=True):
        named |= {name: item} if isinstance(name, str) else _by_name(name, item)
    return named


def _check_shapes(field: Field, given: tuple[int, ...], out: Any, rows: int, samples: int) -> None:
    """Check the shapes of `values` and `out`. They may have any channels and frames, if equal."""
    axes = {axis.name: axis for axis in field.geometry.space}
    is_same_rank = len(given) == 1 + len(field.layout)
    sizes = list(zip(field.layout, given[1:] if is_same_rank else field.shape, strict=True))
    tile = (
        rows,
        *(field.sizes(a)[0] - 2 * axes[a].pad if a in axes else size for a, size in sizes),
    )
    whole = (samples, *(len(axes[a].cells) if a in axes else size for a, size in sizes))
    if given != tile:
        raise SpecError(
            f"stitch: `values` has shape {given}, but tiles like {field.name!r}, without its pad, "
            f"have {tile}: the batch, then {field.layout}."
        )
    if out is None or tuple(out) != whole:
        raise SpecError(
            f"stitch: `out` has shape {out}, but needs {whole}: the split's samples, then "
            f"{field.layout} over the whole region."
        )
