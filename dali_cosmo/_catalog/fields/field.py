"""Describes what is delivered for a field: one array of each batch.

An *engine* (our CPU kernel, or DALI's operators) makes that array from the field's cutout, which is
the cells as they were read. It selects the channels, applies the sample's symmetry, normalises the
values, and puts the axes in order.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, ArraySpec, int64_array
from dali_cosmo._catalog.fields.components import Components
from dali_cosmo._catalog.fields.cutout import Cutout, sample_sizes
from dali_cosmo._catalog.fields.geometry import Axis, Geometry
from dali_cosmo._catalog.fields.slab import Slab, SlabCells
from dali_cosmo._sampling.symmetry import Symmetry
from dali_cosmo._spec.steps import Affine, DivideByMean, Step, apply_all

_MAX_LOOKUP_ITEMSIZE = 2  # a table for 16-bit values has 65,536 entries


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """One of the spec's fields, with all that an engine needs to make it from its cutout."""

    name: str
    cutout: Cutout  # if several fields share it, it holds more than this one needs
    geometry: Geometry  # counted in this field's cells, so at its `resolution`
    # For each delivered channel: the cutout's channel that it comes from.
    cutout_channels: tuple[int, ...]
    components: tuple[Components, ...]  # the vectors and tensors among the delivered channels
    steps: tuple[Step, ...]  # of its `normalize`
    layout: str  # the letters of the delivered axes, the slowest first
    dtype: np.dtype[Any]  # as delivered
    slab_cells: SlabCells | None = None  # set if only a slab is delivered: its cells

    @property
    def shape(self) -> tuple[int, ...]:
        """The delivered shape of one sample."""
        return self.sizes(self.layout)

    def sizes(self, axes: str) -> tuple[int, ...]:
        """Return the delivered size on each of these axes."""
        return sample_sizes(axes, self.geometry.axes, len(self.cutout_channels), self.slab_cells)

    @property
    def array_spec(self) -> ArraySpec:
        return ArraySpec(self.name, self.shape, self.dtype)

    # Normalising.

    @property
    def work_dtype(self) -> np.dtype[Any]:
        """The type to compute in. If there are steps, it holds the stored values exactly."""
        if self.dtype.kind != "f" or self.dtype == np.float64:
            return self.dtype
        if self.steps:
            return np.result_type(self.cutout.value_dtype, np.float32)
        return np.dtype(np.float32)

    @property
    def divides_by_mean(self) -> bool:
        """Whether a step needs the sample's mean, and so all its cells at once."""
        return any(isinstance(step, DivideByMean) for step in self.steps)

    def make_lookup_table(self) -> tuple[Array | None, Sequence[Step]]:
        """Replace the first steps by a lookup table, and return it with the steps that remain.

        The table has the result for each bit pattern of an 8- or 16-bit stored value, in float32.
        It is None where it would not help.
        """

        def depends_only_on_value(step: Step) -> bool:
            is_same_for_all_channels = step.channels == 1
            return is_same_for_all_channels and not isinstance(step, DivideByMean)

        # Unpacked values are at least 4 bytes wide, so packed ones never get a table.
        itemsize = self.cutout.value_dtype.itemsize
        # A symmetry may flip the sign of a component before the steps see it.
        if itemsize > _MAX_LOOKUP_ITEMSIZE or self.dtype == np.float64 or self.components:
            return None, self.steps
        first_steps = list(itertools.takewhile(depends_only_on_value, self.steps))
        if all(isinstance(step, Affine) for step in first_steps):
            return None, self.steps  # scaling and shifting are faster than looking up
        bit_patterns = np.arange(256**itemsize, dtype=f"u{itemsize}")
        with np.errstate(all="ignore"):
            table = apply_all(first_steps, bit_patterns.view(self.cutout.dtype)).astype(np.float32)
        return table, self.steps[len(first_steps) :]

    # What symmetries do to the channels.

    def channels_under(self, symmetry: Symmetry) -> tuple[list[int], list[int]]:
        """Return the cutout's channel and the sign for each delivered channel, under a symmetry."""
        source_channels = list(self.cutout_channels)
        signs = [1] * len(source_channels)
        geometry = self.geometry
        for components in self.components:
            moves = components.sources_under(
                symmetry, geometry.space_names, geometry.coordinate_signs
            )
            for channel, source_channel, sign in moves:
                source_channels[channel] = self.cutout_channels[source_channel]
                signs[channel] = sign
        return source_channels, signs

    @functools.cached_property
    def channels_by_symmetry(self) -> tuple[Array, Array]:
        """The two results of `channels_under` as tables, with a row for each symmetry."""
        channels_table = []
        signs_table = []
        for symmetry in self.geometry.symmetries:
            source_channels, signs = self.channels_under(symmetry)
            channels_table.append(source_channels)
            signs_table.append(signs)
        return int64_array(channels_table), int64_array(signs_table)

    # Variants of the field.

    def with_axes(self, axes: Iterable[Axis]) -> "Field":
        """Return the field with the axes of these names replaced, in its geometry and cutout."""
        replacements = {axis.name: axis for axis in axes}
        new_axes = {axis.name: replacements.get(axis.name, axis) for axis in self.geometry.axes}
        geometry = dataclasses.replace(self.geometry, axes=tuple(new_axes.values()))
        cutout = dataclasses.replace(self.cutout, axes=new_axes)
        return dataclasses.replace(self, geometry=geometry, cutout=cutout)

    def of_group(self, group: int) -> "Field":
        """Return the field on the grid of the group with this number, if groups' grids differ."""
        return self.with_axes(
            axis.of_group(group) for axis in self.geometry.space if axis.group_regions
        )

    def uncropped(self, names: str) -> "Field":
        """Return the field with the whole region, rather than a crop, on the named axes."""
        return self.with_axes(axis.uncropped() for axis in self.geometry.axes if axis.name in names)

    def without_symmetries(self) -> "Field":
        """Return the field with no symmetry but the identity, which is always the first."""
        geometry = dataclasses.replace(self.geometry, symmetries=self.geometry.symmetries[:1])
        cutout = dataclasses.replace(self.cutout, slab_cells=self.cutout.slab_cells[:1])
        return dataclasses.replace(self, geometry=geometry, cutout=cutout)

    def in_slab(self, slab: Slab) -> "Field":
        """Return the field cut down to one rank's part of a sample, with its pad as a halo."""
        axis = self.cutout.axes[slab.axis]
        # The base grid is what is divided, so fields of all resolutions cover the same place.
        base_crop = (axis.sample_length - 2 * axis.pad) // axis.resolution
        base_cells = slab.cells(base_crop)
        start = base_cells.start * axis.resolution
        stop = base_cells.stop * axis.resolution + 2 * axis.pad
        delivered_cells = SlabCells(slab.axis, range(start, stop))
        if self.divides_by_mean:
            cells_to_read: tuple[SlabCells, ...] = ()  # the mean needs the whole crop to be read
        else:
            axis_names = self.geometry.space_names
            cells_to_read = tuple(
                delivered_cells.before_symmetry(symmetry, axis_names, axis.sample_length)
                for symmetry in self.geometry.symmetries
            )
        cutout = dataclasses.replace(self.cutout, slab_cells=cells_to_read)
        return dataclasses.replace(self, cutout=cutout, slab_cells=delivered_cells)

    def before_slab_cut(self) -> "Field":
        """Return the field that an engine transforms, which is usually this one.

        If a slab is delivered but the whole crop is read, it is the field of the whole crop. The
        engine then cuts the slab out of the result.
        """
        if self.slab_cells and not self.cutout.slab_cells:
            return dataclasses.replace(self, slab_cells=None)
        return self
