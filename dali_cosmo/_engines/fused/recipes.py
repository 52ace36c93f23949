"""Describes a field to the fused engine's kernels: a `Recipe` record for each of its symmetries.

This runs once, when a loader starts, and compiles the kernels that the recipes point to.
`records.py` explains a recipe's fields and its five axes, and `lines.py` the rows of parameters.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, address_of, c_strides, int64_array
from dali_cosmo._catalog.checks.overflow import Limits, compute_safe_range
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.fused.arrange import copy_cells, transpose
from dali_cosmo._engines.fused.lines import ROWS_PER_STEP, Variant, transform_lines
from dali_cosmo._engines.fused.memory import KernelMemory
from dali_cosmo._engines.fused.records import (
    LANES,
    MAX_CHANNELS_PER_COPY,
    NULL,
    NUM_AXES,
    Recipe,
)
from dali_cosmo._engines.packed import PackingTable
from dali_cosmo._sampling.symmetry import Symmetry
from dali_cosmo._spec.steps import Affine, DivideByMean, Step

_NOT_DELIVERED = -1  # in an index map


class FieldRecipes(NamedTuple):
    """One field's `Recipe` records, and what Python needs to know to use them."""

    field: Field  # as the kernels write it
    address: int  # of an array of records, one for each symmetry
    memory: KernelMemory  # keeps the records alive, and the arrays that they point to
    channel_of_parameter: Array  # for each number in a row of parameters
    # If the kernels meet a value out of range, `writer.py` reads that sample again and computes
    # these fields in NumPy, to tell whether it really overflows.
    checked_fields: Sequence[Field]
    packing_table: PackingTable | None = None  # set if the kernels apply CF's `scale_factor` etc.


class _Geometry(NamedTuple):
    """What one recipe does to the cells: the symmetry that it applies, and the shape it writes."""

    symmetry: Symmetry
    shape: tuple[int, ...]


class _AxisEntry(NamedTuple):
    """One axis's entry in each of these fields of a `Recipe`. An unused axis has the defaults."""

    patch_axes: int = 0  # a patch's axis 0 always has length 1
    output_shape: int = 1
    output_strides: int = 0
    is_mirrored: bool = False
    index_maps: int = NULL


def make_transform_recipes(field: Field, packing_table: PackingTable | None = None) -> FieldRecipes:
    """Make recipes that do all the work: symmetry, unpacking, steps and the delivered type."""
    # For 8- and 16-bit values, float16 too, a table may do the first steps. These are the rest.
    lookup_table, steps = field.make_lookup_table()
    begins_with_affine = bool(steps) and isinstance(steps[0], Affine)
    if field.components and not begins_with_affine:
        steps = [Affine(), *steps]  # to carry the signs of a vector's components
    # None means that nothing can overflow. The range itself is of inputs, and is not used here:
    # these kernels compare their results with the limits of the delivered type.
    checks_range = compute_safe_range(field) is not None
    variant = Variant(
        stored_dtype=field.cutout.dtype,
        work_dtype=field.work_dtype,
        delivered_dtype=field.dtype,
        has_lookup_table=lookup_table is not None,
        steps=tuple(type(step) for step in steps),
        checks_range=checks_range,
    )
    if packing_table:
        variant = variant._replace(
            unpacking=packing_table.operations, unpacked_dtype=field.cutout.value_dtype
        )
    parameters = _step_parameters(field, steps, checks_range)
    geometries = [_Geometry(symmetry, field.shape) for symmetry in field.geometry.symmetries]
    recipes = _make_recipes(field, geometries, variant, parameters, lookup_table)
    return recipes._replace(checked_fields=[field], packing_table=packing_table)


def make_copy_recipes(
    field: Field, layout: str, limits: Limits | None, checked_fields: Sequence[Field]
) -> FieldRecipes:
    """Make recipes that only copy the delivered channels, in the order that each symmetry gives.

    They are for the "dali" engine, whose operators do the rest. For interleaved channels, this is
    three times as fast as reading a hyperslab for each channel. If there are `limits`, the stored
    values are compared with them on the way.
    """
    stored_dtype = field.cutout.dtype
    symmetries = field.geometry.symmetries
    parameters = np.zeros((len(symmetries), 1, ROWS_PER_STEP, len(field.cutout_channels)))
    if limits:
        work_dtype = np.result_type(stored_dtype, np.float32)
        variant = Variant(stored_dtype, work_dtype, delivered_dtype=None, checks_range=True)
        low, high = limits
        with np.errstate(over="ignore"):  # round inwards, so that no value outside is missed
            parameters[:, 0, 0] = np.nextafter(low.astype(work_dtype), work_dtype.type(np.inf))
            parameters[:, 0, 1] = np.nextafter(high.astype(work_dtype), work_dtype.type(-np.inf))
    else:
        bits = np.dtype(f"u{stored_dtype.itemsize}")  # so that types of one size share a kernel
        variant = Variant(stored_dtype=bits, work_dtype=bits, delivered_dtype=None)

    copied = dataclasses.replace(field, steps=(), layout=layout, dtype=stored_dtype)
    identity = symmetries[0]
    # Under each symmetry, a slab is read from other cells, which may have another shape.
    stored_slabs = field.cutout.slab_cells or [None] * len(symmetries)
    shapes = [dataclasses.replace(copied, slab_cells=slab).shape for slab in stored_slabs]
    geometries = [_Geometry(identity, shape) for shape in shapes]
    recipes = _make_recipes(copied, geometries, variant, parameters, lookup_table=None)
    return recipes._replace(checked_fields=checked_fields)


def _step_parameters(field: Field, steps: Sequence[Step], checks_range: bool) -> Array:
    """The steps' numbers, indexed [symmetry, step, row, channel]. The safe range is a last step.

    Unless the field has components, whose signs depend on the symmetry, one symmetry serves all.
    """
    numbers_by_step: list[Sequence[Any]] = [step.parameters for step in steps]
    if checks_range:
        largest = np.finfo(field.dtype).max
        numbers_by_step.append((-largest, largest))
    parameters = np.zeros((1, len(numbers_by_step), ROWS_PER_STEP, len(field.cutout_channels)))
    for step_number, numbers in enumerate(numbers_by_step):
        for row, number in enumerate(numbers):
            parameters[0, step_number, row] = number
    if field.components:
        # The first step is affine, and (sign x - centre) gain = (x - sign centre) (sign gain).
        _, signs = field.channels_by_symmetry
        parameters = parameters.repeat(len(signs), axis=0)
        centres = parameters[:, 0, 0]
        gains = parameters[:, 0, 1]
        centres *= signs
        gains *= signs
    return parameters


def _make_recipes(
    field: Field,
    geometries: Sequence[_Geometry],
    variant: Variant,
    parameters: Array,
    lookup_table: Array | None,
) -> FieldRecipes:
    """Fill a record for each of the `geometries`. `parameters` are as from `_step_parameters`."""
    memory = KernelMemory()
    recipes = memory.copy(np.zeros(len(geometries), Recipe.dtype))
    cell_axis = _find_cell_axis(field, geometries)
    channels_per_cell = 1
    if field.layout.find("c") > field.layout.find(cell_axis):
        channels_per_cell = len(field.cutout_channels)
    is_planar = channels_per_cell == 1
    recipes["channels_per_cell"] = channels_per_cell

    if field.cutout.is_swapped:
        if lookup_table is None:
            variant = variant._replace(is_swapped=True)
        else:  # its keys are the stored bits
            lookup_table = lookup_table[np.arange(len(lookup_table), dtype=np.uint16).byteswap()]
    passes = _compile_passes(variant._replace(is_planar=is_planar))
    recipes["passes"] = memory.address_of_copy(int64_array(passes))
    recipes["num_passes"] = len(passes)
    if lookup_table is not None:
        recipes["lookup_table"] = memory.address_of_copy(lookup_table)

    if is_planar:
        channel_of_parameter = np.arange(len(field.cutout_channels)).repeat(LANES)
        recipes["parameters_per_channel"] = LANES
    else:
        channel_of_parameter = np.arange(channels_per_cell + LANES) % channels_per_cell
    with np.errstate(over="ignore"):
        rows = memory.copy(parameters[..., channel_of_parameter].astype(variant.work_dtype))
    recipes["parameters"] = [address_of(rows_of_symmetry) for rows_of_symmetry in rows]
    recipes["parameter_itemsize"] = rows.itemsize
    recipes["parameters_per_row"] = len(channel_of_parameter)

    channels_by_symmetry = memory.copy(field.channels_by_symmetry[0])
    recipes["cutout_channels"] = [address_of(channels) for channels in channels_by_symmetry]
    recipes["are_channels_consecutive"] = (np.diff(channels_by_symmetry) == 1).all(axis=1)

    _fill_copy_kernels(recipes, field, variant.stored_dtype.itemsize, channels_per_cell)
    _fill_axes(recipes, field, geometries, cell_axis, memory)
    return FieldRecipes(field, address_of(recipes), memory, channel_of_parameter, checked_fields=())


def _find_cell_axis(field: Field, geometries: Sequence[_Geometry]) -> str:
    """The layout's last axis, other than the channels, that has several cells; else its last."""
    lengths = np.max([geometry.shape for geometry in geometries], axis=0)
    axes = field.layout.replace("c", "")
    for axis in reversed(axes):
        if lengths[field.layout.index(axis)] > 1:
            return axis
    return axes[-1]


def _compile_passes(variant: Variant) -> list[int]:
    """The addresses of a kernel that sums for each mean, and then of the one that writes."""
    variants = []
    for step_number, step in enumerate(variant.steps):
        if step is DivideByMean:
            earlier_steps = variant.steps[:step_number]
            summing = variant._replace(steps=earlier_steps, checks_range=False, only_sums=True)
            variants.append(summing)
    variants.append(variant)
    return [transform_lines.address(variant=pass_variant) for pass_variant in variants]


def _fill_copy_kernels(recipes: Array, field: Field, itemsize: int, channels_per_cell: int) -> None:
    """Compile the kernels of `arrange.py` that the field can need, and enter them in the recipes.

    Channels are likely to be copied all at once, or one dataset's run of them at once. Other
    numbers of channels are copied in several calls.
    """
    is_interleaved = channels_per_cell > 1
    max_count = min(len(field.cutout_channels), MAX_CHANNELS_PER_COPY)
    likely_counts = {1, max_count}
    for run in field.cutout.channel_runs:
        likely_counts.add(min(len(run.channels), max_count))
    for count in sorted(likely_counts):
        recipes["copy_channels"][:, count] = copy_cells.address(
            itemsize=itemsize, num_channels=count, is_interleaved=is_interleaved
        )
        recipes["channels_per_copy"][:, count:] = count
    recipes["copy_whole_cells"] = copy_cells.address(
        itemsize=itemsize * channels_per_cell, num_channels=1, is_interleaved=is_interleaved
    )
    if not is_interleaved:
        recipes["transpose"] = transpose.address(itemsize=itemsize)


def _fill_axes(
    recipes: Array,
    field: Field,
    geometries: Sequence[_Geometry],
    cell_axis: str,
    memory: KernelMemory,
) -> None:
    """Enter in each recipe how its geometry maps a patch's axes to the output's."""
    index_maps = _make_index_maps(field, memory)
    entries_by_geometry = {}
    for geometry in set(geometries):
        entries_by_geometry[geometry] = _describe_axes(field, geometry, cell_axis, index_maps)
    # Indexed [recipe, axis, field of `_AxisEntry`].
    entries = int64_array([entries_by_geometry[geometry] for geometry in geometries])
    for column, name in enumerate(_AxisEntry._fields):
        recipes[name] = entries[:, :, column]


def _make_index_maps(field: Field, memory: KernelMemory) -> dict[str, int]:
    """For each axis of which a shared cutout holds more than the field: the address of its map.

    The map gives the field's index for each of the cutout's. If the cutout has the frames
    0, 1, 2 and 3, and the field takes 1 and 3, it is [-1, 0, -1, 1].
    """
    addresses = {}
    for axis in field.geometry.axes:
        cutout_axis = field.cutout.axes[axis.name]
        if cutout_axis != axis:
            index_of_cell = {cell: index for index, cell in enumerate(axis.offsets)}
            index_map = [index_of_cell.get(cell, _NOT_DELIVERED) for cell in cutout_axis.offsets]
            addresses[axis.name] = memory.address_of_copy(int64_array(index_map))
    return addresses


def _describe_axes(
    field: Field, geometry: _Geometry, cell_axis: str, index_maps: dict[str, int]
) -> list[_AxisEntry]:
    """One recipe's entries for CHANNEL, VOLUME, PLANE, LINE and CELL, in this order."""
    cutout = field.cutout
    # The cutout's axes that the layout leaves out (one channel, one frame) go in front.
    omitted_axes = "".join(axis for axis in cutout.axis_order if axis not in field.layout)
    layout = omitted_axes + field.layout
    shape = (1,) * len(omitted_axes) + geometry.shape
    strides = c_strides(shape, field.dtype.itemsize)

    space = field.geometry.space_names
    source_of = {axis: axis for axis in layout}  # the cutout's axis that feeds each
    for axis, source in zip(space, geometry.symmetry.order, strict=True):
        source_of[axis] = space[source]
    sign_of = dict(zip(space, geometry.symmetry.signs, strict=True))

    def describe(axis: str) -> _AxisEntry:
        position = layout.index(axis)
        return _AxisEntry(
            patch_axes=cutout.field_datasets.hyperslab_dimension[source_of[axis]],
            output_shape=shape[position],
            output_strides=strides[position],
            is_mirrored=sign_of.get(axis) == -1,
            index_maps=index_maps.get(axis, NULL),
        )

    # The other axes keep their order, but the one that the cutout's fastest feeds becomes LINE.
    other_axes = [axis for axis in layout if axis not in ("c", cell_axis)]
    other_axes.sort(key=lambda axis: source_of[axis] == cutout.fastest_axis)
    entries = [describe(axis) for axis in [*other_axes, cell_axis]]
    num_lacking = NUM_AXES - 1 - len(entries)
    return [describe("c"), *[_AxisEntry()] * num_lacking, *entries]
