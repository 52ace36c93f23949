"""Sizes at which DALI 2.4's GPU operators launch a grid that CUDA refuses.

The first two launches go unchecked, so the output would be uninitialised memory. All three are read
from DALI's source.
"""

import math

from dali_cosmo._catalog.field import Field

_MAX_GRID = 65_535
_TRANSPOSE_MAX_SAMPLES = 64  # above this, samples of up to three tiles get a grid of width 0
_TRANSPOSE_TILE_BYTES = 32 * 32 * 32
_ARITHMETIC_TILE = 65_536


def obstacle(field: Field, batch_size: int) -> str | None:
    """Why the "dali" engine must not take this field on a GPU."""
    values = math.prod(field.shape)
    may_transpose = len(field.geometry.symmetries) > 1 or field.window_axes != field.full_layout
    is_small = values * field.window_dtype.itemsize <= 3 * _TRANSPOSE_TILE_BYTES
    if may_transpose and is_small and batch_size > _TRANSPOSE_MAX_SAMPLES:
        return f"transpose fails on over {_TRANSPOSE_MAX_SAMPLES} samples as small as {field.name}"
    if len(field.geometry.symmetries) > 1 and _flipped_planes(field) > _MAX_GRID:
        return f"flip fails on as many planes as {field.name} has"
    if (field.steps or field.vectors) and batch_size * -(-values // _ARITHMETIC_TILE) > _MAX_GRID:
        return f"arithmetic fails on batches as large as those of {field.name}"
    return None


def _flipped_planes(field: Field) -> int:
    crops = {axis.name: axis.crop for axis in field.geometry.axes}
    slowest = field.window_space[0]
    return field.window_channels * (crops[slowest] if len(crops) == 3 else 1)
