"""Puts together the DALI operators that make one field from its cutout.

Most fields take three passes at most: one for the geometry, one for a function such as the
logarithm, and one for the last scaling, the number type and the place of the channel axis.
"""

import dataclasses
import math

import numpy as np
from nvidia.dali import fn

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.checks.overflow import shows_overflow_as_stored
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.dali.arguments import SymmetryArguments
from dali_cosmo._engines.dali.channels import with_channels_as_delivered
from dali_cosmo._engines.dali.last_pass import LastPass
from dali_cosmo._engines.dali.steps import Scaling, StepOperators
from dali_cosmo._engines.dali.unpacking import Unpacker
from dali_cosmo._engines.dali.warp import Warp, explain_if_too_large, make_warp_matrix
from dali_cosmo._engines.engine import Arrays, EngineOptions, Node, Nodes
from dali_cosmo._engines.packed import PackingTable
from dali_cosmo._sampling.plan import Draws
from dali_cosmo._sampling.symmetry import Symmetry
from dali_cosmo._spec.values import keep_spatial_axes

_MIN_SHARE_TO_READ_WHOLE = 7 / 8  # if a crop holds so much of the fastest axis, all of it is read
_UNPACKING_BYTES_PER_VALUE = 16  # two arrays of float64


class FieldOperators:
    """One field's operators, and the small arrays of arguments that each batch brings for them.

    It sees the field at four points of its way:

        field_as_read       what the host reads from the files
        input_cutout        what the operators get: that, with the delivered channels in order
        field               what the operators compute from it
        delivered_field     what comes out: the same, unless a slab is cut from it last
    """

    def __init__(
        self, field: Field, packing_table: PackingTable | None, is_planar: bool = False
    ) -> None:
        """`is_planar` says that the input has its channels first, even if the files do not."""
        self.delivered_field = field
        self.packing_table = packing_table
        uncut = field.before_slab_cut()
        self.field = with_channels_as_delivered(uncut, is_planar)

        # Where the crop holds most of the fastest stored axis, all of that axis is read, since it
        # then copies in long runs. The warp does the rest of the crop.
        fastest_axis = self.field.cutout.space[-1]
        self._fastest_axis_number = self.field.geometry.space_names.index(fastest_axis)
        self._warp_crops = _should_read_whole_axis(self.field, self._fastest_axis_number)
        self.field_as_read = uncut.uncropped(fastest_axis if self._warp_crops else "")
        if packing_table:
            # Its values cannot overflow, so leave the host no steps and no type to check them for.
            as_stored = packing_table.read_as_stored(self.field_as_read)
            self.field_as_read = dataclasses.replace(as_stored, steps=(), dtype=np.dtype("f8"))
        self.input_cutout = with_channels_as_delivered(self.field_as_read, is_planar).cutout

        self._arguments = SymmetryArguments(field.name)
        self._delivered_space = keep_spatial_axes(field.layout)
        self._warp = self._plan_warp()
        self._unpacker = Unpacker(self.field, packing_table) if packing_table else None
        self._last_pass = LastPass(self.field)
        self._steps = StepOperators(self.field, self._last_pass.scales_for_free)
        if field.components:
            _, signs = self.field.channels_by_symmetry
            for key, table in self._steps.arguments_for_signs(signs).items():
                self._arguments.add(key, table.astype(np.float32))

        self.array_specs = self._arguments.array_specs  # of what `write_arguments` fills
        if self._unpacker:
            self.array_specs += self._unpacker.array_specs

    @property
    def working_bytes(self) -> int:
        """The peak bytes of one sample's intermediate arrays."""
        field = self.field
        temporary_bytes = self._steps.num_temporary_arrays * field.work_dtype.itemsize
        if self.packing_table:
            temporary_bytes = max(temporary_bytes, _UNPACKING_BYTES_PER_VALUE)
        bytes_per_value = self.input_cutout.dtype.itemsize + temporary_bytes
        if self._cuts_slab:
            bytes_per_value += field.dtype.itemsize
        return math.prod(field.shape) * bytes_per_value

    def explain_if_unsupported(self, options: EngineOptions) -> str | None:
        """Say why DALI's operators cannot make this field, or return None if they can.

        The text completes the warning "The fused engine takes FIELD, since DALI's ...".
        """
        if self._delivered_space not in self.field.layout.replace("c", ""):
            return "warp_affine cannot put time between two spatial axes"
        if not shows_overflow_as_stored(self.field):
            return "operators cannot tell whether it overflows"
        warps = []
        if self._warp:
            warps.append(self._warp)
        if self._last_pass.transposition:
            warps.append(self._last_pass.transposition.warp)
        arithmetic_values = 0
        if self._steps.has_arithmetic or self.packing_table:
            arithmetic_values = math.prod(self.field.shape)
        return explain_if_too_large(warps, arithmetic_values, options)

    def write_arguments(self, arrays: Arrays, draws: Draws) -> None:
        """Fill a batch's arrays of arguments."""
        self._arguments.write(arrays, draws)
        if self._unpacker:
            self._unpacker.write_arguments(arrays, draws)
        if self._warp_crops:
            # A matrix's first row is for the input's fastest axis, and ends with the translation.
            matrices = arrays[self._arguments.array_name("matrix")]
            resolution = self.field.geometry.space[self._fastest_axis_number].resolution
            matrices[:, 0, -1] += draws.corner[:, self._fastest_axis_number] * resolution

    def apply(self, node: Node, inputs: Nodes, on_host: Nodes) -> Node:
        """Add the operators that turn `node`, which has the `input_cutout`, into the field."""
        if self._warp:
            shape_in_words = self._argument("shape in words", on_host)
            matrix = self._argument("matrix", on_host)
            node = self._warp.apply(node, self.input_cutout.dtype, matrix, shape_in_words)
        if self._unpacker:
            node = self._unpacker.apply(node, inputs)
        node, dtype = self._steps.apply_before_last_pass(node, self._argument("signs", inputs))
        node = self._last_pass.apply(node, dtype, self._last_scaling(on_host))
        node = self._steps.apply_after_last_pass(node)
        if self._cuts_slab:
            node = self._cut_slab(node)
        return fn.reshape(node, shape=self.delivered_field.shape)

    def _argument(self, key: str, nodes: Nodes) -> Node | None:
        """The node of one of the symmetry's arguments, or None if this field has no such."""
        if key not in self._arguments:
            return None
        return nodes[self._arguments.array_name(key)]

    def _last_scaling(self, on_host: Nodes) -> Scaling | None:
        """The steps' last scaling, with each sample's own numbers if these carry its signs."""
        scaling = self._steps.last_scaling
        if scaling is None or "mean" not in self._arguments:
            return scaling
        mean = self._argument("mean", on_host)
        std = self._argument("std", on_host)
        return scaling._replace(mean=mean, std=std)

    @property
    def _cuts_slab(self) -> bool:
        """Whether a slab is delivered of a field that needs its whole crop, for a mean."""
        return self.field.slab_cells != self.delivered_field.slab_cells

    def _cut_slab(self, node: Node) -> Node:
        slab = self.delivered_field.slab_cells
        assert slab
        # Three axes: all those before the slab's, the slab's own, and all those after it.
        axis_groups = self.field.layout.partition(slab.axis)
        shape = [math.prod(self.field.sizes(axes)) for axes in axis_groups]
        return fn.reshape(node, shape=shape)[:, slab.cells.start : slab.cells.stop]

    def _plan_warp(self) -> Warp | None:
        """Make the warp and add its arguments, unless the cells are already as delivered."""
        cutout = self.input_cutout
        symmetries = self.field.geometry.symmetries
        reorders_axes = self._delivered_space != self.field.cutout.space
        if len(symmetries) == 1 and not reorders_axes and not self._warp_crops:
            return None
        matrices = [self._make_matrix(symmetry) for symmetry in symmetries]
        self._arguments.add("matrix", np.array(matrices))

        # Channel and time axes before space make planes, and those after it a cell's values.
        axes_before, axes_after = cutout.axis_order.split(cutout.space)
        warp = Warp(
            num_planes=math.prod(cutout.sizes(axes_before)),
            input_shape=cutout.sizes(cutout.space),
            values_per_cell=math.prod(cutout.sizes(axes_after)),
            output_shape=self.field.sizes(self._delivered_space),
        )
        # Under each symmetry, a slab is read from other cells, which may have another shape.
        input_shapes = [cutout.sizes(cutout.space, number) for number in range(len(symmetries))]
        if len(set(input_shapes)) > 1:
            warps = [warp._replace(input_shape=shape) for shape in input_shapes]
            shapes = [symmetry_warp.shape_in_words(cutout.dtype) for symmetry_warp in warps]
            self._arguments.add("shape in words", np.array(shapes, np.int32))
        return warp

    def _make_matrix(self, symmetry: Symmetry) -> Array:
        """The matrix that applies a symmetry, and takes the stored axis order to the layout's."""
        field = self.field
        names = field.geometry.space_names  # the order in which a symmetry counts the axes
        input_axes = []
        signs = []
        for axis in self._delivered_space:
            number = names.index(axis)
            stored_axis = names[symmetry.order[number]]
            input_axes.append(field.cutout.space.index(stored_axis))
            signs.append(symmetry.signs[number])
        return make_warp_matrix(input_axes, signs, field.sizes(self._delivered_space))


def _should_read_whole_axis(field: Field, axis_number: int) -> bool:
    """Whether the crop is most of this spatial axis, and a plain range that a warp can cut out."""
    axis = field.geometry.space[axis_number]
    region_length = len(axis.region)
    is_most = _MIN_SHARE_TO_READ_WHOLE * region_length <= axis.sample_length < region_length
    is_irregular = axis.crop_may_wrap or axis.pad or axis.group_regions or field.slab_cells
    return is_most and axis.region.step == 1 and not is_irregular
