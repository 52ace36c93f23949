"""Crops, flips and transposes in one pass, bit for bit: `warp_affine` with nearest neighbours.

`flip` takes a launch for each sample, and on a GPU `transpose` writes nothing for a batch of over
64 small ones.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import fn, types

from dali_cosmo._arrays import Array

_WORDS = {4: types.INT32, 2: types.INT16, 1: types.UINT8}  # what it copies unchanged
_DEPTH_PER_BLOCK = 4
_EXACT_COORDINATES = 2**23  # up to here, float32 holds the centre of every cell


def matrix(sources: Sequence[int], signs: Sequence[int], sizes: Sequence[int]) -> Array:
    """Makes output axis `a`, of `sizes[a]` cells, input axis `sources[a]`, mirrored by `signs[a]`.

    Axes count from the slowest, but the matrix from the fastest. It has a column for the corner.
    """
    rank = max(2, len(sources))
    result, last = np.eye(rank, rank + 1, dtype=np.float32), len(sources) - 1
    for axis, (source, sign, size) in enumerate(zip(sources, signs, sizes, strict=True)):
        result[last - source] = 0
        result[last - source, [last - axis, rank]] = sign, size * (sign < 0)
    return result


class Warp(NamedTuple):
    shape: Sequence[int]  # the input's: planes, which are warped alike; space; a cell's values
    sizes: Sequence[int]  # of the output's space

    @property
    def is_exact(self) -> bool:
        return max(self.shape[1:-1]) <= _EXACT_COORDINATES and math.prod(self.shape[1:]) < 2**31

    @property
    def blocks(self) -> int:
        """What one sample adds to the third axis of the GPU's grid."""
        depth = self.sizes[0] if len(self.sizes) == 3 else 1
        return self.shape[0] << ((depth - 1) // _DEPTH_PER_BLOCK).bit_length()

    def __call__(self, node: Any, dtype: np.dtype[Any], matrices: Any) -> Any:
        planes, *space, values = self.shape
        cell = values * dtype.itemsize
        word, padding = math.gcd(cell, 4), [1] * (len(space) == 1)
        node = fn.reinterpret(
            node,
            dtype=_WORDS[word],
            shape=[planes, *padding, *space, cell // word],
            layout="FDHWC" if len(space) == 3 else "FHWC",
        )
        node = fn.warp_affine(
            node, matrix=matrices, size=[*padding, *self.sizes], interp_type=types.INTERP_NN
        )
        return fn.reinterpret(node, dtype=types.to_dali_type(dtype), shape=[-1])
