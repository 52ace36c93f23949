"""*Recipes* tell the fused kernel how to transform a field: one `RECIPE` record per symmetry."""

import dataclasses
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, address_of, c_strides, integers
from dali_cosmo._catalog.field import Field
from dali_cosmo._host import transform
from dali_cosmo._host.kernel import RECIPE
from dali_cosmo._host.steps import CODES
from dali_cosmo._plan.symmetry import Symmetry
from dali_cosmo._spec.steps import Affine


class Recipes(NamedTuple):
    records: Array
    held: list[Array]  # keeps alive the arrays that the records point to


def to_finish(field: Field, window: Field) -> Recipes:
    """Recipes that give finished samples. `window` is what is read, and may exceed `field`."""
    table, steps = field.tabulated()
    steps = [Affine(), *steps] if field.components else steps  # for the components' signs
    stored, symmetries = field.window_dtype, field.geometry.symmetries
    taken = transform.AS_FLOAT16 if stored == np.float16 else transform.AS_NUMBER
    taken = taken if table is None else transform.BY_TABLE
    numbers = np.zeros((len(symmetries), len(steps), 3, len(field.picks)))
    for place, step in enumerate(steps):
        for which, number in enumerate(step.numbers):
            numbers[:, place, which] = number
    if field.components:
        numbers[:, 0, 1] = [field.turned_channels(each)[1] for each in symmetries]
    codes = integers([CODES[type(step)] for step in steps])
    records, held = _moves(field, window, symmetries)
    records["transform"] = transform.transform_for(
        stored.name if taken == transform.AS_NUMBER else f"u{stored.itemsize}",
        *(taken, field.work_dtype.name, field.dtype.name, bool(steps)),
    )
    records["num_steps"], records["codes"] = len(steps), address_of(codes)
    records["numbers"] = list(map(address_of, numbers))
    if table is not None:
        records["table"] = address_of(table)
        held.append(table)
    return Recipes(records, [*held, codes, numbers])


def to_copy(field: Field, window: Field) -> Recipes:
    """Recipes that only copy the delivered channels, in the order that each symmetry gives them.

    For interleaved channels, this is three times as fast as reading a box for each channel.
    """
    symmetries, bits = field.geometry.symmetries, f"u{field.window_dtype.itemsize}"
    recipes = _moves(field, window, symmetries[:1] * len(symmetries))
    recipes.records["transform"] = transform.transform_for(
        bits, transform.AS_NUMBER, bits, bits, False
    )
    return recipes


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
