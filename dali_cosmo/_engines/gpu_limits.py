"""Sizes at which DALI 2.4's GPU operators launch a grid that CUDA refuses.

The first two launches go unchecked, so the output would be uninitialised memory. All three are read
from DALI's source.
"""

import math

from dali_cosmo._catalog.field import FieldForm
from dali_cosmo._catalog.geometry import Geometry

_MAX_GRID = 65_535
_TRANSPOSE_MAX_SAMPLES = 64  # above this, samples of up to three tiles get a grid of width 0
_TRANSPOSE_TILE_BYTES = 32 * 32 * 32
_ARITHMETIC_TILE = 65_536


def obstacle(form: FieldForm, geometry: Geometry, batch_size: int) -> str | None:
    """Why the "dali" engine must not take this field on a GPU."""
    values = math.prod(form.shape(geometry))
    may_transpose = len(geometry.group) > 1 or form.window_axes != form.full_layout
    is_small = values * form.window_dtype.itemsize <= 3 * _TRANSPOSE_TILE_BYTES
    if may_transpose and is_small and batch_size > _TRANSPOSE_MAX_SAMPLES:
        return f"transpose fails on over {_TRANSPOSE_MAX_SAMPLES} samples as small as {form.name}"
    if len(geometry.group) > 1 and _flipped_planes(form, geometry) > _MAX_GRID:
        return f"flip fails on as many planes as {form.name} has"
    if (form.steps or form.vectors) and batch_size * -(-values // _ARITHMETIC_TILE) > _MAX_GRID:
        return f"arithmetic fails on batches as large as those of {form.name}"
    return None


def _flipped_planes(form: FieldForm, geometry: Geometry) -> int:
    crops = {axis.name: axis.crop for axis in geometry.axes}
    slowest = form.window_space[0]
    return form.window_channels * (crops[slowest] if len(crops) == 3 else 1)
