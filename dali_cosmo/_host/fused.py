"""One field under the "fused" engine: its recipe for each symmetry, and the call for a slice."""

import collections
import contextlib
import dataclasses

import numpy as np

from dali_cosmo._arrays import Array, address_of, aligned_bytes, c_strides, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._host import transform
from dali_cosmo._host.kernel import Recipe, read_and_transform
from dali_cosmo._host.steps import CODES
from dali_cosmo._plan.plan import Draws
from dali_cosmo._plan.symmetry import Symmetry
from dali_cosmo._read.kernel import Work
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.slices import Slice
from dali_cosmo._read.windows import Windows
from dali_cosmo._spec.steps import Affine


class FusedField(Windows):
    """Writes finished samples where `Windows` would write stored ones."""

    is_turned = True

    def __init__(self, field: Field, catalog: Catalog, reader: Reader, batch_size: int) -> None:
        super().__init__(field, catalog, reader, batch_size)
        self._buffers: collections.deque[Array] = collections.deque()
        self._recipe = self._recipe_for(field)

    def _recipe_for(self, field: Field) -> Recipe:
        self._table, steps = field.tabulated()
        steps = [Affine(), *steps] if field.vectors else steps  # the first takes the signs
        stored, symmetries = field.window_dtype, field.geometry.symmetries
        taken = transform.AS_FLOAT16 if stored == np.float16 else transform.AS_NUMBER
        taken = taken if self._table is None else transform.BY_TABLE
        picks, signs = np.swapaxes([field.turned_channels(each) for each in symmetries], 0, 1)
        numbers = np.zeros((len(symmetries), len(steps), 3, len(field.picks)))
        for place, step in enumerate(steps):
            for which, number in enumerate(step.numbers):
                numbers[:, place, which] = number
        if field.vectors:
            numbers[:, 0, 1] = signs
        return Recipe(
            transform=transform.transform_for(
                stored.name if taken == transform.AS_NUMBER else f"u{stored.itemsize}",
                *(taken, field.work_dtype.name, field.dtype.name, bool(steps)),
            ),
            itemsize=stored.itemsize,
            table=0 if self._table is None else address_of(self._table),
            codes=integers([CODES[type(step)] for step in steps]),
            turns=integers([_turn(field, symmetry) for symmetry in symmetries]),
            picks=np.ascontiguousarray(picks),
            numbers=numbers,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.field.shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.field.dtype

    def _run_kernel(self, work: Work, part: Slice, draws: Draws, out: Array) -> None:
        buffer = np.empty(0, np.uint8)
        with contextlib.suppress(IndexError):
            buffer = self._buffers.pop()
        if len(buffer) < part.largest_bundle:
            buffer = aligned_bytes(part.largest_bundle)
        places = address_of(out), out.strides[0], address_of(buffer)
        read_and_transform(work, self._recipe, draws.symmetry, *places)
        self._buffers.append(buffer)


class SortedWindows(FusedField):
    """Stored windows of interleaved channels, with just the delivered ones, in turned order.

    A box for each channel would do the same, at a third of the speed.
    """

    def __init__(self, field: Field, catalog: Catalog, reader: Reader, batch_size: int) -> None:
        copy = dataclasses.replace(
            field, steps=(), layout=field.window_axes, dtype=field.window_dtype
        )
        super().__init__(copy, catalog, reader, batch_size)

    def _recipe_for(self, field: Field) -> Recipe:
        symmetries, itemsize = field.geometry.symmetries, field.dtype.itemsize
        bits = f"u{itemsize}"
        return Recipe(
            transform=transform.transform_for(bits, transform.AS_NUMBER, bits, bits, False),
            itemsize=itemsize,
            table=0,
            codes=integers([]),
            turns=integers([_turn(field, symmetries[0])] * len(symmetries)),
            picks=field.turned_picks,
            numbers=np.zeros((len(symmetries), 0, 3, len(field.picks))),
        )


def _turn(field: Field, symmetry: Symmetry) -> list[tuple[int, int, int, bool]]:
    """A row of `Recipe.turns`. Axes that the field lacks run along the table's spare one."""
    names, layout = field.geometry.names, field.full_layout
    stored = {"c": "c", **{a: names[s] for a, s in zip(names, symmetry.sources, strict=True)}}
    signs = dict(zip(names, symmetry.signs, strict=True))
    shape = field.sizes(layout, len(field.picks))
    outputs = dict(
        zip(layout, zip(shape, c_strides(shape, field.dtype.itemsize), strict=True), strict=True)
    )
    *slower, fastest = list(layout.replace("c", ""))
    slower.sort(key=lambda axis: stored[axis] == field.window_space[-1])
    return [
        (field.table_axis[stored[a]], *outputs[a], signs.get(a) == -1) if a else (0, 1, 0, False)
        for a in ["c", *[""] * (2 - len(slower)), *slower, fastest]
    ]
