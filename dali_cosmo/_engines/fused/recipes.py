"""*Recipes* tell the fused engine's kernels how to finish a field: one record for each symmetry."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, address_of, c_strides, integers
from dali_cosmo._catalog.checks.overflow import Limits, safe_range
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.fused.arrange import move_cells, transpose
from dali_cosmo._engines.fused.lines import Variant, transform_lines
from dali_cosmo._engines.fused.records import LANES, MOST_AT_ONCE, Recipe
from dali_cosmo._engines.packed import Packed
from dali_cosmo._sampling.symmetry import Symmetry
from dali_cosmo._spec.steps import Affine, DivideByMean


class Recipes(NamedTuple):
    field: Field  # as it is written
    watched: Sequence[Field]  # those to look at exactly if it meets a value outside its safe range
    address: int
    channel_of_lane: Array  # for each entry in a row of parameters
    kept: list[Any]  # keeps alive the records, and the arrays that they point to
    packed: Packed | None = None


class _Move(NamedTuple):
    symmetry: Symmetry
    shape: tuple[int, ...]  # of what it writes


def to_finish(field: Field, packed: Packed | None = None) -> Recipes:
    """Recipes that give finished samples."""
    table, steps = field.tabulated()
    if field.components and not (steps and isinstance(steps[0], Affine)):
        steps = [Affine(), *steps]  # for the components' signs
    rows: list[Sequence[Any]] = [step.numbers for step in steps]
    if is_guarded := bool(safe_range(field)):
        rows.append((-(most := np.finfo(field.dtype).max), most))
    signs = field.channels_by_symmetry[1]
    numbers = np.zeros((len(signs) if field.components else 1, len(rows), 3, len(field.picks)))
    for place, row in enumerate(rows):
        for which, number in enumerate(row):
            numbers[:, place, which] = number
    if field.components:  # (s x - centre) gain = (x - s centre) s gain
        numbers[:, 0, :2] *= signs[:, None]
    types = field.cutout.dtype, field.work_dtype, field.dtype
    how = Variant(*types, table is not None, tuple(map(type, steps)), is_guarded)
    if packed:
        how = how._replace(unpacking=packed.kinds, unpacked=field.cutout.value_dtype)
    moves = [_Move(symmetry, field.shape) for symmetry in field.geometry.symmetries]
    return Recipes(field, [field], *_recipes(field, moves, how, numbers, table), packed)


def to_copy(field: Field, layout: str, limits: Limits | None, watched: Sequence[Field]) -> Recipes:
    """Recipes that only copy the delivered channels, in the order that each symmetry gives them.

    For interleaved channels, this is three times as fast as reading a box for each channel.
    """
    stored, symmetries = field.cutout.dtype, field.geometry.symmetries
    bits, work = np.dtype(f"u{stored.itemsize}"), np.result_type(stored, np.float32)
    how, numbers = Variant(bits, bits, None), np.zeros((len(symmetries), 1, 3, len(field.picks)))
    if limits:
        how = Variant(stored, work, None, is_guarded=True)
        for which, (limit, inwards) in enumerate(zip(limits, (np.inf, -np.inf), strict=True)):
            with np.errstate(over="ignore"):
                numbers[:, 0, which] = np.nextafter(limit.astype(work), work.type(inwards))
    copied = dataclasses.replace(field, steps=(), layout=layout, dtype=stored)
    bands = field.cutout.bands or [None] * len(symmetries)
    moves = [_Move(symmetries[0], dataclasses.replace(copied, band=band).shape) for band in bands]
    return Recipes(copied, watched, *_recipes(copied, moves, how, numbers, None))


def _recipes(
    field: Field, moves: Sequence[_Move], how: Variant, numbers: Array, table: Array | None
) -> tuple[int, Array, list[Any]]:
    """`numbers[symmetry, step, :, channel]` may have one symmetry for all."""
    picks, size, channels = field.channels_by_symmetry[0], how.stored.itemsize, len(field.picks)
    # r is the last axis with several cells. Any channels that come after it are interleaved.
    sizes = dict(zip(field.layout, np.max([move.shape for move in moves], 0), strict=True))
    r = max(reversed(field.layout.replace("c", "")), key=lambda axis: sizes[axis] > 1)
    width = channels if "c" in field.layout.partition(r)[2] else 1
    cells = np.arange(width + LANES) % width if width > 1 else np.arange(channels).repeat(LANES)
    with np.errstate(over="ignore"):
        rows = np.ascontiguousarray(numbers[..., cells], how.work)
    how = how._replace(is_planar=width == 1)
    means = [place for place, step in enumerate(how.steps) if step is DivideByMean]
    sums = [how._replace(steps=how.steps[:at], is_guarded=False, only_sums=True) for at in means]
    passes = integers([transform_lines.address(how=each) for each in (*sums, how)])
    groups, places, counts = _groups(field), _places(field), range(MOST_AT_ONCE + 1)
    movers = {n: move_cells.address(size=size, channels=n, is_packed=width > 1) for n in groups}
    records = Recipe.holding(
        passes=address_of(passes),
        num_passes=len(passes),
        table=0 if table is None else address_of(table),
        number_size=rows.itemsize,
        numbers_per_channel=LANES * (width == 1),
        numbers_per_row=len(cells),
        width=width,
        groups=[max(n for n in groups if n <= max(1, count)) for count in counts],
        move_channels=[movers.get(count, 0) for count in counts],
        move_cells=move_cells.address(size=size * width, channels=1, is_packed=width > 1),
        transpose=transpose.address(size=size) if width == 1 else 0,
    ).repeat(len(moves))
    records["numbers"], records["picks"] = list(map(address_of, rows)), list(map(address_of, picks))
    records["are_picks_in_order"] = (np.diff(picks) == 1).all(1)
    by_move = {move: _roles(field, move, r, places) for move in set(moves)}
    columns = integers([by_move[move] for move in moves]).transpose(2, 0, 1)
    names = "along", "lengths", "strides", "is_mirrored", "places"
    for name, column in zip(names, columns, strict=True):
        records[name] = column
    return address_of(records), cells, [records, passes, rows, picks, table, places]


def _groups(field: Field) -> set[int]:
    """How many channels are likely to be moved at once: all, or those of one run."""
    counts = (len(field.picks), *(len(run.channels) for run in field.cutout.runs))
    return {1, *(min(count, len(field.picks), MOST_AT_ONCE) for count in counts)}


def _places(field: Field) -> dict[str, Array]:
    """Where the cutout holds more of an axis than the field: each cell's place in the field."""
    found = {}
    for axis in field.geometry.axes:
        if (read := field.cutout.axes[axis.name]) != axis:
            own = {cell: place for place, cell in enumerate(axis.taken)}
            found[axis.name] = integers([own.get(cell, -1) for cell in read.taken])
    return found


def _roles(field: Field, move: _Move, r: str, places: dict[str, Array]) -> list[list[int]]:
    """A recipe's entries for c, outer, q, p and r. Missing ones use axis 0, of length 1."""
    cutout, names = field.cutout, field.geometry.names
    layout = "".join(axis for axis in cutout.order if axis not in field.layout) + field.layout
    shape, symmetry = (1,) * (len(layout) - len(field.layout)) + move.shape, move.symmetry
    strides, signs = (
        c_strides(shape, field.dtype.itemsize),
        dict(zip(names, symmetry.signs, strict=True)),
    )
    stored = {axis: axis for axis in layout} | {
        names[a]: names[s] for a, s in enumerate(symmetry.order)
    }
    slower = [axis for axis in layout if axis not in ("c", r)]
    slower.sort(key=lambda axis: stored[axis] == cutout.fastest_axis)

    def entries(axis: str) -> list[int]:
        at, place = layout.index(axis), address_of(places[axis]) if axis in places else 0
        along = cutout.stored.table_axis[stored[axis]]
        return [along, shape[at], strides[at], signs.get(axis) == -1, place]

    missing = [[0, 1, 0, False, 0]] * (3 - len(slower))
    return [entries("c"), *missing, *map(entries, slower), entries(r)]
