"""`loader.undo_symmetry`: turns each row of a batch back to the orientation in which it is stored.

The values are in the field's delivered units. Its steps were applied after the symmetry, so a
component that changes its sign or place must also change to the other channel's mean and scale.
"""

from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, as_numpy
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._errors import SpecError
from dali_cosmo._loader.api.arguments import batch_as_dict, find_field
from dali_cosmo._loader.api.array_ops import ArrayOps, ops_for
from dali_cosmo._loader.api.config import LoaderConfig
from dali_cosmo._sampling.symmetry import Symmetry
from dali_cosmo._spec.steps import Affine, FillNan, apply_all

_MAGNITUDES_TRIED = 10.0 ** np.arange(-30, 31)


class _ChannelMap(NamedTuple):
    """Each stored channel is `delivered[sources] * factors + offsets`."""

    sources: Array
    factors: Array
    offsets: Array


def undo_symmetry(config: LoaderConfig, values: Any, batch: Any, like: str) -> Any:
    """See `BaseLoader.undo_symmetry`."""
    field = find_field("undo_symmetry", config.catalog, like)
    if config.options.slab:
        raise SpecError(
            "undo_symmetry: turned back, a slab would lie in other ranks' parts. Gather the "
            "slabs, and pass them to a loader that has no `slab`."
        )
    batch = batch_as_dict("undo_symmetry", config.nested_output_names, batch)
    if "symmetry" not in batch:
        raise SpecError("undo_symmetry: the batch has no symmetry. Add it to `outputs`.")
    try:
        matrices = as_numpy(batch["symmetry"])
    except (TypeError, NotImplementedError) as error:  # JAX's and TensorFlow's, while they trace
        raise SpecError(
            "undo_symmetry: reads the batch's symmetry on the host. Call it outside `jax.jit` and "
            "`tf.function`."
        ) from error
    _require_shape_like(field, tuple(values.shape), num_rows=len(matrices))

    ops = ops_for(values)
    distinct_matrices, matrix_of_row = np.unique(matrices, return_inverse=True, axis=0)
    matrix_of_row = matrix_of_row.ravel()
    parts = []
    for number, matrix in enumerate(distinct_matrices):
        symmetry = Symmetry.from_matrix(matrix.tolist())
        part = ops.take(values, np.flatnonzero(matrix_of_row == number), axis=0)
        part = _turn_cells_back(ops, part, field, symmetry)
        if field.components:
            part = _turn_components_back(ops, part, field, symmetry)
        parts.append(part)
    rows_in_parts = matrix_of_row.argsort(kind="stable")
    return ops.take(ops.concatenate(parts), rows_in_parts.argsort(), axis=0)


def _turn_cells_back(ops: ArrayOps, values: Any, field: Field, symmetry: Symmetry) -> Any:
    axes = [1 + field.layout.index(name) for name in field.geometry.space_names]
    mirrored_axes = [axis for axis, sign in zip(axes, symmetry.signs, strict=True) if sign < 0]
    order = list(range(1 + len(field.layout)))
    for delivered_axis, stored in zip(axes, symmetry.order, strict=True):
        order[axes[stored]] = delivered_axis
    return ops.transpose(ops.flip(values, mirrored_axes), order)


def _turn_components_back(ops: ArrayOps, values: Any, field: Field, symmetry: Symmetry) -> Any:
    sources, factors, offsets = _map_channels(field, symmetry)
    shape = [-1 if name == "c" else 1 for name in field.layout]
    if "c" in field.layout:
        values = ops.take(values, sources, axis=1 + field.layout.index("c"))
    values = values * ops.constant(factors.reshape(shape), like=values)
    if offsets.any():
        values = values + ops.constant(offsets.reshape(shape), like=values)
    return values


def _map_channels(field: Field, symmetry: Symmetry) -> _ChannelMap:
    cutout_channels, delivered_signs = field.channels_under(symmetry)
    sources = np.array([cutout_channels.index(channel) for channel in field.cutout_channels])
    signs = np.array(delivered_signs)[sources]

    # The last steps together make x * gains + shifts. A filled gap turns like any other value.
    earlier_steps = [step for step in field.steps if not isinstance(step, FillNan)]
    gains = np.ones(len(sources))
    shifts = np.zeros(len(sources))
    while earlier_steps and isinstance(earlier_steps[-1], Affine):
        centre, gain, offset = earlier_steps.pop().parameters
        shifts = shifts + gains * (offset - centre * gain)
        gains = gains * gain

    # The others must not mind whether they come before or after the change.
    trial = np.outer(_MAGNITUDES_TRIED, np.linspace(1, 2, len(sources)))[:, None]
    changed_first = apply_all(earlier_steps, trial[..., sources] * signs)
    changed_last = apply_all(earlier_steps, trial)[..., sources] * signs
    if not np.allclose(changed_first, changed_last, atol=0, equal_nan=True):
        raise SpecError(
            f"undo_symmetry: the steps of {field.name!r} treat a component otherwise than its "
            "negative, or than the other components. Use only such as `asinh` and `symlog`, with "
            "one number for all components, and then any `scale`, `shift` or `standardize`."
        )
    factors = signs * gains / gains[sources]
    return _ChannelMap(sources, factors, shifts - factors * shifts[sources])


def _require_shape_like(field: Field, shape: tuple[int, ...], num_rows: int) -> None:
    """Refuse values that lack the field's axes. Their lengths matter only where they move."""
    sizes = dict(zip(field.layout, shape[1:], strict=False))
    fits = shape[:1] == (num_rows,) and len(shape) == 1 + len(field.layout)
    if fits and field.components:
        fits = sizes.get("c", 1) == len(field.cutout_channels)
    if fits:
        lengths = [sizes[name] for name in field.geometry.space_names]
        for symmetry in field.geometry.symmetries:
            fits &= [lengths[axis] for axis in symmetry.order] == lengths
    if not fits:
        raise SpecError(
            f"undo_symmetry: `values` has shape {shape}, but a batch of {field.name!r} has "
            f"{(num_rows, *field.shape)}: the batch, then {field.layout}. Give the same axes, and "
            "for a field with vectors or tensors the same channels."
        )
