"""*Recipes* tell the fused kernel how to transform a field: one `RECIPE` record per symmetry."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, address_of, c_strides, integers
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.overflow import SafeRange, safe_range
from dali_cosmo._host import transform
from dali_cosmo._host.kernel import RECIPE
from dali_cosmo._host.steps import CODES, GUARD
from dali_cosmo._plan.symmetry import Symmetry
from dali_cosmo._spec.steps import Affine


class Recipes(NamedTuple):
    records: Array
    held: list[Array | None]  # keeps alive the arrays that the records point to


def to_finish(field: Field, window: Field) -> Recipes:
    """Recipes that give finished samples. `window` is what is read, and may exceed `field`."""
    table, steps = field.tabulated()
    if field.components and not (steps and isinstance(steps[0], Affine)):
        steps = [Affine(), *steps]  # for the components' signs
    symmetries, codes = field.geometry.symmetries, [CODES[type(step)] for step in steps]
    rows: list[Sequence[Any]] = [step.numbers for step in steps]
    if safe_range(field):
        most = np.finfo(field.dtype).max
        codes, rows = [*codes, GUARD], [*rows, (-most, most, most)]
    numbers = np.zeros((len(symmetries), len(rows), 3, len(field.picks)))
    for place, row in enumerate(rows):
        for which, number in enumerate(row):
            numbers[:, place, which] = number
    if field.components:  # (s x - centre) gain = (x - s centre) s gain
        numbers[:, 0, :2] *= _signs(field)[:, None]
    return _with_steps(
        _moves(field, window, symmetries), field, field.work_dtype, codes, numbers, table
    )


def to_copy(field: Field, window: Field, safe: SafeRange | None) -> Recipes:
    """Recipes that only copy the delivered channels, in the order that each symmetry gives them.

    For interleaved channels, this is three times as fast as reading a box for each channel.
    """
    symmetries, bits = field.geometry.symmetries, f"u{field.window_dtype.itemsize}"
    recipes = _moves(field, window, symmetries[:1] * len(symmetries))
    if safe is None:
        recipes.records["transform"] = transform.transform_for(
            bits, transform.AS_NUMBER, bits, bits, False
        )
        return recipes
    work, signs = np.result_type(field.window_dtype, np.float32), _signs(field)
    numbers = np.zeros((len(symmetries), 1, 3, len(field.picks)))
    for which, (own, mirrored) in enumerate([safe, safe[::-1]]):
        with np.errstate(over="ignore"):
            bound = np.where(signs > 0, own, -mirrored).astype(work)
        numbers[:, 0, which] = np.nextafter(bound, work.type(-np.inf if which else np.inf))
    numbers[:, 0, 2] = min(-numbers[:, 0, 0].max(), numbers[:, 0, 1].min())
    return _with_steps(recipes, field, work, [GUARD], numbers, None)


def _signs(field: Field) -> Array:
    return integers([field.turned_channels(each)[1] for each in field.geometry.symmetries])


def _with_steps(
    moves: Recipes,
    field: Field,
    work: np.dtype[Any],
    codes: list[int],
    numbers: Array,
    table: Array | None,
) -> Recipes:
    records, stored, steps = moves.records, field.window_dtype, integers(codes)
    taken = transform.AS_FLOAT16 if stored == np.float16 else transform.AS_NUMBER
    taken = taken if table is None else transform.BY_TABLE
    records["transform"] = transform.transform_for(
        stored.name if taken == transform.AS_NUMBER else f"u{stored.itemsize}",
        *(taken, work.name, field.dtype.name, bool(codes)),
    )
    records["num_steps"], records["codes"] = len(codes), address_of(steps)
    records["numbers"] = list(map(address_of, numbers))
    records["table"] = 0 if table is None else address_of(table)
    return Recipes(records, [*moves.held, steps, numbers, table])


def as_copied(field: Field) -> Field:
    """The same field, delivered as the window that DALI's operators take."""
    layout = field.with_channels_as_delivered().window_axes
    return dataclasses.replace(field, steps=(), layout=layout, dtype=field.window_dtype)


def _moves(field: Field, window: Field, symmetries: tuple[Symmetry, ...]) -> Recipes:
    """Recipes that say only where each value goes."""
    records, picks = np.zeros(len(symmetries), RECIPE), field.turned_picks
    places = {frame: place for place, frame in enumerate(field.frames)}
    frames = integers([places.get(frame, -1) for frame in window.frames])
    records["itemsize"], records["time_axis"] = field.window_dtype.itemsize, field.table_axis["t"]
    records["picks"], records["frames"] = list(map(address_of, picks)), address_of(frames)
    turns = integers([_turn(field, symmetry) for symmetry in symmetries]).transpose(2, 0, 1)
    for name, column in zip(("along", "lengths", "strides", "is_mirrored"), turns, strict=True):
        records[name] = column
    return Recipes(records, [picks, frames])


def _turn(field: Field, symmetry: Symmetry) -> list[tuple[int, int, int, bool]]:
    """A recipe's entries for axes c, q, p, r and outer. Missing ones use axis 0, of length 1."""
    names, layout = field.geometry.names, field.full_layout
    stored = {a: names[s] for a, s in zip(names, symmetry.sources, strict=True)}
    stored |= {"c": "c", "t": "t"}
    signs = dict(zip(names, symmetry.signs, strict=True))
    shape = field.sizes(layout, len(field.picks))
    outputs = dict(
        zip(layout, zip(shape, c_strides(shape, field.dtype.itemsize), strict=True), strict=True)
    )
    *slower, r = list(layout.replace("c", ""))
    slower.sort(key=lambda axis: stored[axis] == field.fastest_axis)
    outer, q, p = [*[""] * (3 - len(slower)), *slower]
    return [
        (field.table_axis[stored[a]], *outputs[a], signs.get(a) == -1) if a else (0, 1, 0, False)
        for a in ("c", q, p, r, outer)
    ]
