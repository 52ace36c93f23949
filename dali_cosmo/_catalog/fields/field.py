"""What is delivered: a field, which an engine makes of a cutout by turning and normalising it."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, ArraySpec, integers
from dali_cosmo._catalog.fields.components import Components
from dali_cosmo._catalog.fields.cutout import Cutout, sizes_of
from dali_cosmo._catalog.fields.geometry import Axis, Geometry
from dali_cosmo._catalog.fields.slab import Band, Slab
from dali_cosmo._sampling.symmetry import Symmetry
from dali_cosmo._spec.steps import Affine, DivideByMean, Step, apply_all


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    name: str
    cutout: Cutout  # where fields are read together, it holds more than this one needs
    geometry: Geometry
    picks: tuple[int, ...]  # the cutout's channel for each delivered one
    components: tuple[Components, ...]
    steps: tuple[Step, ...]
    layout: str
    dtype: np.dtype[Any]
    band: Band | None = None  # of a slab: the only cells that are delivered

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one sample."""
        return self.sizes(self.layout)

    @property
    def array_spec(self) -> ArraySpec:
        return ArraySpec(self.name, self.shape, self.dtype)

    @property
    def work_dtype(self) -> np.dtype[Any]:
        """The type in which to normalise: one that holds the stored values exactly."""
        if self.dtype.kind != "f" or self.dtype == np.float64:
            return self.dtype
        return np.result_type(self.cutout.value_dtype, np.float32) if self.steps else np.dtype("f4")

    @property
    def divides_by_mean(self) -> bool:
        return any(isinstance(step, DivideByMean) for step in self.steps)

    @functools.cached_property
    def channels_by_symmetry(self) -> tuple[Array, Array]:
        """`channels_under` each symmetry, as two tables."""
        turned = integers(list(map(self.channels_under, self.geometry.symmetries)))
        return turned[:, 0].copy(), turned[:, 1]

    def channels_under(self, symmetry: Symmetry) -> tuple[list[int], list[int]]:
        """For each delivered channel: the cutout's channel that it takes, and its sign."""
        picks, signs = list(self.picks), [1] * len(self.picks)
        names, senses = self.geometry.names, self.geometry.senses
        for components in self.components:
            for channel, taken, sign in components.turned(symmetry, names, senses):
                picks[channel], signs[channel] = self.picks[taken], sign
        return picks, signs

    def sizes(self, axes: str) -> tuple[int, ...]:
        return sizes_of(axes, self.geometry.axes, len(self.picks), self.band)

    def tabulated(self) -> tuple[Array | None, Sequence[Step]]:
        """A lookup table for the first steps (8- and 16-bit values only), and the other steps."""

        def is_same_everywhere(step: Step) -> bool:
            return step.channels == 1 and not isinstance(step, DivideByMean) and not self.components

        size = self.cutout.value_dtype.itemsize
        first = list(itertools.takewhile(is_same_everywhere, self.steps))
        # Arithmetic is faster than looking up.
        if size > 2 or self.dtype == np.float64 or all(isinstance(step, Affine) for step in first):
            return None, self.steps
        every_value = np.arange(256**size, dtype=f"u{size}").view(self.cutout.dtype)
        with np.errstate(all="ignore"):
            return apply_all(first, every_value).astype(np.float32), self.steps[len(first) :]

    def with_axes(self, axes: Iterable[Axis]) -> "Field":
        """The same field, read and delivered with these in place of its axes of their names."""
        named = {axis.name: axis for axis in axes}
        own = {axis.name: named.get(axis.name, axis) for axis in self.geometry.axes}
        geometry = dataclasses.replace(self.geometry, axes=tuple(own.values()))
        cutout = dataclasses.replace(self.cutout, axes=own)
        return dataclasses.replace(self, geometry=geometry, cutout=cutout)

    def in_slab(self, slab: Slab) -> "Field":
        """The field's part of a slab, with its pad as a halo. A mean still needs all cells read."""
        axis, geometry = self.cutout.axes[slab.axis], self.geometry
        base = slab.cells((axis.crop - 2 * axis.pad) // axis.resolution)
        cells = range(base.start * axis.resolution, base.stop * axis.resolution + 2 * axis.pad)
        band = Band(slab.axis, cells)
        bands = tuple(band.before(each, geometry.names, axis.crop) for each in geometry.symmetries)
        cutout = dataclasses.replace(self.cutout, bands=() if self.divides_by_mean else bands)
        return dataclasses.replace(self, cutout=cutout, band=band)

    def before_cut(self) -> "Field":
        """What an engine finishes. If all of a slab's crop is read, it is cut afterwards."""
        is_cut_last = self.band and not self.cutout.bands
        return dataclasses.replace(self, band=None) if is_cut_last else self

    def of_group(self, group: int) -> "Field":
        """For the samples that have this group's grid."""
        return self.with_axes(axis.of_group(group) for axis in self.geometry.space if axis.unequal)

    def uncropped(self, names: str) -> "Field":
        return self.with_axes(a.uncropped() for a in self.geometry.axes if a.name in names)

    def unturned(self) -> "Field":
        """The same field, with no symmetry but the identity."""
        geometry = dataclasses.replace(self.geometry, symmetries=self.geometry.symmetries[:1])
        cutout = dataclasses.replace(self.cutout, bands=self.cutout.bands[:1])
        return dataclasses.replace(self, geometry=geometry, cutout=cutout)
