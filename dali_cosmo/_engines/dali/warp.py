"""Crops, flips and transposes in one pass, bit for bit: `warp_affine` with nearest neighbours.

DALI's `flip` takes a GPU launch for each sample, and on a GPU its `transpose` writes nothing for a
batch of over 64 small samples.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import fn, types

from dali_cosmo._arrays import Array
from dali_cosmo._engines.engine import EngineOptions

_WORDS = {4: types.INT32, 2: types.INT16, 1: types.UINT8}  # types that it copies exactly
_DEPTH_PER_BLOCK = 4
_MAX_GRID = 65_535  # CUDA's limit on the second and third axes of a launch grid
_ARITHMETIC_BLOCK = 65_536
_EXACT_COORDINATES = 2**23  # up to here, float32 holds the centre of every cell


def matrix(order: Sequence[int], signs: Sequence[int], sizes: Sequence[int]) -> Array:
    """The affine matrix that takes output axis `a` from input axis `order[a]`, times `signs[a]`.

    `sizes` are the output's. The arguments count axes from the slowest, but the matrix from the
    fastest. Its last column is the translation.
    """
    rank = max(2, len(order))
    result, last = np.eye(rank, rank + 1, dtype=np.float32), len(order) - 1
    for axis, (stored_axis, sign, size) in enumerate(zip(order, signs, sizes, strict=True)):
        result[last - stored_axis] = 0
        result[last - stored_axis, [last - axis, rank]] = sign, size * (sign < 0)
    return result


class Warp(NamedTuple):
    shape: Sequence[int]  # of the input: (planes, *space, values per cell); planes warp alike
    sizes: Sequence[int]  # the output's spatial shape

    @property
    def is_exact(self) -> bool:
        return max(self.shape[1:-1]) <= _EXACT_COORDINATES and math.prod(self.shape[1:]) < 2**31

    @property
    def blocks(self) -> int:
        """The thread blocks that one sample takes on the third axis of the CUDA launch grid."""
        depth = self.sizes[0] if len(self.sizes) == 3 else 1
        return self.shape[0] << ((depth - 1) // _DEPTH_PER_BLOCK).bit_length()

    def words(self, dtype: np.dtype[Any]) -> list[int]:
        """The shape of the input as the operator takes it, in words that it copies exactly."""
        planes, *space, values = self.shape
        cell = values * dtype.itemsize
        return [planes, *[1] * (len(space) == 1), *space, cell // math.gcd(cell, 4)]

    def __call__(self, node: Any, dtype: np.dtype[Any], matrices: Any, words: Any = None) -> Any:
        """`words` gives each sample's own, where they differ."""
        rank = len(self.sizes)
        node = fn.reinterpret(
            node,
            dtype=_WORDS[math.gcd(self.shape[-1] * dtype.itemsize, 4)],
            shape=self.words(dtype) if words is None else words,
            layout="FDHWC" if rank == 3 else "FHWC",
        )
        size = [*[1] * (rank == 1), *self.sizes]
        node = fn.warp_affine(node, matrix=matrices, size=size, interp_type=types.INTERP_NN)
        return fn.reinterpret(node, dtype=types.to_dali_type(dtype), shape=[-1])


class Transposition(NamedTuple):
    """Reorders three axes, alike in all planes and samples."""

    planes: int
    sizes: Sequence[int]  # of the input
    order: Sequence[int]

    @property
    def warp(self) -> Warp:
        return Warp([self.planes, *self.sizes, 1], [self.sizes[axis] for axis in self.order])

    def __call__(self, node: Any, dtype: np.dtype[Any]) -> Any:
        return self.warp(node, dtype, matrix(self.order, [1] * 3, [0] * 3).ravel().tolist())


def launch_obstacle(warps: Sequence[Warp], values: int, task: EngineOptions) -> str | None:
    """Why DALI cannot run these warps, and arithmetic on so many values of a sample."""
    if not all(warp.is_exact for warp in warps):
        return "warp_affine cannot address all its cells"
    blocks = max([-(-values // _ARITHMETIC_BLOCK), *(warp.blocks for warp in warps)])
    if task.is_on_gpu and task.batch_size * blocks > _MAX_GRID:
        return "GPU operators cannot launch so large a batch of it"
    return None
